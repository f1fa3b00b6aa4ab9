"""Lesson 23: a request's latencies, preemption, a prefix tree, and prefill apart from decode."""

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch


def _span(sketch: Sketch, start: float, end: float, y: float, text: str) -> None:
    """An arrow with two heads, named below."""
    middle = (start + end) / 2
    sketch.arrow((middle, y), (start, y))
    sketch.arrow((middle, y), (end, y))
    sketch.label(middle, y + 1.3, text, weight="bold")


@register("request-latency", width=60, height=12.5)
def request_latency(sketch: Sketch) -> None:
    """One request, from its arrival to its last token."""
    sketch.box(3, 4, 13, 3, "in the queue", color="grey")
    sketch.box(16, 4, 10, 3, "prefill", color="orange", strength=0.3)
    sketch.box(26, 4, 31, 3, "decode")
    sketch.note(3, 0.8, "arrival")
    sketch.arrow((3, 1.6), (3, 4))
    for number, x in enumerate([26, 30, 34, 38, 49, 53, 57], 1):
        sketch.note(x, 0.8, "token 1" if number == 1 else str(number))
        sketch.arrow((x, 4), (x, 1.6), color="blue")
    _span(sketch, 3, 26, 8.4, "time to first token (TTFT)")
    _span(sketch, 30, 34, 8.4, "a gap")
    _span(sketch, 38, 49, 8.4, "the longest gap")
    sketch.note(43.5, 11.3, "This pass also read another user's prompt.")


@register("preemption", width=62, height=18)
def preemption(sketch: Sketch) -> None:
    """A pool of twelve slots, at four moments."""
    moments = {
        "AAAAABBBBCCC": "The pool is full, and each reply needs\na slot for its next token.",
        "AAAAAABBBBB ": "C, the newest, is preempted. It goes back\nto the queue, and A and B get its slots.",
        "      BBBBBB": "A finishes, and frees its slots.",
        "CCCC BBBBBBB": "C is admitted again. Its prompt and its\nreply so far are prefilled again.",
    }
    users = {"A": "blue", "B": "orange", "C": "green", " ": "grey"}
    sketch.label(18.2, 0.7, "The pool: a slot for each token", weight="bold")
    for index, (owners, note) in enumerate(moments.items()):
        names = np.array([[*owners]])
        slots = sketch.cells(
            5, 2.4 + 4.1 * index, names.shape, cell=2.2, color=[[users[name] for name in owners]],
            strength=0.5 * (names != " "), text=names,
        )  # fmt: skip
        sketch.label(33, slots.right[1], note, ha="left")
    sketch.arrow((3, 2.4), (3, 16.9))
    sketch.note(1.5, 9.6, "time", rotation=90)


@register("prefix-tree", width=62, height=19)
def prefix_tree(sketch: Sketch) -> None:
    """Three prompts have gone through the tree, at the times 1, 2 and 3."""
    root = sketch.box(0, 7.6, 5, 3.4, "root", color="grey")
    instruction = sketch.box(8, 7.6, 10, 3.4, "instruction", "used: 3", color="green")
    first = sketch.box(22, 3.6, 10.5, 3.4, "document A", "used: 3", color="green")
    second = sketch.box(22, 11.6, 10.5, 3.4, "document B", "used: 2")
    sketch.arrow(root.right, instruction.left)
    sketch.arrow(instruction.right, first.left)
    sketch.arrow(instruction.right, second.left)
    leaves = [
        (first, 1, "question X", 1, "red", "The first to go if\nmemory runs short."),
        (first, 6.2, "question Y", 3, "orange", "New at time 3:\nit needed prefill."),
        (second, 11.6, "question X", 2, "blue", "After another\ndocument, X needs\na node of its own."),
    ]
    for parent, y, words, used, color, note in leaves:
        leaf = sketch.box(37, y, 10.5, 3.4, words, f"used: {used}", color=color)
        sketch.arrow(parent.right, leaf.left)
        sketch.label(48.7, leaf.right[1], note, ha="left")
    sketch.note(31, 17.5, "Each box is one block. The prompt at time 3 reused the two green blocks.")


@register("disaggregation", width=62, height=17)
def disaggregation(sketch: Sketch) -> None:
    """What the passes of two machines hold, in each design."""
    designs = {  # "P--" is a prefill, which takes as long as three passes of decode
        "Two replicas": {"machine 1": "P--ddddP--dddd", "machine 2": "ddP--dddddP--d"},
        "Disaggregation": {"prefill machine": "P--P-- P--P-- ", "decode machine": "dddddddddddddd"},
    }
    for index, (title, machines) in enumerate(designs.items()):
        top = 1 + 7.2 * index
        sketch.label(0, top, title, weight="bold", ha="left")
        for row, (machine, work) in enumerate(machines.items()):
            y = top + 1 + row * (2.3 + 1.7 * index)
            sketch.note(9, y + 0.9, machine, ha="right")
            for start, step in enumerate(work):
                if step == "P":
                    sketch.box(10 + 2.2 * start, y, 6.4, 1.8, note="prefill", color="orange", strength=0.3)
                    if index:
                        x = 16 + 2.2 * start
                        sketch.arrow((x, y + 1.8), (x, y + 4), label="" if start else "KV cache")
                elif step == "d":
                    sketch.box(10 + 2.2 * start, y, 2, 1.8, strength=0.4)
    sketch.label(43, 4, "Each prefill delays the\nreplies on its machine.", ha="left")
    sketch.label(43, 12.1, "Replies are not delayed, but\neach cache crosses a link.", ha="left")
    sketch.note(25, 16.3, "Time runs to the right. Each blue box is a pass of decode.")
