"""A `Device` with no GPU, for NUMBA_ENABLE_CUDASIM=1: Numba runs each GPU thread as a Python thread.

That is some hundreds of threads a second, so it suits only the smallest of models. But the kernels are the
real ones, and a debugger or a `print` works inside them.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
from numba.cuda.simulator.kernel import BlockThread

from llamalab._memory import free_and_total
from llamalab.backends.cuda.compiler import Launch


class Pointer:
    """What a kernel sees of an array. A GPU would read past either end without a word; this refuses."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Pointer(self.values[index])
        return self.values[index if index >= 0 else len(self.values)]

    def __setitem__(self, index: int, value: Any) -> None:
        self.values[index if index >= 0 else len(self.values)] = value


class Simulator:
    name = "CUDA simulator"
    free_and_total = staticmethod(free_and_total)

    def __init__(self) -> None:
        self.uploaded = self.downloaded = 0
        self.lock = threading.Lock()  # Numba simulates one kernel at a time

    def allocate(self, nbytes: int, owner: Any) -> int:
        owner.simulated = np.full(nbytes, 0xFF, np.uint8)  # NaN, so that reading what nobody wrote shows
        return owner.simulated.ctypes.data

    def upload(self, address: int, array: np.ndarray) -> None:
        self.uploaded += array.nbytes
        self.copy(address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self.downloaded += array.nbytes
        self.copy(array.ctypes.data, address, array.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def wait(self) -> None:
        pass

    def launch(self, launch: Launch) -> None:
        with self.lock, mended_scheduler():
            launch.kernel[launch.grid, launch.block, 0, launch.shared_bytes](*_simulated(launch.args))

    def load(self, launches: list[Launch]) -> None:
        pass

    def graph(self, launches: list[Launch]) -> Callable[[], None]:
        def replay() -> None:
            for launch in launches:
                self.launch(launch)

        return replay


def _simulated(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(map(_simulated, arg))
    if isinstance(arg, float):
        return np.float32(arg)
    if arg is None or isinstance(arg, int):
        return arg
    return Pointer(np.frombuffer((ctypes.c_char * arg.nbytes).from_address(arg.address), arg.dtype))


def mended_scheduler() -> AbstractContextManager[Any]:
    """Numba's scheduler asks each thread in a busy loop whether it is alive. This gives a better answer."""

    def is_alive(thread: Any) -> bool:
        # The loop would leave the threads little time to work in.
        if not thread.syncthreads_blocked and threading.Thread.is_alive(thread):
            time.sleep(1e-5)
        # It forgets a thread that has ended, so the others could run on past its error and fail too.
        return threading.Thread.is_alive(thread) or thread.exception is not None

    return patch.object(BlockThread, "is_alive", is_alive)
