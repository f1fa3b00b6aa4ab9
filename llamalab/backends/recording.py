"""Record the forward pass as a list of calls, without computing anything.

The forward pass never looks inside a value. So it can be run on placeholders that have only a shape,
and the calls that it makes are the same for every token. A fast backend turns that list into its own
program once, and replays the program.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llamalab.backends.contract import Forward, Step, Value

Shape = tuple[int, ...]

# The shape of each operation's result, from its arguments.
RESULT_SHAPES: dict[str, Callable[..., Shape]] = {
    "embed": lambda table, ids: (ids.shape[0], table.shape[1]),
    "rmsnorm": lambda x, weight, eps: x.shape,
    "matmul": lambda x, weight: (x.shape[0], weight.shape[0]),
    "add": lambda x, y: x.shape,
    "scale": lambda x, factor: x.shape,
    "rope": lambda x, cos, sin, pairing: x.shape,
    "attention_scores": lambda q, keys, scale: (q.shape[1], q.shape[0], keys.shape[0]),
    "softmax": lambda scores: scores.shape,
    "attention_mix": lambda weights, values: (weights.shape[1], weights.shape[0], values.shape[2]),
    "swiglu": lambda gate, up: gate.shape,
    "append": lambda stored, new, start: (start + new.shape[0], *new.shape[1:]),
    "last_row": lambda x: (1, x.shape[1]),
}


@dataclass(frozen=True)
class Placeholder:
    """Stands for a value. Placeholders with one `source` are the same memory in different shapes."""

    source: int | str | tuple[int, int]  # a call's index; "ids", "cos" or "sin"; a cache's (block, 0 or 1)
    shape: Shape

    def reshape(self, *shape: int) -> "Placeholder":
        missing = math.prod(self.shape) // abs(math.prod(shape))
        return Placeholder(self.source, tuple(missing if n == -1 else n for n in shape))


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]  # placeholders, placed weights and constants
    out: Placeholder


class Recorder:
    """Has every operation of the contract. Each notes its call and returns a placeholder."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __getattr__(self, op: str) -> Callable[..., Placeholder]:
        def note(*args: Value) -> Placeholder:
            # The result of `append` is the cache itself.
            source = args[0].source if op == "append" else len(self.calls)
            self.calls.append(Call(op, args, Placeholder(source, RESULT_SHAPES[op](*args))))
            return self.calls[-1].out

        return note


def record(
    forward: Forward, tokens: int, pairs: int, storage_shape: Shape, last_only: bool, start: int = 0
) -> list[Call]:
    """The calls for `tokens` tokens. The last call makes the logits.

    A replay supplies its own `start`, and so its own number of keys seen.
    """
    cos, sin = Placeholder("cos", (tokens, pairs)), Placeholder("sin", (tokens, pairs))
    cache = [
        (Placeholder((block, 0), storage_shape[2:]), Placeholder((block, 1), storage_shape[2:]))
        for block in range(storage_shape[0])
    ]
    recorder = Recorder()
    forward(recorder, Step(Placeholder("ids", (tokens,)), cos, sin, start, last_only), cache)
    return recorder.calls


def fuse_attention(calls: list[Call]) -> list[Call]:
    """Make scores, softmax and mix one call, attention(q, keys, values, scale), which stores no scores."""
    fused: list[Call] = []
    for call in calls:
        if call.op == "attention_mix" and [c.op for c in fused[-2:]] == ["attention_scores", "softmax"]:
            q, keys, scale = fused[-2].args
            fused[-2:] = [Call("attention", (q, keys, call.args[1], scale), call.out)]
        else:
            fused.append(call)
    return fused


def plan_memory(calls: list[Call], alignment: int = 16) -> tuple[dict[Any, int], int]:
    """Give each call's result an offset in one float32 buffer: (offsets by source, the buffer's length).

    A result's room is used again, by a result of the same size, once its last reader has run. So the
    buffer is as large for 80 blocks as for two.
    """
    last_reader = {
        arg.source: index
        for index, call in enumerate(calls)
        for arg in call.args
        if isinstance(arg, Placeholder)
    }
    offsets: dict[Any, int] = {}
    rooms: list[tuple[int, int, int]] = []  # (size, offset, the last call that needs it)
    length = 0
    for index, call in enumerate(calls):
        if not isinstance(call.out.source, int):
            continue
        size = -(-math.prod(call.out.shape) // alignment) * alignment
        room = next((room for room in rooms if room[0] == size and room[2] < index), None)
        if room:
            rooms.remove(room)
        offset, length = (room[1], length) if room else (length, length + size)
        offsets[call.out.source] = offset
        rooms.append((size, offset, last_reader.get(call.out.source, len(calls))))
    return offsets, length
