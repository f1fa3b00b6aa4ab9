"""What the RoPE plots, the RoPE widgets and `llamalab rope` draw: a named curve, one value to a pair."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from llamalab import rope
from llamalab._errors import LlamalabError, brief, whole_number
from llamalab.model.config import Config
from llamalab.model.model import Model
from llamalab.rope.settings import NoRope
from llamalab.sizing.presets import ROPES, preset_name
from llamalab.sources.rope_reader import read_all_ropes

LOW, HIGH = 1, 4  # the turns at which Llama's bands meet, in every Llama 3 that has them
THETAS: list[float] = [digit * 10**power for power in range(3, 8) for digit in (1, 2, 5)]  # for sliders
USUAL_CONTEXT = 8192  # for a model that does not state its length


@dataclass(frozen=True)
class Curve:
    """A pair that does not turn has the frequency 0, and an infinite wavelength and divisor."""

    name: str
    settings: rope.Settings
    layer_type: str = ""  # said only where a model has several RoPEs
    stopped: tuple[int, ...] = ()  # pairs that no scaling sets turning

    @property
    def divisor(self) -> np.ndarray:
        divisors = self.settings.scaling.divisors(self.settings.rotated_size, self.settings.theta)
        return np.where(np.isin(np.arange(len(divisors)), self.stopped), np.inf, divisors)

    @property
    def frequency(self) -> np.ndarray:
        return rope.frequencies(self.settings.rotated_size, self.settings.theta) / self.divisor

    @property
    def wavelength(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return 2 * np.pi / self.frequency

    @property
    def turns(self) -> np.ndarray:
        """Whether each pair turns at all."""
        return np.isfinite(self.divisor)

    @property
    def is_scaled(self) -> bool:
        return bool(np.any(self.divisor[self.turns] != 1))

    @property
    def layers(self) -> list["Curve"]:
        """A curve for each of the model's RoPEs, this one first."""
        if not self.settings.others:
            return [self]
        return [Curve(self.name, settings, kind) for kind, settings in self.settings.layers.items()]

    @property
    def stretched_layer(self) -> "Curve":
        """The RoPE that has a scaling, or else the first."""
        return max(self.layers, key=lambda layer: layer.is_scaled)

    def under(self, scaling: rope.Scaling, name: str, theta: float | None = None) -> "Curve":
        """The same head, with another scaling, and perhaps another theta."""
        theta = self.settings.theta if theta is None else theta
        settings = replace(self.settings, theta=theta, scaling=scaling, others=())
        return Curve(name, settings, stopped=tuple(np.flatnonzero(~self.turns).tolist()))


def curve_of(source: Any, context: int | None = None) -> Curve:
    """From a loaded model, `rope.Settings`, a preset's name, or anything that `read_rope` reads.

    LongRoPE and dynamic NTK depend on the context. By default it is the longest that the model claims.
    """
    if isinstance(source, Model):
        name, settings, usual = source.config.name, _as_loaded(source.config), source.config.context
    else:
        name, settings = ("RoPE", source) if isinstance(source, rope.Settings) else _read(source)
        usual = settings.trained_context or 0
    return Curve(name, at_length(settings, usual if context is None else whole_number("context", context, 1)))


def at_length(settings: rope.Settings, length: int) -> rope.Settings:
    """Every RoPE of a model, as it applies to a text of this length. 0 leaves the length open."""
    scaling = settings.scaling or rope.NoScaling()
    others = tuple(at_length(other, length) for other in settings.others)
    return replace(settings, scaling=scaling.for_context(length) if length else scaling, others=others)


def _as_loaded(config: Config) -> rope.Settings:
    """What the model runs with, after the arguments of `load`."""
    if not config.use_rope:
        raise NoRope(f"{config.name} has no RoPE, so there is none to draw.")
    numbers = config.head_size, config.rotated_size, config.rope_theta
    others = (config.sliding_rope,) if config.sliding_rope else ()
    return rope.Settings(
        *numbers, config.rope_scaling, config.trained_context, others=others, sections=config.rope_sections
    )


def curves_of(sources: Sequence[Any], context: int | None = None) -> list[Curve]:
    """Each source's RoPEs, with no name twice. A list stands for its items, and a dict names its own."""
    curves, spellings = [], []
    for group in sources:
        items = group if isinstance(group, list | tuple) else [group]
        for name, source in group.items() if isinstance(group, Mapping) else [(None, item) for item in items]:
            curve = curve_of(source, context)
            curves.append(curve if name is None else replace(curve, name=str(name)))
            spellings.append(str(source) if name is None and isinstance(source, str | os.PathLike) else None)
    if not curves:
        raise LlamalabError(f"Name at least one model: a file, or one of {', '.join(ROPES)}.")
    counts = Counter(curve.name for curve in curves)
    names = [
        c.name if counts[c.name] == 1 else full or c.name for c, full in zip(curves, spellings, strict=True)
    ]
    return [
        replace(layer, name=f"{name} ({i + 1})" if names.count(name) > 1 else name)
        for i, (curve, name) in enumerate(zip(curves, names, strict=True))
        for layer in curve.layers
    ]


def _read(source: Any) -> tuple[str, rope.Settings]:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise LlamalabError(
            f"Expected a preset's name, a path, a model or rope.Settings, not {brief(source)}."
        )
    if isinstance(source, str) and not os.path.exists(source):  # a file of the same name comes first
        if name := preset_name(source):
            return name, ROPES[name]
        if not any(mark in source for mark in "/\\~"):
            raise LlamalabError(f"{brief(source)} is neither a file nor a preset: {', '.join(ROPES)}.")
    settings, path = read_all_ropes(source), Path(source)
    if not str(source).startswith("hf://"):
        path = path.expanduser().absolute()
    path = path.parent if path.name == "config.json" else path
    return path.stem if path.suffix.lower() in (".gguf", ".json") else path.name or str(source), settings


def usual_schemes(factor: float, original_context: int) -> dict[str, rope.Scaling]:
    return {
        "none": rope.NoScaling(),
        "linear": rope.Linear(factor),
        "NTK": rope.NTK(factor),
        "Llama 3.1": rope.Llama3(factor, LOW, HIGH, original_context),
        "YaRN": rope.YaRN(factor, original_context),
    }


def recognised(settings: rope.Settings) -> rope.Scaling:
    """The scaling, as Llama 3.1's scheme if that is what made its divisors. A GGUF file does not say."""
    scaling = settings.scaling
    if not isinstance(scaling, rope.Divisors) or scaling.magnitude != 1 or np.inf in scaling.values:
        return scaling
    size, theta, divisors = settings.rotated_size, settings.theta, np.array(scaling.values)
    factor = float(divisors.max())
    for pair in np.flatnonzero((divisors > 1) & (divisors < factor))[:1]:
        kept = (factor / divisors[pair] - 1) / (factor - 1)
        length = 2 * np.pi / rope.frequencies(size, theta)[pair] * (LOW + kept * (HIGH - LOW))
        guess = rope.Llama3(factor, LOW, HIGH, max(round(length), 1))
        if np.allclose(guess.divisors(size, theta), divisors, rtol=1e-4):
            return guess
    return scaling


def stretch_of(settings: rope.Settings) -> tuple[float, int]:
    """The factor by which a model is stretched (4 if it is not), and its length before the stretch."""
    scaling, length = recognised(settings), settings.trained_context or USUAL_CONTEXT
    original = getattr(scaling, "original_context", None) or length  # as a linear factor normally means it
    return getattr(scaling, "factor", length / original if length > original else 4), original


def length_text(settings: rope.Settings) -> str:
    scaling, (factor, original) = recognised(settings), stretch_of(settings)
    if not (length := settings.trained_context or getattr(scaling, "original_context", None)):
        return f"Its trained length is not stated, so {original:,} is assumed."
    if length <= original and hasattr(scaling, "factor") and not isinstance(scaling, rope.DynamicNTK):
        length = round(original * factor)  # the stated length is the one before the stretch
    stretch = f", and is stretched to {length:,}" if length > original else ""
    return f"It was trained on {min(original, length):,} tokens{stretch}."


def scheme_text(settings: rope.Settings) -> str:
    scaling = recognised(settings)
    if isinstance(scaling, rope.Divisors) and np.inf in scaling.values:
        turning = [divisor for divisor in scaling.values if divisor != np.inf]
        slowed = "stored divisors, " if set(turning) - {1} else ""
        return f"{slowed}{len(scaling.values) - len(turning)} of {len(scaling.values)} pairs do not turn"
    if isinstance(scaling, rope.LongRoPE):
        return f"LongRoPE, {'long' if scaling.use_long else 'short'} set"
    words = {
        rope.NoScaling: "no scaling", rope.Linear: "linear", rope.Llama3: "Llama 3.1",
        rope.DynamicNTK: "dynamic NTK", rope.Divisors: "stored divisors",
    }  # fmt: skip
    name = words.get(type(scaling), type(scaling).__name__)
    return f"{name} ×{scaling.factor:g}" if hasattr(scaling, "factor") else name


def head_text(settings: rope.Settings) -> str:
    part = f" ({settings.rotated_size} turned)" if settings.rotated_size < settings.head_size else ""
    return f"head {settings.head_size}{part}, θ {amount(settings.theta)}"


def amount(value: float) -> str:
    """A number as a person would write it: 0.001, 6.28, 500,000."""
    if 100 <= value < 1e10:
        return f"{value:,.0f}"
    return (
        np.format_float_positional(value, 3, fractional=False, trim="-")
        if 1e-7 < value < 100
        else f"{value:.3g}"
    )
