"""The memory comparison: which model, in which format, with how long a context, fits in how much."""

from typing import Any

from matplotlib.figure import Figure

from llamalab._display import lacks_unit, printable, size_text, typed_bytes, typed_tokens
from llamalab._errors import one_of
from llamalab.plots.memory import PART_COLORS, memory_bars
from llamalab.sizing.accounting import MemoryTable, format_label, usual_table
from llamalab.sizing.cache_sizes import ENGINES
from llamalab.sizing.outlines import MemorySource
from llamalab.sizing.presets import SHAPES
from llamalab.widgets.moving import Control, Menu, MovingFigure, Slider, TextBox

GB = 10**9
CONTEXTS = [0, *(2**power for power in range(9, 19))]
BUDGETS = [round(size * GB) for size in (0, 0.5, 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 128)]  # 0 is none
CACHES = [(cache_type, engine) for engine in ENGINES for cache_type in ENGINES[engine]]
FIRST_PRESET = "llama-3.2-1b"


class MemoryComparison(MovingFigure):
    """The weights and cache of each source, and of the presets, in each format."""

    script = "memory.js"

    def __init__(self, *sources: MemorySource, cache_type: str = "f16", engine: str = "llama.cpp") -> None:
        engine = one_of("engine", engine, tuple(ENGINES))
        cache_type = one_of(f"cache_type in {engine}", str(cache_type).lower(), ENGINES[engine])
        self._tables = [usual_table(source) for source in sources or [FIRST_PRESET]]
        given = [table.name for table in self._tables]
        self._tables += [usual_table(name) for name in SHAPES if name not in given]

        names = [printable(table.name) for table in self._tables]
        caches = [f"{kind.upper()}, in {name}" for kind, name in CACHES]
        self._model = Menu("model", range(len(names)), labels=names, runs="ahead")
        self._cache = Menu(
            "cache", range(len(CACHES)), CACHES.index((cache_type, engine)), labels=caches, runs="ahead"
        )
        self._context = Slider("context", CONTEXTS, label="context (tokens)", runs="browser")
        self._budget = Slider("budget", BUDGETS, runs="browser")
        self._typed_context = TextBox(
            "typed_context", label="or type a context", placeholder="such as 32k", button="Set"
        )
        self._typed_budget = TextBox(
            "typed_budget", label="or type a budget", placeholder="such as 16 GiB", button="Set"
        )
        super().__init__(
            self._model, self._cache, self._context, self._typed_context, self._budget, self._typed_budget
        )

    def _changed(self, control: Control) -> None:
        if control is self._typed_context:
            self._context.include(typed_tokens("The context", control.value.strip() or "0", "32k", least=0))
        elif control is self._typed_budget:
            self._budget.include(_budget_bytes(control.value.strip() or "0"))
        elif control is self._context:
            self._typed_context.value = ""
        elif control is self._budget:
            self._typed_budget.value = ""

    def _data(self) -> dict[str, Any]:
        table = self._tables[self._model.value]
        for control in (self._cache, self._context, self._typed_context):
            control.disabled = table.cache_bytes_per_token is None
        self._budget.labels = [size_text(budget) if budget else "none" for budget in self._budget.options]
        return {
            "name": printable(table.name),
            "formats": [format_label(dtype) for dtype in table.nbytes],
            "groups": [
                {"label": group, "colour": PART_COLORS[group]}
                | _sizes([sizes[group] for sizes in table.nbytes.values()])
                for group in table.parameters
            ],
            "cacheLabel": f"{CACHES[self._cache.value][0].upper()} cache",
            "byContext": [self._at_context(table, context) for context in self._context.options],
        }

    def _at_context(self, table: MemoryTable, context: int) -> dict[str, Any]:
        cache_type, engine = CACHES[self._cache.value]
        cache, words = 0, "llamalab cannot run this model, so the size of its cache is unknown."
        if table.cache_bytes_per_token is not None:
            now = table.cache_bytes(context, cache_type, engine=engine)
            growth = table.cache_bytes(context + 1, cache_type, engine=engine) - now
            cache = now if context else 0
            size = f"takes {size_text(cache)}, and " if context else ""
            words = (
                f"{engine}'s {cache_type.upper()} cache {size}grows by {size_text(growth)} with each token."
            )
        return {
            "cache": _sizes([cache] * len(table.nbytes)),
            "totals": _sizes([table.total(dtype) + cache for dtype in table.nbytes]),
            "caption": f"{sum(table.parameters.values()):,} parameters. {words}",
        }

    def _still(self) -> Figure:
        cache_type, engine = CACHES[self._cache.value]
        return memory_bars(
            self._tables[self._model.value],
            context=0 if self._context.disabled else self._context.value,
            budget=self._budget.value or None,
            cache_type=cache_type,
            engine=engine,
        )


def _budget_bytes(text: str) -> int:
    """Any size that `llamalab fit` takes. A small number with no unit, which it refuses, is in GB here."""
    nbytes = typed_bytes("The budget", text, "8 GB", least=0)
    return round(nbytes * GB if lacks_unit(text, nbytes) else nbytes)


def _sizes(nbytes: list[int]) -> dict[str, Any]:
    """One size for each format, to draw and to read."""
    return {"bytes": nbytes, "texts": [size_text(size) for size in nbytes]}
