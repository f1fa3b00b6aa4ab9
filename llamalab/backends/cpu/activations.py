"""Quantising the activations, so that they can be multiplied by a matrix's codes in integers.

Each 32 activations become integers with one scale, as in Q8_0, and are stored together as a *record*:

    the integers | their scale | the activations' sum | the sum of the first 16 | the sum of the last 16

The integers are laid out to suit the instruction that will multiply them. See dot_products.py. A record of
words ends with three more sums, for all 32 and for each half, which only `InWordPairs` uses.
"""

import functools
from typing import Any, Literal

from numba import float32, int8, int16, int32

from llamalab._interrupts import uninterrupted
from llamalab.backends.cpu.compiling import Bytes, Floats, Kernel, Task, helper, share
from llamalab.backends.cpu.conversions import narrow, to_bits
from llamalab.backends.cpu.memory import load, pointer_to, store
from llamalab.backends.cpu.simd import ROUNDER, halves, horizontal_max, horizontal_sum, maximum, pair_up

RECORD = 32  # activations
SCALE, SUMS, PAIR_SUMS = 0, 4, 16  # bytes after the integers
# The largest integer at each precision. 32,639 is 256 * 127 + 127, the most that two signed bytes can hold.
LARGEST = {"int8": 127, "int16": 32_639}

# "words" are int16. "one plane" is int8. "two planes" are 32 high bytes and then 32 low bytes, both signed,
# with x = 256 * high + low.
Layout = Literal["words", "one plane", "two planes"]


def integer_bytes(layout: Layout) -> int:
    return RECORD if layout == "one plane" else 2 * RECORD


def record_bytes(layout: Layout) -> int:
    return integer_bytes(layout) + (32 if layout == "words" else 16)


@helper
def sum_pairs(sums: Any, words: Any) -> None:
    """Minus the sum of `x0 * x1 + x2 * x3` for each four activations, which are in `pair_up`'s order."""
    for half in range(2):
        total = 0
        for four in range(16 * half, 16 * half + 16, 4):
            total -= words[four] * words[four + 2] + words[four + 1] * words[four + 3]
        sums[1 + half] = total
    sums[0] = sums[1] + sums[2]


@functools.cache
@uninterrupted()
def quantiser_for(precision: str, layout: Layout) -> Kernel:
    largest, tail_offset, stride = LARGEST[precision], integer_bytes(layout), record_bytes(layout)
    in_words, in_two_planes = layout == "words", layout == "two planes"

    def quantise_activations(task: Task, out: Bytes, x: Floats, records: int) -> None:
        first, last = share(task, records)
        for index in range(first, last):
            values = load(x + index * RECORD, float32, RECORD)
            peak = max(horizontal_max(maximum(values, values * -1)), float32(1e-30))
            scale = peak * float32(1 / largest)
            shifted = values * (float32(1) / scale) + ROUNDER
            integers = to_bits(shifted)  # in the low 16 bits of each lane

            record = out + index * stride
            if in_words:
                store(record, narrow(pair_up(integers), int16))
                sum_pairs(pointer_to(int32, record + tail_offset + PAIR_SUMS), pointer_to(int16, record))
            elif in_two_planes:
                store(record, narrow((integers + 128) >> 8, int8))
                store(record + RECORD, narrow(integers, int8))
            else:
                store(record, narrow(integers, int8))

            first_half, second_half = halves(shifted - ROUNDER)
            first_sum, second_sum = horizontal_sum(first_half), horizontal_sum(second_half)
            scale += (first_sum + second_sum) * float32(0)  # NaN if an activation is infinite or NaN
            tail = pointer_to(float32, record + tail_offset)
            tail[0], tail[1] = scale, (first_sum + second_sum) * scale
            tail[2], tail[3] = first_sum * scale, second_sum * scale

    return Kernel(quantise_activations, f"_{precision}_{layout.replace(' ', '_')}")
