"""Turn a checkpoint's tokenizer files and its generation_config.json into GGUF metadata.

Whatever GGUF has no key for goes under `tokenizer.llamalab.`, which other programs ignore.
"""

import re
from pathlib import Path
from typing import Any

from gguf import GGUFValue, GGUFValueType, TokenType

from llamalab._errors import LlamalabError, brief
from llamalab.files.header import MAX_VALUES
from llamalab.files.metadata import Metadata
from llamalab.sources.hf_config import HFConfig
from llamalab.sources.hf_json import read_json, read_text
from llamalab.sources.hf_pipeline import pipeline_keys, steps
from llamalab.text.normalising import SPACE
from llamalab.text.special_tokens import OPTIONS
from llamalab.text.vocabulary import MARKER, ROLES

NAMED_TEMPLATES = "additional_chat_templates"  # a folder, with NAME.jinja for each
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# Each setting of generation_config.json that llama.cpp records, with its name under `general.sampling.`.
SAMPLING = {
    "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp",
    "repetition_penalty": "penalty_repeat", "penalty_repeat": "penalty_repeat",
    "penalty_last_n": "penalty_last_n",
    "xtc_probability": "xtc_probability", "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat", "mirostat_tau": "mirostat_tau", "mirostat_eta": "mirostat_eta",
}  # fmt: skip
WHOLE_SETTINGS = ("top_k", "penalty_last_n", "mirostat")


def tokenizer_metadata(folder: Path, config: HFConfig) -> dict[str, Any]:
    if not (folder / "tokenizer.json").exists() and (folder / "tokenizer.model").exists():
        raise LlamalabError(
            f"{folder} has tokenizer.model, and only tokenizer.json is read. transformers writes that: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    spec = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    more = read_json(folder / "special_tokens_map.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    try:
        named_class = settings.text("tokenizer_class", "").removesuffix("Fast")
        is_llama_tokenizer = named_class == "LlamaTokenizer" and config.trusts_tokenizer_class
        keys = pipeline_keys(spec, settings if is_llama_tokenizer else None)
        added = _added_tokens(spec, settings, more)
        keys |= _vocabulary(spec, added, config.vocabulary, keys["ggml.model"] == "gpt2")
        ends = _added_ends(spec)
        keys |= _special_ids(keys["ggml.tokens"], [ends, settings, more], [config.settings, generation])
        keys |= {f"ggml.add_{end}": end in ends for end in ("bos_token", "eos_token")}
        if "bos_token" in ends:  # transformers adds nothing to what a chat template writes
            keys["llamalab.add_bos_to_chats"] = False
        keys |= _template_keys(_chat_templates(folder, settings))
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise LlamalabError(f"The tokenizer files in {folder} are malformed: {brief(error)}.") from None
    return {f"tokenizer.{key}": value for key, value in keys.items()} | _sampling_keys(generation)


def _added_tokens(spec: Metadata, settings: Metadata, more: Metadata) -> dict[int, dict[str, Any]]:
    """By id. Where the files disagree, tokenizer_config.json wins, as in transformers."""
    added = {token["id"]: token for token in spec.items("added_tokens", dict, default=[])}
    added |= {int(i): token for i, token in settings.section("added_tokens_decoder").values.items()}
    # A token with a role, such as BOS, is special even if neither of those lists has it.
    ids = spec.section("model").section("vocab").values
    for file in (settings, more):
        named = [file.get(f"{role}_token") for role in ROLES]
        for token in [*named, *file.items("additional_special_tokens", str, dict, default=[])]:
            token = token if isinstance(token, dict) else {"content": token}
            if token["content"] in ids:
                added.setdefault(ids[token["content"]], token | {"special": True})
    return added


def _vocabulary(spec: Metadata, added: dict[int, dict], size: int, byte_level: bool) -> dict[str, Any]:
    if size > MAX_VALUES:
        raise LlamalabError(
            f"vocab_size is {size:,}, and the limit for a GGUF header is {MAX_VALUES:,} items."
        )
    model = spec.section("model")
    entries = {
        i: (text, TokenType.BYTE if not byte_level and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL)
        for text, i in model.section("vocab").values.items()
    }
    if max(entries) >= size:
        raise LlamalabError(f"{spec.file} has token id {max(entries)}, but the model has only {size} tokens.")
    added = {i: token for i, token in added.items() if i < size}  # Gemma's image token has no embedding
    for i, token in added.items():
        text = token["content"]
        if token.get("special") or MARKER.fullmatch(text):
            entries[i] = text, TokenType.CONTROL
        elif byte_level or SPACE not in text or i not in entries:  # Gemma's runs of ▁ are ordinary pieces
            entries[i] = text, TokenType.USER_DEFINED
    tokens, types = zip(
        *(entries.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(size)), strict=True
    )
    merges = [
        merge if isinstance(merge, str) else " ".join(merge) for merge in model.items("merges", str, list)
    ]
    if not merges:
        raise LlamalabError(f"{spec.file} has no merges.")
    keys: dict[str, Any] = {"ggml.tokens": list(tokens), "ggml.token_type": list(map(int, types))}
    if byte_level:
        keys["ggml.merges"] = merges
    else:
        keys |= {"ggml.scores": _scores(tokens, merges), "llamalab.merges": merges}
    for option in OPTIONS:
        if ids := sorted(i for i, token in added.items() if token.get(option)):
            keys[f"llamalab.{option}_token_ids"] = ids
    return keys


def _scores(tokens: tuple[str, ...], merges: list[str]) -> list[float]:
    """llama.cpp merges by score, so a token scores higher the earlier the first merge that makes it."""
    first_rank: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        first_rank.setdefault(merge.replace(" ", ""), rank)
    return [-float(first_rank.get(token, len(merges))) for token in tokens]


def _special_ids(tokens: list[str], by_text: list[Metadata], by_id: list[Metadata]) -> dict[str, Any]:
    ids = {token: i for i, token in enumerate(tokens)}
    keys: dict[str, Any] = {}
    for role, name in ROLES.items():
        texts = [file.get(f"{role}_token") for file in by_text]
        found = [ids.get(text["content"] if isinstance(text, dict) else text) for text in texts]
        for file in by_id:
            value = file.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        valid = list(dict.fromkeys(i for i in found if type(i) is int and 0 <= i < len(tokens)))
        # A checkpoint may list several ends. llama.cpp has three keys for them, and Ollama has a list.
        names = ("eos", "eot", "eom") if role == "eos" else (name,)
        keys |= {f"ggml.{key}_token_id": i for key, i in zip(names, valid, strict=False)}
        if role == "eos" and len(valid) > 1:
            keys["ggml.eos_token_ids"] = valid
    return keys


def _added_ends(spec: Metadata) -> Metadata:
    """The `bos_token` and `eos_token` that the post-processor puts around a text, if it puts any.

    transformers goes by this alone, whatever `add_bos_token` in tokenizer_config.json says.
    """
    processors = steps(spec.section("post_processor"), "processors")
    layouts = [step["single"] for step in processors if step["type"] == "TemplateProcessing"]
    pieces = [piece.get("SpecialToken", {}).get("id") for piece in layouts[0]] if layouts else [None]
    if pieces.index(None) > 1 or pieces[::-1].index(None) > 1:
        raise LlamalabError(
            f"{spec.file} puts more than one token at an end of a text, which is not supported."
        )
    return Metadata({"bos_token": pieces[0], "eos_token": pieces[-1]}, spec.file)


def _sampling_keys(generation: Metadata) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for setting, name in SAMPLING.items():
        if setting in generation and setting in WHOLE_SETTINGS:
            value = generation.real(setting, least=-1, most=2**31 - 1)
            keys[f"general.sampling.{name}"] = GGUFValue(int(value), GGUFValueType.INT32)
        elif setting in generation:
            keys[f"general.sampling.{name}"] = generation.real(setting)
    return keys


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
    keys = {"chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"chat_template.{name}": source for name, source in named.items()}
    return keys | ({"chat_templates": list(named)} if named else {})
