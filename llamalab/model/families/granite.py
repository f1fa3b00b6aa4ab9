"""Granite 3 and its mixtures of experts: a Llama with four multipliers.

They scale the embedding, the attention scores, what each block adds to the residual stream, and the logits.
"""

from dataclasses import replace

from llamalab.files.metadata import Metadata
from llamalab.model.config import Config, changed_blocks
from llamalab.model.families import llama, mixture
from llamalab.model.families.family import Keys
from llamalab.rope.from_gguf import FACTOR_TENSORS


def configure(config: Config, keys: Metadata) -> Config:
    if not keys.flag("rope.scaling.finetuned", True):  # it borrows this key to switch RoPE off
        config = changed_blocks(replace(config, use_rope=False), [True] * config.blocks, rope=None)
    return replace(
        config,
        attention_scale=keys.real("attention.scale", 0) or config.attention_scale,
        embedding_scale=keys.real("embedding_scale", 0) or 1.0,
        residual_scale=keys.real("residual_scale", 0) or 1.0,
        logit_scale=keys.real("logit_scale") or 1.0,
    )


# From a Hugging Face checkpoint

MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
EXPERT_NAMES = {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    # transformers 5 has renamed the first three.
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}


def gguf_keys(hf: Metadata) -> Keys:
    return {key: hf.real(name, 1.0, above=0) for key, name in MULTIPLIERS.items()}


def mixture_keys(hf: Metadata) -> Keys:
    keys = gguf_keys(hf) | mixture.gguf_keys(hf)
    if shared_ffn_dim := hf.count("shared_intermediate_size", 0, least=0):
        keys["expert_shared_feed_forward_length"] = shared_ffn_dim
    return keys


MIXTURE = replace(
    llama.CHECKPOINT,
    naming=llama.naming_with(EXPERT_NAMES),
    defaults=llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2},
    gguf_keys=mixture_keys,
    trusts_tokenizer_class=False,
)

GRANITE = replace(
    llama.LIKE_LLAMA,
    architecture="granite",
    tokenizer_defaults={"ggml.pre": "refact"},
    configure=configure,
    model_types={"granite": replace(llama.CHECKPOINT, gguf_keys=gguf_keys, trusts_tokenizer_class=False)},
    rope_tensors=FACTOR_TENSORS,
)
GRANITE_MOE = replace(
    GRANITE, architecture="granitemoe", model_types={"granitemoe": MIXTURE, "granitemoeshared": MIXTURE}
)
