"""Put a GGUF file's RoPE and attention keys into llama.cpp's spelling, whoever wrote the file.

Ollama's converter has its own names for some keys and architectures, leaves other keys out, and writes zero
or an empty string for whatever a config.json does not mention. These are facts from the folders convert/ and
llama/compat/ of its source.
"""

from collections.abc import Mapping
from typing import Any

from llamalab.files.metadata import Metadata
from llamalab.files.tensor import Tensor

# Ollama's name for an architecture, and llama.cpp's.
ARCHITECTURE_NAMES = {
    "glm4moelite": "deepseek2",
    "glmocr": "glm4",
    "gptoss": "gpt-oss",
    "mllama": "llama",
    "nemotron_h_omni": "nemotron_h",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}
# Ollama's name for a key, and llama.cpp's. If a file has both, llama.cpp's counts.
KEY_NAMES = {
    "attention.head_dim": "attention.key_length",
    "head_dim": "attention.key_length",
    "rope.freq_base_local": "rope.freq_base_swa",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.swa.dimension_count": "rope.dimension_count_swa",
    "rope.swa.freq_base": "rope.freq_base_swa",
}
ZERO_MEANS_ABSENT = (
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
)
EPSILON = "attention.layer_norm_rms_epsilon"


def standard_keys(metadata: Metadata, tensors: Mapping[str, Tensor]) -> Metadata:
    """The same file's keys, with llama.cpp's name beside each other name, and the keys that are implied."""
    stated = metadata.text("general.architecture")
    architecture = ARCHITECTURE_NAMES.get(stated, stated)
    keys = metadata.under(stated).by_name()
    others = {key: value for key, value in metadata.values.items() if not key.startswith(f"{stated}.")}

    for other_name, name in KEY_NAMES.items():
        if other_name in keys:
            keys.setdefault(name, keys[other_name])
    for name in ZERO_MEANS_ABSENT:
        if keys.get(name) == 0:
            del keys[name]
    if keys.get("rope.scaling.type") in ("", "default"):
        keys["rope.scaling.type"] = "none"
    if isinstance(factor := keys.get("rope.scaling.factor"), list) and len(factor) == 1:
        keys["rope.scaling.factor"] = factor[0]
    keys |= _corrections(metadata, tensors)
    keys = implied_keys(metadata, tensors) | keys

    renamed = {f"{architecture}.{name}": value for name, value in keys.items()}
    return Metadata(others | renamed | {"general.architecture": architecture}, metadata.file)


def _corrections(metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Sizes that Ollama states wrongly, where the rest of the file shows the right ones."""
    architecture = metadata.text("general.architecture")
    stated = metadata.under(architecture)
    if architecture == "llama" and "attention.head_dim" in stated:
        # It states embedding_length / head_count, even for a model whose heads have another size.
        return {"rope.dimension_count": stated.get("attention.head_dim")}
    if architecture == "phi3" and (factors := tensors.get("rope_factors_long.weight")):
        # It states the whole head, even for Phi-4-mini, which rotates three quarters of it.
        head_size = stated.count("embedding_length") // stated.count("attention.head_count")
        if stated.get("rope.dimension_count") == head_size and 0 < 2 * factors.size < head_size:
            return {"rope.dimension_count": 2 * factors.size}
    if architecture == "glm4moelite" and "attention.key_length" in stated:
        return {"attention.key_length_mla": stated.get("attention.key_length")}
    return {}


def implied_keys(metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Defaults that differ from those of other architectures, by their names under the architecture."""
    architecture = metadata.text("general.architecture")
    keys = metadata.under(architecture)
    if architecture == "gptoss":
        return {"rope.scaling.type": "yarn"}
    if architecture in ("qwen3vl", "qwen3vlmoe") and "rope.mrope_section" not in keys:
        return {"rope.dimension_sections": [24, 20, 20, 0]}
    if architecture != "gemma3":
        return {}
    implied = {EPSILON: 1e-6, "rope.freq_base": 1e6}
    if _is_ollamas_gemma3(metadata, tensors) and keys.get("rope.scaling.type", "linear") == "linear":
        # The 4B, 12B and 27B are stretched eight times. Early files of them state a length of only 8,192.
        is_long = keys.count("context_length", 0) >= 131_072 or keys.get("block_count") in (34, 48, 62)
        implied["rope.scaling.factor"] = 8.0 if is_long else 1.0
    return implied


def _is_ollamas_gemma3(metadata: Metadata, tensors: Mapping[str, Tensor]) -> bool:
    """llama.cpp's converter always writes the epsilon, and never these keys or the vision model."""
    signs = (
        "gemma3.mm.tokens_per_image",
        "gemma3.vision.block_count",
        "gemma3.rope.global.freq_base",
        "gemma3.rope.local.freq_base",
        "tokenizer.ggml.add_padding_token",
        "tokenizer.ggml.add_unknown_token",
    )
    has_vision = any(name.startswith(("v.", "mm.")) for name in tensors)
    return has_vision or f"gemma3.{EPSILON}" not in metadata or any(key in metadata for key in signs)
