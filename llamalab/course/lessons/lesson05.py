"""Lesson 05, The forward pass: RMSNorm and SwiGLU. Both have the signatures that `with_ops` takes."""

from collections.abc import Iterator

import numpy as np

from llamalab.course.exercise import Exercise


def rmsnorm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    mean_square = np.mean(x * x, axis=-1, keepdims=True)  # one for each row
    return x / np.sqrt(mean_square + eps) * weight


def _norm_cases() -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    for x, weight, eps in [
        ([[1, 7]], [1, 10], 0.0),
        ([[1, -7], [30, 40]], [2, 3], 1e-5),
        ([[0.001, -0.002, 0.003], [0, 0, 0]], [1, 2, 3], 1e-5),  # small enough for eps to matter
        ([[1, 2, 3]], [1, 1, 1], 0.5),
        ([1, 7], [1, 10], 0.0),
    ]:
        yield np.array(x, np.float32), np.array(weight, np.float32), eps
    random = np.random.default_rng(5)
    yield random.standard_normal((2, 3, 8), np.float32), random.standard_normal(8, np.float32), 1e-6


def _mean_square(x: np.ndarray, axis: int | None = -1) -> np.ndarray:
    return np.mean(x * x, axis=axis, keepdims=True)


RMSNORM = Exercise(
    solution=rmsnorm,
    starter='''
def rmsnorm(x, weight, eps):
    """x: (..., dim); weight: (dim,); eps: a small float -> a new array shaped like x."""
    raise NotImplementedError
''',
    hints=[
        "Square the numbers, take the mean of each row, add `eps`, and take the square root.",
        "`np.mean(x * x, axis=-1, keepdims=True)` is each row's mean square, in a shape that you can divide "
        "by.",
        "Divide `x` by `np.sqrt(mean_square + eps)`, and then multiply by `weight`.",
    ],
    cases=_norm_cases,
    mistakes={
        lambda x, w, eps: rmsnorm(x, np.ones_like(w), eps): (
            "You have normalised the rows correctly. Now multiply by `weight`."
        ),
        lambda x, w, eps: x / (_mean_square(x) + eps) * w: (
            "You divided by the mean square. Take its square root."
        ),
        lambda x, w, eps: x / np.sqrt(_mean_square(x) * len(w) + eps) * w: (
            "You took the square root of the sum of the squares, which is the row's length. Use their mean."
        ),
        lambda x, w, eps: rmsnorm(x - x.mean(axis=-1, keepdims=True), w, eps): (
            "You subtracted the row's mean. That is LayerNorm, an older design. RMSNorm only rescales."
        ),
        lambda x, w, eps: x / np.sqrt(x.var(axis=-1, keepdims=True) + eps) * w: (
            "`std` and `var` subtract the row's mean before squaring. The root mean square does not."
        ),
        lambda x, w, eps: rmsnorm(x * w, np.ones_like(w), eps): (
            "You multiplied by `weight` first, which changes the row's size. It comes last."
        ),
        lambda x, w, eps: x / np.sqrt(_mean_square(x, None) + eps) * w: (
            "You took one mean for the whole array, so one token affects another. Use `axis=-1`."
        ),
        lambda x, w, eps: x / np.sqrt(_mean_square(x, min(1, x.ndim - 1)) + eps) * w: (
            "`axis=1` is the last axis only when there are two. Use `axis=-1`."
        ),
        lambda x, w, eps: x / np.sqrt(np.mean(x * x, axis=-1) + eps) * w: (
            "Use `keepdims=True`. Without it, NumPy applies each row's mean to a column instead."
        ),
        lambda x, w, eps: rmsnorm(x, w, 0): "You left out `eps`, so a row of zeros becomes 0 / 0.",
        lambda x, w, eps: rmsnorm(x, w, 1e-5): "Use the `eps` that you are given: it differs between models.",
        lambda x, w, eps: x / (np.sqrt(_mean_square(x)) + eps) * w: "`eps` belongs inside the square root.",
    },
    atol=1e-6,
)


def swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # a very negative gate gives 1 / infinity, and 0 is right
        sigmoid = 1 / (1 + np.exp(-gate))
    return gate * sigmoid * up


def _gate_cases() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    yield np.array([[-10, 0, 1, 10]], np.float32), np.full((1, 4), 2, np.float32)
    random = np.random.default_rng(5)
    yield 3 * random.standard_normal((3, 5), np.float32), random.standard_normal((3, 5), np.float32)
    yield np.array([[-200, 200]], np.float32), np.array([[3, -3]], np.float32)  # exp(200) is no float32
    yield np.array([[-30_000, 30_000]], np.float32), np.ones((1, 2), np.float32)  # too large to clip


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


SWIGLU = Exercise(
    solution=swiglu,
    starter='''
def swiglu(gate, up):
    """gate, up: (tokens, ffn_dim) -> silu(gate) * up, of the same shape."""
    raise NotImplementedError
''',
    hints=[
        "Each number is treated on its own: there is no sum, and no axis to name.",
        "`silu(gate)` is `gate / (1 + np.exp(-gate))`. Multiply that by `up`.",
    ],
    cases=_gate_cases,
    mistakes={
        lambda gate, up: swiglu(
            up, gate
        ): "You swapped the two. `gate` goes through SiLU, and `up` does not.",
        lambda gate, up: _sigmoid(gate) * up: (
            "That is 1 / (1 + exp(-gate)), which is never above 1. SiLU is gate / (1 + exp(-gate))."
        ),
        lambda gate, up: gate * _sigmoid(gate): "That is SiLU alone. Multiply it by `up`.",
        lambda gate, up: gate * _sigmoid(-gate) * up: (
            "Your function keeps the negative gates instead of the positive ones. Use `np.exp(-gate)`."
        ),
        lambda gate, up: np.maximum(gate, 0) * up: "That is ReLU, with a sharp corner. SiLU is smooth.",
        lambda gate, up: swiglu(
            gate * up, np.ones_like(up)
        ): "Apply SiLU to `gate` alone, and then multiply.",
        lambda gate, up: gate * _sigmoid(gate) + up: "You added `up`. Multiply by it instead.",
        lambda gate, up: gate * np.exp(gate) / (1 + np.exp(gate)) * up: (
            "For a large gate, `np.exp(gate)` overflows, and the result is NaN. "
            "Divide `gate` by `1 + np.exp(-gate)` instead."
        ),
    },
    atol=1e-5,
)

EXERCISES = [RMSNORM, SWIGLU]
