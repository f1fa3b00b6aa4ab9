"""Plain attention gives the same numbers as tiled attention, so lesson 16 also watches how they are made."""

import tracemalloc
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llamalab._display import size_text
from llamalab._errors import LlamalabError
from llamalab.course.exercise import Function

LONG, NARROW, TILE = 2048, 2, 64  # a case whose scores are far larger than its q, k and v
MOST_BYTES = 800_000  # two dozen tiles in float64; a whole row of tiles is more


class TooManyKeys(LlamalabError):
    pass


class TooManyScores(LlamalabError):
    pass


class TooManyFetches(LlamalabError):
    pass


class TooMuchMemory(LlamalabError):
    pass


@dataclass
class Fetches:
    """What one call has done with its keys so far."""

    tile: int
    name: str = "tile"  # what the exercise calls that argument
    keys: int = 0
    most_queries: int = 0  # in any one product
    most_keys: int = 0


class CountedKeys(np.ndarray):
    """The keys of a watched case, or a part of them. Each product that they enter is a fetch."""

    fetches: Fetches  # one record, which all the parts share

    def __array_finalize__(self, source: Any) -> None:
        self.fetches = getattr(source, "fetches", Fetches(TILE))

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        arrays = [np.asarray(x) if x is self else x for x in inputs]
        compute = partial(getattr(ufunc, method), *arrays, **options)
        return self._fetch(compute) if ufunc is np.matmul else compute()

    def __array_function__(self, function: Any, *rest: Any) -> Any:
        compute = partial(super().__array_function__, function, *rest)
        if function not in (np.dot, np.einsum, np.inner, np.tensordot):
            return compute()
        return np.asarray(self._fetch(compute))

    def _fetch(self, product: Function) -> Any:
        tile, name = self.fetches.tile, self.fetches.name
        keys = self.size // NARROW if NARROW in self.shape else 0  # the scores of `q.dot(k.T)` are no keys
        if keys > tile:
            raise TooManyKeys(f"It multiplies {keys:,} keys at once, and `{name}` is {tile}")
        self.fetches.keys += keys
        if self.fetches.keys > 2 * LONG * LONG // TILE:  # enough to sweep every tile twice
            raise TooManyFetches("It needs far too many matrix products. Score many keys and queries in each")
        scores = product()
        if not keys:
            return scores
        if scores.size > tile * tile:
            raise TooManyScores(f"It makes {scores.size:,} scores at once, and a tile has {tile * tile:,}")
        if scores.size < tile // 2:  # count it as a whole tile, so that tiny tiles are refused soon
            self.fetches.keys += tile - keys
        self.fetches.most_queries = max(self.fetches.most_queries, scores.size // keys)
        self.fetches.most_keys = max(self.fetches.most_keys, keys)
        return scores


def watched(
    function: Function, q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int, *rest: Any, name: str = "tile"
) -> Any:
    if k.shape[1] != NARROW or len(k) < TILE:
        return function(q, k, v, tile, *rest)
    counted = k.view(CountedKeys)
    counted.fetches = Fetches(tile, name)
    if ours := not tracemalloc.is_tracing():
        tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        result = function(q, counted, v, tile, *rest)
        peak = tracemalloc.get_traced_memory()[1] - before
    finally:
        if ours:
            tracemalloc.stop()
    if peak > MOST_BYTES:
        raise TooMuchMemory(f"It holds {size_text(peak)} at once. Keep every mask and array of scores small")
    queries = counted.fetches.most_queries  # 0 if no product was seen
    if len(q) == len(k) and 0 < queries < tile:  # with a cache, there may be too few queries to fill a tile
        raise TooManyFetches(f"It takes at most {queries} queries at once, and a tile has {tile}")
    if 0 < counted.fetches.most_keys < tile:
        raise TooManyFetches(f"It takes fewer than {tile} keys at once. Take exactly `{name}` where you can")
    if len(q) == len(k) and counted.fetches.keys > sum(range(tile, len(k) + 1, tile)):
        raise TooManyFetches("It computes more tiles than it needs. End each row of tiles at the diagonal")
    return result
