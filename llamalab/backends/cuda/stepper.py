"""The operations one at a time, for a replay's callbacks; and the host's way into a cache on the card."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from llamalab.backends.cuda.launches import InCache, Plain
from llamalab.backends.cuda.memory import DeviceArray, gpu
from llamalab.backends.layout import Stored
from llamalab.backends.operations import OPERATIONS, Value
from llamalab.files.blocks import Array


class Stepper:
    """Each operation makes room for its result, launches, and hands it back."""

    def __getattr__(self, op: str) -> Callable[..., DeviceArray]:
        lower, operation = getattr(Plain(), op), OPERATIONS[op]

        def run(*args: Value) -> DeviceArray:
            out = DeviceArray(operation.shape(*args), operation.dtype)
            args = tuple(DeviceArray.of(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
            located = [
                _in_cache(arg, out.shape[0]) if name == operation.writes
                else DeviceArray.of(read(arg)) if isinstance(arg, Stored)
                else arg
                for name, arg in zip(operation.parameters, args, strict=True)
            ]  # fmt: skip
            for launch in lower(out, *located):
                gpu().launch(launch)
            return out

        return run


def _in_cache(stored: Stored, rows: int) -> InCache:
    """For one sequence, the plain kernels need only the table's first line."""
    storage, context, start, _ = stored.span
    numbers = DeviceArray.of(np.array([storage.address, context, start, 0, rows], np.int64))
    return InCache(stored.store, table=numbers.view(0, (1, 3)), starts=numbers.view(3, (2,)))


def _pieces(stored: Stored, array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each unbroken part of a store: its address, and its part of `array`, which goes by head."""
    store, (storage, context, *_) = stored.store, stored.span
    first = storage.address + store.start(context)
    for head, part in enumerate(array if store.per_slot else [array]):
        if part.size:
            yield first + head * context * math.prod(part.shape[1:]) * part.itemsize, part


def _by_head(stored: Stored, array: np.ndarray) -> np.ndarray:
    """From (seen, kv_heads, head_size) to the cache's order, or back."""
    return array.swapaxes(0, 1) if stored.store.per_slot else array


def read(stored: Stored) -> Array:
    array = _by_head(stored, np.empty(stored.shape, stored.store.dtype)).copy()
    for address, part in _pieces(stored, array):
        gpu().download(part, address)
    return np.ascontiguousarray(_by_head(stored, array), np.float32)


def write(stored: Stored, array: Array) -> None:
    for address, part in _pieces(stored, np.ascontiguousarray(_by_head(stored, array), stored.store.dtype)):
        gpu().upload(address, part)
