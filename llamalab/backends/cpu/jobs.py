"""A list of jobs in the making: arguments become words, and a job waits only if it must."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamalab.backends.cpu.compiling import Kernel
from llamalab.backends.cpu.replay import Job, aligned
from llamalab.backends.layout import Store, Stored
from llamalab.backends.operations import Value
from llamalab.backends.recording import Call, Placeholder
from llamalab.files.tensor import Tensor

SMALLEST_TASK = 4096  # values; less is not worth handing to another thread


class JobList:
    def __init__(self, threads: int, addresses: Mapping[Any, int]) -> None:
        self.threads, self.addresses = threads, addresses  # of placeholders, by source
        self.jobs: list[Job] = []
        self.call: Call | None = None
        self.buffers: dict[tuple[str, int], np.ndarray] = {}
        self.read: set[Any] = set()  # by the jobs that may be running together
        self.written: set[Any] = set()

    def lower(self, call: Call) -> None:
        self.call = call
        getattr(self, call.op)(call.out, *call.args)

    def jobs_for(self, calls: list[Call]) -> list[Job]:
        """Lower these calls, and return the jobs that this added."""
        first = len(self.jobs)
        for call in calls:
            self.lower(call)
        return self.jobs[first:]

    def job(
        self,
        kernel: Kernel,
        *args: Any,
        tasks: int,
        cost: int,
        scratch: int = 0,
        streams: Tensor | None = None,
    ) -> None:
        """The kernel writes to its first argument, and perhaps to the stores that it is given.

        `streams` is a matrix that the tasks read in equal parts, and may start to read while they wait.
        A store becomes three words: its offset, its offset for each slot, and the size of its numbers.
        """
        words: list[Any] = []
        reads: set[Any] = set()
        writes: set[Any] = set()
        for arg in args:
            store = arg.store if isinstance(arg, Stored) else getattr(arg, "source", None)
            if isinstance(store, Store):
                writes.add(store)
                words += store.offset, store.offset_per_slot, store.dtype.itemsize
            elif isinstance(arg, Placeholder | Tensor | np.ndarray):
                (reads if words else writes).add(address := self.address(arg))
                words.append(address)
            else:
                words.append(arg)
        waits = bool(reads & self.written or writes & (self.read | self.written))  # q, k and v need not
        self.read, self.written = (reads, writes) if waits else (self.read | reads, self.written | writes)
        weights = (self.address(streams), streams.nbytes) if streams else (0, 0)
        self.jobs.append(Job(kernel, words, tasks, cost, scratch, waits, self.call, weights))

    def small_job(self, kernel: Kernel, out: Value, *args: Any, scratch: int = 0, size: int = 0) -> None:
        """For an operation that spends a few instructions on each value."""
        size = size or math.prod(out.shape)
        tasks = max(min(size // SMALLEST_TASK, 2 * self.threads), 1)
        self.job(kernel, out, *args, tasks=tasks, cost=8 * size, scratch=scratch)

    def address(self, value: Value) -> int:
        if isinstance(value, Placeholder):
            return self.addresses[value.source]
        return (value.data if isinstance(value, Tensor) else value).ctypes.data

    def buffer(self, name: str, floats: int) -> np.ndarray:
        """Memory between two jobs of one call. Every block of the model uses the same."""
        if (name, floats) not in self.buffers:
            self.buffers[name, floats] = aligned(floats)
        return self.buffers[name, floats]

    def even(self, tasks: float) -> int:
        """At least that many tasks, and equally many for each thread, so that they end together."""
        return math.ceil(tasks / self.threads) * self.threads
