import numpy as np
import pytest

import llamalab
from llamalab.backends.reference import softmax
from llamalab.backends.sampling import land
from llamalab.generation import speculation
from llamalab.generation.speculation import Guess, PromptLookup
from tests.support import altered, counting, never_stop, read_with_gguf, refused, tiny, tiny_path

PROMPT = [5, 6, 7, 8, 9, 5, 6]


def roughly(model):
    """A draft that is often right, and often not."""
    weight = model.weights.blocks[1].ffn_down.weight.to_float32()
    return model.with_weights(
        {"blk.1.ffn_down.weight": 0.6 * weight, "output_norm.weight": 3 * model.weights.output_norm}
    )


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen35"])
@pytest.mark.parametrize("kind", ["lookup", "model"])
def test_a_greedy_reply_is_unchanged(backend, name, kind):
    model = tiny(name, backend=backend)
    prompt = PROMPT + model.generate(PROMPT, temperature=0, max_tokens=6).ids + PROMPT
    draft = "lookup" if kind == "lookup" else roughly(tiny(name))
    for settings in (
        dict(max_tokens=40),
        dict(max_tokens=2),
        dict(repetition_penalty=1.3, max_tokens=20),
        dict(stop="e"),
    ):
        plain = list(alone := model.stream(prompt, temperature=0, **settings))
        tokens = list(stream := model.stream(prompt, temperature=0, draft=draft, **settings))
        assert [(t.id, t.text) for t in tokens] == [(t.id, t.text) for t in plain]
        np.testing.assert_allclose([t.probability for t in tokens], [t.probability for t in plain], 1e-3)
        assert stream.result.stop_reason == alone.result.stop_reason


def test_the_counts_and_marks_say_what_was_drafted(backend):
    model, passes = tiny(backend=backend), []
    counted = model.with_ops(embed=lambda table, ids: passes.append(len(ids)) or table[ids])
    sure = model.with_weights({"output_norm.weight": 50 * model.weights.output_norm})  # the same best tokens
    tokens = list(stream := counted.stream(PROMPT, temperature=0, max_tokens=11, draft=sure, draft_tokens=3))
    assert "".join("d" if token.drafted else "." for token in tokens) == ".ddd.ddd.d."
    assert (stream.result.drafted, stream.result.accepted, passes) == (7, 7, [7, 4, 4, 2])
    rough = model.generate(PROMPT, temperature=0, max_tokens=40, draft=roughly(model))
    assert 0 < rough.accepted < rough.drafted
    marked = list(model.stream(PROMPT, temperature=0, max_tokens=40, draft=roughly(model)))
    assert sum(len(token.rejected) for token in marked) == rough.drafted - rough.accepted
    at, token = next((at, token) for at, token in enumerate(marked) if token.rejected)
    assert token.rejected[0] == roughly(model).logits(PROMPT + rough.ids[:at])[-1].argmax() != token.id
    assert model.generate(PROMPT, max_tokens=3).drafted == 0


@pytest.mark.parametrize("roughness", [0.9, -1], ids=["good draft", "poor draft"])
def test_a_draft_puts_at_most_twice_the_tokens_through_a_recurrent_model(roughness):
    plain = tiny("qwen35")
    weight = plain.weights.blocks[1].ffn_down.weight.to_float32()
    changes = {
        "blk.1.ffn_down.weight": roughness * weight,
        "output_norm.weight": 30 * plain.weights.output_norm,
    }
    (model, fed), (draft, fed_to_draft) = counting(plain), counting(plain.with_weights(changes))
    prompt, settings = PROMPT * 10, dict(temperature=0, max_tokens=100, logits_processor=never_stop)
    result = model.generate(prompt, draft=draft, **settings)
    assert result.ids == plain.generate(prompt, **settings).ids and result.accepted < result.drafted
    assert sum(fed) - len(prompt) <= 2 * 100 + 5
    assert sum(fed_to_draft) <= 2 * (len(prompt) + 100) + result.drafted


def test_lookup_follows_the_latest_of_the_longest_match():
    lookup = PromptLookup()
    ids = [1, 2, 3, 10, 11, 9, 2, 3, 20, 21, 1, 2, 3]
    assert lookup(ids, 3) == [Guess(10), Guess(11), Guess(9)]
    assert lookup([*ids, 4], 3) == [] and lookup([*ids, 4, 7, 2, 3], 2) == [Guess(4), Guess(7)]


def chi_square(model, draft):
    """Of the second and third tokens of 700 replies, against the model's own probabilities for them."""
    allowed = np.where(np.isin(np.arange(320), [5, 6, 7]), 0, -np.inf)

    def only_three(ids, logits):
        return logits + (allowed if len(ids) > len(PROMPT) else np.where(np.arange(320) == 7, 0, -np.inf))

    settings = dict(temperature=2, max_tokens=4, logits_processor=only_three, draft=draft)
    counts = np.zeros((3, 3))
    for result in model.generate_many([PROMPT] * 700, seed=0, **settings):
        counts[result.ids[1] - 5, result.ids[2] - 5] += 1
    second = softmax(model.logits([*PROMPT, 7])[-1, 5:8] / 2)
    wanted = 700 * np.array(
        [p * softmax(model.logits([*PROMPT, 7, 5 + i])[-1, 5:8] / 2) for i, p in enumerate(second)]
    )
    return ((counts - wanted) ** 2 / wanted).sum()


@pytest.mark.slow
def test_sampling_keeps_the_targets_distribution_and_naive_rejection_does_not(monkeypatch):
    def naive(target, guess, random):
        accepted = random.random() * guess.drawn_from[guess.token] < target[guess.token]
        return guess.token if accepted else land(target, random.random())

    model = tiny(backend="numba")
    bias = np.full(320, -99.0)
    bias[5:8] = 6, 3, -3
    draft = model.with_weights({"output.bias": bias})
    limit = 26.1  # which chance alone passes one time in a thousand, with 8 degrees of freedom
    assert chi_square(model, draft) < limit
    monkeypatch.setattr(speculation, "accept_or_resample", naive)
    assert chi_square(model, draft) > limit


def test_a_guess_with_no_distribution_keeps_the_targets_too():
    target, random = np.array([0.5, 0.2, 0.3]), np.random.default_rng(0)
    tokens = [speculation.accept_or_resample(target, Guess(1), random) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(tokens) / 4000, target, atol=0.025)  # three standard errors


def test_a_cache_goes_on_from_a_drafted_reply_and_a_short_draft_gives_up():
    model = tiny(context=40)
    cache, plain = model.new_cache(), model.generate(PROMPT, temperature=0)
    first = model.generate(PROMPT, temperature=0, max_tokens=9, cache=cache, draft=roughly(model))
    rest = model.generate(PROMPT + first.ids, temperature=0, cache=cache, draft=roughly(tiny(context=20)))
    assert (first.ids + rest.ids, rest.stop_reason, rest.cached_tokens) == (plain.ids, plain.stop_reason, 15)


def test_a_draft_needs_the_same_vocabulary_but_for_padding(tmp_path):
    model, (keys, _) = tiny(), read_with_gguf(tiny_path())
    tokens, types = (keys[f"tokenizer.ggml.{key}"][0] for key in ("tokens", "token_type"))
    other = altered(tmp_path, metadata={"tokenizer.ggml.tokens": [*tokens[:70], *tokens[70:][::-1]]})
    for draft, message in ((llamalab.load(other), "another vocabulary"), ("small", "lookup"), (3, "lookup")):
        with refused(message):
            model.stream(PROMPT, draft=draft)
    with refused("draft_tokens"):
        model.stream(PROMPT, draft="lookup", draft_tokens=0)
    tables = {name: model.file.tensors[name].to_float32() for name in ("token_embd.weight", "output.weight")}
    padded = altered(
        tmp_path,
        metadata={"tokenizer.ggml.tokens": [*tokens, "[PAD]"], "tokenizer.ggml.token_type": [*types, 5]},
        tensors={name: np.pad(table, ((0, 1), (0, 0))) for name, table in tables.items()},
    )
    wanted, larger = model.generate(PROMPT, temperature=0, max_tokens=12).ids, llamalab.load(padded)
    for target, draft in ((model, larger), (larger, model)):
        result = target.generate(PROMPT, temperature=0, max_tokens=12, draft=draft)
        assert result.ids == wanted and result.accepted == result.drafted > 0
