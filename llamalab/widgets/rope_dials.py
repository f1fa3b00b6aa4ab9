"""A dial for each RoPE pair, with a hand for a key and a hand for a later query."""

from typing import Any

import numpy as np

from llamalab import rope
from llamalab._display import printable
from llamalab._errors import number, whole_number
from llamalab.plots.rope_curves import THETAS, USUAL_CONTEXT, amount, curve_of, stretch_of, usual_schemes
from llamalab.rope.sections import sections_text
from llamalab.widgets.moving import Control, Menu, MovingFigure, Slider
from llamalab.widgets.rope_math import description, longest_met

MOST_DIALS = 64
PLAY_SECONDS = 12  # from one end of a slider to the other


class RopeDials(MovingFigure):
    """How far each pair has turned for a key at `position`, and for a query `distance` tokens later.

    `model` is anything that `plots.rope_models` takes, by default the default model's preset.
    """

    script = "rope_dials.js"

    def __init__(self, model: Any = None, *, position: int = 0, distance: int = 0) -> None:
        layers = curve_of("smollm2-135m" if model is None else model).layers
        self._layers = {printable(layer.layer_type): layer for layer in layers}
        trained = layers[0].settings.trained_context or USUAL_CONTEXT
        for name, value in (("position", position), ("distance", distance)):
            number(name, whole_number(name, value), most=1e12)
        furthest = int(max(position, distance))
        ends = sorted({64, 1024, trained, 4 * trained, max(4 * trained, furthest)})
        end = next(end for end in ends if end >= furthest)
        thetas = sorted({*THETAS, *(layer.settings.theta for layer in layers)})

        self._position = Slider("position", range(end + 1), position, runs="browser", wide=True)
        self._distance = Slider("distance", range(end + 1), distance, runs="browser", wide=True)
        self._theta = Slider("theta", thetas, labels=[*map(amount, thetas)], runs="ahead", wide=True)
        labels = [f"{end:,} tokens" for end in ends]
        self._end = Menu("end", ends, end, label="sliders go up to", labels=labels, runs="ahead")
        self._scheme = Menu("scaling", [""], runs="ahead")
        self._layer = Menu("layers", list(self._layers), hidden=len(layers) == 1)
        self._changed(self._layer)
        super().__init__(self._position, self._distance, self._theta, self._end, self._scheme, self._layer)

    def _changed(self, control: Control) -> None:
        if control is self._end:
            for slider in (self._position, self._distance):
                slider.value = min(slider.value, self._end.value)
        if control is self._layer:  # show that kind of layer as the model has it
            self._own = self._layers[self._layer.value]
            factor, original = stretch_of(self._own.settings)
            self._schemes = {"the model's own": self._own.settings.scaling} | {
                name if name == "none" else f"{name} ×{factor:g}": scheme
                for name, scheme in usual_schemes(factor, original).items()
            }
            self._scheme.options, self._scheme.value = list(self._schemes), "the model's own"
            self._theta.value = self._own.settings.theta

    def _data(self) -> dict[str, Any]:
        for slider in (self._position, self._distance):
            slider.options, slider.play = range(self._end.value + 1), self._end.value / PLAY_SECONDS
        curve = self._own.under(self._schemes[self._scheme.value], "", self._theta.value)
        turning = np.flatnonzero(curve.turns) if curve.turns.any() else np.arange(1)
        shown = turning[np.linspace(0, len(turning) - 1, min(len(turning), MOST_DIALS)).round().astype(int)]
        text = f"The dials have θ {amount(self._theta.value)} and {self._scaling_text()}. "
        text += description(list(self._layers.values()))
        if sections := curve.settings.sections:
            text += (
                f" In an image, M-RoPE turns each pair by one position: {sections_text(sections)}. "
                "The letter beside a dial says which. In text the three positions are equal."
            )
        if len(shown) < len(curve.turns):
            which = ": those that turn" if len(shown) == curve.turns.sum() else ""
            text += f" {len(shown)} of the {len(curve.turns)} pairs are shown{which}."
        return {
            "shown": shown,
            "turning": curve.turns.sum(),
            "frequency": curve.frequency,  # radians per token: the speed of a pair's hands
            "wavelength": curve.wavelength,
            "sections": list(sections or ()),
            "longestMet": longest_met(self._own, curve),
            "caption": text,
        }

    def _scaling_text(self) -> str:
        name = self._scheme.value
        if isinstance(self._schemes[name], rope.NoScaling):
            return "no scaling"
        return f"{name} scaling"

    def _still(self) -> str:
        key, query = self._position.value, self._position.value + self._distance.value
        rows = [["pair", "tokens per turn", f"key at {key:,}", f"query at {query:,}"]]
        for pair in self._frame["shown"]:
            hands = np.degrees(np.array([key, query]) * self._frame["frequency"][pair]) % 360
            rows.append([pair, amount(self._frame["wavelength"][pair]), *(f"{hand:.1f}°" for hand in hands)])
        table = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
        return f"{super()._still()}<table>{table}</table>"
