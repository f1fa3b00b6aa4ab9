"""A matrix times many tokens, on the tensor cores. Here arithmetic is the limit, not memory.

Tensor cores multiply float16 and add in float32. So `narrow` first rounds the tokens to float16, and `matmul`
rounds the weights as it reads them. That moves the logits by about one part in a thousand.
"""

import math
from typing import Any, NamedTuple

from numba import cuda
from numpy import float32, uint32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    ALIGNED,
    WARP,
    Floats,
    Integers,
    Words,
    load_4_words,
    load_fragments,
    multiply_fragments,
    pack_halves,
    share_4_words,
    store_4_words,
    wait_for_earlier_kernels,
)
from llamalab.backends.cuda.kernels.common import (
    ONE,
    TOKENS,
    ZERO,
    Octet,
    block_max,
    block_sum,
    dot,
    load_octet,
    times,
)
from llamalab.backends.cuda.kernels.formats import FORMATS
from llamalab.backends.cuda.kernels.layer import Layer, Place, choose, row_functions
from llamalab.backends.cuda.ptx import device

DEPTH = 8  # octets of each row that a block has in shared memory at a time
# Words from one shared row to the next. Without the 4 spare, all rows would start in the same bank of
# shared memory, and be read one after another.
PITCH = 4 * DEPTH + 4


class Tile(NamedTuple):
    """The piece of the result that a block computes, and the piece of that for each of its warps."""

    tokens: int
    rows: int
    warp_tokens: int
    warp_rows: int

    @property
    def threads(self) -> int:
        return WARP * (self.tokens // self.warp_tokens) * (self.rows // self.warp_rows)


def padded_octets(inputs: int) -> int:
    return -(-inputs // (8 * DEPTH)) * DEPTH


@device
def to_halves(x: Octet, scale: Any) -> Any:
    return (
        pack_halves(x[0] * scale, x[1] * scale), pack_halves(x[2] * scale, x[3] * scale),
        pack_halves(x[4] * scale, x[5] * scale), pack_halves(x[6] * scale, x[7] * scale),
    )  # fmt: skip


@device
def add_product(a: Any, b: Any, sums: Any, i: int, j: int) -> None:
    """One use of the tensor core. `sums` has this lane's two values of each 8 x 8 square."""
    old = sums[i, j, 0], sums[i, j, 1], sums[i + 1, j, 0], sums[i + 1, j, 1]
    sums[i, j, 0], sums[i, j, 1], sums[i + 1, j, 0], sums[i + 1, j, 1] = multiply_fragments(a, b, old)


@specialised
def narrow(inputs: int, threads: int) -> Any:
    octets, padded, warps = -(-inputs // 8), padded_octets(inputs), threads // WARP

    @device
    def weighted(values: Octet, norm: Floats, octet: int) -> Octet:
        if norm is not None:
            return times(values, load_octet(norm, 0, octet, inputs))
        return values

    @cuda.jit
    def narrow(step: Integers, x: Floats, norm: Floats, eps: float, halves: Words, sizes: Floats) -> None:
        """A block for each token: RMSNorm, if any, and then the row as `halves` times one of `sizes`.

        float16 ends at 65,504, and activations can be larger. So each row is divided by its largest value.
        """
        thread, token = cuda.threadIdx.x, cuda.blockIdx.x
        by_warp = cuda.shared.array(warps, float32)
        wait_for_earlier_kernels()
        if token >= step[TOKENS]:
            return
        squares, largest = ZERO, float32(1e-30)
        for octet in range(thread, octets, threads):
            values = load_octet(x, token, octet, inputs)
            squares += dot(values, values)
            for value in weighted(values, norm, octet):
                largest = max(largest, abs(value))
        size = block_max(largest, thread, by_warp) / float32(1024)  # 1024 keeps small values' digits too
        shrink = ONE / size
        for octet in range(thread, padded, threads):
            words = (uint32(0), uint32(0), uint32(0), uint32(0))
            if octet < octets:
                words = to_halves(weighted(load_octet(x, token, octet, inputs), norm, octet), shrink)
            store_4_words(halves, 4 * (token * padded + octet), words)
        if norm is not None:
            size /= math.sqrt(block_sum(squares, thread, by_warp) / float32(inputs) + eps)
        if thread == 0:
            sizes[token] = size

    return narrow


@specialised
def matmul(layer: Layer, tile: Tile) -> Any:
    fetch, decode, words = FORMATS[layer.type]
    locate, sources, find_row, finish, store = row_functions(layer, tile.rows)
    octets, padded, is_f16 = -(-layer.inputs // 8), padded_octets(layer.inputs), layer.type == "F16"
    tile_tokens, tile_rows, warp_tokens, warp_rows = tile
    x_words, w_words = tile_tokens * PITCH, tile_rows * PITCH
    lines = tile.threads // DEPTH  # rows that the block's threads can load together, an octet each
    x_loads, w_loads = tile_tokens // lines, tile_rows // lines
    down, across = warp_tokens // 8, warp_rows // 8  # in squares of 8 x 8; a tensor core does two at once

    @device
    def send_for(
        x: Words, tokens: int, place: Place, pair: Any, octet: int, x_held: Any, w_held: Any
    ) -> None:
        """Start this thread's loads, from global memory into registers."""
        line = cuda.threadIdx.x // DEPTH
        for i in range(x_loads):
            token = min(cuda.blockIdx.x * tile_tokens + i * lines + line, tokens - 1)
            x_held[i, 0], x_held[i, 1], x_held[i, 2], x_held[i, 3] = load_4_words(
                x, 4 * (token * padded + octet)
            )
        for i in range(w_loads):
            matrix, row_at = find_row(place, pair, i * lines + line)
            # Past the end of a row any weights will do, since x is 0 there.
            fetched = fetch(matrix, row_at, octet if octets == padded else min(octet, octets - 1), octets)
            for word in range(words):
                w_held[i, word] = fetched[word]

    @device
    def share(x_held: Any, w_held: Any, x_tile: Words, w_tile: Words) -> None:
        """Put what has arrived into shared memory, as float16."""
        line, octet = cuda.threadIdx.x // DEPTH, cuda.threadIdx.x % DEPTH
        for i in range(x_loads):
            halves = x_held[i, 0], x_held[i, 1], x_held[i, 2], x_held[i, 3]
            share_4_words(x_tile, (i * lines + line) * PITCH + 4 * octet, halves)
        for i in range(w_loads):
            if is_f16:
                halves = w_held[i, 0], w_held[i, 1], w_held[i, 2], w_held[i, 3]
            else:
                numbers, scale = decode(w_held[i], octet)
                halves = to_halves(numbers, scale)
            share_4_words(w_tile, (i * lines + line) * PITCH + 4 * octet, halves)

    @device
    def multiply(x_tile: Words, w_tile: Words, top: int, left: int, sums: Any) -> None:
        """Add the products of what is in shared memory to this warp's sums, 16 columns at a time."""
        lane = cuda.threadIdx.x % WARP
        x_at = (top + lane % 16) * PITCH + 4 * (lane // 16)
        w_at = (left + lane % 16) * PITCH + 4 * (lane // 16)
        w = cuda.local.array((across, 2), uint32)
        for k in range(DEPTH // 2):
            for j in range(across // 2):
                fragments = load_fragments(w_tile, w_at + 16 * j * PITCH + 8 * k)
                w[2 * j, 0], w[2 * j + 1, 0], w[2 * j, 1], w[2 * j + 1, 1] = fragments
            for i in range(down // 2):
                x = load_fragments(x_tile, x_at + 16 * i * PITCH + 8 * k)
                for j in range(across):
                    add_product(x, (w[j, 0], w[j, 1]), sums, 2 * i, j)

    @cuda.jit
    def matmul(
        step: Integers, x: Words, sizes: Floats, matrices: Any, biases: Any, factor: float, residual: Floats,
        outs: Any,
    ) -> None:  # fmt: skip
        """A block for each tile. It walks along its tokens and its rows together, DEPTH octets at a time.

        It does not start early: its few large blocks would crowd together wherever there was room first.
        """
        thread, first_token, tokens = cuda.threadIdx.x, cuda.blockIdx.x * tile_tokens, step[TOKENS]
        warp, lane, place = thread // WARP, thread % WARP, locate(cuda.blockIdx.y)
        pair, out = sources(place, matrices), choose(outs, place[0])
        top, left = (
            warp // (tile_rows // warp_rows) * warp_tokens,
            warp % (tile_rows // warp_rows) * warp_rows,
        )
        x_tile = cuda.shared.array(x_words, uint32, ALIGNED)
        w_tile = cuda.shared.array(w_words, uint32, ALIGNED)
        x_held, w_held = cuda.local.array((x_loads, 4), uint32), cuda.local.array((w_loads, words), uint32)
        sums = cuda.local.array((down, across, 2), float32)  # of every eighth token, and pairs of rows
        for i in range(down):
            for j in range(across):
                sums[i, j, 0] = sums[i, j, 1] = ZERO
        if first_token >= tokens:
            return

        send_for(x, tokens, place, pair, thread % DEPTH, x_held, w_held)
        for turn in range(1, padded // DEPTH + 1):
            share(x_held, w_held, x_tile, w_tile)
            cuda.syncthreads()
            if turn < padded // DEPTH:  # the next octets travel while we multiply these
                send_for(x, tokens, place, pair, turn * DEPTH + thread % DEPTH, x_held, w_held)
            if first_token + top < tokens:
                multiply(x_tile, w_tile, top, left, sums)
            cuda.syncthreads()

        # Every load comes before any store: a load cannot overtake a store, and each would wait on its own.
        first_token, first_row = first_token + top + lane // 4, left + 2 * (lane % 4)
        for i in range(down):
            token = min(first_token + 8 * i, tokens - 1)
            for j in range(across):
                two = sums[i, j, 0] * sizes[token], sums[i, j, 1] * sizes[token]
                two = finish(place, first_row + 8 * j, token, two, biases, factor, residual)
                sums[i, j, 0], sums[i, j, 1] = two
        for i in range(down):
            if first_token + 8 * i < tokens:
                for j in range(across):
                    store(place, first_row + 8 * j, first_token + 8 * i, (sums[i, j, 0], sums[i, j, 1]), out)

    return matmul
