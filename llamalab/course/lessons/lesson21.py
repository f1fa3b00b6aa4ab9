"""Lesson 21, Mixtures of experts: a router, tokens grouped by expert, and what a batch reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.refusals import unchanged
from llamalab.course.simulations import experts_touched


def route(scores: np.ndarray, k: int) -> np.ndarray:
    kth_best = np.sort(scores, axis=-1)[:, [-k]]  # (tokens, 1)
    kept = np.where(scores >= kth_best, scores, -np.inf)
    odds = np.exp(kept - kept.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def _slipped_route(slip: str, scores: np.ndarray, k: int) -> np.ndarray:
    ranked = {"worst": -scores, "shared": scores.sum(axis=0, keepdims=True)}.get(slip, scores)
    kept = np.broadcast_to(ranked >= np.sort(ranked, axis=-1)[:, [-k]], scores.shape)
    if slip == "zeroed":
        scores, kept = scores * kept, np.ones_like(kept)
    largest = scores.max(axis=None if "one max" in slip else -1, keepdims=True)
    shifts = {"mean": scores.mean(axis=-1, keepdims=True), "min": scores.min(axis=-1, keepdims=True)}
    shift = shifts.get(slip, largest)
    odds = np.exp(scores if "overflow" in slip else scores - shift)
    if slip == "unscaled":
        return odds / odds.sum(axis=-1, keepdims=True) * kept
    odds = {"all": odds, "equal": 1.0 * kept, "overflow": np.where(kept, odds, 0)}.get(slip, odds * kept)
    shares = odds / odds.sum(axis=-1, keepdims=True)
    return np.where(kept, shares, 0) if slip == "masked one max" else shares


def _route_cases() -> Iterator[tuple[np.ndarray, int]]:
    yield np.log([[1.0, 6, 2]]), 2
    scores = np.random.default_rng(20).normal(size=(3, 5))
    yield from ((scores, k) for k in (2, 1, 5))
    yield np.array([[0.0, -1, -2]]), 2  # a chosen score may be exactly 0
    yield np.array([[1.0, 2, 3], [1, 0, -1]]), 2  # the same score is dropped in one row and kept in another
    yield scores - 9, 3
    yield scores + 1000, 3
    yield scores - 1000, 3  # every `exp` is 0, unless the row's largest is subtracted
    yield scores + np.array([[1000], [0], [0]]), 3  # one token's scores dwarf the others'
    yield np.array([[-3000.0, 2000, -1000, 2001]]), 2  # only the largest is safe to subtract
    yield np.array([[-3000.0, 2000, -1000, 2001]]), 3  # even among the chosen scores
    yield np.array([[-100_002.0, -100_000, -100_001]]), 2  # lower than a mask such as -10_000
    yield np.array([[-3e35, -1e35, -2e35]]), 2  # and lower than one such as -1e9


ROUTE = Exercise(
    solution=route,
    starter='''
def route(scores, k):
    """scores: (tokens, experts) -> shares: (tokens, experts)."""
    raise NotImplementedError
''',
    hints=[
        "`np.sort(scores, axis=-1)[:, [-k]]` is each token's k-th best score, as a column.",
        "Give every lower score `-np.inf`, as the causal mask does, and then take each row's softmax.",
    ],
    cases=_route_cases,
    mistakes={
        partial(_slipped_route, slip): hint
        for slip, hint in {
            "all": "Every expert has a share, so every expert would have to run. Keep only the best `k`.",
            "unscaled": "The shares that are left sum to less than 1. Divide them by their sum.",
            "worst": "You kept the lowest scores. NumPy sorts upwards, so the best come last.",
            "shared": "All the tokens got the same experts. Each token chooses its own.",
            "equal": "The shares are all equal. Take the softmax of the chosen scores, without clipping.",
            "zeroed": "The experts that you drop still get a share. Set their scores to `-np.inf`, "
            "since a real score can be lower than 0 or any other number.",
            "overflow": "`exp` gave 0 or infinity. Subtract each row's largest score first.",
            "masked overflow": "`exp` overflowed, and `inf * 0` is NaN. Subtract each row's largest first.",
            "one max": "You subtracted the largest score of all, so a low row became 0 / 0. Use each row's.",
            "masked one max": "Subtract each row's own largest score, and not the largest score of all.",
            "mean": "A score far above its row's mean still overflows `exp`. Subtract the row's largest.",
            "min": "Subtracting the row's smallest score makes `exp` overflow. Subtract its largest.",
        }.items()
    },
    atol=1e-6,
)


def run_experts(h: np.ndarray, shares: np.ndarray, experts: list) -> np.ndarray:
    out = np.zeros_like(h)
    for number, expert in enumerate(experts):
        tokens = np.flatnonzero(shares[:, number])  # the tokens that chose this expert
        if len(tokens) > 0:
            out[tokens] += shares[tokens, number, None] * expert(h[tokens])
    return out


@dataclass(frozen=True)
class _ToyExpert:
    """It is not linear, so scaling its input differs from scaling its output."""

    number: int

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return (self.number + 1) * np.square(rows) + self.number

    def __repr__(self) -> str:
        return f"<expert {self.number}>"


def _expert_cases() -> Iterator[tuple[np.ndarray, np.ndarray, list[_ToyExpert]]]:
    random = np.random.default_rng(21)
    tables = [
        [[0.75, 0.25, 0], [0, 0.5, 0.5]],
        [[0, 0.2, 0, 0.8, 0], [0.6, 0, 0, 0.4, 0], [0, 0.9, 0, 0.1, 0]],  # nobody chose experts 2 and 4
        [[0, 0, 1.0]],
        [[1e-9, 0.3, 0.7 - 1e-9, 0], [0.001, 0, 0.5, 0.499]],  # a small share is still a choice
        [[0, 1.0, 0], [0.25, 0, 0.75]],  # a share can underflow to 0, so a token may use fewer experts
    ]
    for shares in [*map(np.array, tables), route(random.normal(size=(40, 7)), 3)]:
        tokens, total = shares.shape
        h = random.permutation(tokens * 2).reshape(tokens, 2) + 1.0
        yield h, shares, [_ToyExpert(number) for number in range(total)]
    yield np.array([[0.0, 0], [0, 2], [1, 3]]), np.ones((3, 1)), [_ToyExpert(1)]  # a row of zeros is a token


def _with_calls(function: Function, h: np.ndarray, shares: np.ndarray, experts: list[Function]) -> Any:
    """The result, and for each expert a list of how many rows each call gave it."""
    calls: list[list[int]] = [[] for _ in experts]

    def counted(number: int) -> Callable[[np.ndarray], np.ndarray]:
        def expert(rows: np.ndarray) -> np.ndarray:
            calls[number].append(len(np.atleast_2d(rows)))
            return experts[number](rows)

        return expert

    counted_experts = [counted(number) for number in range(len(experts))]
    with unchanged({"experts": counted_experts}):
        out = function(h, shares, counted_experts)
    return None if out is None else (out, calls)


def _slipped_experts(slip: str, h: np.ndarray, shares: np.ndarray, experts: list[Function]) -> np.ndarray:
    out = h.copy() if slip == "adds h" else np.zeros_like(h)
    for number, expert in enumerate(experts):
        chose = shares.argmax(axis=1) == number if slip == "best only" else shares[:, number] > 0
        tokens = np.arange(len(h)) if slip == "every token" else np.flatnonzero(chose)
        if len(tokens) == 0 and slip != "empty call":
            continue
        if slip == "token 0" and not tokens.any():
            continue
        share = shares[tokens, number, None]
        if slip == "one by one":
            result = share * np.array([expert(row) for row in h[tokens]])
        elif slip == "repeated":
            result = share * np.array([expert(h[tokens])[row] for row in range(len(tokens))])
        elif slip == "share first":
            result = expert(share * h[tokens])
        elif slip == "whole batch":
            result = share * expert(h)[tokens]
        elif slip == "shares as a row":
            result = share.T * expert(h[tokens])
        elif slip == "no share":
            result = expert(h[tokens])
        else:
            result = share * expert(h[tokens])
        out[tokens] = result if slip == "overwrites" else out[tokens] + result
    return out


RUN_EXPERTS = Exercise(
    solution=run_experts,
    starter='''
def run_experts(h, shares, experts):
    """h: (tokens, dim); shares: (tokens, experts); experts: a list of functions,
    each from (rows, dim) to (rows, dim) -> a new array, (tokens, dim)."""
    raise NotImplementedError
''',
    hints=[
        "Start from `np.zeros_like(h)`. Loop over the experts, and not over the tokens.",
        "`tokens = np.flatnonzero(shares[:, number])` lists the tokens that chose an expert. "
        "If there are none, go on to the next expert.",
        "`out[tokens] += shares[tokens, number, None] * expert(h[tokens])`. "
        "The `None` makes the shares a column.",
    ],
    cases=_expert_cases,
    observe=_with_calls,
    observed="gave `(result, the number of rows in each call of each expert)` as",
    mistakes={
        partial(_slipped_experts, slip): hint
        for slip, hint in {
            "one by one": "You call an expert once for each token, so its weights are read again and again. "
            "Give it all its tokens in one call.",
            "repeated": "You call an expert several times with the same rows. "
            "Call it once, and keep its output.",
            "every token": "You run every expert on every token, which is a dense model's work. "
            "Give each expert only the tokens that chose it.",
            "whole batch": "You run an expert on all the tokens, and pick its rows afterwards. "
            "Pick the rows first.",
            "empty call": "You call an expert that no token chose, with no rows. Skip it.",
            "token 0": "You skip an expert that only token 0 chose, since `.any()` takes the index 0 as "
            "false. Test the number of tokens with `len`.",
            "overwrites": "Each expert overwrites what the earlier ones gave a token. Add with `+=`.",
            "no share": "Multiply each row of an expert's output by that token's share.",
            "shares as a row": "Your shares multiply the columns of an expert's output, and not its rows. "
            "Make them a column, with `[:, None]`.",
            "share first": "You multiplied the expert's input by the share. Multiply its output.",
            "best only": "Each token went only to its best expert. It goes to all that have a share.",
            "adds h": "Your result includes `h` itself. Start from zeros.",
        }.items()
    },
    atol=1e-5,
)

EXPERTS_TOUCHED = Exercise(
    solution=experts_touched,
    starter='''
def experts_touched(tokens, total, used):
    """How many of `total` experts a batch touches on average, as a float."""
    raise NotImplementedError
''',
    hints=[
        "Think of one expert. One token chooses it with the probability `used / total`.",
        "All the tokens miss it with the probability `(1 - used / total) ** tokens`.",
        "Subtract that from 1, and multiply by the number of experts.",
    ],
    cases=[
        (2, 4, 2),
        (1, 32, 8),
        (3, 32, 8),
        (5, 8, 2),
        (40, 256, 8),
        (7, 10, 3),
        (3, 6, 6),
        (9, 5, 1),
        (512, 32, 8),
    ],
    mistakes={
        (lambda tokens, total, used: min(tokens * used, total)): (
            "That is the most that a batch can touch. Two tokens often choose the same expert."
        ),
        (lambda tokens, total, used: total * (1 - (1 - 1 / total) ** (tokens * used))): (
            "You let one token choose the same expert twice. Its `used` experts are all different."
        ),
        (lambda tokens, total, used: total * (1 - used / total) ** tokens): (
            "That is the number of experts that no token chose. Subtract it from `total`."
        ),
        (lambda tokens, total, used: 1 - (1 - used / total) ** tokens): (
            "That is the probability that one expert is touched. Multiply it by `total`."
        ),
        (lambda tokens, total, used: total * (1 - (used / total) ** tokens)): (
            "`used / total` is the probability that a token chooses an expert. "
            "You need the probability that it does not."
        ),
        (lambda tokens, total, used: round(experts_touched(tokens, total, used))): (
            "An average need not be a whole number. Do not round it."
        ),
    },
    rtol=1e-9,
)

EXERCISES = [ROUTE, RUN_EXPERTS, EXPERTS_TOUCHED]
