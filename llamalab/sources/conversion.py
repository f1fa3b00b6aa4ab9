"""`convert`: a checkpoint or a GGUF file in, a GGUF file out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llamalab._errors import as_path
from llamalab.files.copying import contents_of
from llamalab.files.disk import checked_target, protect
from llamalab.files.keys import checked_changes
from llamalab.files.reader import open_gguf
from llamalab.files.writer import Contents
from llamalab.model.exporting import checked_dtype, export
from llamalab.model.key_changes import safe_changes
from llamalab.model.model import Ids, Model
from llamalab.sources.addresses import parse_address
from llamalab.sources.checkpoint import Checkpoint
from llamalab.sources.hf_download import downloaded_checkpoint
from llamalab.sources.loading import load
from llamalab.sources.locating import gguf_path
from llamalab.sources.paths import is_checkpoint
from llamalab.sources.storage import workshop


class _NotGiven(str):
    """A default that can be told from the same word given as an argument."""


Source = str | os.PathLike[str]
USUAL_DTYPE = _NotGiven("f16")


def convert(
    source: str | os.PathLike[str] | None,
    target: str | os.PathLike[str],
    dtype: str | None = USUAL_DTYPE,
    *,
    metadata: Mapping[str, Any] | None = None,
    calibration: str | Ids | None = None,
    adapter: Source | Sequence[Source] | None = None,
) -> Path:
    """Write `source`, anything that `load` takes, as one GGUF file, and return its path.

    `dtype` is "f32", "f16", "bf16", "q8_0"; llama.cpp's mixtures "q6_k", "q5_k_m", "q4_k_m" and "q4_0";
    "q4_0_pure" for Q4_0 throughout; or None for the source's own types.
    `calibration` is a text, or token ids. Each matrix is then rounded to suit its inputs on that text.
    `metadata` sets keys, and None as a value removes one. Given `metadata` and no `dtype`, a GGUF file's
    tensors keep their bytes.
    `adapter` is a LoRA to merge, as `with_adapter` takes it, or a list of them.
    `target` appears, or is replaced, only once the new file is complete.
    """
    only_keys = dtype is USUAL_DTYPE and metadata is not None
    dtype = checked_dtype(dtype, calibration)
    changes, target = checked_changes(metadata), checked_target(target)

    def write_changed(contents: Contents, dtype: str | None) -> Path:
        return export(contents, target, dtype, safe_changes(contents, changes, target.name), calibration)

    def from_checkpoint(checkpoint: Checkpoint) -> Path:
        return write_changed(checkpoint.contents(), dtype or checkpoint.dtype())

    if adapter not in (None, [], ()):
        model = _adapted(source, list(adapter) if isinstance(adapter, list | tuple) else [adapter], target)
        return model.save(target, dtype=dtype, metadata=metadata, calibration=calibration)
    address = parse_address(source)
    if address and not address.file:
        with workshop(target, keep=False) as folder, downloaded_checkpoint(address, folder) as checkpoint:
            return from_checkpoint(checkpoint)
    if source is not None and not address and is_checkpoint(path := as_path(source)):
        _protect_folder(path, target)
        return from_checkpoint(Checkpoint(path, path.resolve().name))
    file = open_gguf(gguf_path(source))
    protect(file.parts, target, "converting")
    return write_changed(contents_of(file), None if only_keys else dtype)


def _adapted(source: Source | None, adapters: list[Any], target: Path) -> Model:
    for path in (as_path(each) for each in (source, *adapters) if each is not None):
        if path.is_dir():
            _protect_folder(path, target)
        elif path.is_file():
            protect([path], target, "converting")
    model = load(source, backend="numpy")
    for adapter in adapters:
        model = model.with_adapter(adapter)
    return model


def _protect_folder(folder: Path, target: Path) -> None:
    files = [*folder.iterdir(), *folder.glob("*/*.jinja")]
    protect((file for file in files if file.suffix.lower() != ".gguf"), target, "converting")
