"""A thread pool that works through a table of jobs. A job is one kernel, divided into tasks.

The tasks of all the jobs are numbered in order. A thread takes the next number, its *ticket*, from an atomic
counter. It waits until the jobs that its own job depends on have finished, and then calls the kernel. No task
is assigned in advance, so a fast core does more of them, and one thread alone can do them all.

A job that has one small task, such as a token's RMSNorm, gets no ticket. It is an *epilogue*: the thread that
finishes the last task before it runs it at once, which saves a wait.

These are Python threads, which release the GIL while they work. Numba's `prange` would be simpler, but its
threading layers abort the process if two threads call them at once, or after a fork.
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

LINE = 8  # 64-bit words in a cache line. Words that different threads write are kept two lines apart

# The columns of the table, which has a row of 64-bit words for each job.
KERNEL = 0  # the kernel's address
TASKS = 1  # how many tickets the job has
FIRST = 2  # its first ticket
AFTER = 3  # it may start when this many tasks are done
UNTIL = 4  # the next job that has to wait may start when this many are done
COST = 5  # the multiplications in one task
WEIGHTS, NBYTES = 6, 7  # the address and the size of a matrix to prefetch
ARGUMENTS = 8  # the first of the kernel's arguments
ROW_WORDS = 32

# The state of one run through a table.
TABLE = 0  # the table's address
TICKETS = 1  # how many there are in all
THREADS = 2  # how many may work on this run
SCRATCH, SCRATCH_STRIDE = 3, 4  # the address of the threads' scratch memory, and the bytes that each has
TAKEN = 3 * LINE  # the next ticket
JOINED = TAKEN + 1  # how many workers have joined the caller
DONE = 5 * LINE  # how many tasks have finished
OPEN = 7 * LINE  # a job may start when this has reached its AFTER
RUN_WORDS = 9 * LINE

# The mailbox, through which a caller offers its run to the workers.
POSTED = 0  # the run's address, or 0
NUMBER = 1  # counts the runs, so that a worker can tell when there is a new one
VISITORS = 3 * LINE  # how many workers may be reading the run
MAILBOX_WORDS = 5 * LINE

WORK_BETWEEN_INTERRUPTS = 10**9  # multiplications, which take some hundredths of a second
SPINS = 20_000  # a waiting thread first spins this many times, for some microseconds
YIELDS = 10_000  # and then yields its core this many times, for some milliseconds
READ_WHILE_WAITING = 2**17  # bytes

# The address of the system's function for letting another thread have this core.
if sys.platform == "win32":
    YIELD = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
else:
    YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


@helper
def pause(spins: int, yield_core: int) -> int:
    """A wait lasts microseconds, so spin. If it goes on, the thread that we wait for may need this core."""
    if spins > SPINS:
        call(yield_core, ())
    return spins + 1


@helper
def wait_for_turn(run: Integers, job: Integers, number: int, yield_core: int) -> None:
    """Wait until the job may start, and prefetch the task's weights meanwhile."""
    nbytes, spins = job[NBYTES] // job[TASKS], 0
    weights = pointer_at(job[WEIGHTS] + number * nbytes)
    while read_shared(run + OPEN) < job[AFTER]:
        if 64 * spins < min(nbytes, READ_WHILE_WAITING):
            prefetch(weights + 64 * spins)
        spins = pause(spins, yield_core)


@helper
def do_epilogues(job: Integers, scratch: Floats) -> None:
    until = job[UNTIL]
    while job[FIRST] < until:
        job = job + ROW_WORDS
    while job[TASKS] == 0:
        call(job[KERNEL], (job + ARGUMENTS, 0, 1, scratch))
        job = job + ROW_WORDS


def work(run: Integers, thread: int, budget: int, yield_core: int) -> int:
    """Do tasks until none is left, or until `budget` is spent. Returns whether some may be left."""
    job = pointer_to(int64, pointer_at(run[TABLE]))
    scratch = pointer_to(float32, pointer_at(run[SCRATCH] + thread * run[SCRATCH_STRIDE]))
    while budget > 0:
        ticket = fetch_add(run + TAKEN, 1)
        if ticket >= run[TICKETS]:
            return 0
        while ticket >= job[FIRST] + job[TASKS]:
            job = job + ROW_WORDS
        wait_for_turn(run, job, ticket - job[FIRST], yield_core)
        call(job[KERNEL], (job + ARGUMENTS, ticket - job[FIRST], job[TASKS], scratch))
        if fetch_add(run + DONE, 1) + 1 == job[UNTIL]:
            do_epilogues(job, scratch)
            write_shared(run + OPEN, job[UNTIL])
        budget -= job[COST]
    return 1


_work = helper(work)


def serve(mailbox: Integers, yield_core: int) -> int:
    """A worker's loop: join each run that is posted, and return when none has come for some milliseconds.

    It spins between runs, because the next token's run comes sooner than a sleeping thread could wake.
    """
    seen, spins = 0, 0
    while spins < SPINS + YIELDS:
        number = read_shared(mailbox + NUMBER)
        if number != seen:
            fetch_add(mailbox + VISITORS, 1)
            posted = read_shared(mailbox + POSTED)
            if posted:
                run = pointer_to(int64, pointer_at(posted))
                thread = fetch_add(run + JOINED, 1) + 1  # selects its scratch memory. The caller has 0
                _work(run, thread, 2**62 if thread < run[THREADS] else 0, yield_core)
            fetch_add(mailbox + VISITORS, -1)
            seen, spins = number, 0
        spins = pause(spins, yield_core)
    return 0


def post(mailbox: Integers, run: int) -> int:
    write_shared(mailbox + POSTED, run)
    return fetch_add(mailbox + NUMBER, 1)


def finish(mailbox: Integers, run: Integers, yield_core: int) -> int:
    """Take all the tickets that are left, and wait until no other thread can touch the run."""
    fetch_add(run + TAKEN, run[TICKETS])
    write_shared(mailbox + POSTED, 0)
    spins = 0
    while fetch_add(mailbox + VISITORS, 0):  # a visitor that comes after this finds nothing posted
        spins = pause(spins, yield_core)
    return 0


@functools.cache
def _compiled(function: Any) -> Callable[..., int]:
    kinds = [types.int64 if kind is int else kind for kind in function.__annotations__.values()][:-1]
    compiled = compile_cached(function, function.__name__, types.int64(*kinds))
    caller: Any = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(kinds)))(compiled.address)
    caller.code = compiled  # keeps the machine code alive
    return caller


_mailboxes: dict[int, np.ndarray] = {}


def _mailbox(process: int) -> np.ndarray:
    """This process's mailbox. With `functools.cache`, two first callers could each get a different one."""
    return _mailboxes.setdefault(process, np.zeros(MAILBOX_WORDS, np.int64))


@functools.cache
@uninterrupted()
def _start_worker(process: int, thread: int) -> SimpleQueue:
    """Start a worker, once in each process. It sleeps until something is put in the queue that this returns.

    An executor would do, but an interrupt inside its `submit` can leave a lock held for ever.
    """
    wake_ups: SimpleQueue = SimpleQueue()
    mailbox, join_runs = _mailbox(process), _compiled(serve)

    def wake_and_serve() -> None:
        while wake_ups.get():
            join_runs(mailbox.ctypes.data, YIELD)

    threading.Thread(target=wake_and_serve, name=f"llamalab-{thread}", daemon=True).start()
    return wake_ups


def run_on_threads(table: np.ndarray, tasks: int, scratch: np.ndarray) -> None:
    """`scratch` has a row for each thread."""
    state, threads, process = np.zeros(RUN_WORDS, np.int64), len(scratch), os.getpid()
    state[TABLE], state[TICKETS], state[THREADS] = table.ctypes.data, tasks, threads
    state[SCRATCH], state[SCRATCH_STRIDE] = scratch.ctypes.data, scratch.strides[0]
    run, mailbox = state.ctypes.data, _mailbox(process).ctypes.data
    do_tasks, post_run, finish_run = _compiled(work), _compiled(post), _compiled(finish)
    try:
        if threads > 1:
            post_run(mailbox, run)
        with suppress(RuntimeError):  # no more threads are to be had, or Python is shutting down
            for wake_ups in (_start_worker(process, thread) for thread in range(1, threads)):
                if wake_ups.empty():
                    wake_ups.put(True)
        while do_tasks(run, 0, WORK_BETWEEN_INTERRUPTS, YIELD):
            pass  # Python can handle Ctrl+C only between these calls
    finally:
        if threads > 1:
            finish_run(mailbox, run, YIELD)
