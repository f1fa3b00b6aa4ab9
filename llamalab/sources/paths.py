"""Sources that need no conversion: a GGUF file on the disk or on the Hub."""

import os
from pathlib import Path

from llamalab._errors import LlamalabError
from llamalab.files.identify import adapter_as_model, check_magic
from llamalab.files.reader import part_names
from llamalab.sources import hub
from llamalab.sources.addresses import Address, require_prefix
from llamalab.sources.storage import ANY_GGUF, USE_ANOTHER_HOME, folder_for_commit, home, workshop

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")  # as the peft library saves a LoRA


def refuse_adapter(path: Path) -> None:
    """For a source that is meant as a model. An adapter's folder may have its base's config.json too."""
    folder = path.parent if path.name in ADAPTER_FILES else path
    if os.path.isfile(folder / ADAPTER_FILES[0]):
        models = [file for file in folder.glob("*.safetensors") if file.name != ADAPTER_FILES[1]]
        if folder != path or not models:
            raise adapter_as_model(str(folder))


def is_checkpoint(path: Path) -> bool:
    """A folder that is meant as a Hugging Face checkpoint, whether or not it is complete."""
    refuse_adapter(path)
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
    downloaded_files(address, part_names(address.file))
    return downloaded_path(address)


def downloaded_files(address: Address, names: list[str]) -> list[Path]:
    """Fetch these files of a repository, unless they are here already."""
    paths = {name: downloaded_path(address._replace(file=name)) for name in names}
    if not all(map(os.path.isfile, paths.values())):
        # All the parts are fetched together, since one that is here already may be of another commit.
        with workshop(min(paths.values()), USE_ANOTHER_HOME) as folder:
            if not all(map(os.path.isfile, paths.values())):  # another process may have got there first
                address = hub.pinned(address._replace(file=names[0]))
                folder = folder_for_commit(folder, address.commit)
                parts = [_download(address._replace(file=name), folder) for name in paths]
                for part, path in zip(parts, paths.values(), strict=True):
                    part.replace(path)
    return list(paths.values())


def _download(address: Address, folder: Path) -> Path:
    path = hub.download(address, folder)
    if path.suffix.lower() != ".gguf":
        return path
    with path.open("rb") as stream:
        start = stream.read(64)
    try:
        check_magic(start, str(address))
    except LlamalabError:
        path.unlink()  # a proxy's error page must not be kept as the model
        raise
    return path
