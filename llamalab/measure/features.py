"""What each feature costs: its speed, as a share of the same model's speed without it."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from llamalab._display import html_table, printable, progress, text_table
from llamalab._errors import whole_number
from llamalab.backends import reference
from llamalab.measure.quality import perplexity
from llamalab.measure.random_models import with_random_adapter
from llamalab.model.checks import check_length
from llamalab.model.model import Model, checked_model, engine_of

PROMPT, REPLY = 512, 64  # tokens
BATCH = 16  # prompts
RANK = 16  # of the adapter
SHARED, OWN = 768, 16  # the tokens that these prompts have in common, and those that each adds
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": REPLY}  # no reply can end early
CONTEXT = SHARED + OWN + 1
COLUMNS = "work", "against", "share", "tokens/s", "plain tokens/s"

Timer = Callable[[], float]  # does some work, and returns its tokens per second


class Feature(NamedTuple):
    work: str
    against: str
    share: float
    tokens_per_second: float
    plain_tokens_per_second: float


@dataclass(frozen=True, repr=False)
class FeatureSpeeds:
    """Made by `feature_speeds`."""

    title: str
    rows: list[Feature]

    def to_json(self) -> str:
        return json.dumps({"title": self.title, "rows": [row._asdict() for row in self.rows]})

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (work, against, f"{share:.2f}", f"{speed:,.1f}", f"{plain:,.1f}")
            for work, against, share, speed, plain in self.rows
        ]

    def __repr__(self) -> str:
        return f"{printable(self.title)}\n{text_table([COLUMNS, *self._cells()])}"

    def _repr_html_(self) -> str:
        return html_table(self.title, self._cells(), COLUMNS)


def feature_speeds(model: Model, *, repeats: int = 5) -> FeatureSpeeds:
    """Time edits, replaced operations, an adapter, processors, scoring, tracing and shared prompts.

    Each takes turns with the plain work that it is measured against, after one run of both to warm up.
    """
    checked_model(model)
    repeats = whole_number("repeats", repeats, 1)
    check_length(engine_of(model), CONTEXT, model.config.context, "This benchmark's longest text has")
    cases, rows = list(_cases(model)), []
    with progress(desc="Timing", total=len(cases), unit="feature", delay=2) as bar:
        for work, against, timer, plain_timer in cases:
            runs = [(timer(), plain_timer()) for _ in range(1 + repeats)][1:]
            share = median(speed / plain for speed, plain in runs)
            speeds, plain_speeds = zip(*runs, strict=True)
            rows.append(Feature(work, against, share, median(speeds), median(plain_speeds)))
            bar.update()
    title = f"{model.config.name}, {model.weights.type}, on {model.backend}: the median of {repeats}"
    return FeatureSpeeds(title, rows)


def _cases(model: Model) -> Iterator[tuple[str, str, Timer, Timer]]:
    config, random = model.config, np.random.default_rng(0)
    text, short = (random.integers(config.vocabulary, size=size).tolist() for size in (SHARED, OWN))
    endings = random.integers(config.vocabulary, size=(BATCH, OWN)).tolist()

    def decoding(twin: Model, **settings: Any) -> Timer:
        return lambda: twin.generate(short, max_tokens=REPLY, temperature=0, **settings).tokens_per_second

    def batch(**settings: Any) -> float:
        began = time.perf_counter()
        replies = model.generate_many([ending[:2] for ending in endings], max_tokens=32, seed=0, **settings)
        return sum(len(reply.ids) for reply in replies) / (time.perf_counter() - began)

    def reading(tokens: int, function: Callable[..., Any], *args: Any, **keywords: Any) -> Timer:
        return lambda: tokens / _seconds(partial(function, *args, **keywords))

    push = random.normal(0, 0.01, config.dim).astype(np.float32)
    steered = model.with_edits({f"blk.{config.blocks // 2}.out": lambda x: x + push})
    called = {call.op for call in engine_of(model).recorded().calls}
    activation = "swiglu" if "swiglu" in called else "gelu"
    replaced = model.with_ops(**{activation: getattr(reference, activation)})
    plain = decoding(model)
    yield "an edit at one block", "decoding", decoding(steered), plain
    yield f"{activation} replaced in every block", "decoding", decoding(replaced), plain
    yield f"an adapter of rank {RANK}", "decoding", decoding(with_random_adapter(model, RANK)), plain
    yield "a repetition penalty", "decoding", decoding(model, repetition_penalty=1.1), plain
    yield (
        "a logits processor",
        "decoding",
        decoding(model, logits_processor=lambda ids, logits: logits),
        plain,
    )
    yield "a JSON schema", "decoding", decoding(model, json_schema=NUMBERS), plain
    penalised = partial(batch, top_p=0.9, repetition_penalty=1.1)
    yield f"{BATCH} replies with top-p and a penalty", "the same without", penalised, batch

    prefill = reading(PROMPT, model.generate, text[:PROMPT], max_tokens=1)
    yield "perplexity", "prefill", reading(PROMPT, perplexity, model, text[:PROMPT], context=PROMPT), prefill
    last_block = f"blk.{config.blocks - 1}.out"
    yield (
        "a trace of one value",
        "prefill",
        reading(PROMPT, model.trace, text[:PROMPT], keep=last_block),
        prefill,
    )
    together = reading(SHARED, model.generate_many, [text + ending for ending in endings], max_tokens=1)
    once = reading(SHARED, model.generate, text, max_tokens=1)
    yield f"{BATCH} prompts that share {SHARED} tokens", "reading those once", together, once


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
