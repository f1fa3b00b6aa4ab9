"""Where the time of one pass on the CPU goes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, whole_number
from llamalab.backends.contract import LAST_ROWS, Hooks, Step
from llamalab.backends.layout import Span, Stored
from llamalab.backends.operations import CALLABLE, Value
from llamalab.backends.stepping import StepOps, step_through
from llamalab.measure.limits import require_cpu, shortest
from llamalab.model.checks import check_length
from llamalab.model.engine import Engine
from llamalab.model.model import Model, engine_of
from llamalab.model.weights import with_adapter_matrices
from llamalab.sizing.accounting import tensor_group

PARTS = ("feed-forward matrices", "attention matrices", "output matrix", "attention itself", "all the rest")
MIXING = ("attention", "attention_scores", "window", "softmax", "attention_mix", "convolve", "delta_rule")
Classifier = Callable[[str, tuple[Value, ...]], str]  # from an operation and its arguments to its part


def time_by_operation(model: Model, tokens: int = 1, depth: int = 0) -> dict[str, float]:
    """The seconds that each of `PARTS` takes, in a pass of `tokens` tokens that follow `depth` others."""
    require_cpu(model)
    engine, tokens, depth = engine_of(model), whole_number("tokens", tokens, 1), whole_number("depth", depth)
    if tokens > engine.backend.chunk:
        raise LlamalabError(f"One pass takes at most {engine.backend.chunk} tokens, not {tokens}.")
    check_length(engine, depth + tokens, model.config.context, "This pass and its depth have")
    span = Span(
        engine.backend.new_storage(engine.layout.nbytes(depth + tokens)), depth + tokens, depth, tokens
    )
    for store in engine.layout.stores(per_slot=True):
        Stored(store, span).view()[:] = 0.01  # the time does not depend on the values, so no prompt need run
    ids = np.random.default_rng(0).integers(model.config.vocabulary, size=tokens)  # for a router to differ on
    positions = depth + np.arange(tokens)
    inputs = engine.inputs(ids, positions) | {LAST_ROWS: np.array([tokens - 1])}
    groups = {
        id(weight): tensor_group(name, weight.shape)
        for name, weight in with_adapter_matrices(engine.weights).items()
    }

    def part(operation: str, args: tuple[Value, ...]) -> str:
        if operation.endswith("matmul"):
            return name if (name := f"{groups[id(args[1])]} matrices") in PARTS else "output matrix"
        return "attention itself" if operation in MIXING else "all the rest"

    step = Step(inputs, (span,))
    hooks = engine.hooks(step, [positions])
    timer = _replayed if engine.runner and not engine.edits and not engine.replacements else _stepped
    return dict.fromkeys(PARTS, 0.0) | timer(engine, step, hooks, part)


def _stepped(engine: Engine, step: Step, hooks: Hooks, part: Classifier) -> dict[str, float]:
    """With a stopwatch around each call."""
    ops, seconds = StepOps(engine.backend, step, hooks), defaultdict[str, float](float)

    def timed(operation: str, *args: Value) -> Value:
        began = time.perf_counter()
        result = getattr(ops, operation)(*args)
        seconds[part(operation, args)] += time.perf_counter() - began
        return result

    timed_hooks = hooks._replace(
        replacements={operation: partial(timed, operation) for operation in CALLABLE}
    )
    for _ in range(2):  # the first warms up
        seconds.clear()
        step_through(engine.backend, engine.forward, engine.layout, step, timed_hooks)
    return seconds


def _replayed(engine: Engine, step: Step, hooks: Hooks, part: Classifier) -> dict[str, float]:
    """Calling a small kernel from Python takes longer than it runs. So replay each part's jobs on their own.

    The parts take turns, so that each finds the CPU's cache full of the others' weights, as in a real pass.
    """
    replayer: Any = engine.runner
    program = replayer.program(step, hooks.breakpoints)
    program.replay(engine.backend, step, hooks)
    (whole,) = program.segments
    parts = np.array([part(job.call.op, job.call.args) for job in whole.jobs])
    tables = {name: whole.only(parts == name) for name in dict.fromkeys(parts.tolist())}
    seconds = dict.fromkeys(tables, math.inf)
    for _ in range(3 if step.tokens > 16 else 10):
        for name, table in tables.items():
            seconds[name] = min(seconds[name], shortest(table.run, 1))
    return seconds
