"""Lesson 20: each solution, inside a model of its family, gives the logits that transformers gave."""

from collections import Counter

import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons.lesson20 import delta_rule, layernorm, route
from tests.exercises.test_kernel_lessons import typed
from tests.support import distance, expected, tiny
from tools.record_release import sources
from tools.run_lessons import NOTEBOOKS


def shares_of_the_chosen(scores, chosen):
    return np.take_along_axis(route(scores, chosen.shape[1]), chosen, axis=1)


def every_head(q, k, v, decay, beta, state):
    heads = [
        delta_rule(q[:, h % q.shape[1]], k[:, h % k.shape[1]], v[:, h], decay[:, h], beta[:, h], state[h])
        for h in range(len(state))
    ]
    return np.stack(heads, axis=1)


@pytest.mark.parametrize(
    ("family", "operation", "function"),
    [
        ("gpt2", "layernorm", layernorm),
        ("granitemoe", "expert_shares", shares_of_the_chosen),
        ("qwen35", "delta_rule", every_head),
    ],
)
def test_a_solution_runs_its_family(family, operation, function):
    calls, (ids, logits) = [], expected(family)
    model = tiny(family).with_ops(**{operation: lambda *given: calls.append(1) or function(*given)})
    cache = model.new_cache()
    found = np.concatenate([model.logits(step, cache=cache) for step in (ids[:-1], ids[-1:])])
    assert calls and distance(found, logits) < 1e-4


OTHER_WAYS = {
    "layernorm": """
def f(x, weight, bias, eps):
    return np.array([(row - row.mean()) / (row.var() + eps) ** 0.5 * weight + bias for row in x], np.float32)
""",
    "route": """
def f(scores, k):
    shares = np.zeros(scores.shape, np.float32)
    for token, row in enumerate(scores):
        best = np.argsort(row)[-k:]
        odds = np.exp(row[best] - row.max())
        shares[token, best] = odds / odds.sum()
    return shares
""",
    "delta_rule": """
def f(q, k, v, decay, beta, state):
    out = []
    for query, key, value, a, b in zip(q, k, v, decay, beta):  # as the gated DeltaNet's paper writes it
        state[:] = a * (np.eye(len(key)) - b * np.outer(key, key)) @ state + b * np.outer(key, value)
        out.append(query @ state)
    return np.array(out)
""",
}


@pytest.mark.parametrize("name", OTHER_WAYS)
def test_another_right_answer_passes(name):
    verdict = exercises.check(name, typed(OTHER_WAYS[name]))
    assert verdict, verdict.message


@pytest.mark.parametrize(("shift", "words"), [("0", "overflowed"), ("scores.max()", "largest score of all")])
def test_a_router_with_an_unsafe_softmax_is_told_so(shift, words):
    answer = f"""
def f(scores, k):
    odds = np.exp(scores - {shift}) * (scores >= np.sort(scores)[:, [-k]])
    return odds / odds.sum(axis=-1, keepdims=True)
"""
    assert words in exercises.check("route", typed(answer)).message


def test_a_delta_rule_that_scales_only_the_value_is_told_so():
    answer = OTHER_WAYS["delta_rule"].replace("b * np.outer(key, key)", "np.outer(key, key)")
    assert "only the value" in exercises.check("delta_rule", typed(answer)).message


@pytest.mark.parametrize(("family", "words"), [("qwen35", "heads remember for"), ("gemma3", "sliding_rope")])
def test_the_cell_for_ones_own_file_reads_the_families_that_the_lesson_does_not_try(family, words, capsys):
    cells = sources(NOTEBOOKS / "20-from-gpt-2-to-today.ipynb", "code")
    (cell,) = (cell for cell in cells if cell.startswith("path = None"))
    exec(cell, {"np": np, "Counter": Counter, "exercises": exercises, "mixture": tiny(family)})
    assert words in capsys.readouterr().out
