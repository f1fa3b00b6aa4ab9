"""Small pieces that several kernels use."""

from typing import Any

from numpy import float32

from llamalab.backends.cuda.hardware import WARP, Floats, barrier, exp, load_4_floats, reciprocal, shuffle
from llamalab.backends.cuda.ptx import device

# A bare 0.0 would be a float64, and would make every sum that it touches one too.
ZERO, ONE = float32(0), float32(1)
LOWEST = float32(-3.4028235e38)  # to start a maximum from: -inf minus -inf would be NaN
MINUS_INFINITY = float32("-inf")

# A graph's launches have fixed arguments, so what changes between replays is in an array, `step`.
START, TOKENS, CACHE = range(3)  # the first token's slot, the number of tokens, the KV cache's address

Octet = Any  # a tuple of eight float32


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
def load_quad(x: Floats, row: int, column: int, width: int) -> Any:
    """Four values of a row from `column` on, with zeros past the row's end."""
    at = row * width + column
    if width % 32 and column >= width:  # no caller goes past the next multiple of 32
        return ZERO, ZERO, ZERO, ZERO
    if width % 4 == 0:
        return load_4_floats(x, at)
    left = width - column
    return (
        x[at],
        x[at + 1] if left > 1 else ZERO,
        x[at + 2] if left > 2 else ZERO,
        x[at + 3] if left > 3 else ZERO,
    )


@device
def load_octet(x: Floats, row: int, octet: int, width: int) -> Octet:
    """The `octet`-th eight values of a row."""
    if width % 8 == 0:
        return load_4_floats(x, row * width + 8 * octet) + load_4_floats(x, row * width + 8 * octet + 4)
    return load_quad(x, row, 8 * octet, width) + load_quad(x, row, 8 * octet + 4, width)


@device
def dot(a: Any, b: Any) -> Any:
    total = a[0] * b[0]
    for i in range(1, len(a)):
        total += a[i] * b[i]
    return total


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
def gate_value(gate: Any, up: Any) -> Any:
    """SwiGLU, for one value."""
    return gate * reciprocal(ONE + exp(-gate)) * up
