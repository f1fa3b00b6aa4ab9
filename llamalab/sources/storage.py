"""The folder where models are kept, and how each is made only once."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from llamalab._interrupts import uninterrupted
from llamalab.files.disk import writing_in

SHELVES = ("models", "downloads", "converted")  # all that we make in `home()`
ANY_GGUF = "*.[gG][gG][uU][fF]"
USE_ANOTHER_HOME = "Set LLAMALAB_HOME to another folder for models."


def home() -> Path:
    """`LLAMALAB_HOME`, or else llamalab's place in the user's cache folder."""
    if chosen := os.environ.get("LLAMALAB_HOME"):
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("llamalab", appauthor=False)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def made_once(target: Path, make: Callable[[Path], Path]) -> Path:
    """Return `target`. If it is absent, call `make(workshop)` and move the file that it returns there.

    Of several processes, one makes it and the others wait. Using a finished file writes nothing, so the
    folder may be read-only.
    """
    if not os.path.isfile(target):
        with workshop(target, USE_ANOTHER_HOME) as folder:
            if not target.is_file():
                make(folder).replace(target)
    return target


@contextmanager
def workshop(target: Path, advice: str = "", *, keep: bool = True) -> Iterator[Path]:
    """A hidden folder beside `target`, for one process at a time.

    With `keep`, the files that a failed try had finished downloading stay there for the next.
    """
    with uninterrupted():
        from filelock import FileLock, Timeout

    folder, lock = (
        target.with_name(f".{target.name}.work"),
        FileLock(target.with_name(f".{target.name}.lock")),
    )
    with writing_in(target.parent, advice):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say(f"Waiting for another process that is preparing {target.name}.")
            lock.acquire()
        try:
            folder.mkdir(exist_ok=True)
            _clear_half_files(folder)
            yield folder
            keep = False
        finally:
            if not keep or not _holds_data(folder):
                shutil.rmtree(folder, ignore_errors=True)
            lock.release()
            if not keep:  # whoever locks from now on finds the target, so the lock has no more to guard
                with suppress(OSError):
                    Path(lock.lock_file).unlink()


def folder_for_commit(workshop: Path, commit: str) -> Path:
    """Where one commit's files are downloaded to. What an earlier try got from another commit is deleted."""
    folder = workshop / f"commit-{commit[:12]}"
    if not folder.exists():
        shutil.rmtree(workshop)
        folder.mkdir(parents=True)
    return folder


def _clear_half_files(folder: Path) -> None:
    """A process that is killed leaves these, ours and the Hub client's, and neither is ever resumed."""
    for leftover in [*folder.glob(".*.partial"), *folder.rglob("*.incomplete")]:
        leftover.unlink()


def sweep() -> list[Path]:
    """Remove what failed tries have left in `home()`. Return the workshops that are in use or hold data."""
    with uninterrupted():
        from filelock import FileLock

    for path in _on_shelves(f".{ANY_GGUF}.lock"):
        target, folder = path.with_name(path.stem[1:]), path.with_suffix(".work")
        with suppress(OSError):  # read-only, or locked: filelock's Timeout is an OSError
            with FileLock(path, timeout=0):
                _clear_half_files(folder)
                if target.is_file() or not _holds_data(folder):
                    shutil.rmtree(folder, ignore_errors=True)
            if not folder.exists():
                path.unlink(missing_ok=True)
    return _on_shelves(f".{ANY_GGUF}.work")


def stored_models() -> list[Path]:
    return _on_shelves(ANY_GGUF)


def _on_shelves(pattern: str) -> list[Path]:
    """Our own files, but not the Hub client's, which are inside a workshop."""
    found = [path for shelf in SHELVES for path in (home() / shelf).rglob(pattern)]
    return sorted(path for path in found if not any(parent.match(".*.work") for parent in path.parents))


def _holds_data(folder: Path) -> bool:
    """More than the Hub client's few lines of bookkeeping."""
    return any(path.is_file() and path.stat().st_size > 1000 for path in folder.rglob("*"))
