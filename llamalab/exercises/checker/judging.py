"""How an answer is judged.

An answer is run on the exercise's cases beside the solution. If they differ, it is run beside each usual
mistake: an answer that behaves like one of them has very likely made it, and gets that mistake's hint.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab.course.exercise import Exercise, Function, Status


@dataclass(frozen=True)
class Outcome:
    arguments: tuple[Any, ...]
    value: Any = None
    error: BaseException | None = None
    changed_arguments: bool = False


class Recording:
    """What a function did on each case. In a handout it takes that function's place."""

    def __init__(self, name: str, outcomes: list[Outcome]) -> None:
        self.__name__, self.outcomes = name, outcomes

    def __call__(self, *_: Any) -> Any:
        raise LlamalabError(f"The solution of {self.__name__} was not handed out.")


def judge(exercise: Exercise, answer: Function) -> tuple[Status, str]:
    theirs, right = outcomes(exercise, answer), outcomes(exercise, exercise.solution)
    if any(isinstance(outcome.error, NotImplementedError) for outcome in theirs):
        stuck = f" Stuck? `exercises.hint({exercise.name!r})`" if exercise.hints else ""
        return "unsolved", f"Replace the `raise` with your code.{stuck}"
    # The simulator may not start, for one. An answer that fails in the same way is not right for that.
    if error := next((outcome.error for outcome in right if outcome.error), None):
        return "failed", f"Nothing can be checked here, since the solution itself fails: {error}"
    wrong = [i for i, pair in enumerate(zip(theirs, right, strict=True)) if not alike(exercise, *pair)]
    if not wrong:
        return "passed", f"Right on all {len(right)} cases."
    first = wrong[0]
    evidence = _evidence(exercise, theirs[first], right[first])
    known = [(outcomes(exercise, mistake), hint) for mistake, hint in exercise.mistakes.items()]
    # Best is a mistake that explains every case. An answer with two mistakes may match on one case only.
    for cases in (range(len(right)), [first] if theirs[first].error is None else []):
        for mistaken, hint in known:
            if cases and all(alike(exercise, theirs[i], mistaken[i]) for i in cases):
                return "failed", f"{hint}\n{evidence}"
    return "failed", evidence


def outcomes(exercise: Exercise, function: Function) -> list[Outcome]:
    if isinstance(function, Recording):
        return function.outcomes
    results = []
    for arguments, untouched in zip(exercise.arguments(), exercise.arguments(), strict=True):
        try:
            with warnings.catch_warnings(action="ignore"):  # some cases are there to overflow
                outcome = Outcome(untouched, exercise.observe(function, *arguments))
        except (Exception, SystemExit) as error:
            outcome = Outcome(untouched, error=error)
        changed = any(
            isinstance(before, np.ndarray | list) and not _same(after, before, 0, 0)
            for after, before in zip(arguments, untouched, strict=True)
        )
        results.append(replace(outcome, changed_arguments=changed))
    return results


def alike(exercise: Exercise, one: Outcome, other: Outcome) -> bool:
    if one.error or other.error:
        return type(one.error) is type(other.error)
    same_effects = one.changed_arguments == other.changed_arguments
    return same_effects and _same(one.value, other.value, exercise.rtol, exercise.atol)


def _same(one: Any, other: Any, rtol: float, atol: float) -> bool:
    """Equal, but a list may stand for a tuple or an array, and floats may differ by rounding."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key], rtol, atol) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(
            _same(a, b, rtol, atol) for a, b in zip(one, other, strict=True)
        )
    try:
        a, b = np.asarray(one), np.asarray(other)
        if a.shape != b.shape:
            return False
        if b.dtype.kind in "fc":
            return bool(np.allclose(a, b, rtol, atol, equal_nan=True))
        return bool(np.all(a == b))
    except (TypeError, ValueError):
        return False


def _evidence(exercise: Exercise, theirs: Outcome, right: Outcome) -> str:
    given = f"Given `{', '.join(map(_shown, theirs.arguments))}`, your function"
    if theirs.error:
        return f"{given} raised `{type(theirs.error).__name__}: {theirs.error}`."
    if theirs.changed_arguments and not right.changed_arguments:
        return f"{given} changed its argument, which the caller still needs. Work on a copy."
    if theirs.value is None:
        return f"{given} returned nothing. Is a `return` missing?"
    shapes = [getattr(outcome.value, "shape", None) for outcome in (theirs, right)]
    if None not in shapes and shapes[0] != shapes[1]:
        return f"{given} gave the shape `{shapes[0]}`, and it should be `{shapes[1]}`."
    gave, wanted = _shown(theirs.value), _shown(right.value)
    where = _first_difference(exercise, theirs.value, right.value) if "..." in gave + wanted else ""
    return f"{given} {exercise.observed} `{gave}`. It should be `{wanted}`.{where}"


def _first_difference(exercise: Exercise, theirs: Any, right: Any) -> str:
    """Where two long results part, since the `...` that shortens them may hide it."""
    place = ""
    while _is_sequence(theirs) and _is_sequence(right):
        if len(theirs) != len(right):
            return f" `result{place}` has {len(theirs)} items, and should have {len(right)}."
        pairs = enumerate(zip(theirs, right, strict=True))
        index = next((i for i, (a, b) in pairs if not _same(a, b, exercise.rtol, exercise.atol)), None)
        if index is None:
            return ""
        place, theirs, right = f"{place}[{index}]", theirs[index], right[index]
    return place and f" They first differ at `{place}`: `{_shown(theirs)}` should be `{_shown(right)}`."


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return " ".join(np.array2string(value, precision=5, threshold=12, separator=", ").split())
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return brief(value.item() if isinstance(value, np.generic) else value, 120)
