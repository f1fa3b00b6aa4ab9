"""Low-rank adapters (LoRA). A fine-tune leaves a matrix `W` as it is, and learns two thin ones beside it.

The layer then computes `x @ W.T + x @ A.T @ B.T`, where A is (rank, inputs) and B is (outputs, rank). So `W`
can stay quantised, in its file: see `Pass.linear`. Merging writes `W + B @ A` in its place.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llamalab._errors import LlamalabError, about, brief
from llamalab.backends.operations import Value
from llamalab.files.blocks import Array
from llamalab.files.copying import rows_of
from llamalab.files.tensor import Tensor, from_array
from llamalab.model.config import Config
from llamalab.model.families import tensor_shapes
from llamalab.model.reading import WeightLocation, read_arrays, unstacked
from llamalab.model.weights import LowRank, Weights, adapters_of, by_name, is_linear

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
CACHE_LINE = 64  # bytes


class Adapter(NamedTuple):
    """An adapter as it was read, with GGUF's names and GGUF's order of rows."""

    source: str  # for errors
    updates: dict[str, LowRank]  # of float32 arrays. B includes the adapter's own scaling
    whole: dict[str, Array]  # weights that were trained in full, and that replace the model's
    unties_output: bool = False  # whether a tied embedding table and output matrix are replaced separately


AdapterReader = Callable[[Any, Config], Adapter]


def adapted(weights: Weights, config: Config, adapter: Adapter, scale: float) -> Weights:
    """These weights with the adapter beside them. They share every tensor that it does not replace."""
    named, updates, whole = dict(by_name(weights)), dict(adapters_of(weights)), dict(adapter.whole)
    with about(f"{adapter.source} does not fit {config.name}"):
        new_updates = _by_matrix(adapter.updates, config)
        if adapter.unties_output:
            named.setdefault(OUTPUT, named[EMBEDDING])
        elif OUTPUT in whole and OUTPUT not in named:
            whole.setdefault(EMBEDDING, whole.pop(OUTPUT))
        named = read_arrays(whole, config, named)

    pairs = {}
    for name, (a, b) in new_updates.items():
        b = np.float32(scale) * b
        if name.endswith("_embd.weight"):
            # A table is looked up, not multiplied, so the update goes into a copy of it.
            if name == EMBEDDING:
                named.setdefault(OUTPUT, named[EMBEDDING])
            named[name] = from_array(name, named[name].to_float32() + b @ a)
            continue
        if name in updates:  # two adapters on one matrix are one adapter with both their ranks
            a = np.vstack([updates[name].a.to_float32(), a])
            b = np.hstack([updates[name].b.to_float32(), b])
        pairs[name] = LowRank(a, b)
    return Weights(named, updates | _packed(pairs))


def _packed(pairs: Mapping[str, LowRank]) -> dict[str, LowRank]:
    """Tensors that lie together in one array. Hundreds of small arrays would be slower to read."""
    memory = np.empty(sum(a.size + b.size for a, b in pairs.values()) + CACHE_LINE // 4, np.float32)
    free = memory[-memory.ctypes.data % CACHE_LINE // 4 :]

    def tensor(name: str, values: Array) -> Tensor:
        nonlocal free
        place, free = free[: values.size].reshape(values.shape), free[values.size :]
        place[...] = values
        return from_array(name, place)

    return {
        name: LowRank(tensor(f"{name}.lora_a", a), tensor(f"{name}.lora_b", b))
        for name, (a, b) in pairs.items()
    }


def _by_matrix(updates: Mapping[str, LowRank], config: Config) -> dict[str, LowRank]:
    """Check each update against its matrix. One for a stack, such as q, k and v together, is cut up."""
    shapes = tensor_shapes(config, tied=False)
    stored = {name: WeightLocation(name, (len(b), a.shape[1])) for name, (a, b) in updates.items()}
    result = {}
    for name, place in unstacked(stored, shapes).items():
        if not (name in shapes and (is_linear(name, shapes[name]) or name.endswith("_embd.weight"))):
            raise LlamalabError(f"it adapts {brief(name)}, and the model has no such matrix.")
        if place.shape != shapes[name]:
            raise other_shape(name, place.shape, shapes[name])
        (a, b), first_row = updates[place.tensor], place.first_row or 0
        result[name] = LowRank(a, b[first_row : first_row + place.shape[0]])
    return result


def other_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> LlamalabError:
    return LlamalabError(
        f"it is for a {name} of the shape {shape}, and the model's is {wanted}. "
        "Load the base model that the adapter was trained on."
    )


@dataclass(frozen=True)
class Merged:
    """`W + B @ A`. It is computed a few rows at a time while a file is written, so it needs little memory."""

    base: Tensor
    update: LowRank
    shape: tuple[int, ...]  # as the file has it: a matrix of one row may be stored as a vector
    type: str = "F32"

    def rows(self, start: int, stop: int) -> Array:
        a, b = self.update
        if self.shape != self.base.shape:
            whole = self.base.to_float32() + b.to_float32() @ a.to_float32()
            return whole.reshape(self.shape)[start:stop]
        return rows_of(self.base, start, stop) + rows_of(b, start, stop) @ a.to_float32()


def merged(weights: Weights) -> dict[str, Value]:
    """Every weight by its GGUF name, with the adapters in the matrices that they belong to."""
    named = dict(by_name(weights))
    for name, update in adapters_of(weights).items():
        base = named.get(name, named[EMBEDDING])  # a tied output matrix becomes a tensor of its own
        named[name] = Merged(base, update, base.shape)
    return named
