"""Lesson 10, Quantisation: packing a Q8_0 block, and unpacking a Q4_0 block."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Description, Exercise
from llamalab.course.lessons.borrowing import refuse_borrowed


def pack_q8_0(weights: np.ndarray) -> bytes:
    scale = np.abs(weights).max() / 127
    codes = np.round(weights / scale) if scale else np.zeros(32)
    return np.float16(scale).tobytes() + codes.astype(np.int8).tobytes()


def _pack_cases() -> Iterator[tuple[np.ndarray]]:
    """No weight is half way between two levels, so every fair way to round gives the same codes."""
    yield (np.array([127, -3.2, 0.9] + [0] * 29, np.float32),)
    random = np.random.default_rng(0)
    for peak in (0.4, -0.07):
        codes = random.integers(-120, 120, 32) + random.uniform(-0.35, 0.35, 32)
        codes[5] = 127
        yield ((codes * peak / 127).astype(np.float32),)
    yield (np.array([127, 120.48] + [0] * 30, np.float32) * 1.0004,)  # as an F16, this scale is 1
    yield (np.zeros(32, np.float32),)
    # These are not blocks of zeros, though a loose guard may take them for one.
    yield (np.array([0, 127, -127] + [0] * 29, np.float32),)
    yield (np.array([-127, -3.2] + [0] * 30, np.float32),)
    yield (np.array([127, -3.2] + [0] * 30, np.float32) * 2**-22,)  # an F16 holds this scale exactly


def _block_read(function: Callable[..., Any], weights: np.ndarray) -> Any:
    with warnings.catch_warnings():  # 0 / 0 is NaN, which on most machines would pass for the code 0
        warnings.filterwarnings("error", "invalid value encountered in cast")
        block = function(weights)
    refuse_borrowed(function, "quantize")
    if not isinstance(block, bytes | bytearray | np.ndarray):
        return block
    if len(block := bytes(block)) != 34:
        return Description(f"{len(block)} bytes, where a block has 34")
    scale, codes = float(np.frombuffer(block, "<f2", 1)[0]), np.frombuffer(block, np.int8, offset=2)
    if not (scale * codes).any():  # for weights that are all 0, any such block will do
        return Description("a block that unpacks to zeros") if weights.any() else (0.0, np.zeros_like(codes))
    return scale, codes


def _pack_slipped(slip: str, weights: np.ndarray) -> bytes:
    scale = (weights if slip == "signed" else np.abs(weights)).max() / (128 if slip == "128" else 127)
    scale = np.float16(scale) if slip == "early" else scale
    steps = weights / (scale if scale or slip == "zeros" else 1)
    if slip == "guard" and not weights.all():
        steps = np.zeros(32)
    if slip == "nudged":
        steps = weights / (scale + 1e-8)
    codes = (steps if slip == "cut" else np.round(steps)).astype(np.int64)
    head = (np.float32 if slip == "F32" else np.float16)(scale).tobytes()
    body = codes.astype(np.int32 if slip == "wide" else np.int8).tobytes()
    return body + head if slip == "order" else head + body


PACK_Q8_0 = Exercise(
    solution=pack_q8_0,
    starter='''
def pack_q8_0(weights):
    """Return 34 bytes for 32 weights: the scale as an F16, then 32 codes as int8."""
    raise NotImplementedError
''',
    hints=[
        "The scale is `np.abs(weights).max() / 127`, and the codes are `np.round(weights / scale)`.",
        "`np.float16(scale).tobytes()` gives two bytes, and `codes.astype(np.int8).tobytes()` the other 32.",
        "If the scale is 0, do not divide: the codes are all 0.",
    ],
    cases=_pack_cases,
    observe=_block_read,
    observed="packed, as (scale, codes),",
    mistakes={
        partial(_pack_slipped, slip): hint
        for slip, hint in {
            "cut": "`astype` drops the fraction, which doubles the error. Use `np.round` first.",
            "guard": "These weights came out as zeros. Skip the division only if the scale is exactly 0.",
            "signed": "The weight furthest from zero may be negative. Take `np.abs` before `max`.",
            "128": "The largest int8 is 127, so a code of 128 turns into -128. Divide by 127.",
            "early": "You divided by the scale after rounding it to F16. Work out the codes first.",
            "F32": "The scale takes two bytes: make it an `np.float16`.",
            "wide": "Each code takes one byte: make them `np.int8`.",
            "order": "The scale comes first, and then the codes.",
            "zeros": "A block of zeros has the scale 0, and you divided by it. Its codes are all 0.",
            "nudged": "Adding a small number to the scale spoils a block of tiny weights. Use an `if`.",
        }.items()
    },
)


def unpack_q4_0(block: bytes) -> np.ndarray:
    scale = np.frombuffer(block[:2], np.float16).astype(np.float32)
    packed = np.frombuffer(block[2:], np.uint8)
    codes = np.concatenate([packed & 15, packed >> 4])
    return scale * (codes.astype(np.float32) - 8)


def _unpack_cases() -> Iterator[tuple[bytes]]:
    yield (np.float16(0.5).tobytes() + bytes([0x6B] + [0x88] * 15),)
    random = np.random.default_rng(0)
    for scale in (0.0371, -0.113):
        yield (np.float16(scale).tobytes() + random.bytes(16),)


def _own_unpacking(function: Callable[..., Any], block: bytes) -> Any:
    weights = function(block)
    refuse_borrowed(function, "dequantize")
    return weights


def _unpack_slipped(slip: str, block: bytes) -> np.ndarray:
    scale = float(np.frombuffer(block[:2], np.float16)[0])
    packed = np.frombuffer(block[2:], np.int8 if slip == "signed bytes" else np.uint8)
    halves = np.array([packed & 15, packed >> 4], np.uint8 if slip == "wraps" else np.int64)
    codes: np.ndarray = {"neighbours": halves.T, "high first": halves[::-1]}.get(slip, halves).ravel()
    steps = {"no offset": codes, "complement": (codes ^ 8) - 8}.get(slip, codes - 8)
    return scale * steps


UNPACK_Q4_0 = Exercise(
    solution=unpack_q4_0,
    starter='''
def unpack_q4_0(block):
    """Given the 18 bytes of a Q4_0 block, return an array of its 32 weights."""
    raise NotImplementedError
''',
    hints=[
        "`np.frombuffer(block[:2], np.float16)` reads the scale, and `np.frombuffer(block[2:], np.uint8)` "
        "the bytes of the codes.",
        "`packed & 15` is the first 16 codes, and `packed >> 4` the last 16.",
        "Convert the codes to float32 before you subtract 8, and then multiply by the scale.",
    ],
    cases=_unpack_cases,
    observe=_own_unpacking,
    mistakes={
        partial(_unpack_slipped, slip): hint
        for slip, hint in {
            "neighbours": "Byte `i` holds the weights `i` and `i + 16`, and not two neighbouring weights.",
            "high first": "The low four bits hold the first 16 weights, and the high four the last 16.",
            "no offset": "Each code is stored with 8 added. Subtract 8 before you multiply.",
            "wraps": "A uint8 cannot be negative: 6 - 8 wraps round to 254. Convert before you subtract.",
            "complement": "The codes have no sign bit. 0 means -8, 8 means 0, and 15 means 7.",
            "signed bytes": "You read the bytes as int8, so `>> 4` can give a negative code. Use `np.uint8`.",
        }.items()
    },
    rtol=1e-3,  # lets the product be rounded to F16
)

EXERCISES = [PACK_Q8_0, UNPACK_Q4_0]
