"""One decoder for each weight format. files/blocks.py has the same ones in NumPy, with their layouts.

Every format comes to `weight = scale * (number - zero) + minimum`. A decoder finds those in one block, and
feeds them to a *sink*, which decides what happens next: see sinks.py. So a new format needs a decoder, and no
new kernel.
"""

import functools
from typing import Any

from numba import float32, int8, int32, uint8, uint16

from llamalab.backends.cpu.compiling import Bytes, helper
from llamalab.backends.cpu.conversions import (
    constant,
    floats,
    from_bits,
    from_halves,
    half,
    sixteens,
    widen,
    widen_to_16,
)
from llamalab.backends.cpu.memory import in_memory, load, load_weights, padded
from llamalab.backends.cpu.simd import evens_first, join, look_up
from llamalab.backends.cpu.sinks import (
    GROUP,
    Sink,
    Vector,
    feed_block,
    feed_floats,
    feed_group,
    feed_halves,
    feed_scales,
)
from llamalab.files.blocks import FP4_LEVELS, IQ4_LEVELS
from llamalab.files.tensor import BLOCKS, stored_bytes

iq4_levels, fp4_levels = constant(IQ4_LEVELS), constant(FP4_LEVELS)


# The formats with no blocks: how each number is stored, and what makes float32 of a vector of them.
PLAIN = {
    "F32": (float32, helper(lambda numbers: numbers)),
    "F16": (uint16, from_halves),
    "BF16": (uint16, helper(lambda numbers: from_bits(widen(numbers) << 16))),
}


def plain(dtype: Any, to_floats: Any) -> Any:
    @helper
    def decode(block: Bytes, sink: Sink) -> Sink:
        return feed_floats(sink, to_floats(load(block, dtype, GROUP)), None, None)

    return decode


@helper
def q8_0(block: Bytes, sink: Sink) -> Sink:
    return feed_floats(sink, floats(widen(load_weights(block + 2, int8, GROUP))), half(block), None)


@helper
def sixteen(at: Bytes) -> Vector:
    """16 bytes, as int16."""
    return widen_to_16(load_weights(at, uint8, 16))


@helper
def nibbles(at: Bytes) -> Vector:
    """The low four bits of 16 bytes, then their high four bits."""
    packed = sixteen(at)
    return join(packed & 15, packed >> 4)


@helper
def five_bits(at: Bytes) -> Vector:
    """Four bytes with the top bit of each of 32 numbers, then 16 bytes with their low four bits."""
    packed = sixteen(at + 4)
    return join(packed & 15 | sixteens(at), packed >> 4 | sixteens(at + 2))


@helper
def q4_0(block: Bytes, sink: Sink) -> Sink:
    return feed_block(sink, nibbles(block + 2), half(block), (8, None))


@helper
def q4_1(block: Bytes, sink: Sink) -> Sink:
    return feed_block(sink, nibbles(block + 4), half(block), (0, half(block + 2)))


@helper
def q5_0(block: Bytes, sink: Sink) -> Sink:
    return feed_block(sink, five_bits(block + 2), half(block), (16, None))


@helper
def q5_1(block: Bytes, sink: Sink) -> Sink:
    return feed_block(sink, five_bits(block + 4), half(block), (0, half(block + 2)))


@helper
def two_bits(at: Bytes, part: int) -> Vector:
    """The `part`-th 16 of 256 two-bit numbers, as int32."""
    packed = widen(load_weights(at + part // 8 * 32 + part % 2 * 16, uint8, 16))
    return packed >> part // 2 % 4 * 2 & 3


def with_16_parts(decode_part: Any) -> Any:
    """The decoder for a K-quant in which each 16 weights have a scale of their own, and become floats."""

    @helper
    def decode(block: Bytes, sink: Sink) -> Sink:
        for part in range(0, 16, 2):
            sink = feed_floats(sink, join(decode_part(block, part), decode_part(block, part + 1)), None, None)
        return sink

    return decode


@with_16_parts
@helper
def q2_k(block: Bytes, part: int) -> Vector:
    scale, minimum = (
        half(block + 80) * float32(block[part] & 15),
        half(block + 82) * float32(block[part] >> 4),
    )
    return floats(two_bits(block + 16, part)) * scale - minimum


@with_16_parts
@helper
def q3_k(block: Bytes, part: int) -> Vector:
    low, top = block[96 + part % 8] >> part // 8 * 4, block[104 + part % 4] >> part // 4 * 2
    scale = half(block + 108) * float32((low & 15 | (top & 3) << 4) - 32)
    top_bits = widen(load_weights(block + part % 2 * 16, uint8, 16)) >> part // 2 & 1
    return floats((two_bits(block + 32, part) | top_bits << 2) - 4) * scale


@helper
def scales_and_minimums(block: Bytes) -> tuple[Vector, Vector]:
    """Those of the eight groups of Q4_K or Q5_K."""
    first, second = widen(load_weights(block + 4, uint8, 4)), widen(load_weights(block + 8, uint8, 4))
    third = widen(load_weights(block + 12, uint8, 4))
    scales = join(first & 63, (third & 15) | (first >> 6 << 4))
    minimums = join(second & 63, (third >> 4) | (second >> 6 << 4))
    return floats(scales) * half(block), floats(minimums) * -half(block + 2)


@helper
def q4_k(block: Bytes, sink: Sink) -> Sink:
    own_scales, all_minimums = scales_and_minimums(block)
    (sink, scales), minimums = feed_scales(sink, own_scales, all_minimums, None), in_memory(all_minimums)
    for group in range(0, 8, 2):
        a, b = sixteen(block + 16 + 16 * group), sixteen(block + 32 + 16 * group)
        sink = feed_group(sink, join(a & 15, b & 15), scales[group], minimums[group])
        sink = feed_group(sink, join(a >> 4, b >> 4), scales[group + 1], minimums[group + 1])
    return sink


@helper
def q5_k(block: Bytes, sink: Sink) -> Sink:
    own_scales, all_minimums = scales_and_minimums(block)
    (sink, scales), minimums = feed_scales(sink, own_scales, all_minimums, None), in_memory(all_minimums)
    top_a, top_b = sixteen(block + 16), sixteen(block + 32)
    for group in range(0, 8, 2):
        a, b = sixteen(block + 48 + 16 * group), sixteen(block + 64 + 16 * group)
        low = join(a & 15 | top_a << 4 & 16, b & 15 | top_b << 4 & 16)
        high = join(a >> 4 | top_a << 3 & 16, b >> 4 | top_b << 3 & 16)
        sink = feed_group(sink, low, scales[group], minimums[group])
        sink = feed_group(sink, high, scales[group + 1], minimums[group + 1])
        top_a, top_b = top_a >> 2, top_b >> 2
    return sink


@helper
def q6_k(block: Bytes, sink: Sink) -> Sink:
    """Each 16 numbers have a scale of their own."""
    for side in range(2):
        steps = evens_first(load_weights(block + 192 + 8 * side, int8, 8))
        own_scales = floats(widen(steps)) * half(block + 208)
        sink, scales = feed_scales(sink, own_scales, own_scales * -32, None)
        a = load_weights(block + 64 * side, int8, GROUP)
        b = load_weights(block + 64 * side + GROUP, int8, GROUP)
        top = load_weights(block + 128 + 32 * side, int8, GROUP)
        sink = feed_halves(sink, a & 15 | top << 4 & 48, scales, 0)
        sink = feed_halves(sink, b & 15 | top << 2 & 48, scales, 1)
        sink = feed_halves(sink, a >> 4 | top & 48, scales, 2)
        sink = feed_halves(sink, b >> 4 | top >> 2 & 48, scales, 3)
    return sink


@helper
def levels(at: Bytes, table: Vector) -> Vector:
    """The nibbles of IQ4 and MXFP4 are indices into a table."""
    packed = load_weights(at, uint8, 16)
    return join(widen_to_16(look_up(table, packed & 15)), widen_to_16(look_up(table, packed >> 4)))


@helper
def iq4_nl(block: Bytes, sink: Sink) -> Sink:
    return feed_block(sink, levels(block + 2, iq4_levels()), half(block), (0, None))


@helper
def iq4_xs(block: Bytes, sink: Sink) -> Sink:
    for group in range(8):
        low, top = block[4 + group // 2] >> 4 * (group % 2), block[2 + group // 4] >> 2 * (group % 4)
        scale = half(block) * float32((low & 15 | (top & 3) << 4) - 32)
        sink = feed_block(sink, levels(block + 8 + 16 * group, iq4_levels()), scale, (0, None))
    return sink


@helper
def mxfp4(block: Bytes, sink: Sink) -> Sink:
    exponent = int32(block[0])  # the scale is 2**(exponent - 128), which is subnormal for the two smallest
    scale = from_bits(0x0020_0000 << exponent if exponent < 2 else (exponent - 1) << 23)
    return feed_block(sink, levels(block + 1, fp4_levels()), scale, (0, None))


IN_FLOATS = {kind: plain(*stored) for kind, stored in PLAIN.items()} | {
    "Q8_0": q8_0,
    "Q2_K": q2_k,
    "Q3_K": q3_k,
}
IN_INTEGERS = {
    "Q4_0": q4_0, "Q4_1": q4_1, "Q5_0": q5_0, "Q5_1": q5_1, "Q4_K": q4_k, "Q5_K": q5_k, "Q6_K": q6_k,
    "IQ4_NL": iq4_nl, "IQ4_XS": iq4_xs, "MXFP4": mxfp4,
}  # fmt: skip
DECODERS = IN_FLOATS | IN_INTEGERS
WITH_MINIMUMS = {"Q4_1", "Q5_1", "Q4_K", "Q5_K"}
SHORT_GROUPS = {"Q6_K": 16}  # where fewer than GROUP weights share a scale


def block_size(kind: str) -> tuple[int, int]:
    """The weights and the bytes that a decoder takes at a time."""
    weights = max(BLOCKS[kind][0], GROUP)
    return weights, stored_bytes((weights,), kind)


@functools.cache
def row_decoder(kind: str) -> tuple[Any, Any]:
    """Two functions for kernels: the bytes of so many weights, and the decoder for so many."""
    decode, (block_weights, block_bytes), is_plain = DECODERS[kind], block_size(kind), kind in PLAIN

    @helper
    def nbytes(weights: int) -> int:
        return weights * block_bytes // block_weights

    @helper
    def decode_into(sink: Sink, row: Bytes, length: int) -> None:
        """A row of plain floats may be ragged: it may end inside a vector, which is filled with zeros."""
        blocks = length // block_weights
        for block in range(blocks):
            sink = decode(row + block * block_bytes, sink)
        if is_plain and length % GROUP:
            decode(padded(row + blocks * block_bytes, nbytes(length % GROUP)), sink)

    return nbytes, decode_into
