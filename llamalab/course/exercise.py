"""How an exercise is declared."""

import copy
import operator
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llamalab._errors import LlamalabError, brief, number

Function = Callable[..., Any]
Status = Literal["passed", "unsolved", "failed"]
Arguments = tuple[Any, ...]
Cases = Sequence[Arguments] | Callable[[], Iterable[Arguments]]


class Description(str):
    """Words that an `observe` returns in place of a wrong result. The message does not quote them."""


@dataclass(frozen=True, kw_only=True)
class Exercise:
    """A function for learners to write. An answer passes if it does what `solution` does, on every case."""

    solution: Function  # its name is the exercise's name
    starter: str  # the code that the learner's cell begins with
    cases: Cases  # tuples of arguments, the simplest first; or a function that yields them
    hidden_cases: Cases = ()  # more of them, which only `llamalab grade --exercises` tries
    task: str = ""  # Markdown for a homework's notebook
    hints: Sequence[str] = ()  # from a nudge to nearly the answer
    mistakes: Mapping[Function, str] = field(default_factory=dict)  # a wrong answer, and what to tell it
    observe: Function = operator.call  # (function, *arguments) -> what to compare
    observed: str = "gave"  # how to say that: "your function gave ..."
    rtol: float = 1e-5
    atol: float = 1e-8

    def __post_init__(self) -> None:
        rules = {
            "solution": (callable(self.solution) and self.name.isidentifier(), "a function made with `def`"),
            "starter": (isinstance(self.starter, str), "code in a string"),
            "task": (isinstance(self.task, str), "text"),
            "hints": (isinstance(self.hints, list | tuple) and _texts(self.hints), "a list of strings"),
            "mistakes": (_are_mistakes(self.mistakes), "a dict of {wrong function: hint}"),
            "observe": (callable(self.observe), "a function"),
        }
        for name in ("cases", "hidden_cases"):
            cases = getattr(self, name)
            rules[name] = (
                callable(cases) or isinstance(cases, list | tuple),
                "a list, or a function (uncalled)",
            )
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise LlamalabError(f"{name} must be {wanted}, not {brief(getattr(self, name))}.")
        for name in ("rtol", "atol"):
            object.__setattr__(self, name, number(name, getattr(self, name), least=0))
        object.__setattr__(self, "starter", textwrap.dedent(self.starter))

    @property
    def name(self) -> str:
        return getattr(self.solution, "__name__", "")

    def arguments(self) -> list[Arguments]:
        """A fresh copy of each case, since an answer may change what it is given."""
        cases = [copy.deepcopy(case) for case in (self.cases() if callable(self.cases) else self.cases)]
        for case in cases:
            if not isinstance(case, tuple):
                raise LlamalabError(
                    f"A case is a tuple of arguments, such as (x,) for one, not {brief(case)}."
                )
        return cases

    def hidden(self) -> "Exercise":
        """The same exercise, on its hidden cases."""
        return replace(self, cases=self.hidden_cases, hidden_cases=(), mistakes={})


def _texts(values: Iterable[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _are_mistakes(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(callable, value)) and _texts(value.values())
