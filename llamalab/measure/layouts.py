"""Native weights against weights expanded to F32: what each costs, measured in a fresh process."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from llamalab._display import html_table, printable, size_text, text_table
from llamalab._errors import LlamalabError, brief, one_of, whole_number
from llamalab.backends import NAMES
from llamalab.backends.threads import cpu_threads
from llamalab.files.reader import commonest_type
from llamalab.measure import worker
from llamalab.measure.machine import processor_name
from llamalab.measure.random_models import random_model
from llamalab.model.families import read_config
from llamalab.quantisation.recipes import FORMATS
from llamalab.sizing.shapes import Shape
from llamalab.sources.opening import FileSource, as_file

REHEARSAL = Shape(blocks=1, dim=64, heads=2, kv_heads=1, head_size=32, ffn_dim=64, vocabulary=320, tied=True)


@dataclass(frozen=True, kw_only=True)
class LayoutCost:
    """One way to hold the weights. Memory is the growth from before loading until after a reply."""

    type: str
    weights_bytes: int
    load_seconds: float
    resident_bytes: int
    mapped_bytes: int | None  # the part of that which is pages of files; only Linux tells
    tokens_per_second: float
    ids: list[int]  # the greedy reply


@dataclass(frozen=True, repr=False)
class Layouts:
    title: str
    native: LayoutCost
    expanded: LayoutCost

    def _rows(self) -> list[tuple[str, ...]]:
        def column(name: str, layout: LayoutCost) -> dict[str, str]:
            memory = {"resident memory": size_text(layout.resident_bytes)}
            if (mapped := layout.mapped_bytes) is not None:
                memory["  pages of the file"] = size_text(mapped)
                memory["  the process's own"] = size_text(max(layout.resident_bytes - mapped, 0))
            return {
                "": f"{name} ({layout.type})",
                "weights": size_text(layout.weights_bytes),
                "load time": f"{layout.load_seconds:.2f} s",
                **memory,
                "tokens per second": f"{layout.tokens_per_second:.1f}",
            }

        left, right = column("native", self.native), column("expanded", self.expanded)
        return [(label, left[label], right[label]) for label in left]

    def __repr__(self) -> str:
        return f"{printable(self.title)}\n{text_table(self._rows())}"

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        return html_table(self.title, rows, header)


def compare_layouts(
    source: FileSource = None,
    *,
    backend: str = "numba",
    prompt: str = "Once upon a time",
    tokens: int = 32,
    repeats: int = 3,
) -> Layouts:
    """Load a model with `weights="native"` and with `weights="f32"`, and continue `prompt` with each.

    The two processes take turns, and the speed is the median of `repeats` replies of `tokens` tokens.
    Each first rehearses on a tiny model, so that starting the backend is in neither time nor memory.
    """
    one_of("backend", backend, NAMES)
    tokens, repeats = whole_number("tokens", tokens, 2), whole_number("repeats", repeats, 1)
    if not isinstance(prompt, str):
        raise LlamalabError(f"The prompt must be text, not {brief(prompt)}.")
    file = as_file(source)
    read_config(file)  # refuses a file that cannot run
    dtype, threads = commonest_type(file.tensors.values()).lower(), cpu_threads()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="llamalab-"))
        tiny = random_model(REHEARSAL, Path(folder, "tiny.gguf"), dtype if dtype in FORMATS else "f16")
        processes = {weights: stack.enter_context(worker.start(threads)) for weights in ("native", "f32")}
        for weights, process in processes.items():
            process.call(worker.footprint, str(tiny), backend, weights, "ab" * 20, tokens)
        facts = [
            process.call(worker.footprint, str(file.path), backend, weights, prompt, tokens)
            for weights, process in processes.items()
        ]
        rounds = [
            [process.call(worker.decode, tokens - 1, 0) for process in processes.values()]
            for _ in range(repeats)
        ]
    used, _ = (fact.pop("backend") for fact in facts)
    native, expanded = (
        LayoutCost(**fact, tokens_per_second=median(speeds))
        for fact, speeds in zip(facts, zip(*rounds, strict=True), strict=True)
    )
    return Layouts(f"{file.path.name} on {used}, {processor_name()}, {threads} threads", native, expanded)
