"""Record the forward pass as a list of calls, without computing anything.

The forward pass never looks inside a value. So it can be run on placeholders that have only a shape, and
the calls that it makes are the same for every token. A fast backend turns that list into its own program
once, and replays the program.

Some calls cannot be compiled into a program: a user's own functions, and those whose shapes depend on the
length of the text. They are recorded as *callbacks*. A replay runs up to a callback, hands it to Python
(see stepping.py), and goes on.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.backends.contract import Breakpoints, Forward, Hooks, Step
from llamalab.backends.layout import Layout, Store, Stored
from llamalab.backends.operations import CALLABLE, OPERATIONS, Shape, Value

CALLBACK = "callback"  # the `op` of a call that Python carries out. Its first argument says what to do:
SEE = "see"  # either the name of an operation, or this, to show a value to the user's code
NO_BREAKPOINTS = Breakpoints()


class Input(NamedTuple):
    """The source of one of a step's inputs."""

    name: str


class CallOutput:
    """The source of a value that a call makes. Each is its own."""


@dataclass(frozen=True)
class Placeholder:
    """Stands for a value. Placeholders with one `source` are the same memory in different shapes."""

    shape: Shape
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009 (it cannot change)
    source: Input | CallOutput | Store = field(default_factory=CallOutput)
    ragged: bool = False  # each sequence has one of its own, whose shape depends on the sequence's length

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshape(self, *shape: int) -> "Placeholder":
        return replace(self, shape=np.broadcast_to(False, self.shape).reshape(shape).shape)


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]  # placeholders, placed weights and constants
    out: Placeholder

    def reads(self) -> Iterator[Placeholder]:
        """The placeholders among the arguments. A fused call may have tuples of them."""
        groups = (arg if isinstance(arg, tuple) else (arg,) for arg in self.args)
        return (arg for group in groups for arg in group if isinstance(arg, Placeholder))

    @property
    def has_side_effects(self) -> bool:
        return self.op == CALLBACK or any(isinstance(arg.source, Store) for arg in self.reads())


class Recording:
    """Calls in their order, and the data flow between them. Those that have no effect are left out."""

    def __init__(self, calls: list[Call], result: Placeholder) -> None:
        self.result = result
        self.readers: Counter[Any] = Counter([result.source])  # by source
        self.calls: list[Call] = []
        for call in reversed(calls):
            if self.readers[call.out.source] or call.has_side_effects:
                self.readers.update(arg.source for arg in call.reads())
                self.calls.append(call)
        self.calls.reverse()
        self.makers = {call.out.source: call for call in self.calls}

    def maker(self, value: Value, op: str) -> Call | None:
        """The call that made `value`, if that was an `op`, and in this very shape."""
        call = self.makers.get(value.source) if isinstance(value, Placeholder) else None
        return call if call and call.op == op and call.out == value else None

    def absorbable(self, value: Value, op: str) -> Call | None:
        """The same, if `value` has just one reader, which may therefore take the call in."""
        call = self.maker(value, op)
        return call if call and self.readers[value.source] == 1 else None


class Recorder:
    """Has every operation. Each notes its call and returns a placeholder."""

    def __init__(self, breakpoints: Breakpoints = NO_BREAKPOINTS) -> None:
        self.breakpoints = breakpoints
        self.calls: list[Call] = []
        self.named: dict[str, Placeholder] = {}  # every value that a trace could have

    def __getattr__(self, op: str) -> Callable[..., Placeholder]:
        if op not in OPERATIONS and op not in self.breakpoints.replaced:
            raise LlamalabError(f"There is no operation {op!r}. There are: {', '.join(OPERATIONS)}.")
        return partial(self.note, op)

    def note(self, op: str, *args: Value) -> Placeholder:
        operation = CALLABLE[op]
        ragged = operation.is_ragged(any(getattr(arg, "ragged", False) for arg in args))
        out = Placeholder(operation.shape(*args), np.dtype(operation.dtype), ragged=ragged)
        call = Call(op, args, out)
        self.calls.append(_as_callback(call) if op in self.breakpoints.replaced else call)
        return out

    def see(self, name: str, value: Placeholder) -> Placeholder:
        self.named[name] = value
        # An edit of the cache's own values is written back to the cache, and so makes no new value.
        if name in self.breakpoints.edited and not isinstance(value.source, Store):
            edited = replace(value, source=CallOutput())
            self.calls.append(Call(CALLBACK, (SEE, name, value), edited))
            return edited
        if name in self.breakpoints.edited or name in self.breakpoints.kept:
            self.calls.append(Call(CALLBACK, (SEE, name, value), Placeholder((0,))))
        return value

    def run(self, forward: Forward, layout: Layout, step: Step) -> Recording:
        """The step's rows count as one sequence, the first."""
        span = step.spans[0]._replace(tokens=step.tokens)
        inputs = {name: Placeholder(a.shape, a.dtype, Input(name)) for name, a in step.inputs.items()}
        stores = [[Placeholder(Stored(s, span).shape, s.dtype, s) for s in block] for block in layout.blocks]
        result = forward(self, inputs, stores, Hooks(self.breakpoints, see=self.see))
        return Recording(self.calls, result)


def record(
    forward: Forward, layout: Layout, step: Step, breakpoints: Breakpoints = NO_BREAKPOINTS
) -> Recording:
    """The calls that `forward` makes in this step."""
    return Recorder(breakpoints).run(forward, layout, step)


def _as_callback(call: Call) -> Call:
    return call if call.op == CALLBACK else Call(CALLBACK, (call.op, *call.args), call.out)


def fuse_attention(recording: Recording) -> Recording:
    """Make one call of the steps of attention, wherever they follow each other and nothing else looks in.

    That call is attention(q, k, v, stored_keys, stored_values, scale, window), with 0 for no window. It
    stores no scores, and so it can serve any number of sequences of any length. Steps that stay apart have
    ragged values, and become callbacks. So the result holds for every step with this many rows.
    """
    fused: dict[Any, Call | None] = {}
    for mix in recording.calls:
        if mix.op != "attention_mix" or not (softmax := recording.absorbable(mix.args[0], "softmax")):
            continue
        window = recording.absorbable(softmax.args[0], "window")
        if not (scores := recording.absorbable((window or softmax).args[0], "attention_scores")):
            continue
        keys, values = (recording.absorbable(call.args[1], "append") for call in (scores, mix))
        # The writes move to the place of the mix, so no other call may use these stores.
        if keys and values and all(recording.readers[call.args[0].source] == 1 for call in (keys, values)):
            (q, _, scale), (stored_keys, k), (stored_values, v) = scores.args, keys.args, values.args
            if k.shape == v.shape and k.shape[0] == q.shape[0] and stored_keys.dtype == stored_values.dtype:
                args = q, k, v, stored_keys, stored_values, scale, window.args[1] if window else 0
                fused |= {keys.out.source: None, values.out.source: None}
                fused[mix.out.source] = Call("attention", args, mix.out)
    calls = filter(None, (fused.get(call.out.source, call) for call in recording.calls))
    in_use = Recording(list(calls), recording.result).calls
    return Recording([_as_callback(call) if _is_ragged(call) else call for call in in_use], recording.result)


def _is_ragged(call: Call) -> bool:
    return call.out.ragged or any(arg.ragged for arg in call.reads())


def segments(calls: list[Call]) -> Iterator[Call | list[Call]]:
    """Each callback on its own, and each run of other calls between them as a list."""
    for is_callback, run in groupby(calls, lambda call: call.op == CALLBACK):
        if is_callback:
            yield from run
        else:
            yield list(run)


def plan_memory(calls: list[Call], result: Placeholder, alignment: int) -> tuple[dict[Any, int], int]:
    """Give each call's result a place in one buffer: (byte offsets by source, the buffer's size).

    A result's room is used again, by a result of the same size, once its last reader has run. So the
    buffer is as large for 80 blocks as for two. Ragged results are not kept in the buffer.
    """
    last_reader = {arg.source: index for index, call in enumerate(calls) for arg in call.reads()}
    last_reader[result.source] = len(calls)
    offsets: dict[Any, int] = {}
    rooms: list[tuple[int, int, int]] = []  # (size, offset, the last call that needs it)
    length = 0
    for index, call in enumerate(calls):
        if call.out.ragged:
            continue
        size = math.ceil(call.out.nbytes / alignment) * alignment
        room = next((room for room in rooms if room[0] == size and room[2] < index), None)
        if room:
            rooms.remove(room)
        offset, length = (room[1], length) if room else (length, length + size)
        offsets[call.out.source] = offset
        rooms.append((size, offset, last_reader.get(call.out.source, index)))
    return offsets, length
