"""Turn a checkpoint's tokenizer files into GGUF metadata."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from llamalab._errors import LlamalabError, brief
from llamalab.files.metadata import Metadata
from llamalab.sources.hf_json import read_json, read_text
from llamalab.text.splitting import DIGIT, GPT2, SPLITTERS
from llamalab.text.vocabulary import MARKER

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' name: GGUF's
ADVICE = "Download a GGUF file of this model, or make one with llama.cpp's convert_hf_to_gguf.py."


def tokenizer_metadata(folder: Path, config: Metadata) -> dict[str, Any]:
    if not (folder / "tokenizer.json").exists() and (folder / "tokenizer.model").exists():
        raise LlamalabError(
            f"{folder} has a SentencePiece tokenizer, and only byte-level ones convert. {ADVICE}"
        )
    spec = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    more = read_json(folder / "special_tokens_map.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    try:
        keys = _vocabulary(spec, settings, config.count("vocab_size"))
        keys |= _special_ids(keys["tokens"], [settings, more], [config, generation])
        keys |= _added_ends(spec, settings)
        template = _chat_template(folder, settings)
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise LlamalabError(f"The tokenizer files in {folder} are malformed: {brief(error)}.") from None
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _vocabulary(spec: Metadata, settings: Metadata, size: int) -> dict[str, Any]:
    model, pre = spec.section("model"), _splitter_name(spec)
    entries = {i: (text, TokenType.NORMAL) for text, i in model.section("vocab").values.items()}
    listed = [{**token, "id": int(i)} for i, token in settings.section("added_tokens_decoder").values.items()]
    for token in [*listed, *spec.items("added_tokens", dict, default=[])]:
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
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": list(tokens),
        "token_type": list(map(int, types)),
        "merges": merges,
    }


def _steps(stage: Metadata, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json is absent, one step, or a sequence of steps."""
    return stage.items(key, dict, default=[dict(stage.values)] if stage.values else [])


def _splitter_name(spec: Metadata) -> str:
    """GGUF stores a name where tokenizer.json has patterns. Find the name whose patterns these are."""
    model, steps = spec.section("model"), _steps(spec.section("pre_tokenizer"), "pretokenizers")
    if model.get("type", "BPE") != "BPE" or not any(step["type"] == "ByteLevel" for step in steps):
        raise LlamalabError(
            f"{spec.file} is a SentencePiece-style tokenizer, and only byte-level ones convert. {ADVICE}"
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
    raise LlamalabError(
        f"{spec.file} has a pre-tokenizer that is not supported: {brief(passes, 200)}. {ADVICE}"
    )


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


def _chat_template(folder: Path, settings: Metadata) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, by name
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return settings.text(
        "chat_template", read_json(folder / "chat_template.json", True).text("chat_template", None)
    )
