"""The one look that every figure shares.

It is set on each figure and never in `rcParams`, and pyplot is not imported, so the user's own plots stay
as they were. The background is opaque: a saved picture cannot know which theme it will be read in.
"""

import io
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from llamalab._errors import LlamalabError, brief, number, whole_number

# Okabe and Ito's palette, whose colours stay apart under the common kinds of colour blindness.
COLORS = {
    "blue": "#0072B2",
    "orange": "#E69F00",
    "green": "#009E73",
    "red": "#D55E00",
    "purple": "#CC79A7",
    "sky": "#56B4E9",
    "grey": "#8C8C8C",
}
INK, FAINT, PAPER = "#222222", "#E3E3E3", "#FFFFFF"
SIZE = (7.5, 3.4)  # inches
DPI, SCREEN_DPI = 144, 96  # drawn finer than it is shown, to stay sharp on a dense screen


class NotebookFigure(Figure):
    """Shows itself as a cell's value. pyplot does not know of it, so it does not show a second time."""

    is_diagram = False  # then 256 colours are enough, and the picture takes half the room

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return png(self), {"width": screen_width(self)}


def scaled(size: float) -> float:
    """A size chosen for matplotlib's usual `font.size`, of 10 points, in step with the present one."""
    return size * rcParams["font.size"] / 10


def subplots(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = SIZE, **options: Any
) -> tuple[Figure, Any]:
    """Like `pyplot.subplots`, in the course's style. `size` is in inches. End a cell with the figure."""
    rows, columns = whole_number("rows", rows, 1), whole_number("columns", columns, 1)
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise LlamalabError(f"size must be a width and a height in inches, like {SIZE}, not {brief(size)}.")
    width, height = (number("Each side of size, in inches,", side, above=0, most=100) for side in size)
    figure = NotebookFigure(figsize=(width, height), dpi=DPI, facecolor=PAPER, layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.subplots(rows, columns, **options)
    for ax in figure.axes:
        dress(ax)
    return figure, axes


def panel(ax: Axes | None, size: tuple[float, float] = SIZE) -> tuple[Figure, Axes]:
    """Where a one-panel plot draws: on the caller's axes, left in the caller's style, or on new ones.

    A new figure grows with its text, so that nothing comes to overlap.
    """
    if ax is None:
        return subplots(size=(scaled(size[0]), scaled(size[1])))
    if not isinstance(ax, Axes):
        raise LlamalabError(f"ax must be one matplotlib Axes, not {brief(ax)}.")
    return ax.figure.figure, ax  # the second step leads out of a subfigure


def dress(ax: Axes) -> None:
    """Put axes into the style."""
    ax.set_facecolor(PAPER)
    ax.set_prop_cycle(color=list(COLORS.values()))
    ax.set_axisbelow(True)
    ax.tick_params(which="both", color=COLORS["grey"], labelcolor=INK, labelsize=scaled(9), grid_color=FAINT)
    for side, spine in ax.spines.items():
        spine.set(color=COLORS["grey"], visible=side not in ("top", "right"))
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label):
        text.set_color(INK)


def screen_width(figure: Figure) -> int:
    return round(figure.get_figwidth() * SCREEN_DPI)


def png(figure: Figure) -> bytes:
    """Draw the figure once (`savefig` draws it twice)."""
    canvas = figure.canvas if isinstance(figure.canvas, FigureCanvasAgg) else FigureCanvasAgg(figure)
    canvas.draw()
    stream = io.BytesIO()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    if getattr(figure, "is_diagram", False):
        image = image.quantize()
    image.save(stream, "png")
    return stream.getvalue()
