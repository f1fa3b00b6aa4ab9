"""What keeps compiled kernels on disk safe to reuse, for both the CPU and the GPU.

A kernel is machine code, so a stale or damaged file would give wrong numbers or end the process. So each
kernel's name includes a digest of the source that it came from, and its files have a checksum beside them.
"""

import functools
import hashlib
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

# This variable names a second cache of CPU kernels, which is only read. The grading sandbox sets it.
READ_ONLY_CACHE = "LLAMALAB_READ_ONLY_KERNELS"


def digest(files: Iterable[Path], *settings: object) -> str:
    """A short name for the contents of some files and the values of some settings."""
    hasher = hashlib.sha256(repr(settings).encode())
    for path in sorted(files):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()[:16]


@dataclass(frozen=True)
class CachedKernel:
    """One kernel's files in a cache folder. `pattern` is a glob that matches them all."""

    folder: Path
    name: str
    pattern: str

    def files(self) -> list[Path]:
        return list(self.folder.glob(self.pattern))

    def is_intact(self) -> bool:
        """Whether the files exist, and are as they were when their checksum was written."""
        try:
            return self._checksum_file().read_bytes() == digest(self.files()).encode()
        except OSError:
            return False

    def copy_from(self, folder: Path) -> None:
        """Take the kernel's files from another cache folder, if they are intact there."""
        other = replace(self, folder=folder)
        if other.is_intact():
            self.discard()
            for path in (*other.files(), other._checksum_file()):
                shutil.copyfile(path, self.folder / path.name)

    def discard(self) -> None:
        for path in self.files():
            path.unlink(missing_ok=True)

    def write_checksum(self) -> None:
        if files := self.files():
            self._checksum_file().write_bytes(digest(files).encode())

    def _checksum_file(self) -> Path:
        return self.folder / f"{self.name}.sha256"


@functools.cache
def announce_compiling(what: str) -> None:
    """Explain the wait, once in each process."""
    print(f"Compiling {what}. This takes some seconds, once.", file=sys.stderr, flush=True)
