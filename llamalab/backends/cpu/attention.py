"""Fused attention for a token on its own: scores, softmax and mix, with no table of all the scores.

It is bound by reading the cache. So a KV head is read once for four of its query heads, and the cache is
cut into *splits* for the threads to share: `attend` gives each split's softmax, and `merge` joins them.
That is known as flash decoding. Many tokens of one sequence go through panel_attention.py.
"""

import functools
from typing import Any

from numba import float32

from llamalab._interrupts import uninterrupted
from llamalab.backends.cpu.caches import IN_PANEL, PLACE, SLOT, as_floats, find_head, oldest_slot
from llamalab.backends.cpu.compiling import Bytes, Floats, Integers, Kernel, Task, ceil_div, helper, share
from llamalab.backends.cpu.conversions import FLOAT_FORMATS
from llamalab.backends.cpu.hardware import DOT_ROWS
from llamalab.backends.cpu.memory import load, prefetch, store
from llamalab.backends.cpu.microkernels import DOT_WIDTH, four_dots_of, four_rows
from llamalab.backends.cpu.rows import add_mix, clear, dot, exponentiate, prefetch_bytes
from llamalab.backends.cpu.simd import fma

SHORTEST_SPLIT = 512  # slots; each split starts with a wait for memory
LOOK_AHEAD = 3072  # bytes
BEST, TOTAL, MIX = 0, 1, 16  # a split's softmax: its best score, its sum of exp(score - best), its mix


@helper
def split_length(slot: int, window: int, splits: int) -> int:
    """In a short text, the later splits are left empty."""
    return max(ceil_div(slot + 1 - oldest_slot(slot, window), splits), SHORTEST_SPLIT)


def products_for(dtype: Any, to_floats: Any) -> tuple[Any, Any]:
    """Attention's two products, for four query heads, on a cache of this type."""
    four_dots, size = four_dots_of(dtype, to_floats), dtype.bitwidth // 8

    @helper
    def score(scores: Any, queries: Any, keys: Bytes, count: int, head_size: int) -> None:
        row_bytes = head_size * size
        for slot in range(0, count, DOT_ROWS):
            rows = keys + slot * row_bytes
            sums = four_dots(rows, row_bytes, queries, head_size, rows + LOOK_AHEAD, 32 * size)
            for head in range(4):
                store(scores[head] + slot, sums[head])

    @helper
    def mix(mixes: Any, weights: Any, values: Bytes, count: int, head_size: int) -> None:
        for first in range(0, count, 64):  # 64 slots stay in the CPU's cache while we go along them
            for i in range(0, head_size, DOT_WIDTH):
                s0, s1 = load(mixes[0] + i, float32, DOT_WIDTH), load(mixes[1] + i, float32, DOT_WIDTH)
                s2, s3 = load(mixes[2] + i, float32, DOT_WIDTH), load(mixes[3] + i, float32, DOT_WIDTH)
                for slot in range(first, min(first + 64, count)):
                    at = values + (slot * head_size + i) * size
                    for line in range(0, DOT_WIDTH * size, 64):
                        prefetch(at + line + 64 * head_size * size)
                    row = to_floats(load(at, dtype, DOT_WIDTH))
                    s0, s1 = fma(row, weights[0][slot], s0), fma(row, weights[1][slot], s1)
                    s2, s3 = fma(row, weights[2][slot], s2), fma(row, weights[3][slot], s3)
                for head, sums in enumerate((s0, s1, s2, s3)):
                    store(mixes[head] + i, sums)

    return score, mix


@functools.cache
@uninterrupted()
def attend_for(kind: str) -> Kernel:
    """The kernel for a cache in F32 or in F16."""
    (score, mix), itemsize = products_for(*FLOAT_FORMATS[kind]), FLOAT_FORMATS[kind][0].bitwidth // 8

    def attend(
        task: Task, partial: Floats, q: Floats, keys_at: int, keys_per_slot: int, _: int,
        values_at: int, values_per_slot: int, __: int, places: Integers, scale: float, window: int,
        tokens: int, heads: int, head_size: int, kv_heads: int, splits: int,
    ) -> None:  # fmt: skip
        """`partial` is (tokens, heads, splits, MIX + head_size)."""
        group, row_bytes, pitch = heads // kv_heads, head_size * itemsize, splits * (MIX + head_size)
        room = task.scratch
        for item in range(task.number, splits * tokens * kv_heads, task.count):
            split, token, kv_head = item // (tokens * kv_heads), item // kv_heads % tokens, item % kv_heads
            place = places + token * PLACE
            length = split_length(place[SLOT], window, splits)
            first = oldest_slot(place[SLOT], window) + split * length
            count = min(length, place[SLOT] + 1 - first)
            if place[IN_PANEL] or count <= 0:
                continue
            keys = find_head(place, keys_at, keys_per_slot, kv_head, row_bytes) + first * row_bytes
            values = find_head(place, values_at, values_per_slot, kv_head, row_bytes) + first * row_bytes
            # `score` and `mix` prefetch as they go, but too late for their own first slots.
            prefetch_bytes(keys, min(count * row_bytes, LOOK_AHEAD))
            prefetch_bytes(values, min(count * row_bytes, LOOK_AHEAD))
            whole = 0 if head_size % 64 else count - count % DOT_ROWS  # the other slots go one at a time

            for member in range(0, group, 4):
                row, some = token * heads + kv_head * group + member, min(group - member, 4)
                queries = four_rows(q + row * head_size, head_size, some)
                results = partial + row * pitch + split * (MIX + head_size)
                scores, mixes = (
                    four_rows(room + head_size, count, some),
                    four_rows(results + MIX, pitch, some),
                )
                score(scores, queries, keys, whole, head_size)
                for slot in range(whole, count):
                    key = as_floats(keys + slot * row_bytes, head_size, itemsize, room)
                    for head in range(some):
                        scores[head][slot] = dot(queries[head], key, head_size)

                for head in range(some):
                    result = results + head * pitch
                    result[BEST], result[TOTAL] = exponentiate(scores[head], count, scale)
                    clear(mixes[head], head_size)

                mix(mixes, scores, values, whole, head_size)
                for slot in range(whole, count):
                    value = as_floats(values + slot * row_bytes, head_size, itemsize, room)
                    for head in range(some):
                        add_mix(mixes[head], scores[head] + slot, value, 1, head_size, head_size)

    return Kernel(attend, kind)


@Kernel
def merge(
    task: Task, out: Floats, partial: Floats, places: Integers, window: int,
    tokens: int, heads: int, head_size: int, splits: int,
) -> None:  # fmt: skip
    """Each split counted from its own best score, so its mix shrinks to count from the best of all."""
    first, last = share(task, tokens * heads)
    pitch, shares = MIX + head_size, task.scratch
    for row in range(first, last):
        place, results = places + row // heads * PLACE, partial + row * splits * pitch
        if place[IN_PANEL]:
            continue
        seen = place[SLOT] + 1 - oldest_slot(place[SLOT], window)
        used = ceil_div(seen, split_length(place[SLOT], window, splits))
        for split in range(used):
            shares[split] = results[split * pitch + BEST]
        exponentiate(shares, used, float32(1))
        total = float32(0)
        for split in range(used):
            total += shares[split] * results[split * pitch + TOTAL]
        for split in range(used):
            shares[split] /= total
        clear(out + row * head_size, head_size)
        add_mix(out + row * head_size, shares, results + MIX, used, head_size, pitch)
