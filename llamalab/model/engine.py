"""The engine takes token ids and caches, runs the forward pass, and returns logits.

`Model` checks the arguments and handles text, so the engine does neither.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from llamalab._errors import LlamalabError
from llamalab._memory import require_memory
from llamalab.backends.contract import LAST_ROWS, Backend, Breakpoints, Forward, Hooks, Runner, Step, Stores
from llamalab.backends.layout import Layout, Span, Store
from llamalab.backends.operations import ATTENTION_STEPS, Ops, Value
from llamalab.backends.recording import Placeholder, Recorder
from llamalab.backends.stepping import step_through
from llamalab.files.blocks import Array
from llamalab.files.mapping import MappedFile, unchanged
from llamalab.files.tensor import mapped_files
from llamalab.model.cache import Cache, ShownTogether, require_room
from llamalab.model.config import Config
from llamalab.model.families import family_of
from llamalab.model.hooks import LAST_VALUES, Edit, Edits, Tracer, named_edits, replacement
from llamalab.model.inputs import Inputs
from llamalab.model.steps import Pass
from llamalab.model.weights import Weights, by_name


class Piece(NamedTuple):
    """Some tokens of one sequence, which follow those that are already in its cache."""

    ids: np.ndarray
    positions: np.ndarray
    cache: Cache

    def part(self, tokens: slice) -> "Piece":
        return Piece(self.ids[tokens], self.positions[tokens], self.cache)


@dataclass(frozen=True, eq=False)
class Engine:
    """One variant of a model. Each twin has an engine of its own."""

    config: Config
    weights: Weights  # as the backend has placed them
    backend: Backend
    layout: Layout
    inputs: Inputs
    replacements: Mapping[str, Callable[..., Array]] = field(default_factory=dict)
    edits: Mapping[str, tuple[Edit, ...]] = field(default_factory=dict)  # by name, in the order applied
    original: "Engine | None" = None  # for a twin, the same engine without the user's edits and operations

    @property
    def forward(self) -> Forward:
        return partial(_forward, self.config, self.weights)

    @cached_property
    def runner(self) -> Runner | None:
        """A recording holds none of the user's functions, so twins with the same weights share a runner."""
        return self.original.runner if self.original else self.backend.runner(self.forward, self.layout)

    @cached_property
    def breakpoints(self) -> Breakpoints:
        return Breakpoints(frozenset(self.replacements), frozenset(self.edits))

    @cached_property
    def needs_whole_prompts(self) -> bool:
        """Whether an edit must be shown each prompt whole, and then each new token alone."""
        return any(not edit.takes_positions for edits in self.edits.values() for edit in edits)

    @cached_property
    def files(self) -> set[MappedFile]:
        return mapped_files(by_name(self.weights).values())

    # Twins

    def with_edits(self, edits: Edits) -> "Engine":
        combined = dict(self.edits)
        for name, edit in named_edits(edits, self.named_values):
            combined[name] = (*combined.get(name, ()), edit)
        return replace(self, edits=combined, original=self.original or self) if edits else self

    def with_ops(self, functions: Mapping[str, Callable[..., Array]]) -> "Engine":
        added = {op: replacement(self.backend, self.config, op, each) for op, each in functions.items()}
        twin = replace(self, replacements={**self.replacements, **added}, original=self.original or self)
        if "attention" in twin.replacements:
            unreached = [name for name in twin.edits if name not in twin.named_values]
            unreached += [op for op in twin.replacements if op in ATTENTION_STEPS]
            if unreached:
                raise LlamalabError(
                    f"Your attention takes the place of {unreached[0]}, so your function for that would "
                    "never be called. Do its work inside your attention."
                )
        return twin

    def with_weights(self, weights: Weights) -> "Engine":
        return replace(self, weights=weights, original=None)

    # Passes

    def new_cache(self, context: int | None = None) -> Cache:
        context = context or self.config.context
        require_room(self.backend.require_memory, self.layout, context)
        return Cache(self.backend, self.layout, context)

    def reuse_prefix(self, cache: Cache, ids: Sequence[int]) -> int:
        """Truncate the cache to the prefix that it shares with `ids`.

        Returns how many tokens will not go through the model again. That can be fewer than `len(cache)`,
        because a recurrent state has to be rebuilt from its last snapshot.
        """
        # The last token runs again even if it is there: a cache keeps keys and values, not logits.
        cache.truncate(0 if self.needs_whole_prompts else cache._shared_prefix(ids[:-1], self))
        return cache._ready_tokens()

    def last_logits(
        self, ids_lists: Sequence[Sequence[int]], caches: Sequence[Cache]
    ) -> Iterator[tuple[Value, int]]:
        """Run each list of ids, appending it to its cache. This may take several passes.

        For each pass, it yields the logits and the number n of lists that ended in that pass. The first n
        rows of the logits belong to those lists' last tokens. The next pass overwrites them.
        """
        pieces = (
            Piece(np.asarray(ids, np.int64), cache._next_positions(len(ids)), cache)
            for ids, cache in zip(ids_lists, caches, strict=True)
        )
        for group, ended in self.passes(list(pieces)):
            yield self.run(group, last_only=True), ended

    def all_logits(self, ids: Sequence[int], cache: Cache, positions: np.ndarray | None = None) -> Array:
        """Feed `ids` to the cache, and give the logits after each: (len(ids), vocabulary)."""
        positions = cache._next_positions(len(ids)) if positions is None else positions
        out, done = self.room_for_logits(len(ids)), 0
        with cache._all_or_nothing():
            for group, _ in self.passes([Piece(np.asarray(ids, np.int64), positions, cache)]):
                logits = self.backend.to_numpy(self.run(group, last_only=False))
                out[done : done + len(logits)] = logits
                done += len(logits)
        return out

    def room_for_logits(self, rows: int) -> Array:
        shape = rows, self.config.vocabulary
        require_memory(4 * rows * shape[1], f"An array of logits {shape}", "Feed fewer tokens at a time.")
        return np.empty(shape, np.float32)

    def passes(self, pieces: Sequence[Piece]) -> Iterator[tuple[list[Piece], int]]:
        """Chunked prefill: pack the pieces into passes of a bounded size, so that memory is bounded too.

        It yields the pieces of each pass, and how many of the given pieces end in that pass.
        """
        group: list[Piece] = []
        room = self.backend.chunk
        for piece in pieces:
            while len(piece.ids) > room and not self.needs_whole_prompts:
                yield [*group, piece.part(slice(room))], len(group)
                piece, group, room = piece.part(slice(room, None)), [], self.backend.chunk
            group.append(piece)
            if (room := room - len(piece.ids)) <= 0:
                yield group, len(group)
                group, room = [], self.backend.chunk
        if group:
            yield group, len(group)

    def trace(self, piece: Piece, names: Collection[str]) -> dict[str, Array]:
        """One pass over the piece, however long, and the values that have these names."""
        kept: dict[str, Any] = dict.fromkeys(names)
        needs_logits = any(name in kept or name in self.edits for name in LAST_VALUES)
        with piece.cache._all_or_nothing():
            self.run([piece], last_only=not needs_logits, kept=kept)
        return kept

    def run(self, pieces: Sequence[Piece], last_only: bool, kept: dict | None = None) -> Value:
        """Run one pass. The values whose names are keys of `kept` are stored in that dict."""
        with ExitStack() as locks:
            for piece in pieces:
                locks.enter_context(piece.cache._lock)
                _catch_up(piece.cache)
            return self._run(pieces, last_only, kept)

    def _run(self, pieces: Sequence[Piece], last_only: bool, kept: dict | None = None) -> Value:
        ids, positions, caches = zip(*pieces, strict=True)
        inputs = self.inputs(np.concatenate(ids), np.concatenate(positions))
        if last_only and len(inputs["ids"]) > len(pieces):
            inputs[LAST_ROWS] = np.cumsum([len(some) for some in ids], dtype=np.int64) - 1
        step = Step(inputs, tuple(cache._reserve(len(some)) for cache, some in zip(caches, ids, strict=True)))
        if kept or step.tokens > self.backend.chunk:
            self._require_memory(step, kept or ())
        with unchanged(self.files):
            logits = self._compute(step, self.hooks(step, positions, kept))
        for piece, span in zip(pieces, step.spans, strict=True):
            piece.cache._commit(span, piece.ids, piece.positions, self)
        return logits

    def _compute(self, step: Step, hooks: Hooks) -> Value:
        if self.runner:
            return self.runner(step, hooks)
        return step_through(self.backend, self.forward, self.layout, step, hooks)

    def hooks(self, step: Step, positions: Sequence[np.ndarray], kept: dict | None = None) -> Hooks:
        """The user's code for this step. `positions` are those of each sequence's tokens."""
        breakpoints = self.breakpoints
        if kept is not None:
            breakpoints = breakpoints._replace(kept=frozenset(kept), exact=True)
        elif not self.edits:
            return Hooks(breakpoints, self.replacements)
        see = Tracer(self.backend, self.config, step, positions, self.edits, kept or {})
        return Hooks(breakpoints, self.replacements, see)

    def recorded(self) -> Recorder:
        """The calls for a first token, and the values that a trace of it could have."""
        zero, recorder = np.zeros(1, np.int64), Recorder(self.breakpoints)
        recorder.run(self.forward, self.layout, Step(self.inputs(zero, zero), (Span(None, 0, 0, 1),)))
        return recorder

    @cached_property
    def named_values(self) -> dict[str, Placeholder]:
        """Every value that a trace could have, as it is for a first token."""
        if self.original and "attention" not in self.replacements:
            return self.original.named_values
        return self.recorded().named

    def value_bytes(self, name: str, step: Step) -> int:
        """The size of a named value in this step, from its size for a first token."""
        value = self.named_values[name]
        if isinstance(value.source, Store):  # a recurrent state
            return value.nbytes
        if value.ragged:  # attention's scores or weights: (heads, tokens, seen)
            return value.nbytes * sum(span.tokens * span.seen for span in step.spans)
        has_last_rows = name in LAST_VALUES and LAST_ROWS in step.inputs
        return value.nbytes * (len(step.spans) if has_last_rows else step.tokens)

    def _require_memory(self, step: Step, kept: Collection[str]) -> None:
        """Check that there is room for a traced or edited pass, which cannot be split into chunks."""
        values = self.named_values
        is_attention_fused = (
            self.runner is not None
            and not any(values[name].ragged for name in (*kept, *self.edits))
            and not any(op in self.replacements for op in ATTENTION_STEPS)
        )
        computed = [name for name, value in values.items() if not (value.ragged and is_attention_fused)]
        largest = max(self.value_bytes(name, step) for name in computed)
        nbytes = sum(self.value_bytes(name, step) for name in kept) + 4 * largest
        if kept:
            require_memory(nbytes, "This trace", "Give it fewer tokens at a time, or keep= fewer arrays.")
        else:
            advice = "Give your edits a `positions` argument, so that they can take it in pieces."
            require_memory(nbytes, f"Reading {step.tokens:,} tokens in one pass", advice)


def _forward(
    config: Config, weights: Weights, ops: Ops, inputs: dict[str, Value], cache: Stores, hooks: Hooks
) -> Value:
    has_own_attention = "attention" in hooks.breakpoints.replaced
    return family_of(config).forward(Pass(config, weights, ops, inputs, cache, hooks.see, has_own_attention))


def _catch_up(cache: Cache) -> None:
    """After `truncate` or an interrupt, run again the cached tokens that the recurrent state lacks."""
    while entries := cache._to_run_again():
        ids, positions, (writer, *_), (shown, *_) = zip(*entries, strict=True)
        if shown and len(shown.ids) > len(ids):
            writer = _with_earlier_results(writer, shown, cache)
        for group, _ in writer.passes([Piece(np.array(ids), np.array(positions), cache)]):
            writer._run(group, last_only=True)


def _with_earlier_results(engine: Engine, prompt: ShownTogether, cache: Cache) -> Engine:
    """An engine for the beginning of a prompt that `truncate` has cut short.

    An edit's result for those tokens may depend on the rest of the prompt. So we run the whole prompt on a
    copy of the cache, and give the new engine edits that return the first rows of those results.
    """
    values = engine.named_values
    names = [name for name in engine.edits if name not in LAST_VALUES]  # those two leave nothing in a cache
    # An edit of the recurrent state came after the prompt's last token, which is gone.
    results: dict[str, Any] = {name: None for name in names if not isinstance(values[name].source, Store)}
    scratch = cache.copy()
    scratch.truncate(cache._ready_tokens())
    engine.run([Piece(prompt.ids, prompt.positions, scratch)], last_only=True, kept=results)

    def beginning(name: str, value: Array) -> Array:
        return results[name][tuple(slice(size) for size in value.shape)]

    edits = {name: (Edit(partial(beginning, name), takes_positions=False),) for name in results}
    return replace(engine, edits=edits, original=engine.original or engine)
