"""Lesson 16, Flash attention: attention in tiles, and attention to a cache in splits."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab.backends.reference import softmax
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.partial_results import MERGE, ONLINE_SOFTMAX, Partial, merge, slipped_merge
from llamalab.course.lessons.tile_watching import LONG, NARROW, TILE, TooManyKeys, watched

OWN_SIZE = "These heads are smaller than the model's. Use `q.shape[1]`, and not `head_size`."
MAX_OF_ZERO = "The running max must start at `-np.inf`, since every score may be far below 0."
EPSILON = "Do not add an epsilon to the running sum. That sum is always at least 1."
FINITE_MASK = "A real score can be even lower than your mask's value. Mask with `-np.inf`."


def tiled_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    result = np.empty_like(q)
    for i in range(0, len(q), tile):
        running_max, running_sum, accumulator = -np.inf, 0, 0
        for j in range(0, i + 1, tile):  # the tiles after the diagonal are all future
            scores = q[i : i + tile] @ k[j : j + tile].T / q.shape[1] ** 0.5
            if j == i:
                scores = np.where(np.tri(len(scores), dtype=bool), scores, -np.inf)
            new_max = np.maximum(running_max, scores.max(axis=1, keepdims=True))
            exponentials = np.exp(scores - new_max)
            rescale = np.exp(running_max - new_max)
            running_sum = running_sum * rescale + exponentials.sum(axis=1, keepdims=True)
            accumulator = accumulator * rescale + exponentials @ v[j : j + tile]
            running_max = new_max
        result[i : i + tile] = accumulator / running_sum
    return result


def attend_to_cache(q: np.ndarray, k: np.ndarray, v: np.ndarray, split_size: int, my: "Any") -> np.ndarray:
    q = q / q.shape[1] ** 0.5
    cached = len(k) - len(q)
    scores = np.where(np.tri(len(q), dtype=bool), q @ k[cached:].T, -np.inf)
    running = my.partial_result(scores, v[cached:])
    for first in range(0, cached, split_size):
        split = slice(first, min(first + split_size, cached))
        running = my.merge(running, my.partial_result(q @ k[split].T, v[split]))
    _, running_sum, accumulator = running
    return accumulator / running_sum


def _partial_result(scores: np.ndarray, v: np.ndarray) -> Partial:
    """As the lesson supplies it."""
    piece_max = scores.max(axis=1, keepdims=True)
    exponentials = np.exp(scores - piece_max)
    return piece_max, exponentials.sum(axis=1, keepdims=True), exponentials @ v


def _divisor(slip: str, q: np.ndarray) -> float:
    head_size: int = q.shape[1]
    return {"unscaled": 1, "real size": 64}.get(slip, head_size) ** 0.5


def _weighted_sum(slip: str, weights: np.ndarray, v: np.ndarray) -> np.ndarray:
    running_sum = 1 / weights.max(axis=1, keepdims=True)  # the largest exponential is 1
    accumulator = running_sum * (weights @ v)
    return accumulator / {"undivided": 1, "epsilon": running_sum + 1e-6}.get(slip, running_sum)


def _slipped_tiles(slip: str, q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    """The numbers that each slip gives, by the shortest way."""
    scores = q @ k.T / _divisor(slip, q)
    keys, queries = np.arange(len(k)), np.arange(len(q))[:, None]
    if slip == "finite mask":
        scores = np.where(keys > queries, -1e9, scores)
    hidden = {
        "no mask": keys // tile > queries // tile,
        "finite mask": keys // tile > queries // tile,
        "every tile": (keys > queries) | (keys % tile > queries % tile),
        "diagonal": (keys > queries) | (keys // tile < queries // tile),
    }.get(slip, keys > queries)
    if slip == "first twice":
        scores[:, :tile] += np.log(2)
    result = _weighted_sum(slip, softmax(np.where(hidden, -np.inf, scores)), v)
    if slip == "no short row":
        result[len(q) // tile * tile :] = 0
    return result


def _tiles_of_scores(q: np.ndarray, k: np.ndarray, tile: int) -> Iterator[tuple[slice, slice, np.ndarray]]:
    for i in range(0, len(q), tile):
        for j in range(0, i + 1, tile):
            rows, columns = slice(i, i + tile), slice(j, j + tile)
            scores = q[rows] @ k[columns].T / q.shape[1] ** 0.5
            yield rows, columns, np.where(np.tri(len(scores), scores.shape[1], i - j), scores, -np.inf)


def _not_rescaled(which: str, q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    maxima, sums, accumulators = np.full((len(q), 1), -np.inf), np.zeros((len(q), 1)), np.zeros(q.shape)
    for rows, columns, scores in _tiles_of_scores(q, k, tile):
        new_max = np.maximum(maxima[rows], scores.max(axis=1, keepdims=True))
        exponentials, rescale = np.exp(scores - new_max), np.exp(maxima[rows] - new_max)
        sums[rows] *= rescale if which == "accumulator" else 1
        accumulators[rows] *= rescale if which == "sum" else 1
        sums[rows] += exponentials.sum(axis=1, keepdims=True)
        accumulators[rows] += exponentials @ v[columns]
        maxima[rows] = new_max
    return accumulators / sums


def _by_wrong_merge(slip: str, q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    result = np.empty_like(q)
    running: Any = None
    for rows, columns, scores in _tiles_of_scores(q, k, tile):
        new = _partial_result(scores, v[columns])
        running = slipped_merge(slip, running, new) if columns.start else new
        result[rows] = running[2] / running[1]
    return result


def _without_a_max(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    sums, accumulators = np.zeros((len(q), 1)), np.zeros(q.shape)
    for rows, columns, scores in _tiles_of_scores(q, k, tile):
        exponentials = np.exp(scores.astype(np.float64))
        sums[rows] += exponentials.sum(axis=1, keepdims=True)
        accumulators[rows] += exponentials @ v[columns]
    return accumulators / sums


def _with_future_tiles(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    result = tiled_attention(q, k, v, tile)
    result[: (len(q) - 1) // tile * tile] = np.nan  # only the last row of tiles has none in its future
    return result


def _from_a_max_of_zero(q: np.ndarray, k: np.ndarray, v: np.ndarray, *_: Any) -> np.ndarray:
    allowed = np.tri(len(q), len(k), len(k) - len(q), dtype=bool)
    scores = np.where(allowed, q @ k.T / q.shape[1] ** 0.5, -np.inf)
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True).clip(min=0))
    return exponentials @ v / exponentials.sum(axis=1, keepdims=True)


def _with_the_whole_mask(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    return tiled_attention(q, k, v, tile) * np.tri(len(q), dtype=bool)[:, :1]


def _with_all_queries(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    if len(q) > tile:
        np.matmul(q, k[:tile].T)  # the product that the watcher objects to
    return tiled_attention(q, k, v, tile)


def _with_whole_tiles_only(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    if len(q) % tile:
        raise ValueError("as NumPy does, when a mask of `tile` by `tile` meets a smaller tile")
    return tiled_attention(q, k, v, tile)


def _query_by_query(q: np.ndarray, k: np.ndarray, v: np.ndarray, tile: int) -> np.ndarray:
    out = np.empty_like(q)
    for i, query in enumerate(q / q.shape[1] ** 0.5):
        scores = np.concatenate([k[j : j + tile] @ query for j in range(0, i + 1, tile)])
        out[i] = softmax(scores[: i + 1]) @ v[: i + 1]
    return out


def _watched_unless_ours(function: Function, *arguments: Any) -> Any:
    return function(*arguments) if function is tiled_attention else watched(function, *arguments)


def _lowest_scores() -> tuple[Any, ...]:
    """A case whose scores are below -1e12. Masks from -100 to -1e9 all fail it alike, and -1e30 passes."""
    q, k = np.full((3, 1), 1e6, np.float32), np.array([[-4e6], [-3e6], [-2e6]], np.float32)
    return q, k, np.array([[2], [4], [9]], np.float32), 2


def _one_large_value() -> tuple[Any, ...]:
    """A case that every right answer gets exactly, so that an epsilon in the division shows."""
    zero = np.zeros((1, 1), np.float32)
    return zero, zero, zero + 2**12, 1


def _tile_cases() -> Iterator[tuple[Any, ...]]:
    zeros, random = np.zeros((3, 1), np.float32), np.random.default_rng(16)
    yield zeros, zeros, np.array([[2], [4], [9]], np.float32), 2
    for tokens, head_size, tile in [(6, 4, 2), (11, 8, 4), (3, 2, 8), (5, 3, 1)]:
        yield *random.standard_normal((3, tokens, head_size), np.float32), tile
    yield zeros + 100, zeros + 10, np.array([[2], [4], [9]], np.float32), 2  # every score is 1,000
    yield _lowest_scores()
    yield _one_large_value()
    q, k, v = random.standard_normal((3, 7, 4), np.float32)
    yield np.round(500 * q), np.round(500 * k), v, 3  # scores that overflow exp, even in float64
    yield *random.standard_normal((3, LONG, NARROW)), TILE  # in float64, a row of tiles exceeds MOST_BYTES
    yield *random.standard_normal((3, TILE, NARROW)), 16  # watched too, so that `tile` cannot be ignored
    yield *random.standard_normal((3, 96, NARROW)), 96  # a tile may be larger than TILE


TILED_ATTENTION = Exercise(
    solution=tiled_attention,
    starter='''
def tiled_attention(q, k, v, tile):
    """One causal head. q, k, v: (tokens, head_size) -> (tokens, head_size)."""
    result = np.empty_like(q)
    for i in range(0, len(q), tile):  # the queries of this row of tiles start at i
        so_far = None  # the merged partial result of this row of tiles
        for j in range(0, i + 1, tile):  # this tile's keys start at j
            raise NotImplementedError
    return result
''',
    hints=[
        "A tile is `q[i : i + tile] @ k[j : j + tile].T / q.shape[1] ** 0.5`. Mask it only if `j == i`.",
        "Turn each tile into a `partial_result`, and `merge` it into `so_far`, unless that is None.",
    ],
    cases=_tile_cases,
    observe=_watched_unless_ours,
    rtol=3e-7,  # so that _one_large_value shows an epsilon; in the other cases, atol allows for rounding
    atol=1e-5,
    mistakes={
        partial(_slipped_tiles, slip): hint
        for slip, hint in {
            "whole": "The numbers are right, but a tile is too wide. Take at most `tile` keys at a time.",
            "finite mask": FINITE_MASK,
            "no mask": "The tile on the diagonal holds some of the future. Mask it with `-np.inf`.",
            "every tile": "Only the tile on the diagonal needs a mask. Those before it are all in the past.",
            "diagonal": "Only the last tile of each row counts. Merge each into the running result.",
            "first twice": "The first tile of each row counts twice. Merge each tile only once.",
            "no short row": "The last queries have no output. Their row of tiles is short, but it counts.",
            "unscaled": "Divide the scores by `q.shape[1] ** 0.5`.",
            "real size": OWN_SIZE,
            "epsilon": EPSILON,
            "undivided": "After the last tile of a row, divide the accumulator by the running sum.",
        }.items()
    }
    | {
        partial(_not_rescaled, "accumulator"): "The accumulator was not rescaled when the running max went "
        "up. Multiply it by the same factor as the running sum.",
        partial(_not_rescaled, "sum"): "The running sum was not rescaled when the running max went up. "
        "Multiply it by the same factor as the accumulator.",
        partial(_not_rescaled, "both"): "Nothing was rescaled when the running max went up. Multiply the "
        "running sum and the accumulator by `exp(old max - new max)`.",
        partial(_by_wrong_merge, "mix"): "When two partial results are merged, both accumulators must be "
        "rescaled. Does your `merge` pass?",
        _from_a_max_of_zero: MAX_OF_ZERO,
        _without_a_max: "`exp` is out of range. Subtract the running max, which starts at `-np.inf`.",
        _with_future_tiles: "A tile that is wholly masked gives NaN. End each row of tiles at the diagonal.",
        _with_the_whole_mask: "The numbers are right, but it keeps too much. Mask one tile at a time, drop "
        "each tile's scores before you make the next, and keep nothing from earlier rows of tiles.",
        _with_all_queries: "The numbers are right, but whole columns of scores exist. Take the queries in "
        "tiles too.",
        _with_whole_tiles_only: "It fails when the last tile is smaller than the others. Take the size of "
        "the mask from that tile's scores.",
        _query_by_query: "The numbers are right, but it has too many matrix products. Take `tile` queries "
        "and `tile` keys at a time, and end each row of tiles at the diagonal.",
    },
)


def _slipped_splits(
    slip: str, q: np.ndarray, k: np.ndarray, v: np.ndarray, split_size: int, my: Any
) -> np.ndarray:
    """The numbers that each slip gives, by the shortest way."""
    scores = q @ k.T / _divisor(slip, q)
    cached = len(k) - len(q)
    keys, queries = np.arange(len(k)), np.arange(cached, len(k))[:, None]
    allowed = {
        "no mask": keys >= 0,
        "no cache": (keys <= queries) & (keys >= cached),
        "no new keys": keys < cached,
    }.get(slip, keys <= queries)
    if slip == "unscaled new keys":
        scores[:, cached:] = q @ k[cached:].T
    if slip == "unscaled splits":
        scores[:, :cached] = q @ k[:cached].T
    scores = np.where(allowed, scores, -1e9 if slip == "finite mask" else -np.inf)
    if slip == "overrun":  # the last split goes on into the new keys
        extra = slice(cached, cached + -cached % split_size)
        scores, v = np.hstack([scores, q @ k[extra].T / q.shape[1] ** 0.5]), np.vstack([v, v[extra]])
    return _weighted_sum(slip, softmax(scores), v)


def _in_short_splits(q: np.ndarray, k: np.ndarray, v: np.ndarray, split_size: int, my: Any) -> np.ndarray:
    return attend_to_cache(q, k, v, max(split_size // 2, 1), my)


def _split_cases() -> Iterator[tuple[Any, ...]]:
    random = np.random.default_rng(16)
    yield np.zeros((2, 1), np.float32), np.zeros((3, 1), np.float32), np.array([[1], [5], [9]], np.float32), 2
    for tokens, seen, head_size, split_size in [(1, 7, 4, 2), (3, 11, 5, 4), (3, 8, 4, 3), (5, 9, 3, 2)]:
        k, v = random.standard_normal((2, seen, head_size), np.float32)
        yield random.standard_normal((tokens, head_size), np.float32), k, v, split_size
    yield _lowest_scores()
    yield _one_large_value()
    q, k, v = random.standard_normal((3, 7, 4), np.float32)
    q[0], k = -np.abs(q[0]), np.abs(k)  # every score of the first query is far below zero
    yield np.round(500 * q[:2]), np.round(500 * k), v, 3  # scores that overflow exp, even in float64
    q, k, v = random.standard_normal((3, 2 * LONG, NARROW))
    yield *random.standard_normal((3, 3, 4), np.float32), 4  # the cache is empty
    yield q[:2], k[:5], v[:5], 1  # the shortest splits
    yield q[:1], k[:TILE], v[:TILE], 1  # watched, so that `split_size` cannot be ignored
    yield q[:48], k, v, TILE
    yield q[:1], k[:200], v[:200], 96  # a split may be longer than TILE


def _with_parts(function: Function, q: np.ndarray, k: np.ndarray, v: np.ndarray, split_size: int) -> Any:
    cached = v[: len(v) - len(q)]  # the new tokens are taken together, however many they are

    def partial_result(scores: np.ndarray, v: np.ndarray) -> Partial:
        if len(v) > split_size and np.isin(np.asarray(v), cached).any():
            raise TooManyKeys(f"It takes {len(v):,} keys at once, and a split may have at most {split_size}")
        return _partial_result(scores, v)

    my = SimpleNamespace(partial_result=partial_result, merge=merge, head_size=q.shape[1])
    return watched(function, q, k, v, split_size, my, name="split_size")


ATTEND_TO_CACHE = Exercise(
    solution=attend_to_cache,
    starter='''
def attend_to_cache(q, k, v, split_size, my):
    """One head. q: (tokens, head_size); k, v: (seen, head_size) -> like q."""
    raise NotImplementedError
''',
    hints=[
        "`cached = len(k) - len(q)`. Begin with the partial result of `k[cached:]`, masked with `np.tri`.",
        "Then loop with `for first in range(0, cached, split_size)`. No split may go past `cached`.",
        "`my.merge` each split's `my.partial_result` into the running one, and divide at the end.",
    ],
    cases=_split_cases,
    observe=_with_parts,
    rtol=3e-7,  # so that _one_large_value shows an epsilon; in the other cases, atol allows for rounding
    atol=1e-5,
    mistakes={_from_a_max_of_zero: MAX_OF_ZERO}
    | {
        partial(_slipped_splits, slip): hint
        for slip, hint in {
            "whole": "The numbers are right, but take at most `split_size` keys at a time.",
            "no mask": "Your function lets a token read later tokens. Mask their scores with `-np.inf`.",
            "finite mask": FINITE_MASK,
            "no cache": "Cached keys are missing. Merge every split, even a short last one.",
            "no new keys": "The new tokens must also read their own keys, which are the last `len(q)`.",
            "overrun": "The last split includes new keys, which then count twice. End it at "
            "`len(k) - len(q)`.",
            "unscaled": "Divide the scores by `q.shape[1] ** 0.5`.",
            "unscaled new keys": "The new keys' scores must be divided by `q.shape[1] ** 0.5` too.",
            "unscaled splits": "The cached keys' scores must be divided by `q.shape[1] ** 0.5` too.",
            "real size": OWN_SIZE,
            "epsilon": EPSILON,
            "undivided": "After the last merge, divide the accumulator by the running sum.",
        }.items()
    }
    | {_in_short_splits: "The numbers are right, but your splits are too short. Use `split_size`."},
)

EXERCISES = [ONLINE_SOFTMAX, MERGE, TILED_ATTENTION, ATTEND_TO_CACHE]
