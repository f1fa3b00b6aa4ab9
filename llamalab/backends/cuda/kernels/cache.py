"""How a kernel finds a row's cache, and reads and writes it in float32 or float16.

A graph's launches have fixed arguments, so the caches are named in memory: in a *table* with a line for each
row of the step. A kernel's argument only says where a store lies within any cache, as layout.py has it:
(a fixed offset, the bytes to add for each slot of the context).
"""

from functools import cache
from typing import Any, NamedTuple

from llamalab.backends.cuda.hardware import (
    Floats,
    Halves,
    Integers,
    floats_at,
    halves_at,
    load_2_words,
    load_4_floats,
    load_4_words,
    pack_halves,
    unpack_halves,
)
from llamalab.backends.cuda.kernels.common import ZERO, load_float, quad_loader
from llamalab.backends.cuda.ptx import device

COLUMNS = 3
ADDRESS, CONTEXT, SLOT = range(COLUMNS)  # of the table. A row that is not in use has the address 0


class Slots(NamedTuple):
    """All that the compiler is told of a store of keys or values."""

    head_size: int
    itemsize: int
    is_aligned: bool  # every slot of every head begins at a multiple of 16 bytes


@device
def find_state(table: Integers, row: int, offset: int, length: int) -> Floats:
    return floats_at(table[COLUMNS * row + ADDRESS] + offset, length)


@device
def store_float(array: Floats, at: int, value: Any) -> None:
    array[at] = value


@device
def store_half(array: Halves, at: int, value: Any) -> None:
    array[at] = pack_halves(value, ZERO)


@device
def load_half(array: Halves, at: int) -> Any:
    return unpack_halves(array[at])[0]


@device
def load_4_halves(array: Halves, at: int) -> Any:
    low, high = load_2_words(array, at)
    return unpack_halves(low) + unpack_halves(high)


BY_ITEMSIZE = {
    4: (floats_at, load_float, load_4_floats, store_float),
    2: (halves_at, load_half, load_4_halves, store_half),
}


@cache
def slot_functions(slots: Slots) -> tuple[Any, ...]:
    """find_head, and for what it returns: load, store and load_quad."""
    head_size, itemsize, is_aligned = slots
    array_at, load, load_four, store = BY_ITEMSIZE[itemsize]

    @device
    def find_head(table: Integers, row: int, where: Any, kv_head: int) -> Any:
        """One head's (context, head_size), in that row's cache."""
        address, context = table[COLUMNS * row + ADDRESS], table[COLUMNS * row + CONTEXT]
        offset = where[0] + (where[1] + kv_head * head_size * itemsize) * context
        return array_at(address + offset, context * head_size)

    return find_head, load, store, quad_loader(load, load_four, is_aligned)


@device
def load_8_halves(head: Halves, slot: int, column: int, head_size: int) -> Any:
    a, b, c, d = load_4_words(head, slot * head_size + column)
    return unpack_halves(a) + unpack_halves(b) + unpack_halves(c) + unpack_halves(d)


def widest_loader(slots: Slots, lanes: int) -> tuple[Any, int]:
    """A function like `load_quad` for so many lanes that share a slot, and how many values it loads."""
    if slots.itemsize == 2 and slots.is_aligned and slots.head_size % (8 * lanes) == 0:
        return load_8_halves, 8
    return slot_functions(slots)[3], 4
