"""Small pieces that several kernels use."""

import math
from typing import Any

from numpy import float32, int64

from llamalab.backends.cuda.hardware import (
    WARP,
    Floats,
    barrier,
    exp,
    float_as_bits,
    load_4_floats,
    reciprocal,
    shuffle,
)
from llamalab.backends.cuda.ptx import device

# A bare 0.0 would be a float64, and would make every sum that it touches one too.
ZERO, ONE = float32(0), float32(1)
NOTHING = float32(-0.0)  # adding this changes no float, not even -0.0, so the compiler drops the addition
LOWEST = float32(-3.4028235e38)  # to start a maximum from: -inf minus -inf would be NaN
MINUS_INFINITY = float32("-inf")

Octet = Any  # a tuple of eight float32


@device
def natural(index: int) -> int:
    """A thread's index, unchanged. But now the compiler knows that it is not negative, and can drop the
    instructions that Python's rules for `//`, `%` and negative indices would need."""
    return index & 1023


@device
def choose(options: Any, number: int) -> Any:
    """`options[number]` of up to three, with no check of the index.

    Tests for equality would be compiled to a `switch`, which keeps a loop around it from being unrolled.
    """
    later = options[-1] if number > 1 else options[len(options) // 2]
    return later if number > 0 else options[0]


@device
def warp_sum(value: Any) -> Any:
    """Every lane gets the sum over its warp, in five swaps."""
    for level in range(5):
        value += shuffle(value, 1 << level)
    return value


@device
def warp_max(value: Any) -> Any:
    for level in range(5):
        value = max(value, shuffle(value, 1 << level))
    return value


@device
def team_sum(value: Any, levels: int) -> Any:
    """The same within each *team* of 2**levels neighbouring lanes."""
    for level in range(levels):
        value += shuffle(value, 1 << level)
    return value


@device
def block_sum(value: Any, thread: int, by_warp: Floats) -> Any:
    """Every thread gets the sum over its block. `by_warp` is shared, with a place for each warp."""
    value = warp_sum(value)
    if thread % WARP == 0:
        by_warp[thread // WARP] = value
    barrier()
    total = ZERO
    for warp in range(len(by_warp)):
        total += by_warp[warp]
    barrier()  # all have read it, so it can be used again
    return total


@device
def block_max(value: Any, thread: int, by_warp: Floats) -> Any:
    value = warp_max(value)
    if thread % WARP == 0:
        by_warp[thread // WARP] = value
    barrier()
    for warp in range(len(by_warp)):
        value = max(value, by_warp[warp])
    barrier()
    return value


@device
def load_float(x: Floats, at: int) -> Any:
    return x[at]


def quad_loader(load_one: Any, load_four: Any, is_aligned: bool) -> Any:
    @device
    def load_quad(x: Any, row: int, column: int, width: int) -> Any:
        """Four values of a row from `column` on, with zeros past the row's end."""
        at = row * width + column
        if width % 64 and column >= width:  # no caller goes past the next multiple of 64
            return ZERO, ZERO, ZERO, ZERO
        if is_aligned and width % 4 == 0:
            return load_four(x, at)
        left = width - column
        return (
            load_one(x, at),
            load_one(x, at + 1) if left > 1 else ZERO,
            load_one(x, at + 2) if left > 2 else ZERO,
            load_one(x, at + 3) if left > 3 else ZERO,
        )

    return load_quad


load_quad = quad_loader(load_float, load_4_floats, is_aligned=True)


@device
def load_octet(x: Floats, row: int, octet: int, width: int) -> Octet:
    """The `octet`-th eight values of a row."""
    if width % 8 == 0:
        return load_4_floats(x, row * width + 8 * octet) + load_4_floats(x, row * width + 8 * octet + 4)
    return load_quad(x, row, 8 * octet, width) + load_quad(x, row, 8 * octet + 4, width)


@device
def add_dot(total: Any, a: Any, b: Any) -> Any:
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@device
def dot(a: Any, b: Any) -> Any:
    return add_dot(NOTHING, a, b)


@device
def times(a: Octet, b: Octet) -> Octet:
    return (
        a[0] * b[0],
        a[1] * b[1],
        a[2] * b[2],
        a[3] * b[3],
        a[4] * b[4],
        a[5] * b[5],
        a[6] * b[6],
        a[7] * b[7],
    )


@device
def rank(value: Any) -> Any:
    """A whole number of 32 bits that sorts as the floats do, and gives even NaN a place."""
    bits = int64(float_as_bits(value + ZERO))  # adding 0 makes -0.0 into 0.0
    return 0xFFFF_FFFF - bits if bits >> 31 else bits + 0x8000_0000


@device
def sigmoid(x: Any) -> Any:
    return reciprocal(ONE + exp(-x))


@device
def silu(x: Any) -> Any:
    return x * sigmoid(x)


GELU_SLOPE = float32(2 * math.sqrt(2 / math.pi))


@device
def gelu(x: Any) -> Any:
    """The tanh form: (1 + tanh(y)) / 2 is sigmoid(2 * y)."""
    return x * sigmoid(GELU_SLOPE * (x + float32(0.044715) * x * x * x))


ACTIVATIONS = {"sigmoid": sigmoid, "silu": silu, "gelu": gelu}


def unrolled(body: Any, count: int) -> Any:
    """A function `(first, args)` that calls `body(index, args)` for `count` indices, a power of two.

    The compiler does not unroll a long loop by itself, and so moves an array that the loop indexes out of
    the registers and into memory.
    """
    if count == 1:
        return body
    half, half_count = unrolled(body, count // 2), count // 2

    @device
    def both_halves(first: int, args: Any) -> None:
        half(first, args)
        half(first + half_count, args)

    return both_halves
