"""Llama, with Mistral, Mixtral and SmolLM2, whose GGUF files all call themselves llama.

Its forward pass is ../forward.py. The families that differ from it only in data start from `LIKE_LLAMA`.
"""

from dataclasses import replace

import numpy as np

from llamalab.backends.operations import Value
from llamalab.files.metadata import Metadata
from llamalab.model.config import BlockConfig, Config
from llamalab.model.families import common, mixture
from llamalab.model.families.family import Family, Keys, ModelType, Naming
from llamalab.model.families.lazy import LazyTensor
from llamalab.model.forward import forward as dense_forward
from llamalab.model.steps import Pass
from llamalab.model.weights import Shapes
from llamalab.rope.from_gguf import FACTOR_TENSORS


def forward(run: Pass) -> Value:
    return mixture.forward(run) if run.config.experts else dense_forward(run)


def block_tensors(config: Config, block: BlockConfig) -> Shapes:
    shapes = common.attention_tensors(config) | {"ffn_norm": (config.dim,)}
    if config.experts:
        return shapes | mixture.expert_tensors(config)
    return shapes | common.swiglu_tensors(config.dim, config.ffn_dim)


# From a Hugging Face checkpoint

NAMING = Naming(
    outside_blocks={"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"},
    blocks="layers",
    in_block={
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        **mixture.NAMES,
    },
    buffers=(".inv_freq",),  # RoPE's frequencies
)
DEFAULTS = {"vocab_size": 32_000, "intermediate_size": 11_008, "num_hidden_layers": 32, "rms_norm_eps": 1e-6}
MISTRAL_DEFAULTS = DEFAULTS | {"intermediate_size": 14_336, "num_key_value_heads": 8}
MIXTRAL_DEFAULTS = MISTRAL_DEFAULTS | {"rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}
MIXTRAL_NAMES = {
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.*.w3": "ffn_up_exps",
    "block_sparse_moe.experts.*.w2": "ffn_down_exps",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}


def naming_with(in_block: dict[str, str]) -> Naming:
    """Llama's names, with some more or some different ones."""
    return replace(NAMING, in_block={**NAMING.in_block, **in_block})


def pair_adjacent_rows(layer: str, tensor: LazyTensor, config: Config, hf: Metadata) -> LazyTensor:
    """transformers' RoPE pairs row j of a head with row j + head_size / 2. GGUF makes them neighbours."""

    def interleave_halves(rows: np.ndarray) -> np.ndarray:
        halves = rows.reshape(-1, 2, config.head_size // 2)  # (heads, 2, pairs)
        return halves.swapaxes(1, 2).ravel()

    return tensor.reorder_rows(interleave_halves) if layer in ("attn_q", "attn_k") else tensor


def mistral_keys(hf: Metadata) -> Keys:
    every_block = [True for _ in common.block_numbers(hf)]
    return common.window_keys(hf, common.blocks_of_type(hf, "sliding_attention", every_block))


def mixtral_keys(hf: Metadata) -> Keys:
    return common.window_keys(hf) | mixture.gguf_keys(hf)


CHECKPOINT = ModelType(naming=NAMING, defaults=DEFAULTS, transform=pair_adjacent_rows)
MISTRAL = replace(
    CHECKPOINT,
    defaults=MISTRAL_DEFAULTS | {"sliding_window": 4096},
    gguf_keys=mistral_keys,
    trusts_tokenizer_class=False,
)
MIXTRAL = replace(
    MISTRAL, naming=naming_with(MIXTRAL_NAMES), defaults=MIXTRAL_DEFAULTS, gguf_keys=mixtral_keys
)

# What a family that differs from Llama only in data has in common with it.
LIKE_LLAMA = Family(
    architecture="", forward=forward, block_tensors=block_tensors, model_types={}, may_have_experts=True
)
LLAMA = replace(
    LIKE_LLAMA,
    architecture="llama",
    model_types={"llama": CHECKPOINT, "mistral": MISTRAL, "ministral": MISTRAL, "mixtral": MIXTRAL},
    vision_types=dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm"), False),
    rope_tensors=FACTOR_TENSORS,
    is_70b=lambda config: config.blocks == 80 and config.kv_heads < config.heads,
)
