"""Lesson 15, Long texts: a window with sinks, eviction from a full cache, and a cache in fewer bits."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, whole_number
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.refusals import as_a_mask
from llamalab.course.lessons.rolling import quantised_exercise, rolling_exercise
from llamalab.course.simulations import window_mask


def _slipped_mask(slip: str, tokens: int, seen: int, window: int, sinks: int) -> np.ndarray:
    keys, queries = np.arange(seen), np.arange(tokens)[:, None] + (0 if slip == "top" else seen - tokens)
    window += {"wide": 1, "shared": -sinks}.get(slip, 0)
    past, near, sink = keys <= queries, keys > queries - window, keys < (0 if slip == "no sinks" else sinks)
    mask = {"future": near | sink, "early sinks": past & near | sink}.get(slip, past & (near | sink))
    return {"inverted": ~mask, "numbers": mask.astype(int), "floats": mask.astype(float)}.get(slip, mask)


WINDOW_MASK = Exercise(
    solution=window_mask,
    starter='''
def window_mask(tokens, seen, window, sinks):
    """-> bool, (tokens, seen): True where a query may read a key."""
    raise NotImplementedError
''',
    hints=[
        "Number the keys `np.arange(seen)`. The queries are `np.arange(seen - tokens, seen)`, as a column.",
        "A key must be no later than its query. Then it must be either recent or a sink.",
        "Recent is `keys > queries - window`. Join arrays with `&` and `|`, each comparison in brackets.",
    ],
    cases=[(2, 6, 2, 1), (4, 4, 2, 0), (6, 6, 3, 2), (1, 9, 3, 2), (3, 3, 8, 4), (3, 7, 1, 0), (5, 5, 1, 3)],
    observe=as_a_mask,
    mistakes={
        partial(_slipped_mask, slip): hint
        for slip, hint in {
            "inverted": "You marked the hidden keys. True means that the query may read the key.",
            "numbers": "Return an array of `bool`. With numbers, `~mask` and `scores[mask]` would go wrong.",
            "floats": "Return an array of `bool`. With floats, `~mask` and `scores[mask]` raise errors.",
            "wide": "Your window is one too wide. It counts the query's own key.",
            "shared": "The sinks come on top of the window, and do not make it shorter.",
            "no sinks": "The first `sinks` keys stay in sight, however far back they are.",
            "future": "A query can read later keys. The mask must still be causal.",
            "early sinks": "An early query can read a sink that comes after it. Sinks too must be causal.",
            "top": "Row 0 is not token 0. It is token `seen - tokens`, since the cached tokens come first.",
        }.items()
    },
)


def evict(cache: "Any", incoming: int, slots: int, sinks: int) -> None:
    excess = len(cache) + incoming - slots
    if excess > 0:
        cache.remove(sinks, sinks + excess)  # the oldest tokens that are not sinks


class NumberedCache:
    """What the lesson calls a Store, with no model behind it. It holds its tokens' positions."""

    def __init__(self, length: int, slots: int, sinks: int) -> None:
        self.positions = list(range(length))
        self.slots, self.sinks = slots, sinks

    @property
    def held(self) -> int:
        return len(self)

    def __len__(self) -> int:
        return len(self.positions)

    def remove(self, start: int, stop: int) -> None:
        start, stop = whole_number("start", start), whole_number("stop", stop)
        if start != stop and not start < stop <= len(self):
            raise LlamalabError(f"The cache holds {len(self)} tokens, so it has no slots {start} to {stop}")
        del self.positions[start:stop]

    def truncate(self, n: int) -> None:
        self.remove(n, len(self))

    def __repr__(self) -> str:
        return f"<a cache of {len(self)} tokens>"


def _positions_left(function: Function, cache: NumberedCache, *numbers: int) -> list[int]:
    function(own := NumberedCache(len(cache), cache.slots, cache.sinks), *numbers)
    return own.positions


def _slipped_eviction(slip: str, cache: NumberedCache, incoming: int, slots: int, sinks: int) -> None:
    excess = len(cache) + (0 if slip == "late" else incoming) - slots
    if excess > 0 or slip == "always":
        excess = incoming if slip == "too many" else excess
        start = {"sinks": 0, "newest": len(cache) - excess}.get(slip, sinks)
        cache.remove(start, excess if slip == "count" else start + (1 if slip == "one" else excess))


EVICT = Exercise(
    solution=evict,
    starter='''
def evict(cache, incoming, slots, sinks):
    """Remove just enough that `incoming` more tokens fit. Keep the first `sinks`."""
    raise NotImplementedError
''',
    hints=[
        "How many too many would there be, if the incoming tokens were added now?",
        "If that number is 0 or less, do nothing. Otherwise the first to go is in slot `sinks`.",
        "`cache.remove(sinks, sinks + excess)`",
    ],
    cases=[
        (NumberedCache(length, slots, sinks), incoming, slots, sinks)
        for length, incoming, slots, sinks in [
            (6, 2, 6, 1),
            (6, 1, 6, 0),
            (7, 4, 8, 3),
            (5, 3, 8, 2),
            (3, 1, 8, 2),
            (0, 3, 8, 2),
            (6, 4, 6, 2),  # only the sinks stay
            (3, 6, 8, 1),  # more tokens arrive than the store holds
        ]
    ],
    observe=_positions_left,
    observed="left the positions",
    mistakes={
        partial(_slipped_eviction, slip): hint
        for slip, hint in {
            "sinks": "You evicted the sinks. Begin at slot `sinks`.",
            "newest": "You evicted the newest tokens, which matter most. Take the oldest after the sinks.",
            "late": "The incoming tokens need room too. Count them before they are added.",
            "one": "Several tokens may come at once, and then one slot is not enough.",
            "count": "`remove` takes a start and a stop, as a slice does, and not a start and a count.",
            "too many": "Some slots may be empty already. Evict only as many tokens as would not fit.",
            "always": "When there is room already, remove nothing.",
        }.items()
    },
)


def quantise_cache(x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(x).max(axis=-1, keepdims=True) / (2 ** (bits - 1) - 1)
    codes = np.round(x / np.where(scales == 0, 1, scales))
    return codes.astype(np.int8), scales


def _slipped_quantiser(slip: str, x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    axes = {"tokens": (0, 2), "heads": (1, 2)}.get(slip, (2,))
    peaks = (x if slip == "signed" else np.abs(x)).max(axis=axes, keepdims=True)
    scales = peaks / {"7": 7, "127": 127, "half": 2 ** (bits - 1)}.get(slip, 2 ** (bits - 1) - 1)
    divisors = np.where(scales == 0, np.nan if slip == "zeros" else 1, scales)
    steps = x / (scales + 1e-8 if slip == "epsilon" else divisors)
    codes = {"cut": np.trunc(steps), "unrounded": steps}.get(slip, np.round(steps))
    return codes, scales[..., 0] if slip == "flat" else scales


class NotCodes(LlamalabError):
    pass


def _codes_and_scales(function: Function, x: np.ndarray, bits: int) -> Any:
    """A head of zeros is rebuilt exactly with any scale, so there any finite one is right."""
    with warnings.catch_warnings():
        # `np.divide(..., where=...)` with no `out` leaves codes unset, and they are often 0 by luck.
        warnings.filterwarnings("error", "'where' used without 'out'")
        result = function(x, bits)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise NotCodes("Return two arrays, `codes, scales`. They are what a cache would store")
    codes, scales = map(np.asarray, result)
    if scales.shape == (*x.shape[:2], 1):
        scales = np.where(x.any(axis=-1, keepdims=True), scales, 0 * scales)
    return codes, scales


def _cache_cases() -> Iterator[tuple[np.ndarray, int]]:
    yield np.array([[[0.9, -3.5, 0.1, 2.0]]], np.float32), 4
    x = np.random.default_rng(15).standard_normal((3, 2, 4), np.float32)
    yield from [(x, 4), (x, 8)]
    yield x * np.array([[[1], [0]]], np.float32), 3
    yield np.array([[[0.001, -0.001, 0.0002, -0.0002]]], np.float32), 8  # small, and its sum is 0
    yield np.array([[[-3.5, 0, -1, -2]]], np.float32), 4  # its largest number is 0, but it is not all zeros
    yield np.array([[[3e-6, -1.2e-6, 0, 0]]], np.float32), 4  # tiny, but not a head of zeros
    yield np.array([[[3e-30, -1.2e-30, 0, 0]]], np.float32), 4


QUANTISE_CACHE = Exercise(
    solution=quantise_cache,
    starter='''
def quantise_cache(x, bits):
    """x: (tokens, kv_heads, head_size) -> (codes, scales)."""
    raise NotImplementedError
''',
    hints=[
        "The largest code is `2 ** (bits - 1) - 1`. A head's number of largest size should get it.",
        "`np.abs(x).max(axis=-1, keepdims=True)` has the shape of the scales.",
        "Divide by `np.where(scales == 0, 1, scales)`, and then `np.round`.",
    ],
    cases=_cache_cases,
    observe=_codes_and_scales,
    mistakes={
        partial(_slipped_quantiser, slip): hint
        for slip, hint in {
            "tokens": "Your tokens share a scale. A token is stored before the later ones exist.",
            "heads": "Your heads share a scale. Take the largest along the last axis only.",
            "signed": "The number of largest size may be negative. Take `np.abs` first.",
            "7": "7 is the largest code of 4 bits. Work it out from `bits`.",
            "127": "127 is the largest code of 8 bits. Work it out from `bits`.",
            "half": "The largest code is one less than that: 7 for 4 bits, and 127 for 8.",
            "cut": "Take the nearest code, with `np.round`. `astype` and `//` do not round to the nearest.",
            "zeros": "A head of zeros has the scale 0, and 0 / 0 is NaN. Divide that head by 1 instead.",
            "epsilon": "A tiny head came out as zeros. Change the divisor only where the scale is exactly 0.",
            "unrounded": "The codes must be whole numbers, or nothing is saved. Round them.",
            "flat": "Keep the scales' last axis, with `keepdims=True`, so that `codes * scales` works.",
        }.items()
    },
)

EXERCISES = [
    WINDOW_MASK,
    EVICT,
    rolling_exercise(evict),
    QUANTISE_CACHE,
    quantised_exercise(evict, quantise_cache),
]
