"""Will it fit? Weights plus cache against a budget, in each format and type of cache."""

from typing import Any

from llamalab._display import printable, size_text, text_table
from llamalab.model.config import DEFAULT_CONTEXT_LIMIT, Config
from llamalab.sizing.accounting import STORED, USUAL_FORMATS, format_label, table_of
from llamalab.sizing.cache_sizes import BATCH, cache_size, cache_types, rolls
from llamalab.sizing.outlines import MemorySource, outline_of


class Fit:
    """`context` is by default the one that the model was trained for."""

    def __init__(self, source: MemorySource, context: int | None, budget: float | None, engine: str) -> None:
        outline = outline_of(source)
        weights = size_text(sum(outline.stored.values()))
        self.config = outline.known_config(f"its cache cannot be counted. Its weights take {weights}")
        self.table = table_of(outline, [*USUAL_FORMATS, *[STORED] * bool(outline.stored)])
        self.trained, self.budget, self.engine = outline.trained_context, budget, engine
        self.repository = outline.repository
        self.context = context or self.trained or DEFAULT_CONTEXT_LIMIT
        self.caches = {
            kind: self.table.cache_bytes(self.context, kind, engine=engine)
            for kind in cache_types(self.config, engine)
        }
        self.rows = [self._row(dtype, kind) for dtype in self.table.nbytes for kind in self.caches]

    def _row(self, dtype: str, kind: str) -> dict[str, Any]:
        weights, cache = self.table.total(dtype), self.caches[kind]
        row: dict[str, Any] = {"format": dtype, "cache_type": kind}
        row |= {"weights_bytes": weights, "cache_bytes": cache, "total_bytes": weights + cache}
        if self.budget is not None:
            row["fits"] = weights + cache <= self.budget
            row["longest_context"] = self.table.longest_context(self.budget, dtype, kind, engine=self.engine)
        return row

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": self.table.name, "parameters": sum(self.table.parameters.values()),
            "context": self.context, "trained_context": self.trained, "budget_bytes": self.budget,
            "engine": self.engine, "rows": self.rows, "notes": self._notes(),
        }  # fmt: skip

    def __str__(self) -> str:
        header = ["format", *(f"{kind.upper()} cache" for kind in self.caches)]
        totals = [
            ["format", "weights", *header[1:]],
            ["cache alone", "", *map(size_text, self.caches.values())],
        ]
        longest = [header]
        for dtype in self.table.nbytes:
            rows, label = [row for row in self.rows if row["format"] == dtype], format_label(dtype)
            cells = (size_text(row["total_bytes"]) + " fits" * row.get("fits", False) for row in rows)
            totals.append([label, size_text(self.table.total(dtype)), *cells])
            longest.append([label, *(f"{n:,}" if (n := row.get("longest_context")) else "-" for row in rows)])
        parts = [f"{printable(self.table.name)}: {sum(self.table.parameters.values()):,} parameters"]
        parts.append(f"Weights plus cache, for {self.context:,} tokens\n{text_table(totals)}")
        if self.budget is not None:
            parts.append(f"The longest context within {size_text(self.budget)}\n{text_table(longest)}")
        return "\n\n".join([*parts, "\n".join(self._notes())])

    def _notes(self) -> list[str]:
        notes = [f"This preset is {self.repository}."] if self.repository else []
        notes += [f"The cache is {self.engine}'s, for one sequence.", *self._window_notes()]
        notes += _other_notes(self.config, self.engine)
        if self.trained:
            beyond = f", which is less than {self.context:,}" if self.context > self.trained else ""
            notes.append(f"The model's own limit is {self.trained:,} tokens{beyond}.")
        return [*notes, "An engine needs some working memory besides, so leave room. A GB is 10^9 bytes."]

    def _window_notes(self) -> list[str]:
        config = self.config
        if not 0 < config.sliding_window < self.context:
            return []
        window = f"window of {config.sliding_window:,} tokens"
        if not rolls(config, self.engine):
            return [f"The model's {window} saves nothing there: the keys that have left it are kept."]
        count = sum(block.window > 0 for block in config.by_block)
        ours = size_text(cache_size(config, self.context, "f16", "llamalab"))
        return [
            f"{count} of {config.blocks} blocks keep only their {window}, and {BATCH} more for a batch.",
            f"llamalab keeps every key, which takes {ours} in F16: see --engine llamalab.",
        ]


def _other_notes(config: Config, engine: str) -> list[str]:
    notes = []
    if count := sum(block.recurrent for block in config.by_block):
        state = size_text(cache_size(config, 0, "f32", engine))
        notes.append(f"{count} of {config.blocks} blocks are recurrent: {state} of F32 state, at any length.")
    if experts := config.experts:
        notes.append(f"All {experts.total} experts are counted, though each token uses {experts.used}.")
    return notes
