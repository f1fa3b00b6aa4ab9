"""Which kernel, with which arguments and in how many tasks, carries out each operation."""

import math
from collections.abc import Callable
from typing import Any

from llamalab.backends.contract import Pairing, Value
from llamalab.backends.cpu import attention, kernels, matmul
from llamalab.backends.cpu.compiling import Kernel
from llamalab.backends.cpu.decoders import GROUP
from llamalab.backends.cpu.matmul import PATCH_COLUMNS, PATCH_ROWS, TILE_ROWS, kernels_for
from llamalab.backends.cpu.replay import Job
from llamalab.backends.cpu.simd import PANEL
from llamalab.files.tensor import Tensor

FEW_TOKENS = max(PANEL // 4, 8)  # up to here, going token by token beats filling a panel with zeros
SMALLEST_TASK = 4096  # values; less is not worth handing to another thread
MATVEC_TASK = 2**20  # multiplications; each task starts with a wait for memory


def panel_tokens(tokens: int) -> int:
    return math.ceil(tokens / PANEL) * PANEL


class Lowering:
    """Has the operations of the contract, with their result first. Each adds its jobs to `jobs`.

    `address` says where a value is, `context` is the cache's size, and `start` is the first token's slot.
    """

    def __init__(
        self, address: Callable[[Value], int], threads: int, context: int = 0, start: int = 0
    ) -> None:
        self.address, self.threads, self.context, self.start = address, threads, context, start
        self.jobs: list[Job] = []

    def job(self, kernel: Kernel, tasks: int, cost: int, scratch: int = 0, **arguments: Any) -> None:
        words = {
            name: self.address(a) if hasattr(a, "shape") and a.shape else a for name, a in arguments.items()
        }
        self.jobs.append(Job(kernel, words, tasks, cost, scratch))

    def small_job(self, kernel: Kernel, like: Value, **arguments: Any) -> None:
        """For an operation that spends a few instructions on each value of `like`."""
        size = math.prod(like.shape)
        self.job(kernel, max(min(size // SMALLEST_TASK, 2 * self.threads), 1), 8 * size, **arguments)

    def even(self, tasks: float) -> int:
        """At least that many tasks, and equally many for each thread, so that they end together."""
        return math.ceil(tasks / self.threads) * self.threads

    def embed(self, out: Value, table: Tensor, ids: Value) -> None:
        tokens, dim = out.shape
        kernel = kernels_for(table.type).embed
        self.small_job(
            kernel, out, scratch=dim + GROUP, out=out, table=table, ids=ids, tokens=tokens, dim=dim
        )

    def rmsnorm(self, out: Value, x: Value, weight: Value, eps: float) -> None:
        rows, width = math.prod(x.shape[:-1]), x.shape[-1]
        self.small_job(kernels.rmsnorm, x, out=out, x=x, weight=weight, rows=rows, width=width, eps=eps)

    def make_panels(self, out: Value, x: Value) -> None:
        tokens, inputs = x.shape
        self.job(
            matmul.make_panels, out.shape[0], 8 * tokens * inputs, out=out, x=x, tokens=tokens, inputs=inputs
        )

    def matmul(self, out: Value, x: Value, weight: Tensor) -> None:
        """`x` is (tokens, inputs) for a few tokens, and the result of `make_panels` for more."""
        tokens, (outputs, inputs), chosen = out.shape[0], weight.shape, kernels_for(weight.type)
        common = dict(out=out, weight=weight, tokens=tokens, outputs=outputs, inputs=inputs)
        cost = tokens * outputs * inputs
        if tokens <= FEW_TOKENS:
            self.job(
                chosen.matvec, self.even(cost / MATVEC_TASK), cost, tokens * (inputs + GROUP), x=x, **common
            )
        else:
            scratch = PATCH_ROWS * (PATCH_COLUMNS + panel_tokens(tokens))
            self.job(chosen.matmul, self.even(outputs / PATCH_ROWS), cost, scratch, panels=x, **common)

    def add(self, out: Value, x: Value, y: Value) -> None:
        rows, width = x.shape
        y_stride = width if len(y.shape) == 2 else 0
        self.small_job(kernels.add, x, out=out, x=x, y=y, rows=rows, width=width, y_stride=y_stride)

    def scale(self, out: Value, x: Value, factor: float) -> None:
        self.small_job(kernels.scale, x, out=out, x=x, size=math.prod(x.shape), factor=factor)

    def rope(self, out: Value, x: Value, cos: Value, sin: Value, pairing: Pairing) -> None:
        sizes = dict(zip(("tokens", "heads", "head_size"), x.shape, strict=True), pairs=cos.shape[1])
        self.small_job(
            kernels.rope, x, out=out, x=x, cos=cos, sin=sin, adjacent=pairing == "adjacent", **sizes
        )

    def attention_sizes(self, q: Value, keys: Value) -> dict[str, int]:
        tokens, heads, head_size = q.shape
        group, stride = heads // keys.shape[1], self.context * head_size
        return dict(
            tokens=tokens, heads=heads, head_size=head_size, group=group, stride=stride, start=self.start
        )

    def attention_scores(self, out: Value, q: Value, keys: Value, scale: float) -> None:
        sizes, cost = self.attention_sizes(q, keys), math.prod(out.shape) * q.shape[2]
        self.job(attention.attention_scores, q.shape[1], cost, out=out, q=q, keys=keys, scale=scale, **sizes)

    def softmax(self, out: Value, scores: Value) -> None:
        heads, tokens, seen = scores.shape
        self.small_job(attention.softmax, scores, out=out, scores=scores, rows=heads * tokens, seen=seen)

    def attention_mix(self, out: Value, weights: Value, values: Value) -> None:
        sizes, cost = self.attention_sizes(out, values), math.prod(weights.shape) * out.shape[2]
        self.job(
            attention.attention_mix, out.shape[1], cost, out=out, weights=weights, values=values, **sizes
        )

    def attention(self, out: Value, q: Value, keys: Value, values: Value, scale: float) -> None:
        tokens, heads, head_size = q.shape
        common = dict(out=out, q=q, keys=keys, values=values, scale=scale, **self.attention_sizes(q, keys))
        cost = 2 * math.prod(q.shape) * self.context  # at most: a replay may be at any slot
        if tokens <= FEW_TOKENS:
            self.job(attention.attention, heads, cost, 2 * self.context, **common)
        else:
            scratch = (2 * head_size + self.context + 2 * TILE_ROWS) * PANEL
            self.job(
                attention.panel_attention, heads * panel_tokens(tokens) // PANEL, cost, scratch, **common
            )

    def swiglu(self, out: Value, gate: Value, up: Value) -> None:
        self.small_job(kernels.swiglu, gate, out=out, gate=gate, up=up, size=math.prod(gate.shape))

    def append(self, out: Value, stored: Value, new: Value, start: int) -> None:
        sizes = dict(zip(("tokens", "kv_heads", "head_size"), new.shape, strict=True), context=self.context)
        self.small_job(kernels.append, new, out=stored, new=new, start=start, **sizes)

    def last_row(self, out: Value, x: Value) -> None:
        tokens, dim = x.shape
        self.small_job(
            kernels.scale, out, out=out, x=self.address(x) + 4 * (tokens - 1) * dim, size=dim, factor=1.0
        )
