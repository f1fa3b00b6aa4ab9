"""Refuse an answer that hands its exercise to a library."""

import struct
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Function


class Borrowed(LlamalabError):
    pass


def words_in(thing: Any, scope: dict[str, Any], seen: set[str]) -> Iterator[str]:
    """The names and strings in a function, and in the helpers and constants that it takes from `scope`."""
    if isinstance(thing, FunctionType) and thing.__globals__ is scope:
        yield from words_in(thing.__code__, scope, seen)
    elif isinstance(thing, CodeType):
        names = set(thing.co_names) - seen
        seen |= names
        yield from names
        for part in (*thing.co_consts, *map(scope.get, names)):
            yield from words_in(part, scope, seen)
    elif isinstance(thing, str | np.dtype | struct.Struct):
        yield thing.format if isinstance(thing, struct.Struct) else str(thing)


def refuse_borrowed(answer: Function, name: str) -> None:
    """Raise if the answer or its helpers use `name`, unless that is a function of the learner's own."""
    scope = getattr(answer, "__globals__", {})
    if name in words_in(answer, scope, set()) and getattr(scope.get(name), "__globals__", None) is not scope:
        raise Borrowed(f"{name} does the whole exercise for you. Write the steps yourself")
