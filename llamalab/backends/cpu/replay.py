"""A list of jobs as a table of words, which the threads of pool.py walk through without Python."""

import copy
from typing import Any, NamedTuple

import numpy as np

from llamalab.backends.cpu.compiling import Kernel
from llamalab.backends.cpu.pool import AFTER, FIRST, ROW_WORDS, TASKS, UNTIL, run_on_threads


class Job(NamedTuple):
    kernel: Kernel
    arguments: list[Any]
    tasks: int
    cost: int  # multiplications in all the tasks, roughly
    scratch: int = 0  # the floats that a task needs for itself
    waits: bool = True  # False lets it begin while the job before it is still running
    call: Any = None  # the recorded call that it is a part of
    weights: tuple[int, int] = (0, 0)  # the address and the bytes of a matrix that its tasks share evenly


def aligned(length: int) -> np.ndarray:
    """Uninitialised float32 that starts on a cache line, so that no vector load straddles two."""
    room = np.empty(length + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:length]


def scratch_for(jobs: list[Job], threads: int) -> np.ndarray:
    """A row of memory for each thread that will work on these jobs."""
    # Waking a thread takes longer than a small piece of work does.
    threads = threads if sum(job.cost for job in jobs) > 500_000 else 1
    each = max((job.scratch for job in jobs), default=0) // 16 * 16 + 16
    return aligned(threads * each).reshape(threads, each)


class Table:
    """Jobs as rows of 64-bit words. One more row marks the end."""

    def __init__(self, jobs: list[Job], scratch: np.ndarray) -> None:
        self.jobs, self.scratch = jobs, scratch
        self.rows = rows = np.zeros((len(jobs) + 1, ROW_WORDS), np.int64)
        self.tasks, after, is_epilogue = 0, 0, False
        for row, job in zip(rows, jobs, strict=False):
            after = self.tasks if job.waits or is_epilogue else after
            is_epilogue = job.tasks == 1 and after == self.tasks > 0
            tickets = 0 if is_epilogue else job.tasks
            words = [job.kernel.address, tickets, self.tasks, after, 0, job.cost // job.tasks, *job.weights]
            words += job.kernel.words(job.arguments)
            row[: len(words)] = words
            self.tasks += tickets
        rows[-1, [TASKS, FIRST, AFTER]] = 1, self.tasks, self.tasks
        stages = np.append(rows[:, AFTER], self.tasks)
        rows[:, UNTIL] = stages[np.searchsorted(rows[:, AFTER], rows[:, AFTER], side="right")]

    def only(self, chosen: np.ndarray) -> "Table":
        """The jobs where `chosen` is true, one after another, so that they can be timed on their own."""
        part = copy.copy(self)
        part.rows = rows = self.rows[np.append(chosen, True)]
        rows[:, TASKS] = np.maximum(rows[:, TASKS], 1)
        rows[:, UNTIL] = np.cumsum(rows[:, TASKS])
        rows[:, FIRST] = rows[:, AFTER] = rows[:, UNTIL] - rows[:, TASKS]
        part.tasks = int(rows[-1, FIRST])
        return part

    def run(self) -> None:
        run_on_threads(self.rows, self.tasks, self.scratch)
