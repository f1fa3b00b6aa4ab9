"""Find one of the course's fixed diagrams by its name, and draw it."""

import importlib
import pkgutil

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llamalab._errors import LlamalabError, brief
from llamalab.course import diagrams
from llamalab.course.diagrams.registry import DIAGRAMS
from llamalab.drawing.sketch import Sketch


def diagram_names() -> list[str]:
    for module in pkgutil.iter_modules(diagrams.__path__):
        importlib.import_module(f"{diagrams.__name__}.{module.name}")  # which registers its diagrams
    return sorted(DIAGRAMS)


def diagram(name: str, *, ax: Axes | None = None) -> Figure:
    """One of the course's diagrams of a mechanism, such as "kv-cache"."""
    names = diagram_names()
    if not isinstance(name, str) or name not in names:
        raise LlamalabError(f"There is no diagram called {brief(name)}. Choose from: {', '.join(names)}.")
    draw, width, height = DIAGRAMS[name]
    sketch = Sketch(width, height, ax)
    draw(sketch)
    return sketch.figure
