"""A dial for each RoPE pair, with a hand for a key and a hand for a later query."""

from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets
import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from llamalab._display import printable
from llamalab._errors import number, whole_number
from llamalab.plots.rope_curves import (
    THETAS,
    USUAL_CONTEXT,
    Curve,
    amount,
    curve_of,
    head_text,
    stretch_of,
    usual_schemes,
)
from llamalab.plots.style import COLORS, INK, png, subplots
from llamalab.widgets.base import Panel, Picture, as_text, row

COLUMNS, MOST_DIALS = 8, 64
RADIUS, ROW_HEIGHT = 0.36, 1.0  # in columns
BETWEEN, UNSEEN = "#CDE7F7", "#F0A878"
WIDE: dict[str, Any] = dict(
    style={"description_width": "110px"}, layout={"width": "700px", "max_width": "98%"}
)


class RopeDials(Panel):
    """How far each pair has turned for a key at `position`, and for a query `distance` tokens later.

    `model` is anything that `plots.rope_models` takes, by default the default model's preset.
    """

    def __init__(self, model: Any = None, *, position: int = 0, distance: int = 0) -> None:
        self._own = curve_of("smollm2-135m" if model is None else model)
        settings = self._own.settings
        self._trained = settings.trained_context or USUAL_CONTEXT
        for name, value in (("position", position), ("distance", distance)):
            number(name, whole_number(name, value), most=1e12)
        furthest = max(position, distance)
        ends = sorted({64, 1024, self._trained, 4 * self._trained, max(4 * self._trained, furthest)})
        end = next(end for end in ends if end >= furthest)
        self._position = ipywidgets.IntSlider(position, max=end, description="position", **WIDE)
        self._distance = ipywidgets.IntSlider(distance, max=end, description="distance", **WIDE)
        narrow = dict(style=WIDE["style"], layout={"width": "280px"})
        options = [(f"{end:,} tokens", end) for end in ends]
        self._end = ipywidgets.Dropdown(options=options, value=end, description="sliders go up to", **narrow)
        factor, original = stretch_of(settings)
        self._schemes = {"the model's own": settings.scaling} | {
            name if name == "none" else f"{name} ×{factor:g}": scheme
            for name, scheme in usual_schemes(factor, original).items()
        }
        self._scheme = ipywidgets.Dropdown(options=list(self._schemes), description="scaling", **narrow)
        thetas = [(amount(theta), theta) for theta in sorted({*THETAS, settings.theta})]
        self._theta = ipywidgets.SelectionSlider(
            options=thetas, value=settings.theta, description="theta", **WIDE
        )
        self._summary = ipywidgets.HTML()
        self._picture = self._blank_dials(settings.rotated_size // 2)
        super().__init__(
            self._position,
            self._distance,
            self._theta,
            row(self._end, self._scheme),
            self._picture,
            self._summary,
        )
        self._end.observe(self._guarded(self._resize), "value")
        self._watch([self._position, self._distance, self._theta, self._scheme], self._update)

    def _blank_dials(self, pairs: int) -> Picture:
        self._pairs = np.linspace(0, pairs - 1, min(pairs, MOST_DIALS)).round().astype(int)
        rows, columns = np.divmod(np.arange(len(self._pairs)), COLUMNS)
        self._centres = columns - 1j * ROW_HEIGHT * rows  # points in the plane, as complex numbers
        figure, ax = subplots(size=(7.5, 0.5 + 0.92 * (rows[-1] + 1)))
        ax.set(xlim=(-0.55, COLUMNS - 0.5), ylim=(-ROW_HEIGHT * rows[-1] - 0.6, 0.45), aspect="equal")
        ax.set_axis_off()
        self._between, self._unseen = (
            PolyCollection([], facecolors=c, linewidths=0) for c in (BETWEEN, UNSEEN)
        )
        rims = self._centres[:, None] + RADIUS * np.exp(1j * np.linspace(0, 2 * np.pi, 49))
        self._queries = LineCollection([], colors=INK, linewidths=1.3, capstyle="round", zorder=3)
        self._keys = LineCollection([], colors=COLORS["blue"], linewidths=3, capstyle="round", zorder=4)
        faces = LineCollection(_xy(rims), colors=COLORS["grey"], linewidths=0.8)
        for collection in (self._between, self._unseen, faces, self._queries, self._keys):
            ax.add_collection(collection, autolim=False)
        self._captions = [
            ax.text(
                centre.real, centre.imag - RADIUS - 0.04, "", ha="center", va="top", fontsize=8, color=INK
            )
            for centre in self._centres
        ]
        marks = {
            "key": Line2D([], [], color=COLORS["blue"], linewidth=3),
            "query": Line2D([], [], color=INK, linewidth=1.3),
            "angle between them": Patch(color=BETWEEN),
            "never met in training": Patch(color=UNSEEN),
            "below: pair · tokens per turn": Patch(visible=False),
        }
        figure.legend(
            marks.values(), marks.keys(), loc="outside upper center", ncols=5, frameon=False, fontsize=8.5,
            labelcolor=INK, handlelength=1.3, handletextpad=0.5, columnspacing=1.2,
        )  # fmt: skip
        return Picture(figure)

    def _resize(self) -> None:
        self._position.max = self._distance.max = self._end.value

    def _update(self) -> None:
        position, distance = self._position.value, self._distance.value
        curve = Curve(
            "",
            replace(self._own.settings, theta=self._theta.value, scaling=self._schemes[self._scheme.value]),
        )
        key, apart = position * curve.frequency, distance * curve.frequency
        # A pair that turned fully in training has met every angle. A slower one has met only this arc.
        met = self._trained * self._own.frequency
        is_new = (apart > met * (1 + 1e-9)) & (met < 2 * np.pi)
        shown = np.where(is_new, np.minimum(apart, 2 * np.pi), apart % (2 * np.pi))
        self._between.set_verts(self._sectors(key, key + shown))
        self._unseen.set_verts(self._sectors(key + np.where(is_new, met, shown), key + shown))
        self._keys.set_segments(self._hands(key, 0.72))
        self._queries.set_segments(self._hands(key + apart, 1))
        for caption, pair, length in zip(
            self._captions, self._pairs, curve.wavelength[self._pairs], strict=True
        ):
            caption.set_text(f"{pair} · {amount(length) if length < 1e6 else f'{length / 1e6:.3g}M'}")
        self._picture.redraw()
        text = (
            f"{printable(self._own.name)}: {head_text(self._own.settings)}, "
            f"trained on {self._trained:,} tokens. "
            f"The key is at {position:,} and the query at {position + distance:,}."
        )
        if is_new.any():
            text += f" {is_new.sum()} of {len(is_new)} pairs have opened wider than in training."
        if len(self._pairs) < len(is_new):
            text += f" {len(self._pairs)} of the {len(is_new)} pairs are shown."
        self._summary.value = as_text(escape(text), "max-width:720px")

    def _snapshot(self) -> bytes:
        return png(self._picture.figure)

    def _hands(self, angles: np.ndarray, length: float) -> Any:
        tips = self._centres + length * RADIUS * np.exp(1j * angles[self._pairs])
        return _xy(np.column_stack([self._centres, tips]))

    def _sectors(self, start: np.ndarray, stop: np.ndarray) -> Any:
        arcs = RADIUS * np.exp(1j * np.linspace(start[self._pairs], stop[self._pairs], 48, axis=1))
        return _xy(np.column_stack([self._centres, self._centres[:, None] + arcs]))


def _xy(points: np.ndarray) -> Any:
    return np.stack([points.real, points.imag], axis=-1)
