"""Choose the token where the logits are, so that 8 bytes cross the bus and not half a megabyte.

The rules are those of `Sampler`. It sorts to find where top-k and top-p cut. A GPU does better with a radix
select: a histogram of the logits' first 8 bits fixes those bits of the cut, and four rounds fix all 32. No
sum depends on which thread comes first, so a seed always gives the same tokens.

The vocabulary is dealt out in slices, one for each block. `state` passes what is known from kernel to kernel.
Each row of the logits has its own row of the grid, and of every array.
"""

from typing import Any

from numba import cuda
from numpy import float32, int32, int64

from llamalab.backends.cuda.hardware import (
    ALIGNED,
    WARP,
    Bytes,
    Floats,
    Integers,
    exp,
    from_index,
    launch_dependents,
    wait_for_dependencies,
)
from llamalab.backends.cuda.kernels.common import (
    LOWEST,
    MINUS_INFINITY,
    ONE,
    ZERO,
    block_max,
    block_sum,
    rank,
)
from llamalab.backends.cuda.ptx import device

THREADS = 256
WARPS = THREADS // WARP
EACH = 4  # tokens for each thread
SLICE = THREADS * EACH
# A turn of Numba's `range` costs some twenty instructions, unless the loop is short enough to be written out
# in full. So the long loops here go a batch at a time.
BATCH = 32
BATCHES = THREADS // BATCH
# A histogram adds in fixed point, because a sum of integers is the same in any order. Each amount, from 0 to
# 1, is split into two parts of 20 bits, so that a slice's sum of either fits in 32.
FIXED_ONE = float32(2**20)

TEMPERATURE, TOP_K, TOP_P, MIN_P = range(4)  # `settings`, from the host
TOKEN, PROBABILITY = range(2)  # `answers`; a float32 holds any id below 16 million exactly
BEST, TOTAL, GOAL = range(3)  # `state`
CUT, GUESS = range(2)  # `ranks`: tokens that rank below the cut are out; the guess is the next cut, so far


@device
def take_turn() -> None:
    launch_dependents()
    wait_for_dependencies()


@device
def own(array: Any, width: int) -> Any:
    """This block's row of an array."""
    return from_index(array, cuda.blockIdx.y * width)


@device
def odds(logit: Any, settings: Floats, state: Floats, ranks: Integers) -> Any:
    return exp((logit - state[BEST]) / settings[TEMPERATURE]) if rank(logit) >= ranks[CUT] else ZERO


@device
def final_odds(
    logits: Floats, token: int, size: int, settings: Floats, state: Floats, ranks: Integers
) -> Any:
    chance = odds(logits[token], settings, state, ranks) if token < size else ZERO
    return chance if chance >= settings[MIN_P] else ZERO


@device
def is_in(tokens: Bytes, token: int) -> bool:
    """Whether a set, as backends/adjustments.py stores it, has this token."""
    return (int64(tokens[token >> 3]) >> (token & 7)) & 1 == 1


@cuda.jit
def adjust(
    logits: Floats, size: int, penalty: Any, is_masked: int, seen: Bytes, allowed: Bytes, adjusted: Floats
) -> None:
    """Penalise the tokens that have been seen, and mask those that are not allowed."""
    first = cuda.blockIdx.x * SLICE + cuda.threadIdx.x
    set_bytes = (size + 7) >> 3
    logits, adjusted = own(logits, size), own(adjusted, size)
    seen, allowed = own(seen, set_bytes), own(allowed, set_bytes)
    take_turn()
    for i in range(EACH):
        token = first + i * THREADS
        if token < size:
            logit = logits[token]
            if penalty != ONE and is_in(seen, token):
                logit = logit * penalty if logit < ZERO else logit / penalty
            if is_masked != 0 and not is_in(allowed, token):
                logit = MINUS_INFINITY
            adjusted[token] = logit


@cuda.jit
def reduce_slices(logits: Floats, size: int, bests: Floats, tokens: Floats, totals: Floats) -> None:
    """Each slice's best logit, the first token that has it, and its sum of exp(logit - best)."""
    thread, block = cuda.threadIdx.x, cuda.blockIdx.x
    by_warp, mine = cuda.shared.array(WARPS, float32), cuda.local.array(EACH, float32)
    slices = cuda.gridDim.x
    logits, bests, tokens, totals = (
        own(logits, size),
        own(bests, slices),
        own(tokens, slices),
        own(totals, slices),
    )
    take_turn()
    first, best, winner = block * SLICE + thread * EACH, LOWEST, size
    for i in range(EACH):
        mine[i] = logits[first + i] if first + i < size else MINUS_INFINITY
        if mine[i] > best:
            best, winner = mine[i], first + i
    slice_best, total = block_max(best, thread, by_warp), ZERO
    for i in range(EACH):
        total += exp(mine[i] - slice_best)  # a NaN or an infinity spoils this sum, and so is noticed
    total = block_sum(total, thread, by_warp)
    token = -block_max(-float32(winner if best == slice_best else size), thread, by_warp)
    if thread == 0:
        bests[block], tokens[block], totals[block] = slice_best, token, total


@cuda.jit
def argmax(
    bests: Floats,
    tokens: Floats,
    totals: Floats,
    slices: int,
    state: Floats,
    ranks: Integers,
    answers: Floats,
) -> None:
    """One block joins the slices. That is all that greedy decoding needs."""
    thread = cuda.threadIdx.x
    by_warp = cuda.shared.array(WARPS, float32)
    bests, tokens, totals = own(bests, slices), own(tokens, slices), own(totals, slices)
    state, ranks, answer = own(state, 3), own(ranks, 2), own(answers, 2)
    take_turn()
    best, total, token = LOWEST, ZERO, -LOWEST
    for i in range(thread, slices, THREADS):
        best = max(best, bests[i])
    best = block_max(best, thread, by_warp)
    for i in range(thread, slices, THREADS):
        total += totals[i] * exp(bests[i] - best)
        if bests[i] == best:
            token = min(token, tokens[i])
    total, token = block_sum(total, thread, by_warp), -block_max(-token, thread, by_warp)
    if thread == 0:
        answer[TOKEN], answer[PROBABILITY], state[BEST], state[TOTAL] = token, ONE / total, best, total
        ranks[CUT] = ranks[GUESS] = 0


@cuda.jit
def histogram(
    logits: Floats, size: int, rule: int, shift: int, settings: Floats, state: Floats, ranks: Integers,
    histograms: Floats,
) -> None:  # fmt: skip
    """Bin this slice's tokens by the 8 bits that follow the guess.

    Top-k counts them, and top-p adds up their odds. Tokens that rank below the first bin are left out, and
    those above the last bin are added to it.
    """
    thread, block = cuda.threadIdx.x, cuda.blockIdx.x
    by_warp = cuda.shared.array(WARPS, float32)
    high = cuda.shared.array(THREADS, int32)
    low = cuda.shared.array(THREADS, int32)
    logits, histograms = own(logits, size), own(histograms, cuda.gridDim.x * THREADS)
    state, ranks = own(state, 3), own(ranks, 2)
    high[thread], low[thread] = 0, 0
    take_turn()
    cuda.syncthreads()
    above = ZERO
    for i in range(EACH):
        token = block * SLICE + i * THREADS + thread
        if token < size:
            logit = logits[token]
            amount = ONE if rule == TOP_K else odds(logit, settings, state, ranks)
            digit = (rank(logit) - ranks[GUESS]) >> shift
            if digit >= THREADS:
                above += amount
            elif digit >= 0 and amount > ZERO:
                scaled = min(amount, ONE) * FIXED_ONE
                whole = int32(scaled)
                cuda.atomic.add(high, digit, whole)
                cuda.atomic.add(low, digit, int32((scaled - float32(whole)) * FIXED_ONE))
    cuda.syncthreads()
    above = block_sum(above, thread, by_warp)
    in_bin = (float32(high[thread]) + float32(low[thread]) / FIXED_ONE) / FIXED_ONE
    histograms[block * THREADS + thread] = in_bin + above if thread == THREADS - 1 else in_bin


@cuda.jit
def choose_cut(
    histograms: Floats, slices: int, rule: int, shift: int, settings: Floats, state: Floats, ranks: Integers
) -> None:
    """One block: thread `t` finds how much a cut at bin `t` keeps. The highest that keeps enough is taken."""
    thread = cuda.threadIdx.x
    by_warp = cuda.shared.array(WARPS, float32)
    bins = cuda.shared.array(THREADS, float32, ALIGNED)
    histograms, state, ranks = own(histograms, slices * THREADS), own(state, 3), own(ranks, 2)
    take_turn()
    in_bin = ZERO
    for batch in range((slices + BATCH - 1) // BATCH):
        for i in range(BATCH):
            amount = histograms[min(batch * BATCH + i, slices - 1) * THREADS + thread]
            in_bin += amount if batch * BATCH + i < slices else ZERO
    bins[thread] = in_bin
    cuda.syncthreads()
    total = ZERO
    for batch in range(BATCHES):
        for i in range(BATCH):
            amount = bins[batch * BATCH + i]
            total += amount if batch * BATCH + i >= thread else ZERO
    if thread == 0 and shift == 24:  # the very first cut keeps everything
        state[GOAL] = settings[TOP_K] if rule == TOP_K else settings[TOP_P] * total
    cuda.syncthreads()
    digit = block_max(float32(thread) if total >= state[GOAL] and total > ZERO else ZERO, thread, by_warp)
    if thread == 0:
        ranks[GUESS] += int64(digit) << shift
        if shift == 0:
            ranks[CUT], ranks[GUESS] = max(ranks[CUT], ranks[GUESS]), 0


@cuda.jit
def add_odds(
    logits: Floats, size: int, settings: Floats, state: Floats, ranks: Integers, totals: Floats
) -> None:
    """Each slice's share of the odds that are left."""
    thread, block = cuda.threadIdx.x, cuda.blockIdx.x
    by_warp = cuda.shared.array(WARPS, float32)
    logits, totals, state, ranks = (
        own(logits, size),
        own(totals, cuda.gridDim.x),
        own(state, 3),
        own(ranks, 2),
    )
    take_turn()
    total = ZERO
    for i in range(EACH):
        total += final_odds(logits, block * SLICE + thread * EACH + i, size, settings, state, ranks)
    total = block_sum(total, thread, by_warp)
    if thread == 0:
        totals[block] = total


@device
def land(shares: Floats, first: int, stop: int, distance: Any) -> tuple[int, Any]:
    """Lay the shares end to end: the one that lies at `distance`, and how far into it that is."""
    chosen, into, passed, i = first, ZERO, ZERO, first
    while i < stop:
        if (shares[i] > ZERO) & (passed <= distance):  # if rounding takes us past the end, the last one stays
            chosen, into = i, distance - passed
        passed, i = passed + shares[i], i + 1
    return chosen, into


@cuda.jit
def draw(
    logits: Floats, size: int, totals: Floats, slices: int, settings: Floats, state: Floats, ranks: Integers,
    draws: Floats, answers: Floats,
) -> None:  # fmt: skip
    """One block: find the slice that the draw lands in, then the thread, then the token."""
    thread = cuda.threadIdx.x
    by_warp = cuda.shared.array(WARPS, float32)
    by_thread = cuda.shared.array(THREADS, float32)
    by_token = cuda.shared.array(SLICE, float32)
    logits, totals, state, ranks = own(logits, size), own(totals, slices), own(state, 3), own(ranks, 2)
    fraction, answer = draws[cuda.blockIdx.y], own(answers, 2)
    take_turn()
    total = ZERO
    for i in range(thread, slices, THREADS):
        total += totals[i]
    block, distance = land(totals, 0, slices, fraction * block_sum(total, thread, by_warp))
    by_thread[thread] = ZERO
    for i in range(thread * EACH, (thread + 1) * EACH):
        by_token[i] = final_odds(logits, block * SLICE + i, size, settings, state, ranks)
        by_thread[thread] += by_token[i]
    cuda.syncthreads()
    if thread == 0:
        owner, distance = land(by_thread, 0, THREADS, distance)
        token = block * SLICE + land(by_token, owner * EACH, (owner + 1) * EACH, distance)[0]
        answer[TOKEN], answer[PROBABILITY] = float32(token), exp(logits[token] - state[BEST]) / state[TOTAL]


@cuda.jit
def own_probability(logits: Floats, size: int, state: Floats, answers: Floats) -> None:
    """One thread: the model's own probability for a token that was chosen from adjusted logits."""
    logits, state, answer = own(logits, size), own(state, 3), own(answers, 2)
    take_turn()
    if answer[PROBABILITY] < -LOWEST:  # NaN or infinity means that there is no token, and must reach the host
        answer[PROBABILITY] = exp(logits[int64(answer[TOKEN])] - state[BEST]) / state[TOTAL]
