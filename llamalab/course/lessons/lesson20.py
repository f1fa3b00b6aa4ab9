"""Lesson 20, From GPT-2 to today: LayerNorm and the delta rule."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise, Function


def layernorm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> np.ndarray:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = np.mean(centred * centred, axis=-1, keepdims=True)  # (tokens, 1)
    return centred / np.sqrt(variance + eps) * weight + bias


def _slipped_norm(slip: str, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> np.ndarray:
    axis = None if slip == "whole" else 0 if slip == "columns" else -1
    centred = x if slip == "rms" else x - x.mean(axis=axis, keepdims=True)
    variance = np.mean((x if slip == "uncentred" else centred) ** 2, axis=axis, keepdims=True)
    if slip == "sample":
        variance = x.var(axis=-1, keepdims=True, ddof=1)
    if slip == "one mean":
        centred, variance = x - x.mean(), x.var(axis=-1, keepdims=True)
    if slip == "one variance":
        variance = x.var()
    divisors = {"outside": np.sqrt(variance) + eps, "no eps": np.sqrt(variance), "no root": variance + eps}
    divisors["fixed eps"] = np.sqrt(variance + 1e-5)
    divisors["two roots"] = np.sqrt(np.sqrt(variance) + eps)
    normal = centred / divisors.get(slip, np.sqrt(variance + eps))
    return {"no bias": normal * weight, "bias first": (normal + bias) * weight}.get(
        slip, normal * weight + bias
    )


def _norm_cases() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
    yield np.array([[1.0, 5]]), np.array([1.0, 3]), np.array([0.0, 10]), 0.0
    random = np.random.default_rng(20)
    weight, bias = random.normal(size=(2, 5))
    yield random.normal(2, 3, (3, 5)), weight, bias, 1e-5
    yield random.normal(0, 0.01, (2, 5)), weight, bias, 1e-3  # so small that epsilon counts
    yield random.normal(0, 0.01, (2, 5)), weight, bias, 0.0


LAYERNORM = Exercise(
    solution=layernorm,
    starter='''
def layernorm(x, weight, bias, eps):
    """x: (tokens, dim); weight, bias: (dim,) -> a new array shaped like x."""
    raise NotImplementedError
''',
    hints=[
        "First subtract `x.mean(axis=-1, keepdims=True)`. What follows is RMSNorm, on the result.",
        "Divide by `np.sqrt(variance + eps)`, where the variance is the mean square of the centred row.",
        "Multiply by `weight`, and only then add `bias`.",
    ],
    cases=_norm_cases,
    mistakes={
        partial(_slipped_norm, slip): hint
        for slip, hint in {
            "rms": "That is RMSNorm with a bias. Subtract each row's mean first.",
            "uncentred": "You squared the original row. For the variance, subtract the mean before squaring.",
            "whole": "All the tokens share one mean. With `axis=-1, keepdims=True`, each has its own.",
            "one mean": "All the tokens share one mean. Use `axis=-1, keepdims=True` for it too.",
            "one variance": "All the tokens share one variance. Use `axis=-1, keepdims=True` for it too.",
            "two roots": "`std` is already the square root of the variance. Use `var`.",
            "columns": "You normalised each column over the tokens. A token's row is the last axis.",
            "sample": "You divided the squares by `dim - 1`. LayerNorm takes their plain mean.",
            "no root": "You divided by the variance. Take its square root.",
            "outside": "Epsilon goes inside the square root.",
            "no eps": "Add `eps` to the variance. It matters when a row is nearly constant.",
            "fixed eps": "You add a number of your own to the variance. Use the argument `eps`.",
            "no bias": "Add the bias at the end.",
            "bias first": "The bias was multiplied by the weight. Add it last.",
        }.items()
    },
    atol=1e-5,
)


def delta_rule(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: np.ndarray, state: np.ndarray
) -> np.ndarray:
    out = np.empty_like(v)
    for t in range(len(v)):
        state *= decay[t]
        error = v[t] - k[t] @ state  # what the memory gets wrong for this key
        state += np.outer(k[t], beta[t] * error)
        out[t] = q[t] @ state
    return out


def _slipped_delta(slip: str, q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Any:
    state, out = state.copy() if slip == "copy" else state, np.empty_like(v)
    state *= slip != "afresh"
    if slip == "unit keys":
        k = k / np.linalg.norm(k, axis=1, keepdims=True)
    for t in range(len(v)):
        stale = k[t] @ state
        state *= 1 if slip in ("no decay", "late decay") else decay[t]
        early = q[t] @ state
        recalled = {"sum": 0, "stale": stale, "error by query": early}.get(slip, k[t] @ state)
        writes = {"no beta": v[t] - recalled, "beta on v": beta[t] * v[t] - recalled}
        state += np.outer(k[t], writes.get(slip, beta[t] * (v[t] - recalled)))
        state *= decay[t] if slip == "late decay" else 1
        out[t] = {"early": early, "by key": k[t] @ state}.get(slip, q[t] @ state)
    if slip == "read at the end":
        out = q @ state
    return (out, state) if slip == "both" else out


def _memory_cases() -> Iterator[tuple[np.ndarray, ...]]:
    same_key, ones = np.array([[1.0, 0], [1, 0]]), np.ones(2)
    yield same_key, same_key.copy(), np.array([[5.0], [7]]), ones, ones.copy(), np.zeros((2, 1))
    random = np.random.default_rng(20)
    for state in (np.zeros((3, 2)), random.normal(size=(3, 2))):
        q, k = random.normal(size=(2, 4, 3))
        k /= np.linalg.norm(k, axis=1, keepdims=True)
        yield q, k, random.normal(size=(4, 2)), *random.uniform(0.3, 0.9, (2, 4)), state
    yield np.ones((2, 2)), same_key / 2, np.full((2, 1), 4.0), np.ones(2), np.ones(2), np.zeros((2, 1))
    decay, beta = np.array([0, 0.5]), np.array([0.5, 0])  # one token keeps nothing, and one writes nothing
    yield np.ones((2, 2)), np.eye(2), np.array([[5.0], [7]]), decay, beta, np.array([[2.0], [4]])


def _with_state(function: Function, *arguments: np.ndarray) -> Any:
    state = arguments[-1].copy()
    out = function(*arguments[:-1], state)
    return None if out is None else (out, state)


DELTA_RULE = Exercise(
    solution=delta_rule,
    starter='''
def delta_rule(q, k, v, decay, beta, state):
    """q, k: (tokens, key_size); v: (tokens, value_size); decay, beta: (tokens,);
    state: (key_size, value_size), changed in place -> out: (tokens, value_size)."""
    raise NotImplementedError
''',
    hints=[
        "Loop over the tokens, with one line for each of the four steps.",
        "`k[t] @ state` is what the memory holds for this key. The error is `v[t]` minus that.",
        "`state += np.outer(k[t], beta[t] * error)`. With `*=` and `+=`, the caller's array is changed.",
    ],
    cases=_memory_cases,
    observe=_with_state,
    observed="left `(out, state)` as",
    mistakes={
        partial(_slipped_delta, slip): hint
        for slip, hint in {
            "sum": "You added the whole value, so old and new pile up. Write only the error.",
            "copy": "The result is right, but the caller's state is unchanged. Use `*=` and `+=` on it.",
            "both": "Return only `out`. The caller already has `state`, which you changed in place.",
            "afresh": "You started from an empty memory. `state` holds what the earlier tokens wrote.",
            "early": "A token reads after it writes, as it attends to itself in attention.",
            "by key": "You read with the key. The output is what the query recalls.",
            "error by query": "You found the error with the query. Subtract what the key reads.",
            "read at the end": "Every query read the final state. Set `out[t]` inside the loop.",
            "no decay": "Nothing is forgotten. Multiply the state by `decay[t]` first.",
            "late decay": "The new value faded too. Decay comes before the write.",
            "stale": "You found the error before the decay. Decay first, and then ask what the memory holds.",
            "unit keys": "Use the keys as they are given. The model scales them before this step.",
            "no beta": "Multiply the error by `beta[t]`, the strength of the write.",
            "beta on v": "You multiplied only the value by `beta[t]`. It scales the whole error.",
        }.items()
    },
    atol=1e-5,
)

EXERCISES = [LAYERNORM, DELTA_RULE]
