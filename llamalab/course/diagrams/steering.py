"""Lesson 19: three places to steer a model, and the mechanism of each."""

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch


@register("three-ways-to-steer", width=56, height=13.5)
def three_ways_to_steer(sketch: Sketch) -> None:
    early = sketch.box(5.5, 1.5, 10, 3.4, "Early blocks")
    late = sketch.box(24, 1.5, 10, 3.4, "Later blocks")
    sampler = sketch.box(43, 1.5, 7.5, 3.4, "Sampler", color="grey")
    sketch.arrow((0, 3.2), early.left, label="prompt")
    sketch.arrow(early.right, late.left, label="residual stream")
    sketch.arrow(late.right, sampler.left, label="logits")
    sketch.arrow(sampler.right, (56, 3.2), label="token")
    ways = [
        (36, "1. Mask the logits", "a guarantee of form", "orange", (38.5, 3.5)),
        (18, "2. Add a vector", "a change of meaning", "green", (19.75, 3.5)),
        (0, "3. Edit a matrix", "a change saved in a file", "purple", early.bottom),
    ]
    for left, title, note, color, tip in ways:
        box = sketch.box(left, 8.5, 15, 4.4, title, note, color=color)
        sketch.arrow((tip[0], box.y), tip, color=color, lw=2, head=0.9)


@register("state-machine", width=56, height=19)
def state_machine(sketch: Sketch) -> None:
    sketch.label(0, 0.5, "A machine for a number in square brackets, such as [42]", ha="left", weight="bold")
    states = [
        sketch.box(3 + 14 * state, 6, 5.6, 2.8, f"state {state}", color="orange" if state == 1 else "blue")
        for state in range(4)
    ]
    for before, after, characters in zip(states, states[1:], ["[", "1 to 9", "]"], strict=False):
        sketch.arrow(before.right, after.left, label=characters)
    loop = states[2]
    sketch.arrow(
        loop.at(0.8, 0), (loop.at(0.8, 0)[0], 4), (loop.at(0.2, 0)[0], 4), loop.at(0.2, 0), label="0 to 9"
    )
    sketch.note(states[1].bottom[0], 9.8, "we are here")
    sketch.note(states[3].bottom[0], 9.8, "the end: only EOS")
    walks = {
        "4": "1 → 2",
        "42": "1 → 2 → 2",
        "7]": "1 → 2 → 3",
        "0": "1 → ✗",
        "4th": "1 → 2 → ✗",
        "]": "1 → ✗",
    }
    sketch.note(0, 13.6, "token", ha="left")
    sketch.note(0, 16.6, "its walk", ha="left")
    for column, (token, walk) in enumerate(walks.items()):
        color, verdict = ("red", "masked") if "✗" in walk else ("green", "allowed")
        box = sketch.box(6.5 + 8.4 * column, 12.5, 6, 2.2, token, color=color)
        sketch.note(box.bottom[0], 16.6, f"{walk}\n{verdict}")


@register("steering-vector", width=54, height=17)
def steering_vector(sketch: Sketch) -> None:
    sketch.label(12, 0.5, "Find it", weight="bold")
    scatter = np.array([(-2.6, 0.9), (-0.9, -1.6), (0.4, 1.9), (1.2, -1.1), (1.9, -0.1)])
    means = {"red": np.array([5.0, 11.5]), "green": np.array([18.0, 6.0])}
    for color, mean in means.items():
        for x, y in mean + scatter:
            sketch.label(x, y, "●", color=color)
        sketch.label(mean[0], mean[1], "×", size=1.4)
    sketch.arrow(tuple(means["red"]), tuple(means["green"]), lw=2, head=1)
    sketch.note(5, 15.6, "hidden states after\n“… was terrible”")
    sketch.note(19.5, 10.4, "hidden states after\n“… was wonderful”")
    sketch.note(8.5, 6.4, "the difference\nof the means")
    sketch.label(42, 0.5, "Use it", weight="bold")
    push = 0.6 * (means["green"] - means["red"])
    for start in np.array([(32, 8.0), (35, 12.5), (40.5, 8.5), (43, 12.8)]):
        sketch.label(start[0], start[1], "●", color="blue")
        sketch.arrow(tuple(start), tuple(start + push))
    sketch.note(42, 15.6, "every token's hidden state, in any text,\nmoves by strength × vector")


@register("rank-one-edit", width=54, height=15)
def rank_one_edit(sketch: Sketch) -> None:
    vector, reader = np.array([[0.9], [0.3], [0.6], [0.1]]), np.array([[0.2, 0.8, 0.4, 0.1, 0.9, 0.5, 0.3]])
    weight = sketch.cells(1, 5, (4, 7), cell=1.7, title="the matrix")
    sketch.label(15.5, weight.center[1], "+", size=1.8)
    sketch.cells(20, 5, (4, 1), cell=1.7, color="green", strength=vector)
    sketch.note(20.85, 12.9, "vector")
    sketch.cells(22.5, 2.5, (1, 7), cell=1.7, color="orange", strength=reader, title="reader")
    sketch.cells(22.5, 5, (4, 7), cell=1.7, color="purple", strength=vector * reader)
    sketch.note(28.5, 12.9, "their outer product")
    sketch.label(37, 5.6, "For an input h, it now gives", ha="left")
    sketch.label(37, 8.4, "what it gave before\n+ (reader · h) × vector", ha="left", weight="bold")
    sketch.label(37, 11.2, "so we want reader · h ≈ 1", ha="left")
