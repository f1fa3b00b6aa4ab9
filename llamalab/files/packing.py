"""The layout of each block format, for writing: the mirror image of `blocks.py`.

A packer takes the bytes that hold a block's scales, (blocks, bytes), and its weights as integers from zero
up, (blocks, weights in a block). It returns the blocks, (blocks, bytes in a block).
"""

from collections.abc import Callable

import numpy as np

from llamalab.files.blocks import Bytes


def _pack(numbers: np.ndarray, bits: int, run: int) -> Bytes:
    """The low `bits` of each number: `run` numbers in the lowest field of `run` bytes, the next above, ..."""
    fields = (numbers & np.uint8(2**bits - 1)).reshape(len(numbers), -1, 8 // bits, run)
    packed = fields[:, :, 0].copy()
    for field in range(1, 8 // bits):
        packed |= fields[:, :, field] << np.uint8(field * bits)
    return packed.reshape(len(numbers), -1)


def eight_scales_and_minimums(scales: Bytes, minimums: Bytes) -> Bytes:
    """The sixteen 6-bit numbers of Q4_K and Q5_K, in 12 bytes."""
    first = scales[:, :4] | (scales[:, 4:] >> 4 << 6)
    second = minimums[:, :4] | (minimums[:, 4:] >> 4 << 6)
    return np.hstack([first, second, (scales[:, 4:] & 15) | (minimums[:, 4:] << 4)])


def q8_0(scales: Bytes, numbers: Bytes) -> Bytes:
    """The one format whose integers are stored with their sign. They count from -127."""
    return np.hstack([scales, numbers - np.uint8(127)])


def q4_0(scales: Bytes, numbers: Bytes) -> Bytes:
    return np.hstack([scales, _pack(numbers, 4, 16)])


def q5_0(scales: Bytes, numbers: Bytes) -> Bytes:
    return np.hstack([scales, _pack(numbers >> 4, 1, 1), _pack(numbers, 4, 16)])


def q4_k(scales: Bytes, numbers: Bytes) -> Bytes:
    return np.hstack([scales, _pack(numbers, 4, 32)])


def q5_k(scales: Bytes, numbers: Bytes) -> Bytes:
    return np.hstack([scales, _pack(numbers >> 4, 1, 32), _pack(numbers, 4, 32)])


def q6_k(scales: Bytes, numbers: Bytes) -> Bytes:
    return np.hstack([_pack(numbers, 4, 64), _pack(numbers >> 4, 2, 32), scales])


PACKERS: dict[str, Callable[[Bytes, Bytes], Bytes]] = {
    "Q8_0": q8_0, "Q4_0": q4_0, "Q5_0": q5_0, "Q5_1": q5_0, "Q4_K": q4_k, "Q5_K": q5_k, "Q6_K": q6_k,
}  # fmt: skip
