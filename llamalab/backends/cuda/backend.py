"""The backend that the model sees. Its values are `DeviceArray`s, and its weights `Matrix`es."""

import gc
import math
import threading
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from llamalab._display import size_text
from llamalab._errors import LlamalabError, warn
from llamalab.backends.contract import Backend, Forward, Ops, Step, Value
from llamalab.backends.cuda.launches import Plain
from llamalab.backends.cuda.memory import DeviceArray, Matrix, gpu, row_bytes_on_gpu, type_on_gpu
from llamalab.backends.cuda.picker import ANSWER_BYTES, Picker
from llamalab.backends.cuda.program import Program, message_layout
from llamalab.backends.recording import RESULT_SHAPES
from llamalab.backends.sampling import Sampler
from llamalab.files.blocks import Array
from llamalab.files.tensor import Tensor

WORKSPACE = 200_000_000  # bytes to leave for the values between kernels


class Stepper:
    """The operations one at a time: make room for the result, launch, and hand it back."""

    def __getattr__(self, op: str) -> Callable[..., DeviceArray]:
        lower = getattr(Plain(), op)

        def run(*args: Value) -> DeviceArray:
            out = DeviceArray(RESULT_SHAPES[op](*args))
            for launch in lower(out, *args):
                gpu().launch(launch)
            return out

        return run

    def last_row(self, x: DeviceArray) -> DeviceArray:
        return x[x.shape[0] - 1,].reshape(1, -1)


class CudaBackend(Backend):
    name = "cuda"
    ops = cast(Ops, Stepper())
    chunk = 512

    def __init__(self, weights: Sequence[Tensor | Array] = (), cache_shape: tuple[int, ...] = (0,)) -> None:
        """Given what the model will place, refuse now what could not be finished."""
        self.memory = gpu().name
        matrices = [weight for weight in weights if isinstance(weight, Tensor)]
        nbytes = sum(matrix.shape[0] * row_bytes_on_gpu(matrix) for matrix in matrices)
        advice = 'Choose a smaller model, a Q4_0 file or a smaller context, or load with backend="numba".'
        self.require_memory(
            nbytes + 4 * math.prod(cache_shape) + WORKSPACE, "This model, with one cache,", advice
        )
        if expanded := sorted({matrix.type for matrix in matrices if matrix.type != type_on_gpu(matrix)}):
            warn(
                f"The GPU has no kernels for {', '.join(expanded)}, so those tensors are expanded to F16 "
                f"on the way there. The weights take {size_text(nbytes)} of its memory."
            )
        self.programs: dict[tuple[int, bool], Program] = {}
        self.picker: Picker | None = None
        self.lock = threading.Lock()  # the programs and the picker each have one workspace
        self.own = threading.local()

    def require_memory(self, nbytes: int, what: str, advice: str) -> None:
        if nbytes > gpu().free_and_total()[0]:
            gc.collect()  # a model that nobody can reach any more may still be waiting for this
            if nbytes > (free := gpu().free_and_total()[0]):
                has = f"the {self.memory} has {size_text(free)} free"
                raise LlamalabError(f"{what} needs {size_text(nbytes)} of memory, and {has}. {advice}")

    def place(self, weight: Tensor | Array) -> Matrix | DeviceArray:
        return Matrix(weight) if isinstance(weight, Tensor) else DeviceArray.of(weight)

    def describe(self, placed: Value) -> tuple[str, int]:
        return (placed.type, placed.bytes.nbytes) if isinstance(placed, Matrix) else ("F32", placed.nbytes)

    def bus_bytes(self, pairs: int) -> tuple[int, int]:
        return message_layout(1, pairs).itemsize, ANSWER_BYTES

    def from_numpy(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray.of(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False))

    def to_numpy(self, value: Value) -> np.ndarray:
        return value if isinstance(value, np.ndarray) else value.to_numpy()

    def new_storage(self, shape: tuple[int, ...]) -> DeviceArray:
        return DeviceArray(shape)  # not cleared: no kernel reads a slot before it is written

    def copy_storage(self, storage: DeviceArray, used: int) -> DeviceArray:
        copy = DeviceArray(storage.shape)
        gpu().copy(copy.address, storage.address, storage.nbytes)
        return copy

    def run(self, forward: Forward, step: Step, storage: DeviceArray) -> Value:
        tokens, pairs = step.cos.shape

        def program(room: int, last_only: bool) -> Program:
            key = room, last_only and room > 1
            if key not in self.programs:
                self.programs[key] = Program(forward, room, pairs, storage.shape, key[1])
            return self.programs[key]

        with self.lock:
            if step.last_only:  # decoding comes next, and its speed should not include its compilation
                program(1, False)
            room = 1 if tokens == 1 else min(self.chunk, storage.shape[3])
            logits = program(room, step.last_only).replay(step, storage)
            if not step.last_only:
                return logits.view(0, (tokens, logits.shape[1])).to_numpy()
            # They stay on the card for `pick`, in a place that no other Python thread will write to.
            if not hasattr(self.own, "logits"):
                self.own.logits = DeviceArray(logits.shape)
            gpu().copy(self.own.logits.address, logits.address, logits.nbytes)
            return self.own.logits

    def pick(self, logits: DeviceArray, sampler: Sampler, draw: float) -> tuple[int, float]:
        with self.lock:
            self.picker = self.picker or Picker(logits.size)
            return self.picker.pick(logits, sampler, draw)

    def bandwidth(self) -> tuple[str, float]:
        from llamalab.backends.cuda.timing import copy_bandwidth

        return self.memory, copy_bandwidth()
