"""The backend that the model sees. Its values are `DeviceArray`s, and its weights `Matrix`es."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import cast

import numpy as np

from llamalab._display import size_text
from llamalab._errors import LlamalabError
from llamalab.backends.adjustments import Adjustment
from llamalab.backends.contract import LAST_ROWS, NO_HOOKS, Backend, Breakpoints, Forward, Hooks, Step
from llamalab.backends.cuda import padding, scorer, stepper
from llamalab.backends.cuda.memory import DeviceArray, Matrix, Spares, bytes_on_gpu, gpu
from llamalab.backends.cuda.picker import ANSWER_BYTES, Picker
from llamalab.backends.cuda.program import Program, message_layout
from llamalab.backends.layout import Layout, Span
from llamalab.backends.operations import Ops, Value
from llamalab.backends.programs import Programs
from llamalab.backends.recording import fuse_attention, record
from llamalab.backends.sampling import Sampler
from llamalab.backends.scores import Scores
from llamalab.backends.stepping import step_through
from llamalab.files.blocks import Array
from llamalab.files.tensor import Tensor

WORKSPACE = 200_000_000  # bytes to leave for the values between kernels
# The largest programs need several GB for a text's logits. A card with less to spare takes smaller chunks.
ROOMY, SMALLER_CHUNK = 8_000_000_000, 512
KEPT_SHARE = 1 / 32  # of the card's memory: the most for spare caches, and the most for a runner's programs


class CudaBackend(Backend):
    name = "cuda"
    ops = cast(Ops, stepper.Stepper())
    chunk = padding.CAPACITIES[-1]
    read, write = staticmethod(stepper.read), staticmethod(stepper.write)

    def __init__(self, weights: Sequence[Tensor | Array] = (), cache_bytes: int = 0) -> None:
        """Given what the model will place, refuse now what could not be finished."""
        self.memory = gpu().name
        self.kept_bytes = int(gpu().free_and_total()[1] * KEPT_SHARE)
        self.spares = Spares(self.kept_bytes)
        nbytes = sum(bytes_on_gpu(weight) for weight in weights if isinstance(weight, Tensor))
        advice = 'Choose a smaller model, a Q4_K_M file or a smaller context, or load with backend="numba".'
        self.require_memory(nbytes + cache_bytes + WORKSPACE, "This model, with one cache,", advice)
        if self.free_memory() < nbytes + cache_bytes + ROOMY:
            self.chunk = SMALLER_CHUNK
        self.picker: Picker | None = None
        # The programs and the picker each have one workspace. A callback takes the lock a second time.
        self.lock = threading.RLock()

    def runner(self, forward: Forward, layout: Layout) -> "Replayer":
        return Replayer(self, forward, layout)

    def pick(
        self, logits: Value, sampler: Sampler, draws: Sequence[float], adjustments: Sequence[Adjustment] = ()
    ) -> list[tuple[int, float]]:
        with self.lock:
            if not self.picker or self.picker.rows < len(draws) or self.picker.size != logits.shape[1]:
                self.picker = Picker(len(draws), logits.shape[1])
            return self.picker.pick(logits, sampler, draws, adjustments)

    def score(self, logits: DeviceArray, targets: np.ndarray) -> Scores:
        with self.lock:
            return scorer.score_rows(logits, targets)

    def kl_divergences(self, reference: DeviceArray, other: DeviceArray) -> np.ndarray:
        with self.lock:
            return scorer.kl_divergences(reference, other)

    # Values and weights

    def from_numpy(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray.of(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False))

    def to_numpy(self, value: Value) -> np.ndarray:
        if isinstance(value, np.ndarray):  # the result of a user's function
            return value
        with self.lock:  # so that no other thread moves it meanwhile
            return value.to_numpy()

    def keep(self, result: DeviceArray) -> DeviceArray:
        with self.lock:
            result.move()
        return result

    def place(self, weight: Tensor | Array) -> Matrix | DeviceArray:
        return Matrix(weight) if isinstance(weight, Tensor) else DeviceArray.of(weight)

    def describe(self, placed: Value) -> tuple[str, int]:
        return placed.type if isinstance(placed, Matrix) else "F32", placed.nbytes

    # Caches

    def new_storage(self, nbytes: int) -> DeviceArray:
        storage = self.spares.take(nbytes)
        gpu().clear(storage.address, nbytes)
        return storage

    def copy_storage(self, span: Span, layout: Layout) -> DeviceArray:
        copy = self.spares.take(span.storage.nbytes)
        gpu().copy(copy.address, span.storage.address, copy.nbytes)
        return copy

    def storage_copier(self, span: Span, layout: Layout) -> Callable[[], DeviceArray]:
        return lambda: self.copy_storage(span, layout)

    def copy_state(self, target: DeviceArray, source: DeviceArray, layout: Layout) -> None:
        gpu().copy(target.address, source.address, layout.state_bytes)

    def clear_state(self, storage: DeviceArray, layout: Layout) -> None:
        gpu().clear(storage.address, layout.state_bytes)

    # The machine

    def free_memory(self) -> int:
        return gpu().free_and_total()[0]

    def require_memory(self, nbytes: int, what: str, advice: str) -> None:
        if nbytes > self.free_memory():
            gc.collect()  # a model that nobody can reach any more may still be waiting for this
            self.spares.arrays.clear()
            if nbytes > (free := self.free_memory()):
                has = f"the {self.memory} has {size_text(free)} free"
                raise LlamalabError(f"{what} needs {size_text(nbytes)} of memory, and {has}. {advice}")

    def bus_bytes(self, inputs: dict[str, np.ndarray]) -> tuple[int, int]:
        return message_layout(inputs, tokens=1, sequences=1).itemsize, ANSWER_BYTES

    def bandwidth(self) -> tuple[str, float]:
        from llamalab.backends.cuda.timing import copy_bandwidth

        return self.memory, copy_bandwidth()


class MixesRows(Exception):
    """The forward pass has been changed so that one program cannot serve steps of several sizes."""


class Replayer:
    """Runs one forward pass, with a program for each size of step and each set of breakpoints."""

    def __init__(self, backend: CudaBackend, forward: Forward, layout: Layout) -> None:
        self.backend, self.forward, self.layout = backend, forward, layout
        self.programs = Programs[Program](backend.kept_bytes)

    def program(self, step: Step, breakpoints: Breakpoints) -> Program:
        capacities = padding.capacity(step.tokens), padding.capacity(len(step.spans))
        example = padding.padded(step, *capacities)
        recording = fuse_attention(record(self.forward, self.layout, example, breakpoints))
        if not (kinds := padding.row_kinds(recording, example, capacities)):
            raise MixesRows
        return Program(recording, example.inputs, kinds, capacities, breakpoints.exact)

    def borrow(self, step: Step, breakpoints: Breakpoints) -> AbstractContextManager[Program]:
        sizes = padding.capacity(step.tokens), padding.capacity(len(step.spans)), LAST_ROWS in step.inputs
        make = partial(self.program, step, breakpoints)
        # A prompt that an edit must see whole can need a great deal of memory, and seldom comes twice.
        return self.programs.borrow((breakpoints, *sizes), make, keep=step.tokens <= self.backend.chunk)

    def __call__(self, step: Step, hooks: Hooks = NO_HOOKS) -> DeviceArray:
        with self.backend.lock, suppress(MixesRows):
            if LAST_ROWS in step.inputs and not hooks.breakpoints.exact:
                # Decoding comes next, and its speed should not include its compilation.
                inputs = {name: array for name, array in step.inputs.items() if name != LAST_ROWS}
                with self.borrow(Step(inputs, (Span(None, 1, 0, 1),)), hooks.breakpoints):
                    pass
            with self.borrow(step, hooks.breakpoints) as program:
                return program.replay(self.backend, step, hooks)
        return step_through(self.backend, self.forward, self.layout, step, hooks)
