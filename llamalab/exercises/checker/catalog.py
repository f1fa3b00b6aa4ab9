"""Find an exercise by its name."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType

from llamalab._errors import LlamalabError, brief
from llamalab.course import lessons
from llamalab.course.exercise import Exercise

loaded: dict[str, Exercise] = {}  # a teacher's own, which come before any of the course's with the same name


def lesson_modules() -> Iterator[tuple[str, ModuleType]]:
    for module in pkgutil.iter_modules(lessons.__path__):
        if number := re.fullmatch(r"lesson(\d\d)", module.name):
            yield number[1], importlib.import_module(f"{lessons.__name__}.{module.name}")


def declared() -> Iterator[tuple[str, Exercise]]:
    """Each of the course's exercises, with its lesson's number."""
    return ((number, exercise) for number, module in lesson_modules() for exercise in module.EXERCISES)


def of_the_course(name: str) -> Exercise:
    names = [*loaded]
    for _, exercise in declared():
        if exercise.name == name:
            return exercise
        names.append(exercise.name)
    raise LlamalabError(
        f"There is no exercise {brief(name)}. A teacher's own come from `exercises.load`, so run that cell "
        f"first if there is one. There are: {', '.join(names)}."
    )


def find(name: str) -> Exercise:
    return loaded[name] if isinstance(name, str) and name in loaded else of_the_course(name)
