"""The operations' contract, and the backends that supply the operations."""

from llamalab._errors import one_of
from llamalab.backends.contract import Backend
from llamalab.backends.reference import NumpyBackend

NAMES = ("auto", "numpy", "numba")


def create(name: str) -> Backend:
    """A backend for one model. "auto" is the fastest that works here."""
    one_of("backend", name, NAMES)
    if name != "numpy":
        from llamalab.backends.cpu.backend import NumbaBackend

        return NumbaBackend()
    return NumpyBackend()
