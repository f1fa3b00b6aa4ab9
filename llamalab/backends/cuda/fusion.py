"""Turn the recorded forward pass, some twenty calls to a block, into six.

A kernel costs microseconds however little it does, and a small operation takes far less than that. So each
large one takes in its small neighbours:

    linear     RMSNorm, then q, k and v with their biases
    rotate     the heads' RMSNorm, RoPE, and the writing of keys and values into the cache
    attend     scores, softmax and mix
    linear     the output projection, added to the residual stream
    linear     RMSNorm, gate, up and SwiGLU
    linear     down, added to the residual stream

The way to find them is to start from a result and ask how it was made. No model family is named here.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llamalab.backends.contract import Value
from llamalab.backends.recording import Call, Placeholder, fuse_attention

Makers = dict[Any, Call]  # the call that made each value, by the value's source


class Linear(NamedTuple):
    """`residual + factor * (rmsnorm(x) @ weight.T + bias)`, for up to three weights."""

    x: Value
    weights: tuple[Value, ...]
    norm: Value = None
    eps: float = 0.0
    biases: tuple[Value, ...] | None = None
    gated: bool = False  # the two weights are gate and up, with SwiGLU after their biases
    factor: float = 1.0
    residual: Value = None
    second_out: Value = None  # where the results of the other weights go
    third_out: Value = None

    def can_join(self, other: "Linear") -> bool:
        """Whether one launch can do both."""

        def traits(linear: Linear) -> tuple[Any, ...]:
            return linear.x, id(linear.norm), linear.eps, linear.weights[0].type, linear.biases is None

        is_plain = all(not n.gated and n.factor == 1 and n.residual is None for n in (self, other))
        return is_plain and traits(self) == traits(other) and len(self.weights + other.weights) <= 3

    def join(self, other: "Linear", **changes: Any) -> "Linear":
        biases = self.biases and other.biases and self.biases + other.biases
        return self._replace(weights=self.weights + other.weights, biases=biases, **changes)


def fuse(calls: list[Call]) -> list[Call]:
    calls = fuse_attention(calls)
    makers = {call.out.source: call for call in calls}
    fused: list[Call] = []
    for call in calls:
        if call.op == "attention":
            fused += _attention(call, makers, spare_source=-1 - len(fused))
        elif linear := _linear(call.out, makers):
            fused.append(Call("linear", linear, call.out))
        elif call.op != "append":  # `rotate` does it
            fused.append(call)
    return list(_join_neighbours(_without_unread(fused)))


def _arguments(value: Placeholder, op: str, makers: Makers) -> Any:
    """The arguments of the `op` that made `value`, or None if something else did."""
    call = makers[value.source]
    return call.args if call.op == op else None


def _linear(value: Placeholder, makers: Makers) -> Linear | None:
    """Peel the operations off `value`, last first, to see whether a matmul lies beneath."""
    residual, factor = None, 1.0
    if (added := _arguments(value, "add", makers)) and isinstance(added[1], Placeholder):
        residual, value = added
    if scaled := _arguments(value, "scale", makers):
        value, factor = scaled
    if gated := _arguments(value, "swiglu", makers):
        gate, up = (_projection(part, makers) for part in gated)
        linear = gate.join(up, gated=True) if gate and up and gate.can_join(up) else None
    else:
        linear = _projection(value, makers)
    return linear and linear._replace(factor=float(factor), residual=residual)


def _projection(value: Placeholder, makers: Makers) -> Linear | None:
    biases = None
    if (added := _arguments(value, "add", makers)) and not isinstance(added[1], Placeholder):
        value, biases = added[0], (added[1],)
    if not (multiplied := _arguments(value, "matmul", makers)):
        return None
    x, weight = multiplied
    x, norm, eps = _arguments(x, "rmsnorm", makers) or (x, None, 0.0)
    return Linear(x, (weight,), norm, float(eps), biases)


def _attention(call: Call, makers: Makers, spare_source: int) -> list[Call]:
    q, keys, values, scale = call.args
    (keys, k, _), (values, v, _) = _arguments(keys, "append", makers), _arguments(values, "append", makers)
    no_pairs = Placeholder("cos", (q.shape[0], 0))
    q, cos, sin, pairing = _arguments(q, "rope", makers) or (q, no_pairs, no_pairs, "adjacent")
    k = (_arguments(k, "rope", makers) or (k,))[0]
    q, q_norm, eps = _arguments(q, "rmsnorm", makers) or (q, None, 0.0)
    k, k_norm, _ = _arguments(k, "rmsnorm", makers) or (k, None, 0.0)
    turned = Placeholder(spare_source, q.shape)
    return [
        Call("rotate", (q, k, v, q_norm, k_norm, eps, cos, sin, pairing, keys, values), turned),
        Call("attend", (turned, keys, values, scale), call.out),
    ]


def _without_unread(calls: list[Call]) -> list[Call]:
    """Drop the calls that others have taken in: nothing reads their results any more."""
    wanted, kept = {calls[-1].out.source}, []
    for call in reversed(calls):
        if call.out.source in wanted:
            wanted |= {arg.source for arg in call.args if isinstance(arg, Placeholder)}
            kept.append(call)
    return kept[::-1]


def _join_neighbours(calls: list[Call]) -> Iterator[Call]:
    """Make q, k and v one call. A call has one result, so a "room" call sets memory aside for the others."""
    held = calls[0]
    for call in calls[1:]:
        if isinstance(held.args, Linear) and isinstance(call.args, Linear) and held.args.can_join(call.args):
            yield Call("room", (), call.out)
            place = "second_out" if held.args.second_out is None else "third_out"
            held = held._replace(args=held.args.join(call.args, **{place: call.out}))
        else:
            yield held
            held = call
    yield held
