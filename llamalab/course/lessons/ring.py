"""Lesson 24's ring all-reduce, and the simulated devices that answers are run on."""

import inspect
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function

Program = Generator[np.ndarray, np.ndarray, None]  # one device's part in an all-reduce


def ring_all_reduce(chunks: np.ndarray, rank: int) -> "Program":
    devices = len(chunks)
    index = rank  # the chunk to send next
    for step in range(2 * (devices - 1)):
        received = yield chunks[index]
        index = (index - 1) % devices  # the previous device is one chunk behind
        if step < devices - 1:
            chunks[index] += received  # reduce-scatter
        else:
            chunks[index] = received  # all-gather


def _slipped_ring(slip: str, chunks: np.ndarray, rank: int) -> Program:
    devices = len(chunks)
    if slip == "copy":
        chunks = chunks.copy()
    steps = devices - 1 if slip == "half" else 2 * (devices - 1)
    if slip in ("too many", "goes on"):
        steps = 2 * devices
    adding = {"adds": steps, "replaces": 0, "too many": devices, "late": devices}.get(slip, devices - 1)
    index = 0 if slip == "no rank" else rank
    for step in range(steps):
        received = yield chunks[index]
        following = (index + (1 if slip == "backwards" else -1)) % devices
        changed = index if slip == "same index" else following
        chunks[changed] = chunks[changed] + received if step < adding else received
        index = following


def _one_index(chunks: np.ndarray, rank: int) -> Program:
    for step in range(2 * (len(chunks) - 1)):
        received = yield chunks[rank]
        chunks[rank] = chunks[rank] + received if step < len(chunks) - 1 else received


def _whole_arrays(chunks: np.ndarray, rank: int) -> Program:
    message = chunks.copy()
    for _ in range(len(chunks) - 1):
        message = yield message
        chunks += message


def _whole_arrays_twice(chunks: np.ndarray, rank: int) -> Program:
    yield from _whole_arrays(chunks, rank)
    for _ in range(len(chunks) - 1):
        yield chunks


def _run_ring(function: Function, arrays: np.ndarray, *, garble: bool = False) -> dict[str, Any]:
    """Run the devices in step. A link that garbles delivers NaN in place of every number."""
    arrays, devices = arrays.copy(), len(arrays)
    programs = [function(chunks, rank) for rank, chunks in enumerate(arrays)]
    if not inspect.isgenerator(programs[0]):
        raise LlamalabError("It must be a generator. Send each chunk with `received = yield chunk`")
    inbox: list[Any] = [None] * devices
    steps = largest = 0
    while steps < 50:
        outbox = []
        for program, received in zip(programs, inbox, strict=True):
            try:
                outbox.append(np.array(program.send(received), float))
            except StopIteration:
                continue
        if not outbox:
            break
        if len(outbox) < devices:
            raise LlamalabError("Every device must take the same number of steps")
        steps, largest = steps + 1, max(largest, *(message.size for message in outbox))
        inbox = [outbox[rank - 1] * (np.nan if garble else 1) for rank in range(devices)]
    return {"steps": steps, "numbers in a message": largest, "chunks": arrays}


def _reduced(function: Function, arrays: np.ndarray) -> dict[str, Any]:
    result = _run_ring(function, arrays)
    if len(arrays) > 1 and np.allclose(result["chunks"], arrays.sum(axis=0)):
        garbled = _run_ring(function, arrays, garble=True)["chunks"]
        if np.isclose(garbled, arrays.sum(axis=0)).any():
            raise LlamalabError("A device may learn about the others only from what it receives")
    return result | {"chunks": result["chunks"].tolist()}


def _ring_cases() -> Iterator[tuple[np.ndarray]]:
    yield (np.array([[1.0, 2, 3], [10, 20, 30], [100, 200, 300]])[..., None],)
    random = np.random.default_rng(24)
    for devices, chunk_size in [(2, 3), (4, 2), (5, 3), (8, 1), (1, 4)]:
        yield (random.standard_normal((devices, devices, chunk_size)),)


RING_ALL_REDUCE = Exercise(
    solution=ring_all_reduce,
    starter='''
def ring_all_reduce(chunks, rank):
    """One device's program. chunks: (devices, chunk_size), to be changed in place."""
    raise NotImplementedError
''',
    hints=[
        "Keep the index of the chunk to send next. It starts at `rank`.",
        "The previous device's index is one less than yours. So what you receive belongs at "
        "`(index - 1) % devices`, and that is the chunk that you send next.",
        "In the first `devices - 1` steps, add what you receive to that chunk. In the rest, replace it.",
    ],
    cases=_ring_cases,
    observe=_reduced,
    observed="ended with",
    mistakes={
        partial(_slipped_ring, slip): hint
        for slip, hint in {
            "half": (
                "After the reduce-scatter, each device has only one finished chunk. Go on to the all-gather."
            ),
            "too many": "Each half takes `devices - 1` steps, since a device has its own part already.",
            "goes on": "The sums were already finished after `2 * (devices - 1)` steps. Stop there.",
            "adds": (
                "In the all-gather, a chunk arrives as a finished sum. Replace yours with it, and do not add."
            ),
            "replaces": (
                "Numbers went round, but no sums. In the reduce-scatter, add what you receive. Then start "
                "the all-gather with your finished chunk, which is the one that you added to last."
            ),
            "backwards": "What you receive is from the previous device, so its index is one less than yours.",
            "same index": "You changed the chunk that you sent. What you receive belongs one index lower.",
            "no rank": "The devices must start with different chunks. Start with the one at `rank`.",
            "late": "You add for one step too many. Only the first `devices - 1` steps add.",
            "copy": "The chunks have not changed. Write into them, as in `chunks[index] += received`.",
        }.items()
    }
    | {
        _whole_arrays: "Send one chunk in each step. With whole arrays, the bytes grow with every device.",
        _whole_arrays_twice: "The sums are right, but each message is a whole array. Send only one chunk.",
        _one_index: "Your index never moves. What you receive belongs one index lower. Send that one next.",
    },
)
