"""The memory comparison: which model, in which format, with how long a context, fits in how much."""

import ipywidgets

from llamalab._display import size_text
from llamalab._errors import number, one_of
from llamalab.drawing.style import dress, subplots
from llamalab.plots.memory import memory_bars
from llamalab.sizing.accounting import MemoryTable, format_label, usual_table
from llamalab.sizing.cache_sizes import ENGINES
from llamalab.sizing.outlines import MemorySource
from llamalab.sizing.presets import SHAPES
from llamalab.widgets.base import Panel, Picture, as_text, row
from llamalab.widgets.controls import NumberSlider

CONTEXTS = (0, *(2**power for power in range(9, 19)))
BUDGETS = (0, 0.5, 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 128)  # GB
FIRST_PRESET = "llama-3.2-1b"


class MemoryComparison(Panel):
    """The weights and cache of each source, and of the presets, in each format."""

    def __init__(self, *sources: MemorySource, cache_type: str = "f16", engine: str = "llama.cpp") -> None:
        engine = one_of("engine", engine, tuple(ENGINES))
        cache_type = one_of(f"cache_type in {engine}", str(cache_type).lower(), ENGINES[engine])
        self._tables = [usual_table(source) for source in sources or [FIRST_PRESET]]
        given = [table.name for table in self._tables]
        self._tables += [usual_table(name) for name in SHAPES if name not in given]
        looks = {"style": {"description_width": "110px"}, "layout": {"width": "359px"}}
        self._model = ipywidgets.Dropdown(
            options=[(table.name, index) for index, table in enumerate(self._tables)],
            description="model",
            **looks,
        )
        caches = [(f"{kind.upper()}, in {name}", (kind, name)) for name in ENGINES for kind in ENGINES[name]]
        self._cache = ipywidgets.Dropdown(
            options=caches, value=(cache_type, engine), description="cache", **looks
        )
        self._context = NumberSlider("context (tokens)", CONTEXTS, 0, units={"k": 1024})
        self._budget = NumberSlider("budget (GB)", BUDGETS, 0, units={"gb": 1, "mb": 1e-3, "tb": 1e3})
        figure, self._ax = subplots(size=(7.5, 3.8))
        self._picture, self._summary = Picture(figure), ipywidgets.HTML()
        controls = row(self._model, self._cache), row(self._context, self._budget)
        super().__init__(*controls, self._picture, self._summary)
        self._watch([self._model, self._cache, self._context.box, self._budget.box], self._update)

    def _update(self) -> None:
        table, (cache_type, engine) = self._tables[self._model.value], self._cache.value
        known = table.cache_bytes_per_token is not None
        budget = 1e9 * number("The budget", self._budget.value, least=0, most=1e6)
        context = round(number("The context", self._context.value, least=0, most=1e9)) if known else 0
        for control in (*self._context.children, self._cache):
            control.disabled = not known
        self._ax.clear()
        dress(self._ax)
        memory_bars(
            table, context=context, budget=budget or None, cache_type=cache_type, engine=engine, ax=self._ax
        )
        self._picture.redraw(layout=True)

        cache = table.cache_bytes(context, cache_type, engine=engine) if context else 0
        words = f"{sum(table.parameters.values()):,} parameters. {self._cache_text(table, context)} "
        if budget:
            fits = [format_label(dtype) for dtype in table.nbytes if table.total(dtype) + cache <= budget]
            words += f"<b>Within {size_text(budget)}: {', '.join(fits) or 'none'}.</b> "
            words += "An engine needs some working memory besides."
        self._summary.value = as_text(words)

    def _cache_text(self, table: MemoryTable, context: int) -> str:
        if table.cache_bytes_per_token is None:
            return "llamalab cannot run this model, so the size of its cache is unknown."
        cache_type, engine = self._cache.value
        now, then = (
            table.cache_bytes(tokens, cache_type, engine=engine) for tokens in (context, context + 1)
        )
        size = f"takes {size_text(now)}, and " if context else ""
        return (
            f"{engine}'s {cache_type.upper()} cache {size}grows by {size_text(then - now)} with each token."
        )
