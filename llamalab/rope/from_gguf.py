"""A model's RoPE, from the keys and tensors of its GGUF file."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from llamalab import rope
from llamalab._errors import LlamalabError, about, brief, warn
from llamalab.files.metadata import Metadata
from llamalab.files.tensor import Tensor, from_array
from llamalab.rope import architectures
from llamalab.rope.schemes import yarn_magnitude
from llamalab.rope.sections import sections_from_gguf
from llamalab.rope.settings import FULL, SLIDING, NoRope, of_layers
from llamalab.rope.spellings import KEY_NAMES, standard_keys

# Each tensor of divisors, and our own key for it where llama.cpp would refuse the tensor.
DIVISOR_KEYS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_divisors",
    "rope_factors_long.weight": "long_divisors",
}
FACTOR_TENSORS = tuple(DIVISOR_KEYS)
# The keys under rope.scaling, or under rope.swa.scaling for layers with a sliding window.
SCALING_KEYS = (
    "type", "factor", "original_context_length", "finetuned", "attn_factor", "mscale", "yarn_attn_factor",
    "yarn_beta_fast", "yarn_beta_slow", "yarn_ext_factor", "yarn_log_multiplier", "yarn_truncate",
    "dynamic_ntk_factor", *DIVISOR_KEYS.values(),  # our own
)  # fmt: skip
ROPE_KEYS = {
    "rope.dimension_count", "rope.dimension_count_swa", "rope.freq_base", "rope.freq_base_swa",
    "rope.freq_scale", "rope.scale_linear", "rope.partial_rotary_factor", "rope.swa.partial_rotary_factor",
    "rope.dimension_sections", "rope.mrope_interleaved", "rope.section_order",
    *(f"{group}.{name}" for group in ("rope.scaling", "rope.swa.scaling") for name in SCALING_KEYS),
}  # fmt: skip
DOES_NOT_TURN = 1e30  # the divisor that stands for infinity
USUAL_THETA = 10_000.0


def rope_from_gguf(metadata: Metadata, tensors: Mapping[str, Tensor]) -> rope.Settings:
    """Every RoPE of the model, in `.layers`. Raises `NoRope` if it has none."""
    metadata = standard_keys(metadata, tensors)
    architecture = metadata.text("general.architecture")
    keys = metadata.under(architecture)
    if reason := _why_no_rope(architecture, keys):
        raise NoRope(f"{keys.file} has no RoPE: {reason}.")
    with about(keys.file):
        layers = {
            kind: replace(one, sections=sections_from_gguf(architecture, keys, one.rotated_size // 2))
            for kind, one in _layers(architecture, keys, tensors).items()
        }
        settings = of_layers(layers)
    if architecture not in architectures.CHECKED:
        warn(
            f"{keys.file} has the architecture {brief(architecture)}, which has not been checked against "
            "llama.cpp. Its RoPE is read from the usual keys, and may be wrong."
        )
    return settings


def unknown_rope_keys(metadata: Metadata) -> list[str]:
    """The keys under rope. that `rope_from_gguf` does not understand, without the architecture's name."""
    architecture = metadata.text("general.architecture")
    known = ROPE_KEYS | KEY_NAMES.keys() | ({"rope.scaling.alpha"} if architecture == "hunyuan_vl" else set())
    return [
        name
        for name in metadata.under(architecture).by_name()
        if name.startswith("rope.") and name not in known
    ]


def _why_no_rope(architecture: str, keys: Metadata) -> str | None:
    if architecture in architectures.WITHOUT_ROPE:
        return f"the architecture {architecture} does not use RoPE"
    if architecture in architectures.GRANITES and not keys.flag("rope.scaling.finetuned", True):
        return "rope.scaling.finetuned is false, which is how Granite switches it off"
    if keys.count("rope.dimension_count", 1, least=0) == 0:
        return "rope.dimension_count is 0"
    if isinstance(pattern := keys.get("attention.rope_pattern"), list) and pattern and not any(pattern):
        return "attention.rope_pattern switches it off in every block"
    is_baichuan_13b = architecture == "baichuan" and keys.get("block_count") == 40
    if is_baichuan_13b or keys.real("attention.max_alibi_bias", 0):
        return "it uses ALiBi"
    return None


def _layers(architecture: str, keys: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, rope.Settings]:
    head_size = keys.count("attention.key_length_mla", None) or keys.count("attention.key_length", None)
    head_size = head_size or keys.count("embedding_length") // keys.count("attention.head_count")
    share = keys.real("rope.partial_rotary_factor", 1.0, above=0, most=1)
    size = keys.count("rope.dimension_count", int(head_size * share))
    theta = keys.real("rope.freq_base", USUAL_THETA, above=0)
    if architecture in architectures.SLIDING_ONLY:
        theta = keys.real("rope.freq_base_swa", theta, above=0)
    plain = rope.Settings(head_size, size, theta, rope.NoScaling(), keys.count("context_length", None))

    def scaled(settings: rope.Settings) -> rope.Settings:
        return replace(settings, scaling=_scaling(architecture, keys, tensors, settings))

    if architecture in architectures.COMPRESSING:
        theta = keys.real("attention.compress_rope_freq_base", above=0)
        return {"main": plain, "compress": scaled(replace(plain, theta=theta))}
    # Step 3.5 states the size for its sliding layers, and its others turn half as many values.
    layers = {FULL: scaled(replace(plain, rotated_size=size // 2) if architecture == "step35" else plain)}
    if not _has_sliding_layers(keys):
        return layers
    if architecture in architectures.SLIDING_OWN_THETA:
        layers[SLIDING] = _sliding(architecture, keys, replace(plain, theta=USUAL_THETA))
    elif architecture in architectures.SLIDING_SAME_THETA:
        layers[SLIDING] = _sliding(architecture, keys, plain)
    elif architecture in architectures.SLIDING_SCALED or architecture not in architectures.CHECKED:
        layers[SLIDING] = scaled(_sliding(architecture, keys, plain))
    if SLIDING in layers and (own := keys.under("rope.swa.scaling").by_name()):
        values = {f"rope.scaling.{name}": value for name, value in own.items()}
        own_keys = Metadata(values | {"context_length": plain.trained_context}, keys.file)
        layers[SLIDING] = replace(
            layers[SLIDING], scaling=_scaling(architecture, own_keys, {}, layers[SLIDING])
        )
    return layers


def _has_sliding_layers(keys: Metadata) -> bool:
    pattern = keys.get("attention.sliding_window_pattern")  # a period, or a flag for each block
    if pattern == 1 or (isinstance(pattern, list) and not any(pattern)):
        return False
    return bool(keys.get("attention.sliding_window", "rope.freq_base_swa" in keys))


def _sliding(architecture: str, keys: Metadata, usual: rope.Settings) -> rope.Settings:
    """`usual`, with whatever the keys that end in _swa say."""
    is_gemma4 = architecture.startswith("gemma4")  # its global heads are wider than its sliding ones
    head_size = keys.count("attention.key_length_swa", min(usual.head_size, 256) if is_gemma4 else None)
    head_size = keys.count("attention.key_length_mla_swa", head_size or usual.head_size)
    share = keys.real("rope.swa.partial_rotary_factor", None, above=0, most=1)
    size = int(head_size * share) if share else min(usual.rotated_size, head_size)
    size = keys.count("rope.dimension_count_swa", size)
    theta = keys.real("rope.freq_base_swa", usual.theta, above=0)
    return replace(usual, head_size=head_size, rotated_size=size, theta=theta)


def _scaling(
    architecture: str, keys: Metadata, tensors: Mapping[str, Tensor], plain: rope.Settings
) -> rope.Scaling:
    """A file may hold a scheme in its keys, divisors in tensors, and a magnitude. All of them apply."""
    pairs = plain.rotated_size // 2
    scheme = _scheme(architecture, keys)
    divisors = scheme.divisors(plain.rotated_size, plain.theta)
    magnitude = keys.real("rope.scaling.attn_factor", 1.0, above=0) * scheme.magnitude
    if architecture in architectures.WHOLE_MAGNITUDE:
        magnitude = keys.real("rope.scaling.attn_factor", scheme.magnitude)
    stored = _stored_divisors(keys, tensors)

    def divided_by(name: str) -> list[float]:
        shapes = [(pairs,), (2 * pairs,)] if architecture == "step35" else [(pairs,)]  # it pads the tensor
        if name not in stored or stored[name].shape not in shapes:
            raise LlamalabError(f"{keys.file} needs a tensor {name} with one value for each RoPE pair.")
        values = stored[name].to_float32()[:pairs]
        return np.where(values >= np.float32(DOES_NOT_TURN), np.inf, divisors * values).tolist()

    is_long_rope = keys.get("rope.scaling.type") == "longrope" or stored.keys() & FACTOR_TENSORS[1:]
    if "rope_freqs.weight" in stored:
        if is_long_rope:
            raise LlamalabError(
                f"{keys.file} has both rope_freqs.weight and LongRoPE, so its RoPE is unclear."
            )
        return rope.Divisors(divided_by("rope_freqs.weight"), magnitude)
    if is_long_rope:
        short, long = map(divided_by, FACTOR_TENSORS[1:])
        return rope.LongRoPE(short, long, _original_context(keys), magnitude)
    if magnitude == scheme.magnitude:
        return scheme
    if isinstance(scheme, rope.YaRN):
        return replace(scheme, attention_factor=magnitude)
    return rope.Divisors(divisors.tolist(), magnitude)


def _stored_divisors(keys: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the tensors' names. Ollama writes empty tensors for a Phi-3 that has no LongRoPE."""
    stored = {name: tensors[name] for name in FACTOR_TENSORS if name in tensors and tensors[name].size}
    for name, key in DIVISOR_KEYS.items():
        if values := keys.items(f"rope.scaling.{key}", float, int, default=None):
            stored[name] = from_array(name, np.array(values, np.float32))
    return stored


def _scheme(architecture: str, keys: Metadata) -> rope.Scaling:
    kind = keys.text("rope.scaling.type", "linear")  # a factor with no type is linear
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise LlamalabError(f"{keys.file} uses the RoPE scaling {brief(kind)}, which is not supported.")
    factor = (
        keys.real("rope.scaling.factor", 0, least=0)
        or keys.real("rope.scale_linear", 0, least=0)
        or 1 / (keys.real("rope.freq_scale", 0, least=0) or 1)
    )
    if kind == "yarn":
        return _yarn(architecture, keys, factor)
    if architecture == "hunyuan_vl" and (alpha := keys.real("rope.scaling.alpha", 0, least=0)):
        return rope.NTK(alpha)
    if kind != "none" and factor != 1:
        original = keys.count("rope.scaling.original_context_length", 0, least=0) or None
        if architecture == "gemma3":
            original = original or gemma3_original_context(keys.count("context_length", None))
        return rope.Linear(factor, original_context=original)
    if dynamic := keys.real("rope.scaling.dynamic_ntk_factor", None, above=0):
        return rope.DynamicNTK(dynamic, _original_context(keys))
    return rope.NoScaling()


def _yarn(architecture: str, keys: Metadata, factor: float) -> rope.YaRN:
    # llama.cpp ignores the betas and yarn_truncate for most families. They record the checkpoint's own
    # settings, though, and following them is what gives transformers' logits.
    scheme = rope.YaRN(
        factor,
        _original_context(keys),
        beta_fast=keys.real("rope.scaling.yarn_beta_fast", 8.0 if architecture == "grok" else 32.0),
        beta_slow=keys.real("rope.scaling.yarn_beta_slow", 1.0),
        truncate=keys.flag("rope.scaling.yarn_truncate", architecture != "gpt-oss"),
    )
    multiplier = keys.real("rope.scaling.yarn_log_multiplier", 0, least=0)  # 0 means that there is none
    multiplier *= 10 if architecture in architectures.TENTH_MULTIPLIER else 1
    if architecture in architectures.COMPRESSING or (multiplier and architecture == "deepseek2"):
        scheme = replace(scheme, attention_factor=1.0)
    elif multiplier:
        numerator = yarn_magnitude(factor, keys.real("rope.scaling.mscale", 0, least=0) or 1.0)
        scheme = replace(scheme, attention_factor=numerator / yarn_magnitude(factor, multiplier))
    if keys.real("rope.scaling.yarn_ext_factor", 1.0) not in (1.0, -1.0):  # -1 is llama.cpp's "not set"
        raise LlamalabError(
            f"{keys.label('rope.scaling.yarn_ext_factor')} (or extrapolation_factor) is not 1, which is "
            "not supported."
        )

    stated = keys.real("rope.scaling.yarn_attn_factor", scheme.magnitude)
    if stated > 0 and not math.isclose(stated, scheme.magnitude, rel_tol=1e-4):
        warn(
            f"{keys.file} has a yarn_attn_factor of {stated:.4g}, which is ignored, as llama.cpp ignores it: "
            f"YaRN's magnitude is {scheme.magnitude:.4g}. The converter writes that key from a config's "
            "attention_factor, which replaces the magnitude, or its attn_factor, which multiplies it. "
            f"If it was the first, load with rope_scaling=rope.{replace(scheme, attention_factor=stated)}."
        )
    return scheme


def _original_context(keys: Metadata) -> int:
    return keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length")


def gemma3_original_context(length: int | None) -> int | None:
    """Gemma 3 states its length after its linear stretch. Its technical report gives the one before."""
    return 32_768 if length == 131_072 else None
