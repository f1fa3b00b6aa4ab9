"""GEMM: a quantised matrix times many tokens. Nearly all the time of prefill is spent here.

Each weight is used once for every token, so the aim is to keep the multipliers busy. Like every fast GEMM,
this one works at two levels:

- A *cache block* of the matrix is decoded once, and *packed* in the order in which it will be read. It is
  small enough to stay in the CPU's fastest cache while every token is multiplied by it.
- The *microkernel* multiplies 32 columns of that block by a *tile* of a few tokens. Its accumulators stay in
  registers, and each weight that it loads is used for every token of the tile.
"""

import functools
from collections.abc import Iterator
from typing import Any

from numba import float32, uint8

from llamalab._interrupts import uninterrupted
from llamalab.backends.cpu.activations import RECORD
from llamalab.backends.cpu.codegen import VECTOR_BYTES, Address, Register, row_offsets, unrolled
from llamalab.backends.cpu.compiling import (
    Bytes,
    Floats,
    Integers,
    Kernel,
    Task,
    ceil_div,
    helper,
    share,
    split,
)
from llamalab.backends.cpu.decoders import decode_and_prefetch
from llamalab.backends.cpu.dot_products import MANY_TOKENS, choose
from llamalab.backends.cpu.experts import members_of
from llamalab.backends.cpu.hardware import GEMM_VECTORS, ROWS
from llamalab.backends.cpu.memory import load, pointer_to, prefetch, store
from llamalab.backends.cpu.microkernels import four_rows
from llamalab.backends.cpu.rows import clear, copy
from llamalab.files.tensor import BLOCKS

BLOCK_ROWS = GEMM_VECTORS * ROWS  # of a cache block
BLOCK_COLUMNS = 512 if BLOCK_ROWS <= 16 else 256
PACKED_FLOATS = BLOCK_ROWS * BLOCK_COLUMNS  # the room for a cache block, which is largest as floats


def scratch_floats(tokens: int) -> int:
    return PACKED_FLOATS + tokens * BLOCK_ROWS


@functools.cache
@uninterrupted()
def gemm_for(kind: str, precision: str) -> Kernel:
    """The kernel for one format of weights and one precision of activations."""
    product, (block_weights, block_bytes) = choose(kind, precision, MANY_TOKENS), BLOCKS[kind]
    group_size, record_bytes, tile_tokens = product.format.group_size, product.record_bytes, product.tokens
    # A packed block is (groups, operands, GEMM_VECTORS) registers.
    operand_bytes = GEMM_VECTORS * VECTOR_BYTES
    group_bytes = product.operand_count * operand_bytes
    # The weights that go with one record of activations: their bytes in the file, and when packed.
    stored_bytes = BLOCK_ROWS * RECORD * block_bytes // block_weights
    packed_bytes = RECORD // group_size * group_bytes
    prefetches = stored_bytes // 128 + 1  # in each call of the microkernel: enough if there are two tiles

    @unrolled
    def decode_and_store(packed: Address, block: Address, offsets: list) -> None:
        to_next_cache_block = BLOCK_COLUMNS // block_weights * block_bytes
        for group in decode_and_prefetch(kind, [block + offset for offset in offsets], to_next_cache_block):
            for index, operand in enumerate(product.operands(group)):
                (packed + group.number * group_bytes + index * operand_bytes).store(operand)

    @helper
    def pack(packed: Bytes, weights: Bytes, row_bytes: int, rows: int, blocks: int) -> None:
        """Decode a cache block. If there are fewer than BLOCK_ROWS `rows`, the last is repeated."""
        for vector in range(GEMM_VECTORS):
            first = min(vector * ROWS, rows - 1)
            offsets = row_offsets(ROWS, row_bytes, (rows - 1 - first) * row_bytes)
            for block in range(blocks):
                into = packed + block * (block_weights // RECORD) * packed_bytes + vector * VECTOR_BYTES
                decode_and_store(into, weights + first * row_bytes + block * block_bytes, offsets)

    def packed_operands(first: Address) -> Iterator[Register]:
        for number in range(product.operand_count):
            yield (first + number * operand_bytes).load()

    def tile_for(tokens: int) -> Any:
        @unrolled
        def microkernel(sums: Address, packed: Address, x: Address, x_offsets: list) -> None:
            """BLOCK_ROWS rows times these tokens, over the 32 columns of one record of activations."""
            xs = [x + offset for offset in x_offsets[:tokens]]
            for column in range(0, RECORD, group_size):
                group = packed + column // group_size * group_bytes
                weights = [packed_operands(group + vector * VECTOR_BYTES) for vector in range(GEMM_VECTORS)]
                product.accumulate(sums, weights, xs, column)

        @helper
        def multiply_tile(
            sums: Floats, packed: Bytes, x: Bytes, x_offsets: Any, records: int, ahead: Bytes, step: int
        ) -> None:
            """The whole cache block times a few tokens. Each prefetch is `step` bytes after the last."""
            for record in range(records):
                for index in range(prefetches):
                    prefetch(ahead + (record * prefetches + index) * step)
                microkernel(sums, packed + record * packed_bytes, x + record * record_bytes, x_offsets)

        return multiply_tile

    whole_tile, one_token = tile_for(tile_tokens), tile_for(1)

    def gemm(
        task: Task, out: Floats, x: Bytes, matrices: Bytes, groups: Integers,
        matrix_count: int, outputs: int, inputs: int,
    ) -> None:  # fmt: skip
        """Each matrix times its own tokens, which `groups` lists. A mixture has a matrix for each expert."""
        number, part = split(task, matrix_count)
        out_rows, x_rows, tokens = members_of(groups, number, matrix_count)
        row_bytes, x_bytes = inputs // block_weights * block_bytes, inputs // RECORD * record_bytes
        matrix = matrices + number * outputs * row_bytes
        packed = pointer_to(uint8, task.scratch)
        sums = task.scratch + PACKED_FLOATS  # (tokens, BLOCK_ROWS)
        whole_tiles, left_over = divmod(tokens, tile_tokens)
        # The next rows are prefetched at an even pace, so that the memory works while the multipliers do.
        step = min(ceil_div(stored_bytes, prefetches * max(whole_tiles + left_over, 1)), 64)

        first, last = share(part, ceil_div(outputs, BLOCK_ROWS) if tokens else 0)
        for row in range(first * BLOCK_ROWS, last * BLOCK_ROWS, BLOCK_ROWS):
            rows, ahead = min(BLOCK_ROWS, outputs - row), matrix + (row + BLOCK_ROWS) * row_bytes
            clear(sums, tokens * BLOCK_ROWS)
            for column in range(0, inputs, BLOCK_COLUMNS):
                records = min(BLOCK_COLUMNS, inputs - column) // RECORD
                weights = matrix + row * row_bytes + column // block_weights * block_bytes
                pack(packed, weights, row_bytes, rows, records * RECORD // block_weights)

                block_x, token = x + column // RECORD * record_bytes, 0
                while token < tokens:
                    a, b, c, d = four_rows(x_rows + token, 1, tokens - token)
                    x_offsets = a[0] * x_bytes, b[0] * x_bytes, c[0] * x_bytes, d[0] * x_bytes
                    tile_sums = sums + token * BLOCK_ROWS
                    if token + tile_tokens <= tokens:
                        whole_tile(tile_sums, packed, block_x, x_offsets, records, ahead, step)
                        token += tile_tokens
                    else:
                        one_token(tile_sums, packed, block_x, x_offsets, records, ahead, step)
                        token += 1
                    ahead = ahead + records * prefetches * step

            for token in range(tokens):
                results, own_sums = out + out_rows[token] * outputs + row, sums + token * BLOCK_ROWS
                if rows == BLOCK_ROWS:
                    store(results, load(own_sums, float32, BLOCK_ROWS))
                else:
                    copy(results, own_sums, rows)

    return Kernel(gemm, f"_{kind}_{precision}")
