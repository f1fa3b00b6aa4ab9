"""The table of operations: all that a forward pass may ask of a backend.

Each entry is a function of the operation's own arguments that gives the shape of its result, and refuses
shapes that do not fit. reference.py says what each one computes. A *value* is whatever a backend keeps an
array in: the forward pass only hands it to the next operation, or calls its `reshape`. Values are float32,
or int64 where they index something. No operation changes its inputs, but for one that `writes` to the cache.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from llamalab._errors import LlamalabError

Value = Any
Shape = tuple[int, ...]
Pairing = Literal["adjacent", "half"]


class Ops(Protocol):
    """Has a function for each name in `OPERATIONS`."""

    def __getattr__(self, name: str) -> Callable[..., Value]: ...


@dataclass(frozen=True)
class Operation:
    rule: Callable[..., Shape | None]  # None if the arguments do not fit together
    replaceable: bool = True  # by `with_ops`, which does not offer those that only move data
    dtype: type = np.float32  # of the result
    writes: str = ""  # the argument that is a part of the cache
    # An operation in which tokens meet works on one sequence at a time. These arguments have a row for each
    # token of the step, and are cut into the sequences' rows.
    by_sequence: tuple[str, ...] = ()
    ragged: bool = False  # its result's shape depends on the sequence's length, so results cannot be joined

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.rule).parameters)

    def is_ragged(self, has_ragged_argument: bool) -> bool:
        """Whether the sequences' results stay apart. Otherwise they are joined, with a row for each token."""
        return self.ragged or (has_ragged_argument and not self.by_sequence)

    def shape(self, *args: Value) -> Shape:
        if (shape := self.rule(*args)) is None:
            given = ", ".join(str(getattr(arg, "shape", arg)) for arg in args)
            raise LlamalabError(f"{self.rule.__name__} cannot take {given}. It needs {self.rule.__doc__}.")
        return shape


OPERATIONS: dict[str, Operation] = {}


def operation(**traits: Any) -> Callable[[Callable[..., Shape | None]], None]:
    def enter(rule: Callable[..., Shape | None]) -> None:
        OPERATIONS[rule.__name__] = Operation(rule, **traits)

    return enter


def _if(fits: bool, shape: Shape) -> Shape | None:
    return shape if fits else None


# Llama


@operation()
def embed(table: Value, ids: Value) -> Shape | None:
    """(vocabulary, dim), (tokens,) -> (tokens, dim)"""
    return _if(len(ids.shape) == 1, (ids.shape[0], table.shape[1]))


@operation()
def rmsnorm(x: Value, weight: Value, eps: float) -> Shape | None:
    """(..., n), (n,) -> (..., n)"""
    return _if(x.shape[-1:] == weight.shape, x.shape)


@operation()
def matmul(x: Value, weight: Value) -> Shape | None:
    """(tokens, inputs), (outputs, inputs) -> (tokens, outputs)"""
    return _if(x.shape[1:] == weight.shape[1:], (x.shape[0], weight.shape[0]))


@operation()
def add(x: Value, y: Value) -> Shape | None:
    """(..., n), and the same shape or a bias (n,) -> (..., n)"""
    return _if(y.shape in (x.shape, x.shape[-1:]), x.shape)


@operation()
def scale(x: Value, factor: float) -> Shape | None:
    """any shape -> the same"""
    return x.shape


@operation()
def rope(x: Value, cos: Value, sin: Value, pairing: Pairing) -> Shape | None:
    """(tokens, heads, head_size), (tokens, pairs), (tokens, pairs) -> (tokens, heads, head_size)"""
    fits = len(x.shape) == 3 and cos.shape == sin.shape and cos.shape[0] == x.shape[0]
    return _if(fits and 2 * cos.shape[1] <= x.shape[2], x.shape)


@operation(replaceable=False, writes="stored", by_sequence=("new",), ragged=True)
def append(stored: Value, new: Value) -> Shape | None:
    """the cache's (seen, kv_heads, head_size), and its last (tokens, kv_heads, head_size) -> the former"""
    return _if(new.shape[1:] == stored.shape[1:], stored.shape)


@operation(by_sequence=("q", "keys"), ragged=True)
def attention_scores(q: Value, keys: Value, scale: float) -> Shape | None:
    """(tokens, heads, head_size), (seen, kv_heads, head_size) -> (heads, tokens, seen)"""
    (tokens, heads, head_size), (seen, kv_heads, key_size) = q.shape, keys.shape
    return _if(head_size == key_size and heads % kv_heads == 0, (heads, tokens, seen))


@operation(ragged=True)
def window(scores: Value, size: int) -> Shape | None:
    """(heads, tokens, seen) -> (heads, tokens, seen)"""
    return _if(len(scores.shape) == 3 and size > 0, scores.shape)


@operation()
def softmax(scores: Value) -> Shape | None:
    """(..., n) -> (..., n)"""
    return scores.shape


@operation(by_sequence=("values",))
def attention_mix(weights: Value, values: Value) -> Shape | None:
    """(heads, tokens, seen), (seen, kv_heads, head_size) -> (tokens, heads, head_size)"""
    (heads, tokens, seen), (stored, kv_heads, head_size) = weights.shape, values.shape
    return _if(seen == stored and heads % kv_heads == 0, (tokens, heads, head_size))


@operation()
def swiglu(gate: Value, up: Value) -> Shape | None:
    """two of one shape -> the same"""
    return _if(gate.shape == up.shape, gate.shape)


@operation(replaceable=False)
def take_rows(x: Value, rows: Value) -> Shape | None:
    """(tokens, dim), (n,) -> (n, dim)"""
    return _if(len(x.shape) == 2, (rows.shape[0], x.shape[1]))


# Other families' norms, nonlinearities and gates


@operation()
def layernorm(x: Value, weight: Value, bias: Value, eps: float) -> Shape | None:
    """(..., n), (n,), (n,) -> (..., n)"""
    return _if(x.shape[-1:] == weight.shape == bias.shape, x.shape)


@operation()
def l2norm(x: Value, eps: float) -> Shape | None:
    """(..., n) -> (..., n)"""
    return x.shape


@operation()
def gelu(x: Value) -> Shape | None:
    """any shape -> the same"""
    return x.shape


@operation()
def silu(x: Value) -> Shape | None:
    """any shape -> the same"""
    return x.shape


@operation()
def sigmoid(x: Value) -> Shape | None:
    """any shape -> the same"""
    return x.shape


@operation()
def softcap(x: Value, cap: float) -> Shape | None:
    """any shape -> the same"""
    return x.shape


@operation()
def multiply(x: Value, y: Value) -> Shape | None:
    """(tokens, ...), and the same shape or one factor for each token, (tokens, 1, ...) -> (tokens, ...)"""
    return _if(y.shape in (x.shape, (x.shape[0], *[1] * len(x.shape[1:]))), x.shape)


@operation(replaceable=False)
def columns(x: Value, start: int, stop: int) -> Shape | None:
    """(..., n) -> (..., stop - start)"""
    return _if(0 <= start < stop <= x.shape[-1], (*x.shape[:-1], stop - start))


# A mixture of experts


@operation(dtype=np.int64)
def top_k(scores: Value, k: int) -> Shape | None:
    """(tokens, experts) -> (tokens, k)"""
    return _if(len(scores.shape) == 2 and 0 < k <= scores.shape[1], (scores.shape[0], k))


@operation()
def expert_shares(scores: Value, chosen: Value) -> Shape | None:
    """(tokens, experts), (tokens, k) -> (tokens, k)"""
    return _if(scores.shape[:-1] == chosen.shape[:-1], chosen.shape)


@operation()
def expert_matmul(x: Value, weights: Value, chosen: Value) -> Shape | None:
    """(tokens, 1 or k, inputs), (experts, outputs, inputs), (tokens, k) -> (tokens, k, outputs)"""
    (tokens, k), (_, outputs, inputs) = chosen.shape, weights.shape
    return _if(x.shape in ((tokens, 1, inputs), (tokens, k, inputs)), (tokens, k, outputs))


@operation()
def expert_mix(shares: Value, outputs: Value) -> Shape | None:
    """(tokens, k), (tokens, k, dim) -> (tokens, dim)"""
    return _if(shares.shape == outputs.shape[:-1], (shares.shape[0], outputs.shape[-1]))


# A gated DeltaNet


@operation(writes="past", by_sequence=("x",))
def convolve(x: Value, weight: Value, past: Value) -> Shape | None:
    """(tokens, channels), (channels, taps), the cache's (taps - 1, channels) -> (tokens, channels)"""
    channels, taps = weight.shape
    return _if(x.shape[1:] == (channels,) and past.shape == (taps - 1, channels), x.shape)


@operation()
def decay(x: Value, rate: Value) -> Shape | None:
    """(tokens, heads), (heads,) -> (tokens, heads)"""
    return _if(x.shape[1:] == rate.shape, x.shape)


@operation(writes="state", by_sequence=("q", "k", "v", "decay", "beta"))
def delta_rule(q: Value, k: Value, v: Value, decay: Value, beta: Value, state: Value) -> Shape | None:
    """two (tokens, key_heads, n), (tokens, heads, n), two (tokens, heads), a state (heads, n, n) -> as v"""
    tokens, heads, size = v.shape
    fits = q.shape == k.shape == (tokens, q.shape[1], size) and decay.shape == beta.shape == (tokens, heads)
    return _if(fits and state.shape == (heads, size, size), v.shape)


# Attention whole. No backend has this operation: a user supplies it, in place of ATTENTION_STEPS.


def attention(q: Value, keys: Value, values: Value, scale: float, window: int) -> Shape | None:
    """(tokens, heads, head_size), two (seen, kv_heads, head_size) -> (tokens, heads, head_size)"""
    return _if(keys.shape == values.shape and q.shape[2] == keys.shape[2], q.shape)


ATTENTION_STEPS = ("attention_scores", "window", "softmax", "attention_mix")
CALLABLE = OPERATIONS | {"attention": Operation(attention, by_sequence=("q", "keys", "values"))}
REPLACEABLE = tuple(name for name, entry in CALLABLE.items() if entry.replaceable)
