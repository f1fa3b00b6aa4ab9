"""The normaliser and the pre-tokenizer of a tokenizer.json, as GGUF keys."""

from typing import Any

from llamalab._errors import LlamalabError, brief
from llamalab.files.metadata import Metadata
from llamalab.text.normalising import PREPEND_SCHEMES, SPACE
from llamalab.text.splitting import ASSUME_NFC, DIGIT, GPT2, SPLITTERS

NFC = {"type": "NFC"}
PREPEND = {"type": "Prepend", "prepend": SPACE}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
ADVICE = "A GGUF file of the model may still run."


def steps(stage: Metadata, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json is absent, one step, or a sequence of steps."""
    return stage.items(key, dict, default=[dict(stage.values)] if stage.values else [])


def pipeline_keys(spec: Metadata, llama_settings: Metadata | None) -> dict[str, Any]:
    """The keys, without "tokenizer." before them.

    `llama_settings` is tokenizer_config.json, if transformers would load this with its LlamaTokenizer.
    """
    if (kind := spec.section("model").get("type", "BPE")) != "BPE":
        raise LlamalabError(f"{spec.file} has a {brief(kind)} model, and only BPE converts. {ADVICE}")
    normalisers = steps(spec.section("normalizer"), "normalizers")
    cutters = steps(spec.section("pre_tokenizer"), "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in cutters):
        return _byte_level_keys(spec, normalisers, cutters)
    if llama_settings is not None:
        return _sentencepiece_keys(spec, [], [_metaspace_of_llama_tokenizer(llama_settings)])
    if not spec.section("model").flag("byte_fallback", False):
        raise LlamalabError(f"{spec.file} is not byte-level, and has no byte_fallback either. {ADVICE}")
    return _sentencepiece_keys(spec, normalisers, cutters)


def _byte_level_keys(spec: Metadata, normalisers: list[dict], cutters: list[dict]) -> dict[str, Any]:
    """GGUF stores a name where tokenizer.json has patterns. Find the name whose patterns these are."""
    _refuse_any(spec, "normaliser", [step for step in normalisers if step != NFC])
    passes: list[Any] = []
    for step in cutters:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            passes += [GPT2] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step.get("individual_digits"):
            passes.append(DIGIT)
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),
        ):
            passes.append(step["pattern"].get("Regex"))
        else:
            passes.append(step)
    names = [name for name, splitter in SPLITTERS.items() if list(splitter.passes) == passes]
    if not names:
        raise LlamalabError(f"{spec.file} has a pre-tokenizer that is not supported: {brief(passes, 200)}.")
    whole_words = spec.section("model").flag("ignore_merges", False)
    name = next((name for name in names if SPLITTERS[name].whole_words == whole_words), names[0])
    keys: dict[str, Any] = {"ggml.model": "gpt2", "ggml.pre": name}
    if SPLITTERS[name].whole_words != whole_words:
        keys["llamalab.ignore_merges"] = whole_words
    if NFC in normalisers or name in ASSUME_NFC:
        keys["ggml.normalizer.nfc"] = NFC in normalisers
    return keys


def _sentencepiece_keys(spec: Metadata, normalisers: list[dict], cutters: list[dict]) -> dict[str, Any]:
    _refuse_any(spec, "normaliser", [step for step in normalisers if step not in (NFC, PREPEND, MARK_SPACES)])
    if MARK_SPACES in normalisers:  # Gemma goes on to split at spaces, of which none is left
        cutters = [step for step in cutters if step.get("pattern") != {"String": " "}]
    _refuse_any(spec, "pre-tokenizer", [step for step in cutters if not _is_metaspace(step)] + cutters[1:])
    if not cutters and MARK_SPACES not in normalisers:
        raise LlamalabError(f"{spec.file} is not byte-level, and does not turn spaces into {SPACE} either.")

    keys: dict[str, Any] = {"ggml.model": "llama", "ggml.pre": "default"}
    keys["ggml.add_space_prefix"] = PREPEND in normalisers
    if cutters and PREPEND not in normalisers:
        scheme = _prepend_scheme(cutters[0])
        keys |= {"ggml.add_space_prefix": scheme != "never", "ggml.metaspace.prepend_scheme": scheme}
    if cutters and cutters[0].get("split", True):
        keys["llamalab.split_at_spaces"] = True
    if NFC in normalisers:
        keys["ggml.normalizer.nfc"] = True
    keys["llamalab.rstrip_special_tokens"] = False  # each token's own options are listed instead
    return keys


def _is_metaspace(step: dict[str, Any]) -> bool:
    is_usual = step["type"] == "Metaspace" and step.get("replacement") == SPACE
    return is_usual and _prepend_scheme(step) in PREPEND_SCHEMES


def _prepend_scheme(metaspace: dict[str, Any]) -> str:
    """Older files have only `add_prefix_space`."""
    return metaspace.get("prepend_scheme", "always") if metaspace.get("add_prefix_space", True) else "never"


def _metaspace_of_llama_tokenizer(settings: Metadata) -> dict[str, Any]:
    """That class discards the steps in tokenizer.json, and builds this one from its own settings."""
    return {
        "type": "Metaspace",
        "replacement": SPACE,
        "add_prefix_space": settings.flag("add_prefix_space", True),
        "prepend_scheme": "always" if settings.flag("legacy", False) else "first",
        "split": False,
    }


def _refuse_any(spec: Metadata, stage: str, unknown: list[dict]) -> None:
    if unknown:
        raise LlamalabError(f"{spec.file} has a {stage} that is not supported: {brief(unknown[0], 200)}.")
