"""`read_rope`: any model's RoPE settings, without its weights."""

import os
from collections.abc import Mapping

from llamalab import rope
from llamalab._errors import as_path, brief, warn
from llamalab.files.metadata import Metadata, unknown_key
from llamalab.files.reader import open_gguf
from llamalab.files.tensor import Tensor
from llamalab.model.families import ARCHITECTURES
from llamalab.rope.from_config import rope_from_config
from llamalab.rope.from_gguf import rope_from_gguf, unknown_rope_keys
from llamalab.sources import remote
from llamalab.sources.addresses import parse_address
from llamalab.sources.hf_json import is_json, read_json
from llamalab.sources.paths import downloaded_path, only_gguf


def read_rope(source: str | os.PathLike[str]) -> rope.Settings:
    """The RoPE of a GGUF file, a config.json, a folder or an "hf://" address, runnable here or not."""
    settings = read_all_ropes(source)
    if settings.others:
        warn(
            f"{source} has a RoPE for each kind of layer: {', '.join(settings.layers)}. This is the one for "
            f"{settings.layer_type.replace('_', ' ')}, and its .layers has them all."
        )
    return settings


def read_all_ropes(source: str | os.PathLike[str]) -> rope.Settings:
    """`read_rope`, for a caller that goes on to use `.layers`."""
    if address := parse_address(source):
        if not address.file.lower().endswith(".gguf"):
            return rope_from_config(remote.read_config(address))
        if not downloaded_path(address).is_file():
            metadata, _, factors = remote.read_gguf(address)
            return _rope_of_gguf(metadata, factors)
    path = downloaded_path(address) if address else as_path(source)
    if os.path.exists(path / "config.json"):
        path /= "config.json"
    path = only_gguf(path)
    if is_json(path):
        return rope_from_config(read_json(path))
    file = open_gguf(path)
    return _rope_of_gguf(Metadata(file.metadata, path.name), file.tensors)


def _rope_of_gguf(metadata: Metadata, tensors: Mapping[str, Tensor]) -> rope.Settings:
    settings = rope_from_gguf(metadata, tensors)
    architecture = metadata.text("general.architecture")
    for name in unknown_rope_keys(metadata):
        if architecture in ARCHITECTURES:  # for these, every key that a converter writes is known
            raise unknown_key(metadata.under(architecture), name)
        key = brief(f"{architecture}.{name}")
        warn(f"{metadata.file} has the key {key}, which is not understood, so its RoPE may be read wrongly.")
    return settings
