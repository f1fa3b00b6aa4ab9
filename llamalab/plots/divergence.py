"""The relative error between two traces, by block and token."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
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
    name, token = place_to_look(comparison)
    figure = DistanceMaps(comparison).plot(
        comparison.tolerance, name, token, ring=comparison.first is not None
    )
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

    def __init__(self, comparison: Comparison) -> None:
        self.distances = comparison.distances
        self.stages = stages(list(self.distances))
        self.tokens = max(map(len, self.distances.values()))
        self.worst = np.array([np.fmax.reduce(self.rows(names)) for names in self.stages.values()])

    def rows(self, names: list[str]) -> np.ndarray:
        """The relative errors, (names, tokens), with NaN where neither trace has the token."""
        table = np.full((len(names), self.tokens), np.nan)
        for row, name in zip(table, names, strict=True):
            row[: len(self.distances[name])] = self.distances[name]
        return table

    def stage_of(self, name: str) -> str:
        return next(stage for stage, names in self.stages.items() if name in names)

    def step_labels(self, stage: str) -> list[str]:
        return [printable(name.removeprefix(f"blk.{stage}.")) for name in self.stages[stage]]

    def title(self, stage: str) -> str:
        return {"in": "before the blocks", "out": "after the blocks"}.get(
            stage, f"the steps of block {stage}"
        )

    def plot(self, tolerance: float, name: str, token: int, *, ring: bool = True) -> Figure:
        """Open the block that holds `name`, and put a ring on this token."""
        figure, (overview, close_up) = subplots(1, 2, size=(scaled(7.8), scaled(3.9)))
        stage, labels = self.stage_of(name), list(self.stages)
        names = self.stages[stage]
        norm, colours = LogNorm(LEAST, MOST), _colours(tolerance)
        look: dict[str, Any] = dict(ms=scaled(14), mfc="none", mec="#0072B2", mew=2, clip_on=False, zorder=5)
        look["path_effects"] = [withStroke(linewidth=4.5, foreground=PAPER)]  # blue alone is lost on dark red
        for ax, table, row, title in (
            (overview, self.worst, labels.index(stage), "the worst step of each block"),
            (close_up, self.rows(names), names.index(name), self.title(stage)),
        ):
            image = ax.imshow(table.clip(LEAST, MOST), colours, norm, aspect="auto", interpolation="nearest")
            ax.plot([token], [row], "o", visible=ring, in_layout=False, **look)
            ax.set_xlabel("token")
            ax.set_title(title, fontsize=scaled(10), color=INK)
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))

        every = 1 if len(labels) < 16 else 5 if len(labels) < 60 else 10
        ticks = sorted({0, *range(1 + every, len(labels) - every // 2 - 1, every), len(labels) - 1})
        ticks = ticks if every > 1 else list(range(len(labels)))
        overview.set_yticks(ticks, [labels[tick] for tick in ticks])
        overview.set_ylabel("block")
        steps = [label[:24] for label in self.step_labels(stage)]
        close_up.set_yticks(range(len(steps)), steps, parse_math=False, size=scaled(min(9, 160 / len(steps))))
        bar = figure.colorbar(image, ax=[overview, close_up], pad=0.02, aspect=28)
        bar.set_label("relative error (grey: within tolerance)", color=INK)
        bar.ax.tick_params(labelsize=scaled(9), labelcolor=INK)
        return figure


def _colours(tolerance: float) -> ListedColormap:
    """Greys up to the tolerance, and then yellow to red."""
    greys = round(256 * float(np.clip(np.log(tolerance / LEAST) / np.log(MOST / LEAST), 0, 1)))
    within = colormaps["Greys"](np.linspace(0.08, 0.36, greys))
    return ListedColormap(np.vstack([within, colormaps["YlOrRd"](np.linspace(0.2, 1, 256 - greys))]))
