"""Check the keys that a user sets or removes, before `convert` or `save` writes anything.

A change is refused if it would do nothing, as a misspelt key does, or if it would break a file that works.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gguf import GGUFValue

from llamalab._errors import LlamalabError, as_path, brief, warn
from llamalab._interrupts import uninterrupted
from llamalab.files.keys import describes_layout, with_changes
from llamalab.files.metadata import Metadata
from llamalab.files.standard_keys import ARCHITECTURES as GGUF_ARCHITECTURES
from llamalab.files.standard_keys import is_standard, nearest_key
from llamalab.files.tensor import Tensor
from llamalab.files.writer import Contents, stored_as
from llamalab.model.families import ARCHITECTURES, config_from, read_tokenizer
from llamalab.model.reading import find_weights
from llamalab.rope.from_gguf import FACTOR_TENSORS
from llamalab.rope.spellings import implied_keys
from llamalab.text.chat_templates import KEY as TEMPLATE_KEY

LARGEST_TEMPLATE_FILE = 2**20  # bytes


def safe_changes(contents: Contents, changes: Mapping[str, Any], file: str) -> dict[str, Any]:
    """The changes to write: templates are read from their files, and defaults that would move are stated."""
    if not changes:
        return {}
    changes = {key: _template(key, value) if _is_template(key) else value for key, value in changes.items()}
    before = as_metadata(contents.metadata, file)
    after = as_metadata(with_changes(contents.metadata, changes), file)
    for key, value in changes.items():
        if key not in before.values and not describes_layout(key):
            _check_new_key(key, value is None, before, str(after.get("general.architecture", "")))

    tensors = outlines(contents)
    changes = _moved_defaults(before, after, tensors) | changes
    after = as_metadata(with_changes(contents.metadata, changes), file)
    checks: list[Callable[[Metadata], object]] = [lambda metadata: _check_model(metadata, tensors)]
    if any(key.startswith("tokenizer.") for key in changes):
        checks.append(read_tokenizer)
        _check_token_ids(changes, after)
    for check in checks:
        if (problem := _problem(check, after)) and not _problem(check, before):
            keys = ", ".join(map(brief, changes))
            raise LlamalabError(f"Changing {keys} would break the model, so nothing was written. {problem}")
    return changes


def as_metadata(values: Mapping[str, GGUFValue], file: str) -> Metadata:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value

    return Metadata({key: plain(typed.value) for key, typed in values.items()}, file)


# Names


def _check_new_key(key: str, is_removed: bool, before: Metadata, architecture: str) -> None:
    """A key under a name of the user's own, such as mine.note, is theirs to choose."""
    prefix = key.partition(".")[0]
    is_another_models = (
        prefix != architecture and "." in key and prefix in {*GGUF_ARCHITECTURES, *ARCHITECTURES}
    )
    if not is_standard(key, architecture):
        # For a model that runs here every key is known, so an unknown one is certainly a mistake.
        is_mistake = is_another_models or (prefix == architecture and architecture in ARCHITECTURES)
        if nearest := nearest_key(key, architecture, before.values, loosely=is_mistake and not is_removed):
            raise LlamalabError(
                f"{brief(key)} is not a key of a {architecture} model, so changing it would have no effect. "
                f"Did you mean {brief(nearest)}?"
            )
    if is_removed:
        warn(f"There is no key {brief(key)} to remove.")


# Values


def _is_template(key: str) -> bool:
    return key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")


def _template(key: str, value: Any) -> Any:
    """The text of a chat template, which may be given as the path of its file."""
    if not isinstance(value, str | os.PathLike):
        return value
    label = brief(key)
    if isinstance(value, os.PathLike) or not _is_jinja(value):
        label = f"{brief(os.fspath(value), 200)}, the file for {key},"
        value = _read_template(value, label)
    with uninterrupted():  # Jinja is slow to import
        from llamalab.text.template import syntax_problem
    if problem := syntax_problem(value):
        raise LlamalabError(f"{label} is not a valid chat template: {problem}")
    return value


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_template(source: Any, label: str) -> str:
    advice = "Give the path of a Jinja template in UTF-8, or the template's own text."
    path = as_path(source)
    try:
        if not path.is_file() or path.stat().st_size > LARGEST_TEMPLATE_FILE:
            raise LlamalabError(f"{label} does not exist, or is too large for a template. {advice}")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LlamalabError(f"{label} cannot be read ({error}). {advice}") from None
    if not _is_jinja(text) or '"chat_template":' in text:  # the second is a tokenizer_config.json
        raise LlamalabError(f"{label} is not a Jinja template. {advice}")
    return text


def _check_token_ids(changes: Mapping[str, Any], after: Metadata) -> None:
    """A reader passes over a special token that is out of range, so setting one would have no effect."""
    count = len(after.items("tokenizer.ggml.tokens", str, default=[]))
    for key in changes:
        token = after.get(key)
        if key.endswith("_token_id") and isinstance(token, int) and 0 < count <= token:
            raise LlamalabError(f"{key} cannot be {token}: {after.file} has {count:,} tokens.")


# The whole model


def outlines(contents: Contents) -> dict[str, Tensor]:
    """What a config is read from: every tensor's shape, and the values of RoPE's factors."""
    tensors = {}
    for name, pending in contents.tensors.items():
        data = stored_as(name, pending, "F32") if name in FACTOR_TENSORS else np.empty(0, np.uint8)
        tensors[name] = Tensor(name, pending.shape, "F32", 0, data.reshape(-1).view(np.uint8))
    return tensors


def _moved_defaults(before: Metadata, after: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Ollama's Gemma 3 implies its scaling by its length, so a new length must not change the scaling."""
    architecture = before.get("general.architecture")
    if not isinstance(architecture, str) or after.get("general.architecture") != architecture:
        return {}
    now, keys = implied_keys(after, tensors), after.under(architecture)
    return {
        keys.prefix + name: value
        for name, value in implied_keys(before, tensors).items()
        if name not in keys and now.get(name) != value
    }


def _check_model(metadata: Metadata, tensors: Mapping[str, Tensor]) -> None:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    vocabulary = (shapes.get("token_embd.weight") or (0,))[0]
    find_weights(shapes, metadata, config_from(metadata, vocabulary, tensors))


def _problem(check: Callable[[Metadata], object], metadata: Metadata) -> LlamalabError | None:
    try:
        check(metadata)
    except LlamalabError as error:
        return error
    return None
