"""Kernel fusion: turn the recorded forward pass, some twenty calls to a Llama's block, into five.

A kernel costs microseconds however little it does, and a small operation takes far less than that. So each
large one takes in its small neighbours:

    project    RMSNorm, then q, k and v with their biases
    attention  the heads' RMSNorm, RoPE and the writing of the cache; then scores, softmax and mix
    project    the output projection, added to the residual stream
    project    RMSNorm, gate, up and SwiGLU
    project    down, added to the residual stream

With a LoRA, each "project" also adds the products with B, and one small call before it multiplies by A.

The way to find them is to start from a result and ask how it was made. A call is taken in only if its result
goes straight to the next, in the same shape, and nothing else reads it. Whatever does not fit is left as it
is, for a plain kernel. No model family is named here.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llamalab.backends.operations import Pairing, Value
from llamalab.backends.recording import CALLBACK, Call, Placeholder, Recording, fuse_attention

LARGEST_RANK = 64  # a larger adapter is left unfused, since in decoding few threads multiply by its B


class Projection(NamedTuple):
    """A call of "project". For each of up to three weights, it computes

    residual + factor * (rmsnorm(x) @ weight.T + low @ b.T + bias)
    """

    x: Value
    weights: tuple[Value, ...]
    chosen: Value = None  # the router's choice, if the weights are experts
    norm: Value = None
    eps: float = 0.0
    biases: tuple[Value, ...] | None = None
    gate: str = ""  # if the two weights are gate and up, the activation that combines their results
    factor: float = 1.0
    residual: Value = None
    other_outs: tuple[Value, ...] = ()  # where the results of the second and the third weight go
    lows: tuple[Value, ...] = ()  # if the weights have adapters, each one's `x @ A.T`
    bs: tuple[Value, ...] = ()  # and each one's B
    is_low_rank: bool = False  # whether the weights are themselves adapters' As

    @property
    def rank(self) -> int:
        return self.bs[0].shape[1] if self.bs else 0

    @property
    def is_plain(self) -> bool:
        """Whether nothing follows the bias."""
        return not self.gate and self.factor == 1 and self.residual is None

    def can_join(self, other: "Projection") -> bool:
        """Whether one launch can do both."""

        def traits(p: Projection) -> tuple[Any, ...]:
            return (
                p.x,
                p.chosen,
                id(p.norm),
                p.eps,
                p.weights[0].type,
                p.weights[0].shape[:-2],
                p.biases is None,
                p.rank,
                p.is_low_rank and p.weights[0].shape,
            )

        is_plain = self.is_plain and other.is_plain
        return is_plain and traits(self) == traits(other) and len(self.weights + other.weights) <= 3

    def join(self, other: "Projection", **changes: Any) -> "Projection":
        biases = self.biases and other.biases and self.biases + other.biases
        weights, lows, bs = self.weights + other.weights, self.lows + other.lows, self.bs + other.bs
        return self._replace(weights=weights, biases=biases, lows=lows, bs=bs, **changes)


class Prepared(NamedTuple):
    """Queries or keys: `rope(rmsnorm(x))`, where either may be missing."""

    x: Value
    norm: Value = None
    eps: float = 0.0
    cos: Value = None
    sin: Value = None
    pairing: Pairing = "adjacent"


def fuse(recording: Recording) -> Recording:
    """Each call takes in what it can. Those then have no reader, and `Recording` drops them."""
    recording = fuse_attention(recording)
    fused = Recording([_fused(call, recording) for call in recording.calls], recording.result)
    return Recording(list(_join_neighbours(_low_ranks_first(fused.calls))), fused.result)


def _fused(call: Call, flow: Recording) -> Call:
    if call.op == "attention":
        q, k, *others = call.args
        return call._replace(args=(*_prepared(q, flow), *_prepared(k, flow), *others))
    projection = _projection(call, flow)
    return Call("project", projection, call.out) if projection else call


def _prepared(x: Value, flow: Recording) -> Prepared:
    """The queries and the keys are each looked at on their own, so they need not have come the same way."""
    turning: list[Any] = []
    if rope := flow.absorbable(x, "rope"):
        x, *turning = rope.args
    norm = flow.absorbable(x, "rmsnorm")
    x, weight, eps = norm.args if norm else (x, None, 0.0)
    return Prepared(x, weight, float(eps), *turning)


def _beneath(value: Value, flow: Recording) -> Projection | None:
    """The projection that makes `value`, if its one reader may take that in."""
    call = flow.makers.get(value.source) if isinstance(value, Placeholder) else None
    return _projection(call, flow) if call and flow.absorbable(value, call.op) else None


def _projection(call: Call, flow: Recording) -> Projection | None:
    """What `call` comes to, if a matmul lies beneath it. The steps must be in the epilogue's order."""
    if call.op == "matmul":
        # A matmul can apply RMSNorm for next to nothing, so each of the norm's readers does, on its own.
        norm = flow.maker(call.args[0], "rmsnorm")
        x, weight, eps = norm.args if norm else (call.args[0], None, 0.0)
        return Projection(x, (call.args[1],), norm=weight, eps=float(eps))
    if call.op == "expert_matmul":
        return Projection(call.args[0], (call.args[1],), chosen=call.args[2])
    if call.op == "swiglu":
        return _gated("silu", call.args[0], call.args[1], flow)
    if call.op == "multiply" and call.args[0].shape == call.args[1].shape:
        gelu = flow.absorbable(call.args[0], "gelu")
        return gelu and _gated("gelu", gelu.args[0], call.args[1], flow)
    if call.op == "scale" and (inner := _beneath(call.args[0], flow)):
        return (
            inner._replace(factor=float(call.args[1])) if inner.factor == 1 and not inner.residual else None
        )
    return _added(call.args[0], call.args[1], flow) if call.op == "add" else None


def _gated(activation: str, gate: Value, up: Value, flow: Recording) -> Projection | None:
    first, second = _beneath(gate, flow), _beneath(up, flow)
    return first.join(second, gate=activation) if first and second and first.can_join(second) else None


def _added(x: Value, y: Value, flow: Recording) -> Projection | None:
    if not isinstance(y, Placeholder):
        inner = _beneath(x, flow)
        is_bare = inner and inner.is_plain and not inner.biases
        return inner._replace(biases=(y,)) if inner and is_bare and len(y.shape) == 1 else None
    if adapted := _adapted(x, y, flow):
        return adapted
    for residual, value in ((x, y), (y, x)) if x.shape == y.shape else ():
        if (inner := _beneath(value, flow)) and not inner.residual:
            return inner._replace(residual=residual)
    return None


def _adapted(x: Value, y: Value, flow: Recording) -> Projection | None:
    """`x + y`, if `x` is a bare projection, and `y` is `input @ A.T @ B.T` for that projection's input."""
    base, by_b = flow.absorbable(x, "matmul"), flow.absorbable(y, "matmul")
    by_a = by_b and flow.absorbable(by_b.args[0], "matmul")
    if not (base and by_b and by_a) or by_a.args[0] != base.args[0] or x.shape != y.shape:
        return None
    low, b = by_b.args
    is_small = len(low.shape) == 2 and low.shape[1] <= LARGEST_RANK
    inner = _projection(base, flow)
    return inner._replace(lows=(low,), bs=(b,)) if inner and is_small else None


def _low_ranks_first(calls: list[Call]) -> list[Call]:
    """Mark the products with adapters' As, and move each up to the first that has the same input.

    The As of q, k and v are then neighbours that can be joined, and so are q, k and v themselves.
    """
    lows = {low.source for call in calls if isinstance(call.args, Projection) for low in call.args.lows}
    runs: dict[Any, list[Call]] = {}
    for index, call in enumerate(calls):
        if call.out.source in lows and isinstance(call.args, Projection):
            marked = call._replace(args=call.args._replace(is_low_rank=True))
            runs.setdefault(call.args.x, []).append(marked)
        else:
            runs[index] = [call]
    return [call for run in runs.values() for call in run]


def _join_neighbours(calls: list[Call]) -> Iterator[Call]:
    """Make q, k and v one call. A call has one result, so a "room" call sets memory aside for the others."""
    held = None
    for call in calls:
        before, after = held and held.args, call.args
        if (
            held
            and isinstance(before, Projection)
            and isinstance(after, Projection)
            and before.can_join(after)
        ):
            yield Call("room", (), call.out)
            held = held._replace(args=before.join(after, other_outs=(*before.other_outs, call.out)))
        else:
            yield from [held] if held else []
            held = call
    yield from [held] if held else []


def routing_values(recording: Recording) -> set[Any]:
    """The sources of the scores by which routers choose experts, before and after any edit."""
    sources: set[Any] = set()
    for call in reversed(recording.calls):
        if call.out.dtype.kind == "i" or (call.op == CALLBACK and call.out.source in sources):
            sources.update(arg.source for arg in call.reads())
    return sources
