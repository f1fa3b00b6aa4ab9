"""What becomes of the weights that a decoder finds. It feeds them, 32 at a time, to a *sink*.

`Copy` writes them out as floats. `Dot` multiplies them with activations while they are still in registers.
`IntegerDot` does so for the formats of 4 to 6 bits, where turning each weight into a float would take longer
than reading it. It multiplies their numbers with activations that have been rounded to 16-bit integers:

    sum(weight * x) = scale * x_scale * sum(number * x_number) + minimum * sum(x)

`IntegerCopy` writes out the numbers, scales and minimums, for the same product with many tokens.
Each function here returns the sink as it is afterwards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numba import float32, int8, int16
from numba.extending import overload

from llamalab.backends.cpu.compiling import Floats, Kernel, Task, helper, share
from llamalab.backends.cpu.conversions import as_words, floats, low_16_bits, widen, widen_to_16
from llamalab.backends.cpu.hardware import LANES
from llamalab.backends.cpu.memory import in_memory, load, pointer_to, store
from llamalab.backends.cpu.simd import (
    evens_first,
    fma,
    full,
    greatest,
    join,
    lanes_of,
    larger,
    pair_products,
    partial_dot,
    spread_in_halves,
    total,
)

GROUP, HALF = 32, 16  # the activations that share a scale, and the weights that do: half as many in Q6_K
SUMS = 8  # the lanes of a running sum of integer products
ROUNDER = 1.5 * 2**23
Vector: TypeAlias = Any
Sink: TypeAlias = Any


class Copy(NamedTuple):
    out: Floats


class IntegerCopy(NamedTuple):
    numbers: Any  # int16
    scales: Floats
    minimums: Floats


class Dot(NamedTuple):
    x: Floats  # the activations that go with the next weights
    sums: Vector  # the dot product so far, spread over LANES sums


class IntegerDot(NamedTuple):
    x: Any  # the next activations' int16 numbers
    x_scales: Floats  # for each group
    x_sums: Floats  # of each group
    sums: Vector


@helper
def new_dot(x: Floats, width: int) -> Dot:
    return Dot(x, full(0, LANES))


@helper
def new_integer_dot(rounded: Floats, width: int) -> IntegerDot:
    scales = rounded + width // 2
    return IntegerDot(pointer_to(int16, rounded), scales, scales + width // HALF, full(0, SUMS))


@Kernel
def round_activations(task: Task, out: Floats, x: Floats, rows: int, width: int, for_halves: int) -> None:
    """Each row becomes its int16 numbers, then its groups' scales, then their sums. It keeps its length.

    `for_halves` gives each half group a scale and a sum, and puts all in the order that `feed_halves` needs.
    """
    first, last = share(task, rows * width // GROUP)
    groups = width // GROUP
    for row in range(first // groups, -(-last // groups)):
        sink = new_integer_dot(out + row * width, width)
        for group in range(max(first - row * groups, 0), min(last - row * groups, groups)):
            values = load(x + row * width + group * GROUP, float32, GROUP)
            scale = max(greatest(larger(values, values * -1)), float32(1e-30)) * float32(1 / 32767)
            # A float32 of this size has no bits for a fraction, so the sum is rounded, and its last bits
            # are the number.
            shifted = values * (float32(1) / scale) + ROUNDER
            numbers, rounded = low_16_bits(shifted), in_memory(shifted - ROUNDER)
            a, b = total(load(rounded, float32, HALF)), total(load(rounded + HALF, float32, HALF))
            scale += (a + b) * float32(0)  # NaN if an activation is infinite or NaN
            store(sink.x + group * GROUP, evens_first(numbers) if for_halves else numbers)
            if for_halves:
                at = group // 4 * 8 + group % 4
                sink.x_scales[at] = sink.x_scales[at + 4] = scale
                sink.x_sums[at], sink.x_sums[at + 4] = a * scale, b * scale
            else:
                sink.x_scales[group], sink.x_sums[group] = scale, (a + b) * scale


def by_sink(**versions: Callable[..., Any]) -> Callable[..., Any]:
    """One function for kernels to call. While they are compiled, it becomes the version for their sink."""

    def function(*args: Any) -> Any:
        raise NotImplementedError("Only a kernel can call this.")

    @overload(
        function, jit_options={"forceinline": True, "error_model": "numpy"}, strict=False, prefer_literal=True
    )
    def choose(sink: Sink, a: Any, b: Any, c: Any) -> Callable[..., Any]:
        return versions[sink.instance_class.__name__]

    return function


def _copy(sink: Copy, numbers: Vector, scale: Any, minimum: Any) -> Copy:
    scaled = numbers if scale is None else numbers * scale
    store(sink.out, scaled if minimum is None else scaled + minimum)
    return Copy(sink.out + lanes_of(numbers))


def _dot(sink: Dot, numbers: Vector, scale: Any, minimum: None) -> Dot:
    """The scale comes out of the sum, and is applied once and not 32 times."""
    if scale is None:
        return Dot(sink.x + GROUP, sink.sums + partial_dot(numbers, sink.x))
    return Dot(sink.x + GROUP, fma(partial_dot(numbers, sink.x), scale, sink.sums))


# feed_floats(sink, 32 floats, scale or None, None)
feed_floats = by_sink(Copy=_copy, Dot=_dot)


def _copy_integers(sink: Copy, numbers: Vector, scale: Any, minimum: Any) -> Copy:
    return feed_floats(sink, floats(widen(numbers)), scale, minimum)


def _copy_block(sink: Copy, numbers: Vector, scale: Any, offset: Any) -> Copy:
    zero, minimum = offset
    return feed_floats(sink, floats(widen(numbers)) - zero, scale, minimum)


def _keep_group(sink: IntegerCopy, numbers: Vector, scale: Any, minimum: Any) -> IntegerCopy:
    store(sink.numbers, numbers)
    sink.scales[0], sink.minimums[0] = scale, float32(0) if minimum is None else minimum
    return IntegerCopy(sink.numbers + lanes_of(numbers), sink.scales + 1, sink.minimums + 1)


def _keep_block(sink: IntegerCopy, numbers: Vector, scale: Any, offset: Any) -> IntegerCopy:
    zero, minimum = offset
    return feed_group(sink, numbers - zero, scale, minimum)


@helper
def _add_minimum(sums: Vector, x_sum: Vector, minimum: Any) -> Vector:
    return sums if minimum is None else fma(x_sum, minimum, sums)


def _dot_block(sink: IntegerDot, numbers: Vector, scale: Any, offset: Any) -> IntegerDot:
    zero, minimum = offset
    x_sum = full(sink.x_sums[0], SUMS)  # each lane takes its share
    products = fma(pair_products(numbers, sink.x), sink.x_scales[0], x_sum * (-zero / SUMS))
    sums = _add_minimum(fma(products, scale, sink.sums), x_sum * (1 / SUMS), minimum)
    return IntegerDot(sink.x + GROUP, sink.x_scales + 1, sink.x_sums + 1, sums)


# feed_block(sink, 32 int16, scale, (zero, minimum or None)), where weight = scale * (number - zero) + minimum
feed_block = by_sink(Copy=_copy_block, IntegerCopy=_keep_block, IntegerDot=_dot_block)


def _keep_scales(sink: Sink, scales: Vector, minimums: Vector, _: None) -> tuple[Sink, Floats]:
    return sink, in_memory(scales)


def _join_scales(sink: IntegerDot, scales: Vector, minimums: Vector, _: None) -> tuple[IntegerDot, Floats]:
    sums = fma(load(sink.x_sums, float32, 8), minimums, sink.sums)
    both = in_memory(scales * load(sink.x_scales, float32, 8))
    return IntegerDot(sink.x, sink.x_scales + 8, sink.x_sums + 8, sums), both


def _dot_group(sink: IntegerDot, numbers: Vector, scale: Any, minimum: Any) -> IntegerDot:
    sums = fma(pair_products(numbers, sink.x), scale, sink.sums)
    return IntegerDot(sink.x + lanes_of(numbers), sink.x_scales, sink.x_sums, sums)


# A super-block's eight scales and minimums are cheaper to deal with as vectors. So its decoder first calls
# feed_scales(sink, scales, minimums, None) -> (sink, the scales to use),
# and then, for each of those, feed_group(sink, 16 or 32 int16, scale, minimum or None).
feed_scales = by_sink(Copy=_keep_scales, IntegerCopy=_keep_scales, IntegerDot=_join_scales)
feed_group = by_sink(Copy=_copy_integers, IntegerCopy=_keep_group, IntegerDot=_dot_group)


def _copy_halves(sink: Sink, numbers: Vector, scales: Floats, group: Any) -> Sink:
    both = in_memory(numbers - 32)
    sink = feed_group(sink, widen_to_16(load(both, int8, HALF)), scales[group], None)
    return feed_group(sink, widen_to_16(load(both + HALF, int8, HALF)), scales[group + 4], None)


def _dot_halves(sink: IntegerDot, numbers: Vector, scales: Floats, group: Any) -> IntegerDot:
    """The even bytes, and then the odd ones, become int16. `feed_scales` has dealt with the zero.

    No byte leaves its word, so the first half's products end in the first four sums, under one scale.
    """
    words = as_words(numbers)
    products = pair_products(join(words & 255, words >> 8), sink.x)
    sums = fma(products, spread_in_halves(load(scales, float32, 8), group), sink.sums)
    return IntegerDot(sink.x + GROUP, sink.x_scales, sink.x_sums, sums)


# Q6_K has a scale for each half of a group. It gives `feed_scales` those of four groups' first halves, then
# those of their second halves. Then feed_halves(sink, 32 int8 whose zero is 32, the scales to use, 0 to 3).
feed_halves = by_sink(Copy=_copy_halves, IntegerCopy=_copy_halves, IntegerDot=_dot_halves)
