"""The first two exercises of lesson 16: a softmax in one sweep, and two partial results merged."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise
from llamalab.course.simulations import online_softmax

Partial = tuple[np.ndarray, np.ndarray, np.ndarray]  # running max, running sum, accumulator


def _slipped_softmax(slip: str, best: float, total: float, scores: np.ndarray) -> tuple[float, float]:
    new_best = scores.max() if slip == "tile's best" else max(best, scores.max())
    if slip == "many maxima":
        new_best = np.maximum(best, scores)
    if slip == "overflow":
        return new_best, (total * np.exp(best) + np.exp(scores).sum()) / np.exp(new_best)
    grow = np.exp(new_best - best) if total else 1
    shrink: Any = {"no shrink": 1, "grow": grow, "forget": 0}.get(slip, np.exp(best - new_best))
    origin = scores.max() if slip == "own origin" else new_best
    return new_best, total * shrink + np.exp(scores - origin).sum()


def _softmax_cases() -> Iterator[tuple[float, float, np.ndarray]]:
    yield 1.0, 1.368, np.array([3.0, 2.0])
    yield 3.0, 1.5, np.array([0.0, 2.0, -1.0])
    yield 3.0, 1.0, np.array([0.0, 2.0])  # the sum after a single score
    yield -np.inf, 0.0, np.array([-4.0, -2.0])
    yield 1000.0, 2.0, np.array([1001.0, -np.inf, 998.0])
    yield 1000.0, 2.0, np.array([999.0, 998.0])
    yield 1000.0, 2.0, np.array([1000.0, 998.0])
    yield -1000.0, 2.0, np.array([-1001.0, -1002.0])
    yield -np.inf, 0.0, np.array([-1e12, -2e12])
    yield 900.0, 1.25, np.array([-5.0])
    yield 2.0, 1.5, np.array([1000.0, 999.0])
    yield -np.inf, 0.0, np.array([-1000.0, -1001.0])
    # Multiples of a quarter, so that zeros and ties are common.
    random = np.random.default_rng(16)
    for running_max in (-3.25, -1.5, -1.0, 0.0, 1.0, 2.0):
        for count in (1, 2, 2, 3, 4, 10):
            yield running_max, 1 + count / 4, random.integers(-8, 9, count) / 4
        for offsets in ([-2.0, -1.0], [-1.0, 0.0], [1.0, -1.0]):  # the max stays, is tied, and goes up
            yield running_max, 1.5, running_max + np.array(offsets)
    yield 1.0, 1.5, np.array([3, 2], np.float32)
    yield 0.3, 1.7, random.normal(size=100)


ONLINE_SOFTMAX = Exercise(
    solution=online_softmax,
    starter='''
def online_softmax(running_max, running_sum, scores):
    """scores: the next few scores, (n,) -> the new (running_max, running_sum)."""
    raise NotImplementedError
''',
    hints=[
        "First find the new max: the larger of the old one and the largest of these scores.",
        "Each old term was `exp(score - running_max)`. What turns it into `exp(score - new_max)`?",
        "Multiply the sum by `np.exp(running_max - new_max)`, and add `np.exp(scores - new_max).sum()`.",
    ],
    cases=_softmax_cases,
    rtol=5e-7,  # room for float32's rounding, but not for an epsilon
    mistakes={
        partial(_slipped_softmax, slip): hint
        for slip, hint in {
            "no shrink": "The old sum's terms had the old max subtracted. Rescale it when the max goes up.",
            "grow": "The old sum must shrink, not grow: the factor is `exp(running_max - new_max)`.",
            "forget": "The old sum is lost. Rescale it, and add the new terms to it.",
            "tile's best": "The running max may be larger than any of these scores. Keep the larger.",
            "many maxima": "The new max is one number. Compare the old max with `scores.max()`.",
            "own origin": "Subtract the new running max from the scores, and not their own max.",
            "overflow": "`exp` of a large score is infinite. Subtract first, and then take `exp`.",
        }.items()
    },
)


def merge(a: tuple, b: tuple) -> tuple:
    max_a, sum_a, accumulator_a = a
    max_b, sum_b, accumulator_b = b
    running_max = np.maximum(max_a, max_b)
    rescale_a = np.exp(max_a - running_max)  # for each query, one of these two is 1
    rescale_b = np.exp(max_b - running_max)
    running_sum = sum_a * rescale_a + sum_b * rescale_b
    accumulator = accumulator_a * rescale_a + accumulator_b * rescale_b
    return running_max, running_sum, accumulator


def slipped_merge(slip: str, a: Partial, b: Partial) -> Partial:
    best: Any = max(a[0], b[0]) if slip == "builtin" else np.maximum(a[0], b[0])
    best = best.max() if slip == "one best" else best
    x, y = (np.exp(c[0]) / np.exp(best) if slip == "overflow" else np.exp(c[0] - best) for c in (a, b))
    x, y = {"added": (1, 1), "only a": (x, 1)}.get(slip, (x, y))
    total, mix = a[1] * x + b[1] * y, a[2] + b[2] if slip == "mix" else a[2] * x + b[2] * y
    return best, total, mix / total if slip == "divided" else mix


def _merge_pairs() -> Iterator[tuple[Partial, Partial]]:
    def part(best: Any, total: Any, mix: Any) -> Partial:
        return np.array(best, float)[:, None], np.array(total, float)[:, None], np.array(mix, float)

    yield part([0], [4], [[10]]), part([np.log(2)], [3], [[40]])
    mixes = np.random.default_rng(16).normal(size=(2, 3, 2))
    for others in ([1, 4, -2], [0, 2, -2], [0, 2, -3]):  # equal for every query, for one, and for none
        yield part([1, 4, -2], [1.5, 2, 1], mixes[0]), part(others, [1.25, 3, 2], mixes[1])
    for lift in (0, 1000, np.array([[0, 1000, 0], [1000, 0, 0]])):  # the last puts the maxima far apart
        bests = lift + np.array([[1, 4, -2], [3, 2, -2]])
        yield part(bests[0], [1.5, 2, 1], mixes[0]), part(bests[1], [1.25, 3, 2], mixes[1])
    random = np.random.default_rng(16)
    for queries, head_size, lift in [(1, 3, 0), (4, 4, 0), (5, 1, 0), (6, 3, -1000)]:
        maxima = lift + random.integers(-4, 5, (2, queries)) / 2
        sums, mixes = random.uniform(1, 9, (2, queries)), random.normal(size=(2, queries, head_size))
        yield part(maxima[0], sums[0], mixes[0]), part(maxima[1], sums[1], mixes[1])


def _merge_cases() -> Iterator[tuple[Partial, Partial]]:
    for a, b in _merge_pairs():
        yield a, b
        yield b, a
    ones = np.ones((1, 1), np.float32)  # the engine's number type
    yield (0 * ones, 4 * ones, 10 * ones), (ones, 3 * ones, 40 * ones)


MERGE = Exercise(
    solution=merge,
    starter='''
def merge(a, b):
    """a, b: partial results -> the merged (running_max, running_sum, accumulator)."""
    raise NotImplementedError
''',
    hints=[
        "Unpack both. `np.maximum` gives each query its own new max.",
        "Each side has its own factor, `np.exp(its_max - new_max)`, as in `online_softmax`.",
        "Multiply a side's sum and its accumulator by that factor. Then add the two sides.",
    ],
    cases=_merge_cases,
    mistakes={
        partial(slipped_merge, slip): hint
        for slip, hint in {
            "added": "The two sides had different maxima subtracted. Rescale each before you add.",
            "mix": "The accumulator has the same terms as the running sum, so rescale it too.",
            "only a": "Either side may have the smaller max, so each needs its own factor.",
            "divided": "Do not divide by the running sum yet. The result may be merged again.",
            "one best": "Each query has a max of its own. Use `np.maximum`, and not `np.max`.",
            "builtin": "Python's `max` cannot compare arrays. Use `np.maximum`.",
            "overflow": "`exp` of a large max is infinite. Subtract first, and then take `exp`.",
        }.items()
    },
)
