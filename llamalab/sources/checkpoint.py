"""A Hugging Face checkpoint, a folder with config.json and safetensors, as the contents of a GGUF file."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llamalab._errors import LlamalabError
from llamalab._interrupts import uninterrupted
from llamalab.files.blocks import Array
from llamalab.files.identify import LFS_POINTER
from llamalab.files.metadata import Metadata
from llamalab.files.tensor import from_array
from llamalab.files.writer import Contents, Pending, typed
from llamalab.model.families import config_from
from llamalab.model.families.lazy import LazyTensor
from llamalab.sources.addresses import NAME
from llamalab.sources.hf_config import HFConfig, gguf_advice
from llamalab.sources.hf_json import read_json
from llamalab.sources.hf_tensors import gguf_tensors, is_part_of_text_model
from llamalab.sources.hf_tokenizer import tokenizer_metadata

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class StoredTensor(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    type: str


def shard_names(folder: Path) -> list[str]:
    shards = read_json(folder / INDEX, optional=True).section("weight_map").values.values()
    if not all(isinstance(name, str) and re.fullmatch(NAME, name) for name in shards):
        raise LlamalabError(f"{folder / INDEX} must name files in its own folder.")
    return sorted(set(shards))


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    with uninterrupted():
        import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
        from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as shard:
            yield shard
    except FileNotFoundError:
        raise LlamalabError(f"{path} is missing.") from None
    except (SafetensorError, OSError) as error:
        with suppress(OSError), path.open("rb") as stream:
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise LlamalabError(f"{path} is a Git LFS pointer. Run `git lfs pull`.") from None
        raise LlamalabError(f"{path} is incomplete or damaged ({error}). Download it again.") from None


class Checkpoint:
    """It needs only config.json to begin with, and reads the other files when they are wanted."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.hf = HFConfig(read_json(folder / "config.json"))
        self.config = self.hf.settings
        name = os.fsencode(name).decode(errors="replace")
        architecture, (keys, factors) = self.hf.family.architecture, self.hf.converted()
        self.metadata: dict[str, Any] = {"general.architecture": architecture, "general.name": name}
        self.metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
        self.rope_factors = {
            name: from_array(name, values.astype(np.float32)) for name, values in factors.items()
        }
        described = Metadata(self.metadata, self.config.file)
        self.model = config_from(described, self.hf.vocabulary, self.rope_factors)
        self.tokenizer: dict[str, Any] = {}

    def read_tokenizer(self) -> None:
        self.tokenizer = self.tokenizer or tokenizer_metadata(self.folder, self.hf)

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        folder, stored = self.folder, {}
        found = [WEIGHTS] if (folder / WEIGHTS).exists() else shard_names(folder)
        paths = [folder / name for name in found] or sorted(folder.glob("*.safetensors"))
        if not paths:
            raise LlamalabError(
                f"{folder} has no .safetensors file, and PyTorch's .bin files are not read. "
                + gguf_advice(self.config.text("model_type"))
            )
        for path in paths:
            with open_safetensors(path) as shard:
                for key in shard.keys():  # noqa: SIM118 (not a dict)
                    view = shard.get_slice(key)
                    stored[key] = StoredTensor(path, tuple(view.get_shape()), view.get_dtype())
        return {key: tensor for key, tensor in stored.items() if is_part_of_text_model(key, self.hf)}

    def dtype(self) -> str:
        """The type that holds most of the values."""
        counts: Counter[str] = Counter()
        for tensor in self.stored.values():
            counts[tensor.type] += math.prod(tensor.shape)
        return max(("F16", "BF16", "F32"), key=counts.__getitem__).lower()

    def contents(self) -> Contents:
        self._check_types()
        lazy = {
            key: LazyTensor(stored.shape, partial(self._rows, key)) for key, stored in self.stored.items()
        }
        converted = gguf_tensors(lazy, self.hf, self.model, self.folder)
        tensors = {name: Pending(tensor.shape, tensor.rows) for name, tensor in converted.items()}
        for name, factors in self.rope_factors.items():
            tensors[name] = Pending(factors.shape, encoded=lambda _, data=factors.data: data)  # type: ignore[misc]
        self.read_tokenizer()
        return Contents(
            {key: typed(value) for key, value in (self.metadata | self.tokenizer).items()}, tensors
        )

    def _check_types(self) -> None:
        for key, stored in self.stored.items():
            if stored.type not in FLOAT_TYPES:
                raise LlamalabError(
                    f"{key} in {self.folder} has the type {stored.type}, which does not convert. "
                    + gguf_advice(self.config.text("model_type"))
                )

    def _rows(self, key: str, start: int, stop: int) -> Array:
        # Opened afresh each time, so that the pages already converted do not stay in our memory.
        with open_safetensors(self.stored[key].path) as shard:
            return shard.get_slice(key)[start:stop].astype(np.float32)
