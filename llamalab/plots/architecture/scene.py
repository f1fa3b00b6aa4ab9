"""Where everything in a model's diagram goes, as plain data in ems, for matplotlib and the browser."""

from dataclasses import dataclass, field
from typing import NamedTuple

from llamalab.drawing.sketch import SMALL, Point
from llamalab.plots.architecture.graph import KINDS, Graph, Node, Sublayer, shape_text
from llamalab.plots.architecture.lanes import Lanes, arrange

BOX, ROW = 2.9, 4.2  # a box's height, and from one row to the next
GAP, MARGIN, HEADING = 0.8, 0.5, 2.4  # between boxes; inside a panel; above a panel's first box
SUM = 1.8  # across the circle of an addition
CODE, BOLD = 0.61 * SMALL, 0.66  # the width of a letter
LEGEND = {"matrix": "matrix", "norm": "norm", "mixing": "tokens meet", "cache": "kept between passes"}


class Rectangle(NamedTuple):
    """A rounded rectangle. Its `role` is "step", "sum", "stream", "panel", "frame" or "swatch"."""

    role: str
    x: float
    y: float
    width: float
    height: float
    color: str
    title: str = ""
    caption: str = ""
    name: str = ""  # in a trace, or "cache"
    shows: str = ""  # the trace's name for its numbers


class Arrow(NamedTuple):
    """Its `role` is "flow", "stream" or "choice"."""

    role: str
    points: list[Point]


class Label(NamedTuple):
    """Its `role` is "title", "note" or "code". `align` is "left", "center" or "right"."""

    role: str
    x: float
    y: float
    text: str
    align: str = "left"
    color: str = ""


@dataclass
class Scene:
    width: float = 0
    height: float = 0
    prefix: str = ""  # of this block's names in a trace
    shapes: list[Rectangle] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


def wide_scene(graph: Graph, block: int) -> Scene:
    """The stream runs along the top, and the sublayers hang from it."""
    sublayers, spine, top, x = graph.sublayers(block), 4.4, 6.6, 0.0
    scene = _titled(graph, block)
    joins = [0.0]
    for sublayer in sublayers:
        panel, entries, (out, bottom) = _panel(scene, sublayer, x, top)
        _stream_value(scene, sublayer.start, joins[-1] + 0.3, spine - 1.8)
        x = panel.x + panel.width + 1
        scene.arrows += [Arrow("flow", [(across, spine), (across, down)]) for across, down in entries]
        scene.arrows.append(
            Arrow("flow", [(out, bottom), (out, bottom + 1), (x, bottom + 1), (x, spine + SUM / 2)])
        )
        scene.arrows.append(Arrow("stream", [(joins[-1], spine), (x - SUM / 2, spine)]))
        scene.shapes.append(_sum(sublayer.end, x, spine))
        scene.height = max(scene.height, panel.y + panel.height)
        joins.append(x + SUM / 2)
        x += 1
    scene.width = x + 2.5
    scene.arrows.append(Arrow("stream", [(joins[-1], spine), (scene.width, spine)]))
    _stream_value(scene, sublayers[-1].end, scene.width, spine - 1.8, "right")
    scene.labels.append(Label("note", 0, spine + 1.2, "residual stream"))
    if scene.height - panel.y - panel.height > 8:  # there is room under the last panel
        _legend(scene, panel.x + 1, scene.height - 6.5, panel.width)
    else:
        _legend(scene, 0, scene.height + 1.2, scene.width)
    return scene


def tall_scene(graph: Graph, block: int) -> Scene:
    """The stream runs down the left, and the sublayers are stacked beside it."""
    sublayers, spine, left, y = graph.sublayers(block), SUM / 2, SUM + 0.8, 3.0
    scene = _titled(graph, block)
    joins = [y - 0.6]
    _stream_value(scene, sublayers[0].start, left, y, prefix="residual stream: ")
    for sublayer in sublayers:
        panel, entries, (out, bottom) = _panel(scene, sublayer, left, y + 2.2)
        scene.arrows += [Arrow("flow", [(spine, y + 1.4), (x, y + 1.4), (x, down)]) for x, down in entries]
        y = bottom + 1
        scene.arrows.append(Arrow("flow", [(out, bottom), (out, y), (spine + SUM / 2, y)]))
        scene.arrows.append(Arrow("stream", [(spine, joins[-1]), (spine, y - SUM / 2)]))
        scene.shapes.append(_sum(sublayer.end, spine, y))
        scene.width = max(scene.width, left + panel.width)
        joins.append(y + SUM / 2)
        y += 1.9
        _stream_value(scene, sublayer.end, left, y)
    scene.arrows.append(Arrow("stream", [(spine, joins[-1]), (spine, y + 1.4)]))
    _legend(scene, 0, y + 2.6, scene.width)
    return scene


def whole_scene(graph: Graph) -> Scene:
    """From ids to logits, with all the blocks as one box."""
    blocks = graph.config.blocks
    embed, last = graph.named["embed"], graph.named[f"blk.{blocks - 1}.out"]
    tables = [node.title for node in graph.nodes[: graph.nodes.index(embed) + 1] if node.op == "embed"]
    stages = [
        ("Embedding", Node("embed", " +\n".join(tables), "matrix", embed.shape, name=embed.name)),
        ("The stack", Node("", f"Blocks 0 to {blocks - 1}", "mixing", last.shape, name=last.name)),
    ]
    tail = graph.nodes[graph.nodes.index(last) + 1 :]
    stages += [("LM head" if node.kind == "matrix" else "Final norm", node) for node in tail]
    scene, x = Scene(labels=[Label("title", 0, 0.7, "The whole model"), Label("code", 0, 5.2, "ids")]), 0.0
    for heading, node in stages:
        scene.arrows.append(Arrow("flow", [(x, 6.2), (x + 2.4, 6.2)]))
        x, width = x + 2.4, _width(node) + 0.6
        scene.shapes.append(_step(node, x, 3.9, width, 4.6))
        scene.labels.append(Label("note", x + width / 2, 2.9, heading, "center"))
        x += width
    scene.labels.append(Label("note", x, 9.6, "T is the number of tokens", "right"))
    scene.width, scene.height = x, 10.2
    return scene


def _panel(scene: Scene, sublayer: Sublayer, x: float, y: float) -> tuple[Rectangle, list[Point], Point]:
    """Add a sublayer. Returns its panel, where arrows from the stream end, and where its result leaves."""
    least = max(23, 2 * BOLD * len(sublayer.title) + 2)  # the title ends before the arrow from the stream
    lanes = arrange(sublayer, lambda node: _width(node) + 2 * bool(node.chooser), GAP, least)
    left = x + MARGIN
    tops = {node: y + HEADING + ROW * row for node, row in lanes.rows.items()}
    bottom = max(tops.values()) + BOX
    panel = Rectangle("panel", x, y, lanes.width + 2 * MARGIN, bottom + 1.8 - y, "grey")
    scene.shapes.append(panel)
    scene.labels.append(Label("title", x + 0.8, y + 1.2, sublayer.title))
    boxes = {}
    for node, (start, end) in lanes.spans.items():
        inset = 1 if node.chooser else 0
        boxes[node] = _step(node, left + start + inset, tops[node], end - start - 2 * inset, BOX, lanes)
    _frame_experts(scene, boxes)
    scene.shapes += boxes.values()
    entries, out = [], (left + lanes.width / 2, bottom)
    for (read, reader), across in lanes.arrows.items():
        if read is sublayer.start:
            entries.append((left + across, tops[reader]))
        elif reader is sublayer.end:
            out = left + across, tops[read] + BOX
        else:
            scene.arrows.append(
                Arrow("flow", [(left + across, tops[read] + BOX), (left + across, tops[reader])])
            )
    return panel, entries, out


def _frame_experts(scene: Scene, boxes: dict[Node, Rectangle]) -> None:
    """One frame round all that the router's choice applies to, in place of an arrow to each."""
    if chosen := [node for node in boxes if node.chooser in boxes]:
        inside, node = [boxes[node] for node in chosen], chosen[0]
        assert node.chooser
        left, right = min(box.x for box in inside) - 0.5, max(box.x + box.width for box in inside) + 0.5
        top, bottom = inside[0].y - 0.45, inside[-1].y + BOX + 0.45
        scene.shapes.append(Rectangle("frame", left, top, right - left, bottom - top, "red"))
        text = f"{node.chooser.shape[1]} of {node.experts}\nexperts"
        scene.labels.append(Label("note", right - 0.4, bottom - 1.5, text, "right", "red"))
        chooser = boxes[node.chooser]
        ends = (chooser.x + chooser.width, left) if chooser.x < left else (chooser.x, right)
        scene.arrows.append(Arrow("choice", [(x, chooser.y + BOX / 2) for x in ends]))


def _step(
    node: Node, x: float, y: float, width: float, height: float, lanes: Lanes | None = None
) -> Rectangle:
    unseen = [read for read in node.reads if lanes and (read, node) not in lanes.arrows]
    title = node.title + "".join(f", with {_short(read) or read.title}" for read in unseen)
    name = node.name or ("cache" if node.kind == "cache" else "")
    shows = node.reads[0].name if node.op == "append" else node.name
    return Rectangle("step", x, y, width, height, KINDS[node.kind], title, _caption(node), name, shows)


def _sum(node: Node, x: float, y: float) -> Rectangle:
    return Rectangle("sum", x - SUM / 2, y - SUM / 2, SUM, SUM, "grey", "+", "", node.name, node.name)


def _stream_value(
    scene: Scene, node: Node, x: float, y: float, align: str = "left", prefix: str = ""
) -> None:
    caption = f"{prefix}{node.name} {shape_text(node.shape)}"
    width = CODE * len(caption) + 0.8
    left = x - width if align == "right" else x
    scene.shapes.append(
        Rectangle("stream", left, y - 0.75, width, 1.5, "grey", "", caption, node.name, node.name)
    )


def _titled(graph: Graph, block: int) -> Scene:
    title = f"Block {block} of {graph.config.blocks} ({graph.config.architecture})"
    return Scene(prefix=f"blk.{block}.", labels=[Label("title", 0, 0.7, title)])


def _legend(scene: Scene, left: float, y: float, width: float) -> None:
    x, used = left, {shape.color for shape in scene.shapes if shape.role == "step"}
    for kind, meaning in LEGEND.items():
        if KINDS[kind] in used:
            room = 3 + 0.47 * len(meaning)
            x, y = (left, y + 1.5) if x + room > left + width else (x, y)
            scene.shapes.append(Rectangle("swatch", x, y - 0.45, 1.2, 0.9, KINDS[kind]))
            scene.labels.append(Label("note", x + 1.6, y, meaning))
            x += room
    scene.labels.append(Label("note", left, y + 1.6, "Second lines: the name in a trace, and the shape."))
    scene.labels.append(Label("note", left, y + 2.9, "T: new tokens.  S: cached and new tokens."))
    scene.height = max(scene.height, y + 3.6)


def _short(node: Node) -> str:
    return node.name.split(".", 2)[-1] if node.op and node.name.startswith("blk.") else node.name


def _caption(node: Node) -> str:
    state = f", state {node.state}" if node.state else ""
    return f"{_short(node)} {shape_text(node.shape)}{state}".strip()


def _width(node: Node) -> float:
    return max(BOLD * max(map(len, node.title.splitlines())), CODE * len(_caption(node))) + 1.2
