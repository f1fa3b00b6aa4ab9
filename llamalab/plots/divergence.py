"""The relative error between two traces, by block and token."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from llamalab._display import printable
from llamalab.drawing.style import INK, PAPER, scaled, subplots
from llamalab.measure.divergence import TOLERANCE, Activations, Comparison, compare_traces

LEAST, MOST = 1e-8, 1.0  # the ends of the colour scale


def trace_distance(healthy: Activations, suspect: Activations, *, tolerance: float = TOLERANCE) -> Figure:
    """Each block's worst relative error at each token, beside every step of the first block to diverge."""
    comparison = compare_traces(by_token(healthy), by_token(suspect), tolerance=tolerance)
    figure, (left, right) = subplots(1, 2, size=(scaled(7.8), scaled(3.9)))
    maps = DistanceMaps(left, right, comparison)
    maps.show(comparison.tolerance, *place_to_look(comparison), ring=comparison.first is not None)
    title = "No divergence"
    if comparison.first:
        title = "First divergence: {:.50}, token {}".format(*comparison.first)
    figure.suptitle(printable(title), color=INK, fontsize=scaled(11), parse_math=False)
    return figure


def by_token(trace: Any) -> Any:
    """A trace without its recurrent states, which have no row for each token. `ssm_heads` reads from them."""
    if isinstance(trace, list | tuple):
        return [by_token(step) for step in trace]
    if isinstance(trace, Mapping):
        return {name: value for name, value in trace.items() if not str(name).endswith(".ssm_state")}
    return trace


def place_to_look(comparison: Comparison) -> tuple[str, int]:
    """The first divergence, or else the largest relative error."""
    worst = max(comparison.distances, key=lambda name: comparison.distances[name].max())
    return comparison.first or (worst, int(comparison.distances[worst].argmax()))


def stages(names: list[str]) -> dict[str, list[str]]:
    """The names by block, with "in" for those before the blocks and "out" for those after."""
    groups: dict[str, list[str]] = {}
    outside = "in"
    for name in names:
        block = re.match(r"blk\.(\d+)\.", name)
        if block or name in ("output_norm", "logits"):
            outside = "out"
        groups.setdefault(block[1] if block else outside, []).append(name)
    return groups


class DistanceMaps:
    """An overview and a close-up. Both read downwards, in the order of the forward pass."""

    def __init__(self, overview: Axes, close_up: Axes, comparison: Comparison) -> None:
        self.axes, self.stages = (overview, close_up), stages(list(comparison.distances))
        self.tokens = max(map(len, comparison.distances.values()))
        self.rows = {
            name: np.pad(row.clip(LEAST, MOST), (0, self.tokens - len(row)), constant_values=np.nan)
            for name, row in comparison.distances.items()
        }
        worst = np.array([np.fmax.reduce([self.rows[n] for n in names]) for names in self.stages.values()])
        norm = LogNorm(LEAST, MOST)
        self.images = [
            ax.imshow(worst, norm=norm, aspect="auto", interpolation="nearest") for ax in self.axes
        ]
        ring: dict[str, Any] = dict(ms=scaled(14), mfc="none", mec="#0072B2", mew=2, clip_on=False, zorder=5)
        ring["path_effects"] = [withStroke(linewidth=4.5, foreground=PAPER)]  # blue alone is lost on dark red
        self.rings = [ax.plot([0], [0], "o", **ring)[0] for ax in self.axes]
        for ax, marker in zip(self.axes, self.rings, strict=True):
            marker.set_in_layout(False)
            ax.set_xlabel("token")
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        labels = list(self.stages)
        every = 1 if len(labels) < 16 else 5 if len(labels) < 60 else 10
        ticks = sorted({0, *range(1 + every, len(labels) - every // 2 - 1, every), len(labels) - 1})
        ticks = ticks if every > 1 else list(range(len(labels)))
        overview.set_yticks(ticks, [labels[tick] for tick in ticks])
        overview.set_ylabel("block")
        overview.set_title("the worst step of each block", fontsize=scaled(10), color=INK)
        bar = overview.figure.colorbar(self.images[0], ax=list(self.axes), pad=0.02, aspect=28)
        bar.set_label("relative error (grey: within tolerance)", color=INK)
        bar.ax.tick_params(labelsize=scaled(9), labelcolor=INK)

    def show(self, tolerance: float, name: str, token: int, *, ring: bool = True) -> None:
        """Open the block that holds `name`, and put a ring on this token."""
        index, (stage, names) = next(item for item in enumerate(self.stages.items()) if name in item[1][1])
        close_up, image = self.axes[1], self.images[1]
        image.set_data([self.rows[each] for each in names])
        image.set_extent((-0.5, self.tokens - 0.5, len(names) - 0.5, -0.5))
        labels = [printable(each.removeprefix(f"blk.{stage}."))[:24] for each in names]
        close_up.set_yticks(
            range(len(names)), labels, parse_math=False, size=scaled(min(9, 160 / len(names)))
        )
        close_up.set_ylim(len(names) - 0.5, -0.5)
        title = {"in": "before the blocks", "out": "after the blocks"}.get(
            stage, f"the steps of block {stage}"
        )
        close_up.set_title(title, fontsize=scaled(10), color=INK)
        for each, marker, row in zip(self.images, self.rings, (index, names.index(name)), strict=True):
            each.set_cmap(_colours(tolerance))
            marker.set(data=([token], [row]), visible=ring)


def _colours(tolerance: float) -> ListedColormap:
    """Greys up to the tolerance, and then yellow to red."""
    greys = round(256 * float(np.clip(np.log(tolerance / LEAST) / np.log(MOST / LEAST), 0, 1)))
    within = colormaps["Greys"](np.linspace(0.08, 0.36, greys))
    return ListedColormap(np.vstack([within, colormaps["YlOrRd"](np.linspace(0.2, 1, 256 - greys))]))
