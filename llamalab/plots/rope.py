"""RoPE's frequencies, pair by pair: several models, or one model under several scaling schemes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from llamalab import rope
from llamalab._display import printable
from llamalab._errors import LlamalabError, brief, number, one_of, whole_number
from llamalab.drawing.style import COLORS, INK, PAPER, panel, scaled
from llamalab.plots.rope_curves import (
    Curve,
    amount,
    curve_of,
    curves_of,
    head_text,
    recognised,
    scheme_text,
    stretch_of,
    usual_schemes,
)
from llamalab.plots.tokens import drawable
from llamalab.rope.sections import AXES

AXIS_LABELS = {
    "wavelength": "wavelength (tokens per turn)",
    "frequency": "frequency (radians per token)",
    "divisor": "divisor (times slower)",
}
# Curves often coincide, so each has its own dashes as well as its own colour.
DASHES = ["-", (0, (5, 2)), (0, (1, 1.2)), (0, (6, 1.5, 1, 1.5))]
OWN = "the model's own"
LOOKS: dict[str, dict[str, Any]] = {
    "none": dict(color=COLORS["grey"], linewidth=2.6),
    "linear": dict(color=COLORS["orange"], linewidth=2.6),
    "NTK": dict(color=COLORS["green"], linestyle=DASHES[3]),
    "Llama 3.1": dict(color=COLORS["blue"]),
    "YaRN": dict(color=COLORS["red"], linestyle=DASHES[1]),
    OWN: dict(color=INK, linestyle="none", marker="o", markersize=2.6),
}
OWN_LOOKS: list[dict[str, Any]] = [  # for a model with several RoPEs
    {},
    dict(color=COLORS["purple"], marker="x", markersize=3.2),
    dict(color=COLORS["sky"], marker="+", markersize=3.6),
]
AXIS_MARKERS: dict[str, dict[str, Any]] = {
    "time": dict(marker="o", markersize=4),
    "height": dict(marker="^", markersize=5, markerfacecolor=PAPER),
    "width": dict(marker="s", markersize=4, markerfacecolor=PAPER),
}


def rope_models(
    *models: Any, show: str = "wavelength", context: int | None = None, ax: Axes | None = None
) -> Figure:
    """Overlay models: presets' names, anything that `read_rope` reads, `rope.Settings` or loaded models.

    A dict gives them names of your choice. `show` is "wavelength", "frequency" or "divisor". `context`
    matters to LongRoPE and dynamic NTK alone, and is by default the longest that each model claims.
    """
    one_of("show", show, tuple(AXIS_LABELS))
    return overlay(curves_of(models, context), show, ax)


def overlay(curves: Sequence[Curve], show: str, ax: Axes | None = None) -> Figure:
    legend_rows = len(curves) + (len(AXES) if any(curve.settings.sections for curve in curves) else 0)
    figure, ax = panel(ax, size=(7.5, 3.6 + 0.2 * legend_rows))
    mixed = len({curve.settings.rotated_size for curve in curves}) > 1
    names = [", ".join(filter(None, [label(c.name), label(c.layer_type, 24)])) for c in curves]
    labels = [
        f"{name}: {head_text(c.settings)}, {scheme_text(c.settings)}"
        for name, c in zip(names, curves, strict=True)
    ]
    colors = [color for name, color in COLORS.items() if name != "grey"]
    looks: list[dict[str, Any]] = [
        dict(color=color, linestyle=dashes)
        for _, color, dashes in zip(curves, cycle(colors), cycle([*DASHES, (0, (2.5, 2.5))]))
    ]
    named, only = curves, curves[0]
    if len(curves) == 1 and only.is_scaled:
        curves = [only, only.under(rope.NoScaling(), "")]
        labels.append("without its scaling")
        looks.append(dict(color=COLORS["grey"], linestyle=DASHES[1]))
        shade_bands(ax, only.settings, recognised(only.settings))
    prepare(ax, show, mixed)
    lines = draw(ax, curves, looks, show, mixed)
    keys = mark_sections(ax, [(c, look["color"]) for c, look in zip(named, looks, strict=False)], show, mixed)
    lines, labels = [*lines, *keys.values()], [*labels, *keys]
    # Below the x label, whatever the height of the axes.
    below = ax.transAxes + ScaledTranslation(0, scaled(-0.47), figure.dpi_scale_trans)
    name_lines(ax, lines, labels, loc="upper left", bbox_to_anchor=(0, 0), bbox_transform=below)
    return figure


def rope_schemes(
    model: Any = None,
    *,
    head_size: int | None = None,
    theta: float | None = None,
    factor: float | None = None,
    original_context: int | None = None,
    schemes: Mapping[str, rope.Scaling] | None = None,
    show: str = "wavelength",
    ax: Axes | None = None,
) -> Figure:
    """One RoPE under each scaling scheme, with Llama 3.1's three bands shaded.

    `model` is anything that `rope_models` takes, by default the default model's preset. It supplies each
    number that is not given, and its own RoPEs are drawn too. `schemes`, by name, replaces the usual five.
    """
    one_of("show", show, tuple(AXIS_LABELS))
    own = curve_of("smollm2-135m" if model is None else model)
    usual_factor, usual_original = stretch_of(own.stretched_layer.settings)
    factor = usual_factor if factor is None else number("factor", factor, above=0)
    original = whole_number(
        "original_context", usual_original if original_context is None else original_context, 1
    )
    plain = own.stretched_layer.under(rope.NoScaling(), "", theta)
    if head_size is not None:
        rope.frequencies(head_size, plain.settings.theta)  # for its checks
        resized = replace(plain.settings, head_size=head_size, rotated_size=head_size, sections=None)
        plain = Curve("", resized)
    is_unchanged = head_size is None and theta is None

    title = ", ".join(filter(None, [label(own.name, 28), label(own.stretched_layer.layer_type, 24)]))
    title = f"{title}: {head_text(plain.settings)}" if is_unchanged else head_text(plain.settings)
    is_own_shown = is_unchanged and (bool(own.settings.others) or (schemes is None and own.is_scaled))
    if schemes is None:
        title += f", {original:,} tokens stretched ×{factor:g}"
        schemes = usual_schemes(factor, original)
    elif not isinstance(schemes, Mapping) or not schemes:
        raise LlamalabError(
            f'schemes must be a dict like {{"linear": rope.Linear(4)}}, not {brief(schemes)}.'
        )
    else:
        schemes = {name: _stretched(scheme, factor * original) for name, scheme in schemes.items()}
    curves = [plain.under(scheme, str(name)) for name, scheme in schemes.items()]
    curves += [replace(layer, name=OWN) for layer in own.layers if is_own_shown]

    figure, ax = panel(ax, size=(7.5, 3.9))
    prepare(ax, show)
    lines = draw_schemes(ax, curves, show, original)
    labels = [_own_label(c) if c.name == OWN else label(c.name, 24) for c in curves]
    keys = mark_sections(ax, [(curves[0], INK)], show)
    name_lines(ax, [*lines, *keys.values()], [*labels, *keys], loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set_title(title, loc="left", fontsize=scaled(10), color=INK, pad=scaled(18), parse_math=False)
    return figure


def _own_label(curve: Curve) -> str:
    if not curve.layer_type:
        return f"{OWN}:\n{scheme_text(curve.settings)}"
    settings = curve.settings
    return f"its {label(curve.layer_type, 24)} layers:\n{head_text(settings)},\n{scheme_text(settings)}"


def _stretched(scheme: Any, length: float) -> rope.Scaling:
    if scheme is not None and not isinstance(scheme, rope.Scaling):
        raise LlamalabError(f"A scheme must be like rope.Linear(4), not {brief(scheme)}.")
    return (scheme or rope.NoScaling()).for_context(round(length))


def prepare(ax: Axes, show: str, mixed: bool = False) -> None:
    across = "place in the head (pair ÷ number of pairs)" if mixed else "pair"
    ax.set(yscale="log", xlabel=f"{across}, from fast to slow", ylabel=AXIS_LABELS[show])
    ax.yaxis.set_major_locator(LogLocator(2 if show == "divisor" else 10, numticks=9))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: amount(value)))
    ax.yaxis.set_minor_locator(NullLocator())
    if not mixed:
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8, 10]))
    ax.grid(axis="y")


def draw(
    ax: Axes, curves: Sequence[Curve], looks: Sequence[dict[str, Any]], show: str, mixed: bool = False
) -> list[Line2D]:
    """Heads of different sizes share an axis by 2i / size, the power of theta: one theta, one line."""
    lines, stopped = [], {}
    for curve, look in zip(curves, looks, strict=True):
        across, values = _points(curve, show, mixed)
        if not curve.turns.all():
            stopped[tuple(across[~curve.turns][[0, -1]])] = look["color"]
        usual: dict[str, Any] = dict(linewidth=1.8, marker="o" if len(values) <= 8 else "", markersize=3.5)
        lines += ax.plot(across, values, **usual | look)
    for row, ((left, right), color) in enumerate(stopped.items()):
        _mark_stopped(ax, left, right, color, row, is_at_top=show != "frequency")
    if not mixed:
        ax.set_xlim(-0.5, max(len(curve.turns) for curve in curves) - 0.5)
    if show == "divisor":  # even when nothing is slowed, the axis has a scale to read
        every = np.concatenate([curve.divisor[curve.turns] for curve in curves])
        ax.set_ylim(every.min(initial=1) / 1.15, every.max(initial=2) * 1.15)
    return lines


def _points(curve: Curve, show: str, mixed: bool) -> tuple[np.ndarray, np.ndarray]:
    values = np.where(curve.turns, getattr(curve, show), np.nan)
    return np.arange(len(values)) / (len(values) if mixed else 1), values


def mark_sections(
    ax: Axes, colored: Sequence[tuple[Curve, str]], show: str, mixed: bool = False
) -> dict[str, Line2D]:
    """Give each pair of an M-RoPE the marker of its axis. Returns the legend's entries for the markers."""
    entries = {}
    for curve, color in colored:
        if not curve.settings.sections:
            continue
        across, values = _points(curve, show, mixed)
        for axis in AXES:
            chosen = np.array(curve.settings.sections) == axis
            look: dict[str, Any] = {**AXIS_MARKERS[axis], "linestyle": "none", "markeredgewidth": 0.9}
            ax.plot(across[chosen], values[chosen], color=color, gid=axis, **look)
            entries[f"M-RoPE: {axis}"] = Line2D([], [], color=INK, **look)
    return entries


def _mark_stopped(ax: Axes, left: float, right: float, color: str, row: int, is_at_top: bool) -> None:
    """These pairs lie off a logarithmic axis, so a bar stands for them along the edge that they left by."""
    ax.set_ymargin(0.05 + 0.1 * (row + 1))
    inset = 0.01 + 0.08 * row
    y, inward = (1 - inset, -1) if is_at_top else (inset, 1)
    ax.axvspan(left, right, y - 0.006, y + 0.006, color=color, linewidth=0)
    ax.text(
        left, y + 0.015 * inward, "these pairs do not turn", transform=ax.get_xaxis_transform(),
        va="top" if is_at_top else "bottom", fontsize=scaled(9), color=color,
    )  # fmt: skip


def draw_schemes(ax: Axes, curves: Sequence[Curve], show: str, original_context: int) -> list[Line2D]:
    """Curves that differ only in their scaling. The usual schemes keep their colours in every figure."""
    taken = [LOOKS[curve.name]["color"] for curve in curves if curve.name in LOOKS]
    spare = cycle([color for color in COLORS.values() if color not in taken])
    looks = [
        LOOKS.get(c.name) or dict(color=next(spare), linestyle=DASHES[i % 4]) for i, c in enumerate(curves)
    ]
    for count, index in enumerate(i for i, curve in enumerate(curves) if curve.name == OWN):
        looks[index] = looks[index] | OWN_LOOKS[count % len(OWN_LOOKS)]
    for curve in [curve for curve in curves if isinstance(curve.settings.scaling, rope.Llama3)][:1]:
        shade_bands(ax, curve.settings, curve.settings.scaling)
    lines = draw(ax, curves, looks, show)
    if show == "wavelength":
        ax.axhline(original_context, color=INK, linewidth=0.7, zorder=1)
        ax.annotate(
            f"trained on {original_context:,}", (1, original_context), (-3, -4), ax.get_yaxis_transform(),
            "offset points", ha="right", va="top", fontsize=scaled(9), color=INK,
        )  # fmt: skip
    return lines


def band_edges(settings: rope.Settings, scheme: rope.Scaling) -> list[int] | None:
    """Where Llama 3.1's bands begin and end, if that is the scheme. A pair belongs to one before scaling."""
    if not isinstance(scheme, rope.Llama3):
        return None
    turns = scheme.original_context * rope.frequencies(settings.rotated_size, settings.theta) / (2 * np.pi)
    if np.any(np.diff(turns) > 0):  # a theta below 1 puts the slow pairs first
        return None
    edges = [0, np.sum(turns >= scheme.high_freq_factor), np.sum(turns > scheme.low_freq_factor), len(turns)]
    return np.maximum.accumulate(np.array(edges)).tolist()


def shade_bands(ax: Axes, settings: rope.Settings, scheme: rope.Scaling) -> None:
    if not (starts := band_edges(settings, scheme)):
        return
    pairs, edges = starts[-1], np.array(starts) - 0.5
    bands = [("kept", "sky", "right"), ("blended", "purple", "center"), ("slowed", "orange", "left")]
    for (name, color, side), left, right in zip(bands, edges[:-1], edges[1:], strict=True):
        if right > left:
            ax.axvspan(left, right, color=COLORS[color], alpha=0.13, linewidth=0, zorder=0)
            # The outer names keep clear of the middle one, however narrow the bands are.
            middle, clear = (edges[1] + edges[2]) / 2, 0.16 * pairs
            x = {"right": min((left + right) / 2, middle - clear), "center": middle}.get(
                side, max((left + right) / 2, middle + clear)
            )
            if -0.5 <= x <= pairs - 0.5:
                ax.text(
                    x,
                    1.01,
                    name,
                    transform=ax.get_xaxis_transform(),
                    ha="center",
                    va="bottom",
                    fontsize=scaled(9),
                    color=INK,
                )


def name_lines(ax: Axes, lines: Sequence[Line2D], labels: Sequence[str], **placement: Any) -> None:
    """A legend. Given the names at once, matplotlib would act on their `_` and `$`."""
    blanks = [" "] * len(lines)
    legend = ax.legend(
        lines, blanks, frameon=False, fontsize=scaled(9), labelcolor=INK, handlelength=2.8, **placement
    )
    for text, name in zip(legend.get_texts(), labels, strict=True):
        text.set(text=name, parse_math=False)


def label(name: str, limit: int = 40) -> str:
    """A name that fits, and that the font can draw. Names tend to differ at their ends, so both stay."""
    text = drawable(printable(name), limit=2**16)
    return text if len(text) <= limit else f"{text[: limit // 2 - 1]}…{text[-(limit // 2) :]}"
