"""Find a model's weights in a file, or among a user's arrays, and check them against its family's list."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamalab._display import size_text
from llamalab._errors import LlamalabError, about, brief, warn
from llamalab._memory import require_memory
from llamalab.backends.operations import Value
from llamalab.files.blocks import DECODERS
from llamalab.files.reader import GGUFFile
from llamalab.files.tensor import Tensor, expanded, from_array, slice_rows
from llamalab.model.config import Config
from llamalab.model.families import tensor_shapes
from llamalab.model.weights import STACKS, Shapes, is_linear, is_matrix
from llamalab.rope.from_gguf import FACTOR_TENSORS

BUNDLED = {"vision": ("v.", "mm."), "draft": ("mtp.",)}  # other models that come in the same file


def read_weights(file: GGUFFile, config: Config) -> dict[str, Value]:
    """Find every weight, still in the file, and refuse a file with tensors missing or left over."""
    name, allowed = file.path.name, _with_biases(tensor_shapes(config, tied=False))
    tensors = {
        _usual_name(key): tensor
        for key, tensor in _without_bundled(file, config).items()
        if key not in FACTOR_TENSORS
    }
    with about(name):
        tensors = _unstacked(tensors, allowed)
    for key, shape in tensor_shapes(config, tied=True).items():
        if key not in tensors:
            raise LlamalabError(f"{name} lacks the tensor {key}.")
        _check_shape(f"{key} in {name}", tensors[key].shape, shape)
    if unused := [key for key in tensors if key not in allowed]:
        raise LlamalabError(
            f"{name} has tensors that a {config.architecture} model has no use for: "
            f"{', '.join(map(brief, unused[:5]))}. Running without them would give wrong answers."
        )
    with about(name):
        return _as_weights(tensors, allowed)


def read_arrays(arrays: Any, config: Config, weights: Mapping[str, Value]) -> dict[str, Value]:
    """`weights`, with copies of a user's arrays in place of some."""
    if not isinstance(arrays, Mapping):
        example = '{"blk.3.ffn_down.weight": array}'
        raise LlamalabError(f"with_weights takes a dict, like {example}, not {brief(arrays)}.")
    allowed = _with_biases(tensor_shapes(config, tied=False))
    tensors = _unstacked({str(name): _as_tensor(name, array) for name, array in arrays.items()}, allowed)
    if unknown := [name for name in tensors if name not in allowed]:
        names = ", ".join(
            name for name in weights if name.startswith("blk.0.") or not name.startswith("blk.")
        )
        raise LlamalabError(f"There is no weight {brief(unknown[0])}. The names are like: {names}.")
    merged = {**weights, **_as_weights(tensors, allowed)}
    return {name: merged[name] for name in allowed if name in merged}


def _as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array if array.type in DECODERS else from_array(name, array.to_float32())
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
        raise LlamalabError(f"{brief(name)} must be a NumPy array of real numbers, not {brief(array)}.")
    return from_array(name, np.array(array, np.float32, order="C"))


def _with_biases(shapes: Shapes) -> Shapes:
    allowed = {}
    for name, shape in shapes.items():
        allowed[name] = shape
        if is_linear(name, shape):
            allowed[name.removesuffix("weight") + "bias"] = shape[:1]
    return allowed


def _as_weights(tensors: dict[str, Tensor], allowed: Shapes) -> dict[str, Value]:
    weights = {}
    for name, shape in allowed.items():
        if tensor := tensors.get(name):
            _check_shape(name, tensor.shape, shape)
            weights[name] = tensor if is_matrix(name, shape) else tensor.to_float32()
    return weights


def _check_shape(subject: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise LlamalabError(f"{subject} has the shape {shape}, but should have {wanted}.")


def _unstacked(tensors: dict[str, Tensor], allowed: Shapes) -> dict[str, Tensor]:
    """Cut each stack into its parts, which stay in place."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        parts = _stacked_names(name)
        is_whole = tensor.shape == allowed.get(name) or any(part in tensors for part in parts if part != name)
        if is_whole or not parts or not all(part in allowed for part in parts):
            continue
        heights = [allowed[part][0] for part in parts]
        if name not in allowed or tensor.shape[:1] == (sum(heights),):
            _check_shape(name, tensor.shape, (sum(heights), *allowed[parts[0]][1:]))
            del result[name]
            for index, part in enumerate(parts):
                whole = tensor if len(tensor.shape) > 1 else from_array(name, tensor.to_float32())
                result[part] = slice_rows(whole, sum(heights[:index]), sum(heights[: index + 1]))
    return result


def parts_of(name: str, shape: tuple[int, ...], weights: Mapping[str, Value]) -> list[str]:
    """The weights that a file's tensor holds, from top to bottom. A bundled model's holds none."""
    name = _usual_name(name)
    if name in weights and weights[name].shape == shape:
        return [name]
    return [part for part in _stacked_names(name) if part in weights]


def _usual_name(name: str) -> str:
    return re.sub(r"\.ssm_dt$", ".ssm_dt.bias", name)  # Ollama leaves the suffix out


def _stacked_names(name: str) -> list[str]:
    match = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)", name)
    return [match[1] + part + match[3] for part in STACKS.get(match[2], ())] if match else []


def _without_bundled(file: GGUFFile, config: Config) -> dict[str, Tensor]:
    drafts = file.metadata.get(f"{config.architecture}.nextn_predict_layers", 0)
    draft_blocks = tuple(
        f"blk.{config.blocks + index}." for index in range(min(int(drafts), len(file.tensors)))
    )
    tensors, skipped = dict(file.tensors), []
    for kind, prefixes in (BUNDLED | {"draft": BUNDLED["draft"] + draft_blocks}).items():
        if found := [tensors.pop(name) for name in file.tensors if name.startswith(prefixes)]:
            skipped.append(f"{len(found)} {kind} tensors ({size_text(sum(t.nbytes for t in found))})")
    if skipped:
        warn(f"{file.path.name} also holds {' and '.join(skipped)}, which are skipped. Text is not affected.")
    return tensors


def in_memory(weights: dict[str, Value], everything: bool, file: str) -> dict[str, Value]:
    """Expand matrices to F32: all of them, or only those in a format that no kernel reads."""
    kept = ("F32",) if everything else DECODERS
    chosen = {name: w for name, w in weights.items() if isinstance(w, Tensor) and w.type not in kept}
    nbytes = sum(4 * weight.size for weight in chosen.values())
    mapped = sum(weight.nbytes for name, weight in weights.items() if name not in chosen)
    advice = 'Load it with weights="native".' if everything else "Choose a smaller model, or a Q4_K_M file."
    require_memory(nbytes, f"{file}{', expanded to F32,' if chosen else ''}", advice, mapped)
    with about(file):
        result = weights | {name: expanded(weight) for name, weight in chosen.items()}
    if chosen and not everything:
        types = ", ".join(sorted({weight.type for weight in chosen.values()}))
        warn(f"{file} has {types} tensors, now expanded to F32, which take {size_text(nbytes)} of memory.")
    return result
