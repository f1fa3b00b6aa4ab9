"""A LoRA's two thin products, for a few tokens. Both are so small that only their latency counts.

`low_rank` computes `x @ A.T`. The product of that with B has no launch of its own: the kernel of the layer's
main matrix calls `correction` (see projection.py). A and B are plain arrays of float32.
"""

from typing import Any

from numba import cuda
from numpy import float32

from llamalab._integers import ceil_div
from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    WARP,
    Floats,
    inverse_root,
    launch_dependents,
    wait_for_dependencies,
)
from llamalab.backends.cuda.kernels.common import ZERO, add_dot, choose, dot, load_quad, natural, warp_sum
from llamalab.backends.cuda.ptx import device


@device
def correction(lows: Floats, b: Floats, token: int, row: int, rank: int, member: int, team: int) -> Any:
    """One value of `lows @ b.T`, or one `member`'s share of it, if a `team` of threads computes it."""
    total = ZERO
    for turn in range((rank + 4 * team - 1) // (4 * team)):
        column = 4 * (turn * team + member)
        if column < rank:
            total = add_dot(total, load_quad(b, row, column, rank), load_quad(lows, token, column, rank))
    return total


@specialised
def low_rank(inputs: int, rank: int, threads: int) -> Any:
    """A block computes one value. matvec.py would leave all of A to a single multiprocessor."""
    quads, warps, per_input = ceil_div(inputs, 4), threads // WARP, float32(1 / inputs)
    turns = ceil_div(quads, threads)

    @cuda.jit
    def low_rank(xs: Floats, norm: Floats, eps: float, matrices: Any, outs: Any) -> None:
        """The grid is (rank, tokens, matrices). `norm` may be None."""
        thread, row, token = natural(cuda.threadIdx.x), cuda.blockIdx.x, cuda.blockIdx.y
        weights, by_warp = cuda.local.array((turns, 4), float32), cuda.shared.array((2, warps), float32)
        launch_dependents()
        for turn in range(turns):
            quad = min(turn * threads + thread, quads - 1)
            own = load_quad(choose(matrices, cuda.blockIdx.z), row, 4 * quad, inputs)
            if norm is not None:
                w = load_quad(norm, 0, 4 * quad, inputs)
                own = own[0] * w[0], own[1] * w[1], own[2] * w[2], own[3] * w[3]
            for i in range(4):
                weights[turn, i] = own[i]
        wait_for_dependencies()

        total = squares = ZERO
        for turn in range(turns):
            if turn * threads + thread < quads:
                x = load_quad(xs, token, 4 * (turn * threads + thread), inputs)
                total, squares = add_dot(total, x, weights[turn]), squares + dot(x, x)
        total, squares = warp_sum(total), warp_sum(squares)
        if thread % WARP == 0:
            by_warp[0, thread // WARP], by_warp[1, thread // WARP] = total, squares
        cuda.syncthreads()
        if thread == 0:
            for warp in range(1, warps):
                total, squares = total + by_warp[0, warp], squares + by_warp[1, warp]
            if norm is not None:
                total *= inverse_root(squares * per_input + eps)
            choose(outs, cuda.blockIdx.z)[token * rank + row] = total

    return low_rank
