"""A gated DeltaNet's kernels. Those that use the cache have a row of their grid for each sequence.

The sequence's tokens are the rows from `starts[sequence]` up to the next one's start.
"""

import math
from typing import Any

from numba import cuda
from numpy import float32

from llamalab._integers import ceil_div
from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    ALIGNED,
    WARP,
    Floats,
    Integers,
    barrier,
    exp,
    load_4_shared_floats,
    share_4_floats,
    shuffle,
)
from llamalab.backends.cuda.kernels.cache import find_state
from llamalab.backends.cuda.kernels.common import NOTHING, ONE, ZERO, load_quad, natural, unrolled
from llamalab.backends.cuda.ptx import device

LEVELS = 3
TEAM = 1 << LEVELS  # lanes that share a column of a state
# A team's lanes lie this far apart. Neighbouring lanes then read the same keys, and neighbouring columns.
TEAMS_IN_WARP = WARP // TEAM


@device
def history(past: Floats, x: Floats, first: int, index: int, channel: int, channels: int, taps: int) -> Any:
    """One channel's `index`-th input, counting from the oldest in `past` on into the rows from `first`."""
    if index < taps - 1:
        return past[index * channels + channel]
    return x[(first + index - (taps - 1)) * channels + channel]


@specialised
def convolve(channels: int, taps: int) -> Any:
    @cuda.jit
    def convolve(
        table: Integers, starts: Integers, offset: int, x: Floats, weight: Floats, out: Floats
    ) -> None:
        """A thread for each channel. The grid's third axis deals out the tokens."""
        channel, first, stop = cuda.grid(1), starts[cuda.blockIdx.y], starts[cuda.blockIdx.y + 1]
        if channel >= channels or first == stop:
            return
        past = find_state(table, first, offset, (taps - 1) * channels)
        own_weights = cuda.local.array(taps, float32)
        for tap in range(taps):
            own_weights[tap] = weight[channel * taps + tap]
        for token in range(cuda.blockIdx.z, stop - first, cuda.gridDim.z):
            total = ZERO
            for tap in range(taps):
                total += history(past, x, first, token + tap, channel, channels, taps) * own_weights[tap]
            out[(first + token) * channels + channel] = total

    return convolve


@cuda.jit
def keep_past(table: Integers, starts: Integers, offset: int, x: Floats, channels: int, taps: int) -> None:
    """Once `convolve` has read the old inputs, the latest take their place."""
    channel, first, stop = cuda.grid(1), starts[cuda.blockIdx.y], starts[cuda.blockIdx.y + 1]
    if channel < channels and first < stop:
        past = find_state(table, first, offset, (taps - 1) * channels)
        for i in range(taps - 1):
            past[i * channels + channel] = history(past, x, first, stop - first + i, channel, channels, taps)


@cuda.jit
def decay(x: Floats, rate: Floats, heads: int, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        softplus = max(x[i], ZERO) + math.log1p(exp(-abs(x[i])))  # in this form, exp cannot overflow
        out[i] = exp(rate[i % heads] * softplus)


@device
def column_sum(value: Any) -> Any:
    """Every lane gets the sum over its team."""
    for level in range(LEVELS):
        value += shuffle(value, TEAMS_IN_WARP << level)
    return value


@specialised
def delta_rule(heads: int, key_heads: int, size: int, tile: int, threads: int) -> Any:
    """A block has some columns of one head's state, and takes `tile` tokens at a time, a power of two."""
    quads, columns = ceil_div(size, 4 * TEAM), threads // TEAM
    each = 4 * quads  # of a column's values, in one lane's registers
    width = each * TEAM  # of a key or a query in shared memory, where it is padded with zeros
    key_floats, value_floats, answers_each = tile * width, tile * columns, ceil_div(tile, TEAM)
    key_turns = ceil_div(key_floats, 4 * threads)

    @device
    def row_of(member: int, n: int) -> int:
        """Which row of the state a lane has in its `n`-th register. The rows are dealt out in fours."""
        return 4 * (n // 4 * TEAM + member) + n % 4

    @device
    def times_memory(vectors: Floats, token: int, member: int, memory: Floats) -> Any:
        """The dot product of a token's key or query with the team's column."""
        total = NOTHING
        for quad in range(quads):
            four, part = load_4_shared_floats(vectors, token * width + row_of(member, 4 * quad)), NOTHING
            for i in range(4):
                part += four[i] * memory[4 * quad + i]
            total += part
        return column_sum(total)

    @device
    def take_token(token: int, args: Any) -> None:
        """Update the column, and read from it. The team's lanes take turns to keep the answer."""
        (queries, keys, values, decays, betas), team, member, memory, answers = args
        kept = decays[token]
        error = values[token * columns + team] - kept * times_memory(keys, token, member, memory)
        correction = betas[token] * error
        for quad in range(quads):
            key = load_4_shared_floats(keys, token * width + row_of(member, 4 * quad))
            for i in range(4):
                memory[4 * quad + i] = key[i] * correction + kept * memory[4 * quad + i]
        answer = times_memory(queries, token, member, memory)
        if member == token % TEAM:
            answers[token // TEAM] = answer

    take_tokens = unrolled(take_token, tile)

    @cuda.jit
    def delta_rule(
        table: Integers, starts: Integers, offset: int, q: Floats, k: Floats, v: Floats, decay: Floats,
        beta: Floats, out: Floats,
    ) -> None:  # fmt: skip
        """No column of a state needs another. So a team keeps one in its registers, for all the tokens.

        Each token must wait for the one before it, so nothing hides the latency of a load. The block
        therefore copies a whole tile's inputs to shared memory at once.
        """
        first, stop, head = starts[cuda.blockIdx.y], starts[cuda.blockIdx.y + 1], cuda.blockIdx.z
        if first == stop:
            return
        thread, key_head = natural(cuda.threadIdx.x), head % key_heads
        team, member = thread // WARP * TEAMS_IN_WARP + thread % TEAMS_IN_WARP, thread % WARP // TEAMS_IN_WARP
        column = cuda.blockIdx.x * columns + team
        is_column = column < size  # a spare team must still join in the copies and the shuffles
        queries = cuda.shared.array(key_floats, float32, alignment=ALIGNED)
        keys = cuda.shared.array(key_floats, float32, alignment=ALIGNED)
        values = cuda.shared.array(value_floats, float32)
        decays = cuda.shared.array(tile, float32)
        betas = cuda.shared.array(tile, float32)
        memory, answers = cuda.local.array(each, float32), cuda.local.array(answers_each, float32)

        state = find_state(table, first, offset + 4 * head * size * size, size * size)
        for n in range(each):
            row = row_of(member, n)
            memory[n] = state[row * size + column] if is_column and row < size else ZERO

        for start in range(first, stop, tile):
            # The last tile is filled up with copies of the last token, which neither forget nor write.
            for turn in range(key_turns):
                at = 4 * (turn * threads + thread)
                if key_floats % (4 * threads) == 0 or at < key_floats:
                    row = min(start + at // width, stop - 1) * key_heads + key_head
                    share_4_floats(queries, at, load_quad(q, row, at % width, size))
                    share_4_floats(keys, at, load_quad(k, row, at % width, size))
            for n in range(answers_each):
                token = n * TEAM + member
                if tile % TEAM == 0 or token < tile:
                    row = min(start + token, stop - 1) * heads + head
                    values[token * columns + team] = v[row * size + min(column, size - 1)]
            if thread < tile:
                row = (start + thread) * heads + head
                decays[thread] = decay[row] if start + thread < stop else ONE
                betas[thread] = beta[row] if start + thread < stop else ZERO
            barrier()
            take_tokens(0, ((queries, keys, values, decays, betas), team, member, memory, answers))
            for n in range(answers_each):
                token = start + n * TEAM + member
                if is_column and token < min(start + tile, stop):
                    out[(token * heads + head) * size + column] = answers[n]
            barrier()

        for n in range(each):
            row = row_of(member, n)
            if is_column and row < size:
                state[row * size + column] = memory[n]

    return delta_rule
