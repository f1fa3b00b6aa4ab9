"""Lesson 21: the solutions against something independent, other right answers, and dodges."""

from itertools import combinations, product

import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons.lesson21 import experts_touched, route, run_experts
from tests.exercises.test_kernel_lessons import typed
from tests.support import distance, expected, tiny


def test_the_router_and_the_grouped_experts_give_the_logits_of_transformers():
    model, (ids, logits) = tiny("granitemoe"), expected("granitemoe")
    inputs, edits = [], {"blk.*.ffn_norm": lambda h: inputs.append(h) or h}

    def expert(gate, up, down):
        return lambda h: ((h @ gate.T) / (1 + np.exp(-h @ gate.T)) * (h @ up.T)) @ down.T

    def layer(number):
        names = ("gate_inp", "gate_exps", "up_exps", "down_exps")
        router, *stacks = (model.file.tensors[f"blk.{number}.ffn_{n}.weight"].to_float32() for n in names)
        experts = [expert(*matrices) for matrices in zip(*stacks, strict=True)]
        used = model.config.experts.used
        return lambda _: run_experts(inputs[-1], route(inputs[-1] @ router.T, used), experts)

    edits |= {f"blk.{number}.ffn_out": layer(number) for number in range(model.config.blocks)}
    assert distance(model.with_edits(edits).logits(ids), logits) < 1e-4
    assert inputs


@pytest.mark.parametrize(("tokens", "total", "used"), [(1, 5, 2), (3, 5, 2), (4, 4, 1), (2, 6, 5)])
def test_the_experts_touched_are_the_mean_over_every_possible_batch(tokens, total, used):
    batches = product(combinations(range(total), used), repeat=tokens)
    counts = [len(set().union(*batch)) for batch in batches]
    assert experts_touched(tokens, total, used) == pytest.approx(np.mean(counts))


BY_MASK = """
def f(h, shares, experts):
    out = np.zeros(h.shape, np.float32)
    for column, expert in zip(shares.T, experts):
        if (mask := column > 0).any():
            out[mask] += expert(h[mask]) * column[mask][:, None]
    return out
"""
BY_SORTING = """
def f(h, shares, experts):
    numbers, tokens = (indices[::-1] for indices in np.nonzero(shares.T))
    results = np.concatenate([experts[n](h[tokens[numbers == n]]) for n in np.unique(numbers)[::-1]])
    out = np.zeros_like(h)
    np.add.at(out, tokens, results * shares[tokens, numbers][:, None])
    return out
"""
ROW_BY_ROW = """
def f(scores, k):
    shares = np.zeros(scores.shape, np.float32)
    for token, row in enumerate(scores):
        best = np.argsort(row)[-k:]
        odds = np.exp(row[best] - row.max())
        shares[token, best] = odds / odds.sum()
    return shares
"""
TOKEN_BY_TOKEN = """
def f(tokens, total, used):
    touched = 0
    for _ in range(tokens):
        touched += used * (total - touched) / total
    return touched
"""


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("route", ROW_BY_ROW),
        ("run_experts", BY_MASK),
        ("run_experts", BY_SORTING),
        ("experts_touched", TOKEN_BY_TOKEN),
    ],
)
def test_another_right_answer_passes(name, answer):
    verdict = exercises.check(name, typed(answer))
    assert verdict, verdict.message


@pytest.mark.parametrize(
    ("shift", "words"),
    [
        ("0", "overflowed"),
        ("scores.max()", "largest score of all"),
        ("scores.mean(axis=-1, keepdims=True)", "row's mean"),
        ("scores.min(axis=-1, keepdims=True)", "smallest score"),
    ],
)
def test_a_router_with_an_unsafe_softmax_is_told_so(shift, words):
    answer = f"""
def f(scores, k):
    odds = np.exp(scores - {shift}) * (scores >= np.sort(scores)[:, [-k]])
    return odds / odds.sum(axis=-1, keepdims=True)
"""
    assert words in exercises.check("route", typed(answer)).message


@pytest.mark.parametrize("low", [0, -100, -10_000, -1e9])
def test_a_router_that_masks_with_a_finite_score_is_told_to_use_infinity(low):
    answer = f"""
def f(scores, k):
    kept = np.where(scores >= np.sort(scores)[:, [-k]], scores, {low})
    odds = np.exp(kept - kept.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
"""
    assert "The experts that you drop" in exercises.check("route", typed(answer)).message


@pytest.mark.parametrize("places", [2, 4, 6])
def test_a_rounded_number_of_experts_fails(places):
    answer = TOKEN_BY_TOKEN.replace("return touched", f"return round(touched, {places})")
    assert exercises.check("experts_touched", typed(answer)).status == "failed"


def test_a_count_that_overflows_for_the_lessons_largest_batch_is_refused():
    def answer(tokens, total, used):
        return total * (1 - float(total - used) ** tokens / float(total) ** tokens)

    assert "OverflowError" in exercises.check("experts_touched", answer).message


@pytest.mark.parametrize("shift", ["row[best].min()", "row[best].mean()", "max(row.max(), 0)"])
def test_a_router_must_subtract_the_largest_of_the_chosen_scores(shift):
    answer = ROW_BY_ROW.replace("row.max()", shift).replace("np.float32", "float")
    assert exercises.check("route", typed(answer)).status == "failed"


def test_a_wider_float_does_not_replace_subtracting_the_largest_score():
    answer = ROW_BY_ROW.replace("row[best] - row.max()", "row[best].astype(np.longdouble)")
    assert exercises.check("route", typed(answer)).status == "failed"


def test_a_router_that_loops_over_the_rows_is_told_not_to_share_one_maximum():
    answer = ROW_BY_ROW.replace("row.max()", "scores.max()")
    assert "largest score of all" in exercises.check("route", typed(answer)).message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("expert(h[mask])", "expert(h)[mask]", "Pick the rows first"),
        ("expert(h[mask])", "np.array([expert(row[None])[0] for row in h[mask]])", "once for each token"),
        ("expert(h[mask])", "np.array([expert(h[mask])[i] for i in range(mask.sum())])", "the same rows"),
        (".any()", ".size", "no token chose"),
        ("column[mask][:, None]", "column[mask]", "Make them a column"),
        ("column > 0", "np.flatnonzero(column)", "only token 0"),
        ("column > 0", "column > 1e-6", "It should be"),
        ("column > 0", "(column > 0) & (np.cumsum(column > 0) <= 8)", "It should be"),  # drops tokens
        ("column > 0", "column >= np.sort(shares)[:, -np.count_nonzero(shares[0])]", "It should be"),
    ],
)
def test_experts_that_do_too_much_or_too_little_fail(old, new, words):
    verdict = exercises.check("run_experts", typed(BY_MASK.replace(old, new)))
    assert verdict.status == "failed" and words in verdict.message
