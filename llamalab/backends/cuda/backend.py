"""The backend that the model sees. Its values are `DeviceArray`s, and its weights `Matrix`es."""

import gc
import threading
from collections.abc import Sequence
from typing import cast

import numpy as np

from llamalab._display import size_text
from llamalab._errors import LlamalabError
from llamalab.backends.contract import LAST_ROWS, Backend, Forward, Step
from llamalab.backends.cuda import padding, stepper
from llamalab.backends.cuda.memory import DeviceArray, Matrix, bytes_on_gpu, gpu
from llamalab.backends.cuda.picker import ANSWER_BYTES, Picker
from llamalab.backends.cuda.program import Program, message_layout
from llamalab.backends.layout import Layout, Span
from llamalab.backends.operations import Ops, Value
from llamalab.backends.recording import fuse_attention, record
from llamalab.backends.sampling import Sampler
from llamalab.backends.stepping import step_through
from llamalab.files.blocks import Array
from llamalab.files.tensor import Tensor

WORKSPACE = 200_000_000  # bytes to leave for the values between kernels


class CudaBackend(Backend):
    name = "cuda"
    ops = cast(Ops, stepper.Stepper())
    chunk = padding.CAPACITIES[-1]
    read, write = staticmethod(stepper.read), staticmethod(stepper.write)

    def __init__(self, weights: Sequence[Tensor | Array] = (), cache_bytes: int = 0) -> None:
        """Given what the model will place, refuse now what could not be finished."""
        self.memory = gpu().name
        nbytes = sum(bytes_on_gpu(weight) for weight in weights if isinstance(weight, Tensor))
        advice = 'Choose a smaller model, a Q4_K_M file or a smaller context, or load with backend="numba".'
        self.require_memory(nbytes + cache_bytes + WORKSPACE, "This model, with one cache,", advice)
        self.picker: Picker | None = None
        self.lock = threading.Lock()  # the programs and the picker each have one workspace

    def runner(self, forward: Forward, layout: Layout) -> "Replayer":
        return Replayer(self, forward, layout)

    def pick(self, logits: DeviceArray, sampler: Sampler, draws: Sequence[float]) -> list[tuple[int, float]]:
        with self.lock:
            if not self.picker or self.picker.rows < len(draws) or self.picker.size != logits.shape[1]:
                self.picker = Picker(len(draws), logits.shape[1])
            return self.picker.pick(logits, sampler, draws)

    # Values and weights

    def from_numpy(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray.of(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False))

    def to_numpy(self, value: Value) -> np.ndarray:
        with self.lock:  # so that no other thread moves it meanwhile
            return value.to_numpy()

    def place(self, weight: Tensor | Array) -> Matrix | DeviceArray:
        return Matrix(weight) if isinstance(weight, Tensor) else DeviceArray.of(weight)

    def describe(self, placed: Value) -> tuple[str, int]:
        return (placed.type, placed.bytes.nbytes) if isinstance(placed, Matrix) else ("F32", placed.nbytes)

    # Caches

    def new_storage(self, nbytes: int) -> DeviceArray:
        storage = DeviceArray((nbytes,), np.uint8)
        gpu().clear(storage.address, nbytes)
        return storage

    def copy_storage(self, span: Span, layout: Layout) -> DeviceArray:
        copy = DeviceArray(span.storage.shape, np.uint8)
        gpu().copy(copy.address, span.storage.address, copy.nbytes)
        return copy

    def copy_state(self, target: DeviceArray, source: DeviceArray, layout: Layout) -> None:
        gpu().copy(target.address, source.address, layout.state_bytes)

    def clear_state(self, storage: DeviceArray, layout: Layout) -> None:
        gpu().clear(storage.address, layout.state_bytes)

    # The machine

    def require_memory(self, nbytes: int, what: str, advice: str) -> None:
        if nbytes > gpu().free_and_total()[0]:
            gc.collect()  # a model that nobody can reach any more may still be waiting for this
            if nbytes > (free := gpu().free_and_total()[0]):
                has = f"the {self.memory} has {size_text(free)} free"
                raise LlamalabError(f"{what} needs {size_text(nbytes)} of memory, and {has}. {advice}")

    def bus_bytes(self, inputs: dict[str, np.ndarray]) -> tuple[int, int]:
        return message_layout(inputs, tokens=1, sequences=1).itemsize, ANSWER_BYTES

    def bandwidth(self) -> tuple[str, float]:
        from llamalab.backends.cuda.timing import copy_bandwidth

        return self.memory, copy_bandwidth()


class Replayer:
    """Runs one forward pass, with a program for each size of step that has come."""

    def __init__(self, backend: CudaBackend, forward: Forward, layout: Layout) -> None:
        self.backend, self.forward, self.layout = backend, forward, layout
        self.programs: dict[tuple[int, int, bool], Program | None] = {}

    def program(self, step: Step) -> Program | None:
        """None if this pass's calls hold only for the very step that they were made in."""
        capacities = padding.capacity(step.tokens), padding.capacity(len(step.spans))
        if (key := (*capacities, LAST_ROWS in step.inputs)) not in self.programs:
            example = padding.padded(step, *capacities)
            recording = fuse_attention(record(self.forward, self.layout, example))
            kinds = padding.row_kinds(recording, example, capacities) if recording.is_general else None
            self.programs[key] = Program(recording, example.inputs, kinds, capacities) if kinds else None
        return self.programs[key]

    def __call__(self, step: Step) -> DeviceArray:
        with self.backend.lock:
            if LAST_ROWS in step.inputs and (1, 1, False) not in self.programs:
                # Decoding comes next, and its speed should not include its compilation.
                inputs = {name: array for name, array in step.inputs.items() if name != LAST_ROWS}
                self.program(padding.padded(Step(inputs, ()), 1, 1))
            if program := self.program(step):
                return program.replay(step)
        return step_through(self.backend, self.backend.ops, self.forward, self.layout, step)
