"""Attention with no table of scores: `rotate` for any number of tokens, `attend` and `merge` for one.

`rotate` applies RoPE and fills the cache. `attend` reads the keys and values once, and keeps only a running
softmax: the best score so far, the sum of exp(score - best), and the values mixed with those weights. When a
better score turns up, the sum and the mix shrink to match.

One token has too few heads to keep a GPU busy. So the cache is cut into spans, each span gets its own warps,
and `merge` joins their running softmaxes by the same rule.
"""

from typing import Any, NamedTuple

from numba import cuda
from numpy import float32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    WARP,
    Floats,
    Integers,
    exp,
    floats_at,
    inverse_root,
    let_next_kernel_start,
    prefetch,
    reciprocal,
    shuffle,
    wait_for_earlier_kernels,
)
from llamalab.backends.cuda.kernels.common import (
    CACHE,
    LOWEST,
    MINUS_INFINITY,
    ONE,
    START,
    TOKENS,
    ZERO,
    load_quad,
    warp_max,
    warp_sum,
)
from llamalab.backends.cuda.ptx import device

TEAM = 8  # lanes that share one key, four columns each: together they read 128 bytes in a row
TEAMS = WARP // TEAM
AHEAD = 4  # keys that a team loads at once, so as to wait for memory less often
STRIDE = TEAMS * AHEAD  # keys that a warp takes in one turn


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int


@device
def cached_head(step: Integers, offset: int, kv_head: int, context: int, head_size: int) -> Floats:
    """One head's (context, head_size), from the keys or values that lie `offset` floats into the cache."""
    return floats_at(step[CACHE] + 4 * (offset + kv_head * context * head_size), context * head_size)


@device
def span_length(seen: int, spans: int) -> int:
    """Whole turns. In a short text, that leaves the later spans empty."""
    return (seen + spans * STRIDE - 1) // (spans * STRIDE) * STRIDE


@specialised
def rotate(shape: Heads, pairs: int, adjacent: bool) -> Any:
    heads, kv_heads, head_size = shape
    turns = -(-head_size // (2 * WARP))  # a lane takes two values at a time

    @device
    def turn_head(
        x: Floats, at: int, norm: Floats, eps: float, cos: Floats, sin: Floats, out: Floats, out_at: int
    ) -> None:
        lane, token = cuda.threadIdx.x, cuda.blockIdx.y
        shrink = ONE
        if norm is not None:  # Qwen3 normalises each head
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
                if pair < pairs:
                    c, s = cos[token * pairs + pair], sin[token * pairs + pair]
                    first, second = first * c - second * s, first * s + second * c
                out[out_at + i], out[out_at + j] = first, second

    @cuda.jit
    def rotate(
        step: Integers, q: Floats, k: Floats, v: Floats, q_norm: Floats, k_norm: Floats, eps: float,
        cos: Floats, sin: Floats, keys_at: int, values_at: int, context: int, out: Floats,
    ) -> None:  # fmt: skip
        """For each token, a warp for each head of q, then of k, then of v. Only q goes to `out`."""
        head, token = cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y, cuda.blockIdx.y
        let_next_kernel_start()
        tokens, slot, kv_head = step[TOKENS], step[START] + token, (head - heads) % kv_heads
        cached = cached_head(
            step, keys_at if head < heads + kv_heads else values_at, kv_head, context, head_size
        )
        wait_for_earlier_kernels()
        if token >= tokens:
            return
        q_at, kv_at = (token * heads + head) * head_size, (token * kv_heads + kv_head) * head_size
        if head < heads:
            turn_head(q, q_at, q_norm, eps, cos, sin, out, q_at)
        elif head < heads + kv_heads:
            turn_head(k, kv_at, k_norm, eps, cos, sin, cached, slot * head_size)
        elif head < heads + 2 * kv_heads:
            for turn in range(2 * turns):
                i = turn * WARP + cuda.threadIdx.x
                if i < head_size:
                    cached[slot * head_size + i] = v[kv_at + i]

    return rotate


@specialised
def attend(shape: Heads, spans: int) -> Any:
    heads, kv_heads, head_size = shape
    quads = -(-head_size // (4 * TEAM))  # how many times four columns each lane has

    @cuda.jit
    def attend(
        step: Integers, q: Floats, keys_at: int, values_at: int, context: int, scale: float, mixes: Floats,
        softmaxes: Floats,
    ) -> None:  # fmt: skip
        """A warp for each head and span. A block's warps read the same keys, and so share the loads."""
        head = cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y
        span, team, member = cuda.blockIdx.y, cuda.threadIdx.x // TEAM, cuda.threadIdx.x % TEAM
        let_next_kernel_start()
        seen = step[START] + 1
        first = span * span_length(seen, spans)
        stop = min(first + span_length(seen, spans), seen)
        if first >= stop:
            return
        keys = cached_head(step, keys_at, head // (heads // kv_heads), context, head_size)
        values = cached_head(step, values_at, head // (heads // kv_heads), context, head_size)
        if head_size % 4 == 0 and cuda.threadIdx.x + cuda.threadIdx.y == 0:
            prefetch(keys, first * head_size, 4 * (stop - first) * head_size)
            prefetch(values, first * head_size, 4 * (stop - first) * head_size)
        wait_for_earlier_kernels()

        query, mix = cuda.local.array((quads, 4), float32), cuda.local.array((quads, 4), float32)
        scores, held = cuda.local.array(AHEAD, float32), cuda.local.array((AHEAD, quads, 4), float32)
        for quad in range(quads):
            loaded = load_quad(q, head, 4 * (quad * TEAM + member), head_size)
            for i in range(4):
                query[quad, i], mix[quad, i] = loaded[i] * scale, ZERO
        best, total = LOWEST, ZERO

        for turn in range((stop - first + STRIDE - 1) // STRIDE):
            base = first + turn * STRIDE + team
            for n in range(AHEAD):
                slot, scores[n] = min(base + n * TEAMS, stop - 1), ZERO
                for quad in range(quads):
                    key = load_quad(keys, slot, 4 * (quad * TEAM + member), head_size)
                    value = load_quad(values, slot, 4 * (quad * TEAM + member), head_size)
                    for i in range(4):
                        scores[n] += query[quad, i] * key[i]
                        held[n, quad, i] = value[i]
            old_best = best
            for n in range(AHEAD):
                for level in range(3):  # add up over the team
                    scores[n] += shuffle(scores[n], 1 << level)
                if base + n * TEAMS >= stop:
                    scores[n] = MINUS_INFINITY
                best = max(best, scores[n])
            shrink = exp(old_best - best)
            total *= shrink
            for quad in range(quads):
                for i in range(4):
                    mix[quad, i] *= shrink
            for n in range(AHEAD):
                weight = exp(scores[n] - best)
                total += weight
                for quad in range(quads):
                    for i in range(4):
                        mix[quad, i] += weight * held[n, quad, i]

        # Join the four teams' softmaxes.
        warp_best = max(best, shuffle(best, TEAM))
        warp_best = max(warp_best, shuffle(warp_best, 2 * TEAM))
        shrink = exp(best - warp_best)
        total = over_teams(total * shrink)
        row, share = head * spans + span, shrink * reciprocal(total)
        for quad in range(quads):
            for i in range(4):
                column, mixed = 4 * (quad * TEAM + member) + i, over_teams(mix[quad, i] * share)
                if team == 0 and column < head_size:
                    mixes[row * head_size + column] = mixed
        if cuda.threadIdx.x == 0:
            softmaxes[2 * row], softmaxes[2 * row + 1] = warp_best, total

    return attend


@device
def over_teams(value: Any) -> Any:
    value += shuffle(value, TEAM)
    return value + shuffle(value, 2 * TEAM)


@specialised
def merge(head_size: int, spans: int) -> Any:
    each = -(-spans // WARP)

    @cuda.jit
    def merge(step: Integers, mixes: Floats, softmaxes: Floats, out: Floats) -> None:
        """A warp for every four columns of every head, with the spans dealt out to its lanes."""
        lane, head = cuda.threadIdx.x, cuda.blockIdx.y
        column = 4 * (cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y)
        let_next_kernel_start()
        seen = step[START] + 1
        wait_for_earlier_kernels()
        bests, totals = cuda.local.array(each, float32), cuda.local.array(each, float32)
        held = cuda.local.array((each, 4), float32)
        best = LOWEST
        for n in range(each):
            span = n * WARP + lane
            is_used = span * span_length(seen, spans) < seen
            row = head * spans + (span if is_used else 0)
            bests[n], totals[n] = softmaxes[2 * row], softmaxes[2 * row + 1] if is_used else ZERO
            held[n, 0], held[n, 1], held[n, 2], held[n, 3] = load_quad(mixes, row, column, head_size)
            best = max(best, bests[n])
        best, total = warp_max(best), ZERO
        for n in range(each):
            totals[n] *= exp(bests[n] - best)
            total += totals[n]
        total = warp_sum(total)
        for i in range(4):
            mixed = ZERO
            for n in range(each):
                mixed += totals[n] * held[n, i]
            mixed = warp_sum(mixed) * reciprocal(total)
            if lane == 0 and column + i < head_size:
                out[head * head_size + column + i] = mixed

    return merge
