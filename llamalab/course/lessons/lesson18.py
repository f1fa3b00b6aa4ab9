"""Lesson 18, Speculative decoding: prompt lookup, the loop, the acceptance rule and the expected gain."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from llamalab.course.exercise import Exercise
from llamalab.course.lessons.prompt_lookup import LOOKUP
from llamalab.course.lessons.speculation_loop import SPECULATE


def accept_or_resample(target: np.ndarray, draft: np.ndarray, guess: int) -> tuple[float, np.ndarray]:
    chance = min(1.0, target[guess] / draft[guess])
    missing = np.maximum(target - draft, 0)
    if not missing.any():
        return chance, target
    return chance, missing / missing.sum()


def _rule_cases() -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    target, draft = np.array([0.5, 0.2, 0.3]), np.array([0.2, 0.6, 0.2])
    yield target, draft, 1
    yield target, draft, 0  # the target likes it better than the draft did
    yield target, np.array([0.0, 0.0, 1.0]), 2  # a draft that does not sample, such as lookup
    yield np.array([0.0, 1.0, 0.0]), np.array([1.0, 0.0, 0.0]), 0  # greedy, and wrong
    yield np.array([0.0, 1.0, 0.0]), np.array([0.0, 1.0, 0.0]), 1  # greedy, and right
    yield target, np.array([0.1, 0.6, 0.3]), 1  # they agree on one token only
    yield target, np.array([0.1, 0.6, 0.3]), 2  # and that token is the guess
    yield target, target.copy(), 1  # nothing is missing
    yield target, np.array([0.4999, 0.2001, 0.3]), 1  # very little is missing
    yield np.array([0.6, 0.399999, 1e-6]), np.array([0.2, 0.799996, 4e-6]), 2  # a very unlikely guess
    yield np.array([0.6, 0.4 - 8e-9, 8e-9]), np.array([0.2, 0.8 - 4e-9, 4e-9]), 2  # and one that is accepted
    yield np.array([0.0, 0.5, 0.5]), np.array([0.4, 0.5, 0.1]), 0  # the target never chooses the guess
    target, draft = np.random.default_rng(0).dirichlet(np.ones(20), 2)
    yield target, draft, int(np.argsort(target / draft)[5])


def _rule_slipped(slip: str, target: np.ndarray, draft: np.ndarray, guess: int) -> tuple[float, np.ndarray]:
    chance, fallback = accept_or_resample(target, draft, guess)
    missing, others = np.maximum(target - draft, 0), target * (np.arange(len(target)) != guess)
    chances = {
        "no cap": target[guess] / draft[guess],
        "upside down": min(1.0, draft[guess] / target[guess]),
        "no ratio": target[guess],
        "greedy": float(guess == target.argmax()),
    }
    weights = {"others": others, "abs": np.abs(target - draft), "excess": np.maximum(draft - target, 0)}
    weights["whole"] = np.where(target > draft, target, 0)
    fallbacks = {"target": target, "not rescaled": missing, "0 / 0": missing / missing.sum()}
    fallbacks["np.max"] = np.float64(1) if missing.any() else target
    fallbacks["sure"] = target if chance == 1 else fallback
    fallbacks["uniform"] = fallback if missing.any() else np.full(len(target), 1 / len(target))
    fallbacks |= {name: each / each.sum() for name, each in weights.items() if each.any()}
    return chances.get(slip, chance), fallbacks.get(slip, fallback)


ACCEPT_OR_RESAMPLE = Exercise(
    solution=accept_or_resample,
    starter='''
def accept_or_resample(target, draft, guess):
    """target, draft: (vocabulary,) -> (the chance of accepting guess, the fallback)."""
    raise NotImplementedError
''',
    hints=[
        "The chance is the green fraction of the draft's bar for `guess`: a ratio, and at most 1.",
        "What is missing is `np.maximum(target - draft, 0)`. Scale it to sum to 1.",
        "If `missing.sum()` is 0, the two agree and nothing is rejected. Give `target` as the fallback.",
    ],
    cases=_rule_cases,
    mistakes={
        partial(_rule_slipped, slip): hint
        for slip, hint in {
            "target": "You fall back on the target itself, which adds to tokens that have enough already.",
            "sure": "The fallback does not depend on the guess. Work it out even when the chance is 1.",
            "uniform": "When nothing is missing, return `target` as the fallback.",
            "others": "You leave out only the guess. Take away all that the draft has: `target - draft`.",
            "whole": "You keep a token's whole probability. Keep only what is missing: `target - draft`.",
            "np.max": "The fallback is one number. Use `np.maximum`, which gives an array, and not `np.max`.",
            "abs": "Where the draft has more than the target, nothing is missing. Clip at 0, with no `abs`.",
            "excess": "Your fallback is the draft's excess. It should be what the target has more of.",
            "not rescaled": "The fallback does not sum to 1. Divide it by its sum.",
            "0 / 0": "When nothing is missing, you divide 0 by 0. Fall back on `target` then.",
            "no cap": "A chance cannot be above 1.",
            "upside down": "The ratio is upside down. The target's probability goes on top.",
            "no ratio": "You accept with the target's probability. Divide it by the draft's.",
            "greedy": "You accept only the target's favourite, which is right for greedy decoding alone.",
        }.items()
    },
)


def expected_gain(acceptance: float, guesses: int, cost: float) -> float:
    tokens = sum(acceptance**kept for kept in range(guesses + 1))  # the first term is the target's own token
    return tokens / (1 + guesses * cost)


def _tokens(acceptance: float, guesses: int) -> float:
    return expected_gain(acceptance, guesses, 0)


EXPECTED_GAIN = Exercise(
    solution=expected_gain,
    starter='''
def expected_gain(acceptance, guesses, cost):
    """Three numbers -> how many times as fast as plain decoding."""
    raise NotImplementedError
''',
    hints=[
        "Divide the tokens that a round gives, on average, by what it costs in plain passes.",
        "One token is sure. Guess 1 adds one with the chance `acceptance`, and guess 2 needs both to hold.",
        "The tokens are `1 + a + a**2 + ... + a**guesses`, and the cost is `1 + guesses * cost`.",
    ],
    cases=[
        (0.5, 2, 0.2),
        (0.8, 4, 0.1),
        (0.999, 3, 0.0),
        (0.0, 4, 0.25),
        (1.0, 4, 0.5),
        (0.7, 0, 0.3),
        (0.9, 3, 1.5),
    ],
    mistakes={
        lambda a, k, c: (1 + a * k) / (1 + k * c): (
            "You count each guess by itself. One is of use only if all those before it were accepted."
        ),
        lambda a, k, c: (_tokens(a, k) - 1) / (1 + k * c): (
            "You left out the target's own token. Every round gives one, even if no guess is accepted."
        ),
        lambda a, k, c: _tokens(a, k - 1) / (1 + k * c): (
            "The sum is one term short. If all the guesses are accepted, there are `guesses + 1` tokens."
        ),
        lambda a, k, c: max(1, expected_gain(a, k, c)): (
            "The gain can be below 1. That happens when speculation is slower than plain decoding."
        ),
        lambda a, k, c: _tokens(a, k): "That is the tokens of a round. Divide by what the round costs.",
        lambda a, k, c: _tokens(a, k) / (1 + c): "You pay for one guess. Each of them costs `cost`.",
        lambda a, k, c: (1 - a ** (k + 1)) / (1 - a) / (1 + k * c): (
            "The geometric series' formula divides by 0 when `acceptance` is 1. Add up the terms instead."
        ),
    },
)

EXERCISES = [LOOKUP, SPECULATE, ACCEPT_OR_RESAMPLE, EXPECTED_GAIN]
