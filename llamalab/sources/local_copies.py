"""The converted copy of a checkpoint folder. There is one for each folder, and it is never stale.

A copy is named `NAME-PLACE-CONTENTS.gguf`, after digests of the folder's path and of the bytes of its files.
Reading all those bytes is slow, so `.PLACE.stamp` remembers the result for as long as no file is touched.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.files import writer
from llamalab.files.disk import DiskError
from llamalab.files.reader import open_gguf
from llamalab.sources.checkpoint import Checkpoint
from llamalab.sources.hf_tokenizer import NAMED_TEMPLATES
from llamalab.sources.storage import home, made_once

SECONDS_TO_SETTLE = 2  # a file system's clock may be this coarse, so a quick second change leaves no trace


def converted_copy(folder: Path) -> Path:
    folder, shelf = folder.resolve(), home() / "converted"
    place, stamp = _digest(str(folder)), _stamp(folder)
    stamp_file = shelf / f".{place}.stamp"
    remembered, settled = _remembered_contents(stamp_file, stamp), _has_settled(folder)
    contents = remembered or _digest_of_contents(folder)

    def convert(workshop: Path) -> Path:
        checkpoint = Checkpoint(folder, folder.name)
        path = writer.write(checkpoint.contents(), workshop / "model.gguf", checkpoint.dtype())
        if _stamp(folder) != stamp:
            path.unlink()
            raise LlamalabError(f"{folder} changed while it was being converted. Load it again.")
        return path

    # The same checkpoint may have been converted in another place, or on another machine.
    copy = next(shelf.glob(f"*-{contents}.gguf"), shelf / f"{folder.name[:40]}-{place}-{contents}.gguf")
    earlier = shelf / _name_in_earlier_releases(folder)
    try:
        made_once(copy, convert)
    except DiskError:
        if os.path.isfile(earlier) and _has_same_weights(earlier, folder):
            return earlier
        raise

    for outdated in {*shelf.glob(f"*-{place}-*.gguf"), earlier} - {copy}:
        with suppress(OSError):  # it is absent, or read-only, or on Windows still in use
            outdated.unlink()
    if settled and not remembered:
        with suppress(OSError):
            stamp_file.write_text(f"{stamp} {contents}", encoding="utf-8")
    return copy


def _files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".jinja"))
    files += sorted((folder / NAMED_TEMPLATES).glob("*.jinja"))
    return [path for path in files if path.is_file()]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _digest_of_contents(folder: Path) -> str:
    digests = {}
    for path in _files(folder):
        try:
            with path.open("rb") as stream:
                digests[path.relative_to(folder).as_posix()] = hashlib.file_digest(stream, "sha256").digest()
        except OSError as error:  # if the converter needs this file, it will report the error
            digests[path.name] = str(error.errno).encode()
    return _digest((folder.name, digests))


def _stamp(folder: Path) -> str:
    """Any program can set a file's date. Only the system sets its `ctime`, which it does at every change."""
    statuses = {str(path): path.stat() for path in _files(folder)}
    return _digest(
        [(name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()]
    )


def _has_settled(folder: Path) -> bool:
    """Is the next change sure to alter the stamp? Never on Windows, where `ctime` is the time of creation."""
    limit = time.time() - SECONDS_TO_SETTLE
    return os.name != "nt" and all(path.stat().st_ctime < limit for path in _files(folder))


def _remembered_contents(stamp_file: Path, stamp: str) -> str | None:
    with suppress(OSError, ValueError):
        remembered_stamp, contents = stamp_file.read_text(encoding="utf-8").split()
        if remembered_stamp == stamp and len(contents) == len(stamp):
            return contents
    return None


def _name_in_earlier_releases(folder: Path) -> str:
    """Up to 0.2.0, a copy was named after the sizes and dates of the files. It is used only if read-only."""
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _files(folder)]
    return f"{folder.name[:60]}-{_digest(state)}.gguf"


def _has_same_weights(copy: Path, folder: Path) -> bool:
    tensors = Checkpoint(folder, folder.name).contents().tensors
    return all(
        np.array_equal(writer.stored_as(name, tensors[name], old.type).ravel(), old.data.ravel())
        for name, old in open_gguf(copy).tensors.items()
        if name in tensors and tensors[name].rows  # not RoPE's factors, which come from config.json
    )
