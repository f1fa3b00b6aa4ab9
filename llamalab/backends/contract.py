"""What a model asks of a backend: a place for weights and caches, and two ways to run a forward pass."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from llamalab._memory import free_and_total, require_memory
from llamalab.backends.adjustments import Adjustment
from llamalab.backends.layout import Layout, Span, Stored
from llamalab.backends.operations import Ops, Value
from llamalab.backends.sampling import Sampler
from llamalab.backends.scores import Scores, kl_divergences, score_rows
from llamalab.backends.shared_pages import shared_pages
from llamalab.files.blocks import Array
from llamalab.files.tensor import Tensor

LAST_ROWS = "last_rows"  # an input that is there if only each sequence's last token needs logits


@dataclass(frozen=True)
class Step:
    """All that differs from one run of the forward pass to the next.

    A step is rows, one for each token. They are the first sequence's tokens, then the second's, and so on.
    """

    inputs: dict[str, Value]  # "ids", RoPE's table rows and so on, each with a row for each token
    spans: tuple[Span, ...]  # for each sequence

    @property
    def tokens(self) -> int:
        return sum(span.tokens for span in self.spans)

    @property
    def rows(self) -> list[slice]:
        """Each sequence's rows."""
        ends = accumulate((span.tokens for span in self.spans), initial=0)
        return [slice(*bounds) for bounds in pairwise(ends)]


class Breakpoints(NamedTuple):
    """Where a pass stops for a user's code. Twins that stop at the same places share their recordings."""

    replaced: frozenset[str] = frozenset()  # operations
    edited: frozenset[str] = frozenset()  # the names of values that the user's code changes
    kept: frozenset[str] = frozenset()  # and of those that it only looks at
    exact: bool = False  # True for a trace, which rounds no activations to gain speed


Watcher = Callable[[str, Value], Value]  # is shown a value and its name, and returns the value to go on with


def unwatched(name: str, value: Value) -> Value:
    return value


class Hooks(NamedTuple):
    """A user's code for one step. It is given a backend's values, and may return NumPy arrays."""

    breakpoints: Breakpoints = Breakpoints()
    replacements: Mapping[str, Callable[..., Value]] = MappingProxyType({})  # by operation
    see: Watcher = unwatched


NO_HOOKS = Hooks()
Stores = Sequence[Sequence[Value]]  # the cache, block by block
Forward = Callable[[Ops, dict[str, Value], Stores, Hooks], Value]  # from the step's inputs to the logits
# A runner's result may be overwritten when the same thread next runs anything.
Runner = Callable[[Step, Hooks], Value]


class Backend:
    """Runs one model and its twins. The defaults suit a backend whose values are NumPy arrays."""

    name: str
    ops: Ops  # each call is carried out at once, on one sequence, so that a caller can look at its result
    chunk = 256  # the most rows that a runner is given in a step
    memory = "host"  # where the weights and the caches are
    why_not_gpu = ""  # what made "auto" pass over the GPU

    def runner(self, forward: Forward, layout: Layout) -> Runner | None:
        """A faster way to run this forward pass than stepping through it, if there is one."""
        return None

    def pick(
        self, logits: Value, sampler: Sampler, draws: Sequence[float], adjustments: Sequence[Adjustment] = ()
    ) -> list[tuple[int, float]]:
        """For each draw, a token from that row of the logits: its id, and the model's probability for it.

        `logits` may also be a NumPy array. `adjustments` has one for each row, all with the same penalty.
        """
        rows = self.to_numpy(logits)
        if not adjustments:
            return [sampler.pick(row, draw) for row, draw in zip(rows, draws, strict=False)]
        return [
            sampler.pick(adjustment.masked(adjustment.penalised(row)), draw, own=row)
            for row, draw, adjustment in zip(rows, draws, adjustments, strict=False)
        ]

    def score(self, logits: Value, targets: np.ndarray) -> Scores:
        """For each row of the logits: the log-probability of that row's target, and the most likely token."""
        return score_rows(logits, targets)

    def kl_divergences(self, reference: Value, other: Value) -> np.ndarray:
        """KL(reference ‖ other), for each row of two models' logits in this backend's memory."""
        return kl_divergences(reference, other)

    # Values and weights

    def from_numpy(self, array: np.ndarray) -> Value:
        return array

    def to_numpy(self, value: Value) -> np.ndarray:
        return value.to_float32() if isinstance(value, Tensor) else value

    def keep(self, result: Value) -> Value:
        """A runner's result, in memory that no later pass will overwrite."""
        return result

    def place(self, weight: Tensor | Array) -> Value:
        """Make a matrix, or an array of norm weights or the like, ready for the operations."""
        return weight

    def describe(self, placed: Value) -> tuple[str, int]:
        """The type and the bytes of a weight, as `place` left it."""
        return getattr(placed, "type", "F32"), placed.nbytes

    # Caches

    def new_storage(self, nbytes: int) -> Value:
        # The system lends each page when it is first written. `np.zeros` would ask for pages of 2 MB, so
        # that one token, which writes to every head of every block, would take the whole cache at once.
        return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)

    def copy_storage(self, span: Span, layout: Layout) -> Value:
        """New storage that has the same state, and the same slots up to the span's end."""
        return _copied(span, layout, self.new_storage(layout.nbytes(span.context)))

    def storage_copier(self, span: Span, layout: Layout) -> Callable[[], Value]:
        """A function that gives what `copy_storage` does, for storage that will never change again."""
        pages = shared_pages(layout.nbytes(span.context))
        if pages:
            _copied(span, layout, pages.contents())

        def copy() -> Value:
            storage = pages.copy() if pages else None
            return self.copy_storage(span, layout) if storage is None else storage

        return copy

    def copy_state(self, target: Value, source: Value, layout: Layout) -> None:
        """Copy the recurrent state, which is the first part of any storage, from one to another."""
        target[: layout.state_bytes] = source[: layout.state_bytes]

    def clear_state(self, storage: Value, layout: Layout) -> None:
        storage[: layout.state_bytes] = 0

    def read(self, stored: Stored) -> Array:
        """A float32 copy, on the host."""
        return stored.view().astype(np.float32)

    def write(self, stored: Stored, array: Array) -> None:
        stored.view()[...] = array

    # The machine

    def free_memory(self) -> int:
        """The bytes of `memory` that can still be allocated."""
        return free_and_total()[0]

    def require_memory(self, nbytes: int, what: str, advice: str) -> None:
        """Refuse what cannot fit in `memory`."""
        require_memory(nbytes, what, advice)

    def bus_bytes(self, inputs: dict[str, np.ndarray]) -> tuple[int, int]:
        """The bytes that go to `memory` and back for a token of a reply, given that step's inputs."""
        return 0, 0

    def bandwidth(self) -> tuple[str, float]:
        """The name of the processor, and the bytes per second that it reads from its memory, measured now."""
        raise NotImplementedError


def _copied(span: Span, layout: Layout, storage: np.ndarray) -> np.ndarray:
    """Copy the state, and the slots up to the span's end, into storage of the same size."""
    twin = span._replace(storage=storage)
    for block in layout.blocks:
        for store in block:
            Stored(store, twin).view()[...] = Stored(store, span).view()
    return storage
