"""Two traces side by side, one step and one token at a time."""

from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets
import numpy as np
from matplotlib.ticker import MaxNLocator

from llamalab._display import printable
from llamalab.measure.divergence import TOLERANCE, Activations, compare_traces
from llamalab.plots.divergence import DistanceMaps, place_to_look
from llamalab.plots.style import COLORS, subplots
from llamalab.widgets.base import Panel, Picture, as_text, row

TOLERANCES = [1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
MOST_POINTS = 2048  # of a longer row, only the largest and smallest of each stretch are drawn


class TraceComparison(Panel):
    """Opens at the first place where `suspect` parts from `healthy`. They are as in `compare_traces`."""

    def __init__(self, healthy: Activations, suspect: Activations, *, tolerance: float = TOLERANCE) -> None:
        self._comparison = comparison = compare_traces(healthy, suspect, tolerance=tolerance)
        figure, (left, right) = subplots(1, 2, size=(7.8, 3.4))
        self._maps, self._overview = DistanceMaps(left, right, comparison), Picture(figure)
        figure, self._axes = subplots(1, 2, size=(7.8, 2.3))
        self._close_up = Picture(figure)
        self._lines = [
            *self._axes[0].plot([], [], color=COLORS["sky"], lw=2.2, label="healthy"),
            *self._axes[0].plot([], [], color="black", lw=0.6, label="suspect"),
            *self._axes[1].plot([], [], color=COLORS["red"], lw=0.8),
        ]
        self._axes[0].legend(loc="lower right", bbox_to_anchor=(1, 0.96), ncols=2, frameon=False, fontsize=9)
        for ax, label in zip(self._axes, ["value", "suspect − healthy"], strict=True):
            ax.set(xlabel="index in this token's row", ylabel=label)
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            ax.ticklabel_format(axis="y", scilimits=(-2, 5))

        name, token = place_to_look(comparison)
        half: dict[str, Any] = dict(layout={"width": "365px"})
        self._name = ipywidgets.SelectionSlider(
            options=[(printable(each), each) for each in comparison.distances], value=name,
            description="step", readout=False, **half,
        )  # fmt: skip
        self._token = ipywidgets.IntSlider(
            token, min=0, max=self._maps.tokens - 1, description="token", **half
        )
        self._tolerance = ipywidgets.SelectionSlider(
            options=[(f"{each:.0e}", each) for each in sorted({*TOLERANCES, comparison.tolerance})],
            value=comparison.tolerance, description="tolerance", **half,
        )  # fmt: skip
        self._back = ipywidgets.Button(description="Go to the first divergence", layout={"width": "200px"})
        self._verdict, self._caption = ipywidgets.HTML(), ipywidgets.HTML()
        self._drawn_stage: list[str] = []
        controls = row(self._name, self._token, self._tolerance, self._back)
        for part in (controls, self._verdict, self._caption):
            part.layout.max_width = "750px"
        super().__init__(self._verdict, controls, self._overview, self._caption, self._close_up)
        self._watch([self._name, self._token, self._tolerance], self._update)
        self._back.on_click(self._guarded(self._go_back))

    def _go_back(self) -> None:
        self._name.value, self._token.value = place_to_look(self._comparison)

    def _update(self) -> None:
        name, token = self._name.value, self._token.value
        self._comparison = comparison = replace(self._comparison, tolerance=self._tolerance.value)
        self._verdict.value, self._back.disabled = comparison._repr_html_(), comparison.first is None
        self._maps.show(comparison.tolerance, name, token)
        stage = next(names for names in self._maps.stages.values() if name in names)
        self._overview.redraw(layout=len(stage) != len(self._drawn_stage))
        self._drawn_stage = stage

        healthy, suspect = (
            rows[token].astype(float) if token < len(rows) else np.empty(0) for rows in comparison._rows[name]
        )
        with np.errstate(invalid="ignore"):
            gap = suspect - healthy if len(suspect) == len(healthy) else np.empty(0)
        for line, values in zip(self._lines, (healthy, suspect, gap), strict=True):
            line.set(data=_outline(values), marker="o" if len(values) == 1 else "")
        for ax in self._axes:
            ax.relim()
            ax.autoscale_view()
        self._close_up.redraw(layout=True)
        finding = comparison._finding(name, token) or "neither trace has this token"
        self._caption.value = as_text(f"<b>{escape(printable(name))}, token {token}</b>: {escape(finding)}.")


def _outline(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices and values that draw the same line as all of `values`."""
    values = np.where(np.isfinite(values), values, np.nan)
    if len(values) <= MOST_POINTS:
        return np.arange(len(values)), values
    starts = np.linspace(0, len(values), MOST_POINTS // 4, endpoint=False).astype(int)
    ends = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    return starts.repeat(2), ends.ravel()
