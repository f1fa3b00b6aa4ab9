"""Score a text on the card, so that a few numbers for each token cross the bus, and not all its logits.

The results are those of backends/scores.py. Each kernel has a block for each row of the logits.
"""

import math
from typing import Any

from numba import cuda
from numpy import float32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import WARP, Floats, Integers, exp, from_index
from llamalab.backends.cuda.kernels.common import LOWEST, MINUS_INFINITY, ZERO, block_max, block_sum
from llamalab.backends.cuda.ptx import device

LOG_PROB, BEST, LOG_TOTAL, SCORE_COLUMNS = range(4)  # a row of `score`'s result
INFINITY = float32("inf")
SMALL = float32(0.1)  # a log-ratio below which `kl_term` uses a series


@device
def normaliser(row: Floats, size: int, by_warp: Floats) -> tuple[Any, Any]:
    """The best logit, and log(sum(exp(logit - best))). A NaN or an infinity makes the second not finite."""
    thread, best, total = cuda.threadIdx.x, LOWEST, ZERO
    for token in range(thread, size, cuda.blockDim.x):
        best = max(best, row[token])
    best = block_max(best, thread, by_warp)
    for token in range(thread, size, cuda.blockDim.x):
        total += exp(row[token] - best)
    total = block_sum(total, thread, by_warp)
    return best, float32(math.log(total)) if total > ZERO else INFINITY


@specialised
def score(warps: int) -> Any:
    @cuda.jit
    def score(logits: Floats, size: int, targets: Integers, out: Floats) -> None:
        thread, index, by_warp = cuda.threadIdx.x, cuda.blockIdx.x, cuda.shared.array(warps, float32)
        row, answer = from_index(logits, index * size), from_index(out, index * SCORE_COLUMNS)
        best, log_total = normaliser(row, size, by_warp)
        first = size
        for token in range(thread, size, warps * WARP):
            if row[token] == best:
                first = min(first, token)
        winner = -block_max(-float32(first), thread, by_warp)  # a float32 holds any id below 16 million
        if thread == 0:
            answer[LOG_PROB] = row[targets[index]] - best - log_total
            answer[BEST], answer[LOG_TOTAL] = winner, log_total

    return score


@device
def kl_term(log_p: Any, log_q: Any) -> Any:
    """One token's p * log(p / q) + q - p.

    Both p and q sum to 1, so adding q - p leaves the sum as it is. But no term is negative then, so nothing
    cancels, and float32 is enough for two models that are very close.
    """
    p, q = exp(log_p), exp(log_q)
    if log_p == MINUS_INFINITY or (p == ZERO and log_q > MINUS_INFINITY):
        return q
    if log_q == MINUS_INFINITY:
        return INFINITY
    r = log_p - log_q
    if abs(r) < SMALL:  # the term is p * (exp(-r) - 1 + r), and this is its Taylor series
        return (
            p * r * r * (float32(1 / 2) - r * (float32(1 / 6) - r * (float32(1 / 24) - r * float32(1 / 120))))
        )
    return p * r + q - p


@specialised
def kl_divergence(warps: int) -> Any:
    @cuda.jit
    def kl_divergence(reference: Floats, other: Floats, size: int, out: Floats) -> None:
        thread, index, by_warp = cuda.threadIdx.x, cuda.blockIdx.x, cuda.shared.array(warps, float32)
        ours, theirs = from_index(reference, index * size), from_index(other, index * size)
        our_best, our_log_total = normaliser(ours, size, by_warp)
        their_best, their_log_total = normaliser(theirs, size, by_warp)
        total = ZERO
        for token in range(thread, size, warps * WARP):
            log_p = ours[token] - our_best - our_log_total
            total += kl_term(log_p, theirs[token] - their_best - their_log_total)
        total = block_sum(total, thread, by_warp)
        if thread == 0:
            out[index] = total

    return kl_divergence
