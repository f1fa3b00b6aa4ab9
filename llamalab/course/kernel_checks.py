"""How a kernel is tried for an exercise: is it safe, do its threads share the work, and what does it give?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llamalab.course.exercise import Function
from llamalab.kernel_runner import launching
from llamalab.kernel_runner.compilable import refuse_uncompilable
from llamalab.kernel_runner.effort import Effort
from llamalab.kernel_runner.errors import (
    BarrierMissed,
    DataRace,
    NotCoalesced,
    OutOfBounds,
    WorkNotShared,
)

Inputs = Sequence[np.ndarray]
EXCESSES = (  # for each field of Effort
    (WorkNotShared, "one thread goes through {} numbers of one array"),
    (WorkNotShared, "one thread goes through {} numbers of shared memory"),
    (WorkNotShared, "the threads take {} turns, one after another"),
    (NotCoalesced, "one load of a warp fetches {} sectors"),
)
_known: dict[Any, np.ndarray | Exception] = {}


def result(
    kernel: Function, blocks: int, threads: int, inputs: Inputs, shape: Any, most: Effort
) -> np.ndarray:
    """What a kernel leaves in `out`, its last argument, if no thread does more than `most`."""
    if not str(getattr(kernel, "__module__", "")).startswith("llamalab.course.lessons."):
        return _tried(kernel, blocks, threads, inputs, shape, most)
    # The solutions and the usual mistakes are run beside every wrong answer, so their results are kept.
    if (key := (kernel, *(array.tobytes() for array in inputs))) not in _known:
        try:
            _known[key] = _tried(kernel, blocks, threads, inputs, shape, most)
        except (OutOfBounds, DataRace, BarrierMissed, WorkNotShared, NotCoalesced) as error:
            _known[key] = error
    if isinstance(known := _known[key], Exception):
        raise known
    return known


def _tried(
    kernel: Function, blocks: int, threads: int, inputs: Inputs, shape: Any, most: Effort
) -> np.ndarray:
    """The simulator goes first, even beside a GPU: only it sees faults, and which thread did what."""
    untouched = [array.copy() for array in inputs]
    out = np.full(shape, np.nan, np.float32)
    work = launching.counted_launch(kernel, blocks, threads, (*inputs, out), simulate=True)
    refuse_uncompilable(kernel)
    for done, allowed, (error, words) in zip(work, most, EXCESSES, strict=True):
        if allowed and done > allowed:
            raise error(f"{words.format(done)}, and the limit here is {allowed}")
    if launching.has_gpu() and not np.isnan(out).any():  # unwritten memory is NaN there, and often 0 on a GPU
        out = np.full(shape, np.nan, np.float32)
        launching.launch(kernel, blocks, threads, *untouched, out)
    return out
