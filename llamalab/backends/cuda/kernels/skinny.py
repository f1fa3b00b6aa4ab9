"""A matrix times a few tokens: a skinny GEMM, for a small batch, a draft, or one expert's share of a batch.

Memory is still the limit, as in matvec.py, so a block takes few rows and its warps share out their length
(split-K). But each weight now meets several tokens, which is work for the tensor cores. A sum does not care
in which order its terms come. So a lane hands the tensor core its group of a row just as it loaded it, with
the same group of a token, and nothing has to pass through shared memory on the way.
"""

from typing import Any

from numba import cuda
from numpy import float32, uint32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    WARP,
    Floats,
    Integers,
    Words,
    from_index,
    launch_dependents,
    load_4_words,
    wait_for_dependencies,
)
from llamalab.backends.cuda.kernels.common import ZERO, natural
from llamalab.backends.cuda.kernels.experts import group_member
from llamalab.backends.cuda.kernels.formats import OCTETS, decoder
from llamalab.backends.cuda.kernels.halves import STEP_WORDS, put
from llamalab.backends.cuda.kernels.projection import Geometry, row_functions, strip_stream
from llamalab.backends.cuda.kernels.tensor_cores import add_product
from llamalab.backends.cuda.planes import STRIP
from llamalab.backends.cuda.ptx import device

TOKENS = 8  # what a tensor core takes at a time


@specialised
def skinny(geometry: Geometry, warps: int, tokens: int) -> Any:
    """A block takes one pair of strips, and so many `tokens` at a time, in *batches* of eight."""
    halves, steps, batches = decoder(geometry.type).halves, geometry.steps, tokens // TOKENS
    locate, *_, finish, store = row_functions(geometry, 1)
    words, fetch_step, fetch_octet, take = strip_stream(geometry, 1, 1)

    @device
    def load_tokens(x: Words, x_at: Any, step: int, octet: int, xs: Any) -> None:
        """`x_at` has the place in `x` of this lane's first words of its token, for each batch."""
        for batch in range(batches):
            put(xs[batch, octet], load_4_words(from_index(x, x_at[batch]), step * STEP_WORDS + 16 * octet))

    @device
    def multiply(x: Words, x_at: Any, source: Any, coming: Any, sums: Any) -> None:
        """Add up this warp's share of the products."""
        present, xs = cuda.local.array((2, words), uint32), cuda.local.array((batches, OCTETS, 4), uint32)
        step = natural(cuda.threadIdx.x) // WARP
        for octet in range(OCTETS):
            load_tokens(x, x_at, step, octet, xs)
        while True:
            step += warps
            take(coming, present)
            for octet in range(OCTETS):
                for i in range(2):
                    top, bottom = halves(present[0], 2 * octet + i), halves(present[1], 2 * octet + i)
                    rows = top[0], bottom[0], top[1], bottom[1]
                    for batch in range(batches):
                        columns = xs[batch, octet, 2 * i], xs[batch, octet, 2 * i + 1]
                        add_product(rows, columns, sums[batch])
                if steps > warps and step < steps:
                    fetch_octet(source, step, octet, coming)
                    load_tokens(x, x_at, step, octet, xs)
            if steps <= warps or step >= steps:
                break

    @cuda.jit
    def skinny(
        counts: Integers, groups: Integers, sharing: int, x: Words, sizes: Floats, matrices: Any,
        adapters: Any, biases: Any, factor: float, residual: Floats, outs: Any,
    ) -> None:  # fmt: skip
        """With `groups`, from experts.py, the grid has a row for each expert, and so has `counts`."""
        thread, place, expert = natural(cuda.threadIdx.x), locate(cuda.blockIdx.x), cuda.blockIdx.y
        warp, lane, source = thread // WARP, thread % WARP, (place, matrices, expert, 0)
        coming, sums = cuda.local.array((2, words), uint32), cuda.local.array((batches, 4), float32)
        x_at = cuda.local.array(batches, uint32)
        by_warp = cuda.shared.array((warps, 2, tokens, STRIP), float32)
        launch_dependents()
        if groups is not None:
            wait_for_dependencies()
        count, first = counts[expert], 0

        while first < count:
            fetch_step(source, warp, coming)
            wait_for_dependencies()
            for batch in range(batches):
                put(sums[batch], (ZERO, ZERO, ZERO, ZERO))
                own_token = min(first + batch * TOKENS + lane // 4, count - 1)
                x_row = group_member(groups, expert, own_token, sharing)[1]
                x_at[batch] = x_row * steps * STEP_WORDS + 4 * (lane % 4)
            multiply(x, x_at, source, coming, sums)

            # Add up across the warps, with a thread for each token and each row of a pair.
            for batch in range(batches):
                for i in range(4):
                    by_warp[warp, i // 2, batch * TOKENS + 2 * (lane % 4) + i % 2, lane // 4] = sums[batch, i]
            cuda.syncthreads()
            at = thread
            while at < min(count - first, tokens) * STRIP:
                token, row, top, bottom = at // STRIP, at % STRIP, ZERO, ZERO
                for other in range(warps):
                    top += by_warp[other, 0, token, row]
                    bottom += by_warp[other, 1, token, row]
                out_row, x_row = group_member(groups, expert, first + token, sharing)
                both = top * sizes[x_row], bottom * sizes[x_row]
                both = finish(place, 0, row, out_row, both, adapters, biases, factor, residual)
                store(place, 0, row, out_row, both, outs)
                at += warps * WARP
            if groups is None:  # then there are no more than `tokens`
                break
            cuda.syncthreads()
            first += tokens

    return skinny
