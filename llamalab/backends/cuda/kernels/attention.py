"""Attention with no table of scores: `rope_and_append` for all rows, `attend` and `merge` for a few.

`attend` reads the keys and values once, and keeps only an *online softmax*: the best score so far, the sum of
exp(score - best), and the values mixed with those weights. When a better score turns up, the sum and the mix
shrink to match.

A few rows have too few heads to keep a GPU busy. So each row's keys are cut into *splits*, each split gets
its own warps, and `merge` joins their softmaxes by the same rule. This is known as Flash-Decoding.
"""

from functools import cache
from typing import Any, NamedTuple

from numba import cuda
from numpy import float32

from llamalab._integers import ceil_div
from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    WARP,
    Floats,
    Integers,
    exp,
    inverse_root,
    launch_dependents,
    prefetch,
    reciprocal,
    shuffle,
    wait_for_dependencies,
)
from llamalab.backends.cuda.kernels.cache import (
    ADDRESS,
    COLUMNS,
    SLOT,
    Slots,
    slot_functions,
    store_float,
    widest_loader,
)
from llamalab.backends.cuda.kernels.common import (
    LOWEST,
    MINUS_INFINITY,
    ONE,
    ZERO,
    load_quad,
    team_sum,
    warp_sum,
)
from llamalab.backends.cuda.ptx import device

AHEAD = 4  # keys that a team loads at once, so as to wait for memory less often
SHORTEST_SPLIT = 16  # keys
LOOK_AHEAD = 48  # keys that are prefetched. A whole long split would push itself out of the L2 cache

Turning = tuple[int, bool]  # how many pairs RoPE turns, and whether they are adjacent


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    slots: Slots


@device
def visible_slots(table: Integers, row: int, window: int, splits: int) -> tuple[int, int, int]:
    """The first slot that a row sees, the one after its last, and the length of each split of those.

    In a short text the later splits are empty, and in a row that is not in use they all are.
    """
    first, stop = 0, table[COLUMNS * row + SLOT] + 1 if table[COLUMNS * row + ADDRESS] else 0
    if window is not None:
        first = max(stop - window, 0)
    return (
        first,
        stop,
        (stop - first + splits * SHORTEST_SPLIT - 1) // (splits * SHORTEST_SPLIT) * SHORTEST_SPLIT,
    )


@cache
def head_function(head_size: int, turning: Turning, store: Any) -> Any:
    (pairs, adjacent), turns = turning, ceil_div(head_size, 2 * WARP)  # a lane takes two values at a time

    @device
    def copy_head(
        x: Floats, at: int, norm: Floats, eps: float, cos: Floats, sin: Floats, out: Any, out_at: int
    ) -> None:
        """A warp copies one head, through RMSNorm and RoPE if it is given their arrays."""
        lane, row = cuda.threadIdx.x, cuda.blockIdx.y
        shrink = ONE
        if norm is not None:
            squares = ZERO
            for turn in range(2 * turns):
                i = turn * WARP + lane
                if i < head_size:
                    squares += x[at + i] * x[at + i]
            shrink = inverse_root(warp_sum(squares) / float32(head_size) + eps)
        for turn in range(turns):
            pair = turn * WARP + lane
            if pair < pairs and not adjacent:
                i, j = pair, pair + pairs
            else:
                i, j = 2 * pair, min(2 * pair + 1, head_size - 1)
            if i < head_size:
                first, second = x[at + i], x[at + j]
                if norm is not None:
                    first, second = first * shrink * norm[i], second * shrink * norm[j]
                if cos is not None and pair < pairs:
                    c, s = cos[row * pairs + pair], sin[row * pairs + pair]
                    first, second = first * c - second * s, first * s + second * c
                store(out, out_at + i, first)
                store(out, out_at + j, second)

    return copy_head


@specialised
def rope_and_append(shape: Heads, q_turning: Turning, k_turning: Turning) -> Any:
    heads, kv_heads, head_size = shape.heads, shape.kv_heads, shape.slots.head_size
    find_head, _, store, _ = slot_functions(shape.slots)
    copy_query = head_function(head_size, q_turning, store_float)
    copy_key, copy_value = (
        head_function(head_size, k_turning, store),
        head_function(head_size, (0, True), store),
    )

    @cuda.jit
    def rope_and_append(
        table: Integers, q: Any, k: Any, v: Floats, keys_at: Any, values_at: Any, out: Floats
    ) -> None:
        """For each row, a warp for each head of q, then of k, then of v. Only q goes to `out`.

        `q` and `k` are each (x, norm, eps, cos, sin).
        """
        head, row = cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y, cuda.blockIdx.y
        launch_dependents()
        if table[COLUMNS * row + ADDRESS] == 0:
            return
        slot_at, kv_head = table[COLUMNS * row + SLOT] * head_size, (head - heads) % kv_heads
        cached = find_head(table, row, keys_at if head < heads + kv_heads else values_at, kv_head)
        wait_for_dependencies()
        q_at, kv_at = (row * heads + head) * head_size, (row * kv_heads + kv_head) * head_size
        if head < heads:
            copy_query(q[0], q_at, q[1], q[2], q[3], q[4], out, q_at)
        elif head < heads + kv_heads:
            copy_key(k[0], kv_at, k[1], k[2], k[3], k[4], cached, slot_at)
        elif head < heads + 2 * kv_heads:
            copy_value(v, kv_at, None, ZERO, None, None, cached, slot_at)

    return rope_and_append


@specialised
def attend(shape: Heads, splits: int) -> Any:
    heads, kv_heads, (head_size, itemsize, is_aligned) = shape
    find_head = slot_functions(shape.slots)[0]
    # A team of lanes shares one key, a *run* of columns each at a time. Long heads need more lanes'
    # registers.
    levels = 3 if head_size <= 128 else 4
    members, teams = 1 << levels, WARP >> levels
    load_cached, run = widest_loader(shape.slots, members)
    runs, stride = ceil_div(head_size, run * members), teams * AHEAD  # for each lane; keys in a warp's turn

    @device
    def over_teams(value: Any) -> Any:
        for level in range(levels, 5):
            value += shuffle(value, 1 << level)
        return value

    @device
    def prefetch_slots(keys: Any, values: Any, first: int, stop: int) -> None:
        if is_aligned and first < stop and cuda.threadIdx.x + cuda.threadIdx.y == 0:
            prefetch(keys, first * head_size, itemsize * (stop - first) * head_size)
            prefetch(values, first * head_size, itemsize * (stop - first) * head_size)

    @cuda.jit
    def attend(
        table: Integers, q: Floats, keys_at: Any, values_at: Any, scale: float, window: int, mixes: Floats,
        softmaxes: Floats,
    ) -> None:  # fmt: skip
        """A warp for each head, split and row. A block's warps read the same keys, and so share the loads."""
        head, split, row = (
            cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y,
            cuda.blockIdx.y,
            cuda.blockIdx.z,
        )
        team, member = cuda.threadIdx.x // members, cuda.threadIdx.x % members
        launch_dependents()
        first, stop, length = visible_slots(table, row, window, splits)
        first += split * length
        stop = min(first + length, stop)
        if first >= stop:
            return
        keys = find_head(table, row, keys_at, head // (heads // kv_heads))
        values = find_head(table, row, values_at, head // (heads // kv_heads))
        prefetch_slots(keys, values, first, min(first + LOOK_AHEAD, stop))
        wait_for_dependencies()

        query, mix = cuda.local.array((runs, run), float32), cuda.local.array((runs, run), float32)
        scores, held = cuda.local.array(AHEAD, float32), cuda.local.array((AHEAD, runs, run), float32)
        for r in range(runs):
            for first_of_four in range(0, run, 4):
                loaded = load_quad(
                    q, row * heads + head, run * (r * members + member) + first_of_four, head_size
                )
                for i in range(4):
                    query[r, first_of_four + i], mix[r, first_of_four + i] = loaded[i] * scale, ZERO
        best, total = LOWEST, ZERO

        for turn in range((stop - first + stride - 1) // stride):
            base, ahead = first + turn * stride + team, first + turn * stride + LOOK_AHEAD
            prefetch_slots(keys, values, ahead, min(ahead + stride, stop))
            for n in range(AHEAD):
                slot, scores[n] = min(base + n * teams, stop - 1), ZERO
                for r in range(runs):
                    key = load_cached(keys, slot, run * (r * members + member), head_size)
                    value = load_cached(values, slot, run * (r * members + member), head_size)
                    for i in range(run):
                        scores[n] += query[r, i] * key[i]
                        held[n, r, i] = value[i]
            old_best = best
            for n in range(AHEAD):
                scores[n] = team_sum(scores[n], levels)
                if base + n * teams >= stop:
                    scores[n] = MINUS_INFINITY
                best = max(best, scores[n])
            shrink = exp(old_best - best)
            total *= shrink
            for r in range(runs):
                for i in range(run):
                    mix[r, i] *= shrink
            for n in range(AHEAD):
                weight = exp(scores[n] - best)
                total += weight
                for r in range(runs):
                    for i in range(run):
                        mix[r, i] += weight * held[n, r, i]

        # Join the teams' softmaxes.
        warp_best = best
        for level in range(levels, 5):
            warp_best = max(warp_best, shuffle(warp_best, 1 << level))
        shrink = exp(best - warp_best)
        total = over_teams(total * shrink)
        part, share = (row * heads + head) * splits + split, shrink * reciprocal(total)
        for r in range(runs):
            for i in range(run):
                column, mixed = run * (r * members + member) + i, over_teams(mix[r, i] * share)
                if team == 0 and column < head_size:
                    mixes[part * head_size + column] = mixed
        if cuda.threadIdx.x == 0:
            softmaxes[2 * part], softmaxes[2 * part + 1] = warp_best, total

    return attend


def merge_team(splits: int) -> int:
    """The lanes that share four columns of a head, with two splits each."""
    return splits // 2


@specialised
def merge(head_size: int, splits: int) -> Any:
    members, quads = merge_team(splits), ceil_div(head_size, 4)
    levels = members.bit_length() - 1

    @cuda.jit
    def merge(table: Integers, window: int, mixes: Floats, softmaxes: Floats, out: Floats) -> None:
        """A team for every four columns of every head of every row."""
        thread, row = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, cuda.blockIdx.z
        head, member, quad = row * cuda.gridDim.y + cuda.blockIdx.y, thread % members, thread // members
        launch_dependents()
        first, stop, length = visible_slots(table, row, window, splits)
        if first >= stop:
            return
        wait_for_dependencies()
        bests, totals = cuda.local.array(2, float32), cuda.local.array(2, float32)
        held = cuda.local.array((2, 4), float32)
        for n in range(2):
            split = n * members + member
            is_used = first + split * length < stop
            part = head * splits + (split if is_used else 0)
            bests[n], totals[n] = softmaxes[2 * part], softmaxes[2 * part + 1] if is_used else ZERO
            loaded = load_quad(mixes, part, 4 * min(quad, quads - 1), head_size)
            held[n, 0], held[n, 1], held[n, 2], held[n, 3] = loaded
        best = max(bests[0], bests[1])
        for level in range(levels):
            best = max(best, shuffle(best, 1 << level))
        for n in range(2):
            totals[n] *= exp(bests[n] - best)
        share = reciprocal(team_sum(totals[0] + totals[1], levels))
        for i in range(4):
            mixed = team_sum(totals[0] * held[0, i] + totals[1] * held[1, i], levels) * share
            if member == 0 and 4 * quad + i < head_size:
                out[head * head_size + 4 * quad + i] = mixed

    return merge
