"""Attention: scores, softmax and mix.

The three steps are written once, for one query. They run as three kernels when someone is watching, and as
one, which never stores the scores, for a few tokens. Many tokens go a panel at a time, as two products.
"""

import math

from numba import float32

from llamalab.backends.cpu.compiling import Floats, Kernel, Task, helper, share
from llamalab.backends.cpu.decoders import Vector
from llamalab.backends.cpu.kernels import dot, exp
from llamalab.backends.cpu.matmul import TILE_ROWS, clear, from_panel, tile, to_panel
from llamalab.backends.cpu.simd import PANEL, fma, full, larger, load, prefetch, store

SLOTS_AT_A_TIME = 64  # their values and their weights stay in the CPU's fastest cache


@helper
def score_row(
    scores: Floats, query: Floats, keys: Floats, visible: int, head_size: int, scale: float
) -> None:
    for slot in range(visible):
        for i in range(0, head_size, 16):  # ask now for a key that is needed soon
            prefetch(keys + (slot + 8) * head_size + i)
        scores[slot] = dot(query, keys + slot * head_size, head_size) * scale


@helper(fastmath={"reassoc"})
def normalise(weights: Floats, length: int) -> None:
    total = float32(0)
    for i in range(length):
        total += weights[i]
    for i in range(length):
        weights[i] /= total


@helper
def softmax_row(weights: Floats, scores: Floats, length: int) -> None:
    best = scores[0]
    for i in range(length):
        best = scores[i] if scores[i] > best else best
    for i in range(length):
        weights[i] = exp(scores[i] - best)
    normalise(weights, length)


@helper(fastmath={"contract"})
def mix_row(out: Floats, weights: Floats, values: Floats, visible: int, head_size: int) -> None:
    whole = head_size - head_size % 64
    for i in range(0, whole, 64):  # 64 sums at a time, which stay in the registers
        sums = full(0, 64)
        for slot in range(visible):
            sums = fma(load(values + slot * head_size + i, float32, 64), weights[slot], sums)
        store(out + i, sums)
    clear(out + whole, head_size - whole)
    for slot in range(visible):  # the rest of a head whose size is no multiple of 64
        weight = weights[slot]
        for i in range(whole, head_size):
            out[i] += weight * values[slot * head_size + i]


# In all of these, `group` query heads share a KV head, and `stride` leads from one KV head to the next.


@Kernel
def attention_scores(
    task: Task, out: Floats, q: Floats, keys: Floats, scale: float,
    tokens: int, heads: int, head_size: int, group: int, stride: int, start: int,
) -> None:  # fmt: skip
    first, last = share(task, heads * tokens)
    seen = start + tokens
    for row in range(first, last):
        head, token = divmod(row, tokens)
        query, visible = q + (token * heads + head) * head_size, start + token + 1
        score_row(out + row * seen, query, keys + head // group * stride, visible, head_size, scale)
        for slot in range(visible, seen):
            out[row * seen + slot] = -math.inf


@Kernel
def softmax(task: Task, out: Floats, scores: Floats, rows: int, seen: int) -> None:
    first, last = share(task, rows)
    for row in range(first, last):
        softmax_row(out + row * seen, scores + row * seen, seen)


@Kernel
def attention_mix(
    task: Task, out: Floats, weights: Floats, values: Floats,
    tokens: int, heads: int, head_size: int, group: int, stride: int, start: int,
) -> None:  # fmt: skip
    first, last = share(task, heads * tokens)
    seen = start + tokens
    for row in range(first, last):
        head, token = divmod(row, tokens)
        mixed = out + (token * heads + head) * head_size
        mix_row(mixed, weights + row * seen, values + head // group * stride, seen, head_size)


@Kernel
def attention(
    task: Task, out: Floats, q: Floats, keys: Floats, values: Floats, scale: float,
    tokens: int, heads: int, head_size: int, group: int, stride: int, start: int,
) -> None:  # fmt: skip
    first, last = share(task, heads * tokens)
    scores, weights = task.scratch, task.scratch + start + tokens
    for row in range(first, last):
        head, token = divmod(row, tokens)
        at, kv_head, visible = (token * heads + head) * head_size, head // group * stride, start + token + 1
        score_row(scores, q + at, keys + kv_head, visible, head_size, scale)
        softmax_row(weights, scores, visible)
        mix_row(out + at, weights, values + kv_head, visible, head_size)


@helper
def softmax_columns(scores: Floats, seen: int) -> Vector:
    """Softmax down each column of (seen, PANEL), in place. Dividing by the sums is left to the caller."""
    best, sums = load(scores, float32, PANEL), full(0, PANEL)
    for at in range(0, seen * PANEL, PANEL):
        best = larger(load(scores + at, float32, PANEL), best)
    for at in range(0, seen * PANEL, PANEL):
        store(scores + at, load(scores + at, float32, PANEL) - best)
    for at in range(seen * PANEL):
        scores[at] = exp(scores[at])
    for at in range(0, seen * PANEL, PANEL):
        sums = sums + load(scores + at, float32, PANEL)
    return sums


@Kernel
def panel_attention(
    task: Task, out: Floats, q: Floats, keys: Floats, values: Floats, scale: float,
    tokens: int, heads: int, head_size: int, group: int, stride: int, start: int,
) -> None:  # fmt: skip
    """A task is one head for one panel of tokens. Here each token is a column."""
    panels = task.count // heads
    head, first = task.number // panels, task.number % panels * PANEL
    count, at, kv_head = (
        min(PANEL, tokens - first),
        (first * heads + head) * head_size,
        head // group * stride,
    )
    seen = start + first + count
    queries = task.scratch  # (head_size, PANEL)
    mixed = queries + head_size * PANEL  # (head_size, PANEL), and the rows that a last tile spills into
    scores = mixed + (head_size + TILE_ROWS) * PANEL  # (seen, PANEL), and the same
    clear(mixed, (head_size + seen + 2 * TILE_ROWS) * PANEL)

    to_panel(queries, q + at, count, head_size, heads * head_size)
    for i in range(head_size * PANEL):
        queries[i] *= scale
    for slot in range(0, seen, TILE_ROWS):  # scores = keys @ queries
        tile(
            scores + slot * PANEL,
            keys + kv_head + slot * head_size,
            seen - slot,
            head_size,
            1,
            queries,
            head_size,
        )
    for later in range(1, count):  # each of the panel's own tokens is hidden from those before it
        for token in range(later):
            scores[(start + first + later) * PANEL + token] = -math.inf

    sums = softmax_columns(scores, seen)
    for slot in range(0, seen, SLOTS_AT_A_TIME):  # mixed = values.T @ scores
        some_values, depth = values + kv_head + slot * head_size, min(SLOTS_AT_A_TIME, seen - slot)
        for i in range(0, head_size, TILE_ROWS):
            tile(
                mixed + i * PANEL, some_values + i, head_size - i, 1, head_size, scores + slot * PANEL, depth
            )
    for i in range(head_size):
        store(mixed + i * PANEL, load(mixed + i * PANEL, float32, PANEL) / sums)
    from_panel(out + at, mixed, count, head_size, heads * head_size)
