"""A model as a GGUF file: its own file, with whatever has changed since it was loaded."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llamalab import rope
from llamalab._errors import LlamalabError, warn
from llamalab.backends.operations import Value
from llamalab.files.blocks import Array, Bytes
from llamalab.files.copying import contents_of, copy_of, rows_of
from llamalab.files.disk import checked_target, protect
from llamalab.files.encoding import ENCODABLE, encode
from llamalab.files.keys import checked_changes
from llamalab.files.metadata import Metadata
from llamalab.files.reader import GGUFFile
from llamalab.files.tensor import Tensor, from_array, row_ranges, stored_rows
from llamalab.files.writer import Pending, checked_dtype, write
from llamalab.model.config import Config, with_choices
from llamalab.model.engine import Engine
from llamalab.model.families import config_from, family_of, read_config
from llamalab.model.reading import parts_of
from llamalab.rope.from_gguf import FACTOR_TENSORS
from llamalab.rope.to_gguf import rope_to_gguf

STAND_IN = "Q8_0"  # for a type that only llama.cpp can write. Its blocks of 32 divide those of all the others


def save(
    file: GGUFFile, engine: Engine, weights: Mapping[str, Value], path: Any, dtype: Any, metadata: Any
) -> Path:
    target, dtype, changes = checked_target(path), checked_dtype(dtype), checked_changes(metadata)
    if functions := [*engine.edits, *engine.replacements]:
        raise LlamalabError(
            f"This twin runs your functions ({', '.join(functions[:5])}), and a file holds only weights. "
            "Make the change with with_weights, or save the model that the twin came from."
        )
    protect(file.parts, target, "saving")
    contents = contents_of(file)
    rope_keys, rope_tensors = _rope_changes(file, engine.config)
    for name, tensor in rope_tensors.items():
        contents.tensors.pop(name, None)
        contents.tensors.update({name: copy_of(tensor)} if tensor else {})
    changed = dict(_changed_tensors(file, weights))
    stood_in = {name: t for name, t in changed.items() if t.type not in ENCODABLE and not t.original}
    if stood_in and not dtype:
        types = " and ".join(sorted({str(tensor.type) for tensor in stood_in.values()}))
        warn(
            f"Only llama.cpp can write {types}, so {_listed(list(stood_in))} will be {STAND_IN}, which is "
            "finer and larger. For the smaller type, save with dtype='f16' and run llama-quantize on that."
        )
    contents.tensors.update(changed | {name: t._replace(type=STAND_IN) for name, t in stood_in.items()})
    return write(contents, target, dtype, rope_keys | changes)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


# Weights


def _changed_tensors(file: GGUFFile, weights: Mapping[str, Value]) -> Iterator[tuple[str, Pending]]:
    """By the file's names. Values are compared, since an expanded weight may still be the same."""
    left = {name: w if isinstance(w, Tensor) else from_array(name, w.copy()) for name, w in weights.items()}
    for name, old in file.tensors.items():
        parts = [left.pop(part) for part in parts_of(name, old.shape, weights)]
        if parts and not _is_same(old, parts):
            yield name, _pending(old.type, parts, old)
    if output := left.pop("output.weight", None):  # no longer tied
        yield "output.weight", _pending(file.tensors["token_embd.weight"].type, [output])
    if left:
        warn(f"{file.path.name} had no {_listed(list(left))}. llama.cpp may refuse a file with a new bias.")
        yield from ((name, _pending("F32", [bias])) for name, bias in left.items())


def _is_same(old: Tensor, parts: list[Tensor]) -> bool:
    starts = old.data.ctypes.data + np.cumsum([0, *(part.nbytes for part in parts[:-1])])
    if [part.data.ctypes.data for part in parts] == starts.tolist():  # they still lie in the file
        return True
    return all(
        _same_rows(rows_of(old, *rows), _stacked(parts, *rows)).all() for rows in row_ranges(old.shape)
    )


def _same_rows(old: Array, new: Array) -> np.ndarray:
    return ((old == new) | (np.isnan(old) & np.isnan(new))).reshape(len(old), -1).all(axis=1)


def _stacked(parts: list[Tensor], start: int, stop: int) -> Array:
    """Some rows of the parts, each below the last."""
    rows = []
    for part in parts:
        if max(start, 0) < min(stop, part.shape[0]):
            rows.append(rows_of(part, max(start, 0), min(stop, part.shape[0])))
        start, stop = start - part.shape[0], stop - part.shape[0]
    return np.concatenate(rows)


def _pending(kind: str, parts: list[Tensor], old: Tensor | None = None) -> Pending:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    pending = Pending(shape, partial(_stacked, parts), type=kind)
    if all(part.type == kind for part in parts):  # such as a tensor from another file
        data = np.concatenate([part.data for part in parts]) if parts[1:] else parts[0].data
        return pending._replace(original=replace(parts[0], shape=shape, data=data))
    return pending._replace(encoded=partial(_patched, old, parts)) if old and kind in ENCODABLE else pending


def _patched(old: Tensor, parts: list[Tensor], kind: str) -> Bytes:
    """The rows that have not changed keep their bytes: rounding them a second time could move them."""
    chunks = []
    for start, stop in row_ranges(old.shape):
        values = _stacked(parts, start, stop)
        chunks.append(np.array(encode(old.name, values, kind)).reshape(stop - start, -1))
        if kind == old.type:
            same = _same_rows(rows_of(old, start, stop), values)
            chunks[-1][same] = stored_rows(old)[start:stop][same]
    return np.concatenate(chunks)


# RoPE


def _rope_changes(file: GGUFFile, config: Config) -> tuple[dict[str, Any], dict[str, Tensor | None]]:
    """The keys and tensors that record `load`'s rope_theta and rope_scaling. None removes one."""
    own = with_choices(read_config(file), config.context, config.cache_type, None, None)
    prefix, scaling = f"{config.architecture}.", config.rope_scaling
    keys: dict[str, Any] = (
        {} if config.rope_theta == own.rope_theta else {"rope.freq_base": config.rope_theta}
    )
    tensors: dict[str, Tensor | None] = {}
    if scaling != own.rope_scaling:
        stale = re.compile(rf"{prefix}rope\.(scale_linear|scaling\.(?!finetuned|original_context_length))")
        keys = {key.removeprefix(prefix): None for key in file.metadata if stale.match(key)}
        new_keys, arrays = rope_to_gguf(_recordable(config))
        keys |= new_keys
        tensors = dict.fromkeys(FACTOR_TENSORS)
        tensors |= {name: from_array(name, array.astype(np.float32)) for name, array in arrays.items()}
        if arrays.keys() - family_of(config).rope_tensors:
            raise _cannot_record(config)
    keys = {prefix + key: value for key, value in keys.items()}
    if keys:  # read back what is about to be written
        kept = {name: tensor for name, tensor in (file.tensors | tensors).items() if tensor}
        saved = config_from(Metadata(file.metadata | keys, file.path.name), config.vocabulary, kept)
        if not _turns_alike(with_choices(saved, config.context, config.cache_type, None, None), config):
            raise _cannot_record(config)
    return keys, tensors


def _recordable(config: Config) -> rope.Settings:
    size, theta, scaling = config.rotated_size, config.rope_theta, config.rope_scaling
    if isinstance(scaling, rope.DynamicNTK):
        raise _cannot_record(config)
    if isinstance(scaling, rope.NTK) and size > 2:  # it is only a larger theta
        theta, scaling = theta * scaling.factor ** (size / (size - 2)), rope.NoScaling()
    return rope.Settings(config.head_size, size, theta, scaling)


def _turns_alike(one: Config, other: Config) -> bool:
    def turns(config: Config) -> np.ndarray:
        frequencies = rope.frequencies(config.rotated_size, config.rope_theta, config.rope_scaling)
        return np.append(frequencies, config.rope_scaling.magnitude)

    alike = (one.query_growth, one.by_block) == (other.query_growth, other.by_block)
    return alike and np.allclose(turns(one), turns(other), rtol=1e-5, atol=0)


def _cannot_record(config: Config) -> LlamalabError:
    return LlamalabError(
        f"A {config.architecture} file cannot record the RoPE that this model was loaded with (theta "
        f"{config.rope_theta:g}, {type(config.rope_scaling).__name__}). Load it without rope_theta and "
        "rope_scaling, save that, and give them again when you load the new file."
    )
