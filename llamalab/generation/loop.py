"""Autoregressive generation: choose a token, feed it back, and go round. It knows ids, and no text."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

from llamalab.backends.contract import Backend
from llamalab.backends.layout import Layout
from llamalab.backends.operations import Value
from llamalab.files.blocks import Array

Cache = Any
Choice = tuple[int, float]  # a token's id, and the model's probability for it


class Engine(Protocol):
    """What generation needs of a model. model/engine.py is that."""

    @property
    def backend(self) -> Backend: ...

    @property
    def config(self) -> Any: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def needs_whole_prompts(self) -> bool: ...

    def new_cache(self, context: int | None = None) -> Cache: ...

    def reuse_prefix(self, cache: Cache, ids: Sequence[int]) -> int: ...

    def all_logits(self, ids: Sequence[int], cache: Cache) -> Array: ...

    def last_logits(
        self, ids_lists: Sequence[Sequence[int]], caches: Sequence[Cache]
    ) -> Iterator[tuple[Value, int]]: ...


def temporary_cache(engine: Engine, slots: int) -> Cache:
    """A cache that the user never sees, so that no later prompt will want to go back in it."""
    cache = engine.new_cache(slots)
    cache._stop_routine_snapshots()
    return cache


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids the two begin with in common."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def feed(engine: Engine, ids: Sequence[int], cache: Cache) -> Value:
    """Add `ids` to the cache. Returns the logits of the token to follow: (1, vocabulary)."""
    *_, (logits, _) = engine.last_logits([ids], [cache])
    return logits


def prefill(engine: Engine, prompt: Sequence[int], cache: Cache) -> Value:
    """Read a prompt, many tokens to a pass. Returns the logits of the token to follow."""
    engine.reuse_prefix(cache, prompt)  # prefix caching: what the cache already holds need not run again
    return feed(engine, prompt[len(cache) :], cache)


def decode(engine: Engine, token: int, cache: Cache) -> Value:
    """Read one more token. The cache stands for all those before it."""
    return feed(engine, [token], cache)


def write_reply(
    engine: Engine,
    prompt: Sequence[int],
    cache: Cache,
    choose: Callable[[Value], Choice],
    stop_ids: Collection[int],
    max_tokens: int,
) -> Iterator[Choice]:
    """The reply's tokens, up to and including a stop token (EOS)."""
    logits = prefill(engine, prompt, cache)
    for written in range(1, max_tokens + 1):
        token, probability = choose(logits)
        yield token, probability
        if token in stop_ids or written == max_tokens:
            return
        logits = decode(engine, token, cache)
