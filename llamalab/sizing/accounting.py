"""The memory that a model's weights and cache take in each format, worked out from their shapes alone."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from llamalab._display import html_table, printable, size_text, text_table
from llamalab._errors import LlamalabError, number, one_of, whole_number
from llamalab.files.tensor import stored_bytes
from llamalab.model.cache import cache_layout
from llamalab.model.families import recipe_traits
from llamalab.quantisation.recipes import FORMATS, K_RECIPES, Traits, tensor_types
from llamalab.sizing.cache_sizes import cache_size
from llamalab.sizing.outlines import MemorySource, Outline, outline_of

GROUPS = ("embedding", "attention", "feed-forward", "output", "vectors", "other")
STORED = "file"  # the column of the types that a file really has
USUAL_FORMATS = ("f32", "f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")  # largest first; BF16 is as F16
MOST_TOKENS = 2**31 - 1


@dataclass(frozen=True, repr=False)
class MemoryTable:
    name: str
    parameters: dict[str, int]  # by group
    nbytes: dict[str, dict[str, int]]  # by format, then by group
    cache_bytes_per_token: int | None  # in llamalab's F32 cache. None for a model that it cannot run
    _outline: Outline = field(compare=False)

    def total(self, dtype: str) -> int:
        """The bytes of all the weights in one format."""
        return sum(self.nbytes[_format(dtype, tuple(self.nbytes))].values())

    def cache_bytes(self, context: int, cache_type: str = "f16", *, engine: str = "llama.cpp") -> int:
        """The cache for one sequence of so many tokens, with any recurrent states.

        cache_type: "f32", "f16" or, in llama.cpp alone, "q8_0".
        engine: "llama.cpp", which drops the keys that have left Gemma's windows, or "llamalab".
        """
        config = self._outline.known_config("its cache's size is unknown")
        return cache_size(config, whole_number("context", context), cache_type, engine)

    def longest_context(
        self, budget: float, dtype: str, cache_type: str = "f16", *, engine: str = "llama.cpp"
    ) -> int:
        """The most tokens, up to the trained length, at which weights and cache fit in `budget` bytes."""
        room = number("budget", budget, above=0) - self.total(dtype)
        contexts = range(1, min(self._outline.trained_context or MOST_TOKENS, MOST_TOKENS) + 1)
        return bisect.bisect(contexts, room, key=lambda n: self.cache_bytes(n, cache_type, engine=engine))

    def _rows(self) -> list[list[str]]:
        rows = [["group", "parameters", *map(format_label, self.nbytes)]]
        for group, count in self.parameters.items():
            rows.append([group, f"{count:,}", *(size_text(sizes[group]) for sizes in self.nbytes.values())])
        totals = (size_text(self.total(dtype)) for dtype in self.nbytes)
        return [*rows, ["total", f"{sum(self.parameters.values()):,}", *totals]]

    def __repr__(self) -> str:
        return f"{printable(self.name)}\n{text_table(self._rows())}"

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        return html_table(self.name, rows, header)


def memory_table(source: MemorySource = None, formats: Iterable[str] = ("f32", "f16")) -> MemoryTable:
    """Parameters and bytes by group of tensors. Vectors stay F32 in every format.

    source: a preset, a `Shape`, a config.json, a model, an open file, or anything that `load` takes.
    formats: any that `convert` writes, and "file" for the types that a GGUF file has now, for which a
        checkpoint is first converted.
    """
    listed = list(formats) if isinstance(formats, Iterable) and not isinstance(formats, str) else [formats]
    return table_of(outline_of(source, convert=STORED in (str(dtype).lower() for dtype in listed)), listed)


def table_of(outline: Outline, formats: list[str]) -> MemoryTable:
    shapes, config = outline.shapes, outline.config
    groups = {name: tensor_group(name, shape) for name, shape in shapes.items()}

    def by_group(amounts: dict[str, int]) -> dict[str, int]:
        sums = dict.fromkeys(sorted(set(groups.values()), key=GROUPS.index), 0)
        for name, amount in amounts.items():
            sums[groups[name]] += amount
        return sums

    def sizes(dtype: str) -> dict[str, int]:
        if dtype == STORED:
            return outline.stored
        if dtype in K_RECIPES:  # llama.cpp makes exceptions for other architectures
            outline.known_config(f"the recipe for its {dtype.upper()} is unknown")
        types = tensor_types(shapes, dtype, recipe_traits(config) if config else Traits())
        return {name: stored_bytes(shape, types[name]) for name, shape in shapes.items()}

    known = (*FORMATS, STORED) if outline.stored else tuple(FORMATS)
    if not (chosen := [_format(dtype, known) for dtype in formats]):
        raise LlamalabError(f"formats is empty. Choose from {', '.join(known)}.")
    parameters = by_group({name: math.prod(shape) for name, shape in shapes.items()})
    nbytes = {dtype: by_group(sizes(dtype)) for dtype in chosen}
    per_token = cache_layout(config).bytes_per_slot if config else None
    return MemoryTable(outline.name, parameters, nbytes, per_token, outline)


def usual_table(source: MemorySource) -> MemoryTable:
    """In each usual format that can be counted, and in a file's own types unless they are one of those."""
    outline = outline_of(source)
    formats = [dtype for dtype in USUAL_FORMATS if outline.config or dtype not in K_RECIPES]
    table = table_of(outline, formats + [STORED] * bool(outline.stored))
    if any(table.nbytes.get(STORED) == table.nbytes[dtype] for dtype in formats):
        del table.nbytes[STORED]
    return table


def format_label(dtype: str) -> str:
    return dtype if dtype == STORED else dtype.upper()


def tensor_group(name: str, shape: tuple[int, ...]) -> str:
    """What a tensor is for, by its name. Vectors are the norms' weights, biases and RoPE's factors."""
    if len(shape) < 2:
        return "vectors"
    if name.startswith(("token_embd.", "position_embd.", "output.")):
        return "output" if name.startswith("output.") else "embedding"
    mixes_tokens = ".attn_" in name or ".ssm_" in name  # a DeltaNet is linear attention
    return "attention" if mixes_tokens else "feed-forward" if ".ffn_" in name else "other"


def _format(dtype: object, known: tuple[str, ...]) -> str:
    return one_of("A format", dtype.lower() if isinstance(dtype, str) else dtype, known)
