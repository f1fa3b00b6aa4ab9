"""The levels that a format offers to each group of weights, and rounding to the nearest of them.

In every format here, a weight is `scale * code + offset`. The code is a small integer of the weight's own.
The scale and the offset belong to its group, and in the K-quants they are themselves quantised.
"""

from typing import NamedTuple

import numpy as np

from llamalab._interrupts import uninterrupted
from llamalab.files import encoding
from llamalab.files.blocks import Array, Bytes
from llamalab.files.formats import QUANTISED
from llamalab.files.packing import PACKERS, eight_scales_and_minimums
from llamalab.files.tensor import BLOCKS


class Codes(NamedTuple):
    block: int  # the number of weights that are stored together: one group, or several in the K-quants
    group: int  # the number of weights that share a scale
    lowest: int  # a format whose codes count from zero has offsets. In the others, the offset is zero
    highest: int


def _codes_of(kind: str) -> Codes:
    facts = QUANTISED[kind]
    block, _ = BLOCKS[kind]
    lowest = max(-facts.zero_point, -127)  # as in llama.cpp, Q8_0 never uses -128
    return Codes(block, facts.group_size, lowest, facts.largest_code - facts.zero_point)


CODES = {kind: _codes_of(kind) for kind in PACKERS}


class Grid(NamedTuple):
    """The levels of each group of a matrix, exactly as a reader will decode them."""

    kind: str
    scales: Array  # (groups,)
    offsets: Array  # (groups,)
    stored: Bytes  # the bytes that hold those two: (blocks, bytes)

    def pack(self, codes: Array) -> Bytes:
        """The matrix with these codes, as flat bytes."""
        numbers = (codes - CODES[self.kind].lowest).astype(np.uint8)
        return PACKERS[self.kind](self.stored, numbers.reshape(len(self.stored), -1)).reshape(-1)


def encode(name: str, values: Array, kind: str) -> Bytes:
    """Some rows of the tensor called `name` as flat bytes of any type, with no calibration."""
    if kind not in ("Q4_K", "Q5_K", "Q6_K"):
        return encoding.encode(name, values, kind)
    encoding.check_range(name, values, kind)
    groups = values.reshape(-1, CODES[kind].group)
    # Without inputs to go by, llama.cpp guesses that large weights matter most. We make the same guess.
    if kind == "Q6_K":
        importance = np.square(groups)
    else:
        importance = np.abs(groups)
        importance += np.sqrt(np.einsum("gi,gi->g", groups, groups) / groups.shape[1])[:, None]
    grid = fit_grid(groups, importance, kind)
    return grid.pack(nearest_codes(groups, grid.scales[:, None], grid.offsets[:, None], kind))


def nearest_codes(values: Array, scales: Array, offsets: Array, kind: str) -> Array:
    codes = values - offsets
    codes /= np.where(scales == 0, np.float32(np.inf), scales)  # with a scale of zero, any code will do
    return np.rint(codes, out=codes).clip(CODES[kind].lowest, CODES[kind].highest, out=codes)


def fit_grid(values: Array, importance: Array, kind: str, *, thorough: bool = False) -> Grid:
    """The levels that make the squared rounding errors, each times its `importance`, small.

    Rounding the scales of Q4_K and Q5_K to six bits spoils part of the fit. A `thorough` fit wins that back,
    by searching among the scales that can be stored.
    """
    with uninterrupted():
        from llamalab.backends.cpu.scale_search import best_multiples, best_scales, best_scales_and_offsets

    _, size, lowest, highest = CODES[kind]
    groups, importance = values.reshape(-1, size), importance.reshape(-1, size)
    if lowest < 0:
        scales = best_scales(groups, importance, lowest, highest)
        scales, stored = _signed_bytes(scales) if kind == "Q6_K" else _halves(scales)
        return Grid(kind, scales, np.zeros_like(scales), stored)
    scales, offsets = best_scales_and_offsets(groups, importance, highest)
    if kind == "Q5_1":
        (scales, stored_scales), (offsets, stored_offsets) = _halves(scales), _halves(offsets)
        return Grid(kind, scales, offsets, np.hstack([stored_scales, stored_offsets]))

    # A block's eight scales are multiples, up to 63, of one F16 unit, and its eight minimums of another.
    wanted = np.stack([scales, -offsets]).reshape(-1, 8)  # the blocks' scales, and then their minimums
    largest = 59 if thorough else 63  # the search needs room to try larger multiples
    units, stored_units, multiples = _multiples_of(wanted.max(axis=1) / largest, wanted, 0, 63)
    units, multiples = units.repeat(8).reshape(2, -1), multiples.reshape(2, -1)  # (2, groups)
    if thorough:
        multiples = best_multiples(groups, importance, multiples, units, highest)
    scales, minimums = units * multiples
    six_bits = eight_scales_and_minimums(*multiples.astype(np.uint8).reshape(2, -1, 8))
    return Grid(kind, scales, -minimums, np.hstack([*stored_units.reshape(2, -1, 2), six_bits]))


def _halves(scales: Array) -> tuple[Array, Bytes]:
    """The scales rounded to F16, and their bytes."""
    largest = np.finfo(np.float16).max
    halves = scales.clip(-largest, largest).astype("<f2")
    return halves.astype(np.float32), halves.view(np.uint8).reshape(-1, 2)


def _signed_bytes(scales: Array) -> tuple[Array, Bytes]:
    """Q6_K: a block's sixteen scales are multiples, from -128 to 127, of one F16 unit."""
    blocks = scales.reshape(-1, 16)
    extremes = blocks[np.arange(len(blocks)), np.abs(blocks).argmax(axis=1)]
    units, stored_units, multiples = _multiples_of(extremes / -128, blocks, -128, 127)
    stored = np.hstack([multiples.astype(np.int8).view(np.uint8), stored_units])
    return (units[:, None] * multiples).reshape(-1), stored


def _multiples_of(units: Array, blocks: Array, lowest: int, highest: int) -> tuple[Array, Bytes, Array]:
    """The units rounded to F16, their bytes, and each of a block's values as a multiple of its unit."""
    multiples = np.rint(blocks / np.where(units == 0, np.float32(np.inf), units)[:, None])
    return *_halves(units), multiples.clip(lowest, highest)
