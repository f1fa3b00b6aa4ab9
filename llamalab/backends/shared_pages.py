"""Copies of a cache that cost almost nothing, by the operating system's copy-on-write.

The bytes go into a file that exists only in memory, and each copy is a private mapping of that file. All the
copies read the same pages, and a page is duplicated only when one of them writes to it.
"""

import mmap
import os
from contextlib import suppress
from weakref import WeakSet, finalize

import numpy as np

MOST_OPEN_FILES = 200  # each mapping holds its file open, and a process may often have only 1,024
_holders: WeakSet[object] = WeakSet()


class SharedPages:
    """Write the bytes to `contents`, and then ask for copies."""

    def __init__(self, nbytes: int, descriptor: int) -> None:
        self.nbytes, self.descriptor = nbytes, descriptor
        finalize(self, os.close, descriptor)
        _holders.add(self)
        os.ftruncate(descriptor, nbytes)

    def contents(self) -> np.ndarray:
        return self._mapped(mmap.ACCESS_WRITE)

    def copy(self) -> np.ndarray | None:
        """None if too many files are open, in which case the caller makes an ordinary copy."""
        return self._mapped(mmap.ACCESS_COPY) if len(_holders) < MOST_OPEN_FILES else None

    def _mapped(self, access: int) -> np.ndarray:
        mapping = mmap.mmap(self.descriptor, self.nbytes, access=access)
        _holders.add(mapping)
        return np.frombuffer(mapping, np.uint8)


def shared_pages(nbytes: int) -> SharedPages | None:
    """None where there are no such files: on any system but Linux, or under a limit on the size of files."""
    if hasattr(os, "memfd_create") and len(_holders) < MOST_OPEN_FILES:
        with suppress(OSError):
            return SharedPages(nbytes, os.memfd_create("llamalab-cache"))
    return None
