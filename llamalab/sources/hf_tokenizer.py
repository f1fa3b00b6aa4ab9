"""Turn a checkpoint's tokenizer files into GGUF metadata."""

import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from llamalab._errors import LlamalabError, brief, warn
from llamalab.files.header import MAX_VALUES
from llamalab.files.metadata import Metadata
from llamalab.sources.hf_config import gguf_advice
from llamalab.sources.hf_json import read_json, read_text
from llamalab.text.splitting import DIGIT, GPT2, SPLITTERS
from llamalab.text.vocabulary import MARKER, ROLES

NAMED_TEMPLATES = "additional_chat_templates"  # a folder, with NAME.jinja for each


def tokenizer_metadata(folder: Path, config: Metadata) -> dict[str, Any]:
    advice = gguf_advice(config.text("model_type"))
    if not (folder / "tokenizer.json").exists() and (folder / "tokenizer.model").exists():
        raise LlamalabError(
            f"{folder} has a SentencePiece tokenizer, and only byte-level ones convert. {advice}"
        )
    spec = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    more = read_json(folder / "special_tokens_map.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    try:
        keys: dict[str, Any] = {"model": "gpt2", "pre": _splitter_name(spec, advice)}
        keys |= _vocabulary(spec, settings, config.count("vocab_size"))
        keys |= _special_ids(keys["tokens"], [settings, more], [config, generation])
        keys |= _added_ends(spec, settings)
        templates = _template_keys(_chat_templates(folder, settings))
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise LlamalabError(f"The tokenizer files in {folder} are malformed: {brief(error)}.") from None
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def _vocabulary(spec: Metadata, settings: Metadata, size: int) -> dict[str, Any]:
    if size > MAX_VALUES:
        raise LlamalabError(
            f"vocab_size is {size:,}, and the limit for a GGUF header is {MAX_VALUES:,} items."
        )
    model = spec.section("model")
    entries = {i: (text, TokenType.NORMAL) for text, i in model.section("vocab").values.items()}
    listed = [{**token, "id": int(i)} for i, token in settings.section("added_tokens_decoder").values.items()]
    added = {token["id"]: token for token in [*listed, *spec.items("added_tokens", dict, default=[])]}
    _warn_of_lost_options([*added.values()])
    for token in added.values():
        is_control = token.get("special") or MARKER.fullmatch(token["content"])
        entries[token["id"]] = token["content"], TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if max(entries) >= size:
        raise LlamalabError(f"{spec.file} has token id {max(entries)}, but the model has only {size} tokens.")
    tokens, types = zip(
        *(entries.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(size)), strict=True
    )
    merges = [
        merge if isinstance(merge, str) else " ".join(merge) for merge in model.items("merges", str, list)
    ]
    if not merges:
        raise LlamalabError(f"{spec.file} has no merges.")
    return {"tokens": list(tokens), "token_type": list(map(int, types)), "merges": merges}


def _warn_of_lost_options(added: list[dict[str, Any]]) -> None:
    effects = {
        "lstrip": "the white space before them is kept",
        "rstrip": "the white space after them is kept",
        "single_word": "they are found inside words too",
    }
    for option, effect in effects.items():
        if tokens := [token["content"] for token in added if token.get(option)]:
            warn(
                f"GGUF cannot record the option {option} of the tokens {brief(tokens)}. So {effect}, "
                "and a text that holds them may get other ids than in transformers."
            )


def _steps(stage: Metadata, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json is absent, one step, or a sequence of steps."""
    return stage.items(key, dict, default=[dict(stage.values)] if stage.values else [])


def _splitter_name(spec: Metadata, advice: str) -> str:
    """GGUF stores a name where tokenizer.json has patterns. Find the name whose patterns these are."""
    model, steps = spec.section("model"), _steps(spec.section("pre_tokenizer"), "pretokenizers")
    if model.get("type", "BPE") != "BPE" or not any(step["type"] == "ByteLevel" for step in steps):
        raise LlamalabError(
            f"{spec.file} is a SentencePiece-style tokenizer, and only byte-level ones convert. {advice}"
        )
    passes: list[Any] = []
    for step in steps:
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
    # Qwen asks for NFC. GGUF cannot record that, and llama.cpp does without it too.
    passes += [step for step in _steps(spec.section("normalizer"), "normalizers") if step["type"] != "NFC"]
    for name, splitter in SPLITTERS.items():
        if (list(splitter.passes), splitter.whole_words) == (passes, model.flag("ignore_merges", False)):
            return name
    raise LlamalabError(f"{spec.file} has a pre-tokenizer that is not supported: {brief(passes, 200)}.")


def _special_ids(tokens: list[str], by_text: list[Metadata], by_id: list[Metadata]) -> dict[str, int]:
    ids = {token: i for i, token in enumerate(tokens)}
    keys: dict[str, int] = {}
    for role, name in ROLES.items():
        texts = [file.get(f"{role}_token") for file in by_text]
        found = [ids.get(text["content"] if isinstance(text, dict) else text) for text in texts]
        for file in by_id:
            value = file.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        valid = dict.fromkeys(i for i in found if type(i) is int and 0 <= i < len(tokens))
        # A checkpoint may list several ends. GGUF has three keys for them.
        names = ("eos", "eot", "eom") if role == "eos" else (name,)
        keys |= {f"{key}_token_id": i for key, i in zip(names, valid, strict=False)}
    return keys


def _added_ends(spec: Metadata, settings: Metadata) -> dict[str, bool]:
    """Does encoding put a token before the text, or after it?"""
    steps = _steps(spec.section("post_processor"), "processors")
    layout: Any = next((step["single"] for step in steps if step["type"] == "TemplateProcessing"), [{}])
    return {
        "add_bos_token": "SpecialToken" in layout[0] or settings.flag("add_bos_token", False),
        "add_eos_token": "SpecialToken" in layout[-1] or settings.flag("add_eos_token", False),
    }


def _chat_templates(folder: Path, settings: Metadata) -> dict[str, str]:
    """By name. As in transformers, files of their own replace whatever the JSON files hold."""
    paths = {path.stem: path for path in sorted((folder / NAMED_TEMPLATES).glob("[!.]*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    held = settings.get("chat_template") or read_json(folder / "chat_template.json", True).get(
        "chat_template"
    )
    if isinstance(held, list):
        held = {entry["name"]: entry["template"] for entry in held}
    templates = Metadata(held if isinstance(held, dict) else {"default": held}, settings.file)
    return {name: templates.text(name) for name in templates.values if templates.get(name)}


def _template_keys(templates: dict[str, str]) -> dict[str, Any]:
    named = {re.sub("[^A-Za-z0-9]", "_", name): source for name, source in templates.items()}
    keys = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": source for name, source in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})
