"""The threads, and how they share a table of jobs.

The tasks of all the jobs are numbered in one run. A thread takes the next number from a shared counter,
as at a ticket machine, waits until the tasks that come before its job are done, and calls the kernel.
No task belongs to any thread, so a fast core does more of them, and one thread alone can do them all.

A job of one small task, such as a token's RMSNorm, has no ticket. It is an *epilogue*: whichever thread is
the last to finish the jobs before it goes straight on with it, which saves a wait.

The threads are Python's own, and let go of the GIL while they work. Numba's `prange` would do too, but
its threading layers end the process on a second caller, or after a fork.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import float32, int64, types

from llamalab._interrupts import uninterrupted
from llamalab.backends.cpu.compiling import Floats, Integers, call, compile_cached, helper
from llamalab.backends.cpu.memory import (
    fetch_add,
    pointer_at,
    pointer_to,
    prefetch,
    read_shared,
    write_shared,
)

# A row of the table. FIRST is the number of the job's first task. It may start once AFTER tasks are done,
# and the next jobs that have to wait may start once UNTIL are.
KERNEL, TASKS, FIRST, AFTER, UNTIL, COST, WEIGHTS, NBYTES, ARGUMENTS, ROW = *range(9), 32
# One run through a table. Its counters lie in different cache lines, so that waiting disturbs no counting.
TABLE, TICKETS, THREADS, SCRATCH, EACH, TAKEN, JOINED, DONE, OPEN, RUN = *range(5), 24, 25, 40, 56, 72
# The board, where a run is posted for the other threads.
POSTED, NUMBER, VISITORS, BOARD = 0, 1, 24, 40

WORK_BETWEEN_INTERRUPTS = 10**9  # multiplications: some hundredths of a second
SPINS, YIELDS = 20_000, 10_000  # of a thread that waits: some microseconds, and then some milliseconds
READ_WHILE_WAITING = 2**17  # bytes

# The address of the system's function for letting another thread have this core.
if sys.platform == "win32":
    YIELD = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
else:
    YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


@helper
def pause(spins: int, give_way: int) -> int:
    """A wait lasts microseconds, so spin. If it goes on, the thread that we wait for may need this core."""
    if spins > SPINS:
        call(give_way, ())
    return spins + 1


@helper
def wait_for_turn(run: Integers, job: Integers, number: int, give_way: int) -> None:
    """Meanwhile, fetch the task's weights."""
    nbytes, spins = job[NBYTES] // job[TASKS], 0
    weights = pointer_at(job[WEIGHTS] + number * nbytes)
    while read_shared(run + OPEN) < job[AFTER]:
        if 64 * spins < min(nbytes, READ_WHILE_WAITING):
            prefetch(weights + 64 * spins)
        spins = pause(spins, give_way)


@helper
def do_epilogues(job: Integers, scratch: Floats) -> None:
    until = job[UNTIL]
    while job[FIRST] < until:
        job = job + ROW
    while job[TASKS] == 0:
        call(job[KERNEL], (job + ARGUMENTS, 0, 1, scratch))
        job = job + ROW


def work(run: Integers, thread: int, budget: int, give_way: int) -> int:
    """Do tasks until none is left, or until `budget` is spent. Returns whether some may be left."""
    job = pointer_to(int64, pointer_at(run[TABLE]))
    scratch = pointer_to(float32, pointer_at(run[SCRATCH] + thread * run[EACH]))
    while budget > 0:
        ticket = fetch_add(run + TAKEN, 1)
        if ticket >= run[TICKETS]:
            return 0
        while ticket >= job[FIRST] + job[TASKS]:
            job = job + ROW
        wait_for_turn(run, job, ticket - job[FIRST], give_way)
        call(job[KERNEL], (job + ARGUMENTS, ticket - job[FIRST], job[TASKS], scratch))
        if fetch_add(run + DONE, 1) + 1 == job[UNTIL]:
            do_epilogues(job, scratch)
            write_shared(run + OPEN, job[UNTIL])
        budget -= job[COST]
    return 1


_work = helper(work)


def serve(board: Integers, give_way: int) -> int:
    """Join each run that is posted, and stay a moment: the next token comes before a thread could wake."""
    seen, spins = 0, 0
    while spins < SPINS + YIELDS:
        number = read_shared(board + NUMBER)
        if number != seen:
            fetch_add(board + VISITORS, 1)
            posted = read_shared(board + POSTED)
            if posted:
                run = pointer_to(int64, pointer_at(posted))
                thread = fetch_add(run + JOINED, 1) + 1  # so no two share their scratch; the caller is 0
                _work(run, thread, 2**62 if thread < run[THREADS] else 0, give_way)
            fetch_add(board + VISITORS, -1)
            seen, spins = number, 0
        spins = pause(spins, give_way)
    return 0


def post(board: Integers, run: int) -> int:
    write_shared(board + POSTED, run)
    return fetch_add(board + NUMBER, 1)


def finish(board: Integers, run: Integers, give_way: int) -> int:
    """Take all the tickets that are left, and wait until no other thread can touch the run."""
    fetch_add(run + TAKEN, run[TICKETS])
    write_shared(board + POSTED, 0)
    spins = 0
    while fetch_add(board + VISITORS, 0):  # a visitor that comes after this finds nothing posted
        spins = pause(spins, give_way)
    return 0


@functools.cache
def _compiled(function: Any) -> Callable[..., int]:
    kinds = [types.int64 if kind is int else kind for kind in function.__annotations__.values()][:-1]
    compiled = compile_cached(function, function.__name__, types.int64(*kinds))
    caller: Any = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(kinds)))(compiled.address)
    caller.code = compiled  # keeps the machine code alive
    return caller


_boards: dict[int, np.ndarray] = {}


def _board(process: int) -> np.ndarray:
    """Unlike `functools.cache`, `setdefault` gives two callers at once the same one."""
    return _boards.setdefault(process, np.zeros(BOARD, np.int64))


@functools.cache
@uninterrupted()
def _bell(process: int, thread: int) -> SimpleQueue:
    """Start a thread that sleeps until something is put here. A forked child has to start its own.

    An executor would do, but an interrupt inside its `submit` can leave a lock held for ever.
    """
    bell: SimpleQueue = SimpleQueue()
    board, join_runs = _board(process), _compiled(serve)

    def wake_and_serve() -> None:
        while bell.get():
            join_runs(board.ctypes.data, YIELD)

    threading.Thread(target=wake_and_serve, name=f"llamalab-{thread}", daemon=True).start()
    return bell


def run_on_threads(table: np.ndarray, tasks: int, scratch: np.ndarray) -> None:
    """`scratch` has a row for each thread."""
    state, threads, process = np.zeros(RUN, np.int64), len(scratch), os.getpid()
    state[: EACH + 1] = table.ctypes.data, tasks, threads, scratch.ctypes.data, scratch.strides[0]
    run, board = state.ctypes.data, _board(process).ctypes.data
    do_tasks, show, take_down = _compiled(work), _compiled(post), _compiled(finish)
    try:
        if threads > 1:
            show(board, run)
        with suppress(RuntimeError):  # no more threads are to be had, or Python is shutting down
            for bell in (_bell(process, thread) for thread in range(1, threads)):
                if bell.empty():
                    bell.put(True)
        while do_tasks(run, 0, WORK_BETWEEN_INTERRUPTS, YIELD):
            pass  # back in Python for a moment, where Ctrl+C is heard
    finally:
        if threads > 1:
            take_down(board, run, YIELD)
