"""One decoder for each weight format. files/blocks.py has the same ones in NumPy, and their layouts.

A decoder turns one block into vectors of 32 float32 weights, and hands each to a *sink*. The sink decides
what happens next: `Dot` multiplies them with activations while they are still in registers, and `Copy`
writes them out. So a new format needs a decoder, and no new kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import float32, int8, uint8, uint16
from numba.extending import overload

from llamalab.backends.cpu.compiling import Bytes, Floats, helper
from llamalab.backends.cpu.simd import (
    floats,
    fma,
    from_bits,
    from_halves,
    full,
    join,
    lane,
    load,
    store,
    where_set,
    widen,
)  # fmt: skip

GROUP = 32  # weights in a vector
Vector = Sink = Any


class Dot(NamedTuple):
    x: Floats  # the activations that go with the next 32 weights
    sums: Vector  # 32 running sums


class Copy(NamedTuple):
    out: Floats


def feed(sink: Sink, weights: Vector) -> Sink:
    """Give a sink the next 32 weights, and return the sink as it is afterwards."""
    raise NotImplementedError("Only a kernel can call this.")


@overload(feed, jit_options={"forceinline": True}, strict=False)
def _feed(sink: Sink, weights: Vector) -> Callable[..., Sink]:
    def multiply(sink: Dot, weights: Vector) -> Dot:
        return Dot(sink.x + GROUP, fma(weights, load(sink.x, float32, GROUP), sink.sums))

    def copy(sink: Copy, weights: Vector) -> Copy:
        store(sink.out, weights)
        return Copy(sink.out + GROUP)

    return multiply if sink.instance_class is Dot else copy


@helper
def half(at: Bytes) -> float:
    return lane(from_halves(load(at, uint16, 1)), 0)


@helper
def nibbles(at: Bytes) -> Vector:
    """The low four bits of 16 bytes, then their high four bits."""
    packed = widen(load(at, uint8, 16))
    return join(packed & 15, packed >> 4)


@helper
def f32(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, load(block, float32, GROUP))


@helper
def f16(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, from_halves(load(block, uint16, GROUP)))


@helper
def bf16(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, from_bits(widen(load(block, uint16, GROUP)) << 16))


@helper
def q8_0(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, floats(widen(load(block + 2, int8, GROUP))) * half(block))


@helper
def q4_0(block: Bytes, sink: Sink) -> Sink:
    scale = half(block)
    return feed(sink, fma(floats(nibbles(block + 2)), scale, float32(-8) * scale))


@helper
def q4_1(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, fma(floats(nibbles(block + 4)), half(block), half(block + 2)))


@helper
def q5_0(block: Bytes, sink: Sink) -> Sink:
    scale = half(block)
    return feed(sink, fma(floats(nibbles(block + 6) | where_set(block + 2, 16)), scale, float32(-16) * scale))


@helper
def q5_1(block: Bytes, sink: Sink) -> Sink:
    return feed(
        sink, fma(floats(nibbles(block + 8) | where_set(block + 4, 16)), half(block), half(block + 2))
    )


@helper
def eight_scales(block: Bytes) -> tuple[Vector, Vector]:
    """The scale of each of the eight groups of Q4_K or Q5_K, and what to add to it."""
    first, second = widen(load(block + 4, uint8, 4)), widen(load(block + 8, uint8, 4))
    third = widen(load(block + 12, uint8, 4))
    scales = join(first & 63, (third & 15) | (first >> 6 << 4))
    minimums = join(second & 63, (third >> 4) | (second >> 6 << 4))
    return floats(scales) * half(block), floats(minimums) * -half(block + 2)


@helper
def q4_k(block: Bytes, sink: Sink) -> Sink:
    scales, offsets = eight_scales(block)
    for group in range(0, 8, 2):
        packed = widen(load(block + 16 + 16 * group, uint8, GROUP))
        sink = feed(sink, fma(floats(packed & 15), lane(scales, group), lane(offsets, group)))
        sink = feed(sink, fma(floats(packed >> 4), lane(scales, group + 1), lane(offsets, group + 1)))
    return sink


@helper
def q5_k(block: Bytes, sink: Sink) -> Sink:
    scales, offsets = eight_scales(block)
    top_bits = widen(load(block + 16, uint8, GROUP))
    for group in range(8):
        low_bits = widen(load(block + 48 + group // 2 * 32, uint8, GROUP)) >> group % 2 * 4 & 15
        numbers = low_bits | (top_bits >> group & 1) << 4
        sink = feed(sink, fma(floats(numbers), lane(scales, group), lane(offsets, group)))
    return sink


@helper
def q6_k(block: Bytes, sink: Sink) -> Sink:
    scales = floats(widen(load(block + 192, int8, 16))) * half(block + 208)  # one for 16 weights
    for group in range(8):
        side, quarter = group // 4, group % 4
        low_bits = load(block + 64 * side + quarter % 2 * 32, int8, GROUP) >> quarter // 2 * 4 & 15
        top_bits = load(block + 128 + 32 * side, int8, GROUP) >> 2 * quarter & 3
        both_scales = join(full(lane(scales, 2 * group), 16), full(lane(scales, 2 * group + 1), 16))
        sink = feed(sink, floats(widen((low_bits | top_bits << 4) - 32)) * both_scales)
    return sink


DECODERS = {
    "F32": f32, "F16": f16, "BF16": bf16,
    "Q8_0": q8_0, "Q4_0": q4_0, "Q4_1": q4_1, "Q5_0": q5_0, "Q5_1": q5_1,
    "Q4_K": q4_k, "Q5_K": q5_k, "Q6_K": q6_k,
}  # fmt: skip
