"""One decoder for each weight format. files/blocks.py has the same ones in NumPy, with their layouts.

Every format comes to `weight = scale * (number - zero) + minimum`. A decoder finds those in one block, and
feeds them, 32 numbers at a time, to a *sink*. The sink decides what happens next: `Copy` writes the weights
out, and `Dot` multiplies them with activations while they are still in registers. So a new format needs a
decoder, and no new kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numba import float32, int8, uint8, uint16
from numba.extending import overload

from llamalab.backends.cpu.compiling import Bytes, Floats, helper
from llamalab.backends.cpu.simd import (
    LANES,
    floats,
    fma,
    from_bits,
    from_halves,
    full,
    half,
    join,
    lane,
    load,
    partial_dot,
    sixteens,
    store,
    widen,
)  # fmt: skip

GROUP = 32  # numbers in a vector
Vector: TypeAlias = Any
Sink: TypeAlias = Any


class Copy(NamedTuple):
    out: Floats


class Dot(NamedTuple):
    x: Floats  # the activations that go with the next 32 weights
    x_sums: Floats  # those 32, added up into LANES sums
    sums: Vector  # the dot product so far, spread over LANES sums


def _copy(sink: Copy, numbers: Vector, scale: Any, zero: Any, minimum: Any) -> Copy:
    centred = numbers if zero is None else numbers - zero
    scaled = centred if scale is None else centred * scale
    store(sink.out, scaled if minimum is None else scaled + minimum)
    return Copy(sink.out + GROUP)


def _dot(sink: Dot, numbers: Vector, scale: Any, zero: Any, minimum: Any) -> Dot:
    """The weights are never made. The scale comes out of the sum, and is applied once and not 32 times:

    sum(weight * x) = scale * (sum(number * x) - zero * sum(x)) + minimum * sum(x)
    """
    x, x_sums = load(sink.x, float32, GROUP), load(sink.x_sums, float32, LANES)
    centred = partial_dot(numbers, x, None) if zero is None else partial_dot(numbers, x, x_sums * -zero)
    if scale is None:
        sums = sink.sums + centred
    elif minimum is None:
        sums = fma(centred, scale, sink.sums)
    else:
        sums = sink.sums + fma(centred, scale, x_sums * minimum)
    return Dot(sink.x + GROUP, sink.x_sums + LANES, sums)


def feed(sink: Sink, numbers: Vector, scale: Any, zero: Any, minimum: Any) -> Sink:
    """Give a sink the next 32 weights, and return the sink as it is afterwards. None is for "not used"."""
    raise NotImplementedError("Only a kernel can call this.")


@overload(feed, jit_options={"forceinline": True, "error_model": "numpy"}, strict=False)
def _choose_while_compiling(sink: Sink, numbers: Vector, scale: Any, zero: Any, minimum: Any) -> Callable:
    return _dot if sink.instance_class is Dot else _copy


@helper
def nibbles(at: Bytes) -> Vector:
    """The low four bits of 16 bytes, then their high four bits."""
    packed = widen(load(at, uint8, 16))
    return join(packed & 15, packed >> 4)


@helper
def five_bits(at: Bytes) -> Vector:
    """Four bytes with the top bit of each of 32 numbers, then 16 bytes with their low four bits."""
    return nibbles(at + 4) | join(
        join(sixteens(at), sixteens(at + 1)), join(sixteens(at + 2), sixteens(at + 3))
    )


@helper
def f32(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, load(block, float32, GROUP), None, None, None)


@helper
def f16(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, from_halves(load(block, uint16, GROUP)), None, None, None)


@helper
def bf16(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, from_bits(widen(load(block, uint16, GROUP)) << 16), None, None, None)


@helper
def q8_0(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, floats(widen(load(block + 2, int8, GROUP))), half(block), None, None)


@helper
def q4_0(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, floats(nibbles(block + 2)), half(block), 8, None)


@helper
def q4_1(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, floats(nibbles(block + 4)), half(block), None, half(block + 2))


@helper
def q5_0(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, floats(five_bits(block + 2)), half(block), 16, None)


@helper
def q5_1(block: Bytes, sink: Sink) -> Sink:
    return feed(sink, floats(five_bits(block + 4)), half(block), None, half(block + 2))


@helper
def eight_scales(block: Bytes) -> tuple[Vector, Vector]:
    """The scale and the minimum of each of the eight groups of Q4_K or Q5_K."""
    first, second = widen(load(block + 4, uint8, 4)), widen(load(block + 8, uint8, 4))
    third = widen(load(block + 12, uint8, 4))
    scales = join(first & 63, (third & 15) | (first >> 6 << 4))
    minimums = join(second & 63, (third >> 4) | (second >> 6 << 4))
    return floats(scales) * half(block), floats(minimums) * -half(block + 2)


@helper
def q4_k(block: Bytes, sink: Sink) -> Sink:
    scales, minimums = eight_scales(block)
    for group in range(0, 8, 2):
        packed = widen(load(block + 16 + 16 * group, uint8, GROUP))
        sink = feed(sink, floats(packed & 15), lane(scales, group), None, lane(minimums, group))
        sink = feed(sink, floats(packed >> 4), lane(scales, group + 1), None, lane(minimums, group + 1))
    return sink


@helper
def q5_k(block: Bytes, sink: Sink) -> Sink:
    scales, minimums = eight_scales(block)
    for group in range(8):
        low_bits = load(block + 48 + group // 2 * 32, uint8, GROUP) >> group % 2 * 4 & 15
        top_bit = load(block + 16, uint8, GROUP) >> group & 1
        sink = feed(
            sink, floats(widen(low_bits | top_bit << 4)), lane(scales, group), None, lane(minimums, group)
        )
    return sink


@helper
def q6_k(block: Bytes, sink: Sink) -> Sink:
    scales = floats(widen(load(block + 192, int8, 16))) * half(block + 208)  # two for each group
    for side in range(2):
        first, second = block + 64 * side, block + 64 * side + 32
        top = load(block + 128 + 32 * side, int8, GROUP)
        sink = q6_group(sink, load(first, int8, GROUP) & 15 | top << 4 & 48, scales, 8 * side)
        sink = q6_group(sink, load(second, int8, GROUP) & 15 | top << 2 & 48, scales, 8 * side + 2)
        sink = q6_group(sink, load(first, int8, GROUP) >> 4 | top & 48, scales, 8 * side + 4)
        sink = q6_group(sink, load(second, int8, GROUP) >> 4 | top >> 2 & 48, scales, 8 * side + 6)
    return sink


@helper
def q6_group(sink: Sink, numbers: Vector, scales: Vector, at: int) -> Sink:
    both_scales = join(full(lane(scales, at), 16), full(lane(scales, at + 1), 16))
    return feed(sink, floats(widen(numbers - 32)) * both_scales, None, None, None)


DECODERS = {
    "F32": f32, "F16": f16, "BF16": bf16,
    "Q8_0": q8_0, "Q4_0": q4_0, "Q4_1": q4_1, "Q5_0": q5_0, "Q5_1": q5_1,
    "Q4_K": q4_k, "Q5_K": q5_k, "Q6_K": q6_k,
}  # fmt: skip
