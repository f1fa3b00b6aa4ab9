"""The exercises of lesson 14 that need no weights: the embedding, the cache and the loop."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.refusals import FREE_SLOTS, unchanged


def embed_tokens(table: np.ndarray, ids: list[int]) -> np.ndarray:
    return table[ids].astype(np.float32)  # pick first, so that only these rows are converted


def _table_cases() -> Iterator[tuple[np.ndarray, list[int]]]:
    for ids in ([2, 0], [1], [0, 2, 2, 1]):
        yield np.array([[1, 2], [3, 4], [5, 6]], np.float16), ids
    yield np.linspace([0, 1], [1, 0], 40_000, dtype=np.float16), [300, 39_999]  # too large for an int16


def _refuse_list(rows: Any) -> None:
    if isinstance(rows, list | tuple):
        raise LlamalabError("Return the rows as one NumPy array, which the engine's next part needs")


def _with_type(function: Function, *arguments: Any) -> Any:
    rows = function(*arguments)
    _refuse_list(rows)
    return None if rows is None else (rows, str(np.asarray(rows).dtype))


EMBED_TOKENS = Exercise(
    solution=embed_tokens,
    starter='''
def embed_tokens(table, ids):
    """table: (vocabulary, dim) in F16; ids: a list -> (tokens, dim) in F32."""
    raise NotImplementedError
''',
    hints=["An array takes a list of row numbers as its index.", "`.astype(np.float32)` converts them."],
    cases=_table_cases,
    observe=_with_type,
    mistakes={
        lambda table, ids: table[ids]: "The rows are still F16, whose squares would overflow. Convert them.",
        lambda table, ids: table[ids].astype(float): "Python's `float` is F64. Ask for `np.float32`.",
        lambda table, ids: table[:, ids].T.astype(np.float32): "You took columns. Each token has a row.",
    },
)


def remember(stored: np.ndarray, new: np.ndarray, start: int) -> np.ndarray:
    end = start + len(new)
    if end > len(stored):
        raise ValueError(f"The cache is full. Give it {end} slots or more.")
    stored[start:end] = new
    return stored[:end]  # a view: nothing is copied


def _store_cases() -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    yield np.array([1.0, 2, 0, 0]), np.array([7.0]), 2
    yield np.zeros(4), np.array([7.0, 8]), 0
    yield np.array([1.0, 2, 3, 4]), np.array([7.0, 8]), 1  # over what an earlier text left behind
    yield np.ones((5, 2, 3)), np.arange(12.0).reshape(2, 2, 3), 3
    yield np.ones((5, 2, 3)), np.arange(6.0).reshape(1, 2, 3), 1
    yield np.ones((2, 1, 3)), np.arange(3.0).reshape(1, 1, 3), 0
    yield np.zeros(2, np.float32), np.array([2049], np.float32), 0  # F16 would round it to 2048
    yield np.array([0.0, 2, 0, 0]), np.array([0.0]), 2  # a slot that holds 0 may be in use


def _with_store(function: Function, stored: np.ndarray, new: np.ndarray, start: int) -> Any:
    end = start + len(new)
    with unchanged({f"stored[{end}:]": stored[end:]}, FREE_SLOTS):
        returned = function(stored, new, start)
    _refuse_list(returned)
    return {"returned": np.asarray(returned).tolist(), f"stored[:{end}]": stored[:end].tolist()}


def _misremember(slip: str, stored: np.ndarray, new: np.ndarray, start: int) -> np.ndarray:
    so_far = remember(stored.copy() if slip == "copy" else stored, new, 0 if slip == "at 0" else start)
    return {"all": stored, "new": new, "old": stored[:start]}.get(slip, so_far)


REMEMBER = Exercise(
    solution=remember,
    starter='''
def remember(stored, new, start):
    """Write the new rows into a store, from slot start. -> every row so far."""
    end = start + len(new)
    if end > len(stored):
        raise ValueError(f"The cache is full. Give it {end} slots or more.")
    raise NotImplementedError
''',
    hints=["Assign `new` to the slice of `stored` from `start` to `end`. Return the slice up to `end`."],
    cases=_store_cases,
    observe=_with_store,
    mistakes={
        partial(_misremember, slip): hint
        for slip, hint in {
            "copy": "The result is right, but the next token will find nothing. Write into `stored` itself.",
            "at 0": "You wrote over the earlier tokens. The new rows go in at `start`.",
            "all": "You returned the unused slots too, and attention would read them. Cut them off.",
            "new": "You returned only the new rows. Attention needs the earlier ones as well.",
            "old": "The new rows are missing from the result, and a token also attends to itself.",
        }.items()
    },
)


def speak(step: "Function", ids: list[int], stop_ids: set[int], max_tokens: int) -> list[int]:
    reply: list[int] = []
    unread, start = ids, 0  # the tokens that the cache lacks, and how many it holds
    while len(reply) < max_tokens:
        best = int(step(unread, start)[-1].argmax())
        if best in stop_ids:
            break
        reply.append(best)
        start += len(unread)
        unread = [best]
    return reply


class ToyStep:
    """A model of ten tokens with a cache. Like a real one, it believes whatever `start` it is given."""

    def __init__(self) -> None:
        self.slots, self.fed, self.longest = np.zeros(100, int), 0, 0

    def __call__(self, ids: Any, start: int) -> np.ndarray:
        self.fed, self.longest = self.fed + len(ids), max(self.longest, len(ids))
        if self.fed > 1000:
            raise RuntimeError("the loop has fed 1,000 tokens, and seems never to end")
        so_far = remember(self.slots, np.array(ids), start)
        best = (np.cumsum(so_far + 1) % 10)[start:]
        return np.eye(10, dtype=np.float32)[best] - 2  # even the largest logit may be negative

    def __repr__(self) -> str:
        return "<toy step: next is (sum + count of the ids so far) % 10>"


def _loop_cases() -> Iterator[tuple[ToyStep, list[int], set[int], int]]:
    for ids, stop_ids, max_tokens in [
        ([1, 2], {0}, 3),
        ([3, 1, 4], {0}, 6),
        ([1, 2], {3}, 6),
        ([7], {0}, 1),
        ([1], {0}, 0),
        ([1, 2], {0, 5}, 3),  # stops at once
        ([9], {3, 4}, 6),  # the reply begins with token 0
        ([8], {0}, 3),  # the reply repeats a token
        ([2, 4], {4}, 3),  # a stop token in the prompt stops nothing
    ]:
        yield ToyStep(), ids, stop_ids, max_tokens


class NoPrefill(LlamalabError):
    pass


def _with_work(function: Function, step: ToyStep, ids: list[int], stop_ids: set[int], max_tokens: int) -> Any:
    reply = function(step, ids, stop_ids, max_tokens)
    if isinstance(reply, np.ndarray | tuple):
        raise LlamalabError("Return the reply as a list")
    if len(ids) > 2 and step.longest == 1 and step.fed >= len(ids) + len(reply or ()) - 1:
        raise NoPrefill(
            "the prompt went in a token at a time, which reads every weight for each. Use one call"
        )
    return None if reply is None else {"reply": reply, "fed too many": step.fed > len(ids) + len(reply)}


def _slipped_loop(slip: str, step: ToyStep, ids: list[int], stop_ids: set[int], max_tokens: int) -> list[int]:
    reply: list[int] = []
    while len(reply) < max_tokens + (slip == "one more"):
        right = len(ids) + len(reply) - 1
        start = {"jump": right + 1, "stuck": len(ids), "by one": len(reply)}.get(slip, right)
        logits = step(reply[-1:], start) if reply and slip != "no cache" else step(ids + reply, 0)
        best = int(logits[0 if slip == "first row" else -1].argmax())
        if best in stop_ids and slip != "no stop":
            return [*reply, best] if slip == "keeps stop" else reply
        reply.append(best)
    return reply


SPEAK = Exercise(
    solution=speak,
    starter='''
def speak(step, ids, stop_ids, max_tokens):
    """The ids of the greedy reply. step(ids, start) gives logits."""
    raise NotImplementedError
''',
    hints=[
        "Keep two variables: `unread`, the ids that the cache lacks, and `start`, how many it holds.",
        "They begin as `ids` and 0. After a call, add `len(unread)` to `start`, and set `unread = [best]`.",
    ],
    cases=_loop_cases,
    observe=_with_work,
    mistakes={
        partial(_slipped_loop, slip): hint
        for slip, hint in {
            "no cache": "The reply is right, but too many tokens were fed. Feed each token only once, and "
            "stop calling `step` when the reply ends.",
            "jump": "You have built the clinic's position jump. The reply's first token is at `len(ids)`.",
            "stuck": "`start` stays at the end of the prompt, so each new token overwrites the last.",
            "by one": "After the prefill, `start` must move on by the whole length of the prompt.",
            "first row": "The prefill gives a row of logits for each token. Read only the last row.",
            "one more": "The reply is one token too long. Stop as soon as it has `max_tokens`.",
            "no stop": "The loop goes on past a token that is in `stop_ids`.",
            "keeps stop": "The stop token is no part of the reply. Stop before you append it.",
        }.items()
    },
)
