"""Lesson 01, First words: softmax, and the greedy loop."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise
from llamalab.model.model import Model


def softmax(logits: np.ndarray) -> np.ndarray:
    # Only the differences matter, so subtract the largest: then exp cannot overflow.
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def _softmax_cases() -> Iterator[tuple[np.ndarray]]:
    for logits in ([2, 1, 0], [-1, 3, 0.5, 3], [[2, 1, 0], [0, 0, 5]]):
        yield (np.array(logits, np.float32),)
    # These are float64, since near 1000 float32 is too coarse for a right answer that works in logarithms.
    for large in ([1000, 999, 0], [[900, 901], [-1, 1]], [[-1001, -1000], [0, 20_000]]):
        yield (np.array(large, np.float64),)
    yield (np.array([[[0, -np.inf], [1, 2]], [[3, -np.inf], [0, -2]]], np.float32),)  # as attention has them
    yield (np.array([[[2, 1, 0]], [[0, 0, 5]]], np.float32),)  # in decode, one axis has the length 1
    yield (np.array([2, 1, 0]),)  # integers, as the statement writes them


def _normalised(x: np.ndarray, axis: int | None = -1, keepdims: bool = True) -> np.ndarray:
    return x / np.sum(x, axis=axis, keepdims=keepdims)


def _exponentials(x: np.ndarray) -> np.ndarray:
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
        _normalised: "You divided the raw logits by their sum. Take `np.exp` first, to make them positive.",
        _exponentials: "These are positive, but do not sum to 1. Divide each row by its sum.",
        lambda x: _normalised(np.exp(x)): (
            "`exp` overflowed, and infinity divided by infinity is NaN. "
            "Subtract each row's largest logit first."
        ),
        lambda x: _normalised(np.exp(x - x.max()), None): (
            "Your whole array sums to 1, but each row should. Use `axis=-1, keepdims=True`."
        ),
        lambda x: _normalised(np.exp(x - x.max())): (
            "You subtracted the largest logit of the whole array, so a row of much smaller logits "
            "became 0 / 0. Subtract each row's own largest logit."
        ),
        lambda x: _normalised(np.exp(x - x.max(axis=-1)), keepdims=False): (
            "Use `keepdims=True`. Without it, NumPy applies each row's maximum or sum to a column instead."
        ),
        lambda x: softmax(x).astype(x.dtype): (
            "An array of integers drops the fractions that you put in it. Use an array of floats instead."
        ),
    },
    atol=1e-6,
)


def greedy(model: "Model", ids: list[int], max_tokens: int) -> list[int]:
    reply: list[int] = []
    for _ in range(max_tokens):
        best = int(model.logits(ids + reply)[-1].argmax())
        if best in model.tokenizer.stop_ids:
            break
        reply.append(best)
    return reply


class ToyTokenizer:
    """Each token is a digit."""

    def __init__(self, eos_id: int, *other_stops: int) -> None:
        self.eos_id, self.stop_ids = eos_id, frozenset({eos_id, *other_stops})

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(map(str, ids))


class ToyModel:
    """Ten tokens. It predicts the last digit of the sum of its last two ids."""

    tokenizer = ToyTokenizer(2, 0, 4)  # the default model's stop tokens

    def __init__(self) -> None:
        self.calls = 0

    def logits(self, ids: Any, cache: list[int] | None = None) -> np.ndarray:
        self.calls += 1
        if self.calls > 1000:
            raise RuntimeError("the loop has gone round 1,000 times, and seems never to end")
        past = [] if cache is None else cache
        past.extend(ids)
        return self._scores(past)[-len(ids) :].astype(np.float32)

    def _scores(self, ids: list[int]) -> np.ndarray:
        best = np.add(ids, [ids[0], *ids[:-1]]) % 10  # a first id is doubled
        # Later rows score higher, or an argmax of the whole table would pass for one of its first row.
        return np.eye(10)[best] * np.arange(1, len(ids) + 1)[:, None]

    def new_cache(self) -> list[int]:
        return []

    def __repr__(self) -> str:
        return "<toy model: next is (ids[-2] + ids[-1]) % 10, and 0, 2 and 4 stop>"


class _FarSightedToy(ToyModel):
    """It adds its first id to its last, has its own stop token, and none of its logits is positive."""

    tokenizer = ToyTokenizer(7)

    def _scores(self, ids: list[int]) -> np.ndarray:
        return np.eye(10)[np.add(ids, ids[0]) % 10] - np.arange(1, len(ids) + 1)[:, None]

    def __repr__(self) -> str:
        return "<toy model: next is (ids[0] + ids[-1]) % 10, and only 7 stops>"


def _greedy_cases() -> Iterator[tuple[ToyModel, list[int], int]]:
    for ids, max_tokens in [([3, 3], 6), ([1, 2], 4), ([3, 7], 3), ([6, 3], 3), ([5, 1], 1), ([1, 2], 0)]:
        yield ToyModel(), ids, max_tokens
    yield _FarSightedToy(), [5, 1, 3], 12  # 8, 3, 8, 3 and so on, with no stop token
    yield _FarSightedToy(), [1, 1], 8  # on through 2 and 4, as far as 7


def _slipped(slip: str, model: Any, ids: list[int], max_tokens: int) -> list[int]:
    """The greedy loop, with one thing wrong."""
    reply: list[int] = []
    stops = {"no stop": (), "one stop": (model.tokenizer.eos_id,), "fixed stops": ToyModel.tokenizer.stop_ids}
    for _ in range(max_tokens + (slip == "one more")):
        fed = {"no feedback": ids, "last only": reply[-1:] or ids, "last two": (ids + reply)[-2:]}
        logits = model.logits(fed.get(slip, ids + reply))
        best = int({"first row": logits[0], "no row": logits}.get(slip, logits[-1]).argmax())
        if best in stops.get(slip, model.tokenizer.stop_ids):
            reply += [best] * (slip == "keeps stop")
            break
        reply.append(best)
    if slip == "appends":
        ids += reply
    if slip == "minus zero":
        return (ids + reply)[-len(reply) :]
    return ids + reply if slip == "with prompt" else reply


GREEDY = Exercise(
    solution=greedy,
    starter='''
def greedy(model, ids, max_tokens):
    """The ids of the reply alone: at most max_tokens of them, and no stop token."""
    raise NotImplementedError
''',
    hints=[
        "Start with `reply = []`. In each step of the loop, give the model `ids + reply`.",
        "The next token is `int(model.logits(ids + reply)[-1].argmax())`.",
        "If that token is in `model.tokenizer.stop_ids`, `break` before you append it.",
    ],
    cases=_greedy_cases,
    mistakes={
        partial(_slipped, slip): hint
        for slip, hint in {
            "no feedback": "The model sees the same prompt each time. Give it the reply so far as well.",
            "last only": (
                "The model got only the newest token. It remembers nothing between calls, so give it the "
                "whole text."
            ),
            "last two": (
                "The model got only the last two tokens. It may need earlier ones too, so give it the whole "
                "text."
            ),
            "first row": (
                "You read the first row of the logits. The prediction for the next token is in the last row."
            ),
            "no row": "You took the `argmax` of the whole table. Pick its last row first, with `[-1]`.",
            "one stop": (
                "There are several stop tokens. Check whether the token is in `model.tokenizer.stop_ids`."
            ),
            "no stop": (
                "Your loop continues after a stop token. Check whether each token is in "
                "`model.tokenizer.stop_ids`."
            ),
            "fixed stops": (
                "Those are the stop tokens of the lesson's model, and each model has its own. "
                "Use `model.tokenizer.stop_ids`, from the model that your function is given."
            ),
            "keeps stop": "The stop token is not part of the reply. Stop before you append it.",
            "with prompt": "You returned the prompt too. Return only the new ids.",
            "minus zero": (
                "When the reply is empty, you return the prompt. The slice `[-0:]` is the whole list."
            ),
            "one more": "The reply is one token too long. `max_tokens` is the most that it may have.",
            "appends": (
                "You changed the list `ids`, which belongs to the caller. Use `ids + reply`, which makes a "
                "new list."
            ),
        }.items()
    },
)

EXERCISES = [SOFTMAX, GREEDY]
