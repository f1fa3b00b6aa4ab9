"""Find a model's weights in a file, or among a user's arrays, and check them against its family's list."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from llamalab._display import size_text
from llamalab._errors import LlamalabError, about, brief, warn
from llamalab._memory import require_memory
from llamalab.backends.operations import Value
from llamalab.files.blocks import DECODERS
from llamalab.files.metadata import Metadata
from llamalab.files.reader import GGUFFile
from llamalab.files.tensor import Tensor, expanded, from_array, slice_rows
from llamalab.model.config import Config
from llamalab.model.families import tensor_shapes
from llamalab.model.weights import STACKS, Shapes, is_matrix, with_biases
from llamalab.rope.from_gguf import FACTOR_TENSORS

BUNDLED = {"vision": ("v.", "mm."), "draft": ("mtp.",)}  # other models that come in the same file


class WeightLocation(NamedTuple):
    """Where a weight is stored: a whole tensor, or some rows of a stack."""

    tensor: str
    shape: tuple[int, ...]
    first_row: int | None = None


def read_weights(file: GGUFFile, config: Config) -> dict[str, Value]:
    """Find every weight, still in the file."""
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    places = find_weights(shapes, Metadata(file.metadata, file.path.name), config)
    skipped = []
    for kind, names in _bundled(shapes, file.metadata, config).items():
        nbytes = sum(file.tensors[name].nbytes for name in names)
        skipped += [f"{len(names)} {kind} tensors ({size_text(nbytes)})"] if names else []
    if skipped:
        warn(f"{file.path.name} also holds {' and '.join(skipped)}, which are skipped. Text is not affected.")
    with about(file.path.name):
        return {name: _weight_at(name, place, file.tensors) for name, place in places.items()}


def find_weights(stored: Shapes, metadata: Metadata, config: Config) -> dict[str, WeightLocation]:
    """Each weight's place in a file. Refuses a file with tensors missing, left over or of the wrong shape."""
    file, allowed = metadata.file, with_biases(tensor_shapes(config, tied=False))
    skipped = set(FACTOR_TENSORS).union(*_bundled(stored, metadata.values, config).values())
    with about(file):
        places = _places({name: shape for name, shape in stored.items() if name not in skipped}, allowed)
    for name, shape in tensor_shapes(config, tied=True).items():
        if name not in places:
            raise LlamalabError(f"{file} lacks the tensor {name}.")
        _check_shape(f"{name} in {file}", places[name].shape, shape)
    if unused := [name for name in places if name not in allowed]:
        raise LlamalabError(
            f"{file} has tensors that a {config.architecture} model has no use for: "
            f"{', '.join(map(brief, unused[:5]))}. Running without them would give wrong answers."
        )
    with about(file):
        return _checked(places, allowed)


def read_arrays(arrays: Any, config: Config, weights: Mapping[str, Value]) -> dict[str, Value]:
    """`weights`, with copies of a user's arrays in place of some."""
    if not isinstance(arrays, Mapping):
        example = '{"blk.3.ffn_down.weight": array}'
        raise LlamalabError(f"with_weights takes a dict, like {example}, not {brief(arrays)}.")
    allowed = with_biases(tensor_shapes(config, tied=False))
    tensors = {str(name): _as_tensor(name, array) for name, array in arrays.items()}
    places = unstacked(
        {name: WeightLocation(name, tensor.shape) for name, tensor in tensors.items()}, allowed
    )
    if unknown := [name for name in places if name not in allowed]:
        names = ", ".join(
            name for name in weights if name.startswith("blk.0.") or not name.startswith("blk.")
        )
        raise LlamalabError(f"There is no weight {brief(unknown[0])}. The names are like: {names}.")
    new = {name: _weight_at(name, place, tensors) for name, place in _checked(places, allowed).items()}
    merged = {**weights, **new}
    return {name: merged[name] for name in allowed if name in merged}


def _as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array if array.type in DECODERS else from_array(name, array.to_float32())
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
        raise LlamalabError(f"{brief(name)} must be a NumPy array of real numbers, not {brief(array)}.")
    return from_array(name, np.array(array, np.float32, order="C"))


def _checked(places: dict[str, WeightLocation], allowed: Shapes) -> dict[str, WeightLocation]:
    """The same places, in the order of the family's list."""
    for name, place in places.items():
        _check_shape(name, place.shape, allowed[name])
    return {name: places[name] for name in allowed if name in places}


def _check_shape(subject: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise LlamalabError(f"{subject} has the shape {shape}, but should have {wanted}.")


def _weight_at(name: str, place: WeightLocation, tensors: Mapping[str, Tensor]) -> Value:
    """A matrix stays where it is, in its own type. Anything else becomes a float32 array."""
    tensor, start = tensors[place.tensor], place.first_row
    if is_matrix(name, place.shape):
        whole = tensor if start is None else slice_rows(tensor, start, start + place.shape[0])
        return whole if whole.shape == place.shape else replace(whole, shape=place.shape)
    values = tensor.to_float32()
    return values.reshape(place.shape) if start is None else values[start : start + place.shape[0]]


def _places(stored: Shapes, allowed: Shapes) -> dict[str, WeightLocation]:
    """The file's tensors by the names of the weights that they hold, however its converter stored them."""
    places: dict[str, WeightLocation] = {}
    for stored_name, shape in stored.items():
        name = _usual_name(stored_name, shape, allowed)
        if name in places:
            raise LlamalabError(f"{places[name].tensor} and {stored_name} both hold the weight {name}.")
        wanted = allowed.get(name, shape)
        has_extra_axis = shape == (1, *wanted) or wanted == (1, *shape)  # which llama.cpp cannot tell apart
        places[name] = WeightLocation(stored_name, wanted if has_extra_axis else shape)
    return unstacked(places, allowed)


def _usual_name(name: str, shape: tuple[int, ...], allowed: Shapes) -> str:
    if name.endswith(".ssm_dt"):  # Ollama leaves the suffix out
        return f"{name}.bias"
    # Ollama's converter gives each of Mixtral's up and down projections the other's name.
    for one, other in permutations(("ffn_up_exps", "ffn_down_exps")):
        swapped = name.replace(one, other)
        if shape != allowed.get(name) and shape == allowed.get(swapped):
            return swapped
    return name


def unstacked(places: dict[str, WeightLocation], allowed: Shapes) -> dict[str, WeightLocation]:
    """Replace each stack with its parts."""
    result = dict(places)
    for name, stack in places.items():
        parts = _stacked_names(name)
        is_whole = stack.shape == allowed.get(name) or any(part in places for part in parts if part != name)
        if is_whole or not parts or not all(part in allowed for part in parts):
            continue
        heights = [allowed[part][0] for part in parts]
        if name not in allowed or stack.shape[:1] == (sum(heights),):
            _check_shape(name, stack.shape, (sum(heights), *allowed[parts[0]][1:]))
            del result[name]
            for index, part in enumerate(parts):
                result[part] = WeightLocation(stack.tensor, allowed[part], first_row=sum(heights[:index]))
    return result


def _stacked_names(name: str) -> list[str]:
    match = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)", name)
    return [match[1] + part + match[3] for part in STACKS.get(match[2], ())] if match else []


def _bundled(stored: Shapes, metadata: Mapping[str, Any], config: Config) -> dict[str, list[str]]:
    """The tensors of other models in the same file, by the kind of model."""
    drafts = min(int(metadata.get(f"{config.architecture}.nextn_predict_layers", 0)), len(stored))
    draft_blocks = tuple(f"blk.{config.blocks + index}." for index in range(drafts))
    prefixes = BUNDLED | {"draft": BUNDLED["draft"] + draft_blocks}
    return {kind: [name for name in stored if name.startswith(start)] for kind, start in prefixes.items()}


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
