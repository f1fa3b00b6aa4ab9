"""Every operation in plain NumPy. The other backends are tested against this one."""

import sys
from collections.abc import Callable
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from llamalab.backends.contract import Backend, Forward, Ops, Pairing, Step
from llamalab.files.blocks import DECODERS, Array
from llamalab.files.tensor import BLOCKS, Tensor, stored_rows

TILE = 2**20  # weights that `matmul` widens at a time: they fit in the CPU's cache, and keep BLAS busy


def embed(table: Tensor, ids: np.ndarray) -> Array:
    """Look up one row for each token. Only those rows are widened to float32."""
    return _decode(table, stored_rows(table)[ids])  # (tokens, dim)


def rmsnorm(x: Array, weight: Array, eps: float) -> Array:
    """Divide each row of `x` by its root mean square, then multiply each column by its `weight`."""
    root_mean_square = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)  # (tokens, 1)
    return x / root_mean_square * weight  # (tokens, dim)


def matmul(x: Array, weight: Tensor) -> Array:
    """`x @ weight.T`, a tile of rows at a time, so that the whole matrix never exists in float32.

    F32 weights go in the same tiles. The sums then run in the same order and give the same bits.
    """
    rows = stored_rows(weight)
    decode: Callable[[np.ndarray], Array] = partial(_decode, weight)
    if weight.type == "F16" and _all_finite(weight) and np.abs(x).max() < 2**16:
        x, decode = x * np.float32(2.0**112), _shift_halves  # the two factors cancel exactly
    height = max(TILE // weight.shape[1], 1)
    out = np.empty((len(x), len(rows)), np.float32)
    for start in range(0, len(rows), height):
        out[:, start : start + height] = x @ decode(rows[start : start + height]).T
    return out  # (tokens, outputs)


def add(x: Array, y: Array) -> Array:
    return x + y


def scale(x: Array, factor: float) -> Array:
    return x * factor


def rope(x: Array, cos: Array, sin: Array, pairing: Pairing) -> Array:
    """Turn each pair of values in each head by its angle. Values past the pairs stay as they are."""
    pairs = cos.shape[-1]
    if pairing == "adjacent":
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    cos, sin = cos[:, None], sin[:, None]  # (tokens, 1, pairs): all heads turn alike
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out  # (tokens, heads, head_size)


def attention_scores(q: Array, keys: Array, scale: float) -> Array:
    """How well each query matches each key. A key that comes after the query scores -inf."""
    (tokens, heads, head_size), (seen, kv_heads, _) = q.shape, keys.shape
    # Neighbouring query heads share one key head.
    groups = q.transpose(1, 0, 2).reshape(kv_heads, -1, head_size)  # (kv_heads, group * tokens, head_size)
    scores = (groups @ keys.transpose(1, 2, 0)).reshape(heads, tokens, seen) * scale
    future = np.arange(seen) > np.arange(seen - tokens, seen)[:, None]  # the queries are the last tokens
    return np.where(future, np.float32(-np.inf), scores)  # (heads, tokens, seen)


def softmax(scores: Array) -> Array:
    """Turn each row into positive weights that sum to 1."""
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))  # without the max, exp could overflow
    return odds / odds.sum(axis=-1, keepdims=True)


def attention_mix(weights: Array, values: Array) -> Array:
    """For each token and head, the weighted sum of the values."""
    (heads, tokens, seen), (_, kv_heads, head_size) = weights.shape, values.shape
    mixed = weights.reshape(kv_heads, -1, seen) @ values.transpose(1, 0, 2)
    return mixed.reshape(heads, tokens, head_size).transpose(1, 0, 2)  # (tokens, heads, head_size)


def swiglu(gate: Array, up: Array) -> Array:
    """`gate` decides how much of each value of `up` gets through."""
    with np.errstate(over="ignore"):  # a very negative gate divides by infinity, and 0 is right
        return gate / (1 + np.exp(-gate)) * up


def append(stored: Array, new: Array, start: int) -> Array:
    """Write these tokens' keys or values into the cache, and return all so far."""
    by_token = stored.transpose(1, 0, 2)  # the cache keeps each head's rows together
    by_token[start : start + len(new)] = new
    return by_token[: start + len(new)]  # (seen, kv_heads, head_size)


def last_row(x: Array) -> Array:
    return x[-1:]


def _decode(matrix: Tensor, rows: np.ndarray) -> Array:
    blocks = rows if matrix.type in ("F32", "F16", "BF16") else rows.reshape(-1, BLOCKS[matrix.type][1])
    return DECODERS[matrix.type](blocks).reshape(len(rows), -1)


def _shift_halves(rows: np.ndarray) -> Array:
    """Finite halves as float32, several times faster than `astype`, but 2**112 times too small.

    That is because the exponent counted from 15, and is now read as counting from 127.
    """
    bits = rows.view(np.int16).astype(np.int32)  # the sign fills the new top bits
    bits <<= 13  # the 10 bits of the fraction move to the top of float32's 23
    bits &= ~0x7000_0000  # the exponent grows from 5 bits to 8: clear the copies of the sign there
    return bits.view(np.float32)


_finite: WeakKeyDictionary[Tensor, bool] = WeakKeyDictionary()


def _all_finite(matrix: Tensor) -> bool:
    """Infinity and NaN have all five exponent bits set, so they are the largest patterns of each sign."""
    if matrix not in _finite:
        _finite[matrix] = (
            matrix.data.view(np.int16).max() < 0x7C00 and matrix.data.view(np.uint16).max() < 0xFC00
        )
    return _finite[matrix]


class NumpyBackend(Backend):
    name = "numpy"
    ops = cast(Ops, sys.modules[__name__])  # the functions above

    def run(self, forward: Forward, step: Step, storage: Array) -> Array:
        return self.step_through(forward, self.ops, step, storage)
