"""The operations of reference.py, one kernel each, in the same order and as simple as they can be.

These run wherever fusion.py finds nothing to fuse, as it does next to a value that a user looks at or
changes. Most give each value of the result a thread of its own: `cuda.grid(1)` is a thread's number in the
whole grid. `matmul` is in matvec.py, and the last operations are in experts.py and deltanet.py.
"""

import math
from typing import Any

from numba import cuda
from numpy import float32, uint32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import WARP, Bytes, Floats, Integers, exp, from_index
from llamalab.backends.cuda.kernels.cache import Slots, slot_functions
from llamalab.backends.cuda.kernels.common import (
    ACTIVATIONS,
    LOWEST,
    MINUS_INFINITY,
    ZERO,
    silu,
    warp_max,
    warp_sum,
)
from llamalab.backends.cuda.kernels.formats import OCTETS, QUADS, fetcher, weights_function
from llamalab.backends.cuda.planes import GROUP, GROUPS_IN_STEP, STRIP, strip_layout
from llamalab.backends.cuda.ptx import device


@device
def row_sum(value: Any, by_warp: Floats) -> Any:
    """The sum over a block's threads: first within each warp, and then over the warps, in shared memory."""
    value = warp_sum(value)
    if cuda.threadIdx.x % WARP == 0:
        by_warp[cuda.threadIdx.x // WARP] = value
    cuda.syncthreads()
    total = ZERO
    for warp in range(cuda.blockDim.x // WARP):
        total += by_warp[warp]
    cuda.syncthreads()
    return total


@device
def sum_of_squares(x: Floats, at: int, width: int, mean: Any, by_warp: Floats) -> Any:
    squares = ZERO
    for i in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        squares += (x[at + i] - mean) * (x[at + i] - mean)
    return row_sum(squares, by_warp)


# Llama


@specialised
def embed(type_name: str, dim: int) -> Any:
    (fetch, word_count), weights = fetcher(type_name, dim), weights_function(type_name)
    strip_bytes = strip_layout(type_name, dim).nbytes

    @cuda.jit
    def embed(table: Bytes, ids: Integers, out: Floats) -> None:
        """A thread for each group of each token's row."""
        group, token, words = cuda.grid(1), cuda.blockIdx.y, cuda.local.array(word_count, uint32)
        if group * GROUP >= dim:
            return
        strip = from_index(table, ids[token] // STRIP * strip_bytes)
        lane = ids[token] % STRIP * GROUPS_IN_STEP + group % GROUPS_IN_STEP
        for octet in range(OCTETS):
            fetch(strip, group // GROUPS_IN_STEP, lane, octet, words)
        for quad in range(QUADS):
            four = weights(words, quad)
            for i in range(4):
                column = group * GROUP + 4 * quad + i
                if column < dim:
                    out[token * dim + column] = four[i]

    return embed


@cuda.jit
def rmsnorm(x: Floats, weight: Floats, eps: float, out: Floats, width: int) -> None:
    """A block for each row."""
    at, by_warp = cuda.blockIdx.x * width, cuda.shared.array(WARP, float32)
    root_mean_square = math.sqrt(sum_of_squares(x, at, width, ZERO, by_warp) / float32(width) + eps)
    for i in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        out[at + i] = x[at + i] / root_mean_square * weight[i]


@cuda.jit
def add(x: Floats, y: Floats, y_size: int, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        out[i] = x[i] + y[i % y_size]  # a bias comes round again for each token


@cuda.jit
def scale(x: Floats, factor: float, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        out[i] = x[i] * factor


@cuda.jit
def rope(
    x: Floats, cos: Floats, sin: Floats, adjacent: int, heads: int, head_size: int, pairs: int,
    out: Floats, size: int,
) -> None:  # fmt: skip
    """The host made the tables, in float64. Here there is no angle left to compute, only the turn."""
    i = cuda.grid(1)
    if i >= size:
        return
    token, column = i // (heads * head_size), i % head_size
    if column >= 2 * pairs:
        out[i] = x[i]
        return
    if adjacent:
        pair, is_second, apart = column // 2, column % 2, 1
    else:
        pair, is_second, apart = column % pairs, column // pairs, pairs
    partner = x[i - apart] if is_second else -x[i + apart]
    out[i] = x[i] * cos[token * pairs + pair] + partner * sin[token * pairs + pair]


@specialised
def append(slots: Slots) -> Any:
    (find_head, load, store, _), head_size = slot_functions(slots), slots.head_size

    @cuda.jit
    def append(
        table: Integers, where: Any, new: Floats, start: int, kv_heads: int, out: Floats, size: int
    ) -> None:
        """Write the new rows into the cache, which goes by head, and copy out all so far, by token."""
        i = cuda.grid(1)
        if i < size:
            slot, head = i // (kv_heads * head_size), find_head(table, 0, where, i // head_size % kv_heads)
            at = slot * head_size + i % head_size
            if slot >= start:
                store(head, at, new[i - start * kv_heads * head_size])
            out[i] = load(head, at)

    return append


@cuda.jit
def attention_scores(
    q: Floats, keys: Floats, scale: float, tokens: int, seen: int, heads: int, kv_heads: int, head_size: int,
    out: Floats, size: int,
) -> None:  # fmt: skip
    i = cuda.grid(1)
    if i >= size:
        return
    head, token, slot = i // (tokens * seen), i // seen % tokens, i % seen
    if slot > seen - tokens + token:  # the queries are the last tokens
        out[i] = MINUS_INFINITY
        return
    query_at, key_at = (
        (token * heads + head) * head_size,
        (slot * kv_heads + head * kv_heads // heads) * head_size,
    )
    total = ZERO
    for column in range(head_size):
        total += q[query_at + column] * keys[key_at + column]
    out[i] = total * scale


@cuda.jit
def window(scores: Floats, reach: int, tokens: int, seen: int, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        token, slot = i // seen % tokens, i % seen
        out[i] = MINUS_INFINITY if slot <= seen - tokens + token - reach else scores[i]


@cuda.jit
def softmax(scores: Floats, out: Floats, width: int) -> None:
    """A warp for each row."""
    lane, at = cuda.threadIdx.x, cuda.blockIdx.x * width
    best, total = LOWEST, ZERO
    for i in range(lane, width, WARP):
        best = max(best, scores[at + i])
    best = warp_max(best)
    for i in range(lane, width, WARP):
        total += exp(scores[at + i] - best)
    total = warp_sum(total)
    for i in range(lane, width, WARP):
        out[at + i] = exp(scores[at + i] - best) / total


@cuda.jit
def attention_mix(
    weights: Floats, values: Floats, tokens: int, seen: int, heads: int, kv_heads: int, head_size: int,
    out: Floats, size: int,
) -> None:  # fmt: skip
    i = cuda.grid(1)
    if i >= size:
        return
    token, head, column = i // (heads * head_size), i // head_size % heads, i % head_size
    weights_at, kv_head = (head * tokens + token) * seen, head * kv_heads // heads
    total = ZERO
    for slot in range(seen):
        total += weights[weights_at + slot] * values[(slot * kv_heads + kv_head) * head_size + column]
    out[i] = total


@cuda.jit
def swiglu(gate: Floats, up: Floats, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        out[i] = silu(gate[i]) * up[i]


@cuda.jit
def take_rows(x: Floats, rows: Integers, dim: int, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        out[i] = x[rows[i // dim] * dim + i % dim]


# Other families' norms, nonlinearities and gates


@cuda.jit
def layernorm(x: Floats, weight: Floats, bias: Floats, eps: float, out: Floats, width: int) -> None:
    """A block for each row."""
    at, total, by_warp = cuda.blockIdx.x * width, ZERO, cuda.shared.array(WARP, float32)
    for i in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        total += x[at + i]
    mean = row_sum(total, by_warp) / float32(width)
    deviation = math.sqrt(sum_of_squares(x, at, width, mean, by_warp) / float32(width) + eps)
    for i in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        out[at + i] = (x[at + i] - mean) / deviation * weight[i] + bias[i]


@cuda.jit
def l2norm(x: Floats, eps: float, out: Floats, width: int) -> None:
    """A block for each row."""
    at, by_warp = cuda.blockIdx.x * width, cuda.shared.array(WARP, float32)
    length = math.sqrt(sum_of_squares(x, at, width, ZERO, by_warp) + eps)
    for i in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        out[at + i] = x[at + i] / length


@specialised
def activate(name: str) -> Any:
    """gelu, silu and sigmoid."""
    activation = ACTIVATIONS[name]

    @cuda.jit
    def activate(x: Floats, out: Floats, size: int) -> None:
        i = cuda.grid(1)
        if i < size:
            out[i] = activation(x[i])

    return activate


@cuda.jit
def softcap(x: Floats, cap: float, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        out[i] = cap * math.tanh(x[i] / cap)


@cuda.jit
def multiply(x: Floats, y: Floats, sharing: int, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        out[i] = x[i] * y[i // sharing]  # so many neighbours have one factor


@cuda.jit
def columns(x: Floats, x_width: int, start: int, out: Floats, width: int) -> None:
    """The grid's first axis has the rows, and its second the columns."""
    row, column = cuda.blockIdx.x, cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x
    if column < width:
        out[row * width + column] = x[row * x_width + start + column]
