"""How an answer is judged.

An answer is run on the exercise's cases beside the solution. If they differ, it is run beside each usual
mistake: an answer that behaves like one of them has very likely made it, and gets that mistake's hint.
"""

import copy
import re
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from llamalab._browser import NotInBrowser, missing_need
from llamalab._errors import LlamalabError, brief
from llamalab.course.exercise import Arguments, Description, Exercise, Function, Status
from llamalab.exercises.checker.comparing import plain, same


@dataclass(frozen=True)
class Outcome:
    arguments: tuple[Any, ...]
    value: Any = None
    error: BaseException | None = None
    changed: frozenset[int] = frozenset()  # the indices of the arguments that the call changed


class RecordedFunction:
    """What a function did on each case. In a handout it takes that function's place."""

    def __init__(self, name: str, outcomes: list[Outcome]) -> None:
        self.__name__, self.outcomes = name, outcomes

    def __call__(self, *_: Any) -> Any:
        raise LlamalabError(f"The solution of {self.__name__} was not handed out.")


def judge(exercise: Exercise, answer: Function) -> tuple[Status, str]:
    theirs, right = outcomes(exercise, answer), outcomes(exercise, exercise.solution)
    if need := missing_need(first_error(right)):
        raise NotInBrowser(need)
    status = status_of(exercise, theirs, right)
    if status == "passed":
        return status, f"Right on all {len(right)} cases."
    if status == "unsolved":
        helper = _unsolved_function(theirs)
        if helper and helper not in (exercise.name, getattr(answer, "__name__", None)):
            return status, f"It calls `{helper}`, which is not solved yet. Finish that one first."
        stuck = f" Stuck? `exercises.hint({exercise.name!r})`" if exercise.hints else ""
        return status, f"Replace the `raise` with your code.{stuck}"
    if (error := first_error(right)) is not None:
        return status, f"Nothing can be checked here, since the solution itself fails: {error}"
    first = [alike(exercise, *pair) for pair in zip(theirs, right, strict=True)].index(False)
    none_can_be_right = any(outcome.value is None for outcome in right)
    evidence = _evidence(exercise, theirs[first], right[first], none_can_be_right)
    known = [(outcomes(exercise, mistake), hint) for mistake, hint in exercise.mistakes.items()]
    # Best is a mistake that explains every case. An answer with two mistakes may match on one case only.
    for cases in (range(len(right)), [first] if theirs[first].error is None else []):
        for mistaken, hint in known:
            if cases and all(alike(exercise, theirs[i], mistaken[i]) for i in cases):
                return "failed", f"{hint}\n{evidence}"
    return "failed", evidence


def _unsolved_function(theirs: list[Outcome]) -> str | None:
    """The name of the function that raised NotImplementedError, which may be one that the answer calls."""
    error = next(outcome.error for outcome in theirs if isinstance(outcome.error, NotImplementedError))
    frame = _raising_frame(error)
    is_ours = frame.f_globals.get("__name__", "").startswith("llamalab.")  # it passed on a kernel's error
    return None if is_ours else frame.f_code.co_name


def _raising_frame(error: BaseException) -> FrameType:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame


def _is_objection(error: BaseException | None) -> bool:
    """Whether the exercise's own check raised it, to say what is wrong with the answer."""
    if not isinstance(error, LlamalabError) or error.__traceback__ is None:
        return False
    return _raising_frame(error).f_globals.get("__name__", "").startswith("llamalab.course.lessons.")


def status_of(exercise: Exercise, theirs: list[Outcome], right: list[Outcome]) -> Status:
    if any(isinstance(outcome.error, NotImplementedError) for outcome in theirs):
        return "unsolved"
    # The simulator may not start, for one. An answer that fails in the same way is not right for that.
    if first_error(right) is not None:
        return "failed"
    return "passed" if all(alike(exercise, *pair) for pair in zip(theirs, right, strict=True)) else "failed"


def first_error(results: list[Outcome]) -> BaseException | None:
    return next((outcome.error for outcome in results if outcome.error is not None), None)


def outcomes(exercise: Exercise, function: Function) -> list[Outcome]:
    if isinstance(function, RecordedFunction):
        return function.outcomes
    return [try_case(exercise.observe, function, case) for case in exercise.arguments()]


def try_case(observe: Function, function: Function, case: Arguments) -> Outcome:
    arguments = copy.deepcopy(case)
    before = list(map(_contents, arguments))
    try:
        with warnings.catch_warnings(action="ignore"):  # some cases are there to overflow
            outcome = Outcome(case, observe(function, *arguments))
    except (Exception, SystemExit) as error:
        outcome = Outcome(case, error=error)
    changed = [i for i, argument in enumerate(arguments) if not same(_contents(argument), before[i])]
    return replace(outcome, changed=frozenset(changed))


def _contents(argument: Any) -> Any:
    """A copy of what an array or a container holds. Other objects, such as a toy model, may change."""
    try:
        return plain(argument, look_into_objects=False)
    except RecursionError:  # it contains itself
        return None


def alike(exercise: Exercise, one: Outcome, other: Outcome) -> bool:
    """Whether `one` will do in place of `other`."""
    if one.error is not None or other.error is not None:
        return type(one.error) is type(other.error)
    if one.changed - other.changed or (_works_in_place(other) and not _works_in_place(one)):
        return False
    return same(one.value, other.value, exercise.rtol, exercise.atol)


def _works_in_place(outcome: Outcome) -> bool:
    changed = [argument for i, argument in enumerate(outcome.arguments) if i in outcome.changed]
    return any(isinstance(argument, np.ndarray | list) for argument in changed)


def _evidence(exercise: Exercise, theirs: Outcome, right: Outcome, none_can_be_right: bool) -> str:
    names = _argument_names(exercise, len(theirs.arguments))
    given = f"Given `{_listed(names, map(_shown, theirs.arguments))}`, your function"
    if _is_objection(theirs.error):
        outline = _listed(names, map(_outlined, theirs.arguments))
        return f"Your function was refused: {theirs.error}. It was given `{outline}`."
    if theirs.error is not None:
        return f"{given} raised `{type(theirs.error).__name__}: {theirs.error}`."
    if changed := theirs.changed - right.changed:
        which = f" number {min(changed) + 1}" if len(theirs.arguments) > 1 else ""
        which = f" `{names[min(changed)]}`" if names else which
        advice = "Work on a copy. Operators such as `+=` and `*=` change an array in place."
        if isinstance(theirs.arguments[min(changed)], list):
            advice += " Methods such as `sort` and `pop` change a list in place."
        return f"Your function changed its argument{which}, which the caller still needs. {advice}"
    if _works_in_place(right) and not _works_in_place(theirs):
        return f"{given} left its arguments as they were, and it should work in place."
    if theirs.value is None and not none_can_be_right:
        return f"{given} returned nothing. Is a `return` missing?"
    shapes = [getattr(outcome.value, "shape", None) for outcome in (theirs, right)]
    if None not in shapes and shapes[0] != shapes[1]:
        return f"{given} gave the shape `{shapes[0]}`, and it should be `{shapes[1]}`."
    gave, wanted = _shown(theirs.value), _shown(right.value)
    if isinstance(theirs.value, Description):
        return f"{given} gave {theirs.value}. The right result is `{wanted}`."
    may_be_hidden = gave == wanted or "..." in gave + wanted or "…" in gave + wanted
    where = _first_difference(exercise, theirs.value, right.value) if may_be_hidden else ""
    return f"{given} {exercise.observed} `{gave}`. It should be `{wanted}`.{where}"


def _argument_names(exercise: Exercise, count: int) -> list[str]:
    """The starter's names for a case's arguments, or an empty list if their numbers do not match."""
    header = re.search(rf"def {exercise.name}\(([\w, ]+)\)", exercise.starter)
    if header is None or count < 2:  # a single argument needs no name
        return []
    names = re.findall(r"\w+", header[1])
    if names[count:] == ["my"]:  # the check supplies `my`, so it is not in the case
        names.pop()
    return names if len(names) == count else []


def _listed(names: list[str], values: Iterable[str]) -> str:
    return ", ".join(map("{}={}".format, names, values) if names else values)


def _first_difference(exercise: Exercise, theirs: Any, right: Any) -> str:
    """Where two results part, since shortening or rounding them for display may hide it."""
    place = ""
    while _have_the_same_keys(theirs, right) or (_is_sequence(theirs) and _is_sequence(right)):
        if len(theirs) != len(right):
            return f" `result{place}` has {len(theirs)} items, and should have {len(right)}."
        keys = right if isinstance(right, dict) else range(len(right))
        for key in keys:
            if not same(theirs[key], right[key], exercise.rtol, exercise.atol):
                place, theirs, right = f"{place}[{key!r}]", theirs[key], right[key]
                break
        else:
            return ""
    return place and f" They first differ at `{place}`: `{_shown(theirs)}` should be `{_shown(right)}`."


def _have_the_same_keys(one: Any, other: Any) -> bool:
    return isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys()


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _outlined(value: Any) -> str:
    """A refusal is about what the function did, so a large array's numbers would only distract."""
    is_large = isinstance(value, np.ndarray) and value.size > 12
    return f"<an array of the shape {value.shape}>" if is_large else _shown(value)


def _shown(value: Any) -> str:
    if isinstance(value, np.ma.MaskedArray):
        return brief(value.tolist(), 120)
    if isinstance(value, np.ndarray):
        return " ".join(np.array2string(value, precision=5, threshold=12, separator=", ").split())
    if isinstance(value, partial):
        return _shown(value.func)
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return brief(value.item() if isinstance(value, np.generic) else value, 120)
