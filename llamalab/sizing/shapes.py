"""A model's shape. Speed and memory follow from it, so they can be known with no download."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llamalab._errors import whole_number
from llamalab.files.metadata import Metadata
from llamalab.model.config import Config
from llamalab.model.families import config_from, tensor_shapes
from llamalab.model.reading import STACKS
from llamalab.model.weights import Shapes

# How llama.cpp's files of these architectures go beyond, or differ from, the family's list.
BIASED = {"qwen2": ("attn_q", "attn_k", "attn_v")}
STACKED = {"gpt2": ("attn_qkv",), "phi3": ("attn_qkv", "ffn_up")}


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
    architecture: str = "llama"
    own_keys: Mapping[str, Any] = field(default_factory=dict, hash=False)  # GGUF keys, less the prefix

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name not in ("tied", "architecture", "own_keys"):
                whole_number(name, value, 1)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor, by its GGUF name."""
        shapes = with_biases(tensor_shapes(config_of(self), self.tied), BIASED.get(self.architecture, ()))
        for stack in STACKED.get(self.architecture, ()):
            shapes = _stacked(shapes, stack)
        return shapes


def with_biases(shapes: Shapes, layers: Iterable[str]) -> Shapes:
    """With a bias for each block's matrices of these names."""
    endings = tuple(f".{layer}.weight" for layer in layers)
    biased = {name: shape for name, shape in shapes.items() if name.endswith(endings)}
    return shapes | {name.removesuffix("weight") + "bias": shape[:1] for name, shape in biased.items()}


def _stacked(shapes: Shapes, stack: str) -> Shapes:
    """With the parts of one of `STACKS` as a single tensor, each below the last."""
    result: Shapes = {}
    for name, (rows, *rest) in shapes.items():
        whole = ".".join(stack if word in STACKS[stack] else word for word in name.split("."))
        result[whole] = (result.get(whole, (0,))[0] + rows, *rest)
    return result


def metadata_of(shape: Shape) -> dict[str, Any]:
    norm = "layer_norm" if shape.architecture == "gpt2" else "layer_norm_rms"
    keys = {
        "context_length": 131_072,
        "block_count": shape.blocks,
        "embedding_length": shape.dim,
        "feed_forward_length": shape.ffn_dim,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        f"attention.{norm}_epsilon": 1e-5,
        "rope.dimension_count": shape.head_size // 2 * 2,
        "rope.freq_base": 500_000.0,
        **shape.own_keys,
    }
    general = {"general.architecture": shape.architecture, "general.name": "random weights"}
    return general | {f"{shape.architecture}.{key}": value for key, value in keys.items()}


def config_of(shape: Shape, name: str = "This shape") -> Config:
    return config_from(Metadata(metadata_of(shape), name), shape.vocabulary)
