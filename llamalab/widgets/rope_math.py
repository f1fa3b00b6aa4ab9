"""The numbers and sentences behind the two RoPE widgets. Nothing here draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llamalab import rope
from llamalab._display import printable
from llamalab.plots.rope_curves import (
    HIGH,
    LOW,
    USUAL_CONTEXT,
    Curve,
    at_length,
    head_text,
    length_text,
    recognised,
    scheme_text,
    stretch_of,
    usual_schemes,
)


@dataclass(frozen=True)
class Stretch:
    """Every number that the usual schemes depend on."""

    head_size: int
    theta: float
    original: int
    factor: float
    low: float
    high: float
    beta_slow: float
    beta_fast: float

    @classmethod
    def of(cls, layer: Curve, model: Curve) -> "Stretch":
        """A layer's own numbers, and the usual ones where its scheme has none.

        All of a model's layers were trained on the same length, though only the stretched ones may state it.
        """
        settings = layer.settings
        scheme = recognised(settings)
        factor, original = stretch_of((layer if layer.is_scaled else model.stretched_layer).settings)
        return cls(
            settings.rotated_size, settings.theta, original, factor,
            getattr(scheme, "low_freq_factor", LOW), getattr(scheme, "high_freq_factor", HIGH),
            getattr(scheme, "beta_slow", 1), getattr(scheme, "beta_fast", 32),
        )  # fmt: skip

    @property
    def length(self) -> int:
        return round(self.original * self.factor)

    def unscaled(self, model: Curve) -> Curve:
        """On a head of the model's size, the pairs that it stops stay stopped."""
        if self.head_size == model.settings.rotated_size:
            return model.under(rope.NoScaling(), "", self.theta)
        return Curve("", rope.Settings(self.head_size, self.head_size, self.theta, rope.NoScaling()))

    def schemes_on(self, model: Curve) -> list[Curve]:
        schemes = usual_schemes(self.factor, self.original) | {
            "Llama 3.1": rope.Llama3(self.factor, self.low, self.high, self.original),
            "YaRN": rope.YaRN(self.factor, self.original, beta_fast=self.beta_fast, beta_slow=self.beta_slow),
        }
        return [self.unscaled(model).under(scheme, name) for name, scheme in schemes.items()]

    def layers_of(self, model: Curve) -> list[Curve]:
        """The model's own RoPEs at the stretched length, which decides between LongRoPE's two lists."""
        return Curve(model.name, at_length(model.settings, self.length)).layers

    def summary(self, layer: Curve, model: Curve) -> str:
        plain = self.unscaled(layer)
        slow = np.sum(plain.wavelength[plain.turns] > self.original)
        pairs = f"{len(plain.turns)} pairs" if plain.turns.all() else f"the {plain.turns.sum()} turning pairs"
        text = (
            f"With the sliders' head size and theta, and no scaling, {slow} of {pairs} make less than one "
            f"turn in {self.original:,} tokens."
        )
        if model.stretched_layer.is_scaled:  # it states its own length, which need not be factor × original
            return f"{text} The schemes have a factor of {self.factor:g}."
        return f"{text} The stretch is to {self.length:,}."


def description(layers: Sequence[Curve]) -> str:
    """A sentence about all of a model's RoPEs."""
    parts = [f"{head_text(layer.settings)}, {scheme_text(layer.settings)}" for layer in layers]
    if layers[1:]:
        parts = [f"for {layer.layer_type}, {part}" for layer, part in zip(layers, parts, strict=True)]
    stretched = max(layers, key=lambda layer: layer.is_scaled).settings
    count = f"{len(layers)} RoPEs: " if layers[1:] else ""
    return printable(f"{layers[0].name} itself has {count}{'; '.join(parts)}. {length_text(stretched)}")


def longest_met(own: Curve, curve: Curve) -> np.ndarray:
    """The distance in tokens beyond which each pair of `curve` opens wider than `own` did in training.

    Training counts both before a stretch and after it. A pair that went right round has met every angle.
    """
    length, (_, original) = own.settings.trained_context or USUAL_CONTEXT, stretch_of(own.settings)
    before = min(original, length) * own.under(rope.NoScaling(), "").frequency
    widest = np.maximum(before, length * own.frequency) * (1 + 1e-9)
    can_pass = (widest < 2 * np.pi) & curve.turns
    return np.divide(widest, curve.frequency, out=np.full_like(widest, np.inf), where=can_pass)
