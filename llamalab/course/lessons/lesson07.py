"""Lesson 07, RoPE: the tables, the rotation, and the reordering between the two pairings."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from llamalab import rope
from llamalab.course.exercise import Description, Exercise

Tables = tuple[np.ndarray, np.ndarray]


def rope_tables(context: int, head_size: int, theta: float) -> tuple[np.ndarray, np.ndarray]:
    pair_numbers = np.arange(head_size // 2)
    frequencies = theta ** (-2 * pair_numbers / head_size)  # (pairs,)
    angles = np.outer(np.arange(context), frequencies)  # (context, pairs), still in float64
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _table_cases() -> Iterator[tuple[int, int, float]]:
    yield from [(2, 4, 100.0), (3, 4, 100.0), (5, 8, 10_000.0), (1, 2, 10.0), (20_000, 16, 500_000.0)]
    yield 2, 4, 6.25  # theta need not be whole


def _tables(positions: np.ndarray, frequencies: np.ndarray) -> Tables:
    angles = np.outer(positions, frequencies)
    return np.cos(angles), np.sin(angles)


def _powers(size: int) -> np.ndarray:
    return np.arange(0, size, 2) / size


def _drift_named(function: Callable[..., Any], context: int, size: int, theta: float) -> Any:
    """Give one name to all the slightly different errors that float32 causes at high positions."""
    tables = function(context, size, theta)
    exact = rope.precompute(context, size, theta)
    try:
        error = np.abs(np.asarray(tables) - exact).max(axis=(0, 2))  # by position
    except (TypeError, ValueError):
        return tables
    drifts = error[:2].max() <= 2e-6 < error.max() < 0.02
    return Description("tables that drift at far positions") if drifts else tables


ROPE_TABLES = Exercise(
    solution=rope_tables,
    starter='''
def rope_tables(context, head_size, theta):
    """Return (cos, sin), each of shape (context, head_size // 2).

    Row p is for position p, and column i is for pair i.
    """
    raise NotImplementedError
''',
    hints=[
        "Start with one frequency for each pair: `theta ** (-2 * i / head_size)`, for i = 0, 1, 2, ...",
        "An angle is a position times a frequency. `np.outer(positions, frequencies)` gives them all.",
    ],
    cases=_table_cases,
    mistakes={
        lambda n, size, theta: _tables(np.arange(n), theta ** -_powers(size))[::-1]: (
            "You returned (sin, cos). The order is (cos, sin)."
        ),
        lambda n, size, theta: _tables(np.arange(n), theta ** _powers(size)): (
            "Your later pairs rotate faster, but they should be slower. The power of theta is negative."
        ),
        lambda n, size, theta: _tables(np.arange(n), theta ** (-_powers(size) / 2)): (
            "Your power is -i / head_size. There are only head_size / 2 pairs, so it is -2i / head_size."
        ),
        lambda n, size, theta: _tables(np.arange(n), theta ** (-2 * _powers(size))): (
            "Your power is -4i / head_size. `np.arange(0, head_size, 2)` is already 2i, so do not double it."
        ),
        lambda n, size, theta: _tables(np.arange(1, n + 1), theta ** -_powers(size)): (
            "Your positions start at 1. The first token is at position 0, where every angle is 0."
        ),
        lambda n, size, theta: _tables(theta ** -_powers(size), np.arange(n)): (
            "Your tables are transposed. Each row is a position, and each column a pair."
        ),
        lambda n, size, theta: _tables(np.arange(n), theta ** (-2 * np.arange(size) / size)): (
            "You have a column for each component. There should be one for each pair: head_size // 2 in all."
        ),
        lambda n, size, theta: _tables(np.arange(n), 10_000.0 ** -_powers(size)): (
            "You used 10,000, which is Llama 2's theta. Use the one that you are given."
        ),
        lambda n, size, theta: _tables(np.arange(n), (theta ** -_powers(size)).astype(np.float32)): (
            "Your tables drift away from the right values at high positions. The frequencies or the angles "
            "were rounded, probably to float32. Keep both in float64, and convert only the finished tables."
        ),
    },
    observe=_drift_named,
    rtol=0,
    atol=2e-6,
)


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    a, b = x[..., 0::2], x[..., 1::2]  # each (tokens, heads, pairs)
    cos, sin = cos[:, None], sin[:, None]  # (tokens, 1, pairs): the same for every head
    out = np.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def _rotate_cases() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    # A quarter turn for the first pair, and none for the second.
    yield np.array([[[1.0, 2, 3, 4]]], np.float32), np.array([[0.0, 1]]), np.array([[1.0, 0]])
    random = np.random.default_rng(7)
    for tokens, heads, size in [(2, 2, 4), (5, 3, 8), (1, 9, 64)]:
        angles = random.uniform(0, 6, (tokens, size // 2))
        yield random.normal(size=(tokens, heads, size)).astype(np.float32), np.cos(angles), np.sin(angles)


def _turned(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, sign: int = -1) -> Tables:
    """The new first components and the new second ones, given tables that already line up with `x`."""
    a, b = x[..., 0::2], x[..., 1::2]
    return a * cos + sign * b * sin, a * sin + b * cos


def _woven(halves: Tables) -> np.ndarray:
    return np.stack(halves, axis=-1).reshape(*halves[0].shape[:-1], -1)


def _by_halves(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate(_turned(_woven((a, b)), cos[:, None], sin[:, None]), axis=-1)


def _overwriting(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    first, _ = _turned(x, cos[:, None], sin[:, None])
    return _woven((first, first * sin[:, None] + x[..., 1::2] * cos[:, None]))


ROTATE = Exercise(
    solution=rotate,
    starter='''
def rotate(x, cos, sin):
    """Return a new array of the same shape as x, with every pair rotated.

    x: (tokens, heads, head_size)
    cos, sin: (tokens, head_size // 2)
    """
    raise NotImplementedError
''',
    hints=[
        "`x[..., 0::2]` holds the first component of every pair, and `x[..., 1::2]` the second.",
        "`cos[:, None]` has the shape (tokens, 1, pairs), so NumPy repeats it for every head.",
        "Fill a new array: `out[..., 0::2] = a * cos - b * sin`, and likewise `out[..., 1::2]`.",
    ],
    cases=_rotate_cases,
    mistakes={
        _by_halves: "You paired i with i + head_size / 2, as NeoX does. Here the pairs are 2i and 2i + 1.",
        lambda x, cos, sin: rotate(x, cos, -sin): (
            "You rotated clockwise. The minus sign belongs in the first component: `a * cos - b * sin`."
        ),
        lambda x, cos, sin: _woven(_turned(x, cos[:, None], sin[:, None], 1)): (
            "A minus sign is missing, so this is not a rotation. The first component is `a * cos - b * sin`."
        ),
        lambda x, cos, sin: np.concatenate(_turned(x, cos[:, None], sin[:, None]), axis=-1): (
            "The numbers are right, but their order is wrong. The pairs' first components belong in "
            "`out[..., 0::2]`, and their second components in `out[..., 1::2]`."
        ),
        lambda x, cos, sin: _woven(_turned(x, cos, sin)): (
            "NumPy matched the tables' rows to the heads of `x`, not its tokens. "
            "Give the tables an axis for the heads: `cos[:, None]`."
        ),
        lambda x, cos, sin: (x[..., 0::2] + 1j * x[..., 1::2]) * (cos + 1j * sin)[:, None]: (
            "The rotation is right, but your result is complex. Store `.real` and `.imag` as neighbours."
        ),
        _overwriting: (
            "The second component was computed from the new first one. A slice is a view, so writing to "
            "the array changed it. Read from `x`, and write to another array."
        ),
    },
    atol=1e-5,
)


def half_to_adjacent(weight: np.ndarray, heads: int) -> np.ndarray:
    by_half = weight.reshape(heads, 2, -1, weight.shape[1])  # (heads, 2, pairs, dim)
    by_pair = by_half.swapaxes(1, 2)  # (heads, pairs, 2, dim)
    return by_pair.reshape(weight.shape)


def _weight_cases() -> Iterator[tuple[np.ndarray, int]]:
    for heads, size, dim in [(1, 6, 1), (2, 6, 1), (3, 8, 24), (2, 16, 5)]:
        yield np.arange(heads * size * dim).reshape(-1, dim), heads
    yield np.arange(8).reshape(4, 2) / 8, 1  # real weights are not whole numbers


HALF_TO_ADJACENT = Exercise(
    solution=half_to_adjacent,
    starter='''
def half_to_adjacent(weight, heads):
    """Reorder the rows of each head, so that the two rows of a pair are adjacent.

    weight: (heads * head_size, dim). The result has the same shape.
    """
    raise NotImplementedError
''',
    hints=[
        "Only the order changes. In each head, take rows alternately from its first and second halves.",
        "Reshape to (heads, 2, pairs, dim). Which two axes must change places before you reshape back?",
    ],
    cases=_weight_cases,
    mistakes={
        lambda w, heads: w.reshape(heads, -1, 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape): (
            "You converted from adjacent to half. Reshape each head to (2, pairs), not (pairs, 2)."
        ),
        lambda w, heads: half_to_adjacent(w, 1): (
            "You interleaved the two halves of the whole matrix. Do it separately for each head."
        ),
        lambda w, heads: w: (
            "The rows have not moved, because reshaping keeps their order. Swap two axes between reshapes."
        ),
    },
)

EXERCISES = [ROPE_TABLES, ROTATE, HALF_TO_ADJACENT]
