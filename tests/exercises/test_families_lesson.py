"""Lesson 20: each solution, inside a model of its family, gives the logits that transformers gave."""

import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons.lesson20 import delta_rule, layernorm
from llamalab.exercises.grading import grades
from tests.exercises.test_kernel_lessons import typed
from tests.support import distance, expected, tiny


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


def test_a_delta_rule_that_scales_only_the_value_is_told_so():
    answer = OTHER_WAYS["delta_rule"].replace("b * np.outer(key, key)", "np.outer(key, key)")
    assert "only the value" in exercises.check("delta_rule", typed(answer)).message


def test_a_delta_rule_that_returns_its_state_too_is_told_so():
    answer = OTHER_WAYS["delta_rule"].replace("return np.array(out)", "return np.array(out), state")
    assert "Return only `out`" in exercises.check("delta_rule", typed(answer)).message


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("layernorm", "row.var()", "row.std()", "Use `var`"),
        ("layernorm", "row.mean()", "x.mean()", "share one mean"),
        ("layernorm", "row.var()", "x.var()", "share one variance"),
        ("layernorm", "+ eps", "+ (eps or 1e-5)", "Use the argument `eps`"),
        ("delta_rule", "np.array(out)", "q @ state", "inside the loop"),
        ("delta_rule", "np.outer(key, key)", "np.outer(key, query)", "error with the query"),
    ],
)
def test_a_small_slip_is_named(name, right, wrong, message):
    answer = OTHER_WAYS[name].replace(right, wrong)
    assert message in exercises.check(name, typed(answer)).message


def test_a_delta_rule_that_rescales_its_keys_is_told_so():
    def answer(q, k, *others):
        return delta_rule(q, k / np.linalg.norm(k, axis=1, keepdims=True), *others)

    assert "as they are given" in exercises.check("delta_rule", answer).message


def test_a_token_that_writes_nothing_must_still_read():
    def answer(q, k, v, decay, beta, state):
        return delta_rule(q, k, v, decay, beta, state) * (beta[:, None] > 0)

    verdict = exercises.check("delta_rule", answer)
    assert verdict.status == "failed"
    assert "empty memory" not in verdict.message


def test_a_copy_from_before_the_router_moved_to_lesson_21_still_owes_it():
    mentions = grades.MENTION.findall('exercises.check("route", route)')
    assert grades.owed(["20 · From GPT-2 to today"], mentions) == ["layernorm", "delta_rule", "route"]
