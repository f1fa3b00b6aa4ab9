"""The kernels of lesson 12 whose threads work alone: one for each number, cell or pair."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from llamalab._integers import ceil_div
from llamalab.course.exercise import Exercise, Function
from llamalab.course.kernel_checks import result
from llamalab.kernel_runner.effort import Effort

if TYPE_CHECKING:  # the process that runs a kernel supplies it
    from numba import cuda

NO_GUARD = "The last block has more threads than there is work. Add an `if`, so that those do nothing."
NO_GRID = "Two threads wrote to one place. `cuda.threadIdx.x` repeats in each block: use `cuda.grid(1)`."
ONE_THREAD = "One thread loops over work that should be divided among many threads. "


def grid_for(threads: int) -> tuple[int, int]:
    """(blocks, threads in each). Small cases match the diagrams, and others catch a kernel that assumes 4."""
    size = 4 if threads <= 8 else 6
    return ceil_div(threads, size), size


def times_ten(x: np.ndarray, out: np.ndarray) -> None:
    i = cuda.grid(1)
    if i < len(x):
        out[i] = 10 * x[i]


def _wrong_ten(*, guard: bool = True, grid: bool = True, alone: bool = False) -> Function:
    """`times_ten`, with one of its rules open to change."""

    def kernel(x: np.ndarray, out: np.ndarray) -> None:
        mine = cuda.grid(1) if grid else cuda.threadIdx.x
        for i in range(0 if alone else mine, len(x) * (mine == 0) if alone else mine + 1):
            if i < len(x) or not guard:
                out[i] = 10 * x[i]

    return kernel


TIMES_TEN = Exercise(
    solution=times_ten,
    starter='''
def times_ten(x, out):
    """Each thread fills one number of out = 10 * x.

    x, out: (n,)
    """
    raise NotImplementedError
''',
    hints=["`i = cuda.grid(1)` is this thread's number.", "If `i < len(x)`, set `out[i]`. There is no loop."],
    cases=[(np.arange(1, count + 1, dtype=np.float32),) for count in (4, 3, 6, 11)],
    observe=lambda kernel, x: result(kernel, *grid_for(len(x)), [x], x.shape, Effort(numbers=1)),
    observed="filled `out` with",
    mistakes={
        _wrong_ten(guard=False): NO_GUARD,
        _wrong_ten(grid=False): NO_GRID,
        _wrong_ten(alone=True): ONE_THREAD + "Remove the loop: thread `i` handles only `x[i]`.",
    },
)


def add_bias(x: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    tokens, width = x.shape
    i = cuda.grid(1)
    if i < tokens * width:
        token, column = i // width, i % width
        out[token, column] = x[token, column] + bias[column]


def _wrong_bias(
    *, guard: bool = True, grid: bool = True, by_token: bool = False, alone: bool = False, short: bool = False
) -> Function:
    """`add_bias`, with one of its rules open to change."""

    def kernel(x: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
        mine, width = cuda.grid(1) if grid else cuda.threadIdx.x, x.shape[1]
        for i in range(0 if alone else mine, x.size * (mine == 0) if alone else mine + 1):
            if i < (len(x) if short else x.size) or not guard:
                token, column = i // width, i % width
                out[token, column] = x[token, column] + bias[token if by_token else column]

    return kernel


def _bias_by_height(*, short: bool) -> Function:
    """`add_bias`, dividing by the wrong one of the two sizes."""

    def kernel(x: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
        i, tokens = cuda.grid(1), len(x)
        if i < (tokens * tokens if short else x.size):
            out[i // tokens, i % tokens] = x[i // tokens, i % tokens] + bias[i % tokens]

    return kernel


def _bias_cases() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for tokens, width in ((2, 2), (1, 3), (3, 5), (2, 4)):
        x = np.arange(1, tokens * width + 1, dtype=np.float32).reshape(tokens, width)
        yield x, 10 * x[0]


ADD_BIAS = Exercise(
    solution=add_bias,
    starter='''
def add_bias(x, bias, out):
    """Each thread fills one cell of out = x + bias.

    x, out: (tokens, width)
    bias: (width,)
    """
    raise NotImplementedError
''',
    hints=[
        "`tokens, width = x.shape`. The guard is `i < tokens * width`.",
        "Each token takes `width` threads, so `token = i // width`, and `column = i % width`.",
    ],
    cases=_bias_cases,
    observe=lambda kernel, x, bias: result(kernel, *grid_for(x.size), [x, bias], x.shape, Effort(numbers=1)),
    observed="filled `out` with",
    mistakes={
        _wrong_bias(guard=False): NO_GUARD,
        _wrong_bias(short=True): (
            "Your guard stops too many threads. `len` counts only the rows: there are `tokens * width` cells."
        ),
        _bias_by_height(short=False): "You divided by the number of tokens. Divide by `width` instead.",
        _bias_by_height(short=True): "You used the number of tokens as the width, which is `x.shape[1]`.",
        _wrong_bias(grid=False): NO_GRID,
        _wrong_bias(by_token=True): "You indexed the bias by the token. Index it by the column.",
        _wrong_bias(alone=True): ONE_THREAD + "Find the one cell that belongs to `cuda.grid(1)`.",
    },
)


def rope_kernel(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray) -> None:
    tokens, heads, head_size = x.shape
    pairs = head_size // 2
    i = cuda.grid(1)
    if i < tokens * heads * pairs:
        token, remainder = i // (heads * pairs), i % (heads * pairs)
        head, pair = remainder // pairs, remainder % pairs
        a, b = x[token, head, 2 * pair], x[token, head, 2 * pair + 1]
        out[token, head, 2 * pair] = a * cos[token, pair] - b * sin[token, pair]
        out[token, head, 2 * pair + 1] = a * sin[token, pair] + b * cos[token, pair]


def _wrong_rope(
    *,
    guard: bool = True,
    grid: bool = True,
    half: bool = False,
    sign: int = 1,
    row: int = 1,
    both: bool = True,
    alone: bool = False,
) -> Function:
    """`rope_kernel`, with one of its rules open to change."""

    def kernel(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray) -> None:
        tokens, heads, pairs = x.shape[0], x.shape[1], x.shape[2] // 2
        mine, count = cuda.grid(1) if grid else cuda.threadIdx.x, tokens * heads * pairs
        for i in range(0 if alone else mine, count * (mine == 0) if alone else mine + 1):
            if i >= count and guard:
                return
            token, head, pair = i // (heads * pairs), i // pairs % heads, i % pairs
            first, second = (pair, pair + pairs) if half else (2 * pair, 2 * pair + 1)
            c, s = cos[row * token, pair], sign * sin[row * token, pair]
            out[token, head, first] = x[token, head, first] * c - x[token, head, second] * s
            if both:
                out[token, head, second] = x[token, head, first] * s + x[token, head, second] * c

    return kernel


def _rope_cases() -> Iterator[tuple[np.ndarray, ...]]:
    """One block, one that is not full, and several."""
    random = np.random.default_rng(12)
    quarter_turns = np.array([[[0, 1], [-1, 0]], [[1, 0], [0, -1]]], np.float32)
    yield np.arange(1, 9, dtype=np.float32).reshape(2, 1, 4), *quarter_turns
    for tokens, heads, pairs in ((1, 1, 3), (3, 2, 5), (1, 2, 4)):  # in the last, i % heads would miss pairs
        angles = random.uniform(0, 6, (tokens, pairs)).astype(np.float32)
        yield random.standard_normal((tokens, heads, 2 * pairs), np.float32), np.cos(angles), np.sin(angles)


ROPE_KERNEL = Exercise(
    solution=rope_kernel,
    starter='''
def rope_kernel(x, cos, sin, out):
    """Each thread rotates one pair of x, and writes it to out.

    x, out: (tokens, heads, head_size)
    cos, sin: (tokens, head_size // 2)
    """
    raise NotImplementedError
''',
    hints=[
        "This thread's pair is `i = cuda.grid(1)`. Do nothing unless `i < tokens * heads * pairs`.",
        "Each token has `heads * pairs` threads, so `token = i // (heads * pairs)`. With "
        "`remainder = i % (heads * pairs)`, the head is `remainder // pairs` and the pair is "
        "`remainder % pairs`.",
        "Read `a = x[token, head, 2 * pair]` and its neighbour `b`. With `c = cos[token, pair]` and `s` "
        "likewise, write `a * c - b * s` and `a * s + b * c` to the same two places of `out`.",
    ],
    cases=_rope_cases,
    observe=lambda kernel, x, cos, sin: result(
        kernel, *grid_for(x.size // 2), [x, cos, sin], x.shape, Effort(numbers=4)
    ),
    observed="filled `out` with",
    mistakes={
        _wrong_rope(guard=False): NO_GUARD,
        _wrong_rope(grid=False): NO_GRID,
        _wrong_rope(alone=True): ONE_THREAD + "Each thread rotates one pair, and needs no loop.",
        _wrong_rope(half=True): "You paired `pair` with `pair + pairs`. This model pairs neighbours.",
        _wrong_rope(sign=-1): (
            "You rotated the wrong way. The minus sign belongs in the first component: `a * c - b * s`."
        ),
        _wrong_rope(row=0): "Every token got the first token's angles. Use the row `cos[token]`.",
        _wrong_rope(both=False): "There is a thread for each pair, so each must write two components.",
    },
    atol=1e-5,
)
