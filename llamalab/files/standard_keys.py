"""The keys that GGUF defines, with their types, and the nearest of them to a key that is misspelt."""

import difflib
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache

import gguf
from gguf import GGUFValueType

ANY_ARCHITECTURE = "{arch}"
# Keys that the gguf package, or the oldest release of it that we support, has no method to write.
MORE_KEYS = {
    GGUFValueType.FLOAT32: """
        {arch}.attention.temperature_scale {arch}.rope.freq_base_swa {arch}.rope.scale_linear
        {arch}.rope.scaling.dynamic_ntk_factor {arch}.rope.scaling.yarn_attn_factor
        {arch}.rope.scaling.yarn_beta_fast {arch}.rope.scaling.yarn_beta_slow
        {arch}.rope.scaling.yarn_ext_factor {arch}.rope.scaling.alpha {arch}.attention.output_scale
        {arch}.expert_group_scale {arch}.router_logit_softcapping
        general.sampling.min_p general.sampling.mirostat_eta general.sampling.mirostat_tau
        general.sampling.penalty_repeat general.sampling.temp general.sampling.top_p
        general.sampling.xtc_probability general.sampling.xtc_threshold
    """,
    GGUFValueType.INT32: "general.sampling.mirostat general.sampling.penalty_last_n general.sampling.top_k",
    GGUFValueType.UINT32: """
        {arch}.attention.sliding_window_pattern {arch}.full_attention_interval {arch}.nextn_predict_layers
        {arch}.rope.dimension_count_swa {arch}.ssm.group_count {arch}.attention.key_length_swa
        {arch}.attention.value_length_swa
    """,
    GGUFValueType.BOOL: """
        {arch}.rope.scaling.yarn_truncate tokenizer.ggml.normalizer.nfc tokenizer.llamalab.add_bos_to_chats
        tokenizer.llamalab.ignore_merges tokenizer.llamalab.rstrip_special_tokens
        tokenizer.llamalab.split_at_spaces tokenizer.ggml.add_sep_token
    """,
    GGUFValueType.STRING: "tokenizer.ggml.metaspace.prepend_scheme",
    GGUFValueType.ARRAY: """
        {arch}.attention.recurrent_layers {arch}.attention.rope_pattern tokenizer.ggml.eos_token_ids
        tokenizer.llamalab.merges tokenizer.llamalab.lstrip_token_ids tokenizer.llamalab.rstrip_token_ids
        tokenizer.llamalab.normalized_token_ids tokenizer.llamalab.single_word_token_ids
    """,
}
# What people know from config.json, and GGUF's name for it.
CONFIG_NAMES = {
    "theta": "rope.freq_base",
    "rope_theta": "rope.freq_base",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
ARCHITECTURES = frozenset(gguf.MODEL_ARCH_NAMES.values())


@cache
def standard_types() -> dict[str, GGUFValueType]:
    """The gguf package has no table of types, but a method to write each key. So each is given a try."""
    types: dict[str, GGUFValueType] = {}
    for method in (name for name in dir(gguf.GGUFWriter) if name.startswith("add_")):
        for sample in (1, "text"):
            writer = gguf.GGUFWriter(None, ANY_ARCHITECTURE)
            writer.kv_data[0].clear()
            with suppress(TypeError, ValueError, AttributeError, IndexError):
                getattr(writer, method)(sample)
            for key, value in writer.kv_data[0].items():
                if value.type != GGUFValueType.ARRAY:
                    types.setdefault(key, value.type)
    return types | {key: kind for kind, keys in MORE_KEYS.items() for key in keys.split()}


def standard_type(key: str) -> GGUFValueType | None:
    types = standard_types()
    return types.get(key) or types.get(f"{ANY_ARCHITECTURE}.{key.partition('.')[2]}")


def is_standard(key: str, architecture: str) -> bool:
    """Some standard keys have a number or a name in them, such as general.base_model.{id}.name."""
    patterns = (re.sub(r"\\\{\w+\\\}", r"[^.]+", re.escape(name)) for name in _standard_names(architecture))
    return any(re.fullmatch(pattern, key) for pattern in patterns)


def nearest_key(key: str, architecture: str, present: Collection[str], loosely: bool = False) -> str | None:
    """The key that was probably meant. `loosely` gives one even if nothing is close."""
    if name := CONFIG_NAMES.get(key.rpartition(".")[2]):
        return f"{architecture}.{name}"
    namespaces = (architecture, "general", "tokenizer")
    candidates = [name for name in present if name.partition(".")[0] in namespaces]
    candidates += [name for name in _standard_names(architecture) if "{" not in name]
    first, _, rest = key.partition(".")
    ending = rest if first in ARCHITECTURES or first in namespaces else key
    found = [name for name in candidates if name.endswith(f".{ending}") and name != key]
    found += difflib.get_close_matches(key, candidates, 1, 0 if loosely else 0.85)
    return found[0] if found else None


def _standard_names(architecture: str) -> list[str]:
    names = [*standard_types(), *_constants(gguf.Keys), "tokenizer.llamalab.{name}"]
    return [name.replace(ANY_ARCHITECTURE, architecture) for name in dict.fromkeys(names)]


def _constants(group: type) -> Iterator[str]:
    """gguf.Keys holds its names in nested classes."""
    for name, value in vars(group).items():
        if isinstance(value, type):
            yield from _constants(value)
        elif isinstance(value, str) and name.isupper():
            yield value
