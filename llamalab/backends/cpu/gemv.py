"""GEMV: a quantised matrix times one vector, or a few. Nearly all the time of decoding is spent here.

Each weight is used once, so the aim is to keep up with the memory. The kernel reads the matrix where it lies
in the file, ROWS rows at a time, with one row in each lane. It decodes a block in registers and multiplies it
at once. ladder.py reaches this design a step at a time.

Each lane works through its own run of neighbouring rows. So the kernel reads ROWS unbroken streams of bytes,
and a core fetches more in a second from several streams than from one.
"""

import functools

from llamalab._interrupts import uninterrupted
from llamalab.backends.cpu.activations import RECORD
from llamalab.backends.cpu.codegen import Address, row_offsets, unrolled
from llamalab.backends.cpu.compiling import Bytes, Floats, Integers, Kernel, Task, ceil_div, split
from llamalab.backends.cpu.decoders import decode_and_prefetch
from llamalab.backends.cpu.dot_products import choose
from llamalab.backends.cpu.hardware import HAS_AVX512, HAS_ONE_MULTIPLIER, ROWS
from llamalab.backends.cpu.memory import local_floats
from llamalab.backends.cpu.rows import clear, prefetch_bytes
from llamalab.files.tensor import BLOCKS

# More tokens go to gemm.py. It is faster from five tokens on Zen 3, and from eight on Zen 2. On Zen 5 it is
# close at eight, and every count here costs another kernel to compile.
MOST_TOKENS = 7 if HAS_AVX512 or HAS_ONE_MULTIPLIER else 4
LOOK_AHEAD = 512  # bytes


@functools.cache
@uninterrupted()
def gemv_for(kind: str, precision: str, tokens: int) -> Kernel:
    """The kernel for one format of weights, one precision of activations, and so many tokens."""
    product, (block_weights, block_bytes) = choose(kind, precision, tokens), BLOCKS[kind]
    x_block_bytes, group_size = block_weights // RECORD * product.record_bytes, product.format.group_size
    sum_count = tokens * ROWS

    @unrolled
    def multiply_block(sums: Address, block: Address, offsets: list, x: Address, x_offsets: list) -> None:
        rows, xs = [block + offset for offset in offsets], [x + offset for offset in x_offsets]
        for group in decode_and_prefetch(kind, rows, LOOK_AHEAD):
            product.accumulate(sums, [product.operands(group)], xs, group.number * group_size)

    def gemv(
        task: Task, out: Floats, x: Bytes, matrices: Bytes, chosen: Integers,
        choices: int, sharing: int, outputs: int, inputs: int,
    ) -> None:  # fmt: skip
        """One product for each matrix that is `chosen`: an expert, or else the only matrix there is.

        `sharing` choices in a row have the same `x`. The tasks are divided equally among the choices.
        """
        choice, part = split(task, choices)
        blocks = inputs // block_weights
        row_bytes, x_bytes = blocks * block_bytes, blocks * x_block_bytes
        matrix = matrices + chosen[choice] * outputs * row_bytes
        own_x, own_out = x + choice // sharing * x_bytes, out + choice * outputs
        sums = local_floats(sum_count)  # (tokens, ROWS)
        x_offsets = row_offsets(tokens, x_bytes, tokens * x_bytes)

        # The rows for each lane. An odd number puts the streams in different sets of the CPU's cache.
        run = ceil_div(outputs, ROWS * part.count) | 1
        first = part.number * ROWS * run
        run = min(run, ceil_div(outputs - first, ROWS))
        for lane in range(ROWS):  # the loop below prefetches only what lies past these
            prefetch_bytes(matrix + (first + lane * run) * row_bytes, LOOK_AHEAD)
        for row in range(first, first + run):
            offsets = row_offsets(ROWS, run * row_bytes, (outputs - 1 - row) * row_bytes)
            clear(sums, sum_count)
            for block in range(blocks):
                weights = matrix + row * row_bytes + block * block_bytes
                multiply_block(sums, weights, offsets, own_x + block * x_block_bytes, x_offsets)
            for token in range(tokens):
                for lane in range(ROWS):
                    own_out[token * outputs + min(row + lane * run, outputs - 1)] = sums[token * ROWS + lane]

    return Kernel(gemv, f"_{kind}_{precision}_{tokens}")
