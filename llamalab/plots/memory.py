"""Where the bytes go: in a file, and in memory."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llamalab._display import printable, size_text
from llamalab._errors import number, whole_number
from llamalab.drawing.style import COLORS, INK, PAPER, panel, scaled
from llamalab.files.regions import SECTIONS, Region, regions
from llamalab.sizing.accounting import (
    GROUPS,
    MOST_TOKENS,
    MemoryTable,
    format_label,
    tensor_group,
    usual_table,
)
from llamalab.sizing.outlines import MemorySource
from llamalab.sources.opening import FileSource, as_file

PART_COLORS = {
    "header": COLORS["red"], "metadata": COLORS["purple"], "tensor table": COLORS["sky"],
    "padding": COLORS["grey"], "tensor data": COLORS["blue"],
    "embedding": COLORS["green"], "attention": COLORS["orange"], "feed-forward": COLORS["blue"],
    "output": COLORS["purple"], "vectors": COLORS["red"], "other": COLORS["sky"],
}  # fmt: skip


def purpose(region: Region) -> str:
    """A tensor's group, or the section of anything else."""
    return tensor_group(region.name, region.tensor.shape) if region.tensor else region.section


def file_map(source: FileSource = None, *, ax: Axes | None = None) -> Figure:
    """A GGUF file to scale: one line for each kind of content, with a mark wherever it lies."""
    spans: dict[str, list[tuple[int, int]]] = {name: [] for name in (*SECTIONS, *GROUPS)}
    sizes: Counter[str] = Counter()
    file, position = as_file(source), 0  # the parts of a split file are laid end to end
    for region in regions(file):
        spans[purpose(region)].append((position, region.nbytes))
        sizes[purpose(region)] += region.nbytes
        position += region.nbytes
    names = [name for name in spans if spans[name]]
    unit, scale = _unit(position)
    figure, ax = panel(ax, (7.5, 1 + 0.3 * len(names)))
    for line, name in enumerate(names):
        bars = [(start / scale, size / scale) for start, size in spans[name]]
        ax.broken_barh(bars, (line - 0.36, 0.72), color=PART_COLORS[name], linewidth=0.6)
        text = size_text(sizes[name])
        ax.text(1.13, line, text, ha="right", va="center", size=scaled(9), transform=ax.get_yaxis_transform())
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel=f"offset in the file ({unit})", ylim=(len(names) - 0.5, -0.5))
    ax.set_xlim(-0.01 * position / scale, position / scale)
    return figure


def memory_bars(
    table: MemoryTable | MemorySource,
    *,
    context: int = 0,
    budget: float | None = None,
    cache_type: str = "f16",
    engine: str = "llama.cpp",
    ax: Axes | None = None,
) -> Figure:
    """One bar for each format, divided by group. `table` may also be anything that `memory_table` takes.

    `context` adds the engine's cache for so many tokens, and `budget` draws a line at so many bytes.
    """
    if not isinstance(table, MemoryTable):
        table = usual_table(table)
    parts = {group: [sizes[group] for sizes in table.nbytes.values()] for group in table.parameters}
    if number("context", whole_number("context", context), most=MOST_TOKENS):
        cache = table.cache_bytes(context, cache_type, engine=engine)
        parts[f"{cache_type.upper()} cache"] = [cache] * len(table.nbytes)
    totals = np.sum(list(parts.values()), axis=0, dtype=float)
    longest = max(totals.max(), 0 if budget is None else number("budget", budget, above=0))
    unit, scale = _unit(longest)
    figure, ax = panel(ax, (7.5, 1.5 + 0.42 * len(totals)))

    lines, left = np.arange(len(totals)), np.zeros(len(totals))
    for name, sizes in parts.items():
        widths = np.array(sizes, float) / scale
        ax.barh(lines, widths, 0.66, left, label=name, color=PART_COLORS.get(name, COLORS["grey"]))
        left = left + widths
    for line, total in enumerate(totals):
        backing = {"facecolor": PAPER, "edgecolor": "none", "pad": 1}
        ax.text(
            (total + 0.012 * longest) / scale,
            line,
            size_text(total),
            va="center",
            size=scaled(9),
            bbox=backing,
        )
    handles = [*ax.containers[-len(parts) :]]
    if budget is not None:
        handles.append(ax.axvline(budget / scale, color=INK, linestyle="--", linewidth=1, label="budget"))  # type: ignore[arg-type]
    ax.set_yticks(lines, [format_label(dtype) for dtype in table.nbytes])
    whose = f", with {engine}'s cache for {context:,} tokens" if context else ""
    ax.set(xlabel=f"memory ({unit}){whose}", ylabel="weights")
    ax.set(xlim=(0, 1.13 * longest / scale), ylim=(len(totals) - 0.5, -0.5))
    ax.legend(
        handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=len(handles), frameon=False,
        fontsize=scaled(8.5), handlelength=1.2, handletextpad=0.4, columnspacing=1, borderaxespad=0,
    )  # fmt: skip
    ax.set_title(printable(table.name), loc="left", pad=scaled(22), size=scaled(11), parse_math=False)
    return figure


def _unit(nbytes: float) -> tuple[str, float]:
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next(((unit, scale) for unit, scale in units if nbytes >= scale), ("bytes", 1))
