"""Lesson 02, Inside a GGUF file: the header, the parameter count, and alignment."""

import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from llamalab.course.exercise import Description, Exercise, Function

Shapes = dict[str, tuple[int, ...]]


def read_header(data: bytes) -> tuple[int, int, int]:
    version = int.from_bytes(data[4:8], "little")
    tensor_count = int.from_bytes(data[8:16], "little")
    key_count = int.from_bytes(data[16:24], "little")
    return version, tensor_count, key_count


def _header_cases() -> Iterator[tuple[bytes]]:
    for numbers in (
        (3, 2, 5),
        (3, 291, 35),
        (2, 0, 70_000),
        (3, 2**32 + 7, 2**40 + 1),
        (3, 2**56, 2**57),
        (2**24 + 3, 1, 1),
    ):
        yield (b"GGUF" + struct.pack("<IQQ", *numbers) + b"\x14",)  # a file goes on after its header


READ_HEADER = Exercise(
    solution=read_header,
    starter='''
def read_header(data):
    """The bytes of a GGUF file -> (version, tensor count, key count)."""
    raise NotImplementedError
''',
    hints=[
        "The magic number takes bytes 0 to 3, so the version is `data[4:8]`. Each count takes 8 bytes.",
        '`int.from_bytes(data[8:16], "little")` is the number of tensors.',
    ],
    cases=_header_cases,
    mistakes={
        lambda data: struct.unpack_from(">IQQ", data, 4): (
            'You read the bytes big-endian. The least significant byte comes first: use `"little"`, or `<`.'
        ),
        lambda data: struct.unpack_from(
            "<IQQ", data
        ): "You began at byte 0, where the magic number is. The version begins at byte 4.",
        lambda data: struct.unpack_from("<III", data, 4): "The version has 4 bytes, but each count has 8.",
        lambda data: struct.unpack_from("<II4xI", data, 4): (
            "You read only the first 4 bytes of each count. That works for small counts, but each has 8."
        ),
        lambda data: (data[4], *(int.from_bytes(data[at : at + 7], "little") for at in (8, 16))): (
            "You left out each count's last byte. A slice stops before its end, so 8 bytes are `data[8:16]`."
        ),
        lambda data: (data[4], data[8], data[16]): (
            "You read one byte of each number, which works only up to 255. Read all of its bytes."
        ),
        lambda data: tuple(read_header(data)[i] for i in (0, 2, 1)): (
            "The counts are swapped. In the header, the number of tensors comes before the number of keys."
        ),
    },
)


def count_parameters(shapes: dict[str, tuple[int, ...]]) -> int:
    return sum(int(np.prod(shape)) for shape in shapes.values())


def _parameter_cases() -> Iterator[tuple[Shapes]]:
    yield ({"blk.0.attn_k.weight": (3, 4), "output_norm.weight": (4,)},)
    yield ({"token_embd.weight": (10, 4), "blk.0.ffn_up.weight": (6, 4), "blk.0.ffn_down.weight": (4, 6)},)
    yield ({"blk.0.attn_q.weight": (5, 5), "blk.1.attn_q.weight": (5, 5)},)
    yield ({"blk.0.ffn_up_exps.weight": (8, 6, 4)},)


COUNT_PARAMETERS = Exercise(
    solution=count_parameters,
    starter='''
def count_parameters(shapes):
    """{name: shape} -> how many numbers those tensors hold in all."""
    raise NotImplementedError
''',
    hints=[
        "A tensor of shape `(3, 4)` holds 3 × 4 numbers, and one of shape `(4,)` holds 4.",
        "Add up `math.prod(shape)` over `shapes.values()`.",
    ],
    cases=_parameter_cases,
    mistakes={
        len: "That is the number of tensors. A parameter is one number inside a tensor.",
        lambda shapes: sum(map(sum, shapes.values())): "You added each tensor's dimensions. Multiply them.",
        lambda shapes: sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1): (
            "You left out the vectors. They are small, but their numbers are parameters too."
        ),
        lambda shapes: sum(shape[0] * shape[1] for shape in shapes.values()): (
            "Not every tensor has two dimensions. `math.prod(shape)` works for any number of them."
        ),
        lambda shapes: sum(map(math.prod, set(shapes.values()))): (
            "Two tensors of the same shape hold different numbers. Count both."
        ),
        lambda shapes: (
            2 * count_parameters(shapes)
        ): "That is how many bytes they take in F16. Count the numbers themselves.",
    },
)


def aligned(offset: int, alignment: int) -> int:
    padding = -offset % alignment  # how far it is to the next multiple: 0 if we are on one
    return offset + padding


def _as_an_offset(function: Function, offset: int, alignment: int) -> Any:
    result = function(offset, alignment)
    if isinstance(result, float) and result >= offset and result % alignment == 0:
        return Description(f"the float `{result}`, which cannot be used as an index")
    return result


def _alignment_cases() -> Iterator[tuple[int, int]]:
    yield from [(100, 32), (96, 32), (0, 32), (127, 32), (129, 64), (10, 8), (5_000_000_001, 32)]
    yield from [(100, 24), (50, 24)]  # not a power of two


ALIGNED = Exercise(
    solution=aligned,
    starter='''
def aligned(offset, alignment):
    """The first multiple of `alignment` that is at or after `offset`."""
    raise NotImplementedError
''',
    hints=[
        "`offset % alignment` is how far you are past the last multiple. How far is it to the next?",
        "Add `alignment - 1`, then round down with `// alignment * alignment`.",
    ],
    cases=_alignment_cases,
    observe=_as_an_offset,
    mistakes={
        lambda offset, step: offset // step * step: "You rounded down, back into the tensor table. Round up.",
        lambda offset, step: offset + step - offset % step: (
            "An offset that is already a multiple needs no padding, but you moved it to the next one."
        ),
        lambda offset, step: -offset % step: "That is the padding alone. Add it to the offset.",
        lambda offset, step: (
            offset + offset % step
        ): "You added the distance from the previous multiple. Add the distance to the next one.",
        lambda offset, step: (
            round(offset / step) * step
        ): "You rounded to the nearest multiple, which may be smaller than the offset. Always round up.",
        lambda offset, step: -(-offset // step): (
            "You divided by `alignment` and rounded up. Now multiply by `alignment` again."
        ),
        lambda offset, step: aligned(
            offset, 32
        ): "32 is only the default. Use the `alignment` that you are given.",
        lambda offset, step: (offset + step - 1) & -step: (
            "A bit mask works only if `alignment` is a power of two. Use `%` or `//`."
        ),
    },
)

EXERCISES = [READ_HEADER, COUNT_PARAMETERS, ALIGNED]
