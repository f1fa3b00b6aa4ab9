"""One program for steps of many sizes: it has room for so many rows, and a smaller step leaves some unused.

That is right only if the recorded pass keeps its rows apart, so that what lies in an unused row, or in
another sequence's, reaches no other. Every family's does. An edited one might not, and so it is checked.
"""

from functools import cache
from typing import Any

import numpy as np

from llamalab.backends.contract import LAST_ROWS, Step
from llamalab.backends.cuda.availability import is_simulated
from llamalab.backends.layout import Span, Store
from llamalab.backends.recording import CALLBACK, Call, Input, Placeholder, Recording

# The sizes that programs come in.
CAPACITIES: tuple[int, ...] = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
if is_simulated():  # which takes long over each unused row
    CAPACITIES = tuple(2**n for n in range(10))
TOKENS, SEQUENCES = range(2)  # what a value has rows for
STORES = {"attention": (3, 4), "convolve": (2,), "delta_rule": (5,)}  # the arguments that are in the cache


@cache
def capacity(rows: int) -> int:
    return next((room for room in CAPACITIES if room >= rows), rows)


def padded(step: Step, tokens: int, sequences: int) -> Step:
    """A step of that size to record, with the same inputs."""
    inputs = {
        name: np.zeros((sequences if name == LAST_ROWS else tokens, *array.shape[1:]), array.dtype)
        for name, array in step.inputs.items()
    }
    return Step(inputs, (Span(None, tokens, 0, tokens),))


def row_kinds(recording: Recording, step: Step, capacities: tuple[int, int]) -> dict[Any, int] | None:
    """TOKENS or SEQUENCES, for each value's source. None if some call might mix rows."""
    kinds: dict[Any, int] = {Input(name): SEQUENCES if name == LAST_ROWS else TOKENS for name in step.inputs}

    def kind_of(value: Placeholder, is_cut: bool = True) -> int | None:
        """A reshape may cut each row into several, but not join rows, or lay them along the last axis."""
        kind, is_list = kinds.get(value.source), len(value.shape) == 1 and value.dtype.kind == "f"
        if kind is None or is_list or value.shape[0] % capacities[kind]:
            return None
        return kind if is_cut or value.shape[0] == capacities[kind] else None

    def kind_of_callback(call: Call) -> int | None:
        """A callback is given only the rows in use. It looks up caches and ragged values by sequence."""
        given = list(call.reads())
        values = [value for value in given if not value.ragged and not isinstance(value.source, Store)]
        by_sequence = len(values) < len(given)
        found = {kind_of(value, is_cut=not by_sequence) for value in values}
        found |= {TOKENS} if by_sequence else set()
        return found.pop() if len(found) == 1 else None

    def kind_made(call: Call) -> int | None:
        if call.op == CALLBACK:
            return kind_of_callback(call)
        stores = STORES.get(call.op, ())
        values = [a for i, a in enumerate(call.args) if isinstance(a, Placeholder) and i not in stores]
        if not all(isinstance(getattr(call.args[i], "source", None), Store) for i in stores):
            return None
        if call.op == "take_rows":
            is_last_rows = [value.source for value in values[1:]] == [Input(LAST_ROWS)]
            return SEQUENCES if is_last_rows and kind_of(values[0], is_cut=False) == TOKENS else None
        found = {kind_of(value, is_cut=not stores) for value in values} | ({TOKENS} if stores else set())
        return found.pop() if len(found) == 1 else None

    for call in recording.calls:
        if (kind := kind_made(call)) is None:
            return None
        kinds[call.out.source] = kind
    return None if kind_of(recording.result) is None else kinds
