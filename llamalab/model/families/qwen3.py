"""Qwen3 and its mixtures of experts: a Qwen2 without biases, and with an RMSNorm on each head of q and k."""

from dataclasses import replace

from llamalab._errors import LlamalabError
from llamalab.files.metadata import Metadata
from llamalab.model.config import Config
from llamalab.model.families import common, llama, mixture, qwen2
from llamalab.model.families.family import SILU, Keys, ModelType


def configure(config: Config, keys: Metadata) -> Config:
    return replace(config, pairing="half", qk_norm=True)


def mixture_keys(hf: Metadata) -> Keys:
    if hf.count("decoder_sparse_step", 1) != 1 or hf.get("mlp_only_layers"):
        raise LlamalabError(
            f"{hf.file} has blocks without experts (decoder_sparse_step or mlp_only_layers), "
            "which is not supported."
        )
    keys = mixture.gguf_keys(hf) | {"expert_feed_forward_length": hf.count("moe_intermediate_size")}
    return keys | (common.window_keys(hf) if hf.flag("use_sliding_window", False) else {})


MIXTURE_DEFAULTS = qwen2.DEFAULTS | {
    "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4, "norm_topk_prob": False,
    "moe_intermediate_size": 768, "num_local_experts": 128, "num_experts_per_tok": 8,
}  # fmt: skip
VISION_MIXTURE_DEFAULTS = MIXTURE_DEFAULTS | {
    "intermediate_size": 5632, "num_key_value_heads": 16, "tie_word_embeddings": True,
    "moe_intermediate_size": 1408, "num_local_experts": 60, "num_experts_per_tok": 4,
}  # fmt: skip
MIXTURE = ModelType(
    naming=llama.NAMING,
    defaults=MIXTURE_DEFAULTS,
    gguf_keys=mixture_keys,
    supported={**SILU, "norm_topk_prob": (True,)},  # the chosen experts' shares add up to 1
)

QWEN3 = replace(
    llama.LIKE_LLAMA,
    architecture="qwen3",
    tokenizer_defaults={"ggml.pre": "qwen2"},
    configure=configure,
    model_types={"qwen3": qwen2.CHECKPOINT, "qwen3_vl_text": qwen2.CHECKPOINT},
    vision_types={"qwen3_vl": False},
)
QWEN3_MOE = replace(
    QWEN3,
    architecture="qwen3moe",
    model_types={
        "qwen3_moe": MIXTURE,
        "qwen3_vl_moe_text": replace(MIXTURE, defaults=VISION_MIXTURE_DEFAULTS, supported=SILU),
    },
    vision_types={"qwen3_vl_moe": False},
)
