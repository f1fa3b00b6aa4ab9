"""A mixture of experts: the router's plain kernels. `expert_matmul` is in the three matrix kernels."""

from typing import Any

from numba import cuda
from numpy import int32, int64, uint32

from llamalab.backends.cuda.hardware import Floats, Integers, exp
from llamalab.backends.cuda.kernels.common import LOWEST, ZERO, rank
from llamalab.backends.cuda.ptx import device


@cuda.jit
def top_k(scores: Floats, experts: int, k: int, out: Integers, size: int) -> None:
    """A thread for each score. Its place in the order is the number of scores that beat it."""
    i = cuda.grid(1)
    if i < size:
        token, expert, own, place = i // experts, i % experts, rank(scores[i]), 0
        for other in range(experts):
            theirs = rank(scores[token * experts + other])
            place += (theirs > own) | ((theirs == own) & (other < expert))
        if place < k:
            out[token * k + place] = expert


@cuda.jit
def expert_shares(scores: Floats, chosen: Integers, experts: int, k: int, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        token, best, total = i // k, LOWEST, ZERO
        for j in range(token * k, token * k + k):
            best = max(best, scores[token * experts + chosen[j]])
        for j in range(token * k, token * k + k):
            total += exp(scores[token * experts + chosen[j]] - best)
        out[i] = exp(scores[token * experts + chosen[i]] - best) / total


@cuda.jit
def group_by_expert(count: Integers, k: int, chosen: Integers, counts: Integers, groups: Any) -> None:
    """A block for each expert lists the choices that name it, in its row of `groups`.

    `groups` is that array and the length of a row. The choices come in any order, which changes no result:
    each is multiplied on its own.
    """
    expert, found = cuda.blockIdx.x, cuda.shared.array(1, int32)
    if cuda.threadIdx.x == 0:
        found[0] = 0
    cuda.syncthreads()
    for choice in range(cuda.threadIdx.x, count[0] * k, cuda.blockDim.x):
        if chosen[choice] == expert:
            groups[0][expert * groups[1] + cuda.atomic.add(found, 0, 1)] = choice
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        counts[expert] = found[0]


@device
def group_member(groups: Any, expert: int, index: int, sharing: int) -> tuple[Any, Any]:
    """The row of the result, and the row of x, for an expert's `index`-th token. With no groups, `index`."""
    if groups is not None:
        row = groups[0][expert * groups[1] + index]
        return row, int64(uint32(row) // uint32(sharing))
    return index, index


@cuda.jit
def expert_mix(shares: Floats, outputs: Floats, k: int, dim: int, out: Floats, size: int) -> None:
    i = cuda.grid(1)
    if i < size:
        token, total = i // dim, ZERO
        for j in range(token * k, token * k + k):
            total += shares[j] * outputs[j * dim + i % dim]
        out[i] = total
