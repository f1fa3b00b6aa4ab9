"""The arithmetic of the quantised kernels: one group of weights, in several rows, times several tokens.

Turning each code into a float would take longer than reading it from memory. So the activations are quantised
instead, the products are summed in integers, and the scales are applied once for the whole group:

    sum(weight * x) = scale * x_scale * sum(code * x_integer) + (minimum - scale * zero_point) * sum(x)

Each class here finds that sum with a different instruction, and `choose` picks the best for the processor.
They run inside `@unrolled` functions, which codegen.py explains.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from llamalab.backends.cpu import activations, hardware
from llamalab.backends.cpu.activations import RECORD
from llamalab.backends.cpu.codegen import VECTOR_BYTES, Address, Register, fma
from llamalab.backends.cpu.decoders import Group, Registers
from llamalab.backends.cpu.instructions import dot_bytes, multiply_bytes, multiply_words
from llamalab.backends.cpu.simd import F32, I8, I16
from llamalab.files.formats import QUANTISED

Operands = Sequence[Iterator[Register]]  # for each vector of rows, the registers that `operands` yields
MANY_TOKENS = 256  # one GEMM serves any number of tokens, with the instructions that suit so many


def outer_products(
    weights: Operands, xs: list[Address], steps: range, multiply_add: Callable[..., Register]
) -> Registers:
    """The heart of every kernel here. Returns the accumulators: (tokens, vectors of rows).

    In each step, four bytes of each token's activations are broadcast to every lane, and multiplied by one
    register from each vector of rows. So every register that is loaded is used several times.
    """
    accumulators = np.full((len(xs), len(weights)), None)
    for step in steps:
        registers = [next(operands) for operands in weights]
        for token, x in enumerate(xs):
            broadcast = (x + 4 * step).broadcast()
            for vector, register in enumerate(registers):
                so_far = accumulators[token, vector] or broadcast.constant(0)
                accumulators[token, vector] = multiply_add(register, broadcast, so_far).in_order()
    return accumulators


class DotProduct:
    """How the groups of one format are multiplied by activations of one precision."""

    weights_per_lane: int
    layout: activations.Layout
    tokens = 4  # the most whose accumulators fit in the registers, beside GEMM_VECTORS of rows

    def __init__(self, kind: str) -> None:
        self.format = QUANTISED[kind]
        self.steps = self.format.group_size // self.weights_per_lane
        self.operand_count, self.record_bytes = self.steps, 4 * RECORD

    def operands(self, group: Group) -> Iterator[Register]:
        """A group in the form that `accumulate` takes, as `operand_count` registers."""
        raise NotImplementedError

    def accumulate(self, sums: Address, weights: Operands, xs: list[Address], column: int) -> None:
        """Add the products of the group that starts at `column` to `sums`: (tokens, vectors, ROWS)."""
        raise NotImplementedError


class InFloats(DotProduct):
    """Dequantise the weights, and leave the activations as they are. This is exact, and slower."""

    weights_per_lane = 1

    def operands(self, group: Group) -> Iterator[Register]:
        for codes in group.codes:
            for shift in (0, 8, 16, 24):
                code = (codes >> shift) & 255
                weight = (code - self.format.zero_point).astype(F32) * group.scale
                yield weight + group.minimum if group.minimum else weight

    def accumulate(self, sums: Address, weights: Operands, xs: list[Address], column: int) -> None:
        def multiply_add(*registers: Register) -> Register:
            return fma(*(register.view(F32) for register in registers))

        # With few accumulators, each addition would wait for the one before. Short runs of them can overlap.
        run = 4 if len(xs) * len(weights) < 4 else self.steps
        starts = range(column, column + self.steps, run)
        products = sum_of(outer_products(weights, xs, range(at, at + run), multiply_add) for at in starts)
        for index, product in enumerate(products.flat):
            address = sums + index * VECTOR_BYTES
            address.store(address.load(F32) + product)


class InIntegers(DotProduct):
    """`layout` is that of the quantised activations. `centres` subtracts the zero point from each code."""

    def __init__(self, kind: str, layout: activations.Layout, centres: bool = False) -> None:
        super().__init__(kind)
        self.layout, self.integer_bytes = layout, activations.integer_bytes(layout)
        self.record_bytes = activations.record_bytes(layout)
        self.subtracted = self.format.zero_point if centres else 0
        self.has_offsets = self.format.has_minimums or self.format.zero_point != self.subtracted
        self.operand_count = self.steps + 1 + self.has_offsets
        if layout == "two planes":
            self.tokens = 3

    def integer_operands(self, codes: Registers) -> Iterator[Register]:
        for four_codes in codes:
            yield four_codes.view(I8) - self.subtracted

    def sum_products(self, weights: Operands, xs: list[Address]) -> Registers:
        """`sum(code * x_integer)` as int32: (tokens, vectors of rows)."""
        raise NotImplementedError

    def operands(self, group: Group) -> Iterator[Register]:
        yield from self.integer_operands(group.codes)
        yield group.scale
        if self.has_offsets:  # no format has both a minimum and a zero point
            yield group.minimum or group.scale * -self.format.zero_point

    def sum_group(self, weights: Operands, records: list[Address], within: int) -> Registers:
        """`sum_products` for the group that starts `within` activations into each token's record."""
        integers = [x + 4 * within // self.weights_per_lane for x in records]
        if self.layout != "two planes":
            return self.sum_products(weights, integers)
        # The high bytes and the low bytes are multiplied like two tokens.
        high, low = np.split(self.sum_products(weights, integers + [x + RECORD for x in integers]), 2)
        return (high << 8) + low

    def which_sum(self, within: int) -> int:
        """A record has sums for all its activations, and then for each half. This group's offset in those."""
        return 0 if self.format.group_size == RECORD else 8 if within else 4

    def accumulate(self, sums: Address, weights: Operands, xs: list[Address], column: int) -> None:
        record, within = divmod(column, RECORD)
        records = [(x + record * self.record_bytes).in_register() for x in xs]
        products = self.sum_group(weights, records, within)
        sum_offset = activations.SUMS + self.which_sum(within)
        scales = [next(operands).view(F32) for operands in weights]
        offsets = [next(operands).view(F32) for operands in weights if self.has_offsets]
        for token, x in enumerate(records):
            tail = x + self.integer_bytes
            x_scale, x_sum = (tail + activations.SCALE).broadcast(F32), (tail + sum_offset).broadcast(F32)
            for vector, scale in enumerate(scales):
                address = sums + (token * len(weights) + vector) * VECTOR_BYTES
                total = address.load(F32)
                if offsets:
                    total = fma(offsets[vector], x_sum, total)
                address.store(fma(products[token, vector].astype(F32), scale * x_scale, total))


class InBytes(InIntegers):
    """Four products of 8 bits in each lane, in one instruction: VNNI's on x86, or `sdot` on Arm."""

    weights_per_lane = 4

    def sum_products(self, weights: Operands, xs: list[Address]) -> Registers:
        return outer_products(weights, xs, range(self.steps), dot_bytes)


class InBytePairs(InIntegers):
    """AVX2's way to multiply bytes. Its sums have only 16 bits, and are widened before they can overflow."""

    weights_per_lane = 4

    def sum_products(self, weights: Operands, xs: list[Address]) -> Registers:
        def multiply_add(a: Register, b: Register, sums: Register) -> Register:
            return sums.view(I16) + multiply_bytes(a, b)

        def widened(steps: range) -> Registers:
            sums = outer_products(weights, xs, steps, multiply_add)
            return np.array([[multiply_words(pairs, pairs.constant(1)) for pairs in row] for row in sums])

        run = min(safe_steps(self.format.largest_code), self.steps)
        return sum_of(widened(range(self.steps)[at : at + run]) for at in range(0, self.steps, run))


class InWords(InIntegers):
    """Two products of 16 bits in each lane. Every x86 processor has an instruction for this."""

    weights_per_lane = 2

    def integer_operands(self, codes: Registers) -> Iterator[Register]:
        for four_codes in codes:  # the first and third, and then the others, as `pair_up` has the activations
            yield (four_codes.view(I16) & 255) - self.subtracted
            yield (four_codes.view(I16) >> 8) - self.subtracted

    def sum_products(self, weights: Operands, xs: list[Address]) -> Registers:
        def multiply_add(a: Register, b: Register, sums: Register) -> Register:
            return sums + multiply_words(a, b)

        return outer_products(weights, xs, range(self.steps), multiply_add)


class InWordPairs(InWords):
    """Winograd's inner product, which trades half of the multiplications for additions:

        w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1

    The last two terms cost little in a GEMM: one is found once for all the tokens, and the other once for all
    the rows. A code plus an activation fits 16 bits. The sums may wrap around, but the result is exact.
    """

    def __init__(self, kind: str) -> None:
        super().__init__(kind, "words", centres=True)
        self.operand_count += 1

    def integer_operands(self, codes: Registers) -> Iterator[Register]:
        words, pair_sum = super().integer_operands(codes), codes[0].constant(0)
        for w0, w1 in zip(words, words, strict=True):
            yield from (w0, w1)
            pair_sum = (pair_sum - multiply_words(w0, w1)).in_order()
        yield pair_sum

    def sum_group(self, weights: Operands, records: list[Address], within: int) -> Registers:
        pair_sum = self.integer_bytes + activations.PAIR_SUMS + self.which_sum(within)
        sums = np.array([[(x + pair_sum).broadcast()] * len(weights) for x in records])
        for offset in range(2 * within, 2 * (within + self.format.group_size), 8):
            pairs = [(next(operands).view(I16), next(operands).view(I16)) for operands in weights]
            for token, x in enumerate(records):
                x0, x1 = (x + offset).broadcast().view(I16), (x + offset + 4).broadcast().view(I16)
                for vector, (w0, w1) in enumerate(pairs):
                    sums[token, vector] = (sums[token, vector] + multiply_words(w0 + x1, w1 + x0)).in_order()
        return sums + np.array([next(operands) for operands in weights])


def sum_of(parts: Iterator[Registers]) -> Registers:
    first, *others = parts
    return sum(others, start=first)


def safe_steps(largest_code: int) -> int:
    """How many results of `multiply_bytes` an int16 can hold."""
    return 2**15 // (2 * largest_code * 128)


def choose(kind: str, precision: str, tokens: int) -> DotProduct:
    """The fastest for so many tokens. The activations have this `precision`: "float32", "int16" or "int8"."""
    if precision == "float32":
        return InFloats(kind)
    planes: activations.Layout = "one plane" if precision == "int8" else "two planes"
    largest_code, is_batch = QUANTISED[kind].largest_code, tokens > 2
    if hardware.HAS_SDOT:  # it takes signed bytes
        return InBytes(kind, planes, centres=is_batch or largest_code > 127)
    if hardware.HAS_VNNI:
        return InBytes(kind, planes)
    # Words take longer to unpack than two planes, but fewer multiplications. So they suit a batch, and
    # large codes, whose sums of bytes must be widened often.
    steps = safe_steps(largest_code) if hardware.HAS_AVX2 else 0
    if (precision == "int8" and steps > 0) or (steps >= 4 and not is_batch):
        return InBytePairs(kind, planes)
    if hardware.HAS_ONE_MULTIPLIER and tokens == MANY_TOKENS:
        return InWordPairs(kind)
    return InWords(kind, "words", centres=is_batch)
