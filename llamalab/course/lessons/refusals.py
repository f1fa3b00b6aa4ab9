"""Checks that several lessons share, for answers whose numbers are right but which would harm a caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab.course.exercise import Description, Function

STILL_NEEDED = (
    "That belongs to the caller, who may use it again or compare it with the reference. "
    "Make a new array or list: `a = a + b` does, but `a += b` and `a[rows] = b` change the old one"
)
FREE_SLOTS = (
    "Those slots are free. Write only the new rows, or each token will cost as much as writing "
    "the whole cache, however short the text is"
)


class ChangedArgument(LlamalabError):
    pass


@contextmanager
def unchanged(arguments: dict[str, Any], why: str = STILL_NEEDED) -> Iterator[None]:
    """Refuse an answer that changes one of these, which are given by name.

    The checker itself watches the arguments of a case. This is for those that an `observe` makes.
    """
    before = _contents(arguments)
    yield
    for name, argument in arguments.items():
        if _contents(argument) != before[name]:
            raise ChangedArgument(f"It changed `{name}`. {why}")


def _contents(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_contents(item) for item in value]
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


class UnusedPart(LlamalabError):
    pass


@contextmanager
def must_call(my: Any, name: str, purpose: str, times: int = 1) -> Iterator[None]:
    """Refuse an answer that does not call this part of `my`, since the learner may replace the part."""
    with patch.object(my, name, wraps=getattr(my, name)) as part:
        yield
    if part.call_count < times:
        raise UnusedPart(f"It must call `my.{name}` {purpose}")


def as_an_array(function: Function, *arguments: Any) -> Any:
    """A list of the right rows would compare as equal, but the lesson's later cells cannot use one."""
    result = function(*arguments)
    return Description("a list, and not one array") if isinstance(result, list) else result


class WiderFloats(LlamalabError):
    pass


def refuse_float64(result: Any) -> None:
    """The numbers are right, but every later product would convert its weights to F64."""
    if getattr(result, "dtype", None) == np.float64:
        raise WiderFloats(
            "It returns F64, which makes the rest of the pass several times slower. "
            "`np.zeros(shape)` is F64, but `np.zeros_like` keeps the type of its argument"
        )


def as_a_mask(function: Function, *arguments: Any) -> Any:
    """The numbers 0 and 1 compare as equal to booleans, but they would index an array quite differently."""
    answer = function(*arguments)
    if answer is None or np.asarray(answer).dtype == bool:
        return answer
    return Description(f"values that are not booleans: `{brief(np.asarray(answer).tolist(), 120)}`")
