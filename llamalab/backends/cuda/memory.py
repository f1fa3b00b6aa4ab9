"""Arrays and weight matrices in the card's memory."""

import math
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np

from llamalab._integers import ceil_div
from llamalab.backends.cuda import planes
from llamalab.backends.cuda.ptx import SIMULATED
from llamalab.files.tensor import Tensor

WEIGHTS_AT_A_TIME = 2**22  # bounds the host's copy while a matrix is rearranged
UPLOADERS = 8  # Python threads. NumPy and the driver both let others run meanwhile
_opening = threading.Lock()


@cache
def _open() -> Any:
    if SIMULATED:
        from llamalab.backends.cuda.simulator import Simulator

        return Simulator()
    from llamalab.backends.cuda.device import Device

    return Device()


def gpu() -> Any:
    """The process's one `Device`."""
    with _opening:
        return _open()


class DeviceArray:
    """An address on the card, with a shape. The memory is freed when the last array that uses it goes."""

    def __init__(self, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.base: DeviceArray | None = None  # the array that this one is a view of
        self.start: int = gpu().allocate(self.nbytes, owner=self)  # an address, or an offset from the base's

    @classmethod
    def of(cls, array: np.ndarray) -> "DeviceArray":
        uploaded = cls(array.shape, array.dtype)
        gpu().upload(uploaded.address, np.ascontiguousarray(array))
        return uploaded

    @property
    def address(self) -> int:
        return self.start if self.base is None else self.base.address + self.start

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, offset: int, shape: tuple[int, ...], dtype: Any = None) -> "DeviceArray":
        """The same memory, from the `offset`-th value on."""
        view = DeviceArray.__new__(DeviceArray)
        view.start = offset * self.dtype.itemsize
        view.shape, view.dtype, view.base = shape, np.dtype(dtype or self.dtype), self
        return view

    def reshape(self, *shape: int) -> "DeviceArray":
        return self.view(0, np.broadcast_to(False, self.shape).reshape(shape).shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        """A view of these neighbouring rows."""
        start, stop, _ = rows.indices(len(self))
        row = self.shape[1:]
        return self.view(start * math.prod(row), (max(stop - start, 0), *row))

    def assign(self, value: "DeviceArray | np.ndarray") -> None:
        """Copy in values of the same shape and type, from the host or from the card."""
        if isinstance(value, DeviceArray):
            gpu().copy(self.address, value.address, self.nbytes)
        else:
            gpu().upload(self.address, np.ascontiguousarray(value))

    def move(self) -> None:
        """To memory of its own, since that which it views is about to be used again. Its own views follow."""
        own = DeviceArray(self.shape, self.dtype)
        gpu().copy(own.address, self.address, self.nbytes)
        self.start, self.base = 0, own

    def to_numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        gpu().download(array, self.address)
        return array


def _strips(tensor: Tensor) -> int:
    """Each matrix of a stack begins a strip of its own."""
    return math.prod(tensor.shape[:-2]) * ceil_div(tensor.shape[-2], planes.STRIP)


def bytes_on_gpu(tensor: Tensor) -> int:
    return _strips(tensor) * planes.strip_layout(tensor.type, tensor.shape[-1]).nbytes


class Matrix:
    """A weight matrix, or a stack of experts, uploaded once in its own type."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.type = tensor, tensor.shape, tensor.type
        (height, width), strips = self.shape[-2:], _strips(tensor)
        strip_bytes = planes.strip_layout(self.type, width).nbytes
        self.bytes = DeviceArray((strips, strip_bytes), np.uint8)
        rows = tensor.data.reshape(math.prod(self.shape[:-2]), height, -1)
        if height % planes.STRIP:
            rows = np.pad(rows, ((0, 0), (0, -height % planes.STRIP), (0, 0)))
        by_strip = rows.reshape(strips, planes.STRIP, -1)
        at_a_time = max(WEIGHTS_AT_A_TIME // (planes.STRIP * width), 1)

        def upload(first: int) -> None:
            some = by_strip[first : first + at_a_time].reshape(-1, by_strip.shape[-1])
            gpu().upload(self.bytes.address + first * strip_bytes, planes.arranged(some, self.type, width))

        with ThreadPoolExecutor(UPLOADERS) as pool:
            list(pool.map(upload, range(0, strips, at_a_time)))

    @cached_property
    def floats(self) -> DeviceArray:
        """A copy in plain rows of float32, for kernels/adapters.py. Planes would pad a short row."""
        return DeviceArray.of(self.to_numpy())

    @property
    def nbytes(self) -> int:
        """On the card, with `floats` once a kernel has needed them."""
        return self.bytes.nbytes + (self.floats.nbytes if "floats" in vars(self) else 0)

    def to_numpy(self) -> np.ndarray:
        return self.tensor.to_float32()  # the file still has it, so it need not cross the bus


class Spares:
    """Memory that was in use a moment ago, kept for the next cache of the same size.

    The driver takes longer to free and allocate a cache than a pass takes to run. All work is in one stream,
    so memory can be handed on while the kernels that last used it are still in the queue.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.arrays: deque[DeviceArray] = deque()  # the newest last

    def take(self, nbytes: int) -> DeviceArray:
        """So many bytes, which come back here when their last user has gone."""
        for _ in range(len(self.arrays)):
            with suppress(IndexError):  # another thread may have taken the last
                array = self.arrays.popleft()
                if array.nbytes == nbytes:
                    break
                self.arrays.append(array)
        else:
            array = DeviceArray((nbytes,), np.uint8)
        lent = array.view(0, array.shape)
        weakref.finalize(lent, self._give_back, array).atexit = False
        return lent

    def _give_back(self, array: DeviceArray) -> None:
        self.arrays.append(array)
        with suppress(IndexError):
            while sum(spare.nbytes for spare in self.arrays.copy()) > self.most_bytes:
                self.arrays.popleft()
