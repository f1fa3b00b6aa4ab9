"""How kernels read weights, in the layout of planes.py. files/blocks.py says the same in NumPy.

A thread `fetch`es a group of 32 weights into registers, as words, and decodes them later, so that it can do
other work while they travel. It decodes a *quad*, four weights, at a time. In a quantised format, a weight is

    (number - zero) * scale + minimum

where the zero point belongs to the format, and each half of a group has its scale and its minimum.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64, uint32

from llamalab.backends.cuda import planes
from llamalab.backends.cuda.hardware import (
    WARP,
    Bytes,
    bits_as_float,
    bytes_plus_128,
    dequantise_to_halves,
    load_2_bytes,
    load_4_bytes,
    load_8_bytes,
    load_16_bytes,
    load_byte,
    pack_halves,
    permute_bytes,
    signed_byte,
    unpack_bytes,
    unpack_halves,
)
from llamalab.backends.cuda.kernels.common import NOTHING, ONE
from llamalab.backends.cuda.planes import GROUPS_IN_STEP, STRIP, Plane
from llamalab.backends.cuda.ptx import device
from llamalab.files.blocks import FP4_LEVELS, IQ4_LEVELS

QUADS = planes.GROUP // 4  # in a group
OCTETS = planes.GROUP // 8


# Scales. Each function is given the group's word and the block's, and returns one half's scale and minimum.


@device
def plain_scale(group: int, block: int, half: int) -> Any:
    return unpack_halves(group)[0], NOTHING


def scale_and_minimum(zero: int) -> Any:
    """The file's numbers count from 0, and ours from `zero`, so the minimum moves up by that many scales."""

    @device
    def scales(group: int, block: int, half: int) -> Any:
        scale, minimum = unpack_halves(group)
        return scale, minimum + float32(zero) * scale

    return scales


def quantised_scale_and_minimum(zero: int) -> Any:
    """In Q4_K and Q5_K, those are whole multiples of the block's."""

    @device
    def scales(group: int, block: int, half: int) -> Any:
        block_scale, block_minimum = unpack_halves(block)
        scale = signed_byte(group) * block_scale
        return scale, float32(zero) * scale - signed_byte(group >> 8) * block_minimum

    return scales


@device
def q2_k_scales(group: int, block: int, half: int) -> Any:
    (block_scale, block_minimum), both = unpack_halves(block), group >> 8 * half
    scale = signed_byte(both & 15) * block_scale
    return scale, float32(2) * scale - signed_byte(both >> 4 & 15) * block_minimum


@device
def signed_scale_for_each_half(group: int, block: int, half: int) -> Any:
    return signed_byte(group >> 8 * half) * unpack_halves(block)[0], NOTHING


@device
def signed_scale(group: int, block: int, half: int) -> Any:
    return signed_byte(group) * unpack_halves(block)[0], NOTHING


@device
def power_of_two(group: int, block: int, half: int) -> Any:
    """2**(group - 128). For the two smallest, that is a subnormal float."""
    return bits_as_float(0x0020_0000 << group if group < 2 else (group - 1) << 23), NOTHING


# Numbers that must be translated first. Each function takes four, a byte each, and gives them plus 128.


@device
def from_signed(numbers: int) -> Any:
    return numbers ^ 0x8080_8080


def from_levels(levels: np.ndarray) -> Any:
    """Four bits choose one of 16 levels. The table is four words."""
    table = tuple((levels.view(np.uint8) ^ 128).view(np.uint32).tolist())

    @device
    def look_up(indices: int) -> Any:
        """Three bits choose within both halves of the table, and the fourth between the halves."""
        side_by_side = permute_bytes(indices | indices >> 4, 0, 0x20)
        within, between = side_by_side & 0x7777, 0x3210 | (side_by_side & 0x8888) >> 1
        lower, upper = permute_bytes(table[0], table[1], within), permute_bytes(table[2], table[3], within)
        return permute_bytes(lower, upper, between)

    return look_up


@device
def as_they_are(numbers: int) -> Any:
    return numbers


class Quantised(NamedTuple):
    zero: int  # in the middle of the numbers, so that a scale's rounding to float16 does the least harm
    scales: Any
    has_minimum: bool = False
    translate: Any = as_they_are


QUANTISED = {
    "Q8_0": Quantised(128, plain_scale, translate=from_signed),
    "Q4_0": Quantised(8, plain_scale),
    "Q4_1": Quantised(8, scale_and_minimum(8), has_minimum=True),
    "Q5_0": Quantised(16, plain_scale),
    "Q5_1": Quantised(16, scale_and_minimum(16), has_minimum=True),
    "Q2_K": Quantised(2, q2_k_scales, has_minimum=True),
    "Q3_K": Quantised(4, signed_scale_for_each_half),
    "Q4_K": Quantised(8, quantised_scale_and_minimum(8), has_minimum=True),
    "Q5_K": Quantised(16, quantised_scale_and_minimum(16), has_minimum=True),
    "Q6_K": Quantised(32, signed_scale_for_each_half),
    "IQ4_NL": Quantised(128, plain_scale, translate=from_levels(IQ4_LEVELS)),
    "IQ4_XS": Quantised(128, signed_scale, translate=from_levels(IQ4_LEVELS)),
    "MXFP4": Quantised(128, power_of_two, translate=from_levels(FP4_LEVELS)),
}


class Decoder(NamedTuple):
    """Device functions of the words of a group."""

    floats: Any  # (words, quad): four numbers as float32, which count from `zero`
    scales: Any  # (words, half): the scale and the minimum for those
    halves: Any  # (words, quad): four weights as float16, in two words
    zero: int = 0
    has_minimum: bool = False


def quantised_decoder(type_name: str) -> Decoder:
    zero, scales_of, has_minimum, translate = QUANTISED[type_name]
    fields = planes.QUANTISED[type_name]
    low_bits, top_bits = fields.numbers[0].width, sum(bits.width for bits in fields.numbers[1:])
    group_at = low_bits + top_bits  # a group's numbers take as many words as each of them has bits
    block_at = group_at + bool(fields.block_scales)
    zeros = int(np.full(2, 1024 + zero, np.float16).view(np.uint32)[0])
    # `bytes_plus_128` saves a subtraction for each number that has under 8 bits, but the sums then carry that
    # 128, and lose digits to it. Moving the numbers to the top of the 7 bits keeps the loss small.
    fits_7_bits = zero < 128
    spare_bits = 7 - low_bits - top_bits if fits_7_bits else 0
    per_unit = float32(2.0**-spare_bits)

    @device
    def bits_of(words: Any, first: int, width: int, quad: int, place: int) -> Any:
        """A quad's bits from one plane, moved to `place` in each byte."""
        word, shift = uint32(words[first + quad % width]), quad // width * width - place
        moved = uint32(word >> shift) if shift >= 0 else uint32(int64(word) << -shift & 0xFFFF_FFFF)
        return uint32(moved & 0x0101_0101 * ((1 << width) - 1) << place)

    @device
    def numbers(words: Any, quad: int, place: int) -> Any:
        four = bits_of(words, 0, low_bits, quad, place)
        if top_bits:
            four = uint32(four | bits_of(words, low_bits, max(top_bits, 1), quad, place + low_bits))
        return translate(four)

    @device
    def floats(words: Any, quad: int) -> Any:
        four = numbers(words, quad, spare_bits)
        return bytes_plus_128(four) if fits_7_bits else unpack_bytes(four, float32(zero))

    @device
    def scales(words: Any, half: int) -> Any:
        scale, minimum = scales_of(words[group_at], words[block_at], half)
        return scale * per_unit, minimum

    @device
    def halves(words: Any, quad: int) -> Any:
        scale, minimum = scales_of(words[group_at], words[block_at], quad // (QUADS // 2))
        twice = pack_halves(scale, scale), pack_halves(minimum, minimum)
        return dequantise_to_halves(numbers(words, quad, 0), zeros, twice[0], twice[1])

    return Decoder(floats, scales, halves, 128 + (zero << spare_bits) if fits_7_bits else 0, has_minimum)


# Floats have no scales.


@device
def no_scales(words: Any, half: int) -> Any:
    return ONE, NOTHING


@device
def f32_floats(words: Any, quad: int) -> Any:
    at = 4 * quad
    low = bits_as_float(words[at]), bits_as_float(words[at + 1])
    return low + (bits_as_float(words[at + 2]), bits_as_float(words[at + 3]))  # noqa: RUF005 (Numba has no *)


@device
def f16_floats(words: Any, quad: int) -> Any:
    return unpack_halves(words[2 * quad]) + unpack_halves(words[2 * quad + 1])


@device
def f16_halves(words: Any, quad: int) -> Any:
    return words[2 * quad], words[2 * quad + 1]


@device
def unpack_bf16(word: int) -> Any:
    return bits_as_float(word << 16), bits_as_float(word & 0xFFFF_0000)


@device
def bf16_floats(words: Any, quad: int) -> Any:
    return unpack_bf16(words[2 * quad]) + unpack_bf16(words[2 * quad + 1])


def rounded(floats: Any) -> Any:
    @device
    def halves(words: Any, quad: int) -> Any:
        four = floats(words, quad)
        return pack_halves(four[0], four[1]), pack_halves(four[2], four[3])

    return halves


FLOATS = {
    "F32": Decoder(f32_floats, no_scales, rounded(f32_floats)),
    "F16": Decoder(f16_floats, no_scales, f16_halves),
    "BF16": Decoder(bf16_floats, no_scales, rounded(bf16_floats)),
}


@cache
def decoder(type_name: str) -> Decoder:
    return FLOATS.get(type_name) or quantised_decoder(type_name)


@cache
def weights_function(type_name: str) -> Any:
    floats, scales, _, zero, _ = decoder(type_name)

    @device
    def weights(words: Any, quad: int) -> Any:
        """Four weights as float32."""
        (a, b, c, d), (scale, minimum) = floats(words, quad), scales(words, quad // (QUADS // 2))
        a, b, c, d = a - float32(zero), b - float32(zero), c - float32(zero), d - float32(zero)
        return a * scale + minimum, b * scale + minimum, c * scale + minimum, d * scale + minimum

    return weights


# Fetching.


def one_word(load: Any) -> Any:
    @device
    def load_one(strip: Bytes, at: int) -> Any:
        return (load(strip, at),)

    return load_one


LOADS = {16: load_16_bytes, 8: load_8_bytes, 4: one_word(load_4_bytes), 2: one_word(load_2_bytes)}
LOADS[1] = one_word(load_byte)


@device
def fetch_nothing(strip: Bytes, step: int, lane: int, words: Any) -> None:
    pass


def also_fetching(fetch_others: Any, plane: Plane, first_word: int) -> Callable[..., None]:
    """A device function cannot loop over loads of different widths, so we chain a function for each."""
    (offset, item_bytes, per_block), load = plane, LOADS[plane.item_bytes]

    @device
    def fetch(strip: Bytes, step: int, lane: int, words: Any) -> None:
        fetch_others(strip, step, lane, words)
        item = (step >> 1) * STRIP + lane // GROUPS_IN_STEP if per_block else step * WARP + lane
        loaded = load(strip, offset + item * item_bytes)
        for i in range(len(loaded)):
            words[first_word + i] = loaded[i]

    return fetch


@cache
def fetcher(type_name: str, width: int) -> tuple[Any, int]:
    """The function `fetch(strip, step, lane, octet, words)`, and the number of words that it fills.

    A kernel calls it after it has decoded each *octet* (eight weights) of one step, to fetch the next step.
    A quantised group is small, and is all fetched at the first call. Floats are fetched an octet at a time,
    each into the registers that have just become free.
    """
    all_planes = planes.strip_layout(type_name, width).planes
    if type_name in FLOATS:
        return float_fetcher(len(all_planes) // OCTETS, all_planes[1].offset), 4 * len(all_planes)
    fetch_planes, word_count = fetch_nothing, 0
    for plane in all_planes:
        fetch_planes = also_fetching(fetch_planes, plane, word_count)
        word_count += max(plane.item_bytes // 4, 1)

    @device
    def fetch_group(strip: Bytes, step: int, lane: int, octet: int, words: Any) -> None:
        if octet == 0:
            fetch_planes(strip, step, lane, words)

    return fetch_group, word_count


def float_fetcher(planes_in_octet: int, plane_bytes: int) -> Callable[..., None]:
    @device
    def fetch_octet(strip: Bytes, step: int, lane: int, octet: int, words: Any) -> None:
        for i in range(planes_in_octet):
            plane = octet * planes_in_octet + i
            loaded = load_16_bytes(strip, plane * plane_bytes + 16 * (step * WARP + lane))
            words[4 * plane], words[4 * plane + 1], words[4 * plane + 2], words[4 * plane + 3] = loaded

    return fetch_octet
