"""What bounds a model's speed on this CPU: the two roofs, and the time that each operation takes."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, brief, whole_number
from llamalab.backends.contract import Step, Value
from llamalab.measure.accounting import tensor_group
from llamalab.measure.benchmark import bandwidth
from llamalab.model.model import Model
from llamalab.model.weights import distinct

PARTS = ("feed-forward matrices", "attention matrices", "output matrix", "attention itself", "all the rest")


@dataclass(frozen=True, kw_only=True)
class Roofline:
    name: str
    bandwidth: float  # bytes per second
    flops: float  # per second, in NumPy's product of two large float32 matrices
    passes: dict[int, tuple[float, float]]  # by tokens in the pass: (FLOPs per byte, FLOPs per second)


def roofline(model: Model) -> Roofline:
    """Measure both roofs, and passes of 1, 2, 4, ... 256 tokens. Only the matrices' work is counted."""
    _require_cpu(model)
    square = np.ones((2048, 2048), np.float32)
    flops = 2 * len(square) ** 3 / _best(lambda: square @ square, 4)
    limit = bandwidth()
    weights = distinct(model.weights)
    if "output.weight" in weights:  # the embedding table is then only looked up
        del weights["token_embd.weight"]
    size, nbytes = sum(w.size for w in weights.values()), sum(w.nbytes for w in weights.values())
    cache, passes = model.new_cache(), {}

    def run(tokens: int) -> None:
        cache.truncate(0)
        model.logits([0] * tokens, cache=cache)

    for tokens in (2**power for power in range(9) if 2**power <= model.config.context):
        work = 2 * size * tokens
        passes[tokens] = work / nbytes, work / _best(partial(run, tokens), 3 if tokens > 16 else 6)
    name = f"{model.config.name}, {model.weights.type}, on {model.backend}"
    return Roofline(name=name, bandwidth=limit, flops=flops, passes=passes)


def time_by_operation(model: Model, tokens: int = 1, depth: int = 0) -> dict[str, float]:
    """The seconds that each of `PARTS` takes, in a pass of `tokens` tokens that follow `depth` others."""
    _require_cpu(model)
    tokens, depth = whole_number("tokens", tokens, 1), whole_number("depth", depth)
    if tokens > model._backend.chunk:
        raise LlamalabError(f"One pass takes at most {model._backend.chunk} tokens, not {tokens}.")
    model._check_length(depth + tokens, "This pass and its depth have")
    storage = model.new_cache()._storage
    storage[..., :depth, :] = 0.01  # the time does not depend on the values, so no prompt need be run
    step = Step(np.zeros(tokens, np.int64), *model._rope.rows(depth + np.arange(tokens)), depth, True)
    matrices = {
        weight.data.ctypes.data: f"{tensor_group(name, weight.shape)} matrices"
        for name, weight in distinct(model._placed).items()
        if len(weight.shape) > 1
    }

    def part(operation: str, addresses: list[int]) -> str:
        if operation.startswith(("matmul", "matvec")):
            group = next(matrices[address] for address in addresses if address in matrices)
            return group if group in PARTS else "output matrix"
        return "attention itself" if "attention" in operation or operation == "softmax" else "all the rest"

    timer = _replayed if model.backend == "numba" and not model._replacements else _stepped
    return dict.fromkeys(PARTS, 0.0) | timer(model, step, storage, part)


def _stepped(model: Model, step: Step, storage: Value, part: Callable[..., str]) -> dict[str, float]:
    """With a stopwatch around each call."""
    ops, seconds = model._ops(), defaultdict[str, float](float)

    class Timed:
        def __getattr__(self, operation: str) -> Callable[..., Value]:
            def call(*args: Value) -> Value:
                name = part(operation, [args[1].data.ctypes.data] if operation == "matmul" else [])
                began = time.perf_counter()
                result = getattr(ops, operation)(*args)
                seconds[name] += time.perf_counter() - began
                return result

            return call

    timed: Any = Timed()
    for _ in range(2):  # the first warms up
        seconds.clear()
        model._backend.step_through(model._forward, timed, step, storage)
    return seconds


def _replayed(model: Model, step: Step, storage: Value, part: Callable[..., str]) -> dict[str, float]:
    """Calling a small kernel from Python takes longer than it runs. So replay each part's jobs on their own.

    The parts take turns, so that each finds the CPU's cache full of the others' weights, as in a real pass.
    """
    from llamalab.backends.cpu import attention, kernels, matmul, replay
    from llamalab.backends.cpu.backend import Program
    from llamalab.backends.cpu.compiling import Kernel
    from llamalab.backends.threads import cpu_threads

    program = Program(model._forward, step, storage.shape, cpu_threads())
    program.replay(step, storage)
    known = [*vars(attention).values(), *vars(kernels).values(), matmul.make_panels]
    for weight in distinct(model._placed).values():
        known += matmul.kernels_for(weight.type) if len(weight.shape) > 1 else ()
    names = {k.address: k.name for k in known if isinstance(k, Kernel) and "address" in vars(k)}
    rows = program.table.rows
    parts = np.array([part(names[row[replay.KERNEL]], row[replay.ARGUMENTS :]) for row in rows.tolist()])
    tables = {}
    for name in dict.fromkeys(parts.tolist()):
        tables[name] = table = copy.copy(program.table)
        table.rows = rows[parts == name]
        ends = np.cumsum(table.rows[:, replay.TASKS])
        table.rows[:, replay.FIRST] = table.rows[:, replay.AFTER] = ends - table.rows[:, replay.TASKS]
        table.tasks = int(ends[-1])
    seconds = dict.fromkeys(tables, math.inf)
    for _ in range(3 if len(step.ids) > 16 else 10):
        for name, table in tables.items():
            seconds[name] = min(seconds[name], _best(table.run, 1))
    return seconds


def _best(work: Callable[[], object], repeats: int) -> float:
    """Whatever else the machine does can only add time, so the shortest run is the truest."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def _require_cpu(model: Model) -> None:
    if not isinstance(model, Model):
        raise LlamalabError(f"Expected a model from llamalab.load, not {brief(model)}.")
    if model.backend == "cuda":
        raise LlamalabError('This measures the CPU. Load the model with backend="numba".')
