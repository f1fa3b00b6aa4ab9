"""Run operations one at a time from Python: a whole forward pass, or only the callbacks of a replay.

Most operations treat each row on its own, and take all the step's rows at once: that is what batching gains.
Those in which tokens meet, such as attention, are called once for each sequence.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llamalab.backends.contract import NO_HOOKS, Backend, Forward, Hooks, Step
from llamalab.backends.layout import Layout, Store, Stored
from llamalab.backends.operations import CALLABLE, Ops, Value
from llamalab.backends.recording import SEE, Call, Placeholder, Recording


class Ragged(list):
    """A value of each sequence, where their shapes differ: its keys so far, say, or its scores."""


class StepOps:
    """The backend's operations and a user's replacements, made to take a step of any number of sequences."""

    def __init__(self, backend: Backend, step: Step, hooks: Hooks) -> None:
        self.backend, self.step, self.replacements = backend, step, hooks.replacements

    def __getattr__(self, name: str) -> Callable[..., Value]:
        function = self.replacements.get(name) or getattr(self.backend.ops, name)
        return function if len(self.step.spans) == 1 else partial(self.by_sequence, name, function)

    def by_sequence(self, name: str, function: Callable[..., Value], *args: Value) -> Value:
        operation = CALLABLE[name]
        has_ragged_argument = any(isinstance(arg, Ragged) for arg in args)
        if not operation.by_sequence and not has_ragged_argument:
            return function(*args)
        parts = [
            self.split(arg) if isinstance(arg, Ragged) or parameter in operation.by_sequence
            else [arg] * len(self.step.spans)
            for parameter, arg in zip(operation.parameters, args, strict=True)
        ]  # fmt: skip
        results = Ragged(map(function, *parts))
        if operation.is_ragged(has_ragged_argument):
            return results
        return np.concatenate([self.backend.to_numpy(result) for result in results])

    def split(self, value: Value) -> list[Value]:
        return value if isinstance(value, Ragged) else [value[rows] for rows in self.step.rows]


def stored_in(step: Step, store: Store) -> Stored | Ragged:
    """One store, in the cache of each of the step's sequences."""
    if len(step.spans) == 1:
        return Stored(store, step.spans[0])
    return Ragged(Stored(store, span) for span in step.spans)


def step_through(
    backend: Backend, forward: Forward, layout: Layout, step: Step, hooks: Hooks = NO_HOOKS
) -> Value:
    """Carry out each call of the forward pass as it comes."""
    is_plain = len(step.spans) == 1 and not hooks.replacements
    ops: Ops = backend.ops if is_plain else StepOps(backend, step, hooks)
    inputs = {name: backend.from_numpy(array) for name, array in step.inputs.items()}
    stores = [[stored_in(step, store) for store in block] for block in layout.blocks]
    logits = forward(ops, inputs, stores, hooks)
    return backend.from_numpy(logits) if isinstance(logits, np.ndarray) else logits


class Callbacks:
    """Carries out the callbacks of one replay. `locate` finds a value in the program's memory."""

    def __init__(
        self,
        backend: Backend,
        recording: Recording,
        step: Step,
        hooks: Hooks,
        locate: Callable[[Placeholder], Value],
    ) -> None:
        self.recording, self.step, self.locate = recording, step, locate
        self.ops, self.see = StepOps(backend, step, hooks), hooks.see
        self.ragged: dict[Any, Value] = {}  # by source. These have no place in the program's memory
        self.reads: Counter[Any] = Counter()

    def run(self, call: Call) -> Value | None:
        """Returns the result if the program must copy it into its memory, and otherwise None."""
        op, *args = call.args
        function = self.see if op == SEE else getattr(self.ops, op)
        result = function(*map(self.value, args))
        if call.out.ragged:
            self.ragged[call.out.source] = result
        return result if call.out.nbytes and not call.out.ragged else None

    def value(self, arg: Any) -> Value:
        if not isinstance(arg, Placeholder):
            return arg
        if isinstance(arg.source, Store):
            return stored_in(self.step, arg.source)
        if not arg.ragged:
            return self.locate(arg)
        # A block's attention scores can be large, so let go of them as soon as their last reader has them.
        self.reads[arg.source] += 1
        is_last_reader = self.reads[arg.source] == self.recording.readers[arg.source]
        return self.ragged.pop(arg.source) if is_last_reader else self.ragged[arg.source]
