"""The kernels of lesson 12 in which a block's threads add up a sum together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from llamalab.course.exercise import Exercise, Function
from llamalab.course.kernel_checks import result
from llamalab.course.lessons.kernel_maps import ONE_THREAD
from llamalab.kernel_runner.effort import Effort

if TYPE_CHECKING:  # the process that runs a kernel supplies it
    from numba import cuda

RACE = (
    "Your kernel has a data race. In every round, put `cuda.syncthreads()` between one thread's write "
    "and another thread's read. Let only one thread write to `out`."
)
JUNK = (
    "Your sum is `nan`, the value that shared memory and `out` start with in the simulator. "
    "Write to each place before you read it or add to it, and make sure that one thread writes the result."
)
SKIPPED_BARRIER = (
    "Some threads skip a barrier, which can hang a GPU. Keep `cuda.syncthreads()` out of any `if`, "
    "and let no thread return early."
)


def tree_sum(x: np.ndarray, out: np.ndarray) -> None:
    shared = cuda.shared.array(64, np.float32)
    thread = cuda.threadIdx.x
    shared[thread] = x[thread]
    cuda.syncthreads()
    for step in (32, 16, 8, 4, 2, 1):
        if thread < step:
            shared[thread] += shared[thread + step]
        cuda.syncthreads()  # outside the `if`: every thread must reach it
    if thread == 0:
        out[0] = shared[0]


def _wrong_tree(
    *, waits: int = 64, inside: bool = False, first: int = 32, last: int = 1, alone: bool = False,
    clear: bool = True,
) -> Function:  # fmt: skip
    """`tree_sum`, with one of its rules open to change."""

    def kernel(x: np.ndarray, out: np.ndarray) -> None:
        shared, thread = cuda.shared.array(64, np.float32), cuda.threadIdx.x
        shared[thread] = x[thread] if clear else shared[thread] + x[thread]
        for step in (32, 16, 8, 4, 2, 1):
            if thread < (2 * step if inside else waits):
                cuda.syncthreads()
            for i in range(0 if alone else thread, 64 * (thread == 0) if alone else thread + 1):
                if i < step and last <= step <= first:
                    shared[i] += shared[i + step]
        if thread == 0:
            out[0] = shared[0]

    return kernel


TREE_SUM = Exercise(
    solution=tree_sum,
    starter='''
def tree_sum(x, out):
    """One block of 64 threads adds up x in six rounds, and writes the sum to out[0].

    x: (64,)
    out: (1,)
    """
    raise NotImplementedError
''',
    hints=[
        "Begin as `reverse` does: each thread copies its number to shared memory, and waits at a barrier.",
        "Loop with `for step in (32, 16, 8, 4, 2, 1)`. If `thread < step`, add `shared[thread + step]` "
        "to `shared[thread]`.",
        "End each round with a barrier, outside the `if`. At the end, thread 0 alone writes `out[0]`.",
    ],
    cases=[
        (np.arange(1, 65, dtype=np.float32),),
        (np.arange(64, dtype=np.float32) ** 2 % 11 / 4 - 3,),
        (np.full(64, 2049, np.float32),),  # F16 would round it
    ],
    observe=lambda kernel, x: result(kernel, 1, 64, [x], 1, Effort(numbers=8, shared=16, turns=16)),
    observed="filled `out` with",
    mistakes={
        _wrong_tree(waits=0): RACE,
        _wrong_tree(inside=True): SKIPPED_BARRIER,
        _wrong_tree(clear=False): JUNK,
        _wrong_tree(first=16): "The upper 32 numbers were never added in. The first step is 32.",
        _wrong_tree(last=2): "You stopped one round early. The last step is 1.",
        _wrong_tree(alone=True): (
            "Your additions happen one after another. In each round, `step` threads should do one each."
        ),
    },
)


def sum_squares(x: np.ndarray, out: np.ndarray) -> None:
    shared = cuda.shared.array(64, np.float32)
    row, thread = cuda.blockIdx.x, cuda.threadIdx.x
    total = np.float32(0)
    for i in range(thread, x.shape[1], 64):
        total += x[row, i] * x[row, i]
    shared[thread] = total
    cuda.syncthreads()
    step = 32
    while step > 0:
        if thread < step:
            shared[thread] += shared[thread + step]
        cuda.syncthreads()  # outside the `if`: every thread must reach it
        step //= 2
    if thread == 0:
        out[row] = shared[0]


def _wrong_sum(
    *, waits: int = 64, inside: bool = False, turns: int = 99, power: int = 2, first: int = 32, last: int = 1,
    busy: int = 64, clear: bool = True,
) -> Function:  # fmt: skip
    """`sum_squares`, with one of its rules open to change."""

    def kernel(x: np.ndarray, out: np.ndarray) -> None:
        shared = cuda.shared.array(64, np.float32)
        row, thread = cuda.blockIdx.x, cuda.threadIdx.x
        if clear:
            shared[thread] = 0
        for i in range(thread, min(x.shape[1], 64 * turns) * (thread < busy), busy):
            shared[thread] += x[row, i] ** power
        for level in range(6):
            step = 32 >> level
            if thread < (2 * step if inside else waits):
                cuda.syncthreads()
            if thread < step and last <= step <= first:
                shared[thread] += shared[thread + step]
        if thread == 0:
            out[row] = shared[0]

    return kernel


def _sum_cases() -> Iterator[tuple[np.ndarray]]:
    yield (np.array([[1, 2, 3]], np.float32),)
    yield (np.random.default_rng(12).standard_normal((2, 150), np.float32),)


SUM_SQUARES = Exercise(
    solution=sum_squares,
    starter='''
def sum_squares(x, out):
    """Each block of 64 threads writes the sum of one row's squares to out[row].

    x: (rows, width)
    out: (rows,)
    """
    raise NotImplementedError
''',
    hints=[
        "Begin with `shared = cuda.shared.array(64, np.float32)`. Your row is `cuda.blockIdx.x`, and "
        "`for i in range(cuda.threadIdx.x, x.shape[1], 64)` visits this thread's numbers.",
        "Put this thread's sum in `shared[thread]`, even if it is 0, and then call `cuda.syncthreads()`.",
        "For `step` = 32, 16, ... 1: `if thread < step`, add `shared[thread + step]` to `shared[thread]`; "
        "then all 64 call `cuda.syncthreads()`. At the end, thread 0 alone writes `out[row]`.",
    ],
    cases=_sum_cases,
    observe=lambda kernel, x: result(kernel, len(x), 64, [x], len(x), Effort(numbers=32, shared=64)),
    observed="filled `out` with",
    mistakes={
        _wrong_sum(waits=0): RACE,
        _wrong_sum(inside=True): SKIPPED_BARRIER,
        _wrong_sum(clear=False): JUNK,
        _wrong_sum(busy=1): ONE_THREAD + "Each of the 64 should add up its own part of the row.",
        _wrong_sum(turns=1): "A row can be longer than the block. Each thread takes every 64th number.",
        _wrong_sum(power=1): "That is the sum of the numbers. Square each one first.",
        _wrong_sum(first=16): "The upper 32 sums were never added in. The first step is 32.",
        _wrong_sum(last=2): "You stopped one round early. The last step is 1.",
    },
)
