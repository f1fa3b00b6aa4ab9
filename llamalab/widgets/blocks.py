"""Block anatomy: one weight of a real matrix, followed into the bytes of a quantised block."""

from dataclasses import replace
from html import escape
from typing import Any

import numpy as np

from llamalab._display import printable
from llamalab._errors import LlamalabError, brief, one_of
from llamalab.files.anatomy import GROUP, PARTS, Weight, dissect, pack
from llamalab.files.blocks import DECODERS, Array, Bytes
from llamalab.files.tensor import BLOCKS, Tensor, slice_rows
from llamalab.sources.opening import FileSource, as_file
from llamalab.widgets.base import as_text
from llamalab.widgets.moving import Control, Menu, MovingFigure, NumberBox, Slider

SAVED_ROWS, SAVED_COLUMNS = 8, 256  # the part of the matrix that a saved copy carries


class BlockAnatomy(MovingFigure):
    """Choose a weight and a format, and see the block that holds it: its levels, its bytes and its sum."""

    script = "blocks.js"

    def __init__(
        self, source: FileSource = None, tensor: str | None = None, *, format: str | None = None
    ) -> None:
        file = as_file(source)
        matrices = {name: t for name, t in file.tensors.items() if len(t.shape) in (2, 3) and t.size}
        if not matrices:
            raise LlamalabError(f"{file.path.name} has no matrices, so there is nothing to quantise.")
        if tensor is None:
            tensor = next((name for name in matrices if "ffn_down" in name), next(iter(matrices)))
        if not isinstance(tensor, str) or tensor not in matrices:
            example = brief(next(iter(matrices)))
            raise LlamalabError(
                f"{file.path.name} has no matrix {brief(tensor)}. One that it has is {example}."
            )
        if format is None:
            format = matrices[tensor].type if matrices[tensor].type in PARTS else "Q4_0"
        format = one_of("format", format.upper() if isinstance(format, str) else format, tuple(PARTS))
        self._matrices = matrices
        self._matrix = Menu("matrix", list(matrices), tensor, labels=[printable(name) for name in matrices])
        self._format = Menu("format", list(PARTS), format, runs="ahead")
        self._expert = NumberBox("expert", range(1))
        self._row = NumberBox("row", range(1), runs="both")
        self._column = Slider("column", range(1), runs="both", wide=True)
        super().__init__(self._matrix, self._format, self._expert, self._row, self._column)

    def _tensor(self) -> Tensor:
        return self._matrices[self._matrix.value]

    def _shape(self) -> tuple[int, ...]:
        """Experts, rows and columns. A mixture stacks its experts' matrices."""
        return (1, *self._tensor().shape)[-3:]

    def _fit_ranges(self) -> None:
        self._expert.hidden = len(self._tensor().shape) == 2
        for control, size in zip((self._expert, self._row, self._column), self._shape(), strict=True):
            control.options = range(size)
            control.value = control.within_range(control.value)

    def _changed(self, control: Control) -> None:
        self._fit_ranges()

    def _data(self) -> dict[str, Any]:
        self._fit_ranges()
        row, column = self._row.value, self._column.value
        count = BLOCKS[self._format.value][0]
        block = self._block(row, column // count)
        place = {"row": row, "column": column}
        return _layout(self._format.value) | {"place": place, "blocks": {f"{row} {column // count}": block}}

    def _saved_data(self) -> dict[str, Any]:
        """The blocks around the chosen weight. The controls are narrowed to them."""
        _, height, width = self._shape()
        self._row.options = rows = _window(self._row.value, SAVED_ROWS, height)
        self._column.options = columns = _window(self._column.value, SAVED_COLUMNS, width)
        count = BLOCKS[self._format.value][0]
        blocks = {}
        for row in rows:
            for start in columns[::count]:
                try:
                    block = self._block(row, start // count)
                except LlamalabError as error:
                    block = {"refusal": str(error)}
                blocks[f"{row} {start // count}"] = block
        data = _layout(self._format.value) | {"blocks": blocks}
        if (len(rows), len(columns)) != (height, width):
            data["note"] = (
                f"This copy has rows {rows[0]:,} to {rows[-1]:,} and columns {columns[0]:,} to "
                f"{columns[-1]:,}. The rest of the {height:,} × {width:,} matrix needs Python."
            )
        return data

    def _read_block(self, row: int, number: int) -> tuple[Array | None, Bytes]:
        """The weights before rounding, if the file has them, and the block's bytes."""
        matrix, kind = self._tensor(), self._format.value
        experts, rows, columns = self._shape()
        count, nbytes = BLOCKS[kind]
        first = self._expert.value * rows + row
        line = slice_rows(replace(matrix, shape=(experts * rows, columns)), first, first + 1)
        if matrix.type == kind:
            return None, line.data.reshape(-1, nbytes)[number]
        before = np.pad(line.to_float32()[0], (0, -columns % count)).reshape(-1, count)[number]
        return before, pack(before, kind)

    def _block(self, row: int, number: int) -> dict[str, Any]:
        """All that is shown of one block of a row, with a sentence for each of its weights."""
        kind = self._format.value
        count, nbytes = BLOCKS[kind]
        start = number * count
        before, block = self._read_block(row, number)
        with np.errstate(invalid="ignore", over="ignore"):
            after = DECODERS[kind](block[None])[0]
        if not np.isfinite(after).all():
            raise LlamalabError("This block is damaged: its scale is infinite, or is not a number.")

        facts = f"{kind}: {count} weights in {nbytes} bytes, or {8 * nbytes / count:g} bits each."
        if before is not None and before.any():
            error = np.linalg.norm(after - before.astype(float)) / np.linalg.norm(before.astype(float))
            facts += f" The error is {error:.1%} of their size."
        weights = [dissect(block, kind, index) for index in range(count)]
        levels = np.array([weight.levels for weight in weights[::GROUP]], np.float32)
        crowded = levels.shape[1] > 16
        return {
            "facts": facts,
            "origin": self._origin(row, start, start + count - 1),
            "start": start,
            "before": before,
            "after": after,
            "levels": levels[:, 15::16] if crowded else levels,
            "levelsLabel": "every 16th level" if crowded else "levels",
            "bytes": block,
            "stories": [
                _story(start + index, weight, after[index], None if before is None else before[index])
                for index, weight in enumerate(weights)
            ],
        }

    def _origin(self, row: int, first: int, last: int) -> str:
        matrix, kind = self._tensor(), self._format.value
        name = matrix.name if self._expert.hidden else f"{matrix.name}, expert {self._expert.value}"
        words = f"{printable(name)}, row {row}, columns {first} to {last}. "
        if matrix.type == kind:
            return words + "These are the file's own bytes."
        words += f"Rounded here from {matrix.type}."
        if matrix.shape[-1] % BLOCKS[kind][0]:
            words += (
                f" No file could store this matrix so: a row of {matrix.shape[-1]} is not a whole number of"
                " blocks. Zeros fill the last one here."
            )
        return words

    def _still(self) -> str:
        (block,) = self._frame["blocks"].values()
        story = block["stories"][self._frame["place"]["column"] - block["start"]]
        lines = [block["facts"], block["origin"], block["bytes"].tobytes().hex(" "), story]
        return "".join(as_text(escape(line)) for line in lines)


def _window(index: int, size: int, length: int) -> range:
    """The stretch that holds `index`, when `length` is cut into stretches of `size`."""
    start = index // size * size
    return range(start, min(start + size, length))


def _layout(kind: str) -> dict[str, Any]:
    """What all the blocks of a format have in common: their parts, and the bytes that each weight needs."""
    count, nbytes = BLOCKS[kind]
    weights = [dissect(np.zeros(nbytes, np.uint8), kind, index) for index in range(count)]
    places = [{"byte": each.byte, "nibble": each.nibble, "scaleBytes": each.scale_bytes} for each in weights]
    return {"parts": list(PARTS[kind].items()), "places": places}


def _story(column: int, weight: Weight, value: float, original: float | None) -> str:
    place = f"the {weight.nibble} four bits of byte {weight.byte}" if weight.nibble else f"byte {weight.byte}"
    story = f"Column {column} has the code {weight.code}, in {place}."
    story += f" So it is {weight.formula} = {value + 0:.4g}."
    if original is not None:
        story += f" It was {original:.4g}."
    return story.replace("-", "−")
