"""What a learner calls: check an answer, ask for a hint, see the solution."""

import importlib
import inspect
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

from llamalab._errors import LlamalabError, brief
from llamalab.exercises.exercise import Exercise, Function, Status, judge

LOOKS = {
    "passed": ("✓", "passes", "#009E73"),
    "unsolved": ("○", "is not solved yet", "#8C8C8C"),
    "failed": ("✗", "is not right yet", "#D55E00"),
}
_results: dict[str, Status] = {}
_hints_given: Counter[str] = Counter()
listeners: list[Callable[[str, Status], None]] = []  # each hears every verdict on a learner's own function


@dataclass(frozen=True, repr=False)
class Note:
    """A message in a box. Backticks mark code."""

    title: str
    message: str
    _color: str = "#0072B2"

    def __repr__(self) -> str:
        return f"{self.title}\n{self.message}"

    def _repr_html_(self) -> str:
        message = re.sub("`([^`]*)`", r"<code>\1</code>", escape(self.message))
        style = f"border-left:4px solid {self._color};padding:4px 10px;white-space:pre-wrap;line-height:1.5"
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
            f"<b>{escape(self.title)}</b><br>{message}</div>"
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class Verdict(Note):
    """True if the answer passed."""

    status: Status

    def __bool__(self) -> bool:
        return self.status == "passed"


@dataclass(frozen=True, repr=False)
class Source:
    _code: str

    def __repr__(self) -> str:
        return self._code

    def _repr_markdown_(self) -> str:
        return f"```python\n{self._code}```"


def check(name: str, answer: Function) -> Verdict:
    """Try your function, and say what is wrong with it. A wrong answer raises nothing."""
    exercise = find(name)
    if not callable(answer):
        raise LlamalabError(f"Give the function itself, as in check({name!r}, {name}), not {brief(answer)}.")
    status, message = judge(exercise, answer)
    _results[name] = status
    if answer is not exercise.solution:  # which `working` lends, perhaps under the exercise's own name
        for listener in listeners:
            listener(name, status)
    mark, words, color = LOOKS[status]
    return Verdict(f"{mark} {name} {words}", message, color, status=status)


def hint(name: str) -> Note:
    """One more hint each time that you ask."""
    hints = find(name).hints
    _hints_given[name] += 1
    given = hints[: _hints_given[name]]
    more = (
        "Run this again for another."
        if len(given) < len(hints)
        else f"To see an answer: `exercises.solution({name!r})`"
    )
    return Note(f"Hint {len(given)} of {len(hints)}", "\n".join([*given, more]))


def solution(name: str) -> Source:
    """The source of one good answer."""
    return Source(inspect.getsource(find(name).solution))


def working(name: str, answer: Function) -> Function:
    """Your function if it passes, and otherwise the solution, so that the lesson can go on. Says which."""
    passed = check(name, answer)
    print(f"Using your {name}." if passed else f"Using the course's {name} until yours passes.")
    return answer if passed else find(name).solution


def results() -> dict[str, Status]:
    """The last verdict on each exercise checked in this kernel: "passed", "failed" or "unsolved"."""
    return dict(_results)


def declared() -> Iterator[tuple[str, Exercise]]:
    """Each exercise with its lesson's number. `lesson07.py` lists lesson 07's in `EXERCISES`."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if number := re.fullmatch(r"lesson(\d\d)", module.name):
            for exercise in importlib.import_module(f"{__package__}.{module.name}").EXERCISES:
                yield number[1], exercise


def find(name: str) -> Exercise:
    names = []
    for _, exercise in declared():
        if exercise.name == name:
            return exercise
        names.append(exercise.name)
    raise LlamalabError(f"There is no exercise {brief(name)}. There are: {', '.join(names)}.")
