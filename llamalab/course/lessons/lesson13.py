"""Lesson 13, Bug clinic: find the first divergence, name the fault, write the test."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.borrowing import refuse_borrowed

Arrays = dict[str, np.ndarray]


def first_divergence(healthy: dict, suspect: dict, tolerance: float) -> tuple[str, int] | None:
    for name in healthy:  # in the order of the forward pass
        tokens = len(healthy[name])
        expected = healthy[name].reshape(tokens, -1)
        found = suspect[name].reshape(tokens, -1)
        differences = np.linalg.norm(found - expected, axis=1)
        errors = differences / (np.linalg.norm(expected, axis=1) + 1e-30)
        wrong = ~(errors <= tolerance)  # unlike `errors > tolerance`, this catches NaN
        if wrong.any():
            return name, int(wrong.argmax())
    return None


def _trace_cases() -> Iterator[tuple[Arrays, Arrays, float]]:
    def arrays(**rows: Any) -> Arrays:
        return {name: np.array(values, float) for name, values in rows.items()}

    ones = [[1], [1], [1]]
    yield arrays(q=[[3, 4], [3, 4]]), arrays(q=[[3, 4], [3, 5]]), 0.1
    yield arrays(q=[[3, 4]]), arrays(q=[[3, 4.1]]), 0.1
    yield arrays(q=ones), arrays(q=[[1], [1.5], [9]]), 0.1
    yield arrays(q=ones, k=ones), arrays(q=[[1], [1], [2]], k=[[9], [9], [9]]), 0.1
    yield arrays(q=[[5000], [0.001]]), arrays(q=[[5001], [0.002]]), 0.01
    yield arrays(q=ones), arrays(q=[[1], [np.nan], [1]]), 0.1
    yield arrays(sin=[[0], [1]]), arrays(sin=[[0], [1]]), 0.1
    yield arrays(q=[[1000], [1]]), arrays(q=[[1000], [2]]), 0.1
    yield arrays(q=[[[1], [1]], [[1], [1]]]), arrays(q=[[[1], [1]], [[2], [1]]]), 0.1
    yield arrays(q=ones, k=ones), arrays(q=ones, k=[[1], [9], [1]]), 0.1
    yield arrays(q=[[1], [1]]), arrays(q=[[0.5], [2]]), 0.7
    yield arrays(q=ones), arrays(q=[[2], [1], [1]]), 0.1
    yield arrays(q=[[3, 4]]), arrays(q=[[4, 3]]), 0.1
    yield arrays(q=[[1, 1, 1, 1]]), arrays(q=[[1, 1, 1, 1.15]]), 0.1
    yield arrays(q=ones), arrays(q=[[1], [9], [np.nan]]), 0.1
    yield arrays(q=[[0, 1]]), arrays(q=[[np.nan, 1]]), 0.1  # a NaN does not count as 0


def _search(slip: str, healthy: Arrays, suspect: Arrays, tolerance: float) -> tuple[str, int] | None:
    found = []
    for name in sorted(healthy) if slip == "sorted" else healthy:
        a, b = (t[name] if slip == "heads" else t[name].reshape(len(t[name]), -1) for t in (healthy, suspect))
        lengths = np.linalg.norm(b if slip == "swapped" else a, axis=-1)
        size: Any = {"absolute": 1, "whole": np.linalg.norm(a)}.get(slip, lengths)
        errors = np.linalg.norm(b - a, axis=-1) / (size + (0 if slip == "zeros" else 1e-30))
        if slip == "lengths":
            errors = np.abs(np.linalg.norm(b, axis=-1) - size) / (size + 1e-30)
        limit = 0 if slip == "exact" else tolerance
        if (wrong := errors > limit if slip == "nan" else ~(errors <= limit)).any():
            found.append((name, int((errors if slip == "worst" else wrong).argmax())))
        if slip == "gives up":
            break
    if slip == "last" and len(found) > 1:
        return found[-1][0], found[0][1]
    return found[0] if found else None


class _NoDivergence(Enum):
    """Stands for None, which is an answer here. The checker would take it for a missing `return`."""

    NONE = None

    def __repr__(self) -> str:
        return "None"


def _finding(function: Function, *arguments: Any) -> Any:
    found = function(*arguments)
    refuse_borrowed(function, "compare_traces")
    return _NoDivergence.NONE if found is None else found


FIRST_DIVERGENCE = Exercise(
    solution=first_divergence,
    starter='''
def first_divergence(healthy, suspect, tolerance):
    """Return (name, token) for the first divergence, or None if there is none.

    healthy, suspect: dicts with the same names, and arrays of shape (tokens, ...)
    """
    raise NotImplementedError
''',
    hints=[
        "Go through the names in the dict's own order, and stop at the first with too large an error.",
        "`x.reshape(len(x), -1)` gives a row for each token, and `np.linalg.norm(x, axis=1)` the lengths.",
        "`wrong = ~(errors <= tolerance)` is true for NaN too, and `wrong.argmax()` is its first True.",
    ],
    cases=_trace_cases,
    observe=_finding,
    mistakes={
        partial(_search, slip): hint
        for slip, hint in {
            "exact": "Healthy engines round differently. Let a row pass if its relative error is within "
            "`tolerance`.",
            "worst": "You found the worst token. Return the first one that is not within the tolerance.",
            "sorted": "An earlier name also has a divergence. Follow the dict's order, and check "
            "all the tokens of one name before you go on to the next.",
            "last": "You kept searching after the first divergence. Return as soon as you find one.",
            "absolute": "You used the absolute error. Divide it by the length of the healthy row.",
            "whole": "You divided by the length of the whole array, so one large token hides the others. "
            "Divide each row's error by that row's own length.",
            "swapped": "You divided by the length of the suspect's row. Divide by the healthy one's.",
            "lengths": "You took the difference of the lengths. Take the length of the difference.",
            "nan": "You missed a NaN, since `nan > tolerance` is False. Use `~(errors <= tolerance)`.",
            "zeros": "A correct row of zeros gave 0 / 0, which is NaN. Add 1e-30 to the length.",
            "heads": "With three axes you got an error for each head. Reshape to (tokens, -1) first.",
            "gives up": "You looked at the first name only. Return None after the loop, and not inside it.",
        }.items()
    },
)


def name_fault(name: str, token: int, prompt_tokens: int) -> str:
    step = name.split(".")[-1]
    if step == "cos":  # a wrong theta affects the prompt too, and a jump does not
        return "theta" if token < prompt_tokens else "position jump"
    if step in ("attn_scores", "attn_weights", "attn_heads"):
        # Token 0 sees only itself, so no window can hide anything from it.
        return "head grouping" if token == 0 else "short window"
    faults = {
        "ids": "double BOS",
        "attn_norm": "epsilon",
        "q_rope": "pairing",
        "ffn_hidden": "activation",
    }
    return faults.get(step, "damaged tensor")  # the remaining cases are matrix products


def _finding_cases() -> Iterator[tuple[str, int, int]]:
    yield from [
        ("ids", 1, 36), ("blk.0.attn_norm", 0, 36), ("blk.0.ffn_hidden", 0, 36), ("blk.0.q_rope", 1, 36),
        ("rope.cos", 1, 36), ("rope.cos", 36, 36), ("rope.cos", 9, 9), ("blk.0.attn_scores", 0, 36),
        ("blk.0.attn_scores", 20, 36), ("blk.0.attn_scores", 31, 12), ("blk.17.ffn_up", 0, 36),
        ("blk.8.ffn_gate", 0, 12), ("blk.0.attn_scores", 2, 36), ("rope.cos", 2, 2), ("blk.3.q", 0, 36),
        ("blk.0.k", 0, 36), ("blk.29.v", 0, 12), ("blk.5.attn_out", 0, 36), ("blk.0.ffn_out", 0, 36),
    ]  # fmt: skip


def _confusing(right: str, wrong: str, name: str, token: int, prompt_tokens: int) -> str:
    fault = name_fault(name, token, prompt_tokens)
    return wrong if fault == right else fault


def _only_gate_and_up(name: str, token: int, prompt_tokens: int) -> str | None:
    fault = name_fault(name, token, prompt_tokens)
    return None if fault == "damaged tensor" and not name.endswith(("ffn_gate", "ffn_up")) else fault


NAME_FAULT = Exercise(
    solution=name_fault,
    starter='''
def name_fault(name, token, prompt_tokens):
    """Return the fault, as one of the strings in exercises.FAULTS.

    name, token: the first divergence
    prompt_tokens: the number of tokens in the prompt
    """
    raise NotImplementedError
''',
    hints=[
        "For each fault, ask which step is the first to use the thing that is wrong. "
        "`name.split('.')[-1]` is the step without its block.",
        "Two faults first show in `rope.cos`, and two in `attn_scores`. The token tells them apart.",
        "To see a known fault, examine `exercises.patient(model, fault=...)`, and compare it with `healthy`.",
    ],
    cases=_finding_cases,
    mistakes={
        partial(_confusing, *pair): hint
        for pair, hint in {
            ("position jump", "theta"): "A wrong theta would spoil the prompt's rows of the tables too. "
            "Here they are right, and the trouble begins at token `prompt_tokens`.",
            ("theta", "position jump"): "This table is already wrong inside the prompt, before any jump.",
            ("pairing", "theta"): "A wrong theta would show earlier, in `rope.cos`. "
            "What else can RoPE get wrong?",
            ("short window", "head grouping"): "Reading the wrong KV head would already affect token 0. "
            "Here the early tokens are right.",
            ("head grouping", "short window"): "Token 0 is already wrong here. It sees only itself, "
            "so no window can be too short for it.",
            ("damaged tensor", "activation"): "A wrong activation function would first show in "
            "`ffn_hidden`, in block 0.",
        }.items()
    }
    | {_only_gate_and_up: "This step is a matrix product too, and any matrix in any block can be damaged."},
)


def logits_agree(reference: "Any", engine: "Any", ids: list[int]) -> bool:
    expected = reference.logits(ids)
    cache = engine.new_cache()
    steps = [ids[:-3], ids[-3:-2], ids[-2:-1], ids[-1:]]  # a prefill, then three tokens
    found = np.concatenate([engine.logits(step, cache=cache) for step in steps])
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return bool(np.all(errors <= 1e-4))


class WrongCache(LlamalabError):
    pass


@dataclass
class ToyCache:
    owner: "ToyEngine"
    ids: list[int]


@dataclass(repr=False)
class ToyEngine:
    """Its logits depend on all the ids so far, and have one clear winner."""

    habit: str

    def new_cache(self) -> ToyCache:
        return ToyCache(self, [])

    def logits(self, ids: Any, cache: ToyCache | None = None) -> np.ndarray:
        if cache is not None and getattr(cache, "owner", None) is not self:
            raise WrongCache("each engine lays out its cache in its own way. Use its own new_cache()")
        past = [] if cache is None else cache.ids
        slots = len(past) + np.arange(len(ids))
        past.extend(ids)
        exact = 20 * np.eye(10)[np.cumsum(past)[slots] % 10] + np.arange(10)
        error = {
            "rounds differently": 1e-5,
            "is wrong by 0.1%": 1e-3,
            "is wrong only when decoding": 0.1 * (slots[0] > 0 and len(ids) == 1),
            "is wrong only early in the prompt": 0.1 * (slots == 1),
            "is wrong by 0.02% at one token": 2e-4 * (slots == 3),
            "gives NaN": np.nan,
            "gives NaN at one token": np.where(slots == 2, np.nan, 0),
            "is wrong only at the first token": 0.1 * (slots == 0),
            "is wrong only at the last token": 0.1 * (slots == 7),
            "is wrong only when it decodes the third token from the end": 0.1 * (list(slots) == [5]),
            "is wrong only in a prefill of several tokens": 0.1 * (len(ids) > 1),
        }.get(self.habit, 0)
        if self.habit == "rounds differently, even near 0":
            exact += 2e-4  # a hundred-thousandth of the row's length
        if self.habit == "is a little wrong in every logit":
            exact += 1.2e-3  # about 1.3e-4 of the row's length, but under 1e-4 of its largest logit
        if self.habit == "is wrong in one logit":
            exact[:, 4] += 4e-3  # about as much, but under 1e-4 of the row's sum
        return (exact * (1 + np.reshape(error, (-1, 1)))).astype(np.float32)

    def __repr__(self) -> str:
        return f"<toy engine that {self.habit}>"


def _engine_cases() -> Iterator[tuple[ToyEngine, ToyEngine, list[int]]]:
    for habit in (
        "is right", "rounds differently", "is wrong by 0.1%", "is wrong only when decoding",
        "is wrong only early in the prompt", "gives NaN", "is wrong by 0.02% at one token",
        "rounds differently, even near 0", "gives NaN at one token", "is wrong only at the first token",
        "is wrong only at the last token", "is wrong only when it decodes the third token from the end",
        "is wrong only in a prefill of several tokens", "is a little wrong in every logit",
        "is wrong in one logit",
    ):  # fmt: skip
        yield ToyEngine("is right"), ToyEngine(habit), [3, 1, 4, 1, 5, 9, 2, 6]
    shared_fault = "is wrong only when decoding"  # as in two backends with one cache's code
    yield ToyEngine(shared_fault), ToyEngine(shared_fault), [3, 1, 4, 1, 5, 9, 2, 6]


def _weak_test(slip: str, reference: Any, engine: Any, ids: list[int]) -> bool:
    cache = None if slip == "no cache" else engine.new_cache()
    prefill = {"no decoding": len(ids), "no prefill": 1}.get(slip, len(ids) - 3)
    steps = [ids[:prefill], *([token] for token in ids[prefill:])]
    right, found = reference.logits(ids), np.concatenate([engine.logits(s, cache=cache) for s in steps])
    if slip == "both decode":
        own = reference.new_cache()
        right = np.concatenate([reference.logits(step, cache=own) for step in steps])
    order = {"largest": np.inf, "sum": 1}.get(slip, 2)
    errors = np.linalg.norm(found - right, order, axis=1) / np.linalg.norm(right, order, axis=1)
    verdicts = {
        "exact": np.array_equal(found, right),
        "best guess": np.array_equal(found.argmax(axis=1), right.argmax(axis=1)),
        "last row": errors[-1] <= 1e-4,
        "mean": errors.mean() <= 1e-4,
        "each logit": np.allclose(found, right, rtol=1e-4),
        "nan": not np.any(errors > 1e-4),
        "max": max(errors) <= 1e-4,
    }
    return bool(verdicts.get(slip, np.all(errors <= 1e-4)))


LOGITS_AGREE = Exercise(
    solution=logits_agree,
    starter='''
def logits_agree(reference, engine, ids):
    """Return True if every token's logits have a relative error of at most 1e-4."""
    raise NotImplementedError
''',
    hints=[
        "The expected logits are `reference.logits(ids)`. For the engine, start with `engine.new_cache()`.",
        "Call `engine.logits(step, cache=cache)` four times, and join the rows with `np.concatenate`.",
        "Finish with `np.all(errors <= 1e-4)`, which NaN cannot pass.",
    ],
    cases=_engine_cases,
    mistakes={
        partial(_weak_test, slip): hint
        for slip, hint in {
            "exact": "Your test fails an engine that only rounds differently. Allow an error of 1e-4.",
            "no cache": "Your test fails even a perfect engine. Give every step the same `cache`.",
            "best guess": "Your test passes a faulty engine. Decode all of the last three ids, and compare "
            "every logit of every token, and not only the largest.",
            "no decoding": "Your test never decodes. Feed the last three ids one at a time, with a cache.",
            "no prefill": "Your test only decodes. Feed all but the last three ids in one call.",
            "last row": "Your test misses a fault in the prefill. Compare every token's row.",
            "mean": "Your test misses a small fault at one token. Check each row's error, not the average.",
            "each logit": "You compare each logit alone, as `np.allclose` does, so logits near 0 fail. "
            "Divide the length of a row's difference by the length of the reference's row.",
            "nan": "An engine that gives NaN passes your test, since `nan > 1e-4` is False.",
            "max": "Python's `max` can skip a NaN. Check that all the errors are `<= 1e-4`.",
            "largest": "You measure a row by its largest number, so you miss many small errors. "
            "Use its length, `np.linalg.norm`.",
            "sum": "You measure a row by the sum or mean of its absolute values. Use `np.linalg.norm`.",
            "both decode": "If the reference decodes too, a fault that the two share stays hidden. "
            "Give it all the ids in one call.",
        }.items()
    },
)

EXERCISES = [FIRST_DIVERGENCE, NAME_FAULT, LOGITS_AGREE]
