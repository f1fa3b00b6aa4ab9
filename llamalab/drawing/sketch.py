"""Boxes, arrows, grids of cells and labels: what every diagram is drawn with.

The unit is the em, the height of the text, and y grows downwards. A letter is about 0.6 wide. So a diagram
grows with matplotlib's `font.size`, and on axes that are too small for it, text and drawing shrink together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.colors import to_hex, to_rgb
from matplotlib.patches import FancyBboxPatch, Polygon, Rectangle
from matplotlib.text import Text

from llamalab.drawing.style import COLORS, INK, PAPER, NotebookFigure, panel

Point = tuple[float, float]
MUTED = "#5F5F5F"  # for notes: lighter than INK, and still easy to read
SMALL = 0.85  # the size of a note
LINE = 1.25  # from one line of text to the next


def tint(color: str, strength: float = 0.14) -> str:
    """A name in COLORS, or any colour, thinned with white. It is opaque, so it hides what lies behind."""
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(COLORS.get(color, color)))
    return to_hex((red, green, blue))


@dataclass(frozen=True)
class Box:
    """A rectangle, by its top left corner. The middles of its sides are where arrows start and end."""

    x: float
    y: float
    width: float
    height: float

    def at(self, across: float, down: float) -> Point:
        """The point at these fractions of the width and the height."""
        return self.x + across * self.width, self.y + down * self.height

    @property
    def center(self) -> Point:
        return self.at(0.5, 0.5)

    @property
    def left(self) -> Point:
        return self.at(0, 0.5)

    @property
    def right(self) -> Point:
        return self.at(1, 0.5)

    @property
    def top(self) -> Point:
        return self.at(0.5, 0)

    @property
    def bottom(self) -> Point:
        return self.at(0.5, 1)


@dataclass(frozen=True)
class Grid(Box):
    """A Box cut into cells. `grid[row, column]` is the Box of one."""

    rows: int
    columns: int

    def __getitem__(self, index: tuple[int, int]) -> Box:
        width, height = self.width / self.columns, self.height / self.rows
        row, column = range(self.rows)[index[0]], range(self.columns)[index[1]]
        return Box(self.x + column * width, self.y + row * height, width, height)


class _FittedText(Text):
    """Keeps its size, unless the axes give an em less room than that. That is known only when drawn."""

    def __init__(self, x: float, y: float, text: str, size: float, **style: Any) -> None:
        self._size, self._full = size, size * rcParams["font.size"]
        super().__init__(x, y, text, fontsize=self._full, in_layout=False, clip_on=False, **style)

    def draw(self, renderer: RendererBase) -> None:
        (start, _), (end, _) = self.get_transform().transform([(0, 0), (self._size, 0)])
        self.set_fontsize(min(self._full, (end - start) / np.asarray(renderer.points_to_pixels(1)).item()))
        super().draw(renderer)


class Sketch:
    """A sheet of `width` by `height` ems, on the caller's axes or on a new figure.

    A colour is a name in COLORS, or anything that matplotlib takes.
    """

    def __init__(self, width: float, height: float, ax: Axes | None = None) -> None:
        inches = 10 / 72  # an em at the usual font.size, from which `panel` scales
        self.figure, self.ax = panel(ax, size=((width + 1) * inches, (height + 1) * inches))
        if ax is None and isinstance(self.figure, NotebookFigure):
            self.figure.is_diagram = True
            self.figure.set_layout_engine("none")
            self.ax.set_position((0, 0, 1, 1))
        if self.ax.get_shared_x_axes().get_siblings(self.ax) != [self.ax]:  # shared axes: one scale for all
            width, height = max(width, self.ax.get_xlim()[1] - 0.5), max(height, self.ax.get_ylim()[0] - 0.5)
        self.ax.set(xlim=(-0.5, width + 0.5), ylim=(height + 0.5, -0.5), aspect="equal", anchor="N")
        self.ax.set_axis_off()
        self.ax.add_patch(Rectangle((-0.5, -0.5), width + 1, height + 1, fc=PAPER, lw=0, zorder=0))

    def label(
        self, x: float, y: float, text: str, *, size: float = 1, color: str = INK, code: bool = False,
        **style: Any,
    ) -> Text:  # fmt: skip
        """Text centred on a point. `style` is matplotlib's, such as `ha="left"` or `parse_math=True`."""
        style = {"ha": "center", "va": "center", "parse_math": False, "zorder": 4, **style}
        if code:
            style["family"] = "DejaVu Sans Mono"
        label = _FittedText(x, y, text, size, color=COLORS.get(color, color), **style)
        self.ax.add_artist(label)
        return label

    def note(self, x: float, y: float, text: str, **style: Any) -> Text:
        """A smaller, quieter label."""
        return self.label(x, y, text, **{"size": SMALL, "color": MUTED, **style})

    def box(
        self, x: float, y: float, width: float, height: float, title: str = "", note: str = "", *,
        color: str = "blue", strength: float = 0.14, **style: Any,
    ) -> Box:  # fmt: skip
        """A rounded box, with a bold title above a note. `style` is the outline's: `ls="--"`, `lw=2`."""
        style = {"fc": tint(color, strength), "ec": COLORS.get(color, color), "lw": 1, "zorder": 2, **style}
        corners = f"round,pad=0,rounding_size={min(0.5, width / 2, height / 2)}"
        self.ax.add_patch(FancyBboxPatch((x, y), width, height, corners, **style))
        box = Box(x, y, width, height)
        middle, level = box.center
        if title:
            self.label(middle, level - len(note.splitlines()) * LINE * SMALL / 2, title, weight="bold")
        if note:
            self.note(middle, level + len(title.splitlines()) * LINE / 2, note, color=INK)
        return box

    def line(self, *points: Point, color: str = INK, **style: Any) -> None:
        """Straight from each point to the next. `style` is matplotlib's: `ls=":"`, `lw=2`."""
        style = {"lw": 1.1, "zorder": 3, "solid_capstyle": "butt", **style}
        self.ax.plot(*zip(*points, strict=True), color=COLORS.get(color, color), **style)

    def arrow(
        self, *points: Point, label: str = "", color: str = INK, head: float = 0.6, **style: Any
    ) -> None:
        """A line with a head at its last point. `label` goes beside its longest stretch."""
        path = np.array(points, float)
        steps = np.diff(path, axis=0)
        lengths = np.hypot(*steps.T)
        back = steps[-1] / lengths[-1] * head
        base, side = path[-1] - back, 0.42 * back[::-1] * (1, -1)
        self.line(*points[:-1], tuple(base + 0.1 * back), color=color, **style)
        corners, order = [path[-1], base + side, base - side], style.get("zorder", 3)
        self.ax.add_patch(Polygon(corners, fc=COLORS.get(color, color), lw=0, zorder=order))
        if label:
            longest = lengths.argmax()
            (x, y), (across, down) = path[longest] + steps[longest] / 2, np.abs(steps[longest])
            if across >= down:
                self.note(x, y - 0.3, label, va="bottom")
            else:
                self.note(x + 0.5, y, label, ha="left")

    def cells(
        self, x: float, y: float, shape: tuple[int, int], *, cell: float | Point = 1.8, color: Any = "blue",
        strength: Any = 0.2, text: Any = "", rows: Sequence[str] = (), columns: Sequence[str] = (),
        title: str = "",
    ) -> Grid:  # fmt: skip
        """A grid of `shape` cells, each `cell` wide and high. `rows` and `columns` name them.

        `color`, `strength` (0 is white, 1 the full colour) and `text` broadcast to the shape.
        """
        width, height = cell if isinstance(cell, tuple) else (cell, cell)
        grid = Grid(x, y, shape[1] * width, shape[0] * height, *shape)
        colors, strengths, texts = (np.broadcast_to(each, shape) for each in (color, strength, text))
        for row, column in np.ndindex(shape):
            box, name = grid[row, column], str(colors[row, column])
            face = tint(name, float(strengths[row, column]))
            self.ax.add_patch(Rectangle((box.x, box.y), width, height, fc=face, ec=tint(name, 1), lw=0.5))
            if written := str(texts[row, column]):
                dark = np.dot(to_rgb(face), (0.3, 0.59, 0.11)) < 0.5
                self.note(*box.center, written, color=PAPER if dark else INK)
        for row, name in enumerate(rows):
            self.note(x - 0.4, grid[row, 0].center[1], name, ha="right")
        for column, name in enumerate(columns):
            self.note(grid[0, column].center[0], y - 0.25, name, va="bottom")
        if title:
            self.label(grid.top[0], y - (1.6 if len(columns) else 0.4), title, va="bottom", weight="bold")
        return grid
