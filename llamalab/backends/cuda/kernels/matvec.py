"""A matrix times one token's vector. Nearly all of decoding's time is spent here, waiting for weights.

This is the top step of ladder.py, with three additions. A block takes several rows, so that each value of
`x` that it loads is used several times. It sends for its rows before the kernel that computes `x` has ended.
And it does the work of its small neighbours, each of which would cost more to launch than to compute.
"""

from typing import Any

from numba import cuda
from numpy import float32, uint32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    WARP,
    Floats,
    inverse_root,
    let_next_kernel_start,
    prefetch,
    wait_for_earlier_kernels,
)
from llamalab.backends.cuda.kernels.common import ZERO, dot, load_octet, times, warp_sum
from llamalab.backends.cuda.kernels.formats import FORMATS
from llamalab.backends.cuda.kernels.layer import Layer, Place, choose, row_functions
from llamalab.backends.cuda.ptx import device


@specialised
def matvec(layer: Layer, rows: int, threads: int) -> Any:
    fetch, decode, words = FORMATS[layer.type]
    locate, sources, find_row, finish, store = row_functions(layer, rows)
    inputs, row_bytes, octets, warps = layer.inputs, layer.row_bytes, -(-layer.inputs // 8), threads // WARP
    turns, ragged, per_input = -(-octets // threads), octets % threads > 0, float32(1 / inputs)

    @device
    def send_for(place: Place, pair: Any, r: int, octet: int, held: Any) -> None:
        """Start to load an octet of the block's `r`-th row into registers."""
        matrix, row_at = find_row(place, pair, r)
        fetched = fetch(matrix, row_at, min(octet, octets - 1) if ragged else octet, octets)
        for word in range(words):
            held[r, word] = fetched[word]

    @device
    def take_octet(x: Floats, norm: Floats, octet: int, held: Any, sums: Any, place: Place, pair: Any) -> Any:
        """Add one octet's products to each row's sum, and return x's squares. Given `pair`, send for more."""
        squares = ZERO
        if not ragged or octet < octets:
            values = load_octet(x, cuda.blockIdx.y, octet, inputs)
            if norm is not None:
                squares = dot(values, values)
                values = times(values, load_octet(norm, 0, octet, inputs))
            for r in range(rows):
                numbers, scale = decode(held[r], octet)
                if pair is not None:
                    send_for(place, pair, r, octet + threads, held)
                sums[r] += dot(numbers, values) * scale
        return squares

    @cuda.jit
    def matvec(
        x: Floats, norm: Floats, eps: float, matrices: Any, biases: Any, factor: float, residual: Floats,
        outs: Any,
    ) -> None:  # fmt: skip
        """`norm`, `biases` and `residual` may be None, and the compiler then drops their lines."""
        thread, token, place = cuda.threadIdx.x, cuda.blockIdx.y, locate(cuda.blockIdx.x)
        pair, out = sources(place, matrices), choose(outs, place[0])
        sums, squares = cuda.local.array(rows, float32), ZERO
        held = cuda.local.array((rows, words), uint32)
        let_next_kernel_start()
        if turns > 1 and thread < rows:
            matrix, row_at = find_row(place, pair, thread)
            prefetch(matrix, row_at, row_bytes)
        for r in range(rows):
            send_for(place, pair, r, thread, held)
            sums[r] = ZERO
        wait_for_earlier_kernels()

        # Neighbouring threads take neighbouring octets, of all the block's rows.
        for turn in range(turns - 1):
            squares += take_octet(x, norm, turn * threads + thread, held, sums, place, pair)
        squares += take_octet(x, norm, (turns - 1) * threads + thread, held, sums, place, None)

        # Add up within each warp, and then across the warps.
        by_warp = cuda.shared.array((warps, rows), float32)
        squares_by_warp = cuda.shared.array(warps, float32)
        for r in range(rows):
            sums[r] = warp_sum(sums[r])
        if norm is not None:
            squares = warp_sum(squares)
        if thread % WARP == 0:
            squares_by_warp[thread // WARP] = squares
            for r in range(rows):
                by_warp[thread // WARP, r] = sums[r]
        cuda.syncthreads()
        if thread < rows // 2:
            first = second = squares = ZERO
            for warp in range(warps):
                first += by_warp[warp, 2 * thread]
                second += by_warp[warp, 2 * thread + 1]
                squares += squares_by_warp[warp]
            if norm is not None:  # RMSNorm divides all of x by one number, so it can divide the sums instead
                shrink = inverse_root(squares * per_input + eps)
                first, second = first * shrink, second * shrink
            results = finish(place, 2 * thread, token, (first, second), biases, factor, residual)
            store(place, 2 * thread, token, results, out)

    return matvec
