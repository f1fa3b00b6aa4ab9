"""Find an exercise by its name."""

import importlib
from collections.abc import Iterator

from llamalab._errors import LlamalabError, brief
from llamalab.course.exercise import Exercise
from llamalab.course.syllabus import LESSONS, Lesson

loaded: dict[str, Exercise] = {}  # a teacher's own, which come before any of the course's with the same name


def exercises_of(lesson: Lesson) -> list[Exercise]:
    return importlib.import_module(f"llamalab.course.lessons.lesson{lesson.number}").EXERCISES


def declared() -> Iterator[tuple[str, Exercise]]:
    """Each of the course's exercises, with its lesson's number."""
    return ((lesson.number, exercise) for lesson in LESSONS for exercise in exercises_of(lesson))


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
