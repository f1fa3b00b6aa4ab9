"""Arrays and weight matrices in the card's memory."""

import copy
import math
import threading
from functools import cache
from typing import Any

import numpy as np

from llamalab.backends.cuda.kernels.formats import FORMATS
from llamalab.backends.cuda.ptx import SIMULATED
from llamalab.files.tensor import BLOCKS, Tensor, slice_rows, stored_bytes, stored_rows

WEIGHTS_AT_A_TIME = 2**24  # bounds the host's copy while a matrix is rearranged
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
        self.base: DeviceArray | None = None
        self.address: int = gpu().allocate(self.nbytes, owner=self)

    @classmethod
    def of(cls, array: np.ndarray) -> "DeviceArray":
        uploaded = cls(array.shape, array.dtype)
        gpu().upload(uploaded.address, np.ascontiguousarray(array))
        return uploaded

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, offset: int, shape: tuple[int, ...], dtype: Any = None) -> "DeviceArray":
        """The same memory, from the `offset`-th value on."""
        view = copy.copy(self)
        view.address += offset * self.dtype.itemsize
        view.shape, view.dtype, view.base = shape, np.dtype(dtype or self.dtype), self
        return view

    def reshape(self, *shape: int) -> "DeviceArray":
        missing = self.size // abs(math.prod(shape))
        return self.view(0, tuple(missing if n == -1 else n for n in shape))

    def __getitem__(self, index: tuple[int, ...]) -> "DeviceArray":
        """Index the first axes."""
        rest = self.shape[len(index) :]
        return self.view(int(np.ravel_multi_index(index, self.shape[: len(index)])) * math.prod(rest), rest)

    def to_numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        gpu().download(array, self.address)
        return array


def type_on_gpu(tensor: Tensor) -> str:
    return tensor.type if tensor.type in FORMATS else "F16"


def row_bytes_on_gpu(tensor: Tensor) -> int:
    """A row is padded with zeros to whole octets, and so that the next begins at a multiple of 16 bytes."""
    nbytes = stored_bytes((-(-tensor.shape[1] // 8) * 8,), type_on_gpu(tensor))
    return -(-nbytes // 16) * 16


class Matrix:
    """A weight matrix, uploaded once and laid out as kernels/formats.py reads it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.shape
        self.type, self.row_bytes = type_on_gpu(tensor), row_bytes_on_gpu(tensor)
        height, width = tensor.shape
        self.bytes = DeviceArray((height, self.row_bytes), np.uint8)
        step = max(WEIGHTS_AT_A_TIME // width, 1)
        for start in range(0, height, step):
            rows = self._arranged(slice_rows(tensor, start, min(start + step, height)))
            gpu().upload(self.bytes.address + start * self.row_bytes, rows)

    def _arranged(self, part: Tensor) -> np.ndarray:
        rows = (
            stored_rows(part)
            if part.type == self.type
            else part.to_float32().astype(np.float16).view(np.uint8)
        )
        weights, nbytes = BLOCKS[self.type]
        if weights == 1 and rows.shape[1] == self.row_bytes:
            return rows  # straight from the file
        arranged = np.zeros((len(rows), self.row_bytes), np.uint8)
        if weights == 1:
            arranged[:, : rows.shape[1]] = rows
        else:
            blocks = rows.view([("scale", "V2"), ("numbers", f"V{nbytes - 2}")])
            scales_at = blocks.shape[1] * (nbytes - 2)
            arranged[:, :scales_at].view(blocks.dtype["numbers"])[:] = blocks["numbers"]
            arranged[:, scales_at : rows.shape[1]].view("V2")[:] = blocks["scale"]
        return arranged

    def to_numpy(self) -> np.ndarray:
        return self.tensor.to_float32()  # the file still has it, so it need not cross the bus
