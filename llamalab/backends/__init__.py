"""The operations' contract, and the backends that supply the operations."""

from llamalab._errors import one_of
from llamalab.backends.contract import Backend
from llamalab.backends.reference import NumpyBackend

NAMES = ("auto", "numpy")


def create(name: str) -> Backend:
    """A backend for one model. "auto" is the fastest that works here."""
    one_of("backend", name, NAMES)
    return NumpyBackend()
