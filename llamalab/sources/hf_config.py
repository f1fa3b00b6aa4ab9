"""The one reader that turns a Hugging Face config.json into GGUF keys, for `convert`, `fit` and the presets.

It reads the sizes that every model has. Each family's file has its defaults, and reads its own keys.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab.files.metadata import Metadata
from llamalab.model.families import FAMILIES, MOST_BLOCKS
from llamalab.model.families.family import Keys
from llamalab.rope.config_defaults import defaults_for, known_types
from llamalab.rope.config_keys import text_model
from llamalab.rope.from_config import rope_from_config
from llamalab.rope.settings import SLIDING
from llamalab.rope.to_gguf import rope_to_gguf, sliding_rope_to_gguf

FAMILY_OF = {model_type: family for family in FAMILIES for model_type in family.model_types}
VISION_TYPES = {model_type: tied for family in FAMILIES for model_type, tied in family.vision_types.items()}
BIASES = {
    "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}


class HFConfig:
    """The language model that a config.json describes. A vision model beside it is left out."""

    def __init__(self, whole: Metadata) -> None:
        self._whole = _with_known_type(whole)
        self.settings = _text_settings(self._whole)  # config.json's keys, with transformers' defaults
        self.family = FAMILY_OF[self.settings.text("model_type")]
        self.model_type = self.family.model_types[self.settings.text("model_type")]
        is_alone = self._whole.text("model_type") not in VISION_TYPES
        self.trusts_tokenizer_class = self.model_type.trusts_tokenizer_class and is_alone

        self.vocabulary = _size(self.settings, "vocab_size")
        if not 0 < (blocks := self.settings.count("num_hidden_layers")) <= MOST_BLOCKS:
            raise LlamalabError(f"{whole.file} has {brief(blocks)} blocks, not 1 to {MOST_BLOCKS}.")
        self.own_keys = self.model_type.gguf_keys(self.settings)
        self.keys = self._common_keys() | self.own_keys  # all but RoPE's, which memory does not depend on
        for key, value in self.own_keys.items():
            _check_fits(f"{key} for {whole.file}", value)

        is_text_tied = self.settings.flag("tie_word_embeddings", False)
        self.tied = whole.flag("tie_word_embeddings", is_text_tied)
        # In a vision-language model, transformers 4 heeds the inner key and transformers 5 the outer one.
        outer_default = VISION_TYPES.get(self._whole.text("model_type"), False)
        self.may_lack_output = is_text_tied or whole.flag("tie_word_embeddings", outer_default)
        self.biased = [layer for key in BIASES if self.settings.flag(key, False) for layer in BIASES[key]]

    def _common_keys(self) -> Keys:
        settings = self.settings
        dim, heads = _size(settings, "hidden_size"), _size(settings, "num_attention_heads")
        head_size = _size(settings, "head_dim") if "head_dim" in settings else dim // heads
        keys: Keys = {
            "context_length": _size(settings, "max_position_embeddings"),
            "embedding_length": dim,
            "block_count": settings.count("num_hidden_layers"),
            "attention.head_count": heads,
            "attention.head_count_kv": settings.count("num_key_value_heads", heads),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "vocab_size": self.vocabulary,
        }
        if "feed_forward_length" not in self.own_keys:
            keys["feed_forward_length"] = _size(settings, "intermediate_size")
        if self.family.epsilon_key not in self.own_keys:
            keys[self.family.epsilon_key] = settings.real("rms_norm_eps")
        return keys

    def converted(self) -> tuple[Keys, dict[str, np.ndarray]]:
        """All the keys of a GGUF file, and RoPE's tensors. A model that would run wrongly is refused."""
        self._refuse_quantised()
        for key, allowed in self.model_type.supported.items():
            if (value := self.settings.get(key, allowed[0])) not in allowed:
                raise LlamalabError(
                    f"{self.settings.label(key)} is {brief(value)}, and only {allowed[0]!r} is supported."
                )
        rope_keys, rope_tensors = self._rope()
        return rope_keys | self.keys, rope_tensors

    def _refuse_quantised(self) -> None:
        for config in self._whole, self.settings:
            for key in "quantization_config", "quantization":  # the second is MLX's
                if stated := config.get(key):
                    method = stated.get("quant_method", key) if isinstance(stated, dict) else key
                    raise LlamalabError(
                        f"{config.file} describes weights that are already quantised ({brief(method)}), "
                        "and only BF16, F16 and F32 checkpoints convert. "
                        "The model may have a BF16 repository too. "
                        + gguf_advice(self.settings.text("model_type"))
                    )

    def _rope(self) -> tuple[Keys, dict[str, np.ndarray]]:
        if known_types()[self.settings.text("model_type")] is None:  # this type has no RoPE
            return {}, {}
        file, settings = self._whole.file, rope_from_config(self._whole)
        if settings.rotated_size != settings.head_size and not self.model_type.partial_rope:
            raise LlamalabError(f"{file} has a partial_rotary_factor, which this family cannot have.")
        if not self.model_type.sliding_rope:
            return rope_to_gguf(settings, self.family.rope_tensors)
        keys, tensors = rope_to_gguf(replace(settings, others=()), self.family.rope_tensors)
        if "attention.sliding_window" in self.keys:
            keys |= sliding_rope_to_gguf(settings.layers.get(SLIDING, settings), settings.rotated_size)
        return keys, tensors


def gguf_advice(model_type: str) -> str:
    return (
        f"Get a GGUF file of it, with the architecture {FAMILY_OF[model_type].architecture}, in Q8_0 or "
        "Q4_K_M: such repositories usually end in -GGUF. Load that as hf://owner/repo/file.gguf."
    )


def _with_known_type(config: Metadata) -> Metadata:
    """Like llama.cpp's converter, go by the name of the model's class if transformers lacks its type."""
    if config.text("model_type") in known_types():
        return config
    classes = [name.lower() for name in config.items("architectures", str, default=[])]
    for model_type in FAMILY_OF:
        if f"{model_type.replace('_', '')}forcausallm" in classes:
            return Metadata({**config.values, "model_type": model_type}, config.file)
    return config


def _text_settings(whole: Metadata) -> Metadata:
    outer_type = whole.text("model_type")
    if outer_type not in FAMILY_OF and outer_type not in VISION_TYPES:
        raise _unsupported(whole, outer_type)
    text = text_model(whole)
    if text.model_type not in FAMILY_OF:
        raise _unsupported(whole, text.model_type)
    values: dict[str, Any] = defaults_for(text.model_type)
    values |= FAMILY_OF[text.model_type].model_types[text.model_type].defaults
    if VISION_TYPES.get(outer_type) is False:  # the outer model's default wins
        values["tie_word_embeddings"] = False
    values |= text.stated.values
    if "n_layer" in text.stated and "num_hidden_layers" not in text.stated:  # GPT-2's spelling
        values["num_hidden_layers"] = text.stated.get("n_layer")
    # A vision-language model may name its special tokens outside the text model's config.
    values |= {key: whole.get(key) for key in whole.values if key.endswith("_token_id") and key in whole}
    return Metadata(values | {"model_type": text.model_type}, whole.file)


def _unsupported(config: Metadata, model_type: str) -> LlamalabError:
    return LlamalabError(
        f"{config.file} is for a {brief(model_type)} model, which does not run here, even from a GGUF file. "
        f"These types run: {', '.join(FAMILY_OF)}. So does the text model inside {', '.join(VISION_TYPES)}."
    )


def _size(settings: Metadata, key: str) -> int:
    size = settings.count(key)
    _check_fits(settings.label(key), size)
    return size


def _check_fits(label: str, value: Any) -> None:
    if isinstance(value, int) and value >= 2**32:
        raise LlamalabError(f"{label} is {brief(value)}, which is more than a GGUF file can state.")
