"""Where a model's tensors live, and what travels between the host and a GPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from llamalab._display import html_table, size_text
from llamalab.backends.contract import Backend
from llamalab.model.cache import storage_shape
from llamalab.model.config import Config
from llamalab.model.weights import Weights, distinct


class Place(NamedTuple):
    memory: str  # "host", or the name of the GPU
    shape: tuple[int, ...]
    type: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class Placement:
    """Made by `model.placement()`."""

    memory: str
    tensors: dict[str, Place]  # "cache", "rope.cos", "rope.sin", and each weight by its GGUF name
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


def find_placement(config: Config, placed: Weights, backend: Backend) -> Placement:
    def floats(memory: str, shape: tuple[int, ...]) -> Place:
        return Place(memory, shape, "F32", 4 * math.prod(shape))

    pairs = config.rotated_size // 2
    tensors = {"cache": floats(backend.memory, storage_shape(config))}
    tensors |= dict.fromkeys(("rope.cos", "rope.sin"), floats("host", (config.context, pairs)))
    for name, weight in distinct(placed).items():
        tensors[name] = Place(backend.memory, weight.shape, *backend.describe(weight))
    return Placement(backend.memory, tensors, *backend.bus_bytes(pairs), backend.why_not_gpu)
