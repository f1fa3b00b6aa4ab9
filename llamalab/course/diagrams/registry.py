"""The decorator that gives a diagram its name and size."""

from collections.abc import Callable
from typing import NamedTuple

from llamalab.drawing.sketch import Sketch

Draw = Callable[[Sketch], None]


class Diagram(NamedTuple):
    draw: Draw
    width: float  # in ems
    height: float


DIAGRAMS: dict[str, Diagram] = {}


def register(name: str, *, width: float, height: float) -> Callable[[Draw], Draw]:
    """Make a function the diagram `name`. It is given a Sketch of this size, in ems."""

    def enter(draw: Draw) -> Draw:
        if name in DIAGRAMS and DIAGRAMS[name].draw.__module__ != draw.__module__:
            raise ValueError(f"{DIAGRAMS[name].draw.__module__} already has a diagram called {name!r}.")
        DIAGRAMS[name] = Diagram(draw, width, height)
        return draw

    return enter
