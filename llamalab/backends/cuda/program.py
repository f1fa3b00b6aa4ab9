"""The whole forward pass as one CUDA graph.

A launch from Python takes longer than most of our kernels run, and a token needs over a hundred. So they are
launched once, into a graph, which the driver replays at one call. A graph's arguments are fixed. Whatever
changes from one replay to the next therefore lies in one small buffer, the *message*, which is sent first.
"""

import math

import numpy as np

from llamalab.backends.contract import Forward, Step, Value
from llamalab.backends.cuda.fusion import fuse
from llamalab.backends.cuda.launches import Fused, InCache
from llamalab.backends.cuda.memory import DeviceArray, gpu
from llamalab.backends.recording import Placeholder, plan_memory, record


def message_layout(tokens: int, pairs: int) -> np.dtype:
    """`step` is the first slot, the number of tokens and the cache's address."""
    table = np.float32, (tokens, pairs)
    return np.dtype([("step", np.int64, 3), ("ids", np.int64, (tokens,)), ("cos", *table), ("sin", *table)])


class Program:
    """The forward pass for one token, or for any number up to `tokens`."""

    def __init__(
        self, forward: Forward, tokens: int, pairs: int, cache_shape: tuple[int, ...], last_only: bool
    ) -> None:
        calls = fuse(record(forward, tokens, pairs, cache_shape, last_only))
        offsets, length = plan_memory(calls, alignment=32)
        workspace = DeviceArray((length,))
        self.message = np.zeros(1, message_layout(tokens, pairs))
        self.inbox = inbox = DeviceArray((self.message.nbytes,), np.uint8)

        def field(name: str, shape: tuple[int, ...]) -> DeviceArray:
            kind, offset = self.message.dtype.fields[name]  # type: ignore[index, misc]
            return inbox.view(offset, shape, kind.base)

        def locate(value: Value) -> Value:
            if not isinstance(value, Placeholder):
                return value
            if isinstance(value.source, str):
                return field(value.source, value.shape)
            if isinstance(value.source, tuple):
                block, is_values = value.source
                return InCache((2 * block + is_values) * math.prod(value.shape), *value.shape[:2])
            return workspace.view(offsets[value.source], value.shape)

        lower = Fused(field("step", (3,)))
        self.launches = [
            launch
            for op, args, out in calls
            for launch in getattr(lower, op)(locate(out), *map(locate, args))
        ]
        self.logits = locate(calls[-1].out)
        self.graph = gpu().graph(self.launches)

    def replay(self, step: Step, storage: DeviceArray) -> DeviceArray:
        """Queue the work and return at once. The next replay overwrites the result."""
        message, tokens = self.message[0], len(step.ids)
        message["step"] = step.start, tokens, storage.address
        message["ids"][:tokens], message["cos"][:tokens], message["sin"][:tokens] = (
            step.ids,
            step.cos,
            step.sin,
        )
        gpu().upload(self.inbox.address, self.message)
        self.graph()
        return self.logits
