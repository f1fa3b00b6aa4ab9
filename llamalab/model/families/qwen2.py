"""Qwen2 and Qwen2.5: a Llama with biases on q, k and v, whose RoPE pairs the two halves of each head."""

from dataclasses import replace

from llamalab.files.metadata import Metadata
from llamalab.model.config import Config
from llamalab.model.families import common, llama
from llamalab.model.families.family import Keys, ModelType


def configure(config: Config, keys: Metadata) -> Config:
    return replace(config, pairing="half")


def gguf_keys(hf: Metadata) -> Keys:
    """If the window is switched on, the blocks from number max_window_layers onwards have it."""
    if not hf.flag("use_sliding_window", False):
        return {}
    first = hf.count("max_window_layers", least=0)
    later_blocks = [index >= first for index in common.block_numbers(hf)]
    return common.window_keys(hf, common.blocks_of_type(hf, "sliding_attention", later_blocks))


DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
    "sliding_window": 4096, "max_window_layers": 28,
}  # fmt: skip
VISION_DEFAULTS = DEFAULTS | {
    "vocab_size": 152_064, "intermediate_size": 29_568, "num_hidden_layers": 80, "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5, "max_window_layers": 80,
}  # fmt: skip
CHECKPOINT = ModelType(naming=llama.NAMING, defaults=DEFAULTS, gguf_keys=gguf_keys)
# For text, the M-RoPE of the vision-language models is an ordinary RoPE.
IN_VISION_MODEL = replace(CHECKPOINT, defaults=VISION_DEFAULTS)

QWEN2 = replace(
    llama.LIKE_LLAMA,
    architecture="qwen2",
    tokenizer_defaults={"ggml.pre": "qwen2"},
    configure=configure,
    model_types={"qwen2": CHECKPOINT, "qwen2_vl_text": IN_VISION_MODEL, "qwen2_5_vl_text": IN_VISION_MODEL},
    vision_types={"qwen2_vl": False, "qwen2_5_vl": False, "llava_onevision": False, "internvl": True},
    biased=("attn_q", "attn_k", "attn_v"),
    is_70b=lambda config: config.blocks == 80,
)
