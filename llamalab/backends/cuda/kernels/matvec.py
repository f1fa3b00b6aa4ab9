"""A matrix times one token's vector (GEMV). Nearly all of decoding's time is spent here, waiting for weights.

This is the top step of ladder.py, with three additions. A warp takes 16 rows, so that each value of
`x` that it loads is used many times. By programmatic dependent launch, it starts to load its rows before the
kernel that computes `x` has ended. And it is fused with its small neighbours, each of which would cost more
to launch than to compute.
"""

from typing import Any

from numba import cuda
from numpy import float32, uint32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    ALIGNED,
    WARP,
    Floats,
    Integers,
    from_index,
    inverse_root,
    launch_dependents,
    load_4_shared_floats,
    share_4_floats,
    sync_warp,
    wait_for_dependencies,
)
from llamalab.backends.cuda.kernels.common import (
    NOTHING,
    ZERO,
    add_dot,
    dot,
    load_quad,
    natural,
    team_sum,
    warp_sum,
)
from llamalab.backends.cuda.kernels.formats import OCTETS, decoder
from llamalab.backends.cuda.kernels.projection import Geometry, row_functions, strip_stream
from llamalab.backends.cuda.planes import GROUP, GROUPS_IN_STEP, STEP, STRIP
from llamalab.backends.cuda.ptx import device

# In shared memory, a group of x is followed by the sums of its two halves. The padding also puts the four
# groups of a step into different *banks*, so that they can be read at the same time.
PITCH = GROUP + 4


@specialised
def matvec(geometry: Geometry, warps: int) -> Any:
    """A block takes one pair of strips, and its warps share out the steps (split-K)."""
    floats, scales, _, zero, has_minimum = decoder(geometry.type)
    locate, *_, corrections, finish, store = row_functions(geometry, 1)
    words, fetch_step, fetch_octet, take = strip_stream(geometry, 1, 1)
    inputs, steps, strips = geometry.inputs, geometry.steps, 2
    per_input, x_floats = float32(1 / inputs), warps * GROUPS_IN_STEP * PITCH

    @device
    def load_own_quad(x: Floats, step: int) -> Any:
        """Between them, a warp's lanes load a step's 128 values."""
        column = step * STEP + 4 * (natural(cuda.threadIdx.x) % WARP)
        if inputs % STEP and column >= inputs:
            return ZERO, ZERO, ZERO, ZERO
        return load_quad(x, 0, column, inputs)

    @device
    def load_input(x: Floats, norm: Floats, step: int) -> Any:
        """This lane's four values, times RMSNorm's weights if there are any; and the sum of their squares."""
        own = load_own_quad(x, step)
        if norm is not None:
            w = load_own_quad(norm, step)
            return (own[0] * w[0], own[1] * w[1], own[2] * w[2], own[3] * w[3]), dot(own, own)
        return own, ZERO

    @device
    def share_input(shared: Floats, own: Any) -> None:
        lane = natural(cuda.threadIdx.x) % WARP
        total = team_sum(own[0] + own[1] + own[2] + own[3], 2) if zero or has_minimum else ZERO
        sync_warp()  # every lane has read the last step's
        share_4_floats(shared, lane // 8 * PITCH + 4 * (lane % 8), own)
        if lane % 4 == 0:
            shared[lane // 8 * PITCH + GROUP + lane // 4 % 2] = total
        sync_warp()

    @device
    def add_step(x: Floats, source: Any, next_step: int, coming: Any, sums: Any) -> None:
        """Add the products of this lane's group of each strip with `x`, which is in shared memory."""
        present, products = cuda.local.array((strips, words), uint32), cuda.local.array(strips, float32)
        take(coming, present)
        for octet in range(OCTETS):
            half = octet // 2
            total = x[GROUP + half]  # all 16 have one zero point and one minimum, which multiply this
            low, high = load_4_shared_floats(x, 8 * octet), load_4_shared_floats(x, 8 * octet + 4)
            for i in range(strips):
                if octet % 2 == 0:
                    products[i] = float32(-zero) * total if zero else NOTHING
                products[i] = add_dot(products[i], floats(present[i], 2 * octet), low)
                products[i] = add_dot(products[i], floats(present[i], 2 * octet + 1), high)
                if octet % 2 == 1:
                    scale, minimum = scales(present[i], half)
                    sums[i] += products[i] * scale
                    if has_minimum:
                        sums[i] += minimum * total
            if steps > warps and next_step < steps:
                fetch_octet(source, next_step, octet, coming)

    @device
    def keep_corrections(place: Any, token: int, adapters: Any, added: Any) -> None:
        """The last warp computes what the adapters add, with four lanes for each row. It does so while the
        first weights are on their way. In the epilogue, the whole block would have to wait for B."""
        thread = natural(cuda.threadIdx.x)
        if thread // WARP == warps - 1:
            row, member = thread % WARP // 4, thread % 4
            shares = corrections(place, 0, row, token, adapters, member, 4)
            both = team_sum(shares[0], 2), team_sum(shares[1], 2)
            if member == 0:
                added[0, row], added[1, row] = both

    @cuda.jit
    def matvec(
        xs: Floats, norm: Floats, eps: float, chosen: Integers, sharing: int, matrices: Any, adapters: Any,
        biases: Any, factor: float, residual: Floats, outs: Any,
    ) -> None:  # fmt: skip
        """If `norm`, `chosen`, `adapters`, `biases` or `residual` is None, the compiler drops its lines.

        With `chosen`, each row of the result has an expert of its own, and `sharing` of them have one `x`.
        """
        thread, token, place = natural(cuda.threadIdx.x), cuda.blockIdx.y, locate(cuda.blockIdx.x)
        warp, lane, x, expert = thread // WARP, thread % WARP, from_index(xs, token * inputs), 0
        coming, sums = cuda.local.array((strips, words), uint32), cuda.local.array(strips, float32)
        shared_x = from_index(cuda.shared.array(x_floats, float32, ALIGNED), warp * GROUPS_IN_STEP * PITCH)
        launch_dependents()
        if chosen is not None:
            wait_for_dependencies()  # for the router
            x, expert = from_index(xs, token // sharing * inputs), chosen[token]
        source, step = (place, matrices, expert, 0), warp
        fetch_step(source, step, coming)
        for i in range(strips):
            sums[i] = ZERO
        wait_for_dependencies()

        own, squares = load_input(x, norm, step)
        added = cuda.shared.array((strips, STRIP), float32)
        if adapters is not None:
            keep_corrections(place, token, adapters, added)
        while True:
            share_input(shared_x, own)
            step += warps
            if steps > warps and step < steps:
                own, more_squares = load_input(x, norm, step)
                squares += more_squares
            add_step(from_index(shared_x, lane % GROUPS_IN_STEP * PITCH), source, step, coming, sums)
            if steps <= warps or step >= steps:
                break

        # Add up over the four lanes that share a row, and then over the warps.
        by_warp = cuda.shared.array((warps, strips, STRIP), float32)
        squares_by_warp = cuda.shared.array(warps, float32)
        for i in range(strips):
            total = team_sum(sums[i], 2)
            if lane % GROUPS_IN_STEP == 0:
                by_warp[warp, i, lane // GROUPS_IN_STEP] = total
        if norm is not None:
            squares = warp_sum(squares)
        if lane == 0:
            squares_by_warp[warp] = squares
        cuda.syncthreads()
        if thread < STRIP:
            first = second = squares = ZERO
            for other in range(warps):
                first += by_warp[other, 0, thread]
                second += by_warp[other, 1, thread]
                squares += squares_by_warp[other]
            if norm is not None:  # RMSNorm divides all of x by one number, so it can divide the sums instead
                shrink = inverse_root(squares * per_input + eps)
                first, second = first * shrink, second * shrink
            if adapters is not None:
                first, second = first + added[0, thread], second + added[1, thread]
            results = finish(place, 0, thread, token, (first, second), None, biases, factor, residual)
            store(place, 0, thread, token, results, outs)

    return matvec
