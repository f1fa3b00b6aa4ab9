"""What memory depends on, from any source of a model, with no weights read or downloaded."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from llamalab._errors import LlamalabError, as_path, brief
from llamalab.files.metadata import Metadata
from llamalab.files.reader import GGUFFile, type_name
from llamalab.files.tensor import BLOCKS, stored_bytes
from llamalab.model.config import Config
from llamalab.model.families import config_from, file_shapes, read_config
from llamalab.model.weights import Shapes
from llamalab.sizing.presets import PRESETS, SHAPES, spelled_out
from llamalab.sizing.shapes import Shape, config_of, shape_of
from llamalab.sources import remote
from llamalab.sources.addresses import Address, parse_address
from llamalab.sources.hf_config import HFConfig
from llamalab.sources.hf_json import is_json, read_json
from llamalab.sources.locating import converted_path
from llamalab.sources.opening import FileSource, as_file
from llamalab.sources.paths import downloaded_path, is_checkpoint

MemorySource = Shape | FileSource


@dataclass(frozen=True)
class Outline:
    """A model without its values."""

    name: str
    shapes: Shapes
    config: Config | None
    trained_context: int | None = None
    stored: dict[str, int] = field(default_factory=dict)  # each tensor's bytes, if there is a GGUF file
    refusal: str = ""  # why there is no config
    repository: str = ""  # the model that a preset describes

    def known_config(self, needed_for: str) -> Config:
        if self.config is None:
            raise LlamalabError(f"{brief(self.name)} cannot run here, so {needed_for}. {self.refusal}")
        return self.config


def outline_of(source: MemorySource, convert: bool = False) -> Outline:
    """A checkpoint is counted from its config.json, unless it is to be converted, or was fetched before."""
    if isinstance(source, Shape):
        return _of_shape("your shape", source)
    if isinstance(source, str) and not os.path.exists(source) and (name := spelled_out(source)):
        return _of_preset(name)
    if address := parse_address(source):
        if address.file.lower().endswith(".gguf"):
            if not downloaded_path(address).is_file():
                return _of_remote_gguf(address)
        elif address.file or not (convert or converted_path(address).is_file()):
            return _of_config(address.repository.partition("/")[2], remote.read_config(address))
    elif isinstance(source, str | os.PathLike):
        path = as_path(source)
        if is_checkpoint(path) and not convert:
            path /= "config.json"
        if is_json(path):
            return _of_config(_name_of(path), read_json(path))
    return _of_file(_open(source))


def _name_of(config: Path) -> str:
    return config.absolute().parent.name if config.name == "config.json" else config.stem


def _of_shape(name: str, shape: Shape, trained_context: int | None = None) -> Outline:
    trained_context = shape.own_keys.get("context_length", trained_context)
    return Outline(name, shape.tensors(), config_of(shape), trained_context)


def _of_preset(name: str) -> Outline:
    repository, shape, rope = PRESETS[name]
    if shape is None:
        raise LlamalabError(
            f"{name} does not run here, so only its RoPE is known, and it cannot be counted. {_names()}"
        )
    return replace(_of_shape(name, shape, rope.trained_context), repository=repository)


def _of_config(name: str, keys: Metadata) -> Outline:
    hf = HFConfig(keys)
    shape = shape_of(hf)
    shape = replace(shape, own_keys={**shape.own_keys, "context_length": hf.keys["context_length"]})
    config = config_of(shape, keys.file)
    return Outline(name[:60], file_shapes(config, hf.tied, hf.biased), config, config.trained_context)


def _open(source: FileSource) -> GGUFFile:
    try:
        return as_file(source)
    except LlamalabError as error:
        if isinstance(source, str) and not source.lower().endswith(".gguf") and "/" not in source:
            raise LlamalabError(f"{error} {_names()}") from None
        raise


def _names() -> str:
    return f"The named shapes are {', '.join(SHAPES)}."


def _of_file(file: GGUFFile) -> Outline:
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    stored = {name: tensor.nbytes for name, tensor in file.tensors.items()}
    return _of_gguf(Metadata(file.metadata, file.path.name), shapes, stored, lambda: read_config(file))


def _of_remote_gguf(address: Address) -> Outline:
    metadata, entries, factors = remote.read_gguf(address)
    if unknown := {type_name(entry) for entry in entries.values()} - BLOCKS.keys():
        raise LlamalabError(f"{address} has tensors of {min(unknown)}, a type whose size is not known.")
    shapes = {name: entry.shape for name, entry in entries.items()}
    stored = {name: stored_bytes(entry.shape, type_name(entry)) for name, entry in entries.items()}
    vocabulary = (shapes.get("token_embd.weight") or (0,))[0]
    return _of_gguf(metadata, shapes, stored, lambda: config_from(metadata, vocabulary, factors))


def _of_gguf(
    metadata: Metadata, shapes: Shapes, stored: dict[str, int], read: Callable[[], Config]
) -> Outline:
    if not any(all(shape) for shape in shapes.values()):
        raise LlamalabError(f"{metadata.file} holds no weights, so there is no memory to count.")
    name = str(metadata.get("general.name", metadata.file.rpartition("/")[2]))[:60]
    try:
        config = read()
    except LlamalabError as error:
        return Outline(name, shapes, None, None, stored, str(error))
    return Outline(name, shapes, config, config.trained_context, stored)
