"""Two traces side by side, one step and one token at a time."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from llamalab._display import printable, typed_number
from llamalab._errors import number
from llamalab.measure.divergence import TOLERANCE, Activations, compare_traces
from llamalab.plots.divergence import LEAST, MOST, DistanceMaps, by_token, place_to_look
from llamalab.widgets.moving import Button, Control, MovingFigure, Slider, TextBox

TOLERANCES = [1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
MOST_POINTS = 1024  # of a longer row, only the smallest and largest value of each stretch are drawn
SAVED_POINTS = 60_000  # of each line, in all the close-ups that a saved copy carries
BLANK = 255  # a line is sent as heights from 0 to 254, with this for an infinite or NaN value


class TraceComparison(MovingFigure):
    """Opens at the first place where `suspect` parts from `healthy`. They are as in `compare_traces`."""

    script = "divergence.js"

    def __init__(self, healthy: Activations, suspect: Activations, *, tolerance: float = TOLERANCE) -> None:
        self._comparison = compare_traces(by_token(healthy), by_token(suspect), tolerance=tolerance)
        self._maps = DistanceMaps(self._comparison)
        place = self._controls_at(*place_to_look(self._comparison))
        self._block = Slider("block", list(self._maps.stages), place["block"], runs="ahead")
        self._step = Slider("step", range(len(self._names())), place["step"], runs="both")
        self._token = Slider("token", range(self._maps.tokens), place["token"], runs="both")
        self._tolerance = Slider("tolerance", TOLERANCES, runs="ahead")
        self._tolerance.include(self._comparison.tolerance)
        self._typed = TextBox(
            "typed_tolerance", label="or type one", placeholder="such as 3e-4", button="Set"
        )
        self._back = Button("back", label="Go to the first divergence", runs="browser")
        self._saved_close_ups: dict[str, dict[str, Any]] = {}
        super().__init__(self._block, self._step, self._token, self._back, self._tolerance, self._typed)

    def _names(self) -> list[str]:
        """The traced names of the chosen block."""
        return self._maps.stages[self._block.value]

    def _controls_at(self, name: str, token: int) -> dict[str, Any]:
        stage = self._maps.stage_of(name)
        return {"block": stage, "step": self._maps.stages[stage].index(name), "token": token}

    def _fit_steps(self) -> None:
        """Give the step slider the chosen block's steps."""
        self._step.labels = self._maps.step_labels(self._block.value)
        self._step.options = range(len(self._step.labels))

    def _changed(self, control: Control) -> None:
        if control is self._block:  # stay at the same step, if the new block has one
            label = self._step.labels[self._step.value]
            self._fit_steps()
            self._step.value = self._step.labels.index(label) if label in self._step.labels else 0
        elif control is self._typed:
            self._tolerance.include(number("The tolerance", typed_number(control.value, "3e-4"), above=0))
        elif control is self._tolerance:
            self._typed.value = ""

    def _data(self) -> dict[str, Any]:
        maps = self._maps_data()
        step, token = self._step.value, self._token.value
        close_up = self._close_up(self._names()[step], token)
        return maps | {"place": {"step": step, "token": token}, "closeUps": {f"{step} {token}": close_up}}

    def _maps_data(self) -> dict[str, Any]:
        self._comparison = comparison = replace(self._comparison, tolerance=self._tolerance.value)
        self._fit_steps()
        self._tolerance.labels = [f"{tolerance:g}" for tolerance in self._tolerance.options]
        first = comparison.first
        self._back.disabled = first is None
        self._back.moves = self._controls_at(*first) if first else {}
        return {
            "verdict": {"text": repr(comparison), "agree": first is None},
            "tolerance": comparison.tolerance,
            "scale": [LEAST, MOST],
            "block": self._block.value,
            "title": self._maps.title(self._block.value),
            "names": [printable(name) for name in self._names()],
            "worst": _compact(self._maps.worst),
            "steps": _compact(self._maps.rows(self._names())),
        }

    def _saved(self) -> str:
        self._saved_close_ups = self._close_ups_nearby()
        return super()._saved()

    def _saved_data(self) -> dict[str, Any]:
        return self._maps_data() | {"closeUps": self._saved_close_ups.get(self._block.value, {})}

    def _close_ups_nearby(self) -> dict[str, dict[str, Any]]:
        """As many close-ups as a saved copy has room for, by block. Whole traces would take megabytes.

        They are those that one slider reaches from the present place, the nearest first.
        """
        names = list(self._comparison.distances)
        name, token = self._names()[self._step.value], self._token.value
        here = names.index(name)
        places = [(abs(other - token), name, other) for other in range(self._maps.tokens)]
        places += [(abs(index - here), other, token) for index, other in enumerate(names) if index != here]
        close_ups: dict[str, dict[str, Any]] = {}
        room = SAVED_POINTS
        for _, name, token in sorted(places):
            place, close_up = self._controls_at(name, token), self._close_up(name, token)
            close_ups.setdefault(place["block"], {})[f"{place['step']} {token}"] = close_up
            room -= min(max(close_up["length"], 100), MOST_POINTS)  # even a short row has a caption
            if room <= 0:
                break
        return close_ups

    def _close_up(self, name: str, token: int) -> dict[str, Any]:
        """One token's row in both traces, and their difference."""
        healthy, suspect = (
            rows[token].astype(float) if token < len(rows) else np.empty(0)
            for rows in self._comparison._rows[name]
        )
        gap, odd = np.empty(0), np.empty(0, int)
        if len(suspect) == len(healthy):
            with np.errstate(invalid="ignore", over="ignore"):
                gap = suspect - healthy
            odd = np.flatnonzero(~np.isfinite(gap) & (healthy != suspect))  # a line cannot show these

        finding = self._comparison._finding(name, token) or "neither trace has this token"
        gap_span = _span(gap)
        if len(odd):
            finding += (
                f". At index {odd[0]:,}, the first red mark, it has {suspect[odd[0]]:.4g} "
                f"and should have {healthy[odd[0]]:.4g}"
            )
            # Use the values' own scale, so that rounding elsewhere does not pass for the fault.
            reach = max(map(abs, _span(healthy, gap)))
            gap_span = (-reach, reach)
        return {
            "caption": f"{printable(name)}, token {token}: {finding}.",
            "length": max(len(healthy), len(suspect)),
            "values": _chart([healthy, suspect], *_span(healthy, suspect)),
            "gap": _chart([gap], *gap_span),
            "marks": odd[:: 1 + len(odd) // MOST_POINTS].astype(np.uint32),
        }

    def _still(self) -> Figure:
        return self._maps.plot(self._tolerance.value, self._names()[self._step.value], self._token.value)


def _compact(distances: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # an error too large for float32 is shown as infinite
        return distances.astype(np.float32)


def _span(*rows: np.ndarray) -> tuple[float, float]:
    """A range for an axis that holds 0 and every finite value."""
    values = np.concatenate(rows)
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    return (low, high) if low < high else (-1.0, 1.0)


def _chart(rows: list[np.ndarray], low: float, high: float) -> dict[str, Any]:
    """Lines as one byte for each point, which is finer than the chart's pixels."""
    lines = []
    for row in rows:
        heights = np.rint((_outline(row) - low) / (high - low) * (BLANK - 1))
        lines.append({"length": len(row), "heights": np.nan_to_num(heights, nan=BLANK).astype(np.uint8)})
    return {"low": low, "high": high, "lines": lines}


def _outline(values: np.ndarray) -> np.ndarray:
    """At most MOST_POINTS values that, evenly spaced, draw the same line as all of `values`."""
    values = np.where(np.isfinite(values), values, np.nan)
    if len(values) <= MOST_POINTS:
        return values
    starts = np.linspace(0, len(values), MOST_POINTS // 2, endpoint=False).astype(int)
    return np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1).ravel()
