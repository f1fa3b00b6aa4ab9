"""Where the time of one pass on the CPU goes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, whole_number
from llamalab.backends.contract import Step, Value
from llamalab.backends.threads import cpu_threads
from llamalab.measure.accounting import tensor_group
from llamalab.measure.limits import require_cpu, shortest
from llamalab.model.model import Model
from llamalab.model.weights import distinct

PARTS = ("feed-forward matrices", "attention matrices", "output matrix", "attention itself", "all the rest")


def time_by_operation(model: Model, tokens: int = 1, depth: int = 0) -> dict[str, float]:
    """The seconds that each of `PARTS` takes, in a pass of `tokens` tokens that follow `depth` others."""
    require_cpu(model)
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
    from llamalab.backends.cpu.backend import Program

    program = Program(model._forward, step, storage.shape, cpu_threads())
    program.replay(step, storage)
    parts = np.array([part(job.kernel.name, [*job.arguments.values()]) for job in program.jobs])
    tables = {name: program.table.only(parts == name) for name in dict.fromkeys(parts.tolist())}
    seconds = dict.fromkeys(tables, math.inf)
    for _ in range(3 if len(step.ids) > 16 else 10):
        for name, table in tables.items():
            seconds[name] = min(seconds[name], shortest(table.run, 1))
    return seconds
