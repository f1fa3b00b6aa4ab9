"""Attention for many tokens, on the tensor cores: the method known as FlashAttention.

It is the running softmax of attention.py, for 16 queries to a warp. Scores and mix are then both small matrix
products, and the scores never leave the registers in which the first product puts them.
"""

from typing import Any

from numba import cuda
from numpy import float32, uint32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    ALIGNED,
    WARP,
    Floats,
    Integers,
    Words,
    exp,
    load_fragments,
    load_fragments_transposed,
    pack_halves,
    reciprocal,
    share_4_words,
    shuffle,
)
from llamalab.backends.cuda.kernels.attention import Heads, cached_head
from llamalab.backends.cuda.kernels.common import LOWEST, MINUS_INFINITY, ONE, START, TOKENS, ZERO, load_quad
from llamalab.backends.cuda.kernels.matmul import add_product, to_halves
from llamalab.backends.cuda.ptx import device


@specialised
def flash(shape: Heads, warps: int) -> Any:
    heads, kv_heads, head_size = shape
    group, threads = heads // kv_heads, warps * WARP
    octets = -(-head_size // 16) * 2  # of a head, with zeros up to a multiple of 16 values
    slots = 64 if head_size <= 128 else 16  # the keys and values in shared memory at a time
    pitch = 4 * octets + 4
    tile_words, slot_octets, steps, loads = (
        slots * pitch,
        slots // 8,
        octets // 2,
        -(-slots * octets // threads),
    )

    @device
    def share(cached: Floats, first: int, last: int, tile: Words) -> None:
        """The whole block copies some keys, or values, into shared memory as float16."""
        for turn in range(loads):
            i = turn * threads + cuda.threadIdx.x
            if slots * octets % threads == 0 or i < slots * octets:
                slot, column = min(first + i // octets, last), 8 * (i % octets)
                octet = load_quad(cached, slot, column, head_size) + load_quad(
                    cached, slot, column + 4, head_size
                )
                share_4_words(tile, i // octets * pitch + column // 2, to_halves(octet, ONE))

    @device
    def query_row(query: int) -> int:
        """The queries of one key head go token by token. This is where one lies in q, and in the result."""
        return query // group * heads + cuda.blockIdx.x * group + query % group

    @device
    def update_softmax(scores: Any, mix: Any, visible: int, best: Any, total: Any) -> Any:
        """Turn one query's new scores into weights. Four lanes share the query, two columns of eight each."""
        new_best = best
        for j in range(slot_octets):
            for i in range(2):
                if 8 * j + 2 * (cuda.threadIdx.x % 4) + i >= visible:
                    scores[j, i] = MINUS_INFINITY
                new_best = max(new_best, scores[j, i])
        new_best = max(new_best, shuffle(new_best, 1))
        new_best = max(new_best, shuffle(new_best, 2))
        shrink = exp(best - new_best)
        total *= shrink
        for j in range(octets):
            mix[j, 0], mix[j, 1] = mix[j, 0] * shrink, mix[j, 1] * shrink
        for j in range(slot_octets):
            scores[j, 0], scores[j, 1] = exp(scores[j, 0] - new_best), exp(scores[j, 1] - new_best)
            total += scores[j, 0] + scores[j, 1]
        return new_best, total

    @cuda.jit
    def flash(
        step: Integers, q: Floats, keys_at: int, values_at: int, context: int, scale: float, out: Floats
    ) -> None:
        """A block for each key head and each run of its queries. A lane has parts of two queries, 8 apart."""
        lane, queries = cuda.threadIdx.x % WARP, step[TOKENS] * group
        block_first = 16 * warps * (cuda.gridDim.y - 1 - cuda.blockIdx.y)  # the longest jobs start first
        if block_first >= queries:
            return
        query = block_first + 16 * (cuda.threadIdx.x // WARP) + lane // 4
        start, last_slot = step[START], step[START] + (min(block_first + 16 * warps, queries) - 1) // group
        keys = cached_head(step, keys_at, cuda.blockIdx.x, context, head_size)
        values = cached_head(step, values_at, cuda.blockIdx.x, context, head_size)
        key_tile = cuda.shared.array(tile_words, uint32, ALIGNED)
        value_tile = cuda.shared.array(tile_words, uint32, ALIGNED)
        halves, mix = cuda.local.array((2, octets), uint32), cuda.local.array((2, octets, 2), float32)
        scores = cuda.local.array((2, slot_octets, 2), float32)
        best, total = cuda.local.array(2, float32), cuda.local.array(2, float32)
        for n in range(2):
            at = query_row(min(query + 8 * n, queries - 1)) * head_size
            for j in range(octets):
                column = 8 * j + 2 * (lane % 4)
                low = q[at + column] if column < head_size else ZERO
                high = q[at + column + 1] if column + 1 < head_size else ZERO
                halves[n, j], mix[n, j, 0], mix[n, j, 1] = pack_halves(low * scale, high * scale), ZERO, ZERO
            best[n], total[n] = LOWEST, ZERO

        at = lane % 16 * pitch + 4 * (lane // 16)
        for turn in range(last_slot // slots + 1):
            share(keys, turn * slots, last_slot, key_tile)
            share(values, turn * slots, last_slot, value_tile)
            cuda.syncthreads()
            for j in range(slot_octets):
                scores[0, j, 0] = scores[0, j, 1] = scores[1, j, 0] = scores[1, j, 1] = ZERO
            for k in range(steps):  # scores = queries @ keys.T
                a = halves[0, 2 * k], halves[1, 2 * k], halves[0, 2 * k + 1], halves[1, 2 * k + 1]
                for j in range(slot_octets // 2):
                    b = load_fragments(key_tile, at + 16 * j * pitch + 8 * k)
                    add_product(a, (b[0], b[2]), scores, 0, 2 * j)
                    add_product(a, (b[1], b[3]), scores, 0, 2 * j + 1)
            for n in range(2):
                visible = start + (query + 8 * n) // group + 1 - turn * slots
                best[n], total[n] = update_softmax(scores[n], mix[n], visible, best[n], total[n])
            for k in range(slot_octets // 2):  # mix += weights @ values
                a = packed(scores, 2 * k) + packed(scores, 2 * k + 1)
                for j in range(steps):
                    b = load_fragments_transposed(value_tile, at + 16 * k * pitch + 8 * j)
                    add_product(a, (b[0], b[1]), mix, 0, 2 * j)
                    add_product(a, (b[2], b[3]), mix, 0, 2 * j + 1)
            cuda.syncthreads()

        for n in range(2):
            total[n] += shuffle(total[n], 1)
            share_of_one = reciprocal(total[n] + shuffle(total[n], 2))
            for j in range(octets):
                for i in range(2):
                    column = 8 * j + 2 * (lane % 4) + i
                    if query + 8 * n < queries and column < head_size:
                        out[query_row(query + 8 * n) * head_size + column] = mix[n, j, i] * share_of_one

    return flash


@device
def packed(weights: Any, j: int) -> Any:
    return pack_halves(weights[0, j, 0], weights[0, j, 1]), pack_halves(weights[1, j, 0], weights[1, j, 1])
