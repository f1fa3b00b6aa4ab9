"""Lesson 12, Kernels on the GPU: seven puzzles, which end in these two matvecs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from llamalab.course.exercise import Exercise, Function
from llamalab.course.kernel_checks import result
from llamalab.course.lessons.kernel_maps import (
    ADD_BIAS,
    NO_GRID,
    NO_GUARD,
    ONE_THREAD,
    ROPE_KERNEL,
    TIMES_TEN,
    grid_for,
)
from llamalab.course.lessons.kernel_sums import JUNK, RACE, SKIPPED_BARRIER, SUM_SQUARES, TREE_SUM
from llamalab.kernel_runner.effort import Effort

if TYPE_CHECKING:  # the process that runs a kernel supplies it
    from numba import cuda


def row_matvec(weight: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    row = cuda.grid(1)
    if row < len(out):
        total = np.float32(0)
        for i in range(len(x)):
            total += weight[row, i] * x[i]
        out[row] = total


def _wrong_rows(
    *, guard: bool = True, grid: bool = True, clear: bool = True, add: bool = True, alone: bool = False
) -> Function:
    """`row_matvec`, with one of its rules open to change."""

    def kernel(weight: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
        mine = cuda.grid(1) if grid else cuda.threadIdx.x
        for row in range(0 if alone else mine, len(out) * (mine == 0) if alone else mine + 1):
            if row < len(out) or not guard:
                total = np.float32(0) if clear else out[row]
                for i in range(len(x)):
                    total = total * add + weight[row, i] * x[i]
                out[row] = total

    return kernel


def _matvec_cases(*shapes: tuple[int, int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Whole numbers, so that no order of adding rounds."""
    yield np.array([[1, 2, 3], [4, 5, 6]], np.float32), np.array([1, 0, 10], np.float32)
    random = np.random.default_rng(12)
    for rows, width in shapes:
        numbers = random.integers(1, 10, (rows + 1, width)).astype(np.float32)
        yield numbers[:-1], numbers[-1]


ROW_MATVEC = Exercise(
    solution=row_matvec,
    starter='''
def row_matvec(weight, x, out):
    """Each thread computes one number of out = weight @ x.

    weight: (rows, width)
    x: (width,)
    out: (rows,)
    """
    raise NotImplementedError
''',
    hints=[
        "Start with `row = cuda.grid(1)` and a guard. The thread then needs one loop, over that row.",
        "Add up `weight[row, i] * x[i]` in a variable, and write `out[row]` once, at the end.",
    ],
    cases=lambda: _matvec_cases((4, 2), (6, 5), (9, 2)),
    observe=lambda kernel, weight, x: result(
        kernel, *grid_for(len(weight)), [weight, x], len(weight), Effort(numbers=len(x))
    ),
    observed="filled `out` with",
    mistakes={
        _wrong_rows(guard=False): NO_GUARD,
        _wrong_rows(grid=False): NO_GRID,
        _wrong_rows(clear=False): "You added to `out`, which starts full of `nan`. Start your sum from 0.",
        _wrong_rows(add=False): "Only the last product counted. Add to the sum with `+=`.",
        _wrong_rows(alone=True): ONE_THREAD + "Remove the loop over the rows: each thread has one row.",
    },
)


def warp_matvec(weight: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    shared = cuda.shared.array(32, np.float32)
    row, lane = cuda.blockIdx.x, cuda.threadIdx.x
    total = np.float32(0)
    for i in range(lane, len(x), 32):  # neighbouring lanes read neighbouring weights
        total += weight[row, i] * x[i]
    shared[lane] = total
    cuda.syncthreads()
    for step in (16, 8, 4, 2, 1):
        if lane < step:
            shared[lane] += shared[lane + step]
        cuda.syncthreads()
    if lane == 0:
        out[row] = shared[0]


def _wrong_warp(
    *, waits: int = 32, inside: bool = False, turns: int = 99, first: int = 16, busy: int = 32,
    own_x: bool = False, clear: bool = True, stretch: bool = False,
) -> Function:  # fmt: skip
    """`warp_matvec`, with one of its rules open to change."""

    def kernel(weight: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
        shared = cuda.shared.array(32, np.float32)
        row, lane = cuda.blockIdx.x, cuda.threadIdx.x
        if clear:
            shared[lane] = 0
        begin, end, stride = lane, min(len(x), 32 * turns) * (lane < busy), busy
        if stretch:
            begin, end, stride = lane * len(x) // 32, (lane + 1) * len(x) // 32, 1
        for i in range(begin, end, stride):
            shared[lane] += weight[row, i] * x[lane if own_x else i]
        for step in (first, 8, 4, 2, 1):
            if lane < (2 * step if inside else waits):
                cuda.syncthreads()
            if lane < step:
                shared[lane] += shared[lane + step]
        if lane == 0:
            out[row] = shared[0]

    return kernel


WARP_MATVEC = Exercise(
    solution=warp_matvec,
    starter='''
def warp_matvec(weight, x, out):
    """Each block of 32 threads computes one number of out = weight @ x.

    weight: (rows, width)
    x: (width,)
    out: (rows,)
    """
    raise NotImplementedError
''',
    hints=[
        "Start from your `sum_squares`. Use 32 threads instead of 64, and change what is multiplied.",
        "Each thread adds up `weight[row, i] * x[i]`, `for i in range(cuda.threadIdx.x, len(x), 32)`.",
        "The tree has five rounds now: `step` = 16, 8, 4, 2, 1.",
    ],
    cases=lambda: _matvec_cases((3, 100)),
    observe=lambda kernel, weight, x: result(  # 32 neighbouring floats lie in four sectors, or across five
        kernel, len(weight), 32, [weight, x], len(weight), Effort(numbers=16, shared=32, sectors=5)
    ),
    observed="filled `out` with",
    mistakes={
        _wrong_warp(waits=0): RACE,
        _wrong_warp(inside=True): SKIPPED_BARRIER,
        _wrong_warp(clear=False): JUNK,
        _wrong_warp(stretch=True): (
            "Your loads are not coalesced: neighbouring threads read weights that are far apart. "
            "Lane 0 should take weights 0, 32, 64, ..., and lane 1 weights 1, 33, 65, ..."
        ),
        _wrong_warp(first=32): "An index is out of bounds. With 32 threads, the tree's first step is 16.",
        _wrong_warp(turns=1): "A row can be longer than the block. Each thread takes every 32nd weight.",
        _wrong_warp(own_x=True): "Multiply `weight[row, i]` by `x[i]`, and not by `x[lane]`.",
        _wrong_warp(busy=1): ONE_THREAD + "Each of the 32 should take its own part of the row.",
    },
)

EXERCISES = [TIMES_TEN, ADD_BIAS, ROPE_KERNEL, TREE_SUM, SUM_SQUARES, ROW_MATVEC, WARP_MATVEC]
