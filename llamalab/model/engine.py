"""The engine: token ids and caches in, logits out. Its arguments have been checked, and it knows no text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from llamalab._memory import require_memory
from llamalab.backends.contract import LAST_ROWS, Backend, Forward, Runner, Step, Stores
from llamalab.backends.layout import Layout, Span
from llamalab.backends.operations import Ops, Value
from llamalab.backends.recording import record
from llamalab.backends.stepping import step_through
from llamalab.files.blocks import Array
from llamalab.files.mapping import MappedFile, unchanged
from llamalab.files.tensor import mapped_files
from llamalab.model.cache import Cache, require_room
from llamalab.model.config import Config
from llamalab.model.families import family_of
from llamalab.model.hooks import Edit, ReplacedOps, Tracer, require_trace_memory
from llamalab.model.inputs import Inputs
from llamalab.model.steps import Pass, Watcher, unwatched
from llamalab.model.weights import Weights, by_name


class Piece(NamedTuple):
    """Tokens of one sequence, to go after those in its cache."""

    ids: np.ndarray
    positions: np.ndarray
    cache: Cache

    def part(self, tokens: slice) -> "Piece":
        return Piece(self.ids[tokens], self.positions[tokens], self.cache)


@dataclass(frozen=True, eq=False)
class Engine:
    """One variant of a model. Each twin has an engine of its own, and so its own recordings."""

    config: Config
    weights: Weights  # as the backend has placed them
    backend: Backend
    layout: Layout
    inputs: Inputs
    replacements: Mapping[str, Callable[..., Array]] = field(default_factory=dict)
    edits: tuple[Edit, ...] = ()

    def forward(self, see: Watcher = unwatched) -> Forward:
        return partial(_forward, self.config, self.weights, see)

    @cached_property
    def runner(self) -> Runner | None:
        """A user's functions cannot be recorded, so an engine that has any is stepped through."""
        return None if self.replacements or self.edits else self.backend.runner(self.forward(), self.layout)

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether an edit must be shown each prompt whole, and then each new token alone."""
        return bool(self.edits)

    @cached_property
    def files(self) -> set[MappedFile]:
        return mapped_files(by_name(self.weights).values())

    @property
    def ops(self) -> Ops:
        replacements = self.replacements
        return ReplacedOps(self.backend, self.config, replacements) if replacements else self.backend.ops

    def new_cache(self, context: int | None = None) -> Cache:
        context = context or self.config.context
        require_room(self.backend.require_memory, self.layout, context)
        return Cache(self.backend, self.layout, context)

    def reuse_prefix(self, cache: Cache, ids: Sequence[int]) -> int:
        """Keep what the cache has of the beginning of `ids`, and forget the rest.

        Returns how many tokens will not go through the model again. That can be fewer than `len(cache)`,
        because a recurrent state has to be rebuilt from its last snapshot.
        """
        # The last token runs again even if it is there: a cache keeps keys and values, not logits.
        cache.truncate(cache._shared_prefix(ids[:-1], self))
        return cache._ready_tokens()

    def last_logits(
        self, ids_lists: Sequence[Sequence[int]], caches: Sequence[Cache]
    ) -> Iterator[tuple[Value, int]]:
        """Feed each list to its cache. For each pass: its logits, and how many lists ended in it.

        Those lists' last tokens have the first rows of the logits, which last until the next pass.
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

        With each pass comes the number of pieces that end in it. Edits are to see a piece whole.
        """
        group: list[Piece] = []
        room = self.backend.chunk
        for piece in pieces:
            while len(piece.ids) > room and not self.edits:
                yield [*group, piece.part(slice(room))], len(group)
                piece, group, room = piece.part(slice(room, None)), [], self.backend.chunk
            group.append(piece)
            if (room := room - len(piece.ids)) <= 0:
                yield group, len(group)
                group, room = [], self.backend.chunk
        if group:
            yield group, len(group)

    def run(self, pieces: Sequence[Piece], last_only: bool, kept: dict | None = None) -> Value:
        """One pass. Its values under the names in `kept` are put there."""
        with ExitStack() as locks:
            for piece in pieces:
                locks.enter_context(piece.cache._exclusive())
                _catch_up(piece.cache)
            return self._run(pieces, last_only, kept)

    def _run(self, pieces: Sequence[Piece], last_only: bool, kept: dict | None = None) -> Value:
        ids, positions, caches = zip(*pieces, strict=True)
        inputs = self.inputs(np.concatenate(ids), np.concatenate(positions))
        if last_only and len(inputs["ids"]) > len(pieces):
            inputs[LAST_ROWS] = np.cumsum([len(some) for some in ids], dtype=np.int64) - 1
        step = Step(inputs, tuple(cache._reserve(len(some)) for cache, some in zip(caches, ids, strict=True)))
        with unchanged(self.files):
            logits = (
                self.runner(step) if self.runner and kept is None else self._step_through(step, kept or {})
            )
        for piece, span in zip(pieces, step.spans, strict=True):
            piece.cache._commit(span, piece.ids, piece.positions, self)
        return logits

    def _step_through(self, step: Step, kept: dict) -> Value:
        longest = max(step.spans, key=lambda span: span.tokens)
        if self.edits and longest.tokens > self.backend.chunk:
            require_trace_memory(self.value_shapes(longest.tokens, longest.start), kept)
        see = Tracer(self.backend, self.config, step, self.edits, kept) if self.edits or kept else unwatched
        return step_through(self.backend, self.ops, self.forward(see), self.layout, step)

    def value_shapes(self, tokens: int = 1, start: int = 0) -> dict[str, tuple[int, ...]]:
        """The name and the shape of each value in a trace."""
        shapes = {}

        def note(name: str, value: Value) -> Value:
            shapes[name] = value.shape
            return value

        zeros = np.zeros(tokens, np.int64)
        record(
            self.forward(note), self.layout, Step(self.inputs(zeros, zeros), (Span(None, 0, start, tokens),))
        )
        return shapes

    def with_edits(self, edits: tuple[Edit, ...]) -> "Engine":
        return replace(self, edits=self.edits + edits) if edits else self


def _forward(
    config: Config, weights: Weights, see: Watcher, ops: Ops, inputs: dict[str, Value], cache: Stores
) -> Value:
    return family_of(config).forward(Pass(config, weights, ops, inputs, cache, see))


def _catch_up(cache: Cache) -> None:
    """Bring a recurrent state that was cut back, or interrupted, up to the cache's last token."""
    while entries := cache._to_run_again():
        ids, positions, writers = zip(*entries, strict=True)
        for group, _ in writers[0].passes([Piece(np.array(ids), np.array(positions), cache)]):
            writers[0]._run(group, last_only=True)
