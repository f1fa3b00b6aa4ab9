"""A model's shape. Speed and memory follow from it, so they can be known with no download."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llamalab._errors import about, whole_number
from llamalab.files.metadata import Metadata
from llamalab.model.config import Config
from llamalab.model.families import ARCHITECTURES, config_from, file_shapes
from llamalab.model.families.llama import LLAMA
from llamalab.sources.hf_config import HFConfig

# The GGUF key for each of a Shape's sizes. The vocabulary has none: it is the height of the embedding table.
SIZE_KEYS = {
    "blocks": "block_count",
    "dim": "embedding_length",
    "ffn_dim": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a model, named as in `model.config`."""

    blocks: int
    dim: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_dim: int
    vocabulary: int
    tied: bool  # the embedding table serves as the output matrix too
    architecture: str = LLAMA.architecture
    own_keys: Mapping[str, Any] = field(default_factory=dict, hash=False)  # GGUF keys, less the prefix

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name not in ("tied", "architecture", "own_keys"):
                whole_number(name, value, 1)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor, by its GGUF name."""
        return file_shapes(config_of(self), self.tied)


def shape_of(hf: HFConfig) -> Shape:
    """The shape of the language model that a config.json describes."""
    sizes = {name: hf.keys[key] for name, key in SIZE_KEYS.items()}
    own_keys = {key: value for key, value in hf.own_keys.items() if key not in SIZE_KEYS.values()}
    with about(hf.settings.file):
        return Shape(
            **sizes,
            vocabulary=hf.vocabulary,
            tied=hf.tied,
            architecture=hf.family.architecture,
            own_keys=own_keys,
        )


def metadata_of(shape: Shape) -> dict[str, Any]:
    family = ARCHITECTURES.get(shape.architecture, LLAMA)  # `config_from` refuses an unknown architecture
    keys = {
        "context_length": 131_072,
        **{key: getattr(shape, name) for name, key in SIZE_KEYS.items()},
        "attention.value_length": shape.head_size,
        family.epsilon_key: 1e-5,
        "rope.dimension_count": shape.head_size // 2 * 2,
        "rope.freq_base": 500_000.0,
        **shape.own_keys,
    }
    general = {"general.architecture": shape.architecture, "general.name": "random weights"}
    return general | {f"{shape.architecture}.{key}": value for key, value in keys.items()}


def config_of(shape: Shape, name: str = "This shape") -> Config:
    return config_from(Metadata(metadata_of(shape), name), shape.vocabulary)
