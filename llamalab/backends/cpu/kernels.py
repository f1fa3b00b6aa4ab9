"""The small operations of reference.py, as loops. LLVM turns each inner loop into vector instructions."""

import math

from numba import float32, int32

from llamalab.backends.cpu.compiling import Floats, Kernel, Task, helper, share
from llamalab.backends.cpu.simd import from_bits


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


@Kernel
def rmsnorm(task: Task, out: Floats, x: Floats, weight: Floats, rows: int, width: int, eps: float) -> None:
    first, last = share(task, rows)
    for at in range(first * width, last * width, width):
        factor = float32(1) / math.sqrt(dot(x + at, x + at, width) / float32(width) + eps)
        for i in range(width):
            out[at + i] = x[at + i] * factor * weight[i]


@Kernel
def add(task: Task, out: Floats, x: Floats, y: Floats, rows: int, width: int, y_stride: int) -> None:
    """A bias has a stride of 0: every row gets the same one."""
    first, last = share(task, rows)
    for row in range(first, last):
        for i in range(width):
            out[row * width + i] = x[row * width + i] + y[row * y_stride + i]


@Kernel
def scale(task: Task, out: Floats, x: Floats, size: int, factor: float) -> None:
    first, last = share(task, size)
    for i in range(first, last):
        out[i] = x[i] * factor


@Kernel
def rope(
    task: Task, out: Floats, x: Floats, cos: Floats, sin: Floats,
    tokens: int, heads: int, head_size: int, pairs: int, adjacent: int,
) -> None:  # fmt: skip
    first, last = share(task, tokens * heads)
    for row in range(first, last):
        before, after, angles = x + row * head_size, out + row * head_size, row // heads * pairs
        for i in range(pairs):
            a, b = (2 * i, 2 * i + 1) if adjacent else (i, i + pairs)
            u, v = before[a], before[b]
            after[a] = u * cos[angles + i] - v * sin[angles + i]
            after[b] = u * sin[angles + i] + v * cos[angles + i]
        for i in range(2 * pairs, head_size):
            after[i] = before[i]


@Kernel
def swiglu(task: Task, out: Floats, gate: Floats, up: Floats, size: int) -> None:
    first, last = share(task, size)
    for i in range(first, last):
        small = exp(-abs(gate[i]))  # the sigmoid is written with this, which cannot overflow
        out[i] = gate[i] * (float32(1) if gate[i] > 0 else small) / (float32(1) + small) * up[i]


@Kernel
def append(
    task: Task, out: Floats, new: Floats, tokens: int, kv_heads: int, head_size: int, context: int, start: int
) -> None:
    first, last = share(task, tokens * kv_heads)
    for row in range(first, last):
        slot = out + (row % kv_heads * context + start + row // kv_heads) * head_size
        for i in range(head_size):
            slot[i] = new[row * head_size + i]
