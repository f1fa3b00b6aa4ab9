"""Lesson 23, Serving under load: percentiles and goodput. Its other exercises are in `prefix_tree.py`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.borrowing import refuse_borrowed
from llamalab.course.lessons.prefix_tree import EVICT_LEAF, MATCH_AND_INSERT
from llamalab.course.load import goodput, nearest_rank


def _without_numpys_percentile(function: Function, values: Sequence[float], percent: int) -> Any:
    for name in ("percentile", "quantile", "nanpercentile", "nanquantile"):
        refuse_borrowed(function, name)
    return function(values, percent)


def _at_rank(values: Sequence[float], rank: int) -> float:
    return sorted(values)[min(rank, len(values)) - 1]


def _interpolated(values: Sequence[float], percent: int) -> float:
    return float(np.interp(percent, np.linspace(0, 100, len(values)), sorted(values)))


def _rank_cases() -> Iterator[tuple[Any, int]]:
    yield from [([9, 1, 4, 2], 50), ([9, 1, 4, 2], 99), ([9, 1, 4, 2], 30), ([7, 3, 5], 100)]
    yield from [([0.5], 99), ([2, 8, 2, 2, 5, 2], 60), ([6, 3, 9, 4], 10), ([1, -5, 3], 100)]
    random = np.random.default_rng(23)
    for count, percent in [(200, 99), (37, 90), (100, 55), (1000, 50), (130, 99), (14, 50), (200, 1)]:
        yield random.exponential(size=count), percent
    yield random.exponential(size=99), 99  # the rank is 98.01, only just over a whole number
    yield [0, 2.5, 0, 0, 4, 1, 0], 50  # many requests do not wait at all


NEAREST_RANK = Exercise(
    solution=nearest_rank,
    starter='''
def nearest_rank(values, percent):
    """values: a list or an array, in any order; percent: 1 to 100 -> one of values."""
    raise NotImplementedError
''',
    hints=[
        "`sorted(values)` gives a sorted copy.",
        "The rank is `percent * len(values) / 100`, rounded up.",
        "Ranks count from 1, and Python's indices count from 0.",
    ],
    cases=_rank_cases,
    observe=_without_numpys_percentile,
    mistakes={
        lambda values, percent: values[math.ceil(percent * len(values) / 100) - 1]: (
            "The values come in any order. Sort a copy of them first."
        ),
        lambda values, percent: sorted(values)[math.ceil(percent * len(values) / 100)]: (
            "Ranks count from 1, so the value of rank 1 has the index 0."
        ),
        lambda values, percent: _at_rank(values, percent * len(values) // 100 + 1): (
            "That is one rank too high whenever the rank comes out whole. Round up, and then subtract 1."
        ),
        lambda values, percent: _at_rank(values, percent * len(values) // 100): (
            "Round the rank up. Rounded down, it leaves too few values at or below the result."
        ),
        lambda values, percent: _at_rank(values, round(percent * len(values) / 100)): (
            "Always round the rank up, even when the whole number below it is nearer."
        ),
        lambda values, percent: _at_rank(values, math.ceil(percent / 100 * len(values))): (
            "Multiply before you divide. In floats, `55 / 100 * 100` is just over 55, and rounds up to 56."
        ),
        lambda values, percent: _at_rank(values, math.ceil(percent * (len(values) / 100))): (
            "Divide by 100 last. In floats, `50 * (14 / 100)` is just over 7, and rounds up to 8."
        ),
        lambda values, percent: sorted(values)[math.ceil(percent * (len(values) - 1) / 100)]: (
            "Work out the rank from `len(values)`, round it up, and only then subtract 1."
        ),
        lambda values, percent: nearest_rank(list(set(values)), percent): (
            "Keep the repeated values. Each of them is a request."
        ),
        _interpolated: "Return one of the values, and not a point between two of them.",
    },
)


def _slipped_goodput(
    slip: str, arrivals: list[float], token_times: list[list[float]], ttft_limit: float, gap_limit: float
) -> float:
    good, gap = [], 0.0
    for arrival, times in zip(arrivals, token_times, strict=True):
        ttft = times[0] if slip == "no arrival" else times[0] - arrival
        gaps = np.diff([arrival, *times] if slip == "TTFT as a gap" else times)
        if slip == "first gap":
            gaps = gaps[1:]
        if slip == "last gap":
            gaps = gaps[:-1]
        if slip == "only first gap":
            gaps = gaps[:1]
        if slip == "only last gap":
            gaps = gaps[-1:]
        if slip != "old gap" or len(gaps):
            gap = gaps.max() if slip == "one token" else gaps.max(initial=0)
        if slip == "mean" and len(gaps):
            gap = gaps.mean()
        met = {
            "either": ttft <= ttft_limit or gap <= gap_limit,
            "no gaps": ttft <= ttft_limit,
            "strict": ttft < ttft_limit and gap < gap_limit,
            "strict TTFT": ttft < ttft_limit and gap <= gap_limit,
            "needs a gap": len(gaps) > 0 and ttft <= ttft_limit and gap <= gap_limit,
            "one token is good": len(gaps) == 0 or (ttft <= ttft_limit and gap <= gap_limit),
            "all": True,
        }.get(slip, ttft <= ttft_limit and gap <= gap_limit)
        if met:
            good.append(times)
        elif slip == "stops":
            break
    first_token = min(times[0] for times in token_times)
    start = {"from zero": 0, "from the first token": first_token}.get(slip, min(arrivals))
    end = {
        "last request": token_times[-1][-1],
        "largest list": max(token_times)[-1],
        "good only": max((times[-1] for times in good), default=np.inf),
    }.get(slip, max(times[-1] for times in token_times))
    if slip == "longest request":
        start, end = 0, max(times[-1] - at for at, times in zip(arrivals, token_times, strict=True))
    count = sum(map(len, good)) if slip == "tokens" else len(good)
    return count / (len(arrivals) if slip == "share" else end - start)


def _goodput_cases() -> Iterator[tuple[list[float], list[list[float]], float, float]]:
    yield [0, 1], [[1, 2, 3], [4, 5]], 2, 1.5
    yield [10, 11, 12], [[10.5, 11, 14, 14.5, 15], [12.75, 13, 18], [13, 14]], 2, 1.5
    yield [3, 4], [[5, 6, 7], [4.5, 5]], 2, 1
    yield [1, 2], [[1.5], [9]], 1, 0.25
    yield [1, 2], [[1.5, 2], [5]], 1, 1
    yield [2], [[6, 7]], 1, 2
    yield [0, 1], [[2.5, 5], [3.5, 6.25]], 4, 3  # no time is at a limit
    yield [1, 2], [[1.25, 4.25], [2.5, 3, 3.5]], 1, 3
    yield [0, 1, 2], [[1, 4, 5], [2, 6], [3, 4]], 2, 1.5
    yield [0, 1], [[1, 2, 5], [2, 3]], 2, 1.5
    yield [0, 1], [[1, 4], [2]], 2, 1.5  # a reply of one token, after a reply with a long gap
    yield [0, 1], [[3, 4], [2, 3]], 2, 1.5  # a good request, after one that starts too late
    # Three requests arrive together, and the whole run takes under a second.
    yield [0, 0, 0, 0.1], [[0.1, 0.2], [0.2, 0.3], [0.6, 0.7], [0.7, 0.8]], 0.4, 0.2
    # The first request finishes last. The second just misses the gap limit, and the third the TTFT limit.
    yield [0, 1, 2], [[1, 2, 3, 4], [1.5, 2.501], [3.001]], 1, 1
    random = np.random.default_rng(23)
    arrivals = (5 + np.cumsum(random.exponential(size=40))).tolist()
    token_times = [
        (at + np.cumsum(random.exponential(size=random.integers(2, 7)))).tolist() for at in arrivals
    ]
    yield arrivals, token_times, 1.2, 2.0


GOODPUT = Exercise(
    solution=goodput,
    starter='''
def goodput(arrivals, token_times, ttft_limit, gap_limit):
    """For each request, a time and a list of times -> good requests in a second."""
    raise NotImplementedError
''',
    hints=[
        "Go through `zip(arrivals, token_times)`, and count the requests that meet both limits.",
        "The TTFT is `times[0] - arrival`, and the gaps are `np.diff(times)`.",
        "`np.all(gaps <= gap_limit)` is true even when there are no gaps.",
        "Divide the count by the time from the first arrival to the latest token of any request.",
    ],
    cases=_goodput_cases,
    mistakes={
        partial(_slipped_goodput, slip): hint
        for slip, hint in {
            "all": "You count too many. A request is good only if its TTFT and every gap are in time.",
            "no arrival": "The TTFT is counted from the request's own arrival.",
            "stops": "One bad request must not end the count. Go on to the requests after it.",
            "TTFT as a gap": "The wait for the first token is not a gap. It has a limit of its own.",
            "one token": "A reply of one token has no gaps, and the largest of nothing is an error.",
            "mean": "Every gap must be within the limit. One long pause makes a request bad.",
            "either": "A good request meets both limits, and not just one of them.",
            "no gaps": "Check the gaps between the tokens as well as the TTFT.",
            "strict": "A time that is exactly at its limit is within it.",
            "strict TTFT": "A TTFT that is exactly at its limit is within it.",
            "needs a gap": "A reply of one token has no gaps, so it is good if its TTFT is within the limit.",
            "one token is good": "A reply of one token has no gaps, but its TTFT must still be in time.",
            "old gap": "A reply of one token has no gaps. Do not reuse those of the reply before it.",
            "first gap": "Check every gap, including the one after the first token.",
            "last gap": "Check every gap, including the one before the last token.",
            "only first gap": "You check only a reply's first gap. Check them all.",
            "only last gap": "You check only a reply's last gap. Check them all.",
            "largest list": "`max` compares lists by their first items. Take the largest of the last times.",
            "from zero": "The run starts at the first arrival, which need not be at time 0.",
            "from the first token": "The run starts at the first arrival, and not at the first token.",
            "last request": "The last request to arrive need not be the last to finish.",
            "good only": "The run ends at the latest token of any request, good or not.",
            "longest request": "You divide by the longest request's time. Divide by the whole run's.",
            "tokens": "Count requests, and not their tokens.",
            "share": "That is the share of requests that are good. Divide by the run's seconds instead.",
        }.items()
    },
)

EXERCISES = [NEAREST_RANK, GOODPUT, MATCH_AND_INSERT, EVICT_LEAF]
