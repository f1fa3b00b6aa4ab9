"""Lesson 11, The speed limit: tokens per second from bytes, and a matvec that Numba can compile."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function


def speed_limit(bandwidth: float, weight_bytes: int, cache_bytes_per_token: int, seen: int) -> float:
    return bandwidth / (weight_bytes + seen * cache_bytes_per_token)


SPEED_LIMIT = Exercise(
    solution=speed_limit,
    starter='''
def speed_limit(bandwidth, weight_bytes, cache_bytes_per_token, seen):
    """Bytes per second, two sizes in bytes, and the tokens so far -> the most tokens per second."""
    raise NotImplementedError
''',
    hints=[
        "Count the bytes that one new token reads: all the weights, and the cache of each token so far.",
        "Bytes per second, divided by bytes per token, is tokens per second.",
    ],
    cases=lambda: [(1000, 100, 10, 0), (1000, 100, 10, 15), (2e12, 16 * 10**9, 262_144, 100_000)],
    mistakes={
        lambda *given: 1 / speed_limit(*given): "That is seconds for each token. Turn the fraction over.",
        lambda *given: given[0] / given[1]: "Attention reads the whole KV cache too.",
        lambda *given: given[0] / (given[1] + given[2]): (
            "A new token reads the keys and values of every token so far, and not of just one."
        ),
        lambda *given: given[0] / (given[1] + 2 * given[2] * given[3]): (
            "`cache_bytes_per_token` already counts both the keys and the values."
        ),
        lambda *given: given[0] / (given[1] + given[2] * (given[3] + 1)): (
            "That is one token too many. The cache holds just `seen` tokens."
        ),
        lambda *given: int(speed_limit(*given)): "Use `/`, since `//` rounds down.",
    },
)


def q8_matvec(scales: np.ndarray, numbers: np.ndarray, x: np.ndarray) -> np.ndarray:
    rows, blocks, size = numbers.shape
    out = np.empty(rows, np.float32)
    for row in range(rows):
        total = np.float32(0)  # a plain 0.0 would make every sum a float64
        for block in range(blocks):
            partial_sum = np.float32(0)
            for i in range(size):
                partial_sum += numbers[row, block, i] * x[block, i]
            total += scales[row, block] * partial_sum  # one scale serves all 32
        out[row] = total
    return out


def _wrong_matvec(scales: np.ndarray, numbers: np.ndarray, x: np.ndarray, *, mistake: str) -> np.ndarray:
    pieces = x[0] if mistake == "start of x" else x
    sums = (numbers * pieces).sum(axis=2)
    sums = sums.cumsum(axis=1) if mistake == "block's sum" else sums
    sums = sums * {"no scale": 1, "first scale": scales[:, :1]}.get(mistake, scales)
    out = sums[:, -1] if mistake == "last block" else sums.sum(axis=1)
    out = out.astype(np.float64 if mistake == "float64" else np.float32)
    return out.cumsum() if mistake == "row's sum" else out


class NotCompiled(LlamalabError):
    pass


class NotCleared(LlamalabError):
    pass


class WrongType(LlamalabError):
    pass


class _OneAtATime(np.ndarray):
    """An array whose numbers may be read, and that takes no part in whole-array arithmetic."""

    def __array_ufunc__(self, *_: Any, **__: Any) -> Any:
        raise NotCompiled("Write the loops out, all three. Whole-array operations store weights on the way")


@lru_cache(4)
def _compiled(function: Function) -> Function:
    import numba

    return numba.njit(function)


def _run_and_compile(function: Function, *arguments: np.ndarray) -> Any:
    """Python goes first, since compiled code checks no index, and a wrong one could end the process."""
    if hasattr(function, "py_func"):
        raise NotCompiled("Leave off the decorator. The lesson compiles your function in two ways")
    # This array is freed at once, and NumPy reuses its memory for the next `np.empty` of the same size.
    # So an answer that adds to such an array, without clearing it, returns NaN.
    np.full(len(arguments[0]), np.nan, np.float32)
    result = function(*arguments)
    if result is not None and (kind := np.asarray(result).dtype) != np.float32:
        raise WrongType(f"The result is {kind}, and should be float32")
    if result is not None and np.isnan(result).any():
        raise NotCleared("It adds to the leftover numbers in `np.empty`. Start from `np.zeros`")
    if function is q8_matvec or isinstance(function, partial):  # the course's own
        return result
    from numba.core.errors import NumbaError

    try:
        result = _compiled(function)(*arguments)
    except NumbaError as error:
        lines = [line for line in re.sub(r"\x1b\[\d*m", "", str(error)).splitlines() if line.strip()]
        cause = " ".join(lines[1:3] or lines)[:200]
        raise NotCompiled(
            f"It runs, but Numba cannot compile it. Keep to loops and numbers. {cause}"
        ) from None
    scales, numbers, x = arguments
    function(scales, numbers.view(_OneAtATime), x)
    return result


def _matvec_cases() -> Iterator[tuple[np.ndarray, ...]]:
    yield np.full((1, 1), 0.5, np.float32), np.full((1, 1, 32), 3, np.int8), np.ones((1, 32), np.float32)
    random = np.random.default_rng(11)
    for rows, blocks in ((1, 2), (4, 3)):  # whole numbers and eighths, so that no order of adding rounds
        scales = random.permutation(np.arange(1, 13, dtype=np.float32))[: rows * blocks] / 8
        numbers = random.integers(-127, 128, (rows, blocks, 32), np.int8)
        x = random.integers(-9, 10, (blocks, 32)).astype(np.float32) / 8
        yield scales.reshape(rows, blocks), numbers, x


Q8_MATVEC = Exercise(
    solution=q8_matvec,
    starter='''
def q8_matvec(scales, numbers, x):
    """scales: (rows, blocks); numbers: int8 (rows, blocks, 32); x: (blocks, 32) -> float32 (rows,)."""
    raise NotImplementedError
''',
    hints=[
        "Make `out = np.zeros(rows, np.float32)`. Then three loops: over rows, blocks, and the 32 numbers.",
        "`numbers[row, block, i]` goes with `x[block, i]`.",
        "Add up a block's 32 products, multiply that by `scales[row, block]`, and add it to the row's total.",
    ],
    cases=_matvec_cases,
    observe=_run_and_compile,
    mistakes={
        partial(_wrong_matvec, mistake=mistake): hint
        for mistake, hint in {
            "float64": "NumPy's arrays are float64 unless you ask. Make yours `np.zeros(rows, np.float32)`.",
            "no scale": "You left out the scales. A weight is its block's scale times its number.",
            "first scale": "Each block has a scale of its own: `scales[row, block]`.",
            "start of x": "Every block met the first 32 values of x. It needs `x[block, i]`.",
            "block's sum": "Start each block's sum from 0, or the earlier blocks are counted again.",
            "last block": "Only the last block counted. Add to the row's total with `+=`.",
            "row's sum": "Start each row's total from 0. Yours carries on from the row before.",
        }.items()
    },
)

EXERCISES = [SPEED_LIMIT, Q8_MATVEC]
