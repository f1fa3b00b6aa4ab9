"""Lesson 01, First words: softmax, and the greedy loop."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from llamalab.exercises.exercise import Exercise


def softmax(logits: np.ndarray) -> np.ndarray:
    # Only the differences matter, so subtract the largest: then exp cannot overflow.
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def _softmax_cases() -> Iterator[tuple[np.ndarray]]:
    for logits in ([2, 1, 0], [-1, 3, 0.5, 3], [1000, 999, 0], [[2, 1, 0], [0, 0, 5]], [[900, 901], [-1, 1]]):
        yield (np.array(logits, np.float32),)
    yield (np.array([[[0, -np.inf], [1, 2]], [[3, -np.inf], [0, -2]]], np.float32),)  # as attention has them


def _shares(x: np.ndarray, axis: int | None = -1, keepdims: bool = True) -> np.ndarray:
    return x / np.sum(x, axis=axis, keepdims=keepdims)


def _odds(x: np.ndarray) -> np.ndarray:
    return np.exp(x - x.max(axis=-1, keepdims=True))


SOFTMAX = Exercise(
    solution=softmax,
    starter='''
def softmax(logits):
    """(..., n) scores -> (..., n) probabilities. Each row sums to 1."""
    raise NotImplementedError
''',
    hints=[
        "There are three steps: subtract each row's largest value, take `np.exp`, divide by each row's sum.",
        "`x.max(axis=-1, keepdims=True)` gives each row's largest value, in a shape that you can subtract.",
    ],
    cases=_softmax_cases,
    mistakes={
        _shares: "You divided the raw logits by their sum. Take `np.exp` first, to make them positive.",
        _odds: "These are positive, but do not sum to 1. Divide each row by its sum.",
        lambda x: _shares(np.exp(x)): (
            "`exp` overflowed, and infinity over infinity is NaN. Subtract each row's largest logit first."
        ),
        lambda x: _shares(np.exp(x - x.max()), None): (
            "Your whole array sums to 1, but each row should. Use `axis=-1, keepdims=True`."
        ),
        lambda x: _shares(np.exp(x - x.max())): (
            "You subtracted the largest logit of the whole array, so a row far below it became 0 / 0. "
            "Subtract each row's own."
        ),
        lambda x: _shares(np.exp(x - x.max(axis=-1)), keepdims=False): (
            "Without `keepdims=True`, NumPy lines up the rows' results with the columns."
        ),
    },
    atol=1e-6,
)


def greedy(model: Any, ids: list[int], max_tokens: int) -> list[int]:
    reply: list[int] = []
    for _ in range(max_tokens):
        best = int(model.logits(ids + reply)[-1].argmax())
        if best in model.tokenizer.stop_ids:
            break
        reply.append(best)
    return reply


EXERCISES = [SOFTMAX]
