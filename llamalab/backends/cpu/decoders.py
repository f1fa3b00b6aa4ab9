"""One decoder for each quantised format. files/blocks.py has the same ones in NumPy, with their layouts.

A decoder takes a block apart, and yields each group's codes, scale and minimum. It does no more, so every
kernel can use it. It works on the same block of ROWS rows at once, with one row in each lane of a register.
A lane has 32 bits, so it holds four bytes: an array of eight registers has 32 codes of every row.

Decoders run inside `@unrolled` functions, which codegen.py explains.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from llamalab.backends.cpu.codegen import VECTOR_BYTES, Address, Register, gather_halves
from llamalab.backends.cpu.hardware import ROWS
from llamalab.backends.cpu.instructions import look_up
from llamalab.backends.cpu.simd import F32, I8, I32
from llamalab.files.blocks import FP4_LEVELS, IQ4_LEVELS
from llamalab.files.formats import QUANTISED
from llamalab.files.tensor import BLOCKS

Registers: TypeAlias = Any  # a NumPy array of them, so that an operator applies to each
EACH_BYTE = 0x0101_0101  # times a byte, this repeats it in the four bytes of a lane
# Groups that share bytes come one after another, so that those bytes need not be held for long.
SIXTEEN_GROUPS = 0, 4, 2, 6, 8, 12, 10, 14, 1, 5, 3, 7, 9, 13, 11, 15


class Group(NamedTuple):
    """`weight = scale * (code - zero_point) + minimum`. files/formats.py has each format's zero point."""

    codes: Registers
    scale: Register
    minimum: Register | None = None
    number: int = 0  # its place in the block


class Block:
    """Reads one block in each of ROWS rows. Offsets are in bytes from the start of the block."""

    def __init__(self, rows: list[Address], nbytes: int) -> None:
        self.rows, self.nbytes = rows, nbytes
        self.loaded: dict[int, list[Register]] = {}

    def bytes(self, offset: int, count: int) -> Registers:
        """A multiple of 16 bytes, four to a register."""
        starts = range(offset, offset + count, 16)
        return np.array([register for start in starts for register in self._load_16(start)])

    def integer(self, offset: int, bits: int = 8, shift: int = 0) -> Register:
        """An unsigned integer of so many bits, which begins `shift` bits into the byte at `offset`."""
        start = min(offset - offset % 16, self.nbytes - 16)  # never read past the end of the block
        register, byte = divmod(offset - start, 4)
        return (self._load_16(start)[register] >> (8 * byte + shift)) & (2**bits - 1)

    def half(self, offset: int) -> Register:
        return self.integer(offset, bits=16).low_half_as_float()

    def lone_half(self, offset: int) -> Register:
        """The same as `half`. It is faster where the 16 bytes around this one are not loaded anyway."""
        return gather_halves([row + offset for row in self.rows])

    def _load_16(self, offset: int) -> list[Register]:
        """Load 16 bytes from each row, and transpose them, so that each row's bytes are in its own lane."""
        if offset not in self.loaded:
            pieces = [(row + offset).load(I32, lanes=4) for row in self.rows]
            registers = [_concatenate(pieces[first::4]) for first in range(4)]
            # Shuffles are fastest within each run of four lanes. Two rounds of them transpose 4 x 4.
            a, b = _interleave(registers[0], registers[1], [0, ROWS, 1, ROWS + 1])
            c, d = _interleave(registers[2], registers[3], [0, ROWS, 1, ROWS + 1])
            pairs = [0, 1, ROWS, ROWS + 1]
            self.loaded[offset] = _interleave(a, c, pairs) + _interleave(b, d, pairs)
        return self.loaded[offset]


def _concatenate(pieces: list[Register]) -> Register:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [first.shuffle(range(2 * first.lanes), second) for first, second in pairs]
    return pieces[0].fenced()


def _interleave(a: Register, b: Register, pattern: list[int]) -> list[Register]:
    """Mix the first two lanes of each four in `a` and `b` by `pattern`, and then the last two."""
    runs = range(0, ROWS, 4)
    return [a.shuffle([run + skip + lane for run in runs for lane in pattern], b) for skip in (0, 2)]


def bits(packed: Registers, first: int, count: int) -> Registers:
    """`count` bits of every byte, starting from bit number `first`."""
    return (packed >> first) & (2**count - 1) * EACH_BYTE


def nibbles(block: Block, offset: int) -> Registers:
    """32 numbers from 16 bytes: their low four bits, and then their high four bits."""
    packed = block.bytes(offset, 16)
    return np.concatenate([bits(packed, 0, 4), bits(packed, 4, 4)])


def five_bit_codes(block: Block, offset: int) -> Registers:
    """Four bytes with the top bit of each of 32 codes, and then their low four bits as `nibbles`."""
    codes, all_top_bits = nibbles(block, offset + 4), block.bytes(offset, 16)[0].view(I8)
    for index in range(8):  # four codes at a time: copy their top bits' byte to each, and test its own bit
        byte, first_bit = divmod(4 * index, 8)
        copies = all_top_bits.shuffle([lane - lane % 4 + byte for lane in range(VECTOR_BYTES)])
        own_bit = copies.constant([1 << (first_bit + lane % 4) for lane in range(VECTOR_BYTES)])
        top_bits = (copies & own_bit).where_equal(own_bit, copies.constant(16), copies.constant(0))
        codes[index] |= top_bits.view(I32)
    return codes


def codes_of_levels(indices: Registers, levels: np.ndarray) -> Registers:
    table = [int(level) - int(levels.min()) for level in levels]
    return np.array([look_up(table, register) for register in indices])


def q8_0(block: Block) -> Iterator[Group]:
    """The file has signed bytes. Flipping the top bit adds 128, which is the zero point."""
    yield Group(block.bytes(2, 32) ^ 128 * EACH_BYTE, block.lone_half(0))


def q4_0(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block, 2), block.lone_half(0))


def q4_1(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block, 4), block.half(0), block.half(2))


def q5_0(block: Block) -> Iterator[Group]:
    yield Group(five_bit_codes(block, 2), block.lone_half(0))


def q5_1(block: Block) -> Iterator[Group]:
    yield Group(five_bit_codes(block, 4), block.half(0), block.half(2))


def two_bits(block: Block, offset: int, group: int) -> Registers:
    """Two bits for each code in a group of 16. A run of 32 bytes has those of eight groups."""
    run, within = divmod(group, 8)
    return bits(block.bytes(offset + 32 * run + 16 * (group % 2), 16), 2 * (within // 2), 2)


def q2_k(block: Block) -> Iterator[Group]:
    scale_unit, minimum_unit = block.half(80), block.half(82) * -1
    for group in SIXTEEN_GROUPS:
        scale, minimum = block.integer(group, bits=4), block.integer(group, bits=4, shift=4)
        codes = two_bits(block, 16, group)
        yield Group(codes, scale.astype(F32) * scale_unit, minimum.astype(F32) * minimum_unit, number=group)


def q3_k(block: Block) -> Iterator[Group]:
    scale_unit = block.half(108)
    for group in SIXTEEN_GROUPS:
        low = block.integer(96 + group % 8, bits=4, shift=4 * (group // 8))
        top = block.integer(104 + group % 4, bits=2, shift=2 * (group // 4))
        scale = (low | top << 4) - 32
        top_bits = bits(block.bytes(16 * (group % 2), 16), group // 2, 1)
        yield Group(two_bits(block, 32, group) | top_bits << 2, scale.astype(F32) * scale_unit, number=group)


def q4_k(block: Block, codes_offset: int = 16) -> Iterator[Group]:
    scale_unit, minimum_unit = block.half(0), block.half(2) * -1
    # The scales and minimums have six bits. Those of groups 0 to 3 have a byte each. Those of groups 4 to 7
    # have four bits of the third register, and the two bits that the first four left over.
    _, first, second, third = block.bytes(0, 16)
    scales = bits(first, 0, 6), bits(third, 0, 4) | bits(first, 6, 2) << 4
    minimums = bits(second, 0, 6), bits(third, 4, 4) | bits(second, 6, 2) << 4
    for group in range(8):
        register, byte = divmod(group, 4)
        scale, minimum = (scales[register] >> 8 * byte) & 255, (minimums[register] >> 8 * byte) & 255
        codes = bits(block.bytes(codes_offset + 32 * (group // 2), 32), 4 * (group % 2), 4)
        yield Group(codes, scale.astype(F32) * scale_unit, minimum.astype(F32) * minimum_unit, number=group)


def q5_k(block: Block) -> Iterator[Group]:
    """Q4_K, with 32 more bytes before the codes for their top bits."""
    for group in q4_k(block, codes_offset=48):
        top_bits = bits(block.bytes(16, 32), group.number, 1)
        yield group._replace(codes=group.codes | top_bits << 4)


def q6_k(block: Block) -> Iterator[Group]:
    scale_unit = block.lone_half(208)
    for group in SIXTEEN_GROUPS:
        run, within = divmod(group, 8)
        low_bits = bits(block.bytes(64 * run + 16 * (within % 4), 16), 4 * (within // 4), 4)
        scale = (block.integer(192 + group) ^ 128) - 128  # a signed byte
        yield Group(low_bits | two_bits(block, 128, group) << 4, scale.astype(F32) * scale_unit, number=group)


def iq4_nl(block: Block) -> Iterator[Group]:
    yield Group(codes_of_levels(nibbles(block, 2), IQ4_LEVELS), block.lone_half(0))


def iq4_xs(block: Block) -> Iterator[Group]:
    scale_unit = block.half(0)
    for group in range(8):
        low = block.integer(4 + group // 2, bits=4, shift=4 * (group % 2))
        top = block.integer(2, bits=2, shift=2 * group)
        scale = (low | top << 4) - 32
        codes = codes_of_levels(nibbles(block, 8 + 16 * group), IQ4_LEVELS)
        yield Group(codes, scale.astype(F32) * scale_unit, number=group)


def mxfp4(block: Block) -> Iterator[Group]:
    """The scale is 2**(exponent - 128). We build its bits. It is subnormal for the two smallest exponents."""
    exponent = block.integer(0)
    subnormal, normal = (exponent + 1) << 21, (exponent - 1) << 23
    scale = (exponent >> 1).where_equal(exponent.constant(0), subnormal, normal)
    yield Group(codes_of_levels(nibbles(block, 1), FP4_LEVELS), scale.view(F32))


DECODERS: dict[str, Callable[[Block], Iterator[Group]]] = {
    "Q8_0": q8_0, "Q4_0": q4_0, "Q4_1": q4_1, "Q5_0": q5_0, "Q5_1": q5_1,
    "Q2_K": q2_k, "Q3_K": q3_k, "Q4_K": q4_k, "Q5_K": q5_k, "Q6_K": q6_k,
    "IQ4_NL": iq4_nl, "IQ4_XS": iq4_xs, "MXFP4": mxfp4,
}  # fmt: skip


def decode(kind: str, rows: list[Address]) -> Iterator[Group]:
    """The groups of the block at each of these addresses."""
    return DECODERS[kind](Block(rows, nbytes=BLOCKS[kind][1]))


def decode_and_prefetch(kind: str, rows: list[Address], ahead: int) -> Iterator[Group]:
    """`decode`, which meanwhile prefetches a block's worth of each row, `ahead` bytes further on."""
    block_weights, block_bytes = BLOCKS[kind]
    lines = [row + ahead + line for line in range(0, block_bytes, 64) for row in rows]
    groups = block_weights // QUANTISED[kind].group_size
    for group in decode(kind, rows):
        for line in lines[group.number :: groups]:  # a few at a time, so that they do not pile up
            line.prefetch()
        yield group
