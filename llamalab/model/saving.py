"""A model as a GGUF file: its own file, with whatever has changed since it was loaded."""

import re
from collections import defaultdict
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
from llamalab.files.encoding import ENCODABLE
from llamalab.files.keys import checked_changes, with_changes
from llamalab.files.metadata import Metadata
from llamalab.files.reader import GGUFFile
from llamalab.files.tensor import BLOCKS, Tensor, from_array, row_ranges, stored_bytes, stored_rows
from llamalab.files.writer import Pending
from llamalab.model.adapters import Merged
from llamalab.model.config import Config, with_choices
from llamalab.model.engine import Engine
from llamalab.model.exporting import checked_dtype, export
from llamalab.model.families import config_from, family_of, read_config
from llamalab.model.key_changes import safe_changes
from llamalab.model.reading import find_weights
from llamalab.quantisation.grids import encode
from llamalab.rope.from_gguf import FACTOR_TENSORS
from llamalab.rope.schemes import stretched_context
from llamalab.rope.to_gguf import rope_to_gguf

# A changed tensor takes the first of these that keeps the edit, if its own type does not.
FINER_TYPES = ("Q8_0", "F16", "F32")
LARGEST_ROUNDING = 0.02  # the norm of the rounding error, as a share of the norm of the edit
OLD_SCALING = re.compile(r"rope\.(scale_linear|freq_scale|scaling\.(?!finetuned))")


def save(
    file: GGUFFile,
    engine: Engine,
    weights: Mapping[str, Value],
    path: Any,
    dtype: Any,
    metadata: Any,
    calibration: Any,
) -> Path:
    target, dtype, changes = (
        checked_target(path),
        checked_dtype(dtype, calibration),
        checked_changes(metadata),
    )
    if functions := [*engine.edits, *engine.replacements]:
        raise LlamalabError(
            f"This twin runs your functions ({', '.join(functions[:5])}), and a file holds only weights. "
            "Make the change with with_weights, or save the model that the twin came from."
        )
    protect(file.parts, target, "saving")
    contents = contents_of(file)
    rope_keys, rope_tensors = _rope_changes(file, engine.config)
    contents = contents._replace(metadata=with_changes(contents.metadata, rope_keys))
    for name, tensor in rope_tensors.items():
        contents.tensors.pop(name, None)
        contents.tensors.update({name: copy_of(tensor)} if tensor else {})
    changes = safe_changes(contents, changes, target.name)
    contents.tensors.update(_changed_tensors(file, engine.config, weights, choose_types=not dtype))
    return export(contents, target, dtype, changes, calibration)


# Weights


def _changed_tensors(
    file: GGUFFile, config: Config, weights: Mapping[str, Value], choose_types: bool
) -> Iterator[tuple[str, Pending]]:
    """By the file's names. Values are compared, since an expanded weight may still be the same."""
    left = {
        name: from_array(name, w.copy()) if isinstance(w, np.ndarray) else w for name, w in weights.items()
    }
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    places = find_weights(shapes, Metadata(file.metadata, file.path.name), config)
    held: dict[str, list[Value]] = defaultdict(list)  # the weights in each tensor, from top to bottom
    for name, place in sorted(places.items(), key=lambda item: item[1].first_row or 0):
        weight = left.pop(name)
        is_whole = place.first_row is None
        held[place.tensor].append(replace(weight, shape=shapes[place.tensor]) if is_whole else weight)

    for name, parts in held.items():
        if not _is_same(file.tensors[name], parts):
            yield name, _pending(file.tensors[name], parts, choose_types)
    if output := left.pop("output.weight", None):  # no longer tied
        embedding = replace(file.tensors["token_embd.weight"], name="output.weight")
        yield "output.weight", _pending(embedding, [output], choose_types)
    if left:
        names = ", ".join(list(left)[:3]) + (f" and {len(left) - 3} more" if len(left) > 3 else "")
        warn(f"{file.path.name} had no {names}. llama.cpp may refuse a file with a new bias.")
        yield from ((name, copy_of(bias)) for name, bias in left.items())


def _is_same(old: Tensor, parts: list[Value]) -> bool:
    if all(isinstance(part, Tensor) for part in parts):
        starts = old.data.ctypes.data + np.cumsum([0, *(part.nbytes for part in parts[:-1])])
        if [part.data.ctypes.data for part in parts] == starts.tolist():  # they still lie in the file
            return True
    return all(
        _same_rows(rows_of(old, *rows), _stacked(parts, *rows)).all() for rows in row_ranges(old.shape)
    )


def _same_rows(old: Array, new: Array) -> np.ndarray:
    return ((old == new) | (np.isnan(old) & np.isnan(new))).reshape(len(old), -1).all(axis=1)


def _stacked(parts: list[Value], start: int, stop: int) -> Array:
    """Some rows of the parts, each below the last."""
    rows = []
    for part in parts:
        if max(start, 0) < min(stop, part.shape[0]):
            read = part.rows if isinstance(part, Merged) else partial(rows_of, part)
            rows.append(read(max(start, 0), min(stop, part.shape[0])))
        start, stop = start - part.shape[0], stop - part.shape[0]
    return np.concatenate(rows)


def _pending(old: Tensor, parts: list[Value], choose_type: bool) -> Pending:
    """The tensor that takes the place of `old`."""
    pending = Pending(old.shape, partial(_stacked, parts), encoded=partial(_encoded, old, parts))
    types = {part.type for part in parts}
    if len(types) == 1 and types != {"F32"}:  # a tensor from another file keeps its bytes
        data = np.concatenate([part.data for part in parts]) if parts[1:] else parts[0].data
        return pending._replace(type=parts[0].type, original=replace(parts[0], shape=old.shape, data=data))
    return pending._replace(type=_type_that_keeps_edit(old, parts)) if choose_type else pending


def _type_that_keeps_edit(old: Tensor, parts: list[Value]) -> str:
    """Rounding to a coarse type would take most of a small edit's values back to where they were."""
    finer = [
        kind
        for kind in FINER_TYPES
        if old.shape[-1] % BLOCKS[kind][0] == 0 and stored_bytes(old.shape, kind) >= old.nbytes
    ]
    for kind in dict.fromkeys([old.type, *finer]):
        if kind != "F32" and kind in ENCODABLE and _keeps_edit(old, parts, kind):
            return kind
    return "F32"


def _keeps_edit(old: Tensor, parts: list[Value], kind: str) -> bool:
    edit = error = 0.0  # sums of squares
    for start, stop in row_ranges(old.shape):
        values = _stacked(parts, start, stop)
        try:
            data = _encoded_rows(old, values, start, kind)
        except LlamalabError:  # a value is too large for this type
            return False
        rounded = Tensor(old.name, values.shape, kind, 0, data.reshape(-1)).to_float32()
        with np.errstate(invalid="ignore", over="ignore"):
            edit += np.square(values - rows_of(old, start, stop), dtype=np.float64).sum()
            error += np.square(values - rounded, dtype=np.float64).sum()
    return error <= LARGEST_ROUNDING**2 * edit


def _encoded(old: Tensor, parts: list[Value], kind: str) -> Bytes:
    ranges = row_ranges(old.shape)
    return np.concatenate([_encoded_rows(old, _stacked(parts, *rows), rows[0], kind) for rows in ranges])


def _encoded_rows(old: Tensor, values: Array, start: int, kind: str) -> Bytes:
    """The rows that have not changed keep their bytes: rounding them a second time could move them."""
    stop = start + len(values)
    data = np.array(encode(old.name, values, kind)).reshape(len(values), -1)
    if kind == old.type:
        same = _same_rows(rows_of(old, start, stop), values)
        data[same] = stored_rows(old)[start:stop][same]
    return data


# RoPE


def _rope_changes(file: GGUFFile, config: Config) -> tuple[dict[str, Any], dict[str, Tensor | None]]:
    """The keys and tensors that record `load`'s rope_theta and rope_scaling. None removes one."""
    own = with_choices(read_config(file), config.context, config.cache_type, None, None)
    keys: dict[str, Any] = {}
    tensors: dict[str, Tensor | None] = {}
    if config.rope_theta != own.rope_theta:
        keys["rope.freq_base"] = config.rope_theta
    if config.rope_scaling != own.rope_scaling:
        stated = Metadata(file.metadata, file.path.name).under(config.architecture).by_name()
        keys = dict.fromkeys(filter(OLD_SCALING.match, stated))
        new_keys, arrays = _scaling_keys(own, config)
        keys |= new_keys
        tensors = dict.fromkeys(FACTOR_TENSORS)
        tensors |= {name: from_array(name, array.astype(np.float32)) for name, array in arrays.items()}
    keys = {f"{config.architecture}.{name}": value for name, value in keys.items()}
    if keys:
        _check_read_back(file, config, keys, tensors)
    return keys, tensors


def _scaling_keys(own: Config, config: Config) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """What records `config`'s scaling, in a file that had `own`'s."""
    scaling = config.rope_scaling
    settings = rope.Settings(config.head_size, config.rotated_size, config.rope_theta, scaling)
    keys, arrays = rope_to_gguf(settings, family_of(config).rope_tensors)
    unscaled_length = own.unscaled_context
    defaults = {
        "rope.scaling.type": "none",  # some files are scaled unless they say otherwise
        "rope.scaling.original_context_length": own.query_growth[1] if own.query_growth else unscaled_length,
        "context_length": stretched_context(scaling, unscaled_length) or own.trained_context,
    }
    return defaults | keys, arrays


def _check_read_back(
    file: GGUFFile, config: Config, keys: dict[str, Any], tensors: dict[str, Tensor | None]
) -> None:
    """Read the config that is about to be written, and refuse one that would not rotate as `config` does."""

    def rotation(config: Config) -> np.ndarray:
        frequencies = rope.frequencies(config.rotated_size, config.rope_theta, config.rope_scaling)
        return np.append(frequencies, config.rope_scaling.magnitude)

    values = {key: value for key, value in (file.metadata | keys).items() if value is not None}
    kept = {name: tensor for name, tensor in (file.tensors | tensors).items() if tensor}
    saved = config_from(Metadata(values, file.path.name), config.vocabulary, kept)
    saved = with_choices(saved, config.context, config.cache_type, None, None)
    same_blocks = (saved.query_growth, saved.by_block) == (config.query_growth, config.by_block)
    if not (same_blocks and np.allclose(rotation(saved), rotation(config), rtol=1e-5, atol=0)):
        raise LlamalabError(
            f"A {config.architecture} file cannot record the RoPE that this model was loaded with (theta "
            f"{config.rope_theta:g}, {type(config.rope_scaling).__name__}). Load it without rope_theta and "
            "rope_scaling, save that, and give them again when you load the new file."
        )
