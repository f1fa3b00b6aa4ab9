"""Change a file's metadata. llama.cpp refuses a key of the wrong type, so each gets its standard one."""

import json
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gguf import GGUFValue, GGUFValueType

from llamalab._errors import LlamalabError, brief
from llamalab.files.header import SCALARS
from llamalab.files.standard_keys import standard_type

FLOATS = (GGUFValueType.FLOAT32, GGUFValueType.FLOAT64)
# For a key that nobody knows, the first of these that holds its value.
GUESSES = [
    GGUFValueType[name] for name in ("STRING", "BOOL", "UINT32", "INT32", "INT64", "UINT64", "FLOAT32")
]


class Spelt(str):
    """A value from the command line. Its key's type says whether "1" is text or a number."""


def describes_layout(key: str) -> bool:
    """Such a key is true of one file's bytes, and not of the model."""
    return key.startswith("split.") or key == "general.alignment"


def checked_changes(changes: Any) -> dict[str, Any]:
    if changes is None:
        return {}
    if not isinstance(changes, Mapping):
        raise LlamalabError(
            f'metadata must be a dict, like {{"general.name": "Mine"}}, not {brief(changes)}.'
        )
    for key, value in changes.items():
        if not isinstance(key, str) or not key:
            raise LlamalabError(f"A key of metadata must be text, like general.name, not {brief(key)}.")
        if describes_layout(key) and value is not None:
            raise LlamalabError(
                f"{brief(key)} cannot be set: one whole file is written, aligned to 32 bytes."
            )
    return {key: _plain(value) for key, value in changes.items()}


def with_changes(metadata: Mapping[str, GGUFValue], changes: Mapping[str, Any]) -> dict[str, GGUFValue]:
    """None removes a key."""
    result = dict(metadata)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif like := _type_for(key, value, metadata.get(key)):
            result[key] = _typed_like(key, value, like)
        else:
            result[key] = _guessed(key, value)
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _parsed(value: Any) -> Any:
    if not isinstance(value, Spelt):
        return value
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return str(value)


def _holds(kind: GGUFValueType, value: Any) -> bool:
    if kind not in SCALARS:
        return kind == GGUFValueType.STRING and isinstance(value, str)
    if isinstance(value, bool) != (kind == GGUFValueType.BOOL) or not isinstance(value, int | float):
        return False
    with suppress(struct.error, OverflowError):  # it is out of range, or not whole
        struct.pack("<" + SCALARS[kind], value)
        return True
    return False


def _typed_like(key: str, value: Any, like: GGUFValue) -> GGUFValue:
    is_list = like.type == GGUFValueType.ARRAY
    kind = like.sub_type if is_list else like.type
    kind = GGUFValueType.get_type(like.value[0]) if kind is None else kind
    value = value if like.type == GGUFValueType.STRING else _parsed(value)
    items = value if is_list and isinstance(value, list) else [value]
    if kind not in FLOATS:  # 8e3 is a fine length
        items = [int(item) if isinstance(item, float) and item.is_integer() else item for item in items]
    if is_list != isinstance(value, list) or not items or not all(_holds(kind, item) for item in items):
        wanted = f"a list of one or more {kind.name}" if is_list else kind.name
        raise LlamalabError(f"The type of {brief(key)} is {wanted}, which cannot hold {brief(value)}.")
    return GGUFValue(items, like.type, kind) if is_list else GGUFValue(items[0], kind)


def _guessed(key: str, value: Any) -> GGUFValue:
    value = _parsed(value)
    is_list = isinstance(value, list)
    items = value if is_list else [value]
    for kind in GUESSES:
        is_usual = not (is_list and kind == GGUFValueType.UINT32)  # llama.cpp's lists are of INT32
        if items and is_usual and all(_holds(kind, item) for item in items):
            return GGUFValue(value, GGUFValueType.ARRAY, kind) if is_list else GGUFValue(value, kind)
    raise LlamalabError(
        f"{brief(key)} cannot be {brief(value)}. A value is text, true or false, a number that fits in "
        "float32 or in 64 bits, or a list of one or more of the same kind."
    )


def _type_for(key: str, value: Any, old: GGUFValue | None) -> GGUFValue | None:
    """A value of the type that the key should have: a scaling factor of 4 has to be a float."""
    kind = standard_type(key)
    if kind is None or kind == GGUFValueType.ARRAY:
        return old
    if old and old.type == GGUFValueType.ARRAY:  # it has one value for each block
        return old
    is_for_each_block = kind in SCALARS and isinstance(_parsed(value), list)
    return None if is_for_each_block and not old else GGUFValue(None, kind)
