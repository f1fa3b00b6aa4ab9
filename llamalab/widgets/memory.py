"""The memory comparison: which model, in which format, with how long a context, fits in how much."""

import ipywidgets

from llamalab._display import size_text
from llamalab.measure.accounting import STORED, MemorySource, MemoryTable, memory_table
from llamalab.measure.shapes import SHAPES, Shape
from llamalab.plots.memory import memory_bars
from llamalab.plots.style import dress, subplots
from llamalab.widgets.base import Panel, Picture, as_text, row

FORMATS = ("f32", "f16", "q8_0", "q4_0")
CONTEXTS = (0, *(2**power for power in range(9, 18)))
BUDGETS = (0, 0.5, 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 128)  # GB


class MemoryComparison(Panel):
    """The weights and KV cache of each source, and of the named shapes, in each format."""

    def __init__(self, *sources: MemorySource) -> None:
        names = [name for name in SHAPES if name not in [s for s in sources if isinstance(s, str)]]
        self._tables = [_table(source) for source in (*sources, *names)]
        style, layout = {"description_width": "110px"}, {"width": "340px"}
        self._model = ipywidgets.Dropdown(
            options=[(table.name, index) for index, table in enumerate(self._tables)],
            description="model", style=style, layout=layout,
        )  # fmt: skip
        self._context, self._budget = (
            ipywidgets.SelectionSlider(
                options=[(f"{value:,}" if value else "none", value) for value in values],
                description=name, style=style, layout=layout,
            )
            for name, values in (("context (tokens)", CONTEXTS), ("budget (GB)", BUDGETS))
        )  # fmt: skip
        figure, self._ax = subplots(size=(7.5, 3.2))
        self._picture, self._summary = Picture(figure), ipywidgets.HTML()
        super().__init__(self._model, row(self._context, self._budget), self._picture, self._summary)
        self._watch([self._model, self._context, self._budget], self._update)

    def _update(self) -> None:
        table, budget = self._tables[self._model.value], 1e9 * self._budget.value
        per_token = table.cache_bytes_per_token
        context = self._context.value if per_token else 0
        self._context.disabled = not per_token
        self._ax.clear()
        dress(self._ax)
        memory_bars(table, context=context, budget=budget or None, ax=self._ax)
        self._picture.redraw()

        words = f"{sum(table.parameters.values()):,} parameters. "
        if per_token:
            words += f"The KV cache takes {size_text(per_token)} for each token, in F32. "
        else:
            words += "llamalab cannot run this model, so the size of its KV cache is unknown. "
        if budget:
            fits = [name for name in table.nbytes if table.total(name) + context * (per_token or 0) <= budget]
            listed = ", ".join(name if name == STORED else name.upper() for name in fits)
            words += f"<b>Within {size_text(budget)}: {listed or 'none'}.</b>"
        self._summary.value = as_text(words)


def _table(source: MemorySource) -> MemoryTable:
    """A file gets a bar for its own types, unless one of the formats is just that."""
    is_shape = isinstance(source, Shape) or (isinstance(source, str) and source in SHAPES)
    table = memory_table(source, FORMATS if is_shape else (*FORMATS, STORED))
    if any(table.nbytes.get(STORED) == table.nbytes[name] for name in FORMATS):
        del table.nbytes[STORED]
    return table
