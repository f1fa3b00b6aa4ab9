"""A model's `Shape`, from its Hugging Face config.json, for each architecture that runs."""

from typing import Any

from llamalab._errors import LlamalabError, about, brief
from llamalab.files.metadata import REQUIRED, Metadata
from llamalab.rope.config_defaults import defaults_for
from llamalab.rope.config_keys import text_model
from llamalab.sizing.shapes import Shape
from llamalab.sources.hf_families import KINDS, ONLY_AS_GGUF

ARCHITECTURE_OF = {model_type: kind.architecture for model_type, kind in KINDS.items()} | ONLY_AS_GGUF
# What transformers means by a missing key, beyond the sizes in `defaults_for`. Depth and width must be given.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8},
    "ministral3": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32, "use_sliding_window": False},
    "qwen3": {"num_key_value_heads": 32, "use_sliding_window": False},
    "qwen3_moe": {"num_key_value_heads": 4, "use_sliding_window": False},
    "qwen3_5_text": {"num_key_value_heads": 4},
    "smollm3": {"num_key_value_heads": 4, "use_sliding_window": False, "tie_word_embeddings": True},
    "gemma3_text": {
        "num_key_value_heads": 4, "vocab_size": 262_208, "sliding_window": 4096, "tie_word_embeddings": True,
    },
    "gpt2": {"tie_word_embeddings": True},
}  # fmt: skip
OTHER_SPELLINGS = {
    "n_layer": "num_hidden_layers", "n_inner": "intermediate_size", "num_experts": "num_local_experts",
    "sliding_window_attention_size": "sliding_window", "_sliding_window_pattern": "sliding_window_pattern",
}  # fmt: skip
# With any other value, a model has tensors that its family does not list.
ONLY = {"decoder_sparse_step": 1, "mlp_only_layers": [], "add_cross_attention": False}
BIASES = {
    "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}


def shape_from_config(config: Metadata) -> tuple[Shape, list[str]]:
    """The language model's shape, and the layers that this config gives a bias. Vision is left out."""
    model_type, keys = _language_model(config)
    for key, only in ONLY.items():
        if keys.get(key, only) != only:
            raise LlamalabError(f"{keys.label(key)} is {brief(keys.get(key))}. Only {only} can be counted.")
    dim, heads = _size(keys, "hidden_size"), _size(keys, "num_attention_heads")
    sizes = {
        "blocks": _size(keys, "num_hidden_layers"),
        "dim": dim,
        "heads": heads,
        "kv_heads": _size(keys, "num_key_value_heads", heads),
        "head_size": _size(keys, "head_dim", dim // heads),
        "ffn_dim": _size(keys, "intermediate_size", 4 * dim if model_type == "gpt2" else REQUIRED),
        "vocabulary": _size(keys, "vocab_size"),
    }
    tied = config.flag("tie_word_embeddings", keys.flag("tie_word_embeddings", False))
    architecture, own_keys = ARCHITECTURE_OF[model_type], _own_keys(model_type, keys)
    with about(config.file):
        shape = Shape(**sizes, tied=tied, architecture=architecture, own_keys=own_keys)
    return shape, [layer for key, layers in BIASES.items() if keys.flag(key, False) for layer in layers]


def _language_model(config: Metadata) -> tuple[str, Metadata]:
    """Its type, and its keys with their defaults."""
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURE_OF:  # llama.cpp's converter goes by the name of the class
        classes = [name.lower() for name in config.items("architectures", str, default=[])]
        alike = (name for name in ARCHITECTURE_OF if f"{name.replace('_', '')}forcausallm" in classes)
        model_type = next(alike, model_type)
    if model_type in ARCHITECTURE_OF:
        model = text_model(Metadata({**config.values, "model_type": model_type}, config.file))
        model_type = "gemma3_text" if model.model_type == "gemma3" else model.model_type
    if model_type not in ARCHITECTURE_OF:
        raise LlamalabError(
            f"{config.file} is for a {brief(model_type)} model, which does not run here, and so cannot be "
            f"counted. These can: {', '.join(ARCHITECTURE_OF)}."
        )
    stated = {OTHER_SPELLINGS.get(key, key): value for key, value in model.stated.values.items()}
    return model_type, Metadata(defaults_for(model_type) | DEFAULTS.get(model_type, {}) | stated, config.file)


def _own_keys(model_type: str, keys: Metadata) -> dict[str, Any]:
    """Those that memory depends on."""
    own: dict[str, Any] = {"context_length": _size(keys, "max_position_embeddings")}
    layer_types = keys.items("layer_types", str, default=[])
    if keys.get("sliding_window") and keys.flag("use_sliding_window", True):
        own["attention.sliding_window"] = _size(keys, "sliding_window")
    if model_type == "gemma3_text":
        listed = [kind == "sliding_attention" for kind in layer_types]
        own["attention.sliding_window_pattern"] = listed or _size(keys, "sliding_window_pattern", 6)
    if model_type.startswith("granite"):
        own["logit_scale"] = keys.real("logits_scaling", 1.0)
    if model_type in ("mixtral", "qwen3_moe", "granitemoe", "granitemoeshared"):
        own["expert_count"] = _size(keys, "num_local_experts")
        own["expert_used_count"] = _size(keys, "num_experts_per_tok")
    if model_type == "qwen3_moe":
        own["expert_feed_forward_length"] = _size(keys, "moe_intermediate_size")
    if model_type == "granitemoeshared" and keys.get("shared_intermediate_size"):
        own["expert_shared_feed_forward_length"] = _size(keys, "shared_intermediate_size")
    if model_type == "qwen3_5_text":
        own |= _deltanet_keys(keys, [kind == "linear_attention" for kind in layer_types])
    return own


def _deltanet_keys(keys: Metadata, recurrent: list[bool]) -> dict[str, Any]:
    head_size = _size(keys, "linear_key_head_dim")
    if _size(keys, "linear_value_head_dim") != head_size:
        raise LlamalabError(f"{keys.file} has DeltaNet keys and values of two sizes, and cannot be counted.")
    return {
        "full_attention_interval": recurrent or _size(keys, "full_attention_interval", 4),
        "ssm.conv_kernel": _size(keys, "linear_conv_kernel_dim"),
        "ssm.state_size": head_size,
        "ssm.group_count": _size(keys, "linear_num_key_heads"),
        "ssm.time_step_rank": _size(keys, "linear_num_value_heads"),
    }


def _size(keys: Metadata, key: str, default: Any = REQUIRED) -> int:
    if (size := keys.count(key, default)) >= 2**32:
        raise LlamalabError(f"{keys.label(key)} is {brief(size)}, which is more than a GGUF file can state.")
    return size
