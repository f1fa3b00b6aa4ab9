"""The steps of a forward pass and what each reads, taken from a recording of it.

Nothing here knows a family, and no weight is read: the pass runs on shapes alone.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab.backends.contract import Step
from llamalab.backends.layout import Span, Store
from llamalab.backends.operations import Shape as Sizes
from llamalab.backends.recording import Call, Input, Placeholder, record
from llamalab.model.cache import cache_layout
from llamalab.model.config import Config
from llamalab.model.families import family_of, tensor_shapes
from llamalab.model.inputs import Inputs
from llamalab.model.model import Model
from llamalab.model.steps import Pass
from llamalab.model.weights import Weights, by_name
from llamalab.sizing.shapes import Shape, config_of

TOKENS, SEEN = 1009, 2003  # primes, so that these axes can be told from a model's own sizes
LETTERS = {TOKENS: "T", SEEN: "S"}

# The kinds of step, and their colours.
KINDS = {"matrix": "blue", "norm": "orange", "mixing": "green", "cache": "purple", "other": "grey"}
# Each operation's title and kind. One that is missing here is drawn under its own name.
LOOKS = {
    "embed": ("{weight}[{input}]", "matrix"),
    "matmul": ("× {weight}", "matrix"),
    "expert_matmul": ("× {weight}", "matrix"),
    "rmsnorm": ("RMSNorm", "norm"),
    "layernorm": ("LayerNorm", "norm"),
    "l2norm": ("L2 norm", "norm"),
    "attention_scores": ("QKᵀ, scaled and masked", "mixing"),
    "softmax": ("Softmax", "mixing"),
    "attention_mix": ("Weighted sum of V", "mixing"),
    "append": ("KV cache", "cache"),
    "convolve": ("Short convolution", "cache"),
    "delta_rule": ("Delta rule", "cache"),
    "rope": ("RoPE", "other"),
    "swiglu": ("SwiGLU", "other"),
    "gelu": ("GELU", "other"),
    "silu": ("SiLU", "other"),
    "scale": ("× {constant:.3g}", "other"),
    "columns": ("Slice", "other"),
    "top_k": ("Top {constant}", "other"),
    "expert_shares": ("Softmax of the chosen", "other"),
    "expert_mix": ("Weighted sum of the experts", "other"),
}
# What is written after the title of the step before, and gets no box: a bias is the one `add` of a weight.
SUFFIXES = {
    "add": " + bias",
    "scale": ", × {constant:.3g}",
    "window": ", window {constant:,}",
    "softcap": ", capped at {constant:g}",
}


class WeightSize(NamedTuple):
    name: str
    shape: Sizes


@dataclass(eq=False)
class Node:
    """One box: an operation, with the small ones that follow it."""

    op: str
    title: str
    kind: str
    shape: Sizes
    reads: list["Node"] = field(default_factory=list)
    name: str = ""  # in a trace
    state: str = ""  # the shape of a recurrent state that it rewrites
    chooser: "Node | None" = None  # the step that picks the experts that it runs in
    experts: int = 0  # out of so many

    @property
    def token_axis(self) -> int:
        return self.shape.index(TOKENS)


class Sublayer(NamedTuple):
    """What reads the residual stream at `start`, and is added to it at `end`."""

    start: Node
    nodes: list[Node]
    end: Node

    @property
    def title(self) -> str:
        titles = {
            "attention_scores": "Self-attention",
            "delta_rule": "Gated DeltaNet",
            "expert_matmul": "Mixture of experts",
        }
        return next((titles[node.op] for node in self.nodes if node.op in titles), "Feed-forward")


class Graph:
    """A whole forward pass. `nodes` are in the order in which they run."""

    def __init__(self, model: Model | Config | Shape) -> None:
        self.config, shapes = _described(model)
        self.nodes = _nodes(*_recorded(self.config, shapes))
        self.named = {node.name: node for node in self.nodes if node.name}

    def between(self, start: Node, end: Node) -> list[Node]:
        return self.nodes[self.nodes.index(start) + 1 : self.nodes.index(end)]

    def sublayers(self, block: int) -> list[Sublayer]:
        """Found by going back along the stream: it is the first thing that each addition reads."""
        start, end = self.named[f"blk.{block - 1}.out" if block else "embed"], self.named[f"blk.{block}.out"]
        found: list[Sublayer] = []
        while end is not start:
            if end.op != "add" or end.reads[0] not in (start, *self.between(start, end)):
                raise LlamalabError(
                    f"Block {block} cannot be drawn: it does not only add to a residual stream."
                )
            found.insert(0, Sublayer(end.reads[0], self.between(end.reads[0], end), end))
            end = end.reads[0]
        return found


def shape_text(shape: Sizes) -> str:
    return f"({', '.join(LETTERS.get(size, str(size)) for size in shape)})"


def _described(model: Model | Config | Shape) -> tuple[Config, dict[str, Sizes]]:
    if isinstance(model, Model):
        return model.config, {name: weight.shape for name, weight in by_name(model.weights).items()}
    if isinstance(model, Shape):
        return config_of(model), model.tensors()
    if isinstance(model, Config):
        return model, tensor_shapes(model, tied=False)
    raise LlamalabError(
        f"Expected a model from llamalab.load(), its config, or one of measure.SHAPES, not {brief(model)}."
    )


def _recorded(config: Config, shapes: dict[str, Sizes]) -> tuple[list[Call], dict[Any, tuple[str, Sizes]]]:
    """The calls of a pass, and the name and shape under which a trace has each result."""
    short = {name: name.split(".", 2)[-1] if name.startswith("blk.") else name for name in shapes}
    weights = Weights(
        {name: WeightSize(short[name].removesuffix(".weight"), shapes[name]) for name in shapes}
    )
    names: dict[Any, tuple[str, Sizes]] = {}

    def see(name: str, value: Placeholder) -> Placeholder:
        names[value.source] = name, value.shape
        return value

    def forward(ops: Any, inputs: dict[str, Any], cache: Any, hooks: Any) -> Placeholder:
        return family_of(config).forward(Pass(config, weights, ops, inputs, cache, see))

    zeros = np.zeros(TOKENS, np.int64)
    step = Step(Inputs(config)(zeros, zeros), (Span(None, 0, SEEN - TOKENS, TOKENS),))
    recording = record(forward, cache_layout(config), step)
    return recording.calls, names


def _nodes(calls: list[Call], names: dict[Any, tuple[str, Sizes]]) -> list[Node]:
    readers = Counter(arg.source for call in calls for arg in call.reads())
    makers: dict[Any, Node] = {}
    nodes: list[Node] = []
    for call in calls:
        name, shape = names.get(call.out.source, ("", call.out.shape))
        values = [arg for arg in call.reads() if arg.source in makers]
        only = makers[values[0].source] if len(values) == 1 else None
        if only and call.op == "columns" and not name:  # the arrow alone shows it
            makers[call.out.source], readers[call.out.source] = only, 0
            continue
        if only and call.op in SUFFIXES and not only.name and readers[values[0].source] == 1:
            node = only
            node.title += SUFFIXES[call.op].format(**_details(call))
        else:
            nodes.append(node := _node(call, [makers[value.source] for value in values]))
        node.name, node.shape, makers[call.out.source] = name, shape, node
    return nodes


def _node(call: Call, reads: list[Node]) -> Node:
    title, kind = LOOKS.get(call.op, (call.op.replace("_", " ").capitalize(), "other"))
    details = _details(call)
    node = Node(call.op, title.format(**details), kind, call.out.shape, list(dict.fromkeys(reads)))
    if call.op == "expert_matmul":
        node.chooser, node.experts = node.reads.pop(), call.args[1].shape[0]
    elif reads and all(read.chooser for read in reads):
        node.chooser = reads[0].chooser
    elif call.op == "multiply" and "input" in details:
        node.title = f"× {details['input']}"
    for arg in call.reads():
        if isinstance(arg.source, Store) and not arg.source.per_slot:
            node.state = shape_text(arg.shape)
    return node


def _details(call: Call) -> dict[str, Any]:
    """What a title may mention."""
    details: dict[str, Any] = {}
    for arg in reversed(call.args):
        if isinstance(arg, WeightSize):
            details["weight"] = arg.name
        elif not isinstance(arg, Placeholder):
            details["constant"] = arg
        elif isinstance(arg.source, Input):
            details["input"] = arg.source.name
    return details
