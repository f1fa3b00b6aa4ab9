"""A model's RoPE, as the keys and tensors of a GGUF file.

What GGUF has no place for goes into keys of our own, which llama.cpp passes over. from_gguf.py lists them.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from llamalab import rope
from llamalab._errors import LlamalabError, warn
from llamalab.rope.from_gguf import DIVISOR_KEYS, DOES_NOT_TURN

Arrays = dict[str, np.ndarray]


def rope_to_gguf(settings: rope.Settings, tensors_read: Collection[str]) -> tuple[dict[str, Any], Arrays]:
    """The keys, by their names under the architecture, and the tensors that record one RoPE.

    `tensors_read` are the tensors of divisors that llama.cpp reads for this family. It refuses any other.
    """
    if settings.others:
        kinds = ", ".join(settings.layers)
        raise LlamalabError(f"The model has a RoPE for each kind of layer ({kinds}), which does not convert.")
    settings = _with_ntk_as_theta(settings)
    keys: dict[str, Any] = {"rope.dimension_count": settings.rotated_size, "rope.freq_base": settings.theta}
    scaling, tensors = _scaling(settings)
    if any(name not in tensors_read for name in tensors):
        scaling, tensors = scaling | _as_keys(tensors), {}
        _warn_of_llama_cpp(settings, "this family")
    return keys | {f"rope.scaling.{name}": value for name, value in scaling.items()}, tensors


def sliding_rope_to_gguf(settings: rope.Settings, usual_size: int) -> dict[str, Any]:
    """The keys for the RoPE of layers with a sliding window. The others rotate `usual_size` values."""
    settings = _with_ntk_as_theta(settings)
    keys: dict[str, Any] = {"rope.freq_base_swa": settings.theta}
    if settings.rotated_size != usual_size:
        keys["rope.dimension_count_swa"] = settings.rotated_size
    scaling, tensors = _scaling(settings)
    if scaling or tensors:
        _warn_of_llama_cpp(settings, "layers with a sliding window")
    return keys | {f"rope.swa.scaling.{name}": value for name, value in (scaling | _as_keys(tensors)).items()}


def _with_ntk_as_theta(settings: rope.Settings) -> rope.Settings:
    """NTK scaling is the same as a larger theta, which every program can read."""
    size, scaling = settings.rotated_size, settings.scaling
    if not isinstance(scaling, rope.NTK) or size <= 2:
        return settings
    theta = settings.theta * scaling.factor ** (size / (size - 2))
    return replace(settings, theta=theta, scaling=rope.NoScaling())


def _scaling(settings: rope.Settings) -> tuple[dict[str, Any], Arrays]:
    """The keys under rope.scaling, and the divisors by their tensors' names."""
    scaling = settings.scaling
    if isinstance(scaling, rope.NoScaling):
        return {}, {}
    keys: dict[str, Any] = {}
    if original := getattr(scaling, "original_context", None):
        keys["original_context_length"] = int(original)

    if isinstance(scaling, rope.Linear):
        return keys | {"type": "linear", "factor": float(scaling.factor)}, {}
    if isinstance(scaling, rope.DynamicNTK):
        return keys | {"dynamic_ntk_factor": float(scaling.factor)}, {}
    if isinstance(scaling, rope.YaRN):
        usual = rope.YaRN(scaling.factor, scaling.original_context)
        keys |= {
            "type": "yarn",
            "factor": float(scaling.factor),
            "yarn_beta_fast": float(scaling.beta_fast),
            "yarn_beta_slow": float(scaling.beta_slow),
            "attn_factor": scaling.magnitude / usual.magnitude,
        }
        return keys | ({} if scaling.truncate else {"yarn_truncate": False}), {}
    if isinstance(scaling, rope.LongRoPE):
        tensors = {
            "rope_factors_short.weight": np.array(scaling.short_factors),
            "rope_factors_long.weight": np.array(scaling.long_factors),
        }
        return keys | {"type": "longrope", "attn_factor": float(scaling.magnitude)}, tensors

    # Llama 3.1's scheme, and any other, is stored as its result.
    divisors = np.minimum(scaling.divisors(settings.rotated_size, settings.theta), DOES_NOT_TURN)
    keys = {} if scaling.magnitude == 1 else {"attn_factor": float(scaling.magnitude)}
    return keys, {"rope_freqs.weight": divisors}


def _as_keys(tensors: Arrays) -> dict[str, list[float]]:
    return {DIVISOR_KEYS[name]: values.astype(float).tolist() for name, values in tensors.items()}


def _warn_of_llama_cpp(settings: rope.Settings, where: str) -> None:
    name = type(settings.scaling).__name__
    warn(
        f"llama.cpp has no {name} scaling for {where}. The file records it, but only llamalab will apply it."
    )
