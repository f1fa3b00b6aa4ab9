"""What a family's file must say about it. Each of the other modules here fills in one or two `Family`s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llamalab.backends.operations import Value
from llamalab.files.metadata import Metadata
from llamalab.model.config import BlockConfig, Config
from llamalab.model.families.lazy import LazyTensor
from llamalab.model.steps import Pass
from llamalab.model.weights import Shapes

Keys = dict[str, Any]  # GGUF keys, without the architecture's prefix


@dataclass(frozen=True)
class Naming:
    """transformers' name for each layer of a checkpoint, and GGUF's name for it."""

    outside_blocks: Mapping[str, str]
    blocks: str  # comes before a block's number
    in_block: Mapping[str, str]  # a * stands for an expert's number
    buffers: tuple[str, ...]  # the endings of tensors that the config implies, which are left out


@dataclass(frozen=True, kw_only=True)
class ModelType:
    """One `model_type` of a Hugging Face config.json, and how its checkpoints become GGUF files."""

    naming: Naming
    # transformers' values for absent keys. The widths and RoPE's defaults are in rope/config_defaults.json.
    defaults: Mapping[str, Any]
    # From config.json, the GGUF keys beyond those that every family has.
    gguf_keys: Callable[[Metadata], Keys] = lambda hf: {}
    # Rearranges one tensor into GGUF's layout. It gets the layer's GGUF name, such as "attn_q".
    transform: Callable[[str, LazyTensor, Config, Metadata], LazyTensor] = lambda layer, tensor, *_: tensor
    # The values that the forward pass supports for some keys. A checkpoint with another is refused.
    supported: Mapping[str, tuple[Any, ...]] = field(default_factory=lambda: SILU)
    partial_rope: bool = False  # RoPE may turn only a part of each head
    sliding_rope: bool = False  # the blocks with a sliding window have a RoPE of their own
    # AutoTokenizer builds the class that tokenizer_config.json names. Otherwise it follows tokenizer.json.
    trusts_tokenizer_class: bool = True


SILU: Mapping[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True, kw_only=True)
class Family:
    """Everything that is particular to one `general.architecture` of GGUF."""

    architecture: str

    # Running a GGUF file
    forward: Callable[[Pass], Value]
    block_tensors: Callable[[Config, BlockConfig], Shapes]
    other_tensors: Callable[[Config], Shapes] = lambda config: {}  # beside the embedding and the final norm
    configure: Callable[[Config, Metadata], Config] = lambda config, keys: config  # reads its own keys
    # For a file that lacks them, keys under "tokenizer.". Ollama's converter leaves several out.
    tokenizer_defaults: Mapping[str, Any] = field(default_factory=dict)

    # Converting a checkpoint
    model_types: Mapping[str, ModelType]
    # The vision-language types that hold such a text model, and the default of their tie_word_embeddings.
    vision_types: Mapping[str, bool] = field(default_factory=dict)

    # Traits, which the rest of the package asks about in place of the architecture's name
    may_have_experts: bool = False
    activation: str = "swiglu"  # the feed-forward network's nonlinear operation
    epsilon_key: str = "attention.layer_norm_rms_epsilon"
    biased: tuple[str, ...] = ()  # the matrices that always have a bias
    stacks: tuple[str, ...] = ()  # those of `weights.STACKS` that llama.cpp needs stored as one tensor
    rope_tensors: tuple[str, ...] = ()  # the tensors of RoPE divisors that llama.cpp reads
    rolling_cache: bool = False  # llama.cpp drops the keys that have left a sliding window
    is_70b: Callable[[Config], bool] = lambda config: False  # llama.cpp's quantiser has a rule for that size
