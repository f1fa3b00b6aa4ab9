"""Ministral 3: a Llama whose queries grow with their position, to keep attention sharp among many keys."""

from dataclasses import replace

from llamalab.files.metadata import Metadata
from llamalab.model.config import Config
from llamalab.model.families import common, llama
from llamalab.model.families.family import Keys
from llamalab.rope.from_gguf import FACTOR_TENSORS


def configure(config: Config, keys: Metadata) -> Config:
    if not (rate := keys.real("attention.temperature_scale", 0)):
        return config
    length = keys.count("rope.scaling.original_context_length", config.trained_context)
    return replace(config, query_growth=(rate, length))


def gguf_keys(hf: Metadata) -> Keys:
    keys, scheme = common.window_keys(hf), common.rope_scheme(hf)
    if rate := scheme.real("llama_4_scaling_beta", 0):
        length = scheme.count("original_max_position_embeddings", hf.count("max_position_embeddings"))
        keys |= {"attention.temperature_scale": rate, "rope.scaling.original_context_length": length}
    return keys


DEFAULTS = llama.MISTRAL_DEFAULTS | {
    "vocab_size": 131_072, "num_hidden_layers": 34, "rms_norm_eps": 1e-5,
    "rope_parameters": {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16_384},
}  # fmt: skip

MISTRAL3 = replace(
    llama.LIKE_LLAMA,
    architecture="mistral3",
    tokenizer_defaults={"ggml.pre": "tekken"},
    configure=configure,
    model_types={"ministral3": replace(llama.MISTRAL, defaults=DEFAULTS, gguf_keys=gguf_keys)},
    vision_types={"mistral3": True},  # Mistral Small 3 has this type too, around a plain Mistral
    rope_tensors=FACTOR_TENSORS,
)
