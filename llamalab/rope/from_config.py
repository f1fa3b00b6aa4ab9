"""A model's RoPE, from its Hugging Face config.json, read as transformers reads it."""

import math
from dataclasses import replace

from llamalab import rope
from llamalab._errors import LlamalabError, about, brief, warn
from llamalab.files.metadata import Metadata
from llamalab.rope.config_keys import TextModel, keys_by_layer, text_model
from llamalab.rope.from_gguf import gemma3_original_context
from llamalab.rope.schemes import yarn_magnitude
from llamalab.rope.sections import sections_from_config
from llamalab.rope.settings import NoRope, of_layers

SCHEMES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
# mrope and xdrope change the positions of image patches, not the frequencies.
OTHER_NAMES = {"mrope": "default", "xdrope": "dynamic", "su": "longrope", "deepseek_yarn": "yarn"}


def rope_from_config(config: Metadata) -> rope.Settings:
    """Every RoPE of the model, in `.layers`. Raises `NoRope` if it has none."""
    model = text_model(config)
    if reason := _why_no_rope(model):
        raise NoRope(f"{config.file} has no RoPE: {reason}.")
    layers = keys_by_layer(model)
    if not layers:
        raise NoRope(f"{config.file} has no RoPE: it is switched off in every layer.")
    if not all("rope_theta" in keys for keys in layers.values()):
        raise LlamalabError(
            f"{config.file} states no rope_theta, and its model type, {brief(model.model_type)}, is not one "
            "whose defaults are known. If the model uses RoPE, add its rope_theta to the file."
        )
    with about(config.file):
        settings = of_layers({kind: _settings(model.model_type, keys) for kind, keys in layers.items()})
    if model.model_type and not model.is_checked:  # with no type, the keys are all that there is to know
        warn(
            f"{config.file} has the model type {brief(model.model_type)}, which has not been checked against "
            "transformers. Its RoPE is read from the usual keys, and may be wrong."
        )
    return settings


def _why_no_rope(model: TextModel) -> str | None:
    if model.defaults is None:
        return f"the model type {model.model_type} does not use RoPE"
    keys = Metadata(model.defaults | dict(model.stated.values), model.stated.file)
    if keys.get("alibi"):
        return "it uses ALiBi"
    if not model.is_checked or "position_embedding_type" in model.defaults:
        kind = keys.text("position_embedding_type", "nope" if model.is_checked else "rope")
        if not any(word in kind.lower() for word in ("rope", "rotary", "yarn")):
            return f"its position_embedding_type is {brief(kind)}"
    if not keys.flag("use_mem_rope", True):
        return "use_mem_rope is false"
    if keys.get("qk_rope_head_dim") == 0:
        return "qk_rope_head_dim is 0"
    if isinstance(uses := keys.get("no_rope_layers"), list) and uses and not any(uses):
        return "no_rope_layers switches it off in every layer"  # despite the name, 1 means RoPE
    thetas = {**keys.values, **keys.section("rope_parameters").values}
    if model.model_type == "olmo_hybrid" and thetas["rope_theta"] is None:
        return "its rope_theta is null"
    return None


def _settings(model_type: str, keys: Metadata) -> rope.Settings:
    kind = keys.text("rope_type", keys.text("type", "default"))
    if "factor" in keys and "rope_type" not in keys and "type" not in keys:
        raise LlamalabError(f"{keys.file} has a RoPE factor, but no rope_type to say how it is used.")
    if (kind := OTHER_NAMES.get(kind, kind)) not in SCHEMES:
        raise LlamalabError(
            f"{keys.file} uses the RoPE scaling {brief(kind)}, which is not supported. "
            f"These are: {', '.join(SCHEMES)}."
        )
    head_size, rotated_size = _sizes(model_type, keys)
    theta, length = keys.real("rope_theta", above=0), keys.count("max_position_embeddings", None)
    if kind == "proportional":  # Gemma 4 spreads the frequencies over the whole head, and stops the slow ones
        rope.frequencies(head_size, theta)  # for its checks
        turning = int(_share(keys) * head_size // 2)
        divisors = [keys.real("factor", 1.0)] * turning + [math.inf] * (head_size // 2 - turning)
        return rope.Settings(head_size, head_size, theta, rope.Divisors(divisors), length)
    settings = rope.Settings(head_size, rotated_size, theta, _scaling(model_type, kind, keys), length)
    return replace(settings, sections=sections_from_config(model_type, keys, rotated_size // 2))


def _sizes(model_type: str, keys: Metadata) -> tuple[int, int]:
    """The size of a head, and of the part that turns."""
    if "qk_rope_head_dim" in keys:  # DeepSeek's heads have a part that turns and a part that does not
        size = keys.count("qk_rope_head_dim")
        if "qk_nope_head_dim" in keys:
            return size + keys.count("qk_nope_head_dim", least=0), size
        return keys.count("head_dim", size), size
    if model_type == "zamba2":  # it attends to the stream and the embedding, side by side
        head_size = 2 * keys.count("hidden_size") // keys.count("num_attention_heads")
    elif not (head_size := keys.count("head_dim", None)):
        head_size = keys.count("hidden_size") // keys.count("num_attention_heads")
    return head_size, keys.count("rotary_dim", int(head_size * _share(keys)))


def _share(keys: Metadata) -> float:
    return keys.real("partial_rotary_factor", 1.0, above=0, most=1)


def _scaling(model_type: str, kind: str, keys: Metadata) -> rope.Scaling:
    original: int | None = keys.count("original_max_position_embeddings", None)
    if kind == "default":
        return rope.NoScaling()
    if kind == "linear":
        if model_type == "gemma3_text":
            original = original or gemma3_original_context(keys.count("max_position_embeddings", None))
        return rope.Linear(keys.real("factor"), original_context=original)
    if kind == "dynamic" and "alpha" in keys:  # Hunyuan's spelling of plain NTK
        return rope.NTK(keys.real("alpha"))
    if kind == "dynamic":
        return rope.DynamicNTK(keys.real("factor"), keys.count("max_position_embeddings"))
    original = original or keys.count("max_position_embeddings")
    if kind == "llama3":
        low, high = keys.real("low_freq_factor"), keys.real("high_freq_factor")
        return rope.Llama3(keys.real("factor"), low, high, original)
    factor = keys.real("factor", None, above=0) or keys.count("max_position_embeddings") / original
    if kind == "yarn" and "long_factor" not in keys:  # early Phi-3 configs call LongRoPE "yarn"
        return _yarn(keys, factor, original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    short, long = (keys.items(key, float, int) for key in ("short_factor", "long_factor"))
    return rope.LongRoPE(
        short, long, original, keys.real("attention_factor", keys.real("short_mscale", usual))
    )


def _yarn(keys: Metadata, factor: float, original: int) -> rope.YaRN:
    magnitude = keys.real("attention_factor", None)
    if magnitude is None and keys.get("mscale") and keys.get("mscale_all_dim"):
        above, below = (yarn_magnitude(factor, keys.real(k, above=0)) for k in ("mscale", "mscale_all_dim"))
        magnitude = above / below
    return rope.YaRN(
        factor,
        original,
        beta_fast=keys.real("beta_fast", 0) or 32.0,
        beta_slow=keys.real("beta_slow", 0) or 1.0,
        attention_factor=magnitude,
        truncate=keys.flag("truncate", True),
    )
