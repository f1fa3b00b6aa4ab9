"""Numbers as the tensor cores want them. They multiply float16, and add in float32.

So `narrow` first rounds the tokens to float16, and a matrix kernel rounds the weights as it reads them. That
moves the logits by some parts in a thousand.

For a trace, and for a router, each number is split into two *parts*: a float16, and what its rounding left
over. Three products then take the place of one, and the result is nearly as exact as float32's.
"""

import math
from functools import cache
from typing import Any

from numba import cuda
from numpy import float32

from llamalab._integers import ceil_div
from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    WARP,
    Floats,
    Integers,
    Words,
    launch_dependents,
    pack_halves,
    unpack_halves,
    wait_for_dependencies,
)
from llamalab.backends.cuda.kernels.common import (
    ONE,
    ZERO,
    Octet,
    block_max,
    block_sum,
    dot,
    load_octet,
    times,
)
from llamalab.backends.cuda.kernels.formats import decoder, weights_function
from llamalab.backends.cuda.planes import STEP
from llamalab.backends.cuda.ptx import device

STEP_WORDS = STEP // 2  # of a token, in float16
# Each token is scaled so that this is its largest value. Its small values then keep their digits in float16.
LARGEST = float32(1024)


@device
def put(array: Any, values: Any) -> None:
    array[0], array[1], array[2], array[3] = values


@device
def to_halves(x: Octet, gain: Any) -> Any:
    def pair(i: int) -> Any:
        return pack_halves(x[i] * gain, x[i + 1] * gain)

    return pair(0), pair(2), pair(4), pair(6)


@device
def two_parts(low: Any, high: Any) -> Any:
    """Two numbers in float16, and what that rounded away, in float16 too."""
    rounded = pack_halves(low, high)
    kept = unpack_halves(rounded)
    return rounded, pack_halves(low - kept[0], high - kept[1])


@cache
def weight_parts(type_name: str, parts: int) -> tuple[Any, int]:
    """The function `decode(top, bottom, quad, w, pair)`, and how many parts it makes.

    It decodes a quad of both strips of a pair into `w[part, pair]`, in the order that a tensor core wants.
    """
    halves, weights = decoder(type_name).halves, weights_function(type_name)

    @device
    def in_one_part(top: Any, bottom: Any, quad: int, w: Any, pair: int) -> None:
        upper, lower = halves(top, quad), halves(bottom, quad)
        put(w[0, pair], (upper[0], lower[0], upper[1], lower[1]))

    @device
    def in_two_parts(top: Any, bottom: Any, quad: int, w: Any, pair: int) -> None:
        upper, lower = weights(top, quad), weights(bottom, quad)
        for i in range(2):
            w[0, pair, 2 * i], w[1, pair, 2 * i] = two_parts(upper[2 * i], upper[2 * i + 1])
            w[0, pair, 2 * i + 1], w[1, pair, 2 * i + 1] = two_parts(lower[2 * i], lower[2 * i + 1])

    return (in_one_part, 1) if parts == 1 or type_name == "F16" else (in_two_parts, 2)


@specialised
def narrow(inputs: int, threads: int, parts: int, for_tiles: bool) -> Any:
    """A lane of a matrix kernel has one of a step's four groups, so the groups' words are interleaved.

    skinny.py loads four words of its own group at a time. For matmul.py's tiles, the groups take turns word
    by word, because a tensor core gives neighbouring words of shared memory to neighbouring lanes.
    """
    octets, part_words, warps = ceil_div(inputs, 8), ceil_div(inputs, STEP) * STEP_WORDS, threads // WARP
    turns = ceil_div(part_words // 4, threads)
    next_group, next_word = (1, 4) if for_tiles else (4, 1)

    @device
    def weighted(values: Octet, norm: Floats, octet: int) -> Octet:
        if norm is not None:
            return times(values, load_octet(norm, 0, octet, inputs))
        return values

    @cuda.jit
    def narrow(
        count: Integers, each: int, x: Floats, norm: Floats, eps: float, halves: Words, sizes: Floats
    ) -> None:
        """A block for each token: RMSNorm, if any, and then the row as `halves` times one of `sizes`.

        float16 ends at 65,504, and activations can be larger. So each row is divided by its largest value.
        `count[0]` tokens are in use, with `each` rows each. In two `parts`, a row is followed by its
        remainders.
        """
        thread, token = cuda.threadIdx.x, cuda.blockIdx.x
        by_warp, held = cuda.shared.array(warps, float32), cuda.local.array((turns, 8), float32)
        launch_dependents()
        rows = count[0] * each
        wait_for_dependencies()
        if token >= rows:
            return
        squares, largest = ZERO, float32(1e-30)
        for turn in range(turns):
            octet, values = turn * threads + thread, (ZERO, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO)
            if octet < octets:
                values = load_octet(x, token, octet, inputs)
                squares += dot(values, values)
                values = weighted(values, norm, octet)
            for i in range(8):
                held[turn, i] = values[i]
                largest = max(largest, abs(values[i]))
        size = block_max(largest, thread, by_warp) / LARGEST
        gain = ONE / size
        for turn in range(turns):
            octet = turn * threads + thread
            step, group, within_group = octet >> 4, octet >> 2 & 3, octet & 3
            at = token * parts * part_words + step * STEP_WORDS + 16 * within_group + group * next_group
            if 4 * octet < part_words:
                for i in range(4):
                    rounded, remainders = two_parts(held[turn, 2 * i] * gain, held[turn, 2 * i + 1] * gain)
                    halves[at + i * next_word] = rounded
                    if parts == 2:
                        halves[at + i * next_word + part_words] = remainders
        if norm is not None:
            size /= math.sqrt(block_sum(squares, thread, by_warp) / float32(inputs) + eps)
        if thread == 0:
            sizes[token] = size

    return narrow
