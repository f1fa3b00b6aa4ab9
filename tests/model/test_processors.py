"""logits_processor and repetition_penalty."""

import json

import numpy as np
import pytest

import llamalab
from tests.support import DATA, refused, tiny

PROMPT = [5, 6, 7, 5]


def only(*allowed):
    def processor(ids, logits):
        return np.where(np.isin(np.arange(len(logits)), allowed), logits, -np.inf)

    return processor


@pytest.mark.default_model
def test_penalised_replies_match_transformers(backend):
    model = llamalab.load(backend=backend)
    cases = json.loads((DATA / "default-scores.json").read_text(encoding="utf-8"))["penalised"]
    for case in cases if backend == "numba" else cases[:1]:
        reply = model.generate(
            case["prompt"], temperature=0, max_tokens=24, repetition_penalty=case["penalty"]
        )
        assert reply.ids == case["reply_ids"]


def test_a_processor_sees_the_ids_so_far_and_the_penalised_logits(backend):
    model, calls = tiny(backend=backend), []

    def spy(ids, logits):
        calls.append((ids.copy(), logits.copy()))
        ids.clear()  # its own copy
        return logits

    settings = dict(temperature=0.5, seed=0, max_tokens=8, repetition_penalty=2)
    tokens = list(model.stream(PROMPT, logits_processor=[spy, only(5, 9, 11)], **settings))
    ids = PROMPT + [token.id for token in tokens]
    assert len(calls) == 8 and set(ids[4:]) <= {5, 9, 11}
    for length, ((seen, logits), token) in enumerate(zip(calls, tokens, strict=True), 4):
        own = model.logits(ids[:length])[-1]
        assert token.probability == pytest.approx(np.exp(own[token.id]) / np.exp(own).sum(), rel=1e-3)
        for repeated in set(seen):
            own[repeated] *= 2 if own[repeated] < 0 else 0.5
        assert seen == ids[:length]
        np.testing.assert_allclose(logits, own, atol=1e-3)


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_processor_can_keep_state_for_each_prompt(draft):
    replies_so_far = {}

    def counting_up(ids, logits):
        reply = replies_so_far.setdefault(ids.prompt_index, [])
        assert ids[: ids.reply_start] == prompts[ids.prompt_index] and ids[ids.reply_start :] == reply
        reply.append(50 + 10 * ids.prompt_index + len(reply))
        return only(reply[-1])(ids, logits)

    prompts = [PROMPT, [50, 51, 52, 60, 61, 9], PROMPT]
    results = tiny().generate_many(prompts, logits_processor=counting_up, max_tokens=4, draft=draft)
    assert [result.ids for result in results] == [list(range(first, first + 4)) for first in (50, 60, 70)]


def test_the_penalty_is_the_same_with_a_processor_and_without(backend):
    model, settings = tiny(backend=backend), dict(repetition_penalty=1.7, max_tokens=30, top_p=0.9, seed=0)
    alone = list(model.stream(PROMPT, **settings))
    processed = list(model.stream(PROMPT, logits_processor=lambda ids, logits: logits, **settings))
    assert [t.id for t in alone] == [t.id for t in processed]
    np.testing.assert_allclose([t.probability for t in alone], [t.probability for t in processed], 1e-5)


def test_sampling_draws_from_what_the_processor_returns_after_temperature_and_top_k(backend):
    def fixed(ids, logits):
        logits[:] = -np.inf
        logits[[10, 11, 12]] = np.log([9, 1, 0.5])
        return logits

    settings = dict(logits_processor=fixed, temperature=2, top_k=2, max_tokens=50, seed=0)
    ids = np.concatenate([reply.ids for reply in tiny(backend=backend).generate_many([[1]] * 16, **settings)])
    assert set(ids) == {10, 11}
    assert np.mean(ids == 10) == pytest.approx(3 / 4, abs=0.05)  # 3 standard errors


def test_stop_strings_streams_and_batches_agree(backend):
    model = tiny(backend=backend)
    letters = [model.tokenizer.encode(f"\n{letter}")[-1] for letter in "abc"]
    settings = dict(logits_processor=only(*letters), repetition_penalty=1.5, temperature=5, stop="ca")
    prompts, settings = [[5], PROMPT, letters, [9] * 30], settings | {"max_tokens": 100}
    for seed, reply in enumerate(model.generate_many(prompts, batch=3, seed=0, **settings)):
        assert reply.stop_reason == "stop_string" and set(reply.text) <= set("abc") and "ca" not in reply.text
        assert model.generate(prompts[seed], seed=seed, **settings).ids == reply.ids
        assert "".join(t.text for t in model.stream(prompts[seed], seed=seed, **settings)) == reply.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda logits: None, "must return a NumPy array"),
        (lambda logits: logits[None], r"must return the shape \(320,\)"),
        (lambda logits: np.append(logits[1:], np.nan), "returned NaN"),
        (lambda logits: np.append(logits[1:], np.inf), r"returned NaN or \+inf"),
        (lambda logits: logits - np.inf, "masked every token"),
    ],
)
def test_a_faulty_processor_is_named_and_the_cache_lives_on(backend, change, message):
    def faulty(ids, logits):
        return change(logits) if len(ids) > 5 else logits

    model, settings = tiny(backend=backend), dict(temperature=0, max_tokens=5)
    cache = model.new_cache()
    with refused(f"faulty {message}"):
        model.generate(PROMPT, logits_processor=faulty, cache=cache, **settings)
    with refused(f"faulty {message}"):
        model.generate_many([[1], PROMPT], logits_processor=[only(5, 6), faulty], **settings)
    assert model.generate(PROMPT, cache=cache, **settings).ids == model.generate(PROMPT, **settings).ids
