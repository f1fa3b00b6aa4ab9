"""Lesson 09, F16 versus F32: decoding a half, and the memory that weights take."""

import math
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llamalab.course.exercise import Description, Exercise
from llamalab.course.lessons.borrowing import words_in

Shapes = dict[str, tuple[int, ...]]


def decode_half(bits: int) -> float:
    sign = -1.0 if bits >> 15 else 1.0
    exponent = (bits >> 10) & 0b11111
    mantissa = bits & 0b11111_11111
    if exponent == 31:
        return sign * float("inf") if mantissa == 0 else float("nan")
    if exponent == 0:  # subnormal: no leading 1, and the same power as exponent 1
        return sign * 2.0**-14 * (mantissa / 1024)
    return sign * 2.0 ** (exponent - 15) * (1 + mantissa / 1024)


def _half_cases() -> Iterator[tuple[int]]:
    finite = 0x3E00, 0x3C00, 0xC500, 0x2E66, 0x7BFF, 0x0400, 0, 1, 0x83FF
    yield from ((bits,) for bits in (*finite, 0x7C00, 0xFC00, 0x7E00, 0x7C01, 0xFFFF))


def _half(
    bits: int, *, bias: int = 15, one: int = 1, steps: int = 1024, lowest: int | None = -14, top: int = 31
) -> float:
    """`decode_half`, with one of its rules open to change."""
    sign, exponent, mantissa = -1 if bits >> 15 else 1, bits >> 10 & 31, bits & 1023
    if exponent == top:
        return math.nan if mantissa else sign * math.inf
    if exponent == 0 and lowest is not None:
        return sign * 2.0**lowest * mantissa / steps
    return sign * 2.0 ** (exponent - bias) * (one + mantissa / steps)


def _by_hand(function: Callable[[int], Any], bits: int) -> Any:
    """The answer, unless it has a library read the bytes as a half. It may still build an F32's bits."""
    value, words = function(bits), set(words_in(function, getattr(function, "__globals__", {}), set()))
    reads_bytes = words & {"view", "frombuffer", "unpack", "unpack_from"}
    as_half = {word.lstrip("<>=!@") for word in words} & {"float16", "half", "f2", "e"}
    return Description("a library's answer") if reads_bytes and as_half else value


DECODE_HALF = Exercise(
    solution=decode_half,
    starter='''
def decode_half(bits):
    """Given the 16 bits of an F16 as an int, return its value as a float."""
    raise NotImplementedError
''',
    hints=[
        "`bits >> 15` is the sign, `(bits >> 10) & 31` the exponent, and `bits & 1023` the mantissa.",
        "Most values are `(-1) ** sign * 2.0 ** (exponent - 15) * (1 + mantissa / 1024)`.",
        "Handle the exponents 0 and 31 first, as the table says. You will need `math.inf` and `math.nan`.",
    ],
    cases=_half_cases,
    observe=_by_hand,
    mistakes={
        lambda bits: struct.unpack("<e", struct.pack("<H", bits))[0]: (
            "You let NumPy or `struct` decode the bits. That is right in a real program, but the exercise "
            "is to do it yourself: extract the three fields with `>>` and `&`, and follow the table."
        ),
        partial(_half, one=0): "The leading 1 is not stored, so you must add it: `1 + mantissa / 1024`.",
        partial(_half, bias=0): "The exponent is stored with 15 added. Subtract that bias.",
        partial(_half, bias=127): "You subtracted 127, which is F32's bias. F16's bias is 15.",
        partial(_half, steps=1023): "Divide the mantissa by 1024, even though its largest value is 1023.",
        lambda bits: _half(bits & 0x7FFF): "You lost the sign. In a negative number, bit 15 is 1.",
        partial(_half, lowest=None): (
            "Exponent 0 is special: it has no leading 1. Otherwise there would be no way to store zero."
        ),
        partial(_half, lowest=-15): "With exponent 0 the power of two is -14, the same as with exponent 1.",
        partial(_half, top=32): "Exponent 31 is special: infinity if the mantissa is 0, and otherwise NaN.",
        lambda bits: _half(bits & 0xFC00 if bits & 0x7C00 == 0x7C00 else bits): (
            "Exponent 31 is infinity only if the mantissa is 0. Otherwise it is NaN."
        ),
        lambda bits: _half(0x7C00 if bits == 0xFC00 else bits): "Infinity has a sign too.",
    },
    rtol=0,
    atol=0,
)


def weight_bytes(shapes: dict[str, tuple[int, ...]], bits: int) -> int:
    total = 0
    for shape in shapes.values():
        if len(shape) == 1:
            total += shape[0] * 4  # a vector stays F32
        else:
            total += shape[0] * shape[1] * bits // 8
    return total


def _byte_cases() -> Iterator[tuple[Shapes, int]]:
    small: Shapes = {"blk.0.attn_k.weight": (3, 4), "output_norm.weight": (4,)}
    tied: Shapes = {"token_embd.weight": (100, 8), "blk.0.ffn_up.weight": (16, 8), "output_norm.weight": (8,)}
    yield from ((small, 16), (small, 32), (tied, 16), (tied | {"output.weight": (100, 8)}, 8), (tied, 4))
    yield {"token_embd.weight": (128_256, 2048), "blk.0.attn_q.bias": (7,)}, 16  # not every vector is a norm


def _values(shapes: Shapes, dimensions: int) -> int:
    return sum(math.prod(shape) for shape in shapes.values() if len(shape) == dimensions)


WEIGHT_BYTES = Exercise(
    solution=weight_bytes,
    starter='''
def weight_bytes(shapes, bits):
    """Return the total bytes of the tensors in `shapes`, a dict from name to shape.

    A matrix takes `bits` bits for each value, and a vector stays in F32.
    """
    raise NotImplementedError
''',
    hints=[
        "A vector is a shape with `len(shape) == 1`. Each of its values takes 4 bytes, whatever `bits` is.",
        "A matrix takes `math.prod(shape) * bits // 8` bytes.",
    ],
    cases=_byte_cases,
    mistakes={
        lambda shapes, bits: 8 * weight_bytes(shapes, bits): "Your answer is in bits. Divide by 8.",
        lambda shapes, bits: (_values(shapes, 2) + _values(shapes, 1)) * bits // 8: (
            "You used `bits` for the vectors too. They stay in F32, which takes 4 bytes for each value."
        ),
        lambda shapes, bits: _values(shapes, 2) * bits // 8: "You left out the vectors (4 bytes per value).",
        lambda shapes, bits: _values(shapes, 2) * (bits // 8) + 4 * _values(shapes, 1): (
            "`bits // 8` is 0 for four bits. Multiply by `bits` first, and divide by 8 afterwards."
        ),
        lambda shapes, bits: weight_bytes(shapes, 16): "Your answer is right only for 16 bits. Use `bits`.",
    },
)

EXERCISES = [DECODE_HALF, WEIGHT_BYTES]
