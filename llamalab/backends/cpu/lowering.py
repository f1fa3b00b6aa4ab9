"""Which kernels, with which arguments and in how many tasks, carry out each operation."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamalab.backends.cpu import attention, caches, deltanet, experts, kernels, tiles
from llamalab.backends.cpu.decoders import IN_INTEGERS, PLAIN, SHORT_GROUPS
from llamalab.backends.cpu.hardware import DOT_ROWS, MULTIPLIES_PAIRS, PANEL
from llamalab.backends.cpu.jobs import JobList
from llamalab.backends.cpu.matmul import NARROW, kernels_for, narrow_matvec_for
from llamalab.backends.cpu.panel_attention import PANEL_SLOTS, panel_attention
from llamalab.backends.cpu.panel_matmul import PATCH_COLUMNS, PATCH_ROWS, make_panels, matmul_for
from llamalab.backends.cpu.sinks import GROUP, round_activations
from llamalab.backends.operations import Pairing, Value
from llamalab.files.tensor import Tensor

# Up to so many tokens, `grouped_matmul` beats filling a panel with zeros: of floats, and of integers.
FEW_TOKENS, FEW_ROUNDED = PANEL * 3 // 4, min(PANEL * 3 // 4, 16)
# Multiplications. Each task starts with a wait for memory.
SHORTEST_TASK, MATVEC_TASK, MATMUL_TASK = 2**14, 2**20, 2**25
SPLITS = 16  # the most parts that attention cuts one token's cache into


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _rows_and_width(value: Value) -> tuple[int, int]:
    return math.prod(value.shape[:-1]), value.shape[-1]


class Lowering(JobList):
    """Has every operation, with its result first. Each adds its jobs.

    `places` is where the rows' caches will be listed, and `context` the most slots that any will have.
    `may_round` lets a matmul round its activations to 16 bits, where its format is then faster.
    """

    def __init__(
        self, threads: int, addresses: Mapping[Any, int], places: Value = None, context: int = 0,
        may_round: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(threads, addresses)
        self.places, self.context, self.may_round = places, context, may_round
        self.prepared: dict[str, Any] = {}  # what each buffer was last made from

    def is_prepared(self, name: str, *source: Any) -> bool:
        """Whether an earlier call left the buffer as this one needs it, as q's matmul does for k's."""
        was, self.prepared[name] = self.prepared.get(name), source
        return was == source

    def rounds_for(self, weight: Tensor) -> bool:
        return self.may_round and weight.type in IN_INTEGERS

    def rounded(self, x: Value, for_halves: bool = False) -> Value:
        name = "rounded for halves" if for_halves else "rounded"
        rounded = self.buffer(name, _size(x))
        if not self.is_prepared(name, x):
            self.small_job(round_activations, rounded, x, *_rows_and_width(x), for_halves)
        return rounded

    def for_matvec(self, x: Value, weight: Tensor) -> Value:
        """`x` as a matvec on this weight takes it, or None if that would round it and it must stay exact."""
        if weight.type not in IN_INTEGERS:
            return x
        return self.rounded(x, weight.type in SHORT_GROUPS) if self.rounds_for(weight) else None

    def streaming_tasks(self, weights: int) -> int:
        """Several for each thread where they are not too short, so that a slow core can take fewer."""
        wanted = max(weights / MATVEC_TASK, min(8 * weights / MATVEC_TASK, 3 * self.threads))
        return max(min(self.even(wanted), weights // SHORTEST_TASK), 1)

    def embed(self, out: Value, table: Tensor, ids: Value) -> None:
        self.small_job(
            kernels_for(table.type).embed, out, table, ids, *out.shape, scratch=out.shape[1] + GROUP
        )

    def rmsnorm(self, out: Value, x: Value, weight: Value, eps: float) -> None:
        self.small_job(kernels.rmsnorm, out, x, weight, *_rows_and_width(x), eps)

    def matmul(self, out: Value, x: Value, weight: Tensor) -> None:
        (tokens, inputs), outputs, chosen = x.shape, out.shape[1], kernels_for(weight.type)
        cost, streaming = tokens * outputs * inputs, self.streaming_tasks(outputs * inputs)
        is_rounded = MULTIPLIES_PAIRS and self.rounds_for(weight)  # if it comes to panels
        args: tuple[Any, ...]
        if weight.type == "F32":  # a thin matrix of floats takes long enough to read to be worth sharing
            streaming = max(streaming, min(weight.nbytes // SHORTEST_TASK, self.threads))
        if tokens == 1 and weight.type == "F32" and inputs in NARROW:
            self.job(
                narrow_matvec_for(inputs), out, x, weight, outputs, tasks=streaming, cost=cost, streams=weight
            )
        elif tokens in chosen.matvecs and (ready := self.for_matvec(x, weight)) is not None:
            args = out, ready, weight, outputs, inputs
            self.job(chosen.matvecs[tokens], *args, tasks=streaming, cost=cost, streams=weight)
        elif tokens <= (FEW_ROUNDED if is_rounded else FEW_TOKENS):
            one_group = self.buffer("one group", 4 * (1 + tokens)).view(np.int64)
            one_group[:] = 0, tokens, *np.arange(tokens).repeat(2)
            args, scratch = (out, x, weight, one_group, 1, outputs, inputs), DOT_ROWS * (inputs + GROUP)
            self.job(
                chosen.grouped_matmul, *args, tasks=streaming, cost=cost, scratch=scratch, streams=weight
            )
        else:
            count = math.ceil(tokens / PANEL)
            panels = self.buffer("panels", count * PANEL * inputs)
            if not self.is_prepared("panels", x, is_rounded):
                used = inputs // 2 + 3 * inputs // GROUP if is_rounded else inputs
                args = panels, self.rounded(x) if is_rounded else x, tokens, inputs, used
                self.job(make_panels, *args, tasks=count, cost=8 * tokens * used)
            tasks = self.even(min(outputs / PATCH_ROWS, cost / MATMUL_TASK))
            scratch = PATCH_ROWS * (PATCH_COLUMNS + count * PANEL)
            args = out, panels, weight, tokens, outputs, inputs
            self.job(matmul_for(weight.type, is_rounded), *args, tasks=tasks, cost=cost, scratch=scratch)

    def add(self, out: Value, x: Value, y: Value) -> None:
        rows, width = _rows_and_width(x)
        self.small_job(kernels.add, out, x, y, rows, width, width if y.shape == x.shape else 0)

    def scale(self, out: Value, x: Value, factor: float) -> None:
        self.small_job(kernels.scale, out, x, _size(x), factor)

    def rope(self, out: Value, x: Value, cos: Value, sin: Value, pairing: Pairing) -> None:
        self.small_job(kernels.rope, out, x, cos, sin, *x.shape, cos.shape[1], pairing == "adjacent")

    def append(self, out: Value, stored: Value, new: Value) -> None:
        self.small_job(caches.write, stored, new, self.places, *new.shape, size=_size(new))
        self.small_job(caches.read, out, stored, self.places, *out.shape, scratch=out.shape[2])

    def attention_scores(self, out: Value, q: Value, keys: Value, scale: float) -> None:
        args, cost = (out, q, keys, scale, *q.shape, *keys.shape[:2]), _size(out) * q.shape[2]
        self.job(kernels.attention_scores, *args, tasks=q.shape[1], cost=cost)

    def window(self, out: Value, scores: Value, size: int) -> None:
        self.small_job(kernels.window, out, scores, *scores.shape, size)

    def softmax(self, out: Value, scores: Value) -> None:
        self.small_job(kernels.softmax, out, scores, *_rows_and_width(scores))

    def attention_mix(self, out: Value, weights: Value, values: Value) -> None:
        args, cost = (out, weights, values, *out.shape, *values.shape[:2]), _size(weights) * out.shape[2]
        self.job(kernels.attention_mix, *args, tasks=out.shape[1], cost=cost)

    def attention(
        self, out: Value, q: Value, k: Value, v: Value, keys: Value, values: Value, scale: float, window: int
    ) -> None:
        """The fused call. A replay may be at any slot, so cost and scratch are for the longest cache."""
        (tokens, heads, head_size), kv_heads, places = q.shape, k.shape[1], self.places
        for stored, new in ((keys, k), (values, v)):
            self.small_job(caches.write, stored, new, places, *new.shape, size=_size(new))
        args = q, keys, values, places, scale, window, *q.shape, kv_heads
        cost, splits = 2 * _size(q) * self.context, max(SPLITS // tokens, 1)
        partial = self.buffer("partial", tokens * heads * splits * (attention.MIX + head_size))
        tasks = min(splits * tokens * kv_heads, 3 * self.threads)
        scratch = head_size + 4 * self.context
        attend = attention.attend_for(f"F{8 * keys.dtype.itemsize}")
        self.job(attend, partial, *args, splits, tasks=tasks, cost=cost, scratch=scratch)
        self.small_job(attention.merge, out, partial, places, window, *q.shape, splits, scratch=SPLITS)
        if tokens >= caches.SMALLEST_PANEL:
            scratch = (2 * head_size + self.context + 2 * tiles.TILE_ROWS) * PANEL
            scratch += PANEL_SLOTS * head_size
            tasks = heads * math.ceil(tokens / PANEL)
            self.job(panel_attention, out, *args, tasks=tasks, cost=cost, scratch=scratch)

    def swiglu(self, out: Value, gate: Value, up: Value) -> None:
        self.small_job(kernels.swiglu, out, gate, up, _size(out))

    def take_rows(self, out: Value, x: Value, rows: Value) -> None:
        self.small_job(kernels.take_rows, out, x, rows, *out.shape)

    def layernorm(self, out: Value, x: Value, weight: Value, bias: Value, eps: float) -> None:
        self.small_job(kernels.layernorm, out, x, weight, bias, *_rows_and_width(x), eps)

    def l2norm(self, out: Value, x: Value, eps: float) -> None:
        self.small_job(kernels.l2norm, out, x, *_rows_and_width(x), eps)

    def gelu(self, out: Value, x: Value) -> None:
        self.small_job(kernels.gelu, out, x, _size(x))

    def silu(self, out: Value, x: Value) -> None:
        self.small_job(kernels.silu, out, x, _size(x))

    def sigmoid(self, out: Value, x: Value) -> None:
        self.small_job(kernels.sigmoid, out, x, _size(x))

    def softcap(self, out: Value, x: Value, cap: float) -> None:
        self.small_job(kernels.softcap, out, x, _size(x), cap)

    def multiply(self, out: Value, x: Value, y: Value) -> None:
        rows = x.shape[0]
        self.small_job(kernels.multiply, out, x, y, rows, _size(x) // rows, _size(y) // rows)

    def columns(self, out: Value, x: Value, start: int, stop: int) -> None:
        self.small_job(kernels.columns, out, x, *_rows_and_width(x), start, stop - start)

    def top_k(self, out: Value, scores: Value, k: int) -> None:
        self.small_job(experts.top_k, out, scores, *scores.shape, k, size=k * _size(scores))

    def expert_shares(self, out: Value, scores: Value, chosen: Value) -> None:
        self.small_job(experts.expert_shares, out, scores, chosen, *scores.shape, chosen.shape[1])

    def expert_matmul(self, out: Value, x: Value, weights: Tensor, chosen: Value) -> None:
        (tokens, k, outputs), (count, _, inputs) = out.shape, weights.shape
        own, cost, sharing = kernels_for(weights.type), _size(out) * inputs, k // x.shape[1]
        parts = math.ceil(max(outputs * inputs / MATVEC_TASK, self.threads / k))  # of each expert's matrix
        args: tuple[Any, ...]
        # A decoded copy of an expert's rows pays only if more than two tokens use it.
        is_sparse = tokens == 1 or (weights.type not in PLAIN and tokens * k <= 2 * count)
        if is_sparse and (ready := self.for_matvec(x, weights)) is not None:
            args = out, ready, weights, chosen, tokens * k, sharing, outputs, inputs
            self.job(own.expert_matvec, *args, tasks=tokens * k * parts, cost=cost)
            return
        groups = self.buffer("groups", 2 * (count + 1 + 2 * tokens * k))
        if not self.is_prepared("groups", chosen, count, sharing):
            self.job(experts.group_by_expert, groups, chosen, tokens * k, count, sharing, tasks=1, cost=count)
        scratch = DOT_ROWS * (inputs + GROUP)
        args = out, x, weights, groups, count, outputs, inputs
        self.job(own.grouped_matmul, *args, tasks=count * parts, cost=cost, scratch=scratch)

    def expert_mix(self, out: Value, shares: Value, outputs: Value) -> None:
        self.small_job(experts.expert_mix, out, shares, outputs, *outputs.shape)

    def convolve(self, out: Value, x: Value, weight: Value, past: Value) -> None:
        args = out, x, weight, past, self.places, *x.shape, weight.shape[1]
        tasks = self.even(x.shape[1] / 1024)
        self.job(deltanet.convolve, *args, tasks=tasks, cost=16 * _size(x), scratch=_size(weight))

    def decay(self, out: Value, x: Value, rate: Value) -> None:
        self.small_job(deltanet.decay, out, x, rate, _size(x), x.shape[1])

    def delta_rule(
        self, out: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value, state: Value
    ) -> None:
        args, (_, heads, size) = (
            (out, q, k, v, decay, beta, state, self.places, *v.shape, k.shape[1]),
            v.shape,
        )
        self.job(deltanet.delta_rule, *args, tasks=heads, cost=4 * _size(v) * size, scratch=size)
