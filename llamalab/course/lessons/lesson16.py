"""Lesson 16, Flash attention: a softmax in one sweep, two partial results merged, and attention in tiles.

Plain attention gives the same numbers as tiled attention, so the last checker also watches how they are made.
"""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab._display import size_text
from llamalab._errors import LlamalabError
from llamalab.backends.reference import softmax
from llamalab.course.exercise import Exercise, Function
from llamalab.course.simulations import online_softmax

Partial = tuple[np.ndarray, np.ndarray, np.ndarray]  # best, total, mix


def _slipped_softmax(slip: str, best: float, total: float, scores: np.ndarray) -> tuple[float, float]:
    new_best = scores.max() if slip == "tile's best" else max(best, scores.max())
    if slip == "overflow":
        return new_best, (total * np.exp(best) + np.exp(scores).sum()) / np.exp(new_best)
    grow = np.exp(new_best - best) if total else 1
    shrink: Any = {"no shrink": 1, "grow": grow, "forget": 0}.get(slip, np.exp(best - new_best))
    origin = scores.max() if slip == "own origin" else new_best
    return new_best, total * shrink + np.exp(scores - origin).sum()


ONLINE_SOFTMAX = Exercise(
    solution=online_softmax,
    starter='''
def online_softmax(best, total, scores):
    """The maximum and the sum of exp(score - best) so far, and (n,) more scores -> the new (best, total)."""
    raise NotImplementedError
''',
    hints=[
        "First find the new best: the larger of the old one and the largest of these scores.",
        "Each old term was `exp(score - best)`. What turns it into `exp(score - new_best)`?",
        "Multiply `total` by `np.exp(best - new_best)`, and add `np.exp(scores - new_best).sum()`.",
    ],
    cases=[
        (1.0, 1.0, np.array([3.0, 2.0])),
        (3.0, 1.5, np.array([0.0, 2.0, -1.0])),
        (-np.inf, 0.0, np.array([-4.0, -2.0])),
        (1000.0, 2.0, np.array([1001.0, -np.inf, 998.0])),
        (900.0, 1.25, np.array([-5.0])),
    ],
    mistakes={
        partial(_slipped_softmax, slip): hint
        for slip, hint in {
            "no shrink": "The old total was counted from the old best. Shrink it when the best goes up.",
            "grow": "The old total must shrink, not grow: the factor is `exp(best - new_best)`.",
            "forget": "The old total is lost. Shrink it, and add the new terms to it.",
            "tile's best": "The best so far may be larger than any of these scores. Keep the larger.",
            "own origin": "Count the new terms from the best of all, and not from the best of this tile.",
            "overflow": "`exp` of a large score is infinite. Subtract first, and then take `exp`.",
        }.items()
    },
)


def merge(a: tuple, b: tuple) -> tuple:
    (best_a, total_a, mix_a), (best_b, total_b, mix_b) = a, b
    best = np.maximum(best_a, best_b)
    shrink_a, shrink_b = np.exp(best_a - best), np.exp(best_b - best)  # one of the two is 1
    return best, total_a * shrink_a + total_b * shrink_b, mix_a * shrink_a + mix_b * shrink_b


def _slipped_merge(slip: str, a: Partial, b: Partial) -> Partial:
    best = np.maximum(a[0], b[0])
    best = np.full_like(best, best.max()) if slip == "one best" else best
    x, y = (np.exp(c[0]) / np.exp(best) if slip == "overflow" else np.exp(c[0] - best) for c in (a, b))
    x, y = {"added": (1, 1), "only a": (x, 1)}.get(slip, (x, y))
    total, mix = a[1] * x + b[1] * y, a[2] + b[2] if slip == "mix" else a[2] * x + b[2] * y
    return best, total, mix / total if slip == "divided" else mix


def _merge_cases() -> Iterator[tuple[Partial, Partial]]:
    def part(best: Any, total: Any, mix: Any) -> Partial:
        return np.array(best, float)[:, None], np.array(total, float)[:, None], np.array(mix, float)

    yield part([0], [1], [[10]]), part([np.log(2)], [1], [[40]])
    mixes = np.random.default_rng(16).normal(size=(2, 3, 2))
    for lift in (0, 1000):
        bests = lift + np.array([[1, 4, -2], [3, 2, -2]])
        yield part(bests[0], [1.5, 2, 1], mixes[0]), part(bests[1], [1.25, 3, 2], mixes[1])


class ChangedInPlace(LlamalabError):
    pass


def _merged(function: Function, a: Partial, b: Partial) -> Any:
    before = np.hstack([*a, *b])
    result = function(a, b)
    if not np.array_equal(before, np.hstack([*a, *b])):
        raise ChangedInPlace("It changed a or b, which the caller may merge again. Use `*`, and not `*=`")
    return result


MERGE = Exercise(
    solution=merge,
    starter='''
def merge(a, b):
    """Two of (best, total, mix), shaped (queries, 1), (queries, 1), (queries, head_size) -> one such."""
    raise NotImplementedError
''',
    hints=[
        "Unpack both. `np.maximum` gives each query its own new best.",
        "Each side has its own factor, `np.exp(its_best - best)`, as in `online_softmax`.",
        "A side's total and its mix shrink by the same factor. Then add the totals, and add the mixes.",
    ],
    cases=_merge_cases,
    observe=_merged,
    mistakes={
        partial(_slipped_merge, slip): hint
        for slip, hint in {
            "added": "The two sides were counted from different bests. Shrink each before you add.",
            "mix": "The mix is made of the same terms as the total, so it must shrink with it.",
            "only a": "Either side may have the smaller best, so each needs its own factor.",
            "divided": "Do not divide by the total yet. The result may be merged again.",
            "one best": "Each query has a best of its own. Use `np.maximum`, and not `np.max`.",
            "overflow": "`exp` of a large best is infinite. Subtract first, and then take `exp`.",
        }.items()
    },
)


def tiled_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    out, positions = np.empty_like(q), np.arange(len(q))
    for i in range(0, len(q), tile):
        rows = slice(i, i + tile)
        best, total, mix = -np.inf, 0, 0
        for j in range(0, i + 1, tile):  # the tiles after the diagonal are all future
            columns = slice(j, j + tile)
            scores = q[rows] @ k[columns].T / q.shape[1] ** 0.5
            if j == i:
                scores[positions[columns] > positions[rows, None]] = -np.inf
            new_best = np.maximum(best, scores.max(axis=1, keepdims=True))
            odds, shrink = np.exp(scores - new_best), np.exp(best - new_best)
            total = total * shrink + odds.sum(axis=1, keepdims=True)
            best, mix = new_best, mix * shrink + odds @ v[columns]
        out[rows] = mix / total
    return out


def _slipped_tiles(slip: str, q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    """The numbers that each slip gives, by the shortest way."""
    scores = q @ k.T / (1 if slip == "unscaled" else q.shape[1] ** 0.5)
    keys, queries = np.arange(len(k)), np.arange(len(q))[:, None]
    hidden = {
        "no mask": keys // tile > queries // tile,
        "every tile": (keys > queries) | (keys % tile > queries % tile),
        "diagonal": (keys > queries) | (keys // tile < queries // tile),
    }.get(slip, keys > queries)
    shares = softmax(np.where(hidden, -np.inf, scores))
    return shares @ v / (shares.max(axis=1, keepdims=True) if slip == "undivided" else 1)


def _with_the_whole_mask(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    return tiled_attention(q, k, v, tile) * np.tri(len(q), dtype=bool)[:, :1]


def _query_by_query(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    out = np.empty_like(q)
    for i, query in enumerate(q / q.shape[1] ** 0.5):
        scores = np.concatenate([k[j : j + tile] @ query for j in range(0, i + 1, tile)])
        out[i] = softmax(scores[: i + 1]) @ v[: i + 1]
    return out


LONG, NARROW, TILE = 2048, 2, 64  # the watched case, whose scores are far larger than its q, k and v
MOST_BYTES = 800_000  # two dozen tiles in float64; a whole row of tiles and their `exp` is more


class TooManyKeys(LlamalabError):
    pass


class TooManyFetches(LlamalabError):
    pass


class TooMuchMemory(LlamalabError):
    pass


class CountedKeys(np.ndarray):
    """The keys of the watched case, or a part of them. Each product that they enter is a fetch."""

    fetched: list[int]  # one count, which all the parts share

    def __array_finalize__(self, source: Any) -> None:
        self.fetched = getattr(source, "fetched", [0])

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul:
            self._fetch()
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        return getattr(ufunc, method)(*(np.asarray(x) if x is self else x for x in inputs), **options)

    def __array_function__(self, function: Any, *rest: Any) -> Any:
        if function not in (np.dot, np.einsum, np.inner, np.tensordot):
            return super().__array_function__(function, *rest)
        self._fetch()
        return np.asarray(super().__array_function__(function, *rest))

    def _fetch(self) -> None:
        keys = self.size // NARROW if NARROW in self.shape else 0  # the scores of `q.dot(k.T)` are no keys
        if keys > TILE:
            raise TooManyKeys(f"It multiplies {keys:,} keys at once, and a tile has {TILE}")
        self.fetched[0] += keys
        if self.fetched[0] > 2 * LONG * LONG // TILE:  # enough to sweep every tile twice
            raise TooManyFetches("It fetches the keys far more often than once for each tile")


def _watched(function: Function, q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> Any:
    if len(q) < LONG or function is tiled_attention:
        return function(q, k, v, tile)
    if ours := not tracemalloc.is_tracing():
        tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        result = function(q, k.view(CountedKeys), v, tile)
        peak = tracemalloc.get_traced_memory()[1] - before
    finally:
        if ours:
            tracemalloc.stop()
    if peak > MOST_BYTES:
        raise TooMuchMemory(f"It holds {size_text(peak)} at once, and a tile is {size_text(4 * tile * tile)}")
    return result


def _tile_cases() -> Iterator[tuple[Any, ...]]:
    zeros, random = np.zeros((3, 1), np.float32), np.random.default_rng(16)
    yield zeros, zeros, np.array([[2], [4], [9]], np.float32), 2
    for tokens, head_size, tile in [(6, 4, 2), (11, 8, 4), (3, 2, 8), (5, 3, 1)]:
        yield *random.standard_normal((3, tokens, head_size), np.float32), tile
    q, k, v = random.standard_normal((3, 7, 4), np.float32)
    yield np.round(20 * q), np.round(20 * k), v, 3  # scores that overflow exp
    yield *random.standard_normal((3, LONG, NARROW), np.float32), TILE


TILED_ATTENTION = Exercise(
    solution=tiled_attention,
    starter='''
def tiled_attention(q, k, v, tile):
    """One causal head. q, k, v: (tokens, head_size) -> (tokens, head_size), from tile × tile scores."""
    raise NotImplementedError
''',
    hints=[
        "Two loops: `for i in range(0, len(q), tile)`, and inside it `for j in range(0, i + 1, tile)`.",
        "A tile is `q[i : i + tile] @ k[j : j + tile].T / np.sqrt(head_size)`. Mask it only if `j == i`.",
        "Turn each tile into a `partial_result`, and `merge` it into the running one. Then `mix / total`.",
    ],
    cases=_tile_cases,
    observe=_watched,
    rtol=1e-4,
    atol=1e-5,
    mistakes={
        partial(_slipped_tiles, slip): hint
        for slip, hint in {
            "whole": "The numbers are right, but whole rows of scores exist. Take the keys in tiles too.",
            "no mask": "The tile on the diagonal holds some of the future. Mask it.",
            "every tile": "Only the tile on the diagonal needs a mask. Those before it are all in the past.",
            "diagonal": "Only the last tile of each row counts. Merge each into the running result.",
            "unscaled": "Divide the scores by √head_size.",
            "undivided": "After the last tile of a row, divide the mix by the total.",
        }.items()
    }
    | {
        _with_the_whole_mask: "The numbers are right, but it keeps too much. Mask one tile at a time, and "
        "merge each tile before you make the next.",
        _query_by_query: "The numbers are right, but each query fetches the keys for itself. Let `tile` "
        "queries share each fetch.",
    },
)

EXERCISES = [ONLINE_SOFTMAX, MERGE, TILED_ATTENTION]
