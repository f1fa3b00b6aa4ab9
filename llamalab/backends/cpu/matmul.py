"""`x @ weight.T`, where nearly all the time goes: which kernel does it, and in how many tasks.

    Tokens    Quantised weights    Weights in F32, F16 or BF16
    one       gemv.py              float_gemv.py
    a few     gemv.py              float_small_gemm.py
    many      gemm.py              float_gemm.py

A mixture of experts uses the same kernels, with a matrix for each expert.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamalab._integers import ceil_div
from llamalab.backends.cpu import experts, float_gemm, gemm, gemv, hardware
from llamalab.backends.cpu.activations import RECORD, quantiser_for
from llamalab.backends.cpu.dot_products import MANY_TOKENS, choose
from llamalab.backends.cpu.float_gemv import NARROW, STEP, float_gemv_for, narrow_gemv_for
from llamalab.backends.cpu.float_small_gemm import float_small_gemm_for
from llamalab.backends.cpu.hardware import PANEL
from llamalab.backends.cpu.jobs import JobList
from llamalab.backends.operations import Value
from llamalab.files.formats import QUANTISED
from llamalab.files.tensor import Tensor

FEW_TOKENS = PANEL * 3 // 4  # up to so many, float_small_gemm.py beats filling a panel with zeros
# The sizes of tasks, in multiplications. Each task starts with a wait for memory, so short ones are slow.
SHORTEST_TASK, GEMV_TASK, GEMM_TASK = 2**14, 2**20, 2**25
ONLY_MATRIX = np.zeros(1, np.int64)  # what is `chosen` where there are no experts


class MatmulJobs(JobList):
    """`precision` is that of the activations that meet quantised weights: "float32", "int16" or "int8"."""

    def __init__(self, threads: int, addresses: Mapping[Any, int], precision: str) -> None:
        # Arm without `sdot` multiplies integers no faster than floats.
        has_only_floats = hardware.IS_ARM and not hardware.HAS_SDOT
        super().__init__(threads, addresses)
        self.precision = "float32" if has_only_floats and precision == "int16" else precision
        self.prepared: dict[str, Any] = {}  # what each buffer was last made from

    def matmul(self, out: Value, x: Value, weight: Tensor) -> None:
        (tokens, inputs), outputs, is_quantised = x.shape, out.shape[1], weight.type in QUANTISED
        cost, tasks = tokens * outputs * inputs, self.streaming_tasks(weight)
        if tokens == 1 and weight.type == "F32" and inputs in NARROW:
            self.job(narrow_gemv_for(inputs), out, x, weight, outputs, tasks=tasks, cost=cost, streams=weight)
        elif tokens <= (gemv.MOST_TOKENS if self.is_in_integers(weight) else 1):
            self.gemv(out, x, weight, ONLY_MATRIX, tokens=tokens, sharing=1, tasks=tasks)
        elif is_quantised or tokens <= FEW_TOKENS:
            groups = self.buffer("one group", 4 * (1 + tokens)).view(np.int64)
            groups[:] = experts.one_group(tokens)
            self.gemm(out, x, weight, groups, matrices=1, tasks=max(tasks, self.even(cost / GEMM_TASK)))
        else:
            self.gemm_in_panels(out, x, weight)

    def expert_matmul(self, out: Value, x: Value, weights: Tensor, chosen: Value) -> None:
        (tokens, k, outputs), (count, _, inputs) = out.shape, weights.shape
        choices, sharing = tokens * k, k // x.shape[1]
        tasks_each = math.ceil(max(outputs * inputs / GEMV_TASK, self.threads / k))
        # Packing an expert's weights pays only if several tokens use it.
        if tokens == 1 or (weights.type in QUANTISED and 2 * choices <= count):
            self.gemv(out, x, weights, chosen, tokens=1, sharing=sharing, tasks=choices * tasks_each)
            return
        groups = self.buffer("groups", 2 * (count + 1 + 2 * choices))
        if not self.is_prepared("groups", chosen, count, sharing):
            self.job(experts.group_by_expert, groups, chosen, choices, count, sharing, tasks=1, cost=count)
        self.gemm(out, x, weights, groups, matrices=count, tasks=count * tasks_each)

    def gemv(
        self, out: Value, x: Value, weights: Tensor, chosen: Value, *, tokens: int, sharing: int, tasks: int
    ) -> None:
        if weights.type in QUANTISED:
            kernel, scratch = gemv.gemv_for(weights.type, self.precision, tokens), 0
        else:
            kernel, scratch = float_gemv_for(weights.type), STEP
        outputs, inputs = weights.shape[-2:]
        args = out, self.quantised(x, weights, tokens), weights, chosen, math.prod(chosen.shape), sharing
        cost, streams = math.prod(out.shape) * inputs, weights if chosen is ONLY_MATRIX else None
        self.job(kernel, *args, outputs, inputs, tasks=tasks, cost=cost, scratch=scratch, streams=streams)

    def gemm(
        self, out: Value, x: Value, weights: Tensor, groups: Value, *, matrices: int, tasks: int
    ) -> None:
        rows, (outputs, inputs) = math.prod(out.shape[:-1]), weights.shape[-2:]
        if weights.type in QUANTISED:
            kernel, scratch = gemm.gemm_for(weights.type, self.precision), gemm.scratch_floats(rows)
        else:
            kernel, scratch = float_small_gemm_for(weights.type), STEP
        args = out, self.quantised(x, weights, MANY_TOKENS), weights, groups, matrices, outputs, inputs
        cost, streams = rows * outputs * inputs, weights if matrices == 1 else None
        self.job(kernel, *args, tasks=tasks, cost=cost, scratch=scratch, streams=streams)

    def gemm_in_panels(self, out: Value, x: Value, weight: Tensor) -> None:
        (tokens, inputs), outputs = x.shape, out.shape[1]
        count, cost = ceil_div(tokens, PANEL), tokens * outputs * inputs
        panels = self.buffer("panels", count * PANEL * inputs)
        if not self.is_prepared("panels", x):
            self.job(float_gemm.make_panels, panels, x, tokens, inputs, tasks=count, cost=8 * tokens * inputs)
        tasks = self.even(min(outputs / float_gemm.BLOCK_ROWS, cost / GEMM_TASK))
        scratch = float_gemm.BLOCK_ROWS * (float_gemm.BLOCK_COLUMNS + count * PANEL)
        args = out, panels, weight, tokens, outputs, inputs
        self.job(float_gemm.float_gemm_for(weight.type), *args, tasks=tasks, cost=cost, scratch=scratch)

    def is_in_integers(self, weight: Tensor) -> bool:
        return weight.type in QUANTISED and self.precision != "float32"

    def quantised(self, x: Value, weight: Tensor, tokens: int) -> Value:
        """`x` as the kernels for this weight take it. Activations that meet floats stay floats."""
        if not self.is_in_integers(weight):
            return x
        product, size = choose(weight.type, self.precision, tokens), math.prod(x.shape)
        records = self.buffer(product.layout, size // RECORD * product.record_bytes // 4)
        if not self.is_prepared(product.layout, x):
            self.small_job(
                quantiser_for(self.precision, product.layout), records, x, size // RECORD, size=size
            )
        return records

    def is_prepared(self, name: str, *source: Any) -> bool:
        """Whether an earlier call left the buffer as this one needs it, as q's matmul does for k's."""
        was, self.prepared[name] = self.prepared.get(name), source
        return was == source

    def streaming_tasks(self, weight: Tensor) -> int:
        """Several for each thread where they are not too short, so that a slow core can take fewer."""
        # A quantised task starts ROWS streams of weights, so it must be longer to repay its start.
        short_task = GEMV_TASK // 2 if weight.type in QUANTISED else GEMV_TASK // 8
        wanted = max(weight.size / GEMV_TASK, min(weight.size / short_task, 3 * self.threads))
        tasks = max(min(self.even(wanted), weight.size // SHORTEST_TASK), 1)
        if weight.type == "F32":  # a thin matrix of floats takes long enough to read to be worth sharing
            return max(tasks, min(weight.nbytes // SHORTEST_TASK, self.threads))
        return tasks
