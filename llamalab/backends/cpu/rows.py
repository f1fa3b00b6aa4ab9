"""Arithmetic on one row of floats, for the kernels. LLVM turns each loop into vector instructions."""

import functools
import math
from typing import Any

from numba import float32, int32

from llamalab.backends.cpu.compiling import Bytes, Floats, helper
from llamalab.backends.cpu.conversions import FLOAT_FORMATS, from_bits
from llamalab.backends.cpu.hardware import LANES
from llamalab.backends.cpu.memory import load, prefetch, store
from llamalab.backends.cpu.simd import broadcast, fma, horizontal_max, maximum


@helper
def copy(out: Floats, x: Floats, length: int) -> None:
    for i in range(length):
        out[i] = x[i]


@helper
def prefetch_bytes(first: Bytes, count: int) -> None:
    for line in range(0, count, 64):
        prefetch(first + line)


@helper
def clear(values: Floats, length: int) -> None:
    for i in range(length):
        values[i] = 0


@functools.cache
def widener_for(kind: str) -> Any:
    """The function that copies a row of F32, F16 or BF16 as float32."""
    dtype, to_floats = FLOAT_FORMATS[kind]
    itemsize = dtype.bitwidth // 8

    @helper
    def widen_row(out: Floats, stored: Bytes, length: int) -> None:
        whole = length - length % LANES
        for i in range(0, whole, LANES):
            store(out + i, to_floats(load(stored + i * itemsize, dtype, LANES)))
        for i in range(whole, length):
            store(out + i, to_floats(load(stored + i * itemsize, dtype, 1)))

    return widen_row


@helper(fastmath={"reassoc"})
def add_up(x: Floats, length: int) -> float:
    total = float32(0)
    for i in range(length):
        total += x[i]
    return total


@helper(fastmath={"reassoc", "contract"})  # the sum may run in any order, and so in several lanes at once
def dot(a: Floats, b: Floats, length: int) -> float:
    total = float32(0)
    for i in range(length):
        total += a[i] * b[i]
    return total


@helper(fastmath={"contract"})
def exp(x: float) -> float:
    """e**x for x <= 0, to about one part in ten million. Unlike `math.exp`, it can run in vectors.

    e**x = 2**n * e**rest, where n is the whole number nearest to x / ln 2. The rest is so small that a few
    terms of the Taylor series do, and 2**n is just an exponent field.
    """
    bounded = x if x > float32(-87) else float32(-87)
    n = float32(int32(bounded * float32(1 / math.log(2)) - float32(0.5)))
    rest = x - n * float32(355 / 512) - n * float32(math.log(2) - 355 / 512)  # the first product is exact
    series = float32(1 / 720) + rest * float32(1 / 5040)
    series = float32(1 / 6) + rest * (float32(1 / 24) + rest * (float32(1 / 120) + rest * series))
    series = float32(1) + rest * (float32(1) + rest * (float32(1 / 2) + rest * series))
    return float32(0) if x < float32(-87) else series * from_bits((int32(n) + 127) << 23)


@helper
def largest(x: Floats, length: int) -> float:
    """LLVM leaves a maximum in single steps, so this one is written in vectors. It may pass over a NaN."""
    whole, bests = length - length % LANES, broadcast(x[0], LANES)
    for i in range(0, whole, LANES):
        bests = maximum(load(x + i, float32, LANES), bests)
    best = horizontal_max(bests)
    for i in range(whole, length):
        best = x[i] if x[i] > best else best
    return best


@helper
def exponentiate(scores: Floats, length: int, scale: float) -> tuple[float, float]:
    """A softmax of `scores * scale` in place, but for the division. Returns the best, and the sum."""
    for i in range(length):
        scores[i] *= scale
    best = largest(scores, length)
    for i in range(length):
        scores[i] = exp(scores[i] - best)
    return best, add_up(scores, length)


@helper
def softmax_row(out: Floats, scores: Floats, length: int) -> None:
    copy(out, scores, length)
    _, total = exponentiate(out, length, float32(1))
    for i in range(length):
        out[i] /= total


@helper(fastmath={"contract"})
def add_mix(out: Floats, weights: Floats, rows: Floats, count: int, width: int, stride: int) -> None:
    """`out += weights @ rows`, for `count` rows that lie `stride` apart."""
    whole = width - width % 64
    for i in range(0, whole, 64):  # 64 sums at a time, which stay in the registers
        sums = load(out + i, float32, 64)
        for row in range(count):
            sums = fma(load(rows + row * stride + i, float32, 64), weights[row], sums)
        store(out + i, sums)
    for row in range(count if whole < width else 0):
        weight = weights[row]
        for i in range(whole, width):
            out[i] += weight * rows[row * stride + i]


@helper
def logistic(x: float) -> float:
    small = exp(-abs(x))  # which cannot overflow
    return (float32(1) if x > 0 else small) / (float32(1) + small)
