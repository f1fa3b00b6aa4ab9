"""`x @ weight.T` for many tokens, where the speed is that of the arithmetic.

The tokens are turned on their side, as *panels*, so that no sum has to be added up across a register. The
weights are decoded a *patch* at a time, which stays in the CPU's cache while it meets every panel.
"""

import functools
from typing import Any

from numba import float32, int16, int32

from llamalab._interrupts import uninterrupted
from llamalab.backends.cpu.compiling import Bytes, Floats, Kernel, Task, helper, share
from llamalab.backends.cpu.conversions import floats
from llamalab.backends.cpu.decoders import SHORT_GROUPS, WITH_MINIMUMS, row_decoder
from llamalab.backends.cpu.hardware import PANEL
from llamalab.backends.cpu.memory import load, opaque, pointer_to, prefetch, store
from llamalab.backends.cpu.rows import clear
from llamalab.backends.cpu.simd import fma, pair_fma
from llamalab.backends.cpu.sinks import GROUP, HALF, Copy, IntegerCopy
from llamalab.backends.cpu.tiles import TILE_ROWS, from_panel, tile_of, to_panel

PATCH_ROWS, PATCH_COLUMNS = 96, 256
# A patch's row in integers has its numbers, two to a word, and then its scales and its minimums.
SCALES, MINIMUMS = PATCH_COLUMNS // 2, 3 * PATCH_COLUMNS // 4


@Kernel
def make_panels(task: Task, out: Floats, x: Floats, tokens: int, inputs: int, used: int) -> None:
    """(tokens, inputs) -> (panels, inputs, PANEL), for the first `used` inputs. A task is one panel."""
    first = task.number * PANEL
    to_panel(out + first * inputs, x + first * inputs, tokens - first, used, inputs)


@helper
def in_floats(row: Floats) -> Copy:
    return Copy(row)


@helper
def in_integers(row: Floats) -> IntegerCopy:
    return IntegerCopy(pointer_to(int16, row), row + SCALES, row + MINIMUMS)


def float_product(width: int) -> Any:
    tile = tile_of(width)

    @helper
    def product(
        out: Floats, a: Floats, panel: Floats, column: int, depth: int, inputs: int, ahead: Bytes, step: int
    ) -> None:
        """Add to `out` six rows of a patch, times the first `width` tokens of a panel from `column` on."""
        tile(out, a, TILE_ROWS, PATCH_COLUMNS, 1, panel + column * PANEL, depth, ahead, step)

    return product


def integer_product(kind: str, width: int) -> Any:
    """The same by the formula in sinks.py: a group's products are summed in integers, and then scaled."""
    pairs, has_minimums = SHORT_GROUPS.get(kind, GROUP) // 2, kind in WITH_MINIMUMS

    @helper
    def product(
        out: Floats, a: Floats, panel: Floats, column: int, depth: int, inputs: int, ahead: Bytes, step: int
    ) -> None:
        numbers = panel + column // 2 * PANEL  # as `round_activations` has them, but on their side
        x_scales = panel + (inputs // 2 + column // GROUP) * PANEL
        x_sums, zeros = x_scales + inputs // HALF * PANEL, load(out, int32, width) & 0
        for group in range(depth // 2 // pairs):
            s0 = s1 = s2 = s3 = s4 = s5 = zeros
            for k in range(group * pairs, (group + 1) * pairs):
                prefetch(ahead + k * ((step + 1) // 2))
                x, w = load(numbers + k * PANEL, int32, width), pointer_to(int32, a + k)
                s0, s1 = pair_fma(x, w[0], s0), pair_fma(x, w[PATCH_COLUMNS], s1)
                s2, s3 = pair_fma(x, w[2 * PATCH_COLUMNS], s2), pair_fma(x, w[3 * PATCH_COLUMNS], s3)
                s4, s5 = pair_fma(x, w[4 * PATCH_COLUMNS], s4), pair_fma(x, w[5 * PATCH_COLUMNS], s5)
            at = 2 * pairs * group // GROUP * PANEL
            x_scale, x_sum = load(x_scales + at, float32, width), load(x_sums + at, float32, width)
            results = opaque(out)  # or LLVM would hold these in registers too, of which none is free
            for row in range(TILE_ROWS):
                own, result = a + row * PATCH_COLUMNS + group, results + row * PANEL
                added = fma(
                    floats((s0, s1, s2, s3, s4, s5)[row]) * x_scale, own[SCALES], load(result, float32, width)
                )
                store(result, fma(x_sum, own[MINIMUMS], added) if has_minimums else added)

    return product


@functools.cache
@uninterrupted()
def matmul_for(kind: str, is_rounded: bool) -> Kernel:
    """The kernel for one format, and for panels of floats or of rounded activations."""
    nbytes, decode_into = row_decoder(kind)
    new_sink = in_integers if is_rounded else in_floats
    product_of = functools.partial(integer_product, kind) if is_rounded else float_product
    product, half_product = product_of(PANEL), product_of(PANEL // 2)

    def matmul(
        task: Task, out: Floats, panels: Floats, weight: Bytes, tokens: int, outputs: int, inputs: int
    ) -> None:
        """A patch at a time. Meanwhile the memory fetches the rows that come next."""
        begin, end = share(task, -(-outputs // TILE_ROWS))
        patch, sums = task.scratch, task.scratch + PATCH_ROWS * PATCH_COLUMNS  # (panels, PATCH_ROWS, PANEL)
        step = nbytes(4 * TILE_ROWS) // -(-tokens // PANEL) + 1
        for first in range(begin * TILE_ROWS, end * TILE_ROWS, PATCH_ROWS):
            rows = min(PATCH_ROWS, end * TILE_ROWS - first)
            ahead = weight + (first + rows) * nbytes(inputs)
            clear(sums, (tokens + PANEL - 1) // PANEL * PANEL * PATCH_ROWS)
            for column in range(0, inputs, PATCH_COLUMNS):
                depth = min(PATCH_COLUMNS, inputs - column)
                for row in range(rows):  # the matrix's last row is repeated to fill the last tile
                    stored = weight + nbytes(min(first + row, outputs - 1) * inputs + column)
                    decode_into(new_sink(patch + row * PATCH_COLUMNS), stored, depth)
                for token in range(0, tokens, PANEL):
                    for row in range(0, rows, TILE_ROWS):
                        at, a = sums + token * PATCH_ROWS + row * PANEL, patch + row * PATCH_COLUMNS
                        args = at, a, panels + token * inputs, column, depth, inputs, ahead, step
                        if tokens - token > PANEL // 2:
                            product(*args)
                        else:
                            half_product(*args)
                        ahead = ahead + depth // 4 * step
            for token in range(0, tokens, PANEL):
                results, real = out + token * outputs + first, min(rows, outputs - first)
                from_panel(results, sums + token * PATCH_ROWS, tokens - token, real, outputs)

    return Kernel(matmul, kind + "_rounded" * is_rounded)
