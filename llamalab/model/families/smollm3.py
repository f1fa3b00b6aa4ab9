"""SmolLM3: a Llama in which every fourth block has no positions at all, which is called NoPE."""

from dataclasses import replace

from llamalab.files.metadata import Metadata
from llamalab.model.config import Config, all_but_every, changed_blocks
from llamalab.model.families import common, llama
from llamalab.model.families.family import Keys


def configure(config: Config, keys: Metadata) -> Config:
    turned = all_but_every(keys, "attention.rope_pattern", 4, config.blocks)
    return changed_blocks(config, [not flag for flag in turned], rope=None)


def gguf_keys(hf: Metadata) -> Keys:
    usual = common.periodic(hf.count("no_rope_layer_interval", 4), hf.count("num_hidden_layers"))
    # Despite the name of this key, a 1 in it means that the block does have RoPE.
    has_rope = [bool(flag) for flag in hf.items("no_rope_layers", int, bool, default=usual)][: len(usual)]
    keys: Keys = {"attention.rope_pattern": has_rope}
    if hf.flag("use_sliding_window", False):
        without_rope = [not flag for flag in has_rope]
        keys |= common.window_keys(hf, common.blocks_of_type(hf, "sliding_attention", without_rope))
    return keys


DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128_256, "num_hidden_layers": 36, "num_key_value_heads": 4, "tie_word_embeddings": True,
}  # fmt: skip

SMOLLM3 = replace(
    llama.LIKE_LLAMA,
    architecture="smollm3",
    tokenizer_defaults={"ggml.pre": "smaug-bpe"},
    configure=configure,
    model_types={"smollm3": replace(llama.CHECKPOINT, defaults=DEFAULTS, gguf_keys=gguf_keys)},
)
