"""The folder where models are kept, and how a file gets there whole or not at all."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from llamalab._display import size_text
from llamalab._errors import LlamalabError


def home() -> Path:
    """`LLAMALAB_HOME`, or else llamalab's place in the user's cache folder."""
    if chosen := os.environ.get("LLAMALAB_HOME"):
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("llamalab", appauthor=False)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def writing_in(folder: Path, advice: str = "") -> Iterator[None]:
    """Create `folder`, and explain any failure to write there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        # NumPy reports a short write without an error number.
        full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "requested and" in str(error)
        reason = "the disk is full" if full else error.strerror or error
        raise LlamalabError(f"Cannot write in {folder}: {reason}. {advice}".strip()) from None


def require_disk(folder: Path, nbytes: int) -> None:
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise LlamalabError(
            f"The disk is too full: {folder} has {size_text(free)} of free space, and {size_text(nbytes)} "
            "is needed. Make room, or choose another folder."
        )


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """A path to write to, which takes the name `target` only once it is complete and on the disk."""
    with writing_in(target.parent):
        partial = target.with_name(f".{uuid.uuid4().hex[:12]}.partial")
        try:
            yield partial
            with partial.open("rb+") as stream:
                os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def made_once(target: Path, make: Callable[[Path], Path]) -> Path:
    """Return `target`. If it is absent, call `make(workshop)` and move the file that it returns there.

    Of several processes, one makes it and the others wait. A download that was interrupted stays in the
    workshop folder for the next try. Using a finished file writes nothing, so the folder may be read-only.
    """
    if os.path.isfile(target):
        return target
    from filelock import FileLock, Timeout

    with writing_in(target.parent, "Set LLAMALAB_HOME to another folder for models."):
        lock = FileLock(target.with_name(f".{target.name}.lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say(f"Waiting for another process that is preparing {target.name}.")
            lock.acquire()
        try:
            if not target.is_file():
                workshop = target.with_name(f".{target.name}.work")
                workshop.mkdir(exist_ok=True)
                for leftover in workshop.glob(".*.partial"):  # from a process that was killed
                    leftover.unlink()
                try:
                    make(workshop).replace(target)
                    shutil.rmtree(workshop, ignore_errors=True)
                finally:
                    with suppress(OSError):
                        workshop.rmdir()  # if it is empty
        finally:
            lock.release()
    return target
