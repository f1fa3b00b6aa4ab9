"""Fetch the files of a checkpoint from the Hub."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamalab._errors import LlamalabError
from llamalab.files.disk import DiskError
from llamalab.files.identify import adapter_as_model
from llamalab.sources import hub
from llamalab.sources.addresses import Address
from llamalab.sources.checkpoint import INDEX, WEIGHTS, Checkpoint, shard_names
from llamalab.sources.hf_config import gguf_advice
from llamalab.sources.hf_tokenizer import NAMED_TEMPLATES
from llamalab.sources.paths import ADAPTER_FILES
from llamalab.sources.storage import folder_for_commit

OPTIONAL_FILES = (
    "tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja",
    "chat_template.json", f"{NAMED_TEMPLATES}/tool_use.jinja", f"{NAMED_TEMPLATES}/rag.jinja", INDEX,
)  # fmt: skip


@contextmanager
def downloaded_checkpoint(address: Address, workshop: Path) -> Iterator[Checkpoint]:
    """`workshop` is ours, so an error about a file in it names the file's place on the Hub."""
    try:
        address = hub.pinned(address._replace(file="config.json"))._replace(file="")
    except hub.MissingFileError as error:
        _refuse_adapter(address)
        raise hub.no_checkpoint(address, error) from None
    folder = folder_for_commit(workshop, address.commit)
    try:
        yield _download(address, folder)
    except (hub.DownloadError, DiskError):
        raise  # what has arrived is good for the next try
    except LlamalabError as error:
        shutil.rmtree(folder, ignore_errors=True)
        message = str(error).replace(f"{folder}{os.sep}", f"{address}/").replace(str(folder), str(address))
        raise LlamalabError(message) from None


def _refuse_adapter(address: Address) -> None:
    """For a repository that lacks one of a checkpoint's files."""
    try:
        hub.size_of(address._replace(file=ADAPTER_FILES[0]))
    except hub.MissingFileError:
        return
    raise adapter_as_model(str(address)) from None


def _download(address: Address, folder: Path) -> Checkpoint:
    """The small files come first, so that a model that cannot convert is refused before its weights."""

    def fetch(name: str) -> None:
        hub.download(address._replace(file=name), folder)

    fetch("config.json")
    checkpoint = Checkpoint(folder, address.repository.partition("/")[2])
    try:
        fetch("tokenizer.json")
        for name in OPTIONAL_FILES:
            with suppress(hub.MissingFileError):
                fetch(name)
        checkpoint.read_tokenizer()
        for name in shard_names(folder) or [WEIGHTS]:
            fetch(name)
    except hub.MissingFileError as error:
        _refuse_adapter(address)
        raise LlamalabError(f"{error} {gguf_advice(checkpoint.config.text('model_type'))}") from None
    return checkpoint
