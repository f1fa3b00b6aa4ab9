"""The whole forward pass as one CUDA graph.

A launch from Python takes longer than most of our kernels run, and a token needs over a hundred. So they are
launched once, into a graph, which the driver replays at one call. A graph's arguments are fixed. Whatever
changes from one replay to the next therefore lies in one small buffer, the *message*, which is sent first.

A pass with callbacks is several graphs in one workspace, with Python's work between them.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from llamalab.backends.contract import Backend, Hooks, Step
from llamalab.backends.cuda.compiler import Launch
from llamalab.backends.cuda.fused_launches import Fused
from llamalab.backends.cuda.fusion import Projection, fuse, routing_values
from llamalab.backends.cuda.kernels.cache import COLUMNS, SLOT
from llamalab.backends.cuda.launches import InCache
from llamalab.backends.cuda.memory import DeviceArray, gpu
from llamalab.backends.cuda.padding import TOKENS
from llamalab.backends.layout import Store
from llamalab.backends.operations import Value
from llamalab.backends.recording import Call, Input, Placeholder, Recording, plan_memory, segments
from llamalab.backends.stepping import Callbacks

TABLE, STARTS, COUNTS = "(table)", "(starts)", "(counts)"  # the message's fields that are not inputs


def message_layout(inputs: dict[str, np.ndarray], tokens: int, sequences: int) -> np.dtype:
    """Each row's cache and slot, and the inputs. For several rows, also which are in use, and by whom."""
    fields: dict[str, np.dtype] = {TABLE: np.dtype((np.int64, (tokens, COLUMNS)))}
    fields |= {name: np.dtype((array.dtype, array.shape)) for name, array in inputs.items()}
    if tokens > 1:
        fields |= {STARTS: np.dtype((np.int64, (sequences + 1,))), COUNTS: np.dtype((np.int64, (2,)))}
    offsets, end = [], 0
    for kind in fields.values():
        offsets.append(end + -end % math.gcd(kind.itemsize, 16))  # as wide a load as its size allows
        end = offsets[-1] + kind.itemsize
    return np.dtype({"names": [*fields], "formats": [*fields.values()], "offsets": offsets})


class Program:
    """A recorded pass, for any step that fits `capacities`. `kinds` is from padding.py."""

    def __init__(
        self,
        recording: Recording,
        inputs: dict[str, np.ndarray],
        kinds: dict[Any, int],
        capacities: tuple[int, int],
        exact: bool,
    ) -> None:
        self.kinds, self.capacities = kinds, capacities
        self.recording = fused = fuse(recording)
        self.offsets, length = plan_memory(fused.calls, fused.result, alignment=128)
        self.workspace = DeviceArray((length,), np.uint8)
        self.message = np.zeros(1, message_layout(inputs, *capacities))
        self.inbox = DeviceArray((self.message.nbytes,), np.uint8)
        self.on_host = {name: self.message[name][0] for name in self.message.dtype.names or ()}
        self.on_card = {
            name: self.inbox.view(array.ctypes.data - self.message.ctypes.data, array.shape, array.dtype)
            for name, array in self.on_host.items()
        }
        if STARTS not in self.on_card:
            self.on_card[STARTS] = DeviceArray.of(np.arange(2, dtype=np.int64))
        self.routing, lower = routing_values(fused), Fused(exact)
        parts = [
            part if isinstance(part, Call) else list(self._lower(part, lower))
            for part in segments(fused.calls)
        ]
        self.launches = [launch for part in parts if isinstance(part, list) for launch in part]
        gpu().load(self.launches)
        self.segments: list[Call | Callable[[], None]]
        self.segments = [part if isinstance(part, Call) else gpu().graph(part) for part in parts]
        self.nbytes = length + sum(array.nbytes for array in lower.scratch.values())
        self.counts = 0, 0  # the tokens and the sequences of the step that is running
        self.result: DeviceArray | None = None  # the last one, and the Python thread that it was for
        self.caller = 0

    def _locate(self, value: Value) -> Value:
        if type(value) is tuple:
            return tuple(map(self._locate, value))
        if not isinstance(value, Placeholder):
            return value
        if isinstance(value.source, Input):
            return self.on_card[value.source.name].view(0, value.shape)
        if isinstance(value.source, Store):
            return InCache(value.source, self.on_card[TABLE], self.on_card[STARTS])
        return self.workspace.view(self.offsets[value.source], value.shape, value.dtype)

    def _count(self, value: Placeholder) -> DeviceArray | None:
        """Where a kernel can read how many of this value's rows are worth computing."""
        kind = self.kinds[value.source]
        if self.capacities[kind] == 1:
            return None
        if value.shape[0] == self.capacities[kind]:
            return self.on_card[COUNTS].view(kind, (1,))
        return DeviceArray.of(np.array(value.shape[:1], np.int64))

    def _lower(self, calls: list[Call], lower: Fused) -> Iterator[Launch]:
        for op, args, out in calls:
            located = [*map(self._locate, args)]
            if op == "project":
                located = [self._count(out), Projection(*located), out.source in self.routing, args[0]]
            yield from getattr(lower, op)(self._locate(out), *located)

    def _write_message(self, step: Step) -> tuple[int, int]:
        """Returns the numbers of tokens and of sequences."""
        message = self.on_host
        for name, array in step.inputs.items():
            message[name][: len(array)] = array
        lines = [(span.storage.address, span.context, span.start) for span in step.spans]
        if self.capacities[TOKENS] == 1:
            message[TABLE][:] = lines
            return 1, 1
        lengths = [span.tokens for span in step.spans]
        starts = np.cumsum([0, *lengths])
        message[COUNTS][:] = counts = int(starts[-1]), len(lengths)
        message[STARTS][: len(starts)], message[STARTS][len(starts) :] = starts, counts[TOKENS]
        used, unused = message[TABLE][: counts[TOKENS]], message[TABLE][counts[TOKENS] :]
        used[:], unused[:] = np.repeat(lines, lengths, axis=0), 0
        used[:, SLOT] += np.arange(counts[TOKENS]) - starts[:-1].repeat(lengths)
        return counts

    def _rows_in_use(self, value: Placeholder) -> DeviceArray:
        kind = self.kinds[value.source]
        return self._locate(value)[: value.shape[0] // self.capacities[kind] * self.counts[kind]]

    def _store(self, result: Value, out: Placeholder) -> None:
        if out.dtype.kind == "i":  # kernels use these as indices, in the unused rows too
            gpu().clear(self._locate(out).address, out.nbytes)
        self._rows_in_use(out).assign(result)

    def replay(self, backend: Backend, step: Step, hooks: Hooks) -> DeviceArray:
        """Queue the work and return. This Python thread's next replay overwrites the result."""
        if self.result is not None and self.caller != threading.get_ident():
            self.result.move()
        self.counts = self._write_message(step)
        gpu().upload(self.inbox.address, self.message)
        callbacks = Callbacks(backend, self.recording, step, hooks, self._rows_in_use)
        for segment in self.segments:
            if not isinstance(segment, Call):
                segment()
            elif (result := callbacks.run(segment)) is not None:
                self._store(result, segment.out)
        self.result, self.caller = self._rows_in_use(self.recording.result), threading.get_ident()
        return self.result
