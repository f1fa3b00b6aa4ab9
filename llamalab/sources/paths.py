"""Sources that need no conversion: a GGUF file on the disk or on the Hub."""

import os
from pathlib import Path

from llamalab._errors import LlamalabError
from llamalab.files.identify import check_magic
from llamalab.files.reader import part_names
from llamalab.sources import hub
from llamalab.sources.addresses import Address, require_prefix
from llamalab.sources.storage import ANY_GGUF, USE_ANOTHER_HOME, folder_for_commit, home, workshop


def is_checkpoint(path: Path) -> bool:
    """A folder that is meant as a Hugging Face checkpoint, whether or not it is complete."""
    if not os.path.isdir(path):
        return False
    return any(path.glob("*.safetensors")) or ((path / "config.json").exists() and not _ggufs(path))


def only_gguf(path: Path) -> Path:
    """`path` itself, or the one model in it if it is a folder."""
    if not os.path.isdir(path):
        require_prefix(path)
        return path
    models = _ggufs(path)
    if len(models) == 1:
        return path / models[0]
    if models:
        raise LlamalabError(f"{path} is a folder with several GGUF files. Name one: {', '.join(models[:8])}.")
    raise LlamalabError(f"{path} is a folder with no GGUF file, no config.json and no safetensors.")


def _ggufs(folder: Path) -> list[str]:
    return sorted({part_names(path.name)[0] for path in folder.glob(ANY_GGUF)})


def downloaded_path(address: Address) -> Path:
    return home() / "downloads" / address.repository_at_revision / address.file


def downloaded_gguf(address: Address) -> Path:
    """Fetch a GGUF file, and its other parts if it is split, unless they are here already."""
    if not address.file.lower().endswith(".gguf"):
        raise LlamalabError(
            f"{address} is not a .gguf file. For a checkpoint, give {address._replace(file='')}."
        )
    paths = {name: downloaded_path(address._replace(file=name)) for name in part_names(address.file)}
    if not all(map(os.path.isfile, paths.values())):
        # All the parts are fetched together, since one that is here already may be of another commit.
        with workshop(min(paths.values()), USE_ANOTHER_HOME) as folder:
            if not all(map(os.path.isfile, paths.values())):  # another process may have got there first
                address = hub.pinned(address)
                folder = folder_for_commit(folder, address.commit)
                parts = [_download(address._replace(file=name), folder) for name in paths]
                for part, path in zip(parts, paths.values(), strict=True):
                    part.replace(path)
    return downloaded_path(address)


def _download(address: Address, folder: Path) -> Path:
    path = hub.download(address, folder)
    with path.open("rb") as stream:
        start = stream.read(64)
    try:
        check_magic(start, str(address))
    except LlamalabError:
        path.unlink()  # a proxy's error page must not be kept as the model
        raise
    return path
