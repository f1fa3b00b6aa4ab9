"""Refuse an answer that hands its exercise to a library."""

from llamalab._errors import LlamalabError
from llamalab.exercises.checker.exercise import Function
from llamalab.exercises.lessons.lesson09 import _words


class Borrowed(LlamalabError):
    pass


def refuse_borrowed(answer: Function, name: str) -> None:
    """Raise if the answer or its helpers use `name`, unless that is a function of the learner's own."""
    scope = getattr(answer, "__globals__", {})
    if name in _words(answer, scope, set()) and getattr(scope.get(name), "__globals__", None) is not scope:
        raise Borrowed(f"{name} does the whole exercise for you. Write the steps yourself")
