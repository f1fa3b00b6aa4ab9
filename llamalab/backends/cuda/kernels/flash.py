"""Attention for many tokens, on the tensor cores: the method known as FlashAttention.

It is the online softmax of attention.py, for 16 queries to a warp. Scores and mix are then both small matrix
products, and the scores never leave the registers in which the first product puts them.
"""

import math
from typing import Any, NamedTuple

from numba import cuda
from numpy import dtype, float32, int32, uint32

from llamalab._integers import ceil_div, round_up
from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    TILE_ALIGNED,
    WARP,
    Floats,
    Integers,
    Words,
    commit_copies,
    exp2,
    from_index,
    pack_halves,
    reciprocal,
    share_4_words,
    show_to_tensor_cores,
    shuffle,
    start_copy,
    wait_for_copies,
)
from llamalab.backends.cuda.kernels.attention import Heads
from llamalab.backends.cuda.kernels.cache import COLUMNS, SLOT, slot_functions
from llamalab.backends.cuda.kernels.common import LOWEST, MINUS_INFINITY, ONE, ZERO, natural
from llamalab.backends.cuda.kernels.halves import put, to_halves
from llamalab.backends.cuda.kernels.tensor_cores import PANEL_OCTETS, tile_product, tile_word
from llamalab.backends.cuda.ptx import device

WORD = dtype(uint32)
LARGEST_HALF = float32(65504)
QUIETER = float32(1 / 16)  # the factor by which keys or values are scaled down until they fit in float16
LOG2_E = float32(math.log2(math.e))
wait_for_all_copies = wait_for_copies(0)


class FlashTile(NamedTuple):
    """A block's share of the work."""

    shape: Heads
    warps: int  # each has 16 queries
    slots: int  # the keys and values in shared memory at a time
    registers: int  # the most for a thread
    by_warpgroup: bool  # see tensor_cores.py

    @property
    def octets(self) -> int:
        """Of a head, with zeros up to a multiple of 16 values."""
        return round_up(self.shape.slots.head_size, 16) // 8

    @property
    def copies_directly(self) -> bool:
        """Whether the cache needs no conversion. The next keys can then be copied during the products."""
        head_size, itemsize, is_aligned = self.shape.slots
        return itemsize == 2 and is_aligned and head_size % 16 == 0

    @property
    def words(self) -> int:
        """Of the keys in shared memory, and of the values."""
        return 4 * self.slots * round_up(self.octets, PANEL_OCTETS)

    @property
    def shared_bytes(self) -> int:
        return (4 if self.copies_directly else 2) * 4 * self.words


@specialised
def flash(tile: FlashTile) -> Any:
    shape, warps, slots, _, by_warpgroup = tile
    heads, kv_heads, head_size = shape.heads, shape.kv_heads, shape.slots.head_size
    find_head, _, _, load_cached = slot_functions(shape.slots)
    group, threads, block_queries = heads // kv_heads, warps * WARP, warps * 16
    octets, copies_directly = tile.octets, tile.copies_directly
    tile_words, slot_octets, steps = tile.words, slots // 8, octets // 2
    loads, slot_pairs = ceil_div(slots * octets, threads), slots // 16
    begin_products, add_scores, end_products = tile_product(1, slots, slots, False, by_warpgroup)
    add_mix = tile_product(1, 8 * octets, slots, True, by_warpgroup).add

    @device
    def find_queries(starts: Integers, sequences: int, number: int) -> tuple[int, int]:
        """The sequence of the `number`-th block, by bisection, and the block's first query within it.

        A block's queries are of one sequence, so each sequence is allowed one block that is not full.
        """
        low, high = 0, sequences
        while high - low > 1:
            middle = (low + high) >> 1
            is_before = starts[middle] * group // block_queries + middle <= number
            low, high = (middle, high) if is_before else (low, middle)
        return low, block_queries * (number - starts[low] * group // block_queries - low)

    @device
    def own_item(turn: int) -> tuple[Any, Any]:
        """The line and the octet that this thread copies. In the last turn, it may be past the last line."""
        i = uint32(turn * threads + natural(cuda.threadIdx.x))
        return i // octets, i % octets

    @device
    def start_copies(keys: Any, values: Any, first: int, last: int, tiles: Words) -> None:
        for turn in range(loads):
            line, octet = own_item(turn)
            if slots * octets % threads == 0 or line < slots:
                at, source = tile_word(line, octet, slots), min(first + line, last) * head_size + 8 * octet
                start_copy(tiles, at, keys, source)
                start_copy(tiles, tile_words + at, values, source)
        commit_copies()

    @device
    def convert(cached: Any, first: int, last: int, gain: Any, target: Words) -> Any:
        """The whole block copies some keys, or values, into shared memory as float16. Did any overflow?"""
        held, largest = cuda.local.array((loads, 2, 4), float32), ZERO
        for turn in range(loads):  # all the loads set out before the first is needed
            line, octet = own_item(turn)
            for half in range(2):
                put(
                    held[turn, half],
                    load_cached(cached, min(first + line, last), 8 * octet + 4 * half, head_size),
                )
        for turn in range(loads):
            (line, octet), low, high = own_item(turn), held[turn, 0], held[turn, 1]
            eight = low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]
            largest = max(largest, peak(low), peak(high))
            if slots * octets % threads == 0 or line < slots:
                share_4_words(target, tile_word(line, octet, slots), to_halves(eight, gain))
        return int32(largest * gain > LARGEST_HALF)

    @device
    def query_row(query: int) -> int:
        """The queries of one key head go token by token. This is where one lies in q, and in the result."""
        return query // group * heads + cuda.blockIdx.x * group + query % group

    @device
    def load_query(q: Floats, at: int, scale: float, n: int, halves: Any) -> Any:
        """Load this lane's `n`-th query. Returns what its halves are multiples of.

        Four lanes share a query, and each has two columns of every eight.
        """
        values, largest = cuda.local.array((octets, 2), float32), float32(1e-30)
        for j in range(octets):
            for i in range(2):
                column = 8 * j + 2 * (natural(cuda.threadIdx.x) % 4) + i
                values[j, i] = q[at + column] * scale if column < head_size else ZERO
                largest = max(largest, abs(values[j, i]))
        largest = max(largest, shuffle(largest, 1))
        gain = reciprocal(max(largest, shuffle(largest, 2)))
        for j in range(octets):
            halves[j // 2, 0, j % 2 * 2 + n] = pack_halves(values[j, 0] * gain, values[j, 1] * gain)
        return reciprocal(gain)

    @device
    def mask(scores: Any, n: int, own: int, window: int) -> None:
        """Hide the keys that this lane's `n`-th query may not see. Its own key is the `own`-th of these."""
        last = int32(own - 2 * (natural(cuda.threadIdx.x) % 4))
        for j in range(slot_octets):
            for i in range(2):
                is_visible = last >= 8 * j + i
                if window is not None:
                    is_visible &= last - window < 8 * j + i
                scores[j, 2 * n + i] = scores[j, 2 * n + i] if is_visible else MINUS_INFINITY

    @device
    def update_softmax(scores: Any, n: int, scale: Any, mix: Any, best: Any, total: Any) -> Any:
        """Turn the `n`-th query's new scores into weights. They are to be multiplied by `scale` first."""
        new_best = best
        for j in range(slot_octets):
            new_best = max(new_best, scores[j, 2 * n], scores[j, 2 * n + 1])
        new_best = max(new_best, shuffle(new_best, 1))
        new_best = max(new_best, shuffle(new_best, 2))
        shrink = exp2((best - new_best) * scale)
        total *= shrink
        for j in range(octets):
            mix[j, 2 * n], mix[j, 2 * n + 1] = mix[j, 2 * n] * shrink, mix[j, 2 * n + 1] * shrink
        for j in range(slot_octets):
            for i in range(2):
                scores[j, 2 * n + i] = exp2((scores[j, 2 * n + i] - new_best) * scale)
                total += scores[j, 2 * n + i]
        return new_best, total

    @device
    def score_keys(queries: Any, keys: Words, first: int, scores: Any) -> None:
        """scores += queries @ keys.T

        NVIDIA's assembler (13.0) can take a register for free once a warpgroup's product has read it, even if
        the next turn of the loop reads it again. So each turn gets a copy of the queries. To keep the
        assembler from seeing that it is only a copy, it is combined with a zero that depends on the turn.
        """
        copy, zero = (
            cuda.local.array((steps, 1, 4), uint32),
            uint32(first >> 32) if by_warpgroup else uint32(0),
        )
        for k in range(steps):
            for i in range(4):
                copy[k, 0, i] = queries[k, 0, i] ^ zero
        begin_products()
        for k in range(steps):
            add_scores(copy[k], keys, k, scores)
        end_products()

    @device
    def mix_values(weights: Any, values: Words, mix: Any) -> None:
        """mix += weights @ values"""
        halves = cuda.local.array((slot_pairs, 1, 4), uint32)
        for j in range(slot_octets):
            for n in range(2):
                halves[j // 2, 0, j % 2 * 2 + n] = pack_halves(weights[j, 2 * n], weights[j, 2 * n + 1])
        begin_products()
        for k in range(slot_pairs):
            add_mix(halves[k], values, k, mix)
        end_products()

    @cuda.jit
    def flash(
        table: Integers, starts: Integers, sequences: int, q: Floats, keys_at: Any, values_at: Any,
        scale: float, window: int, out: Floats,
    ) -> None:  # fmt: skip
        """A block for each key head and each run of its queries. A lane has parts of two queries, 8 apart."""
        number = cuda.gridDim.y - 1 - cuda.blockIdx.y  # the longest jobs start first
        sequence, block_first = find_queries(starts, sequences, number)
        lane, row = natural(cuda.threadIdx.x) % WARP, starts[sequence]
        queries = (starts[sequence + 1] - row) * group
        if block_first >= queries:
            return
        q, out = from_index(q, row * heads * head_size), from_index(out, row * heads * head_size)
        query = block_first + 16 * (natural(cuda.threadIdx.x) // WARP) + lane // 4
        start = table[COLUMNS * row + SLOT]
        earliest_own = start + block_first // group  # the slots of the block's first query and of its last
        first_slot, last_slot = 0, start + (min(block_first + block_queries, queries) - 1) // group
        if window is not None:
            first_slot = max(earliest_own + 1 - window, 0)
        keys = find_head(table, row, keys_at, cuda.blockIdx.x)
        values = find_head(table, row, values_at, cuda.blockIdx.x)
        shared, first, buffer = cuda.shared.array(0, WORD, TILE_ALIGNED), first_slot // slots * slots, 0
        if copies_directly:
            start_copies(keys, values, first, last_slot, shared)

        halves, mix = cuda.local.array((steps, 1, 4), uint32), cuda.local.array((1, octets, 4), float32)
        scores = cuda.local.array((1, slot_octets, 4), float32)
        best, total = cuda.local.array(2, float32), cuda.local.array(2, float32)
        scales, key_gain, value_gain = cuda.local.array(2, float32), ONE, ONE
        for n in range(2):
            at = query_row(min(query + 8 * n, queries - 1)) * head_size
            scales[n], best[n], total[n] = LOG2_E * load_query(q, at, scale, n, halves), LOWEST, ZERO
        for j in range(octets):
            put(mix[0, j], (ZERO, ZERO, ZERO, ZERO))

        while first <= last_slot:
            key_tile = from_index(shared, 2 * buffer * tile_words)
            value_tile = from_index(key_tile, tile_words)
            if copies_directly:
                wait_for_all_copies()
                show_to_tensor_cores()
                cuda.syncthreads()
                buffer = 1 - buffer
                if first + slots <= last_slot:
                    start_copies(
                        keys, values, first + slots, last_slot, from_index(shared, 2 * buffer * tile_words)
                    )
            else:
                cuda.syncthreads()
                loud_keys = convert(keys, first, last_slot, key_gain, key_tile)
                loud_values = convert(values, first, last_slot, value_gain, value_tile)
                show_to_tensor_cores()
                if cuda.syncthreads_or(
                    int32(loud_keys | loud_values)
                ):  # seldom: scale them down, and try again
                    key_change = QUIETER if cuda.syncthreads_or(loud_keys) else ONE
                    value_change = QUIETER if cuda.syncthreads_or(loud_values) else ONE
                    key_gain, value_gain = key_gain * key_change, value_gain * value_change
                    for n in range(2):
                        best[n], scales[n] = best[n] * key_change, scales[n] * reciprocal(key_change)
                    for j in range(octets):
                        for i in range(4):
                            mix[0, j, i] *= value_change
                    continue

            for j in range(slot_octets):
                put(scores[0, j], (ZERO, ZERO, ZERO, ZERO))
            score_keys(halves, key_tile, first, scores)
            if window is not None or first + slots - 1 > earliest_own:
                for n in range(2):
                    mask(scores[0], n, start + (query + 8 * n) // group - first, window)
            for n in range(2):
                best[n], total[n] = update_softmax(scores[0], n, scales[n], mix[0], best[n], total[n])
            mix_values(scores[0], value_tile, mix)
            first += slots

        for n in range(2):
            total[n] += shuffle(total[n], 1)
            share_of_one = reciprocal((total[n] + shuffle(total[n], 2)) * value_gain)
            for j in range(octets):
                for i in range(2):
                    column = 8 * j + 2 * (lane % 4) + i
                    if query + 8 * n < queries and column < head_size:
                        out[query_row(query + 8 * n) * head_size + column] = (
                            mix[0, j, 2 * n + i] * share_of_one
                        )

    return flash


@device
def peak(quad: Any) -> Any:
    return max(abs(quad[0]), abs(quad[1]), abs(quad[2]), abs(quad[3]))
