"""The GGUF explorer: a map of the file, its keys and its tensors, all leading to the bytes."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from llamalab._display import html_table, printable, size_text
from llamalab._errors import LlamalabError, brief
from llamalab.files.regions import Region, regions
from llamalab.files.tensor import Tensor
from llamalab.sources.opening import FileSource, as_file
from llamalab.widgets import hexview
from llamalab.widgets.filemap import FileMap
from llamalab.widgets.finding import Match, Search
from llamalab.widgets.moving import Control, MovingFigure, NumberBox, SearchList, Slider

MOST_MATCHES = 1000  # lines in a list
WINDOW = (48, 128)  # the rows and columns of a tensor that are drawn
SAVED_WINDOW = (8, 32)  # the same in a saved copy, for every tensor but the one at which it opens
BINS = 41


class GGUFExplorer(MovingFigure):
    """Any GGUF file, byte by byte. `select` names the key or the tensor to show first."""

    script = "explorer.js"

    def __init__(self, source: FileSource = None, *, select: str | None = None) -> None:
        if not isinstance(select, str | None):
            raise LlamalabError(f"select must be the name of a key or a tensor, not {brief(select)}.")
        self._file = file = as_file(source)
        self._regions = everything = regions(file)
        self._index = {region: index for index, region in enumerate(everything)}
        self._entries = {region.name: region for region in everything if region.section == "tensor table"}
        named = (r for r in everything if r.name == select and r.section in ("metadata", "tensor data"))
        if not (first := everything[0] if select is None else next(named, None)):
            raise LlamalabError(f"{file.path.name} has no key or tensor called {brief(select)}.")

        name = f"{len(file.parts)} files" if len(file.parts) > 1 else file.path.name
        self._map = FileMap(name + " (big-endian)" * file.big_endian, everything)
        self._search = Search(everything)
        self._keys = SearchList("keys", placeholder="Search keys, values, tokens and ids", runs="both")
        self._tensors = SearchList("tensors", placeholder="Search tensors by name or type", runs="both")
        self._region = Slider("region", range(len(everything)), self._index[first], runs="ahead", hidden=True)
        self._position = NumberBox("position", range(1))
        self._chosen = first  # stays as it is while `_saved` visits every region
        self._fill_lists()
        super().__init__(self._keys, self._tensors, self._region, self._position)

    def _fit_position(self) -> None:
        unit, count = hexview.positions(self._regions[self._region.value])
        self._position.options = range(max(count, 1))
        self._position.label = f"from {unit or 'byte'}"
        self._position.disabled = not count

    def _changed(self, control: Control) -> None:
        if control is self._region:
            self._chosen = self._regions[control.value]
            self._position.value = 0
            self._fit_position()
        elif control is self._keys:
            self._fill(self._keys, self._search.keys(control.value))
        elif control is self._tensors:
            self._fill(self._tensors, self._search.tensors(control.value))

    def _fill_lists(self) -> None:
        self._changed(self._keys)
        self._changed(self._tensors)

    def _fill(self, control: SearchList, found: Iterator[Match]) -> None:
        entries = []
        for match in islice(found, MOST_MATCHES):
            moves = {"region": self._index[match.region]}
            if match.position is not None:
                moves["position"] = match.position
            entries.append((printable(match.label), moves))
        control.entries = entries
        if len(entries) == MOST_MATCHES:
            control.status = f"the first {MOST_MATCHES:,}; search for others"
        elif entries:
            control.status = f"{len(entries)} listed"
        else:
            control.status = "nothing found" if control.value else "the file has none"

    def _data(self) -> dict[str, Any]:
        self._fit_position()
        return self._view_of(self._chosen, self._position.value, WINDOW)

    def _saved(self) -> str:
        """A saved copy has the whole of both lists, and searches them by itself."""
        self._fill(self._keys, self._search.keys(""))
        self._fill(self._tensors, self._search.tensors(""))
        self._keys.status, self._tensors.status = "Searching for a token needs Python.", ""
        try:
            return super()._saved()
        finally:
            self._fill_lists()
            self._frame = self._new_frame()

    def _saved_data(self) -> dict[str, Any]:
        """One page of each region. The position's box is held to that page."""
        region = self._regions[self._region.value]
        position, window = (self._position.value, WINDOW) if region is self._chosen else (0, SAVED_WINDOW)
        self._fit_position()
        self._position.options = range(position, position + 1)
        return self._view_of(region, position, window)

    def _view_of(self, region: Region, position: int, window: tuple[int, int]) -> dict[str, Any]:
        view = {
            "region": self._index[region],
            "strips": self._map.strips(region),
            "tables": self._tables(region, position),
        }
        if region.tensor and region.tensor.size:
            try:
                view["patch"] = _patch(region.tensor, position, window)
            except LlamalabError as error:  # its bytes are still worth seeing
                view["caption"] = str(error)
        return view

    def _tables(self, region: Region, position: int) -> list[dict[str, Any]]:
        """The region's bytes. A tensor's come after its entry in the tensor table."""
        name, tensor, tables = region.name[:120], region.tensor, []
        title = f"{name}: {size_text(region.nbytes)}"
        if region.section == "tensor table":
            title = f"{name}, in the tensor table: {size_text(region.nbytes)}"
        if tensor:
            tables.append(hexview.table(f"{name}, in the tensor table", self._entries[tensor.name]))
            title = f"Its data: {tensor.shape} in {tensor.type}, {size_text(tensor.nbytes)}"
            if padding := region.nbytes - tensor.nbytes:
                title += f", then {size_text(padding)} of padding"
        if len(self._file.parts) > 1:
            title += f", in {region.path.name}"
        return [*tables, hexview.table(title, region, position)]

    def _still(self) -> str:
        columns = ("offset", "digits", "role", "meaning")
        header = ("offset", "bytes, in hexadecimal", "field", "meaning")
        return "".join(
            html_table(table["title"], [[row[key] for key in columns] for row in table["rows"]], header)
            for table in self._frame["tables"]
        )


def _patch(tensor: Tensor, first: int, window: tuple[int, int]) -> dict[str, Any]:
    """Some rows and columns from value `first` on, and the histogram of those same values.

    A tensor of more than two dimensions counts as all its rows, one below the other.
    """
    width = (tensor.shape or (1,))[-1]
    top, left = divmod(first, width)
    is_vector = width == tensor.size
    columns = min(window[0] * window[1] if is_vector else window[1], width - left)
    rows = range(top, min(top + window[0], tensor.size // width))
    values = np.stack([hexview.decoded(tensor, row * width + left, columns) for row in rows])
    finite = values[np.isfinite(values)].astype(float)
    limit = float(np.abs(finite).max(initial=0)) or 1.0
    counts, _ = np.histogram(finite, BINS, (-limit, limit))
    return {"top": top, "left": left, "values": values, "limit": limit, "counts": counts.tolist()}
