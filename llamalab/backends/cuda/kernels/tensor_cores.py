"""Products on the tensor cores: a warp's 16 rows, which it has in registers, times a *tile* in shared memory.

A tile has some *lines* of float16, such as one for each token. It is cut into *panels* of 64 columns, which
is 128 bytes, and within a panel each line has its eight octets in another order (it is *swizzled*). Otherwise
the same octet of eight lines would lie in the same *banks* of the memory, and be read one after another.

Hopper (the H100) can multiply by a whole tile in one instruction, which four warps issue together.
Other cards load 8 x 8 squares of it into registers, and multiply by eight columns at a time. Both leave the
same sums in the same registers, so a kernel does not need to know which it has.

A kernel that uses Hopper's instruction must not divide floats, or 64-bit integers by a variable. Such a
division calls a subroutine, and in a kernel with a call, the assembler makes each product wait for the last.
"""

from functools import cache
from typing import Any, NamedTuple

from llamalab.backends.cuda import ptx
from llamalab.backends.cuda.hardware import (
    Words,
    begin_tile_products,
    end_tile_products,
    from_index,
    load_fragments,
    load_fragments_transposed,
    multiply_fragments,
    multiply_tile,
    own_lane,
)
from llamalab.backends.cuda.ptx import device

PANEL_OCTETS, PANEL_WORDS = 8, 32  # of a line


def has_warpgroups() -> bool:
    """Whether the card has Hopper's instruction. Neither older nor newer cards do."""
    return ptx.target == ptx.HOPPER


@device
def add_product(a: Any, b: Any, sums: Any) -> None:
    """One use of a tensor core. `sums` is an array of this lane's four."""
    sums[0], sums[1], sums[2], sums[3] = multiply_fragments(a, b, (sums[0], sums[1], sums[2], sums[3]))


@device
def tile_word(line: int, octet: int, lines: int) -> int:
    """Where an octet of a line is kept, in a tile of so many lines."""
    return ((octet >> 3) * lines + line) * PANEL_WORDS + 4 * ((octet ^ line) & 7)


class TileProduct(NamedTuple):
    """A kernel calls `begin`, then `add` any number of times, and `end` before it touches the sums."""

    begin: Any
    add: Any
    end: Any


@device
def do_nothing() -> None:
    pass


@cache
def tile_product(stacked: int, columns: int, lines: int, transposed: bool, by_warpgroup: bool) -> TileProduct:
    """`add(a, tile, depth, sums)` adds the `depth`-th 16 terms of each sum.

    `a` is (stacked, 4) words, which are so many sets of 16 rows, and `sums` is (stacked, columns / 8, 4).
    A line of the tile belongs to one column of the result, or if `transposed`, runs across all of them.
    """
    if by_warpgroup:
        multiply = multiply_tile(columns, lines, transposed)

        @device
        def add_whole_tile(a: Any, tile: Words, depth: int, sums: Any) -> None:
            at = tile_word(16 * depth, 0, lines) if transposed else tile_word(0, 2 * depth, lines)
            for i in range(stacked):
                multiply(sums[i], (a[i, 0], a[i, 1], a[i, 2], a[i, 3]), tile, at)

        return TileProduct(begin_tile_products, add_whole_tile, end_tile_products)

    @device
    def load_squares(tile: Words, depth: int, column: int) -> Any:
        """Two squares, one deeper than the other, for eight columns, and two for the next eight."""
        lane = own_lane()
        deeper, later = lane // 8 % 2, lane // 16
        if transposed:
            first = tile_word(8 * deeper + lane % 8, column // 8 + later, lines)
            return load_fragments_transposed(from_index(tile, first), 16 * depth * PANEL_WORDS)
        first = tile_word(8 * later + lane % 8, 2 * depth + deeper, lines)
        return load_fragments(from_index(tile, first), column * PANEL_WORDS)

    @device
    def add_by_squares(a: Any, tile: Words, depth: int, sums: Any) -> None:
        for j in range(columns // 16):
            b = load_squares(tile, depth, 16 * j)
            for i in range(stacked):
                rows = a[i, 0], a[i, 1], a[i, 2], a[i, 3]
                add_product(rows, (b[0], b[1]), sums[i, 2 * j])
                add_product(rows, (b[2], b[3]), sums[i, 2 * j + 1])

    return TileProduct(do_nothing, add_by_squares, do_nothing)
