"""A model's RoPE, as `read_rope` gives it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace

from llamalab._display import html_table
from llamalab._errors import LlamalabError, brief, whole_number
from llamalab.rope.schemes import Doubles, Scaling, frequencies
from llamalab.rope.sections import AXES, Sections, sections_text

FULL, SLIDING = "full_attention", "sliding_attention"  # transformers' names for the kinds of layer
_FIELDS = ("head_size", "rotated_size", "theta", "scaling", "trained_context")


class NoRope(LlamalabError):
    """The model marks positions in some other way, or not at all."""


@dataclass(frozen=True, repr=False)
class Settings:
    """One RoPE. Only the first `rotated_size` values of each head are turned.

    In a model with several, this is the one for `layer_type`, and `others` are the rest.
    With M-RoPE, `sections` has each pair's axis: "time", "height" or "width".
    """

    head_size: int
    rotated_size: int
    theta: float
    scaling: Scaling
    trained_context: int | None = None
    _: KW_ONLY
    layer_type: str = field(default=FULL, compare=False)
    others: tuple["Settings", ...] = field(default=(), compare=False)
    sections: Sections | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.rotated_size > self.head_size:
            raise LlamalabError(f"RoPE cannot turn {self.rotated_size} values in a head of {self.head_size}.")
        frequencies(self.rotated_size, self.theta, self.scaling)
        if self.sections is not None:
            pairs, is_tuple = self.rotated_size // 2, isinstance(self.sections, tuple)
            if not is_tuple or len(self.sections) != pairs or any(axis not in AXES for axis in self.sections):
                raise LlamalabError(
                    f"sections must be a tuple with time, height or width for each of the {pairs} pairs, "
                    f"not {brief(self.sections)}."
                )
        if not isinstance(self.others, tuple) or not all(isinstance(one, Settings) for one in self.others):
            raise LlamalabError(f"others must be a tuple of rope.Settings, not {brief(self.others)}.")
        if self.others and len(self.layers) <= len(self.others):
            raise LlamalabError("Each of a model's RoPEs needs a layer_type of its own.")

    @property
    def layers(self) -> dict[str, "Settings"]:
        """The RoPE of each kind of layer, this one first. There is one entry if they all agree."""
        return {one.layer_type: replace(one, others=()) for one in (self, *self.others)}

    def frequencies(self, context: int | None = None) -> Doubles:
        """(rotated_size // 2,). `context` matters to LongRoPE and dynamic NTK alone."""
        scaling = self.scaling
        if context is not None:
            scaling = scaling.for_context(whole_number("context", context, 1))
        return frequencies(self.rotated_size, self.theta, scaling)

    def __repr__(self) -> str:
        names = [*_FIELDS, "layer_type"] if self.others or self.layer_type != FULL else [*_FIELDS]
        names += ["others"] if self.others else []
        fields = [f"{name}={getattr(self, name)!r}" for name in names]
        fields += [f"sections=<{sections_text(self.sections)}>"] if self.sections else []
        return f"Settings({', '.join(fields)})"

    def _repr_html_(self) -> str:
        rows = [(name, *(getattr(one, name) for one in self.layers.values())) for name in _FIELDS]
        sections = [sections_text(one.sections) if one.sections else "" for one in self.layers.values()]
        rows += [("sections", *sections)] if any(sections) else []
        return html_table("RoPE", rows, ("", *self.layers) if self.others else ())


def of_layers(layers: Mapping[str, Settings]) -> Settings:
    """A model's settings, from those of each kind of layer. Full attention leads, or its nearest match."""
    main = min(layers, key=lambda kind: (kind not in (FULL, "main"), "sliding" in kind))
    if len(set(layers.values())) == 1:
        return replace(layers[main], layer_type=main)
    others = tuple(replace(one, layer_type=kind) for kind, one in layers.items() if kind != main)
    return replace(layers[main], layer_type=main, others=others)
