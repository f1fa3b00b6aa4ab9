"""RoPE's curves to point at: the scaling schemes with a slider for every number, or several models."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from llamalab import rope
from llamalab._display import printable
from llamalab._errors import LlamalabError, LlamalabWarning
from llamalab.plots.rope import AXIS_LABELS, LOOKS, OWN, band_edges, overlay
from llamalab.plots.rope_curves import THETAS, Curve, curve_of, head_text, recognised, scheme_text
from llamalab.sizing.presets import ROPES
from llamalab.widgets.moving import Checkbox, Control, Menu, MovingFigure, Slider, TextBox
from llamalab.widgets.rope_math import Stretch, description

STOPS: dict[str, tuple[str, list[float]]] = {  # each slider's name, and the values at which it stops
    "head_size": ("head size", [16, 32, 48, 64, 80, 96, 128, 192, 256]),
    "theta": ("theta", THETAS),
    "original": ("original context", [2**power for power in range(9, 18)]),
    "factor": ("factor", [1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128]),
    "low": ("Llama low (turns)", [0.125, 0.25, 0.5, 1, 2, 4, 8]),
    "high": ("Llama high (turns)", [1, 2, 3, 4, 6, 8, 16, 32, 64, 128]),
    "beta_slow": ("YaRN slow (turns)", [0.125, 0.25, 0.5, 1, 2, 4, 8]),
    "beta_fast": ("YaRN fast (turns)", [1, 2, 4, 8, 16, 32, 64, 128]),
}


class ScalingExplorer(MovingFigure):
    """Wavelengths and divisors under each scheme, beside those that a real model uses.

    `model` is anything that `plots.rope_models` takes, by default the default model's preset.
    """

    script = "rope_scaling.js"

    def __init__(self, model: Any = None) -> None:
        self._known = {name: Curve(name, curve_of(preset).settings) for name, preset in ROPES.items()}
        self._notices: dict[str, list[str]] = {}  # by model
        self._names: dict[str, str] = {}  # by where a model was read from
        first = self._learn("smollm2-135m" if model is None else model)
        self._model = Menu("model", list(self._known), first)
        self._source = TextBox("source", label="or read", placeholder="GGUF, config.json or hf://…")
        self._sliders = {
            name: Slider(name, stops, label=text, runs="ahead" if name == "factor" else "python")
            for name, (text, stops) in STOPS.items()
        }
        self._layer = Menu("layer", [""], label="schemes on")
        self._changed(self._model)
        boxes = [Checkbox(name, runs="browser") for name in LOOKS]
        super().__init__(self._model, self._source, *self._sliders.values(), self._layer, *boxes)

    def _learn(self, source: Any) -> str:
        """Read a model, and keep its notices, which Jupyter would send from a callback to its log."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LlamalabWarning)
            curve = curve_of(source)
        name = self._name_for(source, curve)
        self._known[name] = curve
        self._notices[name] = [str(one.message) for one in caught if one.category is LlamalabWarning]
        return name

    def _name_for(self, source: Any, curve: Curve) -> str:
        """Its entry in the menu. A file that is read again keeps its entry, and no other file takes that."""
        name = printable(curve.name)
        if name in ROPES and curve.settings.layers == self._known[name].settings.layers:
            return name
        if not isinstance(source, str | os.PathLike):
            return f"{name} (yours)" if name in self._known else name
        place = str(source) if str(source).startswith("hf://") else str(Path(source).expanduser().resolve())
        if place not in self._names:
            self._names[place] = f"{name} ({printable(place)})" if name in self._known else name
        return self._names[place]

    def _changed(self, control: Control) -> None:
        """A file chooses the model, a model chooses the layer, and a layer sets the sliders."""
        if control is self._source and (source := self._source.value.strip()):
            self._model.value, self._model.options = self._learn(source), list(self._known)
            self._changed(self._model)
        if control is self._model:
            model = self._known[self._model.value]
            self._layer.options = [printable(layer.layer_type) for layer in model.layers]
            self._layer.value = printable(model.stretched_layer.layer_type)
            self._layer.hidden = len(model.layers) == 1
            self._changed(self._layer)
        if control is self._layer:
            model = self._known[self._model.value]
            self._chosen = model.layers[self._layer.options.index(self._layer.value)]
            for name, value in asdict(Stretch.of(self._chosen, model)).items():
                self._sliders[name].options = sorted({*STOPS[name][1], value})
                self._sliders[name].value = value
            is_partial = self._chosen.settings.rotated_size < self._chosen.settings.head_size
            self._sliders["head_size"].label = "head size (turned)" if is_partial else "head size"

    def _data(self) -> dict[str, Any]:
        given = {name: slider.value for name, slider in self._sliders.items()}
        for least, most in (("low", "high"), ("beta_slow", "beta_fast")):
            if given[least] > given[most]:
                raise LlamalabError(f"{STOPS[least][0]} must not be above {STOPS[most][0]}. Move one back.")
        stretch = Stretch(**given)
        model = self._known[self._model.value]
        schemes, own = stretch.schemes_on(self._chosen), stretch.layers_of(model)
        self._curves = schemes + own
        curves = [_drawn(curve, curve.name) | {"box": curve.name} for curve in schemes]
        for curve in own:
            name = f"its {curve.layer_type} layers" if curve.layer_type else OWN
            curves.append(_drawn(curve, name) | {"box": OWN})
        magnitude = rope.YaRN(stretch.factor, stretch.original).magnitude
        return {
            "curves": curves,
            "original": stretch.original,
            "axisLabels": AXIS_LABELS,
            "caption": stretch.summary(self._chosen, model),
            "yarn": f"YaRN also multiplies cos and sin by {magnitude:.3f}.",
            "model": description(own),
            "notices": self._notices.get(self._model.value, []),
        }

    def _still(self) -> Any:
        return overlay(self._curves, "wavelength")


class RopeModels(MovingFigure):
    """The curves of `plots.rope_models`, for `llamalab rope -o rope.html`."""

    script = "rope_models.js"

    def __init__(self, curves: Sequence[Curve], show: str) -> None:
        self._curves = [
            _drawn(curve, ", ".join(filter(None, [curve.name, curve.layer_type])))
            | {"about": f"{head_text(curve.settings)}, {scheme_text(curve.settings)}"}
            for curve in curves
        ]
        boxes = [
            Checkbox(str(at), label=each["name"], runs="browser") for at, each in enumerate(self._curves)
        ]
        if len(curves) == 1 and curves[0].is_scaled:
            self._curves.append(_drawn(curves[0].under(rope.NoScaling(), ""), "without its scaling"))
        super().__init__(Menu("show", list(AXIS_LABELS), show, runs="browser"), *boxes)

    def _data(self) -> dict[str, Any]:
        return {"curves": self._curves, "axisLabels": AXIS_LABELS}


def _drawn(curve: Curve, name: str) -> dict[str, Any]:
    """What rope_chart.js needs."""
    values = {view: getattr(curve, view) for view in AXIS_LABELS}
    values["sections"] = list(curve.settings.sections or ())
    return values | {"name": printable(name), "bands": band_edges(curve.settings, recognised(curve.settings))}
