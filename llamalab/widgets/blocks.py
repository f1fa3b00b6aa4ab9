"""Block anatomy: one weight of a real matrix, followed into the bytes of a quantised block."""

from dataclasses import replace
from html import escape

import ipywidgets
import numpy as np
from matplotlib.collections import LineCollection

from llamalab._display import printable
from llamalab._errors import LlamalabError, brief, one_of
from llamalab.drawing.style import COLORS, INK, subplots
from llamalab.files.anatomy import GROUP, PARTS, Weight, dissect, pack
from llamalab.files.blocks import DECODERS, Array, Bytes
from llamalab.files.tensor import BLOCKS, slice_rows
from llamalab.sources.opening import FileSource, as_file
from llamalab.widgets.base import Panel, Picture, as_text, row
from llamalab.widgets.token_text import SMALL

TINTS = {
    "scale": COLORS["orange"] + "70",
    "d": COLORS["orange"] + "70",
    "dmin": COLORS["purple"] + "70",
    "scales and mins": COLORS["green"] + "60",
    "codes": COLORS["sky"] + "40",
}
MARK = f"outline:2px solid {COLORS['red']};outline-offset:-1px"


class Levels(Picture):
    """A block's weights among the levels that they may take, and below them what rounding did."""

    def __init__(self) -> None:
        figure, (self._top, self._bottom) = subplots(2, 1, size=(8, 3.7), sharex=True, height_ratios=(3, 1))
        self._levels = LineCollection([], colors="#C4C4C4", linewidths=0.6, zorder=1)
        self._top.add_collection(self._levels)
        (self._before,) = self._top.plot([], "o", color=INK, fillstyle="none", mew=0.7, label="before")
        (self._after,) = self._top.plot([], "o", color=COLORS["blue"], mew=0, label="as stored")
        self._errors = self._bottom.stairs([0], [0, 1], fill=True, color=COLORS["blue"])
        self._gone = self._bottom.text(
            0.5, 0.5, "unknown: the file has only the rounded weights", ha="center", va="center",
            color=INK, transform=self._bottom.transAxes,
        )  # fmt: skip
        self._cursors = [ax.axvline(0, color=COLORS["red"], linewidth=1, zorder=1) for ax in figure.axes]
        self._top.set(ylabel="weight")
        self._bottom.set(xlabel="column", ylabel="error")
        self._bottom.xaxis.get_major_locator().set_params(integer=True)
        super().__init__(figure)

    def show(self, start: int, column: int, before: Array | None, after: Array, levels: np.ndarray) -> None:
        """`levels` has a row for each group."""
        columns, crowded = start + np.arange(len(after)), levels.shape[1] > 16
        edges = np.append(columns, columns[-1] + 1) - 0.5
        self._levels.set_segments(
            [
                [(left, level), (left + GROUP, level)]
                for left, group in zip(edges[:-1:GROUP], levels, strict=True)
                for level in (group[15::16] if crowded else group)
            ]
        )
        self._levels.set_label("every 16th level" if crowded else "levels")
        size = 8 if len(after) == GROUP else 4.5
        self._before.set(data=([], []) if before is None else (columns, before), markersize=size)
        self._after.set(data=(columns, after), markersize=0.6 * size)
        errors = 0 * after if before is None else after - before
        self._errors.set_data(errors, edges)
        self._gone.set_visible(before is None)
        for cursor in self._cursors:
            cursor.set_xdata([column, column])
        reach = max(np.abs(levels).max(), np.abs(after - errors).max()) or 1
        self._top.set(xlim=(edges[0], edges[-1]), ylim=(-1.1 * reach, 1.1 * reach))
        worst = 1.1 * max(reach / 14, np.abs(errors).max())  # about the same in each format, to compare them
        self._bottom.set_ylim(-worst, worst)
        shown = [self._before] * (before is not None) + [self._after, self._levels]
        self._top.legend(
            handles=shown, loc="lower left", bbox_to_anchor=(0, 0.97), ncols=3, frameon=False, labelcolor=INK
        )
        self.redraw(layout=True)


class BlockAnatomy(Panel):
    """Choose a weight and a format, and see the block that holds it: its levels, its bytes and its sum."""

    def __init__(
        self, source: FileSource = None, tensor: str | None = None, *, format: str | None = None
    ) -> None:
        file = as_file(source)
        self._matrices = {name: t for name, t in file.tensors.items() if len(t.shape) in (2, 3) and t.size}
        if not self._matrices:
            raise LlamalabError(f"{file.path.name} has no matrices, so there is nothing to quantise.")
        if tensor is None:
            tensor = next((name for name in self._matrices if "ffn_down" in name), next(iter(self._matrices)))
        if not isinstance(tensor, str) or tensor not in self._matrices:
            example = brief(next(iter(self._matrices)))
            raise LlamalabError(
                f"{file.path.name} has no matrix {brief(tensor)}. One that it has is {example}."
            )
        if format is None:
            format = self._matrices[tensor].type if self._matrices[tensor].type in PARTS else "Q4_0"
        format = one_of("format", format.upper() if isinstance(format, str) else format, tuple(PARTS))
        names = [(printable(name), name) for name in self._matrices]
        self._tensor = ipywidgets.Dropdown(options=names, value=tensor, description="matrix")
        self._format = ipywidgets.ToggleButtons(
            options=list(PARTS), value=format, style={"button_width": "70px"}
        )
        self._expert = ipywidgets.BoundedIntText(description="expert", layout={"width": "180px"})
        self._row = ipywidgets.BoundedIntText(description="row", layout={"width": "180px"})
        self._column = ipywidgets.IntSlider(description="column", layout={"width": "480px"})
        self._title, self._picture, self._bytes = ipywidgets.HTML(), Levels(), ipywidgets.HTML()
        controls = row(self._tensor, self._format), row(self._expert, self._row, self._column)
        super().__init__(*controls, self._title, self._picture, self._bytes)
        self._watch([self._tensor, self._format, self._expert, self._row, self._column], self._update)

    def _update(self) -> None:
        matrix, kind = self._matrices[self._tensor.value], self._format.value
        experts, rows, columns = (1, *matrix.shape)[-3:]  # a mixture stacks its experts' matrices
        self._expert.layout.display = None if len(matrix.shape) == 3 else "none"
        # A smaller matrix may pull these back, and that calls us again: so clamp for ourselves as well.
        at, column = min(self._row.value, rows - 1), min(self._column.value, columns - 1)
        expert = min(self._expert.value, experts - 1)
        self._expert.max, self._row.max, self._column.max = experts - 1, rows - 1, columns - 1
        count, nbytes = BLOCKS[kind]
        number, index = divmod(column, count)
        start, first = number * count, expert * rows + at
        line = slice_rows(replace(matrix, shape=(experts * rows, columns)), first, first + 1)
        if matrix.type == kind:
            before, block = None, line.data.reshape(-1, nbytes)[number]
            origin = "These are the file's own bytes."
        else:
            before = np.pad(line.to_float32()[0], (0, -columns % count))[start : start + count]
            block = pack(before, kind)
            origin = f"Rounded here from {matrix.type}."
            if columns % count:
                origin += (
                    f" No file could store this matrix so: a row of {columns} is not a whole number of"
                    " blocks. Zeros fill the last one here."
                )
        with np.errstate(invalid="ignore", over="ignore"):
            after = DECODERS[kind](block[None])[0]
        if not np.isfinite(after).all():
            raise LlamalabError("This block is damaged: its scale is infinite, or is not a number.")
        levels = np.array([dissect(block, kind, each).levels for each in range(0, count, GROUP)])
        self._picture.show(start, column, before, after, levels)

        facts = f"<b>{kind}</b>: {count} weights in {nbytes} bytes, or {8 * nbytes / count:g} bits each."
        if before is not None and before.any():
            facts += (
                f" The error is {np.linalg.norm(after - before) / np.linalg.norm(before):.1%} of their size."
            )
        name = f"{matrix.name}, expert {expert}" if len(matrix.shape) == 3 else matrix.name
        where = escape(printable(f"{name}, row {at}, columns {start} to {start + count - 1}. {origin}"))
        self._title.value = as_text(facts) + as_text(where, SMALL)
        weight = dissect(block, kind, index)
        place = f"{f'the {weight.nibble} four bits of ' if weight.nibble else ''}byte {weight.byte}"
        was = "" if before is None else f" It was {before[index]:.4g}."
        story = (
            f"Column {column} has the code <b>{weight.code}</b>, in {place}. "
            f"So it is {weight.formula} = <b>{after[index] + 0:.4g}</b>.{was}"
        )
        self._bytes.value = _strip(block, kind, weight) + as_text(story.replace("-", "−"), "margin-top:4px")


def _strip(block: Bytes, kind: str, weight: Weight) -> str:
    """The bytes in hexadecimal, tinted by part. Those that `weight` needs are outlined."""
    parts = [part for part, size in PARTS[kind].items() for _ in range(size)]
    cells = []
    for at, (part, byte) in enumerate(zip(parts, block, strict=True)):
        high, low = f"{byte >> 4:x}", f"{byte & 15:x}"
        if at == weight.byte:
            high = high if weight.nibble == "low" else f"<b><u>{high}</u></b>"
            low = low if weight.nibble == "high" else f"<b><u>{low}</u></b>"
        mark = MARK if at == weight.byte or at in weight.scale_bytes else ""
        style = f"width:21px;text-align:center;background:{TINTS[part]};{mark}"
        cells.append(f'<span title="byte {at}" style="{style}">{high}{low}</span>')
    key = " ".join(
        f'<span style="background:{TINTS[part]};padding:1px 5px">{part}: {size} bytes</span>'
        for part, size in PARTS[kind].items()
    )
    layout = "display:flex;flex-wrap:wrap;gap:2px;max-width:782px;font:12px/22px monospace;margin:4px 0"
    return as_text(key, "font-size:12px") + as_text("".join(cells), layout)
