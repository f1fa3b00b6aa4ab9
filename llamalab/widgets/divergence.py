"""Two traces side by side, one step and one token at a time."""

from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets
import numpy as np
from matplotlib.ticker import MaxNLocator

from llamalab._display import printable
from llamalab._errors import number
from llamalab.drawing.style import COLORS, subplots
from llamalab.measure.divergence import TOLERANCE, Activations, compare_traces
from llamalab.plots.divergence import DistanceMaps, by_token, place_to_look
from llamalab.widgets.base import Panel, Picture, as_text, row
from llamalab.widgets.controls import NumberSlider

TOLERANCES = [1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
MOST_POINTS = 2048  # of a longer row, only the largest and smallest of each stretch are drawn


class TraceComparison(Panel):
    """Opens at the first place where `suspect` parts from `healthy`. They are as in `compare_traces`."""

    def __init__(self, healthy: Activations, suspect: Activations, *, tolerance: float = TOLERANCE) -> None:
        self._comparison = comparison = compare_traces(
            by_token(healthy), by_token(suspect), tolerance=tolerance
        )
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
        self._marks = [  # a line cannot show these, and they may be the whole of the fault
            ax.plot([], [], "|", color=COLORS["red"], ms=16, mew=1.5, transform=ax.get_xaxis_transform())[0]
            for ax in self._axes
        ]
        self._marks_key = self._axes[1].legend(
            self._marks[1:], ["infinite or NaN in one trace"],
            loc="lower right", bbox_to_anchor=(1, 0.96), frameon=False, fontsize=9, markerscale=0.6,
        )  # fmt: skip
        for ax, label in zip(self._axes, ["value", "suspect − healthy"], strict=True):
            ax.set(xlabel="index in this token's row", ylabel=label)
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            ax.ticklabel_format(axis="y", scilimits=(-2, 5))

        look: dict[str, Any] = dict(style={"description_width": "110px"}, layout={"width": "359px"})
        self._stage = ipywidgets.SelectionSlider(options=list(self._maps.stages), description="block", **look)
        self._step = ipywidgets.SelectionSlider(options=[""], description="step", **look)
        self._token = ipywidgets.IntSlider(max=self._maps.tokens - 1, description="token", **look)
        self._tolerance = NumberSlider("tolerance", TOLERANCES, comparison.tolerance)
        self._moving = False  # while several controls are being set, for one redraw at the end
        self._back = ipywidgets.Button(description="Go to the first divergence", layout={"width": "200px"})
        self._verdict, self._caption = ipywidgets.HTML(), ipywidgets.HTML()
        self._drawn_stage: list[str] = []
        controls = row(self._stage, self._step, self._token, self._tolerance, self._back)
        for part in (controls, self._verdict, self._caption):
            part.layout.max_width = "750px"
        super().__init__(self._verdict, controls, self._overview, self._caption, self._close_up)
        self._move_to(*place_to_look(comparison))
        self._watch([self._stage, self._step, self._token, self._tolerance.box], self._update)
        self._back.on_click(self._redrawing(self._go_back))

    def _move_to(self, name: str, token: int) -> None:
        stage, names = next(item for item in self._maps.stages.items() if name in item[1])
        self._moving = True
        try:
            self._stage.value, self._token.value = stage, token
            with self._step.hold_sync():
                self._step.options = [(printable(each.removeprefix(f"blk.{stage}.")), each) for each in names]
                self._step.value = name
        finally:
            self._moving = False

    def _go_back(self) -> None:
        self._move_to(*place_to_look(self._comparison))
        self._update()

    def _update(self) -> None:
        if self._moving:
            return
        stage = self._maps.stages[self._stage.value]
        if self._step.value not in stage:  # another block: stay at the same step, if it has one
            same = f"blk.{self._stage.value}.{self._step.label}"
            self._move_to(same if same in stage else stage[0], self._token.value)
        name, token = self._step.value, self._token.value
        tolerance = number("The tolerance", self._tolerance.value, above=0)
        self._comparison = comparison = replace(self._comparison, tolerance=tolerance)
        self._verdict.value, self._back.disabled = comparison._repr_html_(), comparison.first is None
        self._maps.show(comparison.tolerance, name, token)
        self._overview.redraw(layout=len(stage) != len(self._drawn_stage))
        self._drawn_stage = stage

        healthy, suspect = (
            rows[token].astype(float) if token < len(rows) else np.empty(0) for rows in comparison._rows[name]
        )
        with np.errstate(invalid="ignore"):
            gap = suspect - healthy if len(suspect) == len(healthy) else np.empty(0)
        for line, values in zip(self._lines, (healthy, suspect, gap), strict=True):
            line.set(data=_outline(values), marker="o" if len(values) == 1 else "")
        odd = np.flatnonzero(~np.isfinite(gap) & (healthy != suspect)) if len(gap) else np.empty(0, int)
        odd = odd[:: 1 + len(odd) // MOST_POINTS]
        self._marks_key.set_visible(len(odd) > 0)
        for ax, marks in zip(self._axes, self._marks, strict=True):
            marks.set_data(odd, np.full(len(odd), 0.06))
            ax.relim()
            ax.autoscale_view()
        if len(odd):  # on the values' own scale, so that rounding elsewhere does not pass for the fault
            sizes = np.abs(np.concatenate([healthy, gap]))
            reach = 1.05 * sizes[np.isfinite(sizes)].max(initial=0) or 1
            self._axes[1].set_ylim(-reach, reach, auto=None)
        self._close_up.redraw(layout=True)
        finding = comparison._finding(name, token) or "neither trace has this token"
        if len(odd):
            finding += (
                f". At index {odd[0]:,}, the first red mark, it has {suspect[odd[0]]:.4g} "
                f"and should have {healthy[odd[0]]:.4g}"
            )
        self._caption.value = as_text(f"<b>{escape(printable(name))}, token {token}</b>: {escape(finding)}.")


def _outline(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices and values that draw the same line as all of `values`."""
    values = np.where(np.isfinite(values), values, np.nan)
    if len(values) <= MOST_POINTS:
        return np.arange(len(values)), values
    starts = np.linspace(0, len(values), MOST_POINTS // 4, endpoint=False).astype(int)
    ends = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    return starts.repeat(2), ends.ravel()
