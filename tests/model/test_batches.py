import io
import sys

import numpy as np
import pytest

import llamalab
from llamalab.model.model import engine_of
from tests.support import EVERY_MODEL, distance, expected, ragged_batch, refused, survives, tiny, tolerance

IDS, LOGITS = expected()
PROMPTS = ["Hi", [5] * 40, [{"role": "user", "content": "Hello there"}], "The lamp is", [9], "a b c d e f"]


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_ragged_batch_with_late_arrivals_matches_transformers(name, backend):
    ids, logits = expected(name)
    for cache_type in ("f32", "f16"):
        model = tiny(name, backend=backend, cache_type=cache_type)
        ours, rows = ragged_batch(model, ids)
        assert ours.dtype == np.float32
        assert max(map(distance, ours, logits[rows])) < (tolerance(model) if cache_type == "f32" else 5e-3)


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen35", "granitemoe"])
def test_sequences_of_other_tokens_do_not_mix_across_chunks(name, backend):
    model, random = tiny(name, backend=backend), np.random.default_rng(0)
    lists = [random.integers(320, size=n) for n in (200, 1, 130, 256, 3, 70)]
    alone = np.array([tiny(name).logits(ids)[-1] for ids in lists])
    assert distance(model.next_logits(lists, [model.new_cache(len(ids)) for ids in lists]), alone) < 1e-4


def test_the_sequences_share_each_read_of_the_weights(backend):
    rows = []
    model = tiny(backend=backend).with_ops(matmul=lambda x, weight: rows.append(len(x)) or x @ weight.T)
    logits = model.next_logits([IDS[:5], IDS[:2], IDS[:9]], [model.new_cache() for _ in range(3)])
    assert rows == [16] * 14 + [3] and distance(logits, LOGITS[[4, 1, 8]]) < 1e-4


@pytest.mark.parametrize("name", ["llama2", "qwen35"])
@pytest.mark.parametrize("batch", [1, 4, 99])
def test_each_reply_is_what_generate_gives(backend, name, batch):
    model = tiny(name, backend=backend)
    settings = dict(max_tokens=12, temperature=1, top_k=50, stop="e", repetition_penalty=1 + batch % 2)
    many = model.generate_many(iter(PROMPTS), batch=batch, seed=7, **settings)
    alone = [model.generate(prompt, seed=7 + i, **settings) for i, prompt in enumerate(PROMPTS)]
    for field in ("text", "ids", "stop_reason", "prompt_tokens", "decode_steps"):
        assert [getattr(r, field) for r in many] == [getattr(r, field) for r in alone]
    assert len({len(result.ids) for result in many}) > 1


def test_a_prompt_takes_the_place_of_one_that_ends_and_its_cache_just_fits(monkeypatch):
    rows, contexts = [], []
    model = tiny(context=8).with_ops(embed=lambda table, ids: rows.append(len(ids)) or table[ids])
    engine = type(engine_of(model))
    new_cache = engine.new_cache
    monkeypatch.setattr(engine, "new_cache", lambda self, n: contexts.append(n) or new_cache(self, n))
    results = model.generate_many([[5] * 7, [6] * 2, [7] * 3, [8] * 8], batch=2, max_tokens=4, temperature=0)
    assert [(len(r.ids), r.stop_reason) for r in results] == [
        (1, "context"), (4, "max_tokens"), (4, "max_tokens"), (0, "context"),
    ]  # fmt: skip
    assert (rows, contexts) == ([7 + 2, 1 + 3, 2, 2, 1], [8, 6, 7])
    assert model.generate_many([]) == []


def test_a_long_run_shows_its_progress(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    clock = iter(range(10**6))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    tiny().generate_many(PROMPTS, batch=2, max_tokens=2)
    assert "6/6" in terminal.getvalue()


@pytest.mark.parametrize("name", ["llama2", "qwen35"])
def test_an_interrupt_leaves_the_model_and_the_caches_usable(backend, name):
    model, (ids, logits), calls = tiny(name, backend=backend), expected(name), []

    def impatient(gate, up):
        calls.append(len(gate))
        if len(set(calls)) > 1:  # in the second pass
            raise KeyboardInterrupt
        return up

    caches = [model.new_cache() for _ in range(2)]
    model.next_logits([ids[:5], ids[:9]], caches)
    with pytest.raises(KeyboardInterrupt):
        model.with_ops(swiglu=impatient).next_logits([[1] * 200, [2] * 100], caches)
    assert [len(cache) for cache in caches] == [5, 9]
    assert distance(model.next_logits([ids[5:7], ids[9:20]], caches), logits[[6, 19]]) < 1e-4
    with pytest.raises(KeyboardInterrupt):
        model.with_ops(swiglu=impatient).generate_many(PROMPTS)
    assert len(model.generate_many(PROMPTS, max_tokens=2)) == 6


@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, ValueError, llamalab.LlamalabError, MemoryError])
def test_a_failure_keeps_the_finished_replies_and_names_the_prompt(kind, draft):
    def fussy(ids, logits):
        if ids[0] == 5 + 45:
            raise kind("No.")
        return logits

    model, prompts = tiny(), [[5 + index, 6] for index in range(50)]
    settings = dict(batch=4, max_tokens=2, temperature=0)
    with pytest.raises(llamalab.LlamalabError if kind is MemoryError else kind) as caught:
        model.generate_many(prompts, logits_processor=fussy, draft=draft, **settings)
    results, finished = caught.value.results, sum(map(bool, caught.value.results))
    assert len(results) == 50 and all(results[:42]) and not any(results[45:])
    assert [r.ids for r in results[:42]] == [r.ids for r in model.generate_many(prompts[:42], **settings)]
    caught.match(f"at prompt 45. {finished} of 50 replies are finished.*`results`")


def test_a_failure_inside_a_pass_names_the_prompts_in_it():
    def embed(table, ids):
        if 9 in ids:
            raise KeyboardInterrupt
        return table[ids]

    with pytest.raises(KeyboardInterrupt, match=r"at prompts 4, 5\. 4 of 7 replies"):
        tiny().with_ops(embed=embed).generate_many([[token] for token in range(5, 12)], batch=2, max_tokens=1)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.slow
def test_a_batch_too_large_for_the_memory_runs_as_a_smaller_one():
    script = """
import resource, psutil
from tests.support import tiny
model = tiny(context=4096)
def stop(ids, logits):
    logits[2] += 99
    return logits
model.generate_many([[5] * 200, [6]], max_tokens=2)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300_000_000, -1))
prompts = [[5 + index] for index in range(150)]  # each needs a cache of 4 MB
assert len(model.generate_many(prompts, batch=3000, max_tokens=4000, logits_processor=stop)) == 150
"""
    survives(script)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m, c: m.generate_many(["Hi", "", "Ho"]), "Prompt 1: The prompt is empty"),
        (lambda m, c: m.generate_many(["Hi", "Ho", [5] * 300]), "Prompt 2: .*300 tokens"),
        (lambda m, c: m.generate_many(["Hi", None]), "Prompt 1"),
        (lambda m, c: m.generate_many("Hi"), "prompts must be a list"),
        (lambda m, c: m.generate_many(["Hi"], batch=0), "batch must"),
        (lambda m, c: m.generate_many(["Hi"], top_k=-1), "top_k must"),
        (lambda m, c: m.generate(["Hi", "Ho"]), "generate_many"),
        (lambda m, c: m.stream([[1, 2], [3]]), "generate_many"),
        (lambda m, c: m.generate([PROMPTS[2], PROMPTS[2]]), "generate_many"),
        (lambda m, c: m.next_logits([[1], [320]], c), "Sequence 1: Token id 320"),
        (lambda m, c: m.next_logits([[1], []], c), "Sequence 1: .*no token ids"),
        (lambda m, c: m.next_logits([[1], [1] * 5], c), "Sequence 1: .*5 tokens.*room for 4.*new_cache"),
        (lambda m, c: m.next_logits([[1], [2]], [c[0], c[0]]), "Sequence 1: .*also sequence 0"),
        (lambda m, c: m.next_logits([[1], [2]], [c[0], None]), "Sequence 1: cache must"),
        (lambda m, c: m.next_logits([[1]], c), "2 caches for 1"),
        (lambda m, c: m.next_logits([[1]], c[0]), "caches must be a list"),
    ],
)
def test_a_mistake_is_named_before_any_work(attempt, message):
    model = tiny().with_ops(embed=lambda table, ids: pytest.fail("work began"))
    with refused(message):
        attempt(model, [model.new_cache(4), model.new_cache(4)])
