"""The error and the warning that a user's input can cause, and the checks that raise them."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any


class LlamalabError(Exception):
    """The base of every error that a user's input can cause."""


class LlamalabWarning(UserWarning):
    """The work went ahead, but not quite as asked."""


def warn(message: str) -> None:
    warnings.warn(message, LlamalabWarning, stacklevel=2)


@contextmanager
def about(file: str) -> Iterator[None]:
    """Put the file's name on an error from code that does not know it."""
    try:
        yield
    except LlamalabError as error:
        if file in str(error):
            raise
        raise LlamalabError(f"{file}: {error}") from None


def brief(value: object, limit: int = 80) -> str:
    """`repr(value)`, cut short: a file decides how long its values are."""
    text = repr(value[:limit] if isinstance(value, str | list) else value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise LlamalabError(f"{name} must be a whole number of at least {least}, not {brief(value)}.")
    return int(value)


def number(
    name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf, most: float = math.inf
) -> float:
    real: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if above < real < 1e300 and least <= real <= most:
        return float(real)
    bounds = {"above": above, "at least": least, "at most": most}
    wanted = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
    raise LlamalabError(f"{name} must be a number{', ' if wanted else ''}{wanted}, not {brief(value)}.")


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise LlamalabError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}.")
    return value


def as_path(value: Any) -> Path:
    try:
        path = Path(value).expanduser()
    except (TypeError, RuntimeError):
        raise LlamalabError(f"Expected the path of a file, not {brief(value)}.") from None
    if "\0" in str(path):
        raise LlamalabError(f"{brief(value)} is not a path.")
    return path
