"""The exercises that are operations of the model, held to transformers' results."""

from collections import Counter

import numpy as np
import pytest

import llamalab
from llamalab import exercises, measure
from llamalab.backends.operations import REPLACEABLE
from llamalab.backends.reference import softmax
from llamalab.course.lessons.lesson06 import cache_bytes, causal_attention
from llamalab.course.lessons.lesson07 import rotate
from llamalab.exercises.checker.catalog import declared, find
from tests.support import DEFAULT, TINY, distance, expected, tiny

SOLUTIONS = {exercise.name: exercise.solution for _, exercise in declared() if exercise.name in REPLACEABLE}


@pytest.mark.default_model
def test_all_the_solutions_together_give_the_usual_reply():
    solutions = SOLUTIONS | {
        "embed": find("embed_tokens").solution,
        "rope": lambda x, cos, sin, pairing: rotate(x, cos, sin),
    }
    calls = Counter()

    def counted(name):
        return lambda *arguments: calls.update([name]) or solutions[name](*arguments)

    model = llamalab.load().with_ops(**{name: counted(name) for name in solutions})
    case = DEFAULT["greedy"][-1]  # the chat
    result = model.generate(case["prompt"], temperature=0, max_tokens=len(case["reply_ids"]))
    assert (result.ids, result.text) == (case["reply_ids"], case["reply"])
    passage = DEFAULT["passage"]
    top = np.take_along_axis(model.logits(passage["ids"][:64]), np.array(passage["top_ids"][:64]), axis=1)
    assert np.abs(top - passage["top_logits"][:64]).max() < 0.01
    # All of a Llama's operations, but for the arithmetic that NumPy has: matmul, add and scale.
    assert set(calls) == {
        "embed",
        "rmsnorm",
        "rope",
        "attention_scores",
        "softmax",
        "attention_mix",
        "swiglu",
    }


@pytest.mark.parametrize("name", [name for name in TINY if "Q4" not in name])
def test_the_solutions_serve_every_family_with_a_cache(name):
    model, (ids, logits) = tiny(name).with_ops(**SOLUTIONS), expected(name)
    cache = model.new_cache()
    ours = [model.logits(part, cache=cache) for part in np.split(ids, [40, 41])]
    assert distance(np.concatenate(ours), logits) < 1e-4


def test_one_head_is_the_models():
    trace = tiny().trace(expected()[0], keep="blk.1.*")
    q, k, v, mixed = (trace[f"blk.1.{name}"][:, -1] for name in ("q_rope", "k_rope", "v", "attn_heads"))
    assert distance(causal_attention(q, k, v), mixed) < 1e-5


def test_the_cache_is_as_large_as_the_solution_says():
    model = tiny("qwen3")
    assert cache_bytes(model.config, 4) * model.config.context == model.new_cache().nbytes
    assert cache_bytes(measure.SHAPES["llama-3.1-8b"], 2) == 128 * 1024


def test_other_right_answers_pass():
    def scores(q, keys, scale):
        out = scale * np.einsum("thd,shd->hts", q, np.repeat(keys, q.shape[1] // keys.shape[1], axis=1))
        return out + np.triu(np.full(out.shape[1:], -np.inf), len(keys) - len(q) + 1)

    def attend(q, k, v):
        rows = [k[: t + 1].astype(float) @ q[t] / len(q[t]) ** 0.5 for t in range(len(q))]
        return np.array([np.average(v[: len(row)], 0, np.exp(row - row.max())) for row in rows])

    assert exercises.check("attention_scores", scores)
    assert exercises.check("causal_attention", attend)
    assert exercises.check("swiglu", lambda gate, up: gate * (1 + np.tanh(gate / 2)) / 2 * up)
    assert exercises.check("rmsnorm", lambda x, w, eps: w * x * ((x**2).mean(-1)[..., None] + eps) ** -0.5)


def test_slips_in_the_mask_are_named():
    def attend(q, k, v):
        odds = np.exp(q @ k.T / q.shape[1] ** 0.5 + (1 - np.tri(len(q))) * -np.inf)
        return odds / odds.sum(axis=-1, keepdims=True) @ v

    def scores(q, keys, scale):
        out = scale * np.einsum("thd,shd->hts", q, np.repeat(keys, q.shape[1] // keys.shape[1], axis=1))
        return np.where(np.tri(len(q), len(keys), 1), out, -np.inf)

    assert "0 × ∞" in str(exercises.check("causal_attention", attend))
    assert "not always hold one token" in str(exercises.check("attention_scores", scores))


def head_with(shares, dtype):
    """A head whose weights are `shares(scores, past)`, with the scores in `dtype`."""
    return lambda q, k, v: shares((q @ k.T).astype(dtype) / q.shape[1] ** 0.5, np.tri(len(q), dtype=bool)) @ v


def rescaled(odds):
    return odds / odds.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mask", [-100, -1e4, -1e9, -1e30])
def test_a_mask_that_is_merely_large_is_named(mask, dtype):
    for shares in (
        lambda s, past: softmax(np.where(past, s, mask)),
        lambda s, past: softmax(s + mask * ~past),
    ):
        assert "lower than your mask" in exercises.check("causal_attention", head_with(shares, dtype)).message


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shares", "cause"),
    [
        (lambda s, past: rescaled(softmax(s) * past), "nothing is left to rescale"),
        (lambda s, past: rescaled(np.exp(s) * past), "largest score first"),
        (lambda s, past: softmax(np.where(s * past == 0, -np.inf, s)), "not by value"),
    ],
)
def test_each_way_to_a_nan_is_told_its_own_cause(shares, cause, dtype):
    assert cause in exercises.check("causal_attention", head_with(shares, dtype)).message


def test_the_lens_shows_strugg_because_its_row_is_the_longest(default_model):
    table, encode = default_model.weights.token_embd.to_float32(), default_model.tokenizer.encode
    ids, lengths = encode("The Eiffel Tower is located in the city of"), np.linalg.norm(table, axis=1)
    assert [lengths.argmax()] == encode(" strugg") and lengths.max() > 2 * np.median(lengths)
    lens = table[ids] * default_model.weights.output_norm @ table.T
    assert np.sum(lens.argmax(axis=1) == lengths.argmax()) == 3
    assert (lens / lengths).argmax(axis=1).tolist() == ids
