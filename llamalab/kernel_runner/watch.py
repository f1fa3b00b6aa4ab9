"""Numba's simulator, with every read and write noted down.

A GPU reads past the end of an array without a word, and a kernel that lacks a barrier may be right by luck.
The notes show both faults on every run, in whatever order the threads happened to go.
"""

import inspect
import sys
import threading
from collections import Counter, defaultdict
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from numba.cuda.simulator import kernelapi
from numba.cuda.simulator.kernel import BlockThread

from llamalab.backends.cuda.simulator import mended_scheduler
from llamalab.kernel_runner.effort import Effort
from llamalab.kernel_runner.errors import BarrierMissed, DataRace, EndlessLoop, KernelError, OutOfBounds

MOST_STEPS = {"barriers": 300, "accesses": 100_000}  # for one thread
WARP, SECTOR = 32, 32  # threads, and bytes


class Access(NamedTuple):
    block: int
    thread: int
    barriers: int  # that the thread had passed
    verb: str  # "reads", "writes", or "updates" for an atomic operation

    def __str__(self) -> str:
        return f"thread {self.thread} of block {self.block} {self.verb}"


def _step(kind: str) -> Any:
    """Count one more barrier or access for the running thread, and return that thread."""
    thread = threading.current_thread()
    vars(thread)[kind] = count = vars(thread).get(kind, 0) + 1
    if count > MOST_STEPS[kind]:
        raise EndlessLoop(f"a thread was stopped after {MOST_STEPS[kind]:,} {kind}. Does every loop end?")
    return thread


class Watched:
    """An array, or a part of one, that notes who touches each of its cells."""

    def __init__(self, name: str, values: np.ndarray, cells: Any = None, notes: Any = None) -> None:
        self.name, self.values = name, values
        self.cells = np.arange(values.size).reshape(values.shape) if cells is None else cells
        # For each cell, its accesses, and how many the thread had made by then.
        self.notes: dict[int, dict[Access, int]] = defaultdict(dict) if notes is None else notes
        self.shape, self.size, self.ndim, self.dtype = values.shape, values.size, values.ndim, values.dtype

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        cells = self.find(index)
        if cells.ndim:
            return Watched(self.name, self.values[index], cells, self.notes)
        self.note(int(cells), "reads")
        return self.values[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        for cell in self.find(index).flat:
            self.note(int(cell), "writes")
        self.values[index] = value

    def whole(self, *_: Any, **__: Any) -> Any:
        raise KernelError(f"{self.name} is used as a whole array. A kernel works on one number at a time")

    __array__ = __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __rmul__ = sum = whole

    def find(self, index: Any) -> Any:
        try:
            return self.cells[index]
        except IndexError as error:
            if "out of bounds" in str(error):
                raise OutOfBounds(f"in {self.name}, {error}") from None
            raise IndexError(f"{self.name} of shape {self.shape} cannot take the index {index!r}") from None

    def note(self, cell: int, verb: str) -> None:
        thread = _step("accesses")
        if sys._getframe(2).f_globals is vars(kernelapi):
            verb = "updates"
        access = Access(thread.blockIdx.x, thread.thread_id, vars(thread).get("barriers", 0), verb)
        self.notes[cell].setdefault(access, thread.accesses)

    def most_sectors(self) -> int:
        """Of any one load. A warp's lanes make their first reads together, then their second, and so on."""
        reads = [(when, a, cell) for cell, accesses in self.notes.items() for a, when in accesses.items()]
        made: Counter[tuple[int, int]] = Counter()
        loads = defaultdict(set)
        for _, (block, thread, _, verb), cell in sorted(reads):
            if verb == "reads":
                made[block, thread] += 1
                loads[block, thread // WARP, made[block, thread]].add(cell * self.dtype.itemsize // SECTOR)
        return max(map(len, loads.values()), default=0)

    def most_writers(self) -> int:
        """Of any one cell. If they do not race, they have had to take turns."""
        writers = ({(a.block, a.thread) for a in cell if a.verb != "reads"} for cell in self.notes.values())
        return max(map(len, writers), default=0)

    def refuse_races(self) -> None:
        """Two threads race if one changes a cell that the other touches, with no barrier between."""
        for cell, accesses in sorted(self.notes.items()):
            for one in sorted(access for access in accesses if access.verb != "reads"):
                for other in sorted(accesses):
                    in_turn = one.block == other.block and (
                        one.thread == other.thread or one.barriers != other.barriers
                    )
                    if not in_turn and not one.verb == other.verb == "updates":
                        place = ", ".join(map(str, np.unravel_index(cell, self.shape)))
                        raise DataRace(f"{one} {self.name}[{place}], and {other} it, in no fixed order")
                if one.verb == "updates" and all(access.verb == "updates" for access in accesses):
                    break


def simulate(kernel: Any, blocks: int, threads: int, arguments: list[Any]) -> Effort:
    """Run the kernel on these arrays, in place. Raises if it did what a GPU might punish."""
    names = list(inspect.signature(kernel.py_func).parameters)
    if len(names) != len(arguments):
        raise KernelError(f"The kernel takes {len(names)} arguments, and was given {len(arguments)}.")
    given = [Watched(n, a) if isinstance(a, np.ndarray) else a for n, a in zip(names, arguments, strict=True)]
    shared: dict[Any, Watched] = {}
    barriers: dict[int, dict[int, int]] = defaultdict(dict)  # by block and thread
    wait = BlockThread.syncthreads

    def shared_array(_: Any, shape: Any, dtype: Any, **options: Any) -> Watched:
        thread: Any = threading.current_thread()
        caller, kind = sys._getframe(1), np.dtype(getattr(dtype, "name", dtype))
        junk = np.full(shape, np.nan if kind.kind == "f" else 99, kind)  # a GPU does not clear it either
        return shared.setdefault((thread.blockIdx.x, caller.f_code, caller.f_lasti), Watched("shared", junk))

    def barrier(thread: Any) -> None:
        barriers[thread.blockIdx.x][thread.thread_id] = _step("barriers").barriers
        wait(thread)

    with (
        patch.object(kernelapi.FakeCUDAShared, "array", shared_array),
        patch.object(BlockThread, "syncthreads", barrier),
        mended_scheduler(),
    ):
        kernel[blocks, threads](*given)

    for block, passed in sorted(barriers.items()):
        counts = [passed.get(thread, 0) for thread in range(threads)]
        if min(counts) < max(counts):
            raise BarrierMissed(
                f"in block {block}, thread {np.argmax(counts)} came to {max(counts)} barriers, "
                f"and thread {np.argmin(counts)} to {min(counts)}"
            )
    in_blocks = [shared[key] for key in sorted(shared, key=lambda key: key[0])]
    arrays = [array for array in given if isinstance(array, Watched)]
    for array in (*in_blocks, *arrays):
        array.refuse_races()
    turns = [count for passed in barriers.values() for count in passed.values()]
    turns += [array.most_writers() for array in (*in_blocks, *arrays)]
    numbers = max((_most_cells([array]) for array in arrays), default=0)
    sectors = max((array.most_sectors() for array in arrays), default=0)
    return Effort(numbers, _most_cells(in_blocks), max(turns, default=0), sectors)


def _most_cells(arrays: list[Watched]) -> int:
    """How many of their cells the busiest thread touched."""
    cells = Counter(
        thread
        for array in arrays
        for accesses in array.notes.values()
        for thread in {(access.block, access.thread) for access in accesses}
    )
    return max(cells.values(), default=0)
