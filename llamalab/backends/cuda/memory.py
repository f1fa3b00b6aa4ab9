"""Arrays and weight matrices in the card's memory."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from llamalab.backends.cuda import planes
from llamalab.backends.cuda.ptx import SIMULATED
from llamalab.files.tensor import Tensor

WEIGHTS_AT_A_TIME = 2**22  # bounds the host's copy while a matrix is rearranged
UPLOADERS = 4  # Python threads. NumPy and the driver both let others run meanwhile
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

    def __init__(self, shape: tuple[int, ...], dtype: Any = np.float32, source: Any = None) -> None:
        """`source` is a host array to be sent here. It is kept until no upload can still be reading it."""
        self.shape, self.dtype, self.source = shape, np.dtype(dtype), source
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


def bytes_on_gpu(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1]) * planes.row_bytes(tensor.type, tensor.shape[-1])


class Matrix:
    """A weight matrix, or a stack of experts, uploaded once in its own type."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.type = tensor, tensor.shape, tensor.type
        height, width = math.prod(self.shape[:-1]), self.shape[-1]
        self.row_bytes = planes.row_bytes(self.type, width)
        self.bytes = DeviceArray((height, self.row_bytes), np.uint8)
        rows, step = tensor.data.reshape(height, -1), max(WEIGHTS_AT_A_TIME // width, 1)

        def upload(start: int) -> None:
            some = planes.arranged(rows[start : start + step], self.type, self.row_bytes)
            gpu().upload(self.bytes.address + start * self.row_bytes, some)

        with ThreadPoolExecutor(UPLOADERS) as pool:
            list(pool.map(upload, range(0, height, step)))

    def to_numpy(self) -> np.ndarray:
        return self.tensor.to_float32()  # the file still has it, so it need not cross the bus
