"""The part of a new GGUF file after its header. Each tensor has its place there before any is written."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import gguf
import numpy as np

from llamalab._interrupts import uninterrupted


def _aligned(offset: int) -> int:
    return gguf.GGUFWriter.ggml_pad(offset, gguf.GGUF_DEFAULT_ALIGNMENT)


class DataSection:
    def __init__(self, stream: BinaryIO, sizes: Mapping[str, int]) -> None:
        """`stream` holds the header so far. `sizes` has each tensor's bytes, in the header's order."""
        self.stream, self.lock = stream, threading.Lock()
        self.starts: dict[str, int] = {}
        self.begun: set[str] = set()
        self.is_abandoned = False
        end = stream.seek(0, os.SEEK_END)
        for name, size in sizes.items():
            self.starts[name] = _aligned(end)
            end = _aligned(self.starts[name] + size)
        stream.truncate(end)

    def put(self, name: str, offset: int, data: np.ndarray) -> None:
        """Write some of a tensor's bytes, at an offset within it."""
        with self.lock:
            self.begun.add(name)
            self.stream.seek(self.starts[name] + offset)
            data.tofile(self.stream)

    def fill(
        self, tensors: Mapping[str, Iterator[np.ndarray]], threads: int, on_done: Callable[[str], object]
    ) -> None:
        """Write whole tensors, `threads` at a time. Each one's pieces are made as they are asked for."""
        if threads == 1:
            for name, pieces in tensors.items():
                on_done(self._put_all(name, pieces))
            return
        executor = ThreadPoolExecutor(threads)
        try:
            with uninterrupted():  # an interrupt inside `submit` can leave a lock held for ever
                names = executor.map(self._put_all, tensors, tensors.values())
            for name in names:
                on_done(name)
        finally:
            self.is_abandoned = True  # after an error or an interrupt, each thread stops at its next piece
            executor.shutdown(cancel_futures=True)

    def _put_all(self, name: str, pieces: Iterator[np.ndarray]) -> str:
        offset = 0
        for piece in pieces:
            if self.is_abandoned:
                break
            self.put(name, offset, piece)
            offset += piece.nbytes
        return name
