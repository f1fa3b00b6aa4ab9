"""A model's loss along its context, which shows where it stops coping with the length."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from llamalab._errors import LlamalabError, brief, whole_number
from llamalab.drawing.style import COLORS, INK, panel, scaled
from llamalab.plots.rope import DASHES, label, name_lines

POINTS = 48  # one token's loss is mostly noise, so each point is the mean over a stretch of positions


def loss_by_position(losses: Any, *, trained_context: int | None = None, ax: Axes | None = None) -> Figure:
    """Plot what `measure.loss_by_position` returns, or a dict of several such results by name.

    A line marks `trained_context`, the length that the model was trained on.
    """
    named = losses if isinstance(losses, Mapping) and losses else {"": losses}
    curves = {str(name): _checked(values) for name, values in named.items()}
    if trained_context is not None:
        whole_number("trained_context", trained_context, 1)
    longest = max(map(len, curves.values()))
    step = int(np.ceil(longest / POINTS))

    figure, ax = panel(ax)
    lines = []
    for values, color, dashes in zip(curves.values(), cycle(COLORS.values()), cycle(DASHES)):
        stretches = np.array_split(np.arange(len(values)), int(np.ceil(len(values) / step)))
        positions = [stretch.mean() + 1 for stretch in stretches]
        means = [values[stretch].mean() for stretch in stretches]
        lines += ax.plot(
            positions, means, color=color, linestyle=dashes, marker="o" if len(means) < 3 else ""
        )
    ax.set(xlabel="position (tokens)", ylabel="loss (nats)", xlim=(0, longest + 1), ylim=(0, None))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    ax.grid(axis="y")
    if trained_context and trained_context <= longest:
        ax.axvline(trained_context, color=INK, linewidth=0.7, zorder=1)
        ax.annotate(
            f"trained on {trained_context:,}", (trained_context, 1), (0, 3), ax.get_xaxis_transform(),
            "offset points", ha="center", va="bottom", fontsize=scaled(9), color=INK,
        )  # fmt: skip
    if any(curves):
        name_lines(ax, lines, [label(name) for name in curves], loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _checked(losses: Any) -> np.ndarray:
    with suppress(TypeError, ValueError):
        values = np.asarray(losses, np.float64)
        if values.ndim == 1 and values.size:
            return values
    raise LlamalabError(
        f"Expected the losses from measure.loss_by_position, or a dict of them, not {brief(losses)}."
    )
