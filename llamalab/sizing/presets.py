"""Well-known models, so that their shapes and their RoPE can be shown with no download.

Each preset holds the keys of a published config.json that matter here, and is read as any other config is.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from llamalab import rope
from llamalab.files.metadata import Metadata
from llamalab.rope.from_config import rope_from_config
from llamalab.sizing.shapes import Shape, shape_of
from llamalab.sources.hf_config import FAMILY_OF, HFConfig


class Preset(NamedTuple):
    repository: str  # on the Hugging Face Hub. A base model's config may differ from its chat model's
    shape: Shape | None  # None for an architecture that does not run here
    rope: rope.Settings


def _preset(repository: str, model_type: str, *, theta: float, context: int, **keys: Any) -> Preset:
    keys |= {"model_type": model_type, "rope_theta": theta, "max_position_embeddings": context}
    config = Metadata(keys, repository)
    settings = rope_from_config(config)
    if model_type not in FAMILY_OF:
        return Preset(repository, None, settings)
    shape = shape_of(HFConfig(config))
    if settings.rotated_size < settings.head_size:
        shape = replace(shape, own_keys={**shape.own_keys, "rope.dimension_count": settings.rotated_size})
    return Preset(repository, shape, settings)


def _sizes(
    blocks: int,
    dim: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    ffn_dim: int,
    vocabulary: int,
    tied: bool,
) -> dict[str, Any]:
    return {
        "num_hidden_layers": blocks, "hidden_size": dim, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "head_dim": head_size, "intermediate_size": ffn_dim,
        "vocab_size": vocabulary, "tie_word_embeddings": tied,
    }  # fmt: skip


def _scaling(kind: str, original_context: int, **keys: Any) -> dict[str, Any]:
    return {"rope_type": kind, "original_max_position_embeddings": original_context, **keys}


def _llama3(factor: int) -> dict[str, Any]:
    return _scaling("llama3", 8192, factor=factor, low_freq_factor=1, high_freq_factor=4)


# Phi-3.5 mini's two searched lists. Its config has them as float32, which is these values to six digits.
_PHI_SHORT = [
    1.0, 1.02, 1.03, 1.03, 1.05, 1.05, 1.05, 1.05, 1.05, 1.07, 1.1, 1.11, 1.16, 1.16, 1.17, 1.29,
    1.34, 1.68, 1.79, 1.82, 1.85, 1.88, 1.91, 1.94, 1.99, 2.02, 2.02, 2.02, 2.02, 2.02, 2.02, 2.03,
    2.03, 2.03, 2.03, 2.03, 2.03, 2.03, 2.03, 2.03, 2.08, 2.09, 2.19, 2.22, 2.59, 2.73, 2.75, 2.84,
]  # fmt: skip
_PHI_LONG = [
    1.08, 1.11, 1.14, 1.34, 1.59, 1.6, 1.62, 2.62, 3.23, 3.23, 4.79, 7.4, 7.7, 9.09, 12.2, 17.67,
    24.46, 28.57, 30.42, 30.84, 32.59, 32.93, 42.32, 44.96, 50.34, 50.45, 57.55, 57.93, 58.21, 60.14,
    62.61, 62.62, 62.71, 63.14, 63.14, 63.77, 63.93, 63.96, 63.97, 64.03, 64.07, 64.08, 64.12, 64.41,
    64.48, 64.51, 64.53, 64.84,
]  # fmt: skip
_QWEN25 = _sizes(28, 3584, 28, 4, 128, 18_944, 152_064, tied=False)
_GRANITE = _sizes(24, 1024, 16, 8, 64, 512, 49_155, tied=True) | {
    "num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0,
}  # fmt: skip

PRESETS = {
    "smollm2-135m": _preset(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", theta=1e5, context=8192,
        **_sizes(30, 576, 9, 3, 64, 1536, 49_152, tied=True),
    ),
    "llama-2-7b": _preset(
        "meta-llama/Llama-2-7b-hf", "llama", theta=1e4, context=4096,
        **_sizes(32, 4096, 32, 32, 128, 11_008, 32_000, tied=False),
    ),
    "llama-3.1-8b": _preset(
        "meta-llama/Llama-3.1-8B-Instruct", "llama", theta=5e5, context=131_072, rope_scaling=_llama3(8),
        **_sizes(32, 4096, 32, 8, 128, 14_336, 128_256, tied=False),
    ),
    "llama-3.2-1b": _preset(
        "meta-llama/Llama-3.2-1B-Instruct", "llama", theta=5e5, context=131_072, rope_scaling=_llama3(32),
        **_sizes(16, 2048, 32, 8, 64, 8192, 128_256, tied=True),
    ),
    "llama-3.2-3b": _preset(
        "meta-llama/Llama-3.2-3B-Instruct", "llama", theta=5e5, context=131_072, rope_scaling=_llama3(32),
        **_sizes(28, 3072, 24, 8, 128, 8192, 128_256, tied=True),
    ),
    "qwen2.5-7b": _preset("Qwen/Qwen2.5-7B-Instruct", "qwen2", theta=1e6, context=32_768, **_QWEN25),
    "qwen2.5-7b-yarn": _preset(  # with the setting that its makers give for long texts
        "Qwen/Qwen2.5-7B-Instruct", "qwen2", theta=1e6, context=131_072,
        rope_scaling=_scaling("yarn", 32_768, factor=4), **_QWEN25,
    ),
    "mistral-7b-v0.2": _preset(
        "mistralai/Mistral-7B-Instruct-v0.2", "mistral", theta=1e6, context=32_768, sliding_window=None,
        **_sizes(32, 4096, 32, 8, 128, 14_336, 32_000, tied=False),
    ),
    "phi-3.5-mini": _preset(
        "microsoft/Phi-3.5-mini-instruct", "phi3", theta=1e4, context=131_072,
        rope_scaling=_scaling("longrope", 4096, short_factor=_PHI_SHORT, long_factor=_PHI_LONG),
        **_sizes(32, 3072, 32, 32, 96, 8192, 32_064, tied=False),
    ),
    "qwen3-0.6b": _preset(
        "Qwen/Qwen3-0.6B", "qwen3", theta=1e6, context=40_960,
        **_sizes(28, 1024, 16, 8, 128, 3072, 151_936, tied=True),
    ),
    "qwen3-30b-a3b": _preset(
        "Qwen/Qwen3-30B-A3B", "qwen3_moe", theta=1e6, context=40_960,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
        **_sizes(48, 2048, 32, 4, 128, 6144, 151_936, tied=False),
    ),
    "qwen3.5-27b": _preset(
        "Qwen/Qwen3.5-27B", "qwen3_5_text", theta=1e7, context=262_144, linear_num_value_heads=48,
        **_sizes(64, 5120, 24, 4, 256, 17_408, 248_320, tied=False),
    ),
    "qwen3.5-0.8b": _preset(
        "Qwen/Qwen3.5-0.8B", "qwen3_5_text", theta=1e7, context=262_144, linear_num_value_heads=16,
        **_sizes(24, 1024, 8, 2, 256, 3584, 248_320, tied=True),
    ),
    "gemma-3-4b": _preset(
        "google/gemma-3-4b-it", "gemma3_text", theta=1e6, context=131_072, sliding_window=1024,
        rope_scaling={"rope_type": "linear", "factor": 8},
        **_sizes(34, 2560, 8, 4, 256, 10_240, 262_208, tied=True),
    ),
    "gemma-3-270m": _preset(
        "google/gemma-3-270m-it", "gemma3_text", theta=1e6, context=32_768, sliding_window=512,
        **_sizes(18, 640, 4, 1, 256, 2048, 262_144, tied=True),
    ),
    "granite-3.0-1b-a400m": _preset(
        "ibm-granite/granite-3.0-1b-a400m-instruct", "granitemoe", theta=1e4, context=4096, **_GRANITE
    ),
    "granite-3.1-1b-a400m": _preset(
        "ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe", theta=1.5e6, context=131_072, **_GRANITE
    ),
    "gemma-4-e2b": _preset("google/gemma-4-E2B-it", "gemma4_text", theta=1e6, context=131_072),
    "gpt-oss-120b": _preset("openai/gpt-oss-120b", "gpt_oss", theta=1.5e5, context=131_072),
    "deepseek-v3": _preset(
        "deepseek-ai/DeepSeek-V3", "deepseek_v3", theta=1e4, context=163_840,
        rope_scaling=_scaling("yarn", 4096, factor=40, mscale=1.0, mscale_all_dim=1.0),
    ),
}  # fmt: skip
# Each name that a preset answers to, and the name that it is shown under.
NAMES = {name: name for name in PRESETS} | {"granite-3-1b-a400m": "granite-3.0-1b-a400m"}
SHAPES = {name: shape for name, shown in NAMES.items() if (shape := PRESETS[shown].shape)}
ROPES = {name: preset.rope for name, preset in PRESETS.items()}
_TOO_VAGUE = {"llama", "gemma", "gpt"}  # each could be any of several generations


def preset_name(text: str) -> str | None:
    """The preset that `text` means. "Llama 3.1" and "llama3.1" both give a family's first member."""
    wanted = _squeezed(text)
    if wanted in _TOO_VAGUE:
        return None
    for name, shown in NAMES.items():
        words = name.split("-")
        # Only whole words match, because Llama 3 is not Llama 3.1.
        if wanted in ("".join(words[: n + 1]) for n in range(len(words))):
            return shown
    return None


def spelled_out(text: str) -> str | None:
    """The preset that `text` names in full, as "Llama 3.1 8B" does. A family's sizes differ in memory."""
    return next((shown for name, shown in NAMES.items() if _squeezed(name) == _squeezed(text)), None)


def _squeezed(text: str) -> str:
    return re.sub(r"[-_ ]", "", text.lower())
