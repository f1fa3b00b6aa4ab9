"""`x @ weight.T`, where nearly all the time goes, and `embed`. They read the weights as the file has them.

For one token, each weight is used once, so the speed is that of the memory: `matvec` streams through the
rows. For many tokens each weight is used many times, so the speed is that of the arithmetic: `matmul`
decodes a patch of weights once, and keeps its sums in registers.
"""

import functools
from typing import NamedTuple

from numba import float32

from llamalab.backends.cpu.compiling import Bytes, Floats, Integers, Kernel, Task, helper, share
from llamalab.backends.cpu.decoders import DECODERS, GROUP, Copy, Dot
from llamalab.backends.cpu.simd import (
    LANES,
    PANEL,
    fma,
    full,
    load,
    padded,
    partial_dot,
    prefetch,
    store,
    total,
    transpose_square,
)
from llamalab.files.tensor import BLOCKS, stored_bytes

TILE_ROWS = 6
PATCH_ROWS, PATCH_COLUMNS = 96, 256  # the weights that are decoded at a time; they stay in the CPU's cache
LOOK_AHEAD = 1024  # bytes


@helper
def tile(sums: Floats, a: Floats, rows: int, down: int, across: int, panel: Floats, depth: int) -> None:
    """Add `a @ panel` to `sums`: (6, depth) @ (depth, PANEL) -> (6, PANEL).

    `a[r, k]` is at `a + r * down + k * across`. If fewer than 6 `rows` are left, the last one is repeated.
    Each step loads one row of the panel and uses it six times; the sums never leave the registers.
    """
    a1, a2, a3 = a + min(1, rows - 1) * down, a + min(2, rows - 1) * down, a + min(3, rows - 1) * down
    a4, a5 = a + min(4, rows - 1) * down, a + min(5, rows - 1) * down
    s0, s1 = load(sums, float32, PANEL), load(sums + PANEL, float32, PANEL)
    s2, s3 = load(sums + 2 * PANEL, float32, PANEL), load(sums + 3 * PANEL, float32, PANEL)
    s4, s5 = load(sums + 4 * PANEL, float32, PANEL), load(sums + 5 * PANEL, float32, PANEL)
    for k in range(depth):
        x, at = load(panel + k * PANEL, float32, PANEL), k * across
        s0, s1, s2 = fma(x, a[at], s0), fma(x, a1[at], s1), fma(x, a2[at], s2)
        s3, s4, s5 = fma(x, a3[at], s3), fma(x, a4[at], s4), fma(x, a5[at], s5)
    store(sums, s0)
    store(sums + PANEL, s1)
    store(sums + 2 * PANEL, s2)
    store(sums + 3 * PANEL, s3)
    store(sums + 4 * PANEL, s4)
    store(sums + 5 * PANEL, s5)


@helper
def clear(values: Floats, length: int) -> None:
    for i in range(length):
        values[i] = 0


@helper
def transpose(out: Floats, out_stride: int, x: Floats, stride: int, rows: int, columns: int) -> None:
    """`out[c, r] = x[r, c]`: squares of 4 x 4 in the registers, and then the edges one by one."""
    whole_rows, whole_columns = rows - rows % 4, columns - columns % 4
    for r in range(0, whole_rows, 4):
        for c in range(0, whole_columns, 4):
            transpose_square(out + c * out_stride + r, out_stride, x + r * stride + c, stride)
    for r in range(rows):
        for c in range(whole_columns if r < whole_rows else 0, columns):
            out[c * out_stride + r] = x[r * stride + c]


@helper
def to_panel(panel: Floats, x: Floats, tokens: int, width: int, stride: int) -> None:
    """Turn up to PANEL rows of `x` on their side, so that one vector holds one column for all the tokens."""
    if tokens < PANEL:
        clear(panel, width * PANEL)
    for i in range(0, width, 64):  # a strip at a time, which fits the CPU's fastest cache
        transpose(panel + i * PANEL, PANEL, x + i, stride, min(tokens, PANEL), min(width - i, 64))


@helper
def from_panel(x: Floats, panel: Floats, tokens: int, width: int, stride: int) -> None:
    transpose(x, stride, panel, PANEL, width, min(tokens, PANEL))


@Kernel
def make_panels(task: Task, out: Floats, x: Floats, tokens: int, inputs: int) -> None:
    """(tokens, inputs) -> (panels, inputs, PANEL). A task is one panel."""
    first = task.number * PANEL
    to_panel(out + first * inputs, x + first * inputs, tokens - first, inputs, inputs)


class FormatKernels(NamedTuple):
    embed: Kernel
    matvec: Kernel
    matmul: Kernel


@functools.cache
def kernels_for(kind: str) -> FormatKernels:
    """The kernels, each compiled with one format's decoder inside it."""
    decode = DECODERS[kind]
    block_weights = max(BLOCKS[kind][0], GROUP)
    block_bytes = stored_bytes((block_weights,), kind)
    ragged = BLOCKS[kind][0] == 1  # a row of plain floats may end inside a vector

    @helper
    def nbytes(weights: int) -> int:
        return weights * block_bytes // block_weights

    @helper
    def decode_row(out: Floats, row: Bytes, length: int) -> None:
        """It may write up to 31 zeros past `length`."""
        sink, blocks = Copy(out), length // block_weights
        for block in range(blocks):
            sink = decode(row + block * block_bytes, sink)
        if ragged and length % GROUP:
            decode(padded(row + blocks * block_bytes, nbytes(length % GROUP)), sink)

    def embed(task: Task, out: Floats, table: Bytes, ids: Integers, tokens: int, dim: int) -> None:
        first, last = share(task, tokens)
        for token in range(first, last):
            decode_row(task.scratch, table + ids[token] * nbytes(dim), dim)
            for i in range(dim):
                out[token * dim + i] = task.scratch[i]

    @helper
    def read_ahead_and_decode(block: Bytes, sink: Dot) -> Dot:
        for line in range(0, block_bytes, 64):
            prefetch(block + line + LOOK_AHEAD)
        return decode(block, sink)

    @helper
    def finish(end_of_row: Bytes, rest: int, sink: Dot) -> float:
        """The dot product, with the `rest` weights that come after the last whole block."""
        if ragged and rest:
            sink = Dot(padded(sink.x, rest), sink.x_sums, sink.sums, sink.extra)
            sink = decode(padded(end_of_row, nbytes(rest)), sink)
        return total(sink.sums + sink.extra)

    def matvec(
        task: Task, out: Floats, x: Floats, weight: Bytes, tokens: int, outputs: int, inputs: int
    ) -> None:
        """Four rows at a time, one from each quarter of the task's share.

        The four share each load of `x`. And they lie far apart, since a core fetches more bytes in a second
        from four places than from one. Where the last quarter is short, its last row is repeated.
        """
        first, last = share(task, outputs)
        quarter, row_bytes = (last - first + 3) // 4, nbytes(inputs)
        rest, groups = inputs % block_weights, inputs // GROUP
        for line in range(0, LOOK_AHEAD, 64):  # the loop below asks only for what lies past these
            for part in range(4):
                prefetch(weight + (first + part * quarter) * row_bytes + line)
        x_sums = task.scratch  # (tokens, groups, LANES), for the formats with a zero or a minimum
        for group in range(0 if ragged else tokens * groups):
            store(x_sums + group * LANES, partial_dot(full(1, GROUP), x + group * GROUP, None))
        zeros, end = full(0, LANES), nbytes(inputs - rest)
        for r0 in range(first, first + quarter):
            r1, r2 = min(r0 + quarter, last - 1), min(r0 + 2 * quarter, last - 1)
            r3 = min(r0 + 3 * quarter, last - 1)
            for token in range(tokens):
                s0 = s1 = s2 = s3 = Dot(x + token * inputs, x_sums + token * groups * LANES, zeros, zeros)
                for at in range(0, end, block_bytes):
                    s0 = read_ahead_and_decode(weight + r0 * row_bytes + at, s0)
                    s1 = read_ahead_and_decode(weight + r1 * row_bytes + at, s1)
                    s2 = read_ahead_and_decode(weight + r2 * row_bytes + at, s2)
                    s3 = read_ahead_and_decode(weight + r3 * row_bytes + at, s3)
                for row, sink in ((r0, s0), (r1, s1), (r2, s2), (r3, s3)):
                    out[token * outputs + row] = finish(weight + row * row_bytes + end, rest, sink)

    def matmul(
        task: Task, out: Floats, panels: Floats, weight: Bytes, tokens: int, outputs: int, inputs: int
    ) -> None:
        """A task is at most PATCH_ROWS outputs, for all the tokens."""
        first, last = share(task, -(-outputs // TILE_ROWS))
        first, rows = first * TILE_ROWS, min(last * TILE_ROWS, outputs) - first * TILE_ROWS
        patch, sums = task.scratch, task.scratch + PATCH_ROWS * PATCH_COLUMNS  # (panels, PATCH_ROWS, PANEL)
        clear(sums, (tokens + PANEL - 1) // PANEL * PANEL * PATCH_ROWS)
        for column in range(0, inputs, PATCH_COLUMNS):
            depth = min(PATCH_COLUMNS, inputs - column)
            for row in range(rows):
                decode_row(
                    patch + row * PATCH_COLUMNS, weight + nbytes((first + row) * inputs + column), depth
                )
            for token in range(0, tokens, PANEL):
                panel = panels + token * inputs + column * PANEL
                for row in range(0, rows, TILE_ROWS):
                    at = sums + token * PATCH_ROWS + row * PANEL
                    tile(at, patch + row * PATCH_COLUMNS, rows - row, PATCH_COLUMNS, 1, panel, depth)
        for token in range(0, tokens, PANEL):
            from_panel(
                out + token * outputs + first, sums + token * PATCH_ROWS, tokens - token, rows, outputs
            )

    return FormatKernels(Kernel(embed, kind), Kernel(matvec, kind), Kernel(matmul, kind))
