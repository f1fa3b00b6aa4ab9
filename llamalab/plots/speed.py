"""What bounds tokens per second, and where the time goes."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llamalab import measure
from llamalab._display import printable
from llamalab._errors import LlamalabError, brief, number
from llamalab.drawing.style import COLORS, INK, PAPER, panel, scaled
from llamalab.measure.limits import Roofline
from llamalab.model.model import Model

Times = Mapping[str, Mapping[str, float]]


def roofline(source: Model | Roofline, *, ax: Axes | None = None) -> Figure:
    """The result of `measure.roofline`, or a model to measure now."""
    roof = source if isinstance(source, Roofline) else measure.roofline(source)
    intensity, rate = np.array([*roof.passes.values()]).T
    ridge, peak = roof.flops / roof.bandwidth, roof.flops / 1e9
    xs = np.array([min(intensity[0], ridge) / 2, ridge, max(intensity[-1], ridge) * 2])
    figure, ax = panel(ax, (7.5, 3.9))
    memory, arithmetic = f"{roof.bandwidth / 1e9:.0f} GB/s", f"{peak:.0f} GFLOP/s"
    ax.loglog(xs[:2], xs[:2] * peak / ridge, color=COLORS["red"], label=f"memory's roof: {memory}")
    ax.loglog(xs[1:], [peak, peak], color=COLORS["orange"], label=f"arithmetic's roof: {arithmetic}")
    ax.loglog(intensity, rate / 1e9, "o:", color=COLORS["blue"], label="one pass, with its number of tokens")
    for tokens, (x, y) in roof.passes.items():
        below = 2, scaled(-14)
        ax.annotate(str(tokens), (x, y / 1e9), below, textcoords="offset points", size=scaled(9), color=INK)
    ax.set(xlabel="arithmetic intensity (FLOPs for each byte of weights)", ylabel="speed (GFLOP/s)")
    lowest, highest = min(rate.min() / 1e9, xs[0] * peak / ridge), max(rate.max() / 1e9, peak)
    ax.set(xlim=xs[[0, 2]], ylim=(lowest / 1.5, highest * 1.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
    if highest / lowest < 30:
        ax.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
    ax.legend(frameon=False, loc="lower right", fontsize=scaled(9))
    ax.set_title(printable(roof.name), loc="left", size=scaled(11), parse_math=False)
    return figure


def time_by_operation(source: Model | Times, *, ax: Axes | None = None) -> Figure:
    """One bar for each of `{label: measure.time_by_operation(...)}`, or for three passes of a model."""
    times = _three_passes(source) if isinstance(source, Model) else source
    if not (isinstance(times, Mapping) and times and all(isinstance(t, Mapping) for t in times.values())):
        raise LlamalabError(f"Expected a model, or {{label: {{part: seconds}}}}, not {brief(source)}.")
    parts = list(dict.fromkeys(part for bar in times.values() for part in bar))
    seconds = np.array([[number("A time", bar.get(p, 0), least=0) for p in parts] for bar in times.values()])
    totals = [number("A bar's total", total, above=0) for total in seconds.sum(axis=1)]
    shares = 100 * seconds / np.array(totals)[:, None]
    figure, ax = panel(ax, (7.5, 1.2 + 0.55 * len(times)))
    for column, part in enumerate(parts):
        widths, left = shares[:, column], shares[:, :column].sum(axis=1)
        color = [*COLORS.values()][column % len(COLORS)]
        bars = ax.barh(range(len(times)), widths, 0.66, left, color=color, label=printable(str(part)))
        labels = [f"{width:.0f}%" if width >= 5 else "" for width in widths]
        ax.bar_label(bars, labels, label_type="center", size=scaled(9), color=INK if column == 1 else PAPER)
    names = [f"{printable(str(name))}\n{_duration(total)}" for name, total in zip(times, totals, strict=True)]
    ax.set_yticks(range(len(times)), names, parse_math=False)
    ax.set(xlabel="share of the time (%)", xlim=(0, 100), ylim=(len(times) - 0.5, -0.5))
    legend = ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=scaled(9))
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _three_passes(model: Model) -> Times:
    tokens, depth = min(128, model.config.context), min(4000, model.config.context - 1)
    return {
        f"prefill of {tokens} tokens": measure.time_by_operation(model, tokens),
        "decode, at the start": measure.time_by_operation(model),
        f"decode, after {depth:,} tokens": measure.time_by_operation(model, depth=depth),
    }
