"""Record the forward pass once for a number of tokens, and replay it for every step of that size."""

import math
import time
from collections.abc import Callable
from typing import cast

import numpy as np

from llamalab._memory import free_and_total
from llamalab.backends import reference
from llamalab.backends.contract import Backend, Forward, Ops, Step, Value
from llamalab.backends.cpu.lowering import FEW_TOKENS, Lowering, panel_tokens
from llamalab.backends.cpu.replay import ARGUMENTS, Table, aligned
from llamalab.backends.cpu.simd import PANEL, TARGET
from llamalab.backends.recording import RESULT_SHAPES, Call, Placeholder, fuse_attention, plan_memory, record
from llamalab.backends.threads import cpu_threads
from llamalab.files.blocks import Array
from llamalab.files.tensor import Tensor

PROGRAMS_KEPT = 3  # decode, a full chunk, and the rest of a prompt


def _address(value: Tensor | np.ndarray) -> int:
    return (value.data if isinstance(value, Tensor) else value).ctypes.data


def _panels_shape(x: Value) -> tuple[int, int, int]:
    return panel_tokens(x.shape[0]) // PANEL, x.shape[1], PANEL


def _with_panels(calls: list[Call]) -> list[Call]:
    """Before a matmul on many tokens, turn its input into panels. q, k and v share theirs."""
    result: list[Call] = []
    panels: dict[Placeholder, Placeholder] = {}
    for call in calls:
        if call.op == "matmul" and (x := call.args[0]).shape[0] > FEW_TOKENS:
            if x not in panels:
                panels[x] = Placeholder(-1 - len(panels), _panels_shape(x))
                result.append(Call("make_panels", (x,), panels[x]))
            call = call._replace(args=(panels[x], call.args[1]))
        result.append(call)
    return result


class Program:
    """The forward pass as a table of jobs, with the memory that they work in."""

    def __init__(self, forward: Forward, step: Step, cache_shape: tuple[int, ...], threads: int) -> None:
        tokens, pairs = step.cos.shape
        calls = _with_panels(fuse_attention(record(forward, tokens, pairs, cache_shape, step.last_only)))
        offsets, length = plan_memory(calls)
        self.memory = aligned(length)
        self.inputs = {name: np.zeros_like(getattr(step, name)) for name in ("ids", "cos", "sin")}
        logits = calls[-1].out
        self.logits = self.memory[offsets[logits.source] :][: math.prod(logits.shape)].reshape(logits.shape)
        places = {source: _address(self.memory) + 4 * offset for source, offset in offsets.items()}
        places |= {name: _address(array) for name, array in self.inputs.items()}

        def address(value: Value) -> int:
            if not isinstance(value, Placeholder):
                return _address(value)
            if isinstance(value.source, tuple):  # in the cache, counted from its start
                return _InCache(4 * (2 * value.source[0] + value.source[1]) * math.prod(cache_shape[2:]))
            return places[value.source]

        lowering = Lowering(address, threads, context=cache_shape[3])
        read: set[int] = set()  # by the jobs that may be running together
        written: set[int] = set()
        for call in calls:
            getattr(lowering, call.op)(call.out, *call.args)
            reads, writes = {address(a) for a in call.args if isinstance(a, Placeholder)}, address(call.out)
            if reads & written or writes in read | written:
                read, written = set(), set()
            else:  # q, k and v, for one, need not wait for each other
                lowering.jobs[-1] = lowering.jobs[-1]._replace(waits=False)
            read, written = read | reads, written | {writes}
        self.jobs, self.table = lowering.jobs, Table(lowering.jobs, threads)

        # Two kinds of argument change from one replay to the next. Note the words that hold them.
        self.words = self.table.rows.reshape(-1)
        arguments = [
            (
                index * self.table.rows.shape[1] + ARGUMENTS + column,
                parameter.name,
                job.arguments[parameter.name],
            )
            for index, job in enumerate(lowering.jobs)
            for column, parameter in enumerate(job.kernel.parameters)
        ]
        self.start_words = np.array([word for word, name, _ in arguments if name == "start"])
        self.cache_words = np.array([word for word, _, value in arguments if isinstance(value, _InCache)])
        self.cache_offsets = self.words[self.cache_words]

    def replay(self, step: Step, storage: Array) -> Array:
        for name, array in self.inputs.items():
            array[...] = getattr(step, name)
        self.words[self.start_words] = step.start
        self.words[self.cache_words] = self.cache_offsets + _address(storage)
        self.table.run()
        return self.logits.copy()


class _InCache(int):
    """An offset that becomes an address when a replay is given its cache."""


class Stepper:
    """The same kernels, one operation at a time, on NumPy arrays: for `trace` and `with_ops`."""

    append, last_row = staticmethod(reference.append), staticmethod(reference.last_row)  # they only move data

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def __getattr__(self, op: str) -> Callable[..., Array]:
        if op not in RESULT_SHAPES:
            raise AttributeError(op)
        return lambda *args: self.run(op, RESULT_SHAPES[op](*args), *args)

    def run(self, op: str, shape: tuple[int, ...], *args: Value) -> Array:
        out = aligned(math.prod(shape)).reshape(shape)
        if op == "matmul" and shape[0] > FEW_TOKENS:
            args = self.run("make_panels", _panels_shape(args[0]), args[0]), args[1]
        lowering = Lowering(_address, self.threads)
        if op in ("attention_scores", "attention_mix"):  # their second argument is a view of the cache
            seen, _, head_size = args[1].shape
            tokens = args[0].shape[0 if op == "attention_scores" else 1]
            lowering.context, lowering.start = args[1].strides[1] // (4 * head_size), seen - tokens
        getattr(lowering, op)(out, *args)
        Table(lowering.jobs, self.threads).run()
        return out


class NumbaBackend(Backend):
    name = "numba"

    def __init__(self) -> None:
        self.threads = cpu_threads()
        self.ops = cast(Ops, Stepper(self.threads))
        self.programs: dict[tuple[int, bool], Program] = {}

    def run(self, forward: Forward, step: Step, storage: Array) -> Array:
        # A program is taken out while it runs, so a second Python thread records its own and needs no lock.
        key = len(step.ids), step.last_only
        program = self.programs.pop(key, None) or Program(forward, step, storage.shape, self.threads)
        logits = program.replay(step, storage)
        self.programs[key] = program
        for oldest in list(self.programs)[:-PROGRAMS_KEPT]:
            self.programs.pop(oldest, None)
        return logits

    def bandwidth(self) -> tuple[str, float]:
        """The best of a few passes through far more float32 than any cache holds."""
        width = 4096
        rows = min(2**30, free_and_total()[0] // 4) // (4 * width)
        matrix = Tensor("", (rows, width), "F32", 0, np.ones(rows * width, np.float32).view(np.uint8))
        x, seconds = np.ones((1, width), np.float32), []
        for _ in range(8):
            began = time.perf_counter()
            self.ops.matmul(x, matrix)
            seconds.append(time.perf_counter() - began)
        return TARGET[1], matrix.nbytes / min(seconds)
