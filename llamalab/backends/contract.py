"""What the forward pass asks of a backend.

`Ops` lists the operations. A value is whatever the backend keeps an array in; the forward pass only
hands it to the next operation, or calls its `reshape(-1, ...)`. All values are float32, and no
operation changes its inputs, but for `append`, whose job it is.
"""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from llamalab._memory import require_memory
from llamalab.backends.sampling import Sampler
from llamalab.files.blocks import Array
from llamalab.files.tensor import Tensor

Value = Any
Pairing = Literal["adjacent", "half"]
KeysAndValues = Sequence[tuple[Value, Value]]  # for each block; each (kv_heads, context, head_size)


class Ops(Protocol):
    def embed(self, table: Value, ids: Value, /) -> Value:
        """(vocabulary, dim), (tokens,) -> (tokens, dim)"""

    def rmsnorm(self, x: Value, weight: Value, eps: float, /) -> Value:
        """(..., n), (n,) -> (..., n)"""

    def matmul(self, x: Value, weight: Value, /) -> Value:
        """(tokens, inputs), (outputs, inputs) -> (tokens, outputs)"""

    def add(self, x: Value, y: Value, /) -> Value:
        """(tokens, n), and (tokens, n) or a bias (n,) -> (tokens, n)"""

    def scale(self, x: Value, factor: float, /) -> Value:
        """(tokens, n) -> (tokens, n)"""

    def rope(self, x: Value, cos: Value, sin: Value, pairing: Pairing, /) -> Value:
        """(tokens, heads, head_size), (tokens, pairs), (tokens, pairs) -> (tokens, heads, head_size)"""

    def attention_scores(self, q: Value, keys: Value, scale: float, /) -> Value:
        """(tokens, heads, head_size), (seen, kv_heads, head_size) -> (heads, tokens, seen)"""

    def softmax(self, scores: Value, /) -> Value:
        """(heads, tokens, seen) -> (heads, tokens, seen)"""

    def attention_mix(self, weights: Value, values: Value, /) -> Value:
        """(heads, tokens, seen), (seen, kv_heads, head_size) -> (tokens, heads, head_size)"""

    def swiglu(self, gate: Value, up: Value, /) -> Value:
        """(tokens, ffn_dim), (tokens, ffn_dim) -> (tokens, ffn_dim)"""

    # These two only move data, so `with_ops` does not offer them.

    def append(self, stored: Value, new: Value, start: int, /) -> Value:
        """Write (tokens, kv_heads, head_size) from slot `start` on -> all (seen, kv_heads, head_size)"""

    def last_row(self, x: Value, /) -> Value:
        """(tokens, dim) -> (1, dim)"""


REPLACEABLE = (
    "embed", "rmsnorm", "matmul", "add", "scale", "rope", "attention_scores", "softmax", "attention_mix",
    "swiglu",
)  # fmt: skip


@dataclass(frozen=True)
class Step:
    """All that differs from one run of the forward pass to the next."""

    ids: Value  # (tokens,)
    cos: Value  # (tokens, pairs): the rows of the RoPE tables at these tokens' positions
    sin: Value
    start: int  # the cache slot of the first token
    last_only: bool  # logits for the last token alone


Forward = Callable[[Ops, Step, KeysAndValues], Value]


class Backend(ABC):
    """Runs one model. The defaults suit a backend whose values are NumPy arrays."""

    name: str
    ops: Ops  # each call is carried out at once, so that a caller can look at its result
    chunk = 256  # the most tokens that `run` is given at a time
    memory = "host"  # where the weights and the caches are
    why_not_gpu = ""  # what made "auto" pass over the GPU

    def require_memory(self, nbytes: int, what: str, advice: str) -> None:
        """Refuse what cannot fit in `memory`."""
        require_memory(nbytes, what, advice)

    def place(self, weight: Tensor | Array) -> Value:
        """Make a matrix, or a norm's or a bias's vector, ready for the operations. Called once for each."""
        return weight

    def describe(self, placed: Value) -> tuple[str, int]:
        """The type and the bytes of a weight, as `place` left it."""
        return getattr(placed, "type", "F32"), placed.nbytes

    def bus_bytes(self, pairs: int) -> tuple[int, int]:
        """The bytes that are copied to `memory` and back for each token of a reply."""
        return 0, 0

    def from_numpy(self, array: np.ndarray) -> Value:
        return array

    def to_numpy(self, value: Value) -> np.ndarray:
        return value.to_float32() if isinstance(value, Tensor) else value

    def new_storage(self, shape: tuple[int, ...]) -> Value:
        """Room for a KV cache: (blocks, 2, kv_heads, context, head_size)."""
        # The system lends each page when it is first written. `np.zeros` would ask for pages of 2 MB, so
        # that one token, which writes to every head of every block, would take the whole cache at once.
        pages = mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY)
        return np.frombuffer(pages, np.float32).reshape(shape)

    def copy_storage(self, storage: Value, used: int) -> Value:
        copy = self.new_storage(storage.shape)
        copy[..., :used, :] = storage[..., :used, :]
        return copy

    def keys_and_values(self, storage: Value) -> KeysAndValues:
        return [(storage[block, 0], storage[block, 1]) for block in range(storage.shape[0])]

    def step_through(self, forward: Forward, ops: Ops, step: Step, storage: Value) -> Value:
        """Run `forward` one operation at a time. `step` holds NumPy arrays."""
        ids, cos, sin = map(self.from_numpy, (step.ids, step.cos, step.sin))
        return forward(ops, Step(ids, cos, sin, step.start, step.last_only), self.keys_and_values(storage))

    @abstractmethod
    def run(self, forward: Forward, step: Step, storage: Value) -> Value:
        """The logits, by the fastest way. `forward` is the same function on every call."""

    def bandwidth(self) -> tuple[str, float]:
        """The name of the processor, and the bytes per second that it reads from its memory, measured now."""
        raise NotImplementedError

    def pick(self, logits: Value, sampler: Sampler, draw: float) -> tuple[int, float]:
        """Choose a token from logits (1, vocabulary): its id, and the model's probability for it."""
        return sampler.pick(self.to_numpy(logits)[0], draw)
