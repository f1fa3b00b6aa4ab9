"""The programs that a fast backend has made from recordings, kept for the steps to come."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

MOST_KEPT = 40
ALWAYS_KEPT = 3  # the newest, whatever their size


class Sized(Protocol):
    nbytes: int


P = TypeVar("P", bound=Sized)


class Programs(Generic[P]):
    """When they are too many or too large, those that were used longest ago are forgotten."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.kept: dict[Hashable, P] = {}  # the one that was used last comes last

    @contextmanager
    def borrow(self, key: Hashable, make: Callable[[], P], keep: bool = True) -> Iterator[P]:
        """A program works in its own memory, so it is taken out while it runs.

        Another thread, or an edit that calls the model, then finds none and makes its own.
        """
        found = self.kept.pop(key, None)
        program = found or make()
        try:
            yield program
        finally:
            if keep:
                self.kept[key] = program
            if keep and not found:
                self._forget_the_oldest()

    def _forget_the_oldest(self) -> None:
        nbytes = 0
        for age, (key, program) in enumerate(reversed(self.kept.copy().items())):
            nbytes += program.nbytes
            if age >= MOST_KEPT or (age >= ALWAYS_KEPT and nbytes > self.most_bytes):
                self.kept.pop(key, None)
