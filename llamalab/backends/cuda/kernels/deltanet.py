"""A gated DeltaNet's kernels. Those that use the cache have a row of their grid for each sequence.

The sequence's tokens are the rows from `starts[sequence]` up to the next one's start.
"""

import math
from typing import Any

from numba import cuda
from numpy import float32

from llamalab._integers import ceil_div
from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import Floats, Integers, exp
from llamalab.backends.cuda.kernels.cache import find_state
from llamalab.backends.cuda.kernels.common import ZERO, team_sum
from llamalab.backends.cuda.ptx import device

LEVELS = 3
TEAM = 1 << LEVELS  # lanes that share a column of a state


@device
def history(past: Floats, x: Floats, first: int, index: int, channel: int, channels: int, taps: int) -> Any:
    """One channel's `index`-th input, counting from the oldest in `past` on into the rows from `first`."""
    if index < taps - 1:
        return past[index * channels + channel]
    return x[(first + index - (taps - 1)) * channels + channel]


@cuda.jit
def convolve(
    table: Integers,
    starts: Integers,
    offset: int,
    x: Floats,
    channels: int,
    taps: int,
    weight: Floats,
    out: Floats,
) -> None:
    """A thread for each channel. The grid's third axis deals out the tokens."""
    channel, first, stop = cuda.grid(1), starts[cuda.blockIdx.y], starts[cuda.blockIdx.y + 1]
    if channel < channels and first < stop:
        past = find_state(table, first, offset, (taps - 1) * channels)
        for token in range(cuda.blockIdx.z, stop - first, cuda.gridDim.z):
            total = ZERO
            for tap in range(taps):
                total += (
                    history(past, x, first, token + tap, channel, channels, taps)
                    * weight[channel * taps + tap]
                )
            out[(first + token) * channels + channel] = total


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


@specialised
def delta_rule(heads: int, key_heads: int, size: int) -> Any:
    each = ceil_div(size, TEAM)

    @cuda.jit
    def delta_rule(
        table: Integers, starts: Integers, offset: int, q: Floats, k: Floats, v: Floats, decay: Floats,
        beta: Floats, out: Floats,
    ) -> None:  # fmt: skip
        """No column of a state needs another. So a team keeps one in its registers, for all the tokens."""
        first, stop, head = starts[cuda.blockIdx.y], starts[cuda.blockIdx.y + 1], cuda.blockIdx.z
        if first == stop:
            return
        member, is_column = cuda.grid(1) % TEAM, cuda.grid(1) // TEAM < size
        column = min(cuda.grid(1) // TEAM, size - 1)  # a spare team must still join in its warp's shuffles
        state = find_state(table, first, offset + 4 * head * size * size, size * size)
        memory = cuda.local.array(each, float32)
        query, key = cuda.local.array(each, float32), cuda.local.array(each, float32)
        for n in range(each):
            i = n * TEAM + member
            memory[n] = state[i * size + column] if is_column and i < size else ZERO

        for token in range(first, stop):
            at, key_at = token * heads + head, (token * key_heads + head % key_heads) * size
            value, kept, strength, recalled = v[at * size + column], decay[at], beta[at], ZERO
            for n in range(each):
                i = n * TEAM + member
                query[n], key[n] = (q[key_at + i], k[key_at + i]) if i < size else (ZERO, ZERO)
                memory[n] *= kept
                recalled += key[n] * memory[n]
            correction, answer = strength * (value - team_sum(recalled, LEVELS)), ZERO
            for n in range(each):
                memory[n] += key[n] * correction
                answer += query[n] * memory[n]
            answer = team_sum(answer, LEVELS)
            if is_column and member == 0:
                out[at * size + column] = answer

        for n in range(each):
            if is_column and n * TEAM + member < size:
                state[(n * TEAM + member) * size + column] = memory[n]

    return delta_rule
