"""How a weight matrix is laid out on the card, for kernels/formats.py to read. No weight changes its value.

In a file, a block's numbers lie beside its scales, at addresses that no wide load may use, and every format
packs its bits in another order. On the card, all formats have one layout:

- A *group* is 32 neighbouring weights of a row. One thread reads a whole group.
- A *strip* is 8 rows. A warp reads it one *step* at a time, which is 4 groups of each of those rows.
- Each part of a group, such as its low four bits or its scale, goes to a *plane* of its own. A plane has that
  part for the whole strip, in the order of the warp's lanes, so every load reads one unbroken run of memory.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from llamalab._integers import ceil_div, round_up
from llamalab.files.blocks import Bytes
from llamalab.files.tensor import BLOCKS

GROUP = 32  # weights
STRIP = 8  # rows
GROUPS_IN_STEP = 4
STEP = GROUPS_IN_STEP * GROUP  # columns
WIDEST_LOAD = 16  # bytes


class Bits(NamedTuple):
    """Where a block has some bits of each of its numbers. `_unpack` in files/blocks.py explains `run`."""

    start: int  # in bytes
    width: int  # in bits
    run: int


class Fields(NamedTuple):
    """The parts of a block in one quantised format. The functions take blocks, (blocks, bytes in a block)."""

    numbers: tuple[Bits, ...]  # from the lowest bits to the highest
    group_scales: Callable[[Bytes], Bytes]
    block_scales: slice | None = None  # in a K-quant, the bytes that scale all eight groups


def _bytes(start: int, stop: int) -> Callable[[Bytes], Bytes]:
    return lambda blocks: blocks[:, start:stop]


def _scales_and_minimums(blocks: Bytes) -> Bytes:
    """The 6-bit scale and minimum of each group of Q4_K and Q5_K, in a byte each.

    A 32-bit word has the bytes of four groups, so this unpacks four at a time.
    """
    first, second, third = blocks[:, 4:16].view("<u4").T
    six, four, two = 0x3F3F_3F3F, 0x0F0F_0F0F, 0x3030_3030
    scales = np.stack([first & six, third & four | first >> 2 & two], axis=1).view(np.uint8)
    minimums = np.stack([second & six, third >> 4 & four | second >> 2 & two], axis=1).view(np.uint8)
    return (scales | minimums.astype("<u2") << 8).view(np.uint8)


def _q3_k_scales(blocks: Bytes) -> Bytes:
    """Sixteen 6-bit scales that count from -32, as signed bytes."""
    low = np.hstack([blocks[:, 96:104] & 15, blocks[:, 96:104] >> 4])
    top = np.hstack([blocks[:, 104:108] >> shift & 3 for shift in (0, 2, 4, 6)])
    return (low | top << 4) - np.uint8(32)


def _iq4_xs_scales(blocks: Bytes) -> Bytes:
    """Eight 6-bit scales that count from -32, as signed bytes."""
    groups = np.arange(8, dtype=np.uint8)
    low = blocks[:, 4:8].view("<u4") >> 4 * groups & 15
    top = blocks[:, 2:4].view("<u2") >> 2 * groups & 3
    return (low | top << 4).astype(np.uint8) - np.uint8(32)


QUANTISED = {
    "Q8_0": Fields((Bits(2, 8, 32),), _bytes(0, 2)),
    "Q4_0": Fields((Bits(2, 4, 16),), _bytes(0, 2)),
    "Q4_1": Fields((Bits(4, 4, 16),), _bytes(0, 4)),
    "Q5_0": Fields((Bits(6, 4, 16), Bits(2, 1, 1)), _bytes(0, 2)),
    "Q5_1": Fields((Bits(8, 4, 16), Bits(4, 1, 1)), _bytes(0, 4)),
    "Q2_K": Fields((Bits(16, 2, 32),), _bytes(0, 16), slice(80, 84)),
    "Q3_K": Fields((Bits(32, 2, 32), Bits(0, 1, 32)), _q3_k_scales, slice(108, 110)),
    "Q4_K": Fields((Bits(16, 4, 32),), _scales_and_minimums, slice(0, 4)),
    "Q5_K": Fields((Bits(48, 4, 32), Bits(16, 1, 32)), _scales_and_minimums, slice(0, 4)),
    "Q6_K": Fields((Bits(0, 4, 64), Bits(128, 2, 32)), _bytes(192, 208), slice(208, 210)),
    "IQ4_NL": Fields((Bits(2, 4, 16),), _bytes(0, 2)),
    "IQ4_XS": Fields((Bits(8, 4, 16),), _iq4_xs_scales, slice(0, 2)),
    "MXFP4": Fields((Bits(1, 4, 16),), _bytes(0, 1)),
}


class Plane(NamedTuple):
    offset: int  # from the start of its strip
    item_bytes: int
    per_block: bool  # it has an item for every 256 weights of a row, and not for every group


class StripLayout(NamedTuple):
    planes: tuple[Plane, ...]  # the numbers first, then the groups' scales, then the blocks'
    nbytes: int


@cache
def strip_layout(type_name: str, width: int) -> StripLayout:
    """A row is padded with zeros to a whole number of steps."""
    weights, nbytes = BLOCKS[type_name]
    steps, planes, offset = ceil_div(width, STEP), [], 0
    example = np.zeros((1, max(GROUP // weights, 1) * nbytes), np.uint8)
    for part, per_block in _parts(example, type_name):
        planes.append(Plane(offset, part.shape[1], per_block))
        offset += STRIP * part.shape[1] * (width // weights if per_block else GROUPS_IN_STEP * steps)
    return StripLayout(tuple(planes), offset)


def arranged(rows: Bytes, type_name: str, width: int) -> Bytes:
    """From whole strips of rows as a file has them, (rows, bytes), to (strips, bytes) for the card."""
    (weights, nbytes), layout = BLOCKS[type_name], strip_layout(type_name, width)
    if (padded := ceil_div(round_up(width, STEP), weights) * nbytes) > rows.shape[1]:
        rows = np.pad(rows, ((0, 0), (0, padded - rows.shape[1])))
    strips = len(rows) // STRIP
    out = np.empty((strips, layout.nbytes), np.uint8)
    blocks = rows.reshape(-1, max(GROUP // weights, 1) * nbytes)
    for (part, per_block), plane in zip(_parts(blocks, type_name), layout.planes, strict=True):
        # NumPy copies items of many bytes far faster than it copies bytes. Here, one is a row's part of a
        # step.
        items = np.ascontiguousarray(part.view(f"V{plane.item_bytes}")).reshape(strips, -1)
        items = items if per_block else items.view(f"V{GROUPS_IN_STEP * plane.item_bytes}")
        rows_take_turns = np.arange(items.shape[1]).reshape(STRIP, -1).T.ravel()
        by_lane = items.take(rows_take_turns, axis=1, mode="clip").view(np.uint8)
        out[:, plane.offset : plane.offset + by_lane.shape[1]] = by_lane
    return out


def _parts(blocks: Bytes, type_name: str) -> list[tuple[Bytes, bool]]:
    """What goes into each plane, (groups or blocks, bytes), and whether it is per block."""
    if type_name not in QUANTISED:
        return [(part, False) for part in _cut_for_loads(blocks)]
    fields, groups = QUANTISED[type_name], BLOCKS[type_name][0] // GROUP
    numbers = [part for bits in fields.numbers for part in _cut_for_loads(_regrouped(blocks, bits, groups))]
    scales = fields.group_scales(blocks).reshape(len(blocks) * groups, -1)
    parts = [(part, False) for part in (*numbers, scales)]
    return [*parts, (blocks[:, fields.block_scales], True)] if fields.block_scales else parts


def _cut_for_loads(part: Bytes) -> list[Bytes]:
    return [part[:, start : start + WIDEST_LOAD] for start in range(0, part.shape[1], WIDEST_LOAD)]


def _regrouped(blocks: Bytes, bits: Bits, groups: int) -> Bytes:
    """These bits of every number, packed group by group: (all the groups, 4 * width).

    A group's bits take `width` words. Its numbers go four at a time, one in each byte of a word: the first
    four into the lowest bits of the first word, the next four into the second word, and so on round the
    words. That is how Q4_0 and Q8_0 are packed already.
    """
    start, width, run = bits
    packed = blocks[:, start : start + groups * GROUP * width // 8]
    if run == 4 * width:
        return packed.reshape(-1, run)
    source_width = width
    if run == 1:  # the bits are in plain order, so give each a byte
        packed, source_width, run = np.unpackbits(packed, axis=1, bitorder="little"), 8, GROUP

    # Move as many numbers at a time as we can: a *unit* is 8 bytes, or 4 where a group has only so many.
    unit = np.dtype("<u8" if width > 1 else "<u4")
    source, units_in_run = np.ascontiguousarray(packed).view(unit), run // unit.itemsize
    units_in_group, fields = 4 * width // unit.itemsize, 8 // width
    mask = np.full(unit.itemsize, 2**width - 1, np.uint8).view(unit)[0]
    wanted = np.arange(groups * fields * units_in_group).reshape(groups, fields, units_in_group)
    out = np.zeros((len(blocks), groups * units_in_group), unit)
    for field in range(fields):
        which_run, within_run = np.divmod(wanted[:, field].ravel(), units_in_run * 8 // source_width)
        source_field, source_unit = np.divmod(within_run, units_in_run)
        numbers = source.take(which_run * units_in_run + source_unit, axis=1, mode="clip")
        numbers >>= (source_width * source_field).astype(unit)
        numbers &= mask
        numbers <<= unit.type(width * field)
        out |= numbers
    return out.view(np.uint8).reshape(-1, 4 * width)
