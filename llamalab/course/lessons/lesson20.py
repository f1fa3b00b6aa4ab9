"""Lesson 20, From GPT-2 to today: LayerNorm, a router and the delta rule."""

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
    divisors = {"outside": np.sqrt(variance) + eps, "no eps": np.sqrt(variance), "no root": variance + eps}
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
            "uncentred": "You divided by the size of the row as it came. Square it after centring it.",
            "whole": "All the tokens share one mean. With `axis=-1, keepdims=True`, each has its own.",
            "columns": "You normalised each column over the tokens. A token's row is the last axis.",
            "sample": "You divided the squares by `dim - 1`. LayerNorm takes their plain mean.",
            "no root": "You divided by the variance. Take its square root.",
            "outside": "Epsilon goes inside the square root.",
            "no eps": "Add `eps` to the variance. It matters when a row is nearly constant.",
            "no bias": "Add the bias at the end.",
            "bias first": "The bias was multiplied by the weight. Add it last.",
        }.items()
    },
    atol=1e-5,
)


def route(scores: np.ndarray, k: int) -> np.ndarray:
    kth_best = np.sort(scores, axis=-1)[:, [-k]]  # (tokens, 1)
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True)) * (scores >= kth_best)
    return odds / odds.sum(axis=-1, keepdims=True)


def _slipped_route(slip: str, scores: np.ndarray, k: int) -> np.ndarray:
    ranked = {"worst": -scores, "shared": scores.sum(axis=0, keepdims=True)}.get(slip, scores)
    kept = np.broadcast_to(ranked >= np.sort(ranked, axis=-1)[:, [-k]], scores.shape)
    if slip == "zeroed":
        scores, kept = scores * kept, np.ones_like(kept)
    largest = scores.max(axis=None if slip == "one max" else -1, keepdims=True)
    odds = np.exp(scores if "overflow" in slip else scores - largest)
    if slip == "unscaled":
        return odds / odds.sum(axis=-1, keepdims=True) * kept
    odds = {"all": odds, "equal": 1.0 * kept, "overflow": np.where(kept, odds, 0)}.get(slip, odds * kept)
    return odds / odds.sum(axis=-1, keepdims=True)


def _route_cases() -> Iterator[tuple[np.ndarray, int]]:
    yield np.log([[1.0, 6, 2]]), 2
    scores = np.random.default_rng(20).normal(size=(3, 5))
    yield from ((scores, k) for k in (2, 1, 5))
    yield scores - 9, 3
    yield scores + 1000, 3
    yield scores + np.array([[1000], [0], [0]]), 3  # one token's scores dwarf the others'


ROUTE = Exercise(
    solution=route,
    starter='''
def route(scores, k):
    """scores: (tokens, experts) -> shares of that shape. In each row, k sum to 1 and the rest are 0."""
    raise NotImplementedError
''',
    hints=[
        "`np.sort(scores, axis=-1)[:, [-k]]` is each token's k-th best score, as a column.",
        "Give every lower score `-np.inf`, as the causal mask does, and then take each row's softmax.",
    ],
    cases=_route_cases,
    mistakes={
        partial(_slipped_route, slip): hint
        for slip, hint in {
            "all": "Every expert has a share, so every expert would have to run. Keep only the best `k`.",
            "unscaled": "The shares that are left sum to less than 1. Divide them by their sum.",
            "worst": "You kept the lowest scores. NumPy sorts upwards, so the best come last.",
            "shared": "All the tokens got the same experts. Each token chooses its own.",
            "equal": "The chosen experts all got the same share. Take the softmax of their scores.",
            "zeroed": "A score of 0 still gets a share, since `exp(0)` is 1. Use `-np.inf`.",
            "overflow": "`exp` overflowed. Subtract each row's largest score first.",
            "masked overflow": "`exp` overflowed, and `inf * 0` is NaN. Subtract each row's largest first.",
            "one max": "You subtracted the largest score of all, so a low row became 0 / 0. Use each row's.",
        }.items()
    },
    atol=1e-6,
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


def _slipped_delta(slip: str, q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> np.ndarray:
    state, out = state.copy() if slip == "copy" else state, np.empty_like(v)
    state *= slip != "afresh"
    for t in range(len(v)):
        stale = k[t] @ state
        state *= 1 if slip in ("no decay", "late decay") else decay[t]
        early = q[t] @ state
        recalled = {"sum": 0, "stale": stale}.get(slip, k[t] @ state)
        writes = {"no beta": v[t] - recalled, "beta on v": beta[t] * v[t] - recalled}
        state += np.outer(k[t], writes.get(slip, beta[t] * (v[t] - recalled)))
        state *= decay[t] if slip == "late decay" else 1
        out[t] = {"early": early, "by key": k[t] @ state}.get(slip, q[t] @ state)
    return out


def _memory_cases() -> Iterator[tuple[np.ndarray, ...]]:
    same_key, ones = np.array([[1.0, 0], [1, 0]]), np.ones(2)
    yield same_key, same_key.copy(), np.array([[5.0], [7]]), ones, ones.copy(), np.zeros((2, 1))
    random = np.random.default_rng(20)
    for state in (np.zeros((3, 2)), random.normal(size=(3, 2))):
        q, k = random.normal(size=(2, 4, 3))
        k /= np.linalg.norm(k, axis=1, keepdims=True)
        yield q, k, random.normal(size=(4, 2)), *random.uniform(0.3, 0.9, (2, 4)), state


def _with_state(function: Function, *arguments: np.ndarray) -> Any:
    state = arguments[-1].copy()
    out = function(*arguments[:-1], state)
    return None if out is None else (out, state)


DELTA_RULE = Exercise(
    solution=delta_rule,
    starter='''
def delta_rule(q, k, v, decay, beta, state):
    """q, k: (tokens, key_size); v: (tokens, value_size); decay, beta: (tokens,) -> out, shaped like v."""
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
            "afresh": "You started from an empty memory. `state` holds what the earlier tokens wrote.",
            "early": "A token reads after it writes, as it attends to itself in attention.",
            "by key": "You read with the key. The output is what the query recalls.",
            "no decay": "Nothing is forgotten. Multiply the state by `decay[t]` first.",
            "late decay": "The new value faded too. Decay comes before the write.",
            "stale": "You found the error before the decay. Decay first, and then ask what the memory holds.",
            "no beta": "Multiply the error by `beta[t]`, the strength of the write.",
            "beta on v": "You multiplied only the value by `beta[t]`. It scales the whole error.",
        }.items()
    },
    atol=1e-5,
)

EXERCISES = [LAYERNORM, ROUTE, DELTA_RULE]
