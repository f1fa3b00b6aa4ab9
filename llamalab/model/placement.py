"""Where a model's tensors live, and what travels between the host and a GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llamalab._display import html_table, size_text
from llamalab.model.engine import Engine
from llamalab.model.weights import with_adapter_matrices


class Place(NamedTuple):
    memory: str  # "host", or the name of the GPU
    shape: tuple[int, ...]
    type: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class Placement:
    """Made by `model.placement()`."""

    memory: str
    tensors: dict[str, Place]  # "cache", any recurrent "state", "rope.cos", "rope.sin", and each weight
    bytes_to_gpu: int  # for each token of a reply
    bytes_from_gpu: int
    why_not_gpu: str  # empty, unless backend="auto" chose the CPU

    def _summary(self) -> str:
        nbytes = sum(place.nbytes for place in self.tensors.values() if place.memory == self.memory)
        bus = f"each token sends {self.bytes_to_gpu} bytes there and {self.bytes_from_gpu} back"
        summary = (
            f"{size_text(nbytes)} on the {self.memory}; {bus if self.bytes_to_gpu else 'no GPU is used'}."
        )
        return f"{summary} {self.why_not_gpu}".strip()

    def __repr__(self) -> str:
        return f"<Placement {self._summary()}>"

    def _repr_html_(self) -> str:
        rows = [(name, *place[:3], size_text(place.nbytes)) for name, place in self.tensors.items()]
        return html_table(self._summary(), rows, ("tensor", "memory", "shape", "type", "size"))


def find_placement(engine: Engine) -> Placement:
    backend, layout, context = engine.backend, engine.layout, engine.config.context
    tensors = {}
    if stores := layout.stores(per_slot=True):
        kv_heads, head_size = stores[0].shape
        shape, kind = (len(stores) // 2, 2, kv_heads, context, head_size), engine.config.cache_type.upper()
        tensors["cache"] = Place(backend.memory, shape, kind, layout.bytes_per_slot * context)
    if layout.state_bytes:
        tensors["state"] = Place(backend.memory, (layout.state_bytes // 4,), "F32", layout.state_bytes)
    inputs = engine.inputs(np.zeros(1, np.int64), np.zeros(1, np.int64))
    for name, row in inputs.items():
        if name.endswith((".cos", ".sin")):
            tensors[name] = Place("host", (context, row.size), "F32", context * row.nbytes)
    for name, weight in with_adapter_matrices(engine.weights).items():
        tensors[name] = Place(backend.memory, weight.shape, *backend.describe(weight))
    return Placement(backend.memory, tensors, *backend.bus_bytes(inputs), backend.why_not_gpu)
