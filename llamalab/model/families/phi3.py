"""Phi-3, 3.5 and 4: a Llama whose RoPE pairs the two halves of a head, or of the first part of it.

Its checkpoints and its GGUF files both keep q, k and v in one matrix, and the gate and up in another.
"""

from dataclasses import replace

from llamalab.files.metadata import Metadata
from llamalab.model.config import Config
from llamalab.model.families import common, llama
from llamalab.model.families.family import ModelType
from llamalab.rope.from_gguf import FACTOR_TENSORS


def configure(config: Config, keys: Metadata) -> Config:
    return replace(config, pairing="half")


CHECKPOINT = ModelType(
    naming=llama.naming_with({"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}),
    defaults=llama.DEFAULTS | {"vocab_size": 32_064, "intermediate_size": 8192, "rms_norm_eps": 1e-5},
    gguf_keys=common.window_keys,
    partial_rope=True,
    trusts_tokenizer_class=False,
)

PHI3 = replace(
    llama.LIKE_LLAMA,
    architecture="phi3",
    tokenizer_defaults={"llamalab.rstrip_special_tokens": True},
    configure=configure,
    model_types={"phi3": CHECKPOINT},
    stacks=("attn_qkv", "ffn_up"),
    rope_tensors=FACTOR_TENSORS[1:],  # only LongRoPE's
)
