"""For each operation on its own, its kernels: how many blocks, of how many threads, given what."""

from typing import Any, NamedTuple

from llamalab._integers import ceil_div, round_up
from llamalab.backends.cuda import tuning
from llamalab.backends.cuda.compiler import Launch
from llamalab.backends.cuda.fusion import Projection
from llamalab.backends.cuda.hardware import WARP
from llamalab.backends.cuda.kernels import deltanet, experts, matvec, plain
from llamalab.backends.cuda.kernels.cache import Slots
from llamalab.backends.cuda.kernels.projection import Geometry
from llamalab.backends.cuda.memory import DeviceArray, Matrix
from llamalab.backends.cuda.planes import GROUP
from llamalab.backends.layout import Store
from llamalab.backends.operations import Pairing

THREADS = 128
Launches = list[Launch]


class InCache(NamedTuple):
    """One store, in whichever caches the rows belong to."""

    store: Store
    table: DeviceArray  # (rows, 3), as kernels/cache.py reads it
    starts: DeviceArray  # each sequence's first row, and then the number of rows

    @property
    def where(self) -> tuple[int, int]:
        return self.store.offset, self.store.offset_per_slot

    @property
    def slots(self) -> Slots:
        head_size, itemsize = self.store.shape[-1], self.store.dtype.itemsize
        return Slots(head_size, itemsize, all(n % 16 == 0 for n in (*self.where, head_size * itemsize)))

    @property
    def sequences(self) -> int:
        return self.starts.size - 1


def geometry_of(projection: Projection) -> Geometry:
    first, heights = projection.weights[0], tuple(weight.shape[-2] for weight in projection.weights)
    return Geometry(first.type, first.shape[-1], heights, projection.gate, projection.rank)


def matrices_of(projection: Projection) -> tuple[DeviceArray, ...]:
    return tuple(weight.bytes for weight in projection.weights)


def epilogue(projection: Projection, out: DeviceArray) -> tuple[Any, ...]:
    """The last arguments of all the matrix kernels."""
    adapters = (projection.lows, tuple(b.floats for b in projection.bs)) if projection.rank else None
    return adapters, projection.biases, projection.factor, projection.residual, (out, *projection.other_outs)


def rows_of(value: DeviceArray) -> int:
    return value.size // value.shape[-1]


def matvec_launch(projection: Projection, out: DeviceArray) -> Launch:
    geometry, (x, _, chosen, norm, eps, *_) = geometry_of(projection), projection
    warps, registers = tuning.streaming_block(geometry, 1 if chosen is None else chosen.shape[1])
    grid = sum(geometry.blocks(1)), rows_of(out)
    args = (
        x,
        norm,
        eps,
        chosen,
        rows_of(out) // rows_of(x),
        matrices_of(projection),
        *epilogue(projection, out),
    )
    return Launch(matvec.matvec(geometry, warps), grid, (WARP * warps,), args, registers)


def _for_each_value(kernel: Any, out: DeviceArray, *args: Any) -> Launches:
    threads = tuning.elementwise_threads(out.size)
    return [Launch(kernel, (ceil_div(out.size, threads),), (threads,), (*args, out, out.size))]


def _for_each_row(kernel: Any, out: DeviceArray, *args: Any, most_warps: int = 16) -> Launches:
    warps = min(ceil_div(out.shape[-1], 4 * WARP), most_warps)
    return [Launch(kernel, (rows_of(out),), (WARP * warps,), (*args, out, out.shape[-1]))]


class Plain:
    """The table of operations. Each is given the room for its result first."""

    # Llama

    def embed(self, out: DeviceArray, table: Matrix, ids: DeviceArray) -> Launches:
        tokens, dim = out.shape
        grid = ceil_div(dim, GROUP * WARP), tokens
        return [Launch(plain.embed(table.type, dim), grid, (WARP,), (table.bytes, ids, out))]

    def rmsnorm(self, out: DeviceArray, x: DeviceArray, weight: DeviceArray, eps: float) -> Launches:
        return _for_each_row(plain.rmsnorm, out, x, weight, float(eps))

    def matmul(self, out: DeviceArray, x: DeviceArray, weight: Matrix) -> Launches:
        """A matvec for each token. fused_launches.py has faster ways for many tokens."""
        return [matvec_launch(Projection(x, (weight,)), out)]

    def add(self, out: DeviceArray, x: DeviceArray, y: DeviceArray) -> Launches:
        return _for_each_value(plain.add, out, x, y, y.size)

    def scale(self, out: DeviceArray, x: DeviceArray, factor: float) -> Launches:
        return _for_each_value(plain.scale, out, x, float(factor))

    def rope(
        self, out: DeviceArray, x: DeviceArray, cos: DeviceArray, sin: DeviceArray, pairing: Pairing
    ) -> Launches:
        return _for_each_value(
            plain.rope, out, x, cos, sin, pairing == "adjacent", *x.shape[1:], cos.shape[1]
        )

    def append(self, out: DeviceArray, stored: InCache, new: DeviceArray) -> Launches:
        args = stored.table, stored.where, new, out.shape[0] - new.shape[0], new.shape[1]
        return _for_each_value(plain.append(stored.slots), out, *args)

    def attention_scores(self, out: DeviceArray, q: DeviceArray, keys: DeviceArray, scale: float) -> Launches:
        heads, tokens, seen = out.shape
        sizes = tokens, seen, heads, *keys.shape[1:]
        return _for_each_value(plain.attention_scores, out, q, keys, float(scale), *sizes)

    def window(self, out: DeviceArray, scores: DeviceArray, size: int) -> Launches:
        return _for_each_value(plain.window, out, scores, int(size), *scores.shape[1:])

    def softmax(self, out: DeviceArray, scores: DeviceArray) -> Launches:
        return _for_each_row(plain.softmax, out, scores, most_warps=1)

    def attention_mix(self, out: DeviceArray, weights: DeviceArray, values: DeviceArray) -> Launches:
        heads, tokens, seen = weights.shape
        return _for_each_value(
            plain.attention_mix, out, weights, values, tokens, seen, heads, *values.shape[1:]
        )

    def swiglu(self, out: DeviceArray, gate: DeviceArray, up: DeviceArray) -> Launches:
        return _for_each_value(plain.swiglu, out, gate, up)

    def take_rows(self, out: DeviceArray, x: DeviceArray, rows: DeviceArray) -> Launches:
        return _for_each_value(plain.take_rows, out, x, rows, x.shape[1])

    # Other families' norms, nonlinearities and gates

    def layernorm(
        self, out: DeviceArray, x: DeviceArray, weight: DeviceArray, bias: DeviceArray, eps: float
    ) -> Launches:
        return _for_each_row(plain.layernorm, out, x, weight, bias, float(eps))

    def l2norm(self, out: DeviceArray, x: DeviceArray, eps: float) -> Launches:
        return _for_each_row(plain.l2norm, out, x, float(eps))

    def gelu(self, out: DeviceArray, x: DeviceArray) -> Launches:
        return _for_each_value(plain.activate("gelu"), out, x)

    def silu(self, out: DeviceArray, x: DeviceArray) -> Launches:
        return _for_each_value(plain.activate("silu"), out, x)

    def sigmoid(self, out: DeviceArray, x: DeviceArray) -> Launches:
        return _for_each_value(plain.activate("sigmoid"), out, x)

    def softcap(self, out: DeviceArray, x: DeviceArray, cap: float) -> Launches:
        return _for_each_value(plain.softcap, out, x, float(cap))

    def multiply(self, out: DeviceArray, x: DeviceArray, y: DeviceArray) -> Launches:
        return _for_each_value(plain.multiply, out, x, y, x.size // y.size)

    def columns(self, out: DeviceArray, x: DeviceArray, start: int, stop: int) -> Launches:
        width, threads = out.shape[-1], tuning.elementwise_threads(out.size)
        args = x, x.shape[-1], int(start), out, width
        return [Launch(plain.columns, (rows_of(out), ceil_div(width, threads)), (threads,), args)]

    # A mixture of experts

    def top_k(self, out: DeviceArray, scores: DeviceArray, k: int) -> Launches:
        args = scores, scores.shape[1], int(k), out, scores.size
        return [Launch(experts.top_k, (ceil_div(scores.size, THREADS),), (THREADS,), args)]

    def expert_shares(self, out: DeviceArray, scores: DeviceArray, chosen: DeviceArray) -> Launches:
        return _for_each_value(experts.expert_shares, out, scores, chosen, scores.shape[-1], chosen.shape[-1])

    def expert_matmul(
        self, out: DeviceArray, x: DeviceArray, weights: Matrix, chosen: DeviceArray
    ) -> Launches:
        return [matvec_launch(Projection(x, (weights,), chosen), out)]

    def expert_mix(self, out: DeviceArray, shares: DeviceArray, outputs: DeviceArray) -> Launches:
        return _for_each_value(experts.expert_mix, out, shares, outputs, *outputs.shape[1:])

    # A gated DeltaNet

    def convolve(self, out: DeviceArray, x: DeviceArray, weight: DeviceArray, past: InCache) -> Launches:
        args = past.table, past.starts, past.store.offset, x
        grid = ceil_div(x.shape[1], THREADS), past.sequences
        stripes = ceil_div(x.shape[0], 8 * past.sequences)
        return [
            Launch(deltanet.convolve(*weight.shape), (*grid, stripes), (THREADS,), (*args, weight, out)),
            Launch(deltanet.keep_past, grid, (THREADS,), (*args, *weight.shape)),
        ]

    def decay(self, out: DeviceArray, x: DeviceArray, rate: DeviceArray) -> Launches:
        return _for_each_value(deltanet.decay, out, x, rate, rate.size)

    def delta_rule(
        self, out: DeviceArray, q: DeviceArray, k: DeviceArray, v: DeviceArray, decay: DeviceArray,
        beta: DeviceArray, state: InCache,
    ) -> Launches:  # fmt: skip
        rows, heads, size = v.shape
        threads = min(round_up(size * deltanet.TEAM, WARP), THREADS)
        tile = tuning.delta_tile(rows, state.sequences, size)
        kernel = deltanet.delta_rule(heads, k.shape[1], size, tile, threads)
        grid = ceil_div(size * deltanet.TEAM, threads), state.sequences, heads
        args = state.table, state.starts, state.store.offset, q, k, v, decay, beta, out
        return [Launch(kernel, grid, (threads,), args)]
