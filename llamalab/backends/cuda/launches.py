"""For each operation, the kernels that carry it out: how many blocks, of how many threads, given what."""

from typing import Any, NamedTuple

import numpy as np

from llamalab.backends.contract import Pairing
from llamalab.backends.cuda.compiler import Launch
from llamalab.backends.cuda.fusion import Linear
from llamalab.backends.cuda.hardware import WARP
from llamalab.backends.cuda.kernels import attention, flash, matmul, matvec, plain
from llamalab.backends.cuda.kernels.attention import Heads
from llamalab.backends.cuda.kernels.layer import Layer
from llamalab.backends.cuda.kernels.matmul import Tile
from llamalab.backends.cuda.memory import DeviceArray, Matrix

THREADS = 128
SPANS = 64  # the pieces that decoding cuts the cache into


def blocks(items: int, each: int) -> int:
    return -(-items // each)


def matvec_shape(layer: Layer) -> tuple[int, int]:
    """The rows and the threads of a block. F16 and F32 get the same, and so add in the same order."""
    if layer.type in ("Q8_0", "Q4_0") and sum(layer.heights) >= 4096:
        # Unpacking keeps the threads busy here, so give each more to do before it has to add up.
        return 8, WARP * min(blocks(layer.inputs, 16 * WARP), 8)
    return 4, WARP * min(blocks(layer.inputs, 8 * WARP), 8)


def matmul_tile(layer: Layer) -> Tile:
    """A large tile reads less for each product, but a small matrix makes too few of them to fill the GPU."""
    return Tile(128, 128, 64, 32) if sum(layer.heights) >= 3072 else Tile(128, 64, 32, 32)


def _layer(linear: Linear) -> Layer:
    first, heights = linear.weights[0], tuple(weight.shape[0] for weight in linear.weights)
    return Layer(first.type, first.shape[1], first.row_bytes, heights, linear.gated)


def _ending(linear: Linear, out: DeviceArray) -> tuple[Any, ...]:
    """The arguments that matvec and matmul have in common."""
    outs = tuple(array for array in (out, linear.second_out, linear.third_out) if array is not None)
    return (
        tuple(weight.bytes for weight in linear.weights),
        linear.biases,
        linear.factor,
        linear.residual,
        outs,
    )


def _matvec(linear: Linear, out: DeviceArray) -> Launch:
    layer = _layer(linear)
    rows, threads = matvec_shape(layer)
    grid = sum(layer.blocks(rows)), linear.x.shape[0]
    args = linear.x, linear.norm, linear.eps, *_ending(linear, out)
    return Launch(matvec.matvec(layer, rows, threads), grid, (threads,), args, registers=64)


def _for_each_value(kernel: Any, out: DeviceArray, *args: Any) -> list[Launch]:
    return [Launch(kernel, (blocks(out.size, THREADS),), (THREADS,), (*args, out, out.size))]


def _for_each_row(kernel: Any, out: DeviceArray, *args: Any) -> list[Launch]:
    return [Launch(kernel, (out.size // out.shape[-1],), (WARP,), (*args, out, out.shape[-1]))]


class Plain:
    """The operations of the contract. Each is given the room for its result first."""

    def embed(self, out: DeviceArray, table: Matrix, ids: DeviceArray) -> list[Launch]:
        tokens, dim = out.shape
        args = table.bytes, table.row_bytes, ids, out, dim
        return [Launch(plain.embed(table.type), (blocks(dim, 8 * WARP), tokens), (WARP,), args)]

    def rmsnorm(self, out: DeviceArray, x: DeviceArray, weight: DeviceArray, eps: float) -> list[Launch]:
        return _for_each_row(plain.rmsnorm, out, x, weight, float(eps))

    def matmul(self, out: DeviceArray, x: DeviceArray, weight: Matrix) -> list[Launch]:
        """A matvec for each token: slower than the tensor cores, but a trace gets all of float32's digits."""
        return [_matvec(Linear(x, (weight,)), out)]

    def add(self, out: DeviceArray, x: DeviceArray, y: DeviceArray) -> list[Launch]:
        return _for_each_value(plain.add, out, x, y, y.size)

    def scale(self, out: DeviceArray, x: DeviceArray, factor: float) -> list[Launch]:
        return _for_each_value(plain.scale, out, x, float(factor))

    def rope(
        self, out: DeviceArray, x: DeviceArray, cos: DeviceArray, sin: DeviceArray, pairing: Pairing
    ) -> list[Launch]:
        return _for_each_value(
            plain.rope, out, x, cos, sin, pairing == "adjacent", *x.shape[1:], cos.shape[1]
        )

    def attention_scores(
        self, out: DeviceArray, q: DeviceArray, keys: DeviceArray, scale: float
    ) -> list[Launch]:
        heads, tokens, seen = out.shape
        sizes = tokens, seen, heads, *keys.shape[1:]
        return _for_each_value(plain.attention_scores, out, q, keys, float(scale), *sizes)

    def softmax(self, out: DeviceArray, scores: DeviceArray) -> list[Launch]:
        return _for_each_row(plain.softmax, out, scores)

    def attention_mix(self, out: DeviceArray, weights: DeviceArray, values: DeviceArray) -> list[Launch]:
        heads, tokens, seen = weights.shape
        return _for_each_value(
            plain.attention_mix, out, weights, values, tokens, seen, heads, *values.shape[1:]
        )

    def swiglu(self, out: DeviceArray, gate: DeviceArray, up: DeviceArray) -> list[Launch]:
        return _for_each_value(plain.swiglu, out, gate, up)

    def append(self, out: DeviceArray, stored: DeviceArray, new: DeviceArray, start: int) -> list[Launch]:
        return _for_each_value(plain.append, out, stored, new, start, *stored.shape)


class InCache(NamedTuple):
    """One block's keys or values, in whichever cache a replay is given."""

    offset: int
    kv_heads: int
    context: int


class Fused(Plain):
    """Those, and the calls that fusion.py makes. These read from `step` how many of the rows are in use."""

    def __init__(self, step: DeviceArray) -> None:
        self.step = step
        self.scratch: dict[Any, DeviceArray] = {}

    def _scratch(self, name: str, size: int, dtype: Any = np.float32) -> DeviceArray:
        """Memory between two launches of one call. Every block of the model uses the same."""
        if (name, size) not in self.scratch:
            self.scratch[name, size] = DeviceArray((size,), dtype)
        return self.scratch[name, size]

    def room(self, out: DeviceArray) -> list[Launch]:
        return []

    def last_row(self, out: DeviceArray, x: DeviceArray) -> list[Launch]:
        return _for_each_value(plain.last_row, out, self.step, x)

    def linear(self, out: DeviceArray, *args: Any) -> list[Launch]:
        linear = Linear(*args)
        layer, tokens = _layer(linear), linear.x.shape[0]
        if tokens == 1:
            return [_matvec(linear, out)]
        halves = self._scratch("halves", tokens * 4 * matmul.padded_octets(layer.inputs), np.uint32)
        sizes, tile = self._scratch("sizes", tokens), matmul_tile(layer)
        threads = min(WARP * blocks(layer.inputs, 8 * WARP), 256)
        narrowing = self.step, linear.x, linear.norm, linear.eps, halves, sizes
        grid = blocks(tokens, tile.tokens), sum(layer.blocks(tile.rows))
        args = self.step, halves, sizes, *_ending(linear, out)
        return [
            Launch(matmul.narrow(layer.inputs, threads), (tokens,), (threads,), narrowing),
            Launch(matmul.matmul(layer, tile), grid, (tile.threads,), args, registers=2 * tile.rows),
        ]

    def rotate(
        self, out: DeviceArray, q: DeviceArray, k: DeviceArray, v: DeviceArray, q_norm: Any, k_norm: Any,
        eps: float, cos: DeviceArray, sin: DeviceArray, pairing: Pairing, keys: InCache, values: InCache,
    ) -> list[Launch]:  # fmt: skip
        tokens, heads, head_size = q.shape
        kernel = attention.rotate(Heads(heads, keys.kv_heads, head_size), cos.shape[1], pairing == "adjacent")
        grid = blocks(heads + 2 * keys.kv_heads, 4), tokens
        args = self.step, q, k, v, q_norm, k_norm, float(eps), cos, sin
        return [Launch(kernel, grid, (WARP, 4), (*args, keys.offset, values.offset, keys.context, out))]

    def attend(
        self, out: DeviceArray, q: DeviceArray, keys: InCache, values: InCache, scale: float
    ) -> list[Launch]:
        tokens, heads, head_size = q.shape
        shape, group = Heads(heads, keys.kv_heads, head_size), heads // keys.kv_heads
        args = self.step, q, keys.offset, values.offset, keys.context, float(scale)
        if tokens > 1:
            warps = min(blocks(tokens * group, 16), 4)
            grid = keys.kv_heads, blocks(tokens * group, 16 * warps)
            return [Launch(flash.flash(shape, warps), grid, (WARP * warps,), (*args, out), registers=255)]
        warps = max(n for n in range(1, 9) if group % n == 0)
        spans = SPANS if keys.context > 64 else 2  # a tiny context spares the simulator
        parts = self._scratch("mixes", spans * out.size), self._scratch("softmaxes", spans * heads * 2)
        attend, merge = attention.attend(shape, spans), attention.merge(head_size, spans)
        return [
            Launch(attend, (heads // warps, spans), (WARP, warps), (*args, *parts)),
            Launch(merge, (blocks(head_size, 16), heads), (WARP, 4), (self.step, *parts, out)),
        ]
