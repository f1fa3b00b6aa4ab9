"""Read a teacher's Python file, and refuse an exercise that could not be marked fairly."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

import numpy as np

from llamalab._errors import LlamalabError, about, as_path, brief
from llamalab.course.exercise import Exercise
from llamalab.exercises.checker.catalog import of_the_course
from llamalab.exercises.checker.judging import alike, judge, outcomes

MODULE = "_homework"


@dataclass(frozen=True)
class Homework:
    path: Path
    source: str
    module: ModuleType
    entries: list[Exercise | str]  # a string names one of the course's

    @property
    def own(self) -> list[Exercise]:
        return [entry for entry in self.entries if isinstance(entry, Exercise)]

    @property
    def names(self) -> list[str]:
        return [entry if isinstance(entry, str) else entry.name for entry in self.entries]


def read(file: str | Path) -> Homework:
    """The exercises are those in the file's list `EXERCISES`, or else all that it declares."""
    path = as_path(file)
    if path.suffix.lower() != ".py" or not path.is_file():
        raise LlamalabError(f"{path} is not a .py file. Give the one in which you declare the exercises.")
    module = sys.modules[MODULE] = ModuleType(MODULE)  # dataclasses look for their module there
    module.__file__ = str(path.absolute())
    with teachers_code(path):
        source = decode_source(path.read_bytes())
        exec(compile(source, str(path), "exec"), vars(module))
        declared = {id(value): value for value in vars(module).values() if isinstance(value, Exercise)}
        entries = getattr(module, "EXERCISES", list(declared.values()))
        if not isinstance(entries, list | tuple) or not entries:
            raise LlamalabError(
                "It has no exercises. List them, as in EXERCISES = [Exercise(...), 'softmax']."
            )
        for entry in entries:
            if isinstance(entry, Exercise):
                with about(f"Exercise {entry.name!r}"):
                    _try_cases(entry)
                    _try_starter(entry)
            elif isinstance(entry, str):
                of_the_course(entry)
            else:
                raise LlamalabError(
                    f"EXERCISES holds {brief(entry)}, which is no Exercise and no name of one."
                )
        homework = Homework(path, source, module, list(entries))
        name, count = Counter(homework.names).most_common(1)[0]
        if count > 1:
            raise LlamalabError(f"{count} exercises are called {name!r}. Give each solution its own name.")
    return homework


@contextmanager
def teachers_code(path: Path) -> Iterator[None]:
    """Give any error the file's name and line. What the file prints must not get into the grades."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = error if isinstance(error, LlamalabError) else f"{type(error).__name__}: {error}"
        raise LlamalabError(f"{path}{lines[-1] if lines else ''}: {cause}") from None


def _try_cases(exercise: Exercise) -> None:
    for kind, part in {"case": exercise, "hidden case": exercise.hidden()}.items():
        first, again = outcomes(part, part.solution), outcomes(part, part.solution)
        if part is exercise and not first:
            raise LlamalabError("It has no cases, so every answer would pass.")
        for number, (one, other) in enumerate(zip(first, again, strict=True), 1):
            if one.error:
                raise LlamalabError(f"On {kind} {number}, the solution raises {brief(one.error, 200)}.")
            if not alike(part, one, other):
                raise LlamalabError(
                    f"On {kind} {number}, the solution gives {brief(one.value)}, and then something unequal. "
                    "Seed anything random inside the function that draws it. If a result cannot be compared, "
                    "as a generator cannot, give an `observe` that turns it into numbers, text or lists."
                )
        if first and part is exercise and all(outcome.value is None for outcome in first):
            raise LlamalabError(
                "The solution returns nothing. If it works in place, have `observe` return the array."
            )


def _try_starter(exercise: Exercise) -> None:
    namespace = {"np": np}
    try:
        exec(exercise.starter, namespace)
    except Exception as error:
        raise LlamalabError(
            f"Its starter must run given only `np`, and raises {brief(error, 200)}."
        ) from None
    if not callable(start := namespace.get(exercise.name)):
        raise LlamalabError(f"Its starter must define a function called {exercise.name}.")
    if judge(exercise, start)[0] == "passed":
        raise LlamalabError("Its starter already passes. End it with `raise NotImplementedError`.")
