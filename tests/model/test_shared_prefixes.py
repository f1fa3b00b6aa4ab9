"""Prompts of `generate_many` that begin alike."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamalab.backends import shared_pages
from llamalab.model.cache import Cache
from tests.support import counting, never_stop, tiny

RANDOM = np.random.default_rng(0)
SYSTEM, FIRST, SECOND = (RANDOM.integers(5, 300, length).tolist() for length in (40, 20, 30))
PROMPTS = [
    [*SYSTEM, *FIRST, 7, 8], [9, 9], [*SYSTEM, *SECOND, 7], [*SYSTEM, *FIRST, 9], SYSTEM + [5] * 90, [9, 9],
    [*SYSTEM, *SECOND, 7], [*SYSTEM[:3], 6, 6],
]  # fmt: skip


def last_logits(model, prompts, **settings):
    """The results, and the logits that each reply's last token was chosen from."""
    seen = {}

    def spy(ids, logits):
        seen[ids.prompt_index] = list(ids), logits.copy()
        return never_stop(ids, logits)

    return model.generate_many(prompts, logits_processor=spy, seed=0, **settings), seen


def assert_as_if_alone(name, seen):
    model = tiny(name)
    for ids, logits in seen.values():
        np.testing.assert_allclose(logits, model.logits(ids)[-1], atol=2e-3)


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen35"])
@pytest.mark.parametrize("batch", [1, 3, 16])
def test_each_shared_beginning_is_read_once(backend, name, batch):
    model, fed = counting(tiny(name, backend=backend))
    results, seen = last_logits(model, PROMPTS, batch=batch, max_tokens=3)
    assert [result.cached_tokens for result in results] == [40, 0, 40, 60, 0, 1, 70, 0]
    assert sum(fed) == sum(result.prompt_tokens - result.cached_tokens + 2 for result in results)
    assert_as_if_alone(name, seen)


@pytest.mark.parametrize("name", ["llama2", "qwen35"])
def test_the_same_prompt_many_times_with_a_draft_or_without(name):
    (model, fed), (draft, fed_to_draft) = counting(tiny(name)), counting(tiny())
    for keywords in ({}, {"draft": draft} if name == "llama2" else {"draft": "lookup"}):
        fed.clear()
        results = model.generate_many([SYSTEM] * 6, max_tokens=4, seed=0, **keywords)
        assert [result.cached_tokens for result in results] == [0] + [39] * 5
        assert sum(fed) < 3 * 40 > sum(fed_to_draft)
        assert results[4].ids == model.generate(SYSTEM, max_tokens=4, seed=4, **keywords).ids


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from([5, 6]), min_size=1, max_size=5), max_size=8), st.integers(1, 4))
def test_any_tree_of_prefixes(paths, batch):
    prompts = [np.repeat(path, 5).tolist() for path in paths]
    model, fed = counting(tiny("qwen35"))
    results, seen = last_logits(model, prompts, batch=batch, max_tokens=1)
    assert sum(fed) == sum(result.prompt_tokens - result.cached_tokens for result in results)
    assert [seen[index][0] for index in range(len(prompts))] == prompts
    assert_as_if_alone("qwen35", seen)


def test_an_edit_still_sees_each_prompt_whole():
    rows = []
    twin = tiny().with_edits({"embed": lambda x: rows.append(len(x)) or x})
    rows.clear()
    results = twin.generate_many([SYSTEM] * 2, max_tokens=2, draft="lookup", logits_processor=never_stop)
    assert rows == [40, 40, 1, 1] and [result.cached_tokens for result in results] == [0, 0]


def test_prefixes_that_take_turns_in_the_list_are_not_all_held_at_once():
    def count_caches(ids, logits):
        if ids.prompt_index % 10 == 0:
            alive.append(sum(isinstance(thing, Cache) for thing in gc.get_objects()))
        return logits

    gc.collect()
    alive = [sum(isinstance(thing, Cache) for thing in gc.get_objects())]
    prompts = [[document] * 9 + [question] for question in (5, 6) for document in range(5, 35)]
    tiny().generate_many(prompts, batch=2, max_tokens=1, logits_processor=count_caches)
    assert max(alive) - alive[0] <= 6


def test_copies_go_on_past_the_limit_on_open_files(monkeypatch):
    monkeypatch.setattr(shared_pages, "MOST_OPEN_FILES", 3)
    assert_as_if_alone("llama2", last_logits(tiny(), PROMPTS, max_tokens=3)[1])
