"""The GGUF explorer: a map of the file, its keys and its tensors, all leading to the bytes."""

from collections.abc import Callable, Iterator
from html import escape
from itertools import islice
from typing import Any

import ipywidgets
import numpy as np

from llamalab._display import printable, size_text
from llamalab._errors import LlamalabError, brief
from llamalab.drawing.style import COLORS, DIVERGING, subplots
from llamalab.files.regions import Region, regions
from llamalab.files.tensor import Tensor
from llamalab.sources.opening import FileSource, as_file
from llamalab.widgets import hexview
from llamalab.widgets.base import Panel, Picture, as_text, row
from llamalab.widgets.filemap import FileMap
from llamalab.widgets.finding import Match, Search

MOST_MATCHES = 1000  # lines in a list
WINDOW = (48, 128)  # the rows and columns of a tensor that are drawn


class Finder(ipywidgets.VBox):
    """A search box above a list of what it finds."""

    def __init__(
        self, hint: str, find: Callable[[str], Iterator[Match]], choose: Callable[..., None]
    ) -> None:
        self.search = ipywidgets.Text(placeholder=hint, layout={"width": "auto"})
        self.list = ipywidgets.Select(rows=7, layout={"width": "auto"})
        self._count = ipywidgets.HTML()
        self._find, self._listening = find, True
        super().__init__(
            [self.search, self.list, self._count], layout={"flex": "1 1 300px", "min_width": "0"}
        )
        self._refresh()
        self.search.observe(self._refresh, "value")

        def picked(change: Any) -> None:
            if self._listening and change.new is not None:
                choose(*self._matches[change.new][1:])

        self.list.observe(picked, "index")

    def _refresh(self, *_: Any) -> None:
        self._matches = list(islice(self._find(self.search.value), MOST_MATCHES))
        self._quietly("options", [(printable(m.label), i) for i, m in enumerate(self._matches)])
        self._quietly("index", None)
        count = len(self._matches)
        words = f"the first {count:,}; search for others" if count == MOST_MATCHES else f"{count} listed"
        self._count.value = as_text(
            words if count else "nothing found" if self.search.value else "the file has none",
            "font-size:11px;opacity:0.7",
        )

    def mark(self, region: Region, position: int) -> None:
        """Highlight a region that was chosen elsewhere, or nothing if it is not listed."""
        same = [index for index, match in enumerate(self._matches) if match.region is region]
        exact = [index for index in same if self._matches[index].position == position]
        self._quietly("index", next(iter(exact + same), None))

    def _quietly(self, name: str, value: Any) -> None:
        self._listening = False
        try:
            setattr(self.list, name, value)
        finally:
            self._listening = True


class Patch(Picture):
    """Some rows and columns of a tensor as colours, beside the spread of those same values."""

    def __init__(self) -> None:
        figure, (self._left, self._right) = subplots(
            1, 2, size=(8.5, 2.3), width_ratios=(2, 1), gridspec_kw={"wspace": 0.08}
        )
        self._image = self._left.imshow([[0]], cmap=DIVERGING, aspect="auto", interpolation="nearest")
        self._counts = self._right.stairs([1], [0, 1], fill=True, color=COLORS["blue"])
        figure.colorbar(self._image, pad=0.02, label="value").ax.tick_params(labelsize=8)
        self._left.set(xlabel="column", ylabel="row")
        self._left.yaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        self._right.set(xlabel="value, in the part shown", ylabel="count")
        super().__init__(figure)

    def show(self, tensor: Tensor, first: int) -> None:
        """A tensor of more than two dimensions is drawn as all its rows, one below the other."""
        width = (tensor.shape or (1,))[-1]
        top, left = divmod(first, width)
        columns = min(WINDOW[1] if width < tensor.size else 8192, width - left)
        rows = range(top, min(top + WINDOW[0], tensor.size // width))
        values = np.stack([hexview.decoded(tensor, row * width + left, columns) for row in rows], dtype=float)
        finite = values[np.isfinite(values)]
        limit = float(np.abs(finite).max(initial=0)) or 1.0
        self._image.set(data=values, clim=(-limit, limit))
        self._image.set_extent((left - 0.5, left + columns - 0.5, rows[-1] + 0.5, top - 0.5))
        counts, edges = np.histogram(finite, 41, (-limit, limit))
        self._counts.set_data(counts, edges)
        self._right.set(xlim=(-limit, limit), ylim=(0, 1.05 * max(counts.max(), 1)))
        self.redraw(layout=True)


class GGUFExplorer(Panel):
    """Any GGUF file, byte by byte. `select` names the key or the tensor to show first."""

    def __init__(self, source: FileSource = None, *, select: str | None = None) -> None:
        if not isinstance(select, str | None):
            raise LlamalabError(f"select must be the name of a key or a tensor, not {brief(select)}.")
        self._file = file = as_file(source)
        self._regions = everything = regions(file)
        self._entries = {region.name: region for region in everything if region.section == "tensor table"}
        named = (r for r in everything if r.name == select and r.section in ("metadata", "tensor data"))
        if not (first := everything[0] if select is None else next(named, None)):
            raise LlamalabError(f"{file.path.name} has no key or tensor called {brief(select)}.")

        def choose(region: Region, position: int = 0) -> None:
            with self._showing_errors():
                self._show(region, position)

        def moved(change: Any) -> None:
            if change.new != self._at:
                choose(self._region, change.new)

        name = f"{len(file.parts)} files" if len(file.parts) > 1 else file.path.name
        self._map = FileMap(name + " (big-endian)" * file.big_endian, everything, choose)
        search = Search(everything)
        self._keys = Finder("Search keys, values, tokens and ids", search.keys, choose)
        self._tensors = Finder("Search tensors by name or type", search.tensors, choose)
        self._position = ipywidgets.BoundedIntText(layout={"width": "230px"})
        self._position.observe(moved, "value")
        self._range, self._bytes, self._patch = ipywidgets.HTML(), ipywidgets.HTML(), Patch()
        self._pager = row(self._position, self._range)
        guide = "Click the map or a list. Each strip magnifies the one above. The smallest parts are widened."
        super().__init__(
            ipywidgets.HTML(as_text(guide, "opacity:0.7")), self._map,
            ipywidgets.HBox([self._keys, self._tensors]), self._pager, self._bytes, self._patch,
        )  # fmt: skip
        self._show(first, 0)

    def _show(self, region: Region, position: int) -> None:
        unit, count = hexview.positions(region)
        self._region, self._at = region, position
        with self._position.hold_trait_notifications():  # a smaller `max` must not pass for a choice
            self._position.value, self._position.max = position, max(count - 1, 0)
        self._position.description = f"from {unit}"
        self._range.value = as_text(f"of {count:,}, counting from 0")
        self._pager.layout.display = None if count else "none"
        self._map.show(region)
        for finder in (self._keys, self._tensors):
            finder.mark(region, position)

        name, tensor = region.name[:120], region.tensor
        title, entry = f"{name}: {size_text(region.nbytes)}", ""
        if region.section == "tensor table":
            title = f"{name}, in the tensor table: {size_text(region.nbytes)}"
        if tensor:
            listed = self._entries[tensor.name]
            entry = hexview.html(f"{name}, in the tensor table", listed, hexview.lines(listed))
            title = f"Its data: {tensor.shape} in {tensor.type}, {size_text(tensor.nbytes)}"
            if padding := region.nbytes - tensor.nbytes:
                title += f", then {size_text(padding)} of padding"
        if len(self._file.parts) > 1:
            title += f", in {region.path.name}"
        self._bytes.value = entry + hexview.html(title, region, hexview.lines(region, position))
        self._draw(tensor, position)

    def _draw(self, tensor: Tensor | None, position: int) -> None:
        drawn = False
        if tensor and tensor.size:
            try:
                self._patch.show(tensor, position)
                drawn = True
            except LlamalabError as error:  # its bytes are still worth seeing
                self._bytes.value += as_text(escape(str(error)))
        self._patch.layout.display = None if drawn else "none"

    def _snapshot(self) -> str:
        picture = "" if self._patch.layout.display == "none" else self._patch.as_html()
        return self._map.snapshot + self._bytes.value + picture
