"""How kernels read weights: eight at a time, an *octet*, whatever the type.

A format is two functions. `fetch` loads an octet's bits, and `decode` turns them into eight numbers and a
scale that multiplies them all. They are apart so that a kernel can do other work while the bits travel.

In a file, each block of 32 quantised weights begins with its 2-byte scale, so the numbers lie at addresses
that no wide load may use. On the card, a row has all its numbers first and all its scales after them.
"""

from typing import Any, NamedTuple

from numpy import float32

from llamalab.backends.cuda.hardware import (
    Bytes,
    bits_as_float,
    load_2_bytes,
    load_8_bytes,
    load_16_bytes,
    unpack_bytes,
    unpack_halves,
)
from llamalab.backends.cuda.kernels.common import ONE, Octet
from llamalab.backends.cuda.ptx import device


@device
def fetch_f32(matrix: Bytes, row_at: int, octet: int, octets: int) -> Any:
    return load_16_bytes(matrix, row_at + 32 * octet) + load_16_bytes(matrix, row_at + 32 * octet + 16)


@device
def decode_f32(words: Any, octet: int) -> tuple[Octet, Any]:
    low = bits_as_float(words[0]), bits_as_float(words[1]), bits_as_float(words[2]), bits_as_float(words[3])
    high = bits_as_float(words[4]), bits_as_float(words[5]), bits_as_float(words[6]), bits_as_float(words[7])
    return low + high, ONE


@device
def fetch_16_bit(matrix: Bytes, row_at: int, octet: int, octets: int) -> Any:
    return load_16_bytes(matrix, row_at + 16 * octet)


@device
def decode_f16(words: Any, octet: int) -> tuple[Octet, Any]:
    low = unpack_halves(words[0]) + unpack_halves(words[1])
    return low + unpack_halves(words[2]) + unpack_halves(words[3]), ONE


@device
def unpack_bf16(word: int) -> Any:
    return bits_as_float(word << 16), bits_as_float(word & 0xFFFF_0000)


@device
def decode_bf16(words: Any, octet: int) -> tuple[Octet, Any]:
    return unpack_bf16(words[0]) + unpack_bf16(words[1]) + unpack_bf16(words[2]) + unpack_bf16(words[3]), ONE


@device
def fetch_q8_0(matrix: Bytes, row_at: int, octet: int, octets: int) -> Any:
    low, high = load_8_bytes(matrix, row_at + 8 * octet)
    return low, high, load_2_bytes(matrix, row_at + 8 * octets + 2 * (octet >> 2))


@device
def decode_q8_0(words: Any, octet: int) -> tuple[Octet, Any]:
    """Flipping the top bit of a signed byte adds 128 to it."""
    low = unpack_bytes(words[0] ^ 0x8080_8080, float32(128))
    high = unpack_bytes(words[1] ^ 0x8080_8080, float32(128))
    return low + high, unpack_halves(words[2])[0]


@device
def fetch_q4_0(matrix: Bytes, row_at: int, octet: int, octets: int) -> Any:
    block = octet >> 2
    low, high = load_8_bytes(matrix, row_at + 16 * block + 8 * (octet & 1))
    return low, high, load_2_bytes(matrix, row_at + 4 * octets + 2 * block)


@device
def decode_q4_0(words: Any, octet: int) -> tuple[Octet, Any]:
    """A block's first two octets are the low four bits of its 16 bytes, and its last two the high four."""
    shift = 2 * (octet & 2)
    low = unpack_bytes((words[0] >> shift) & 0x0F0F_0F0F, float32(8))
    high = unpack_bytes((words[1] >> shift) & 0x0F0F_0F0F, float32(8))
    return low + high, unpack_halves(words[2])[0]


class Format(NamedTuple):
    fetch: Any
    decode: Any
    words: int  # how many `fetch` returns


FORMATS = {
    "F32": Format(fetch_f32, decode_f32, 8),
    "F16": Format(fetch_16_bit, decode_f16, 4),
    "BF16": Format(fetch_16_bit, decode_bf16, 4),
    "Q8_0": Format(fetch_q8_0, decode_q8_0, 3),
    "Q4_0": Format(fetch_q4_0, decode_q4_0, 3),
}
