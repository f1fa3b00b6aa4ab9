"""Well-known models: the shape and the RoPE that each one's config.json gives, so that none is fetched."""

import math
import re
from typing import Any, NamedTuple

from llamalab import rope
from llamalab.rope.sections import INTERLEAVED, assign_axes
from llamalab.rope.settings import FULL, SLIDING, of_layers
from llamalab.sizing.shapes import Shape


class Preset(NamedTuple):
    shape: Shape | None  # None for an architecture that does not run here
    rope: rope.Settings


def _shape(*sizes: int, tied: bool = False, **others: Any) -> Shape:
    names = "blocks", "dim", "heads", "kv_heads", "head_size", "ffn_dim", "vocabulary"
    others.update(zip(names, sizes, strict=True))
    return Shape(tied=tied, **others)


def _preset(shape: Shape, theta: float, context: int, scaling: rope.Scaling | None = None) -> Preset:
    rotated_size = shape.own_keys.get("rope.dimension_count", shape.head_size)
    sections = assign_axes(shape.own_keys.get("rope.dimension_sections", ()), rotated_size // 2, INTERLEAVED)
    scaling = scaling or rope.NoScaling()
    settings = rope.Settings(shape.head_size, rotated_size, float(theta), scaling, context, sections=sections)
    return Preset(shape, settings)


def _gemma_rope(full: rope.Settings) -> rope.Settings:
    sliding = rope.Settings(256, 256, 1e4, rope.NoScaling(), full.trained_context)
    return of_layers({FULL: full, SLIDING: sliding})


def _gemma3(*sizes: int, window: int, context: int, scaling: rope.Scaling | None = None) -> Preset:
    shape = _shape(*sizes, tied=True, architecture="gemma3", own_keys={"attention.sliding_window": window})
    return Preset(shape, _gemma_rope(_preset(shape, 1e6, context, scaling).rope))


def _qwen35(*sizes: int, value_heads: int, tied: bool) -> Preset:
    keys = {
        "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads, "ssm.inner_size": 128 * value_heads,
    }  # fmt: skip
    return _preset(_shape(*sizes, tied=tied, architecture="qwen35", own_keys=keys), 1e7, 262_144)


# Phi-3.5 mini's two searched lists. Its config has them as float32, which is these values to six digits.
_PHI_SHORT = (
    1.0, 1.02, 1.03, 1.03, 1.05, 1.05, 1.05, 1.05, 1.05, 1.07, 1.1, 1.11, 1.16, 1.16, 1.17, 1.29,
    1.34, 1.68, 1.79, 1.82, 1.85, 1.88, 1.91, 1.94, 1.99, 2.02, 2.02, 2.02, 2.02, 2.02, 2.02, 2.03,
    2.03, 2.03, 2.03, 2.03, 2.03, 2.03, 2.03, 2.03, 2.08, 2.09, 2.19, 2.22, 2.59, 2.73, 2.75, 2.84,
)  # fmt: skip
_PHI_LONG = (
    1.08, 1.11, 1.14, 1.34, 1.59, 1.6, 1.62, 2.62, 3.23, 3.23, 4.79, 7.4, 7.7, 9.09, 12.2, 17.67,
    24.46, 28.57, 30.42, 30.84, 32.59, 32.93, 42.32, 44.96, 50.34, 50.45, 57.55, 57.93, 58.21, 60.14,
    62.61, 62.62, 62.71, 63.14, 63.14, 63.77, 63.93, 63.96, 63.97, 64.03, 64.07, 64.08, 64.12, 64.41,
    64.48, 64.51, 64.53, 64.84,
)  # fmt: skip
_PHI = rope.LongRoPE(_PHI_SHORT, _PHI_LONG, 4096, math.sqrt(1 + math.log(32) / math.log(4096)))
_QWEN = _shape(28, 3584, 28, 4, 128, 18_944, 152_064, architecture="qwen2")
_GEMMA_4 = rope.Settings(512, 512, 1e6, rope.Divisors([1] * 64 + [math.inf] * 192), 131_072)
_GRANITE = {"expert_count": 32, "expert_used_count": 8, "logit_scale": 6.0}

# The sizes are blocks, dim, heads, kv_heads, head_size, ffn_dim and vocabulary. Then come theta and context.
PRESETS = {
    "smollm2-135m": _preset(_shape(30, 576, 9, 3, 64, 1536, 49_152, tied=True), 1e5, 8192),
    "llama-2-7b": _preset(_shape(32, 4096, 32, 32, 128, 11_008, 32_000), 1e4, 4096),
    "llama-3.1-8b": _preset(
        _shape(32, 4096, 32, 8, 128, 14_336, 128_256), 5e5, 131_072, rope.Llama3(8, 1, 4, 8192)
    ),
    "llama-3.2-1b": _preset(
        _shape(16, 2048, 32, 8, 64, 8192, 128_256, tied=True), 5e5, 131_072, rope.Llama3(32, 1, 4, 8192)
    ),
    "llama-3.2-3b": _preset(
        _shape(28, 3072, 24, 8, 128, 8192, 128_256, tied=True), 5e5, 131_072, rope.Llama3(32, 1, 4, 8192)
    ),
    "qwen2.5-7b": _preset(_QWEN, 1e6, 32_768),
    "qwen2.5-7b-yarn": _preset(_QWEN, 1e6, 131_072, rope.YaRN(4, 32_768)),  # its makers' long-text setting
    "mistral-7b-v0.2": _preset(_shape(32, 4096, 32, 8, 128, 14_336, 32_000), 1e6, 32_768),
    "phi-3.5-mini": _preset(
        _shape(32, 3072, 32, 32, 96, 8192, 32_064, architecture="phi3"), 1e4, 131_072, _PHI
    ),
    "qwen3-0.6b": _preset(
        _shape(28, 1024, 16, 8, 128, 3072, 151_936, tied=True, architecture="qwen3"), 1e6, 40_960
    ),
    "qwen3.5-27b": _qwen35(64, 5120, 24, 4, 256, 17_408, 248_320, value_heads=48, tied=False),
    "qwen3.5-0.8b": _qwen35(24, 1024, 8, 2, 256, 3584, 248_320, value_heads=16, tied=True),
    "gemma-3-4b": _gemma3(
        34, 2560, 8, 4, 256, 10_240, 262_208,
        window=1024, context=131_072, scaling=rope.Linear(8, original_context=32_768),
    ),
    "gemma-3-270m": _gemma3(18, 640, 4, 1, 256, 2048, 262_144, window=512, context=32_768),
    "granite-3-1b-a400m": _preset(
        _shape(24, 1024, 16, 8, 64, 512, 49_155, tied=True, architecture="granitemoe", own_keys=_GRANITE),
        1e4, 4096,
    ),
    "gemma-4-e2b": Preset(None, _gemma_rope(_GEMMA_4)),
    "gpt-oss-120b": Preset(None, rope.Settings(64, 64, 1.5e5, rope.YaRN(32, 4096, truncate=False), 131_072)),
    "deepseek-v3": Preset(
        None, rope.Settings(192, 64, 1e4, rope.YaRN(40, 4096, attention_factor=1.0), 163_840)
    ),
}  # fmt: skip
SHAPES = {name: preset.shape for name, preset in PRESETS.items() if preset.shape}
ROPES = {name: preset.rope for name, preset in PRESETS.items()}
_TOO_VAGUE = ("llama", "gemma", "gpt")


def preset_name(text: str) -> str | None:
    """The preset that `text` means. "Llama 3.1" and "llama3.1" both give a family's first member."""
    wanted = _squeezed(text)
    for name in PRESETS:
        words = name.split("-")
        # Llama 3 is not Llama 3.1, and "llama" alone could be any of them.
        if wanted not in _TOO_VAGUE and wanted in ("".join(words[: n + 1]) for n in range(len(words))):
            return name
    return None


def spelled_out(text: str) -> str | None:
    """The preset that `text` names in full, as "Llama 3.1 8B" does. A family's sizes differ in memory."""
    return next((name for name in PRESETS if _squeezed(name) == _squeezed(text)), None)


def _squeezed(text: str) -> str:
    return re.sub(r"[-_ ]", "", text.lower())
