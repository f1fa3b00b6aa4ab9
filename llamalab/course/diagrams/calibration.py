"""Lesson 22: which rounding errors matter, AWQ, GPTQ, and four-bit floats."""

from itertools import pairwise

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch


@register("which-errors", width=58, height=13)
def which_errors(sketch: Sketch) -> None:
    """Five equal errors in a row of weights, each multiplied by its own input."""
    inputs = np.array([0.5, 0.2, 20, 1, 0.3])
    colors = np.where(inputs > 1, "red", "blue")
    strengths = np.where(inputs > 1, 0.35, 0.12)
    rows = [
        (2, "error in the weight", np.full(5, 0.1), "grey", 0.15),
        (6.2, "× its input", inputs, colors, strengths),
        (10.4, "= error in the output", 0.1 * inputs, colors, strengths),
    ]
    for y, name, values, color, strength in rows:
        text = [f"{value:g}" for value in values]
        columns = [f"channel {index}" for index in range(5)] if y == 2 else []
        sketch.cells(14, y, (1, 5), cell=(6, 2.4), color=color, strength=strength, text=text, columns=columns)
        sketch.label(13.2, y + 1.2, name, ha="right", weight="bold")
    for y, note in [
        (3.2, "all alike"),
        (7.4, "known only if we\nrun the model"),
        (11.6, "one of them\ndominates"),
    ]:
        sketch.label(45.5, y, note, ha="left")


@register("awq", width=62, height=15)
def awq(sketch: Sketch) -> None:
    """One weight rounded as it is, and rounded while it is four times as large."""
    sketch.label(0, 0.6, "Plain rounding, to levels that are 0.25 apart", ha="left", weight="bold")
    weight = sketch.box(0, 2, 7, 3, "0.33")
    rounded = sketch.box(42, 2, 7, 3, "0.25", color="red")
    sketch.arrow(weight.right, rounded.left, label="round")
    sketch.label(51, 3.5, "off by 0.08", ha="left")

    sketch.label(0, 8.4, "With a factor of 4, to the same levels", ha="left", weight="bold")
    stages = [("0.33", "blue"), ("1.32", "grey"), ("1.25", "grey"), ("0.3125", "green")]
    boxes = [sketch.box(14 * i, 9.8, 7, 3, text, color=color) for i, (text, color) in enumerate(stages)]
    for (before, after), label in zip(pairwise(boxes), ["× 4", "round", "÷ 4"], strict=True):
        sketch.arrow(before.right, after.left, label=label)
    sketch.label(51, 11.3, "off by 0.0175", ha="left")
    sketch.note(boxes[2].center[0], 14, "stored in four bits")


@register("gptq", width=56, height=16)
def gptq(sketch: Sketch) -> None:
    """One column is rounded, and its errors go to the columns after it."""
    colors = ["green"] * 3 + ["orange"] + ["blue"] * 4
    grid = sketch.cells(8, 5.5, (3, 8), cell=(5.5, 2.2), color=colors, strength=0.3)
    sketch.label(7.2, grid.left[1], "weights", ha="right", weight="bold")
    for column in range(4, 8):
        start, end = grid[0, 3].top, grid[0, column].top
        sketch.arrow(start, (start[0], 2.6), (end[0], 2.6), end, color="red")
    sketch.label(grid[0, 5].at(0.5, 0)[0], 1.2, "each later column is adjusted", color="red")
    for column, text in [(1, "already rounded:\nthese never move"), (3, "rounded\nnow")]:
        sketch.label(grid[2, column].bottom[0], 14, text)
    sketch.label(grid[2, 6].x, 14, "not yet rounded:\nthese make up for it")


@register("gptq-coefficients", width=56, height=15)
def gptq_coefficients(sketch: Sketch) -> None:
    """Three weights whose inputs obey A = 0.5 B + 2 C, before and after the first is rounded."""
    before, coefficients = np.array([1.1, 2, 3]), np.array([0.5, 2])
    changes = 0.1 * np.array([-1, *coefficients])
    names = [f"{name}'s weight" for name in "ABC"]
    colors = ["orange", "blue", "blue"]
    for y, name, weights in [(2, "before", before), (12, "after", before + changes)]:
        text = [f"{weight:g}" for weight in weights]
        columns = names if name == "before" else []
        row = sketch.cells(6, y, (1, 3), cell=(15, 2.6), color=colors, text=text, columns=columns)
        sketch.label(5.2, y + 1.3, name, ha="right", weight="bold")
    notes = ["rounded:\nthe error is 0.1", *(f"add\n0.1 × {coefficient:g}" for coefficient in coefficients)]
    for column, note in enumerate(notes):
        x = row[0, column].center[0]
        sketch.arrow((x, 4.6), (x, 12), label=note)


@register("fp4", width=62, height=25)
def fp4(sketch: Sketch) -> None:
    """FP4's bits and levels, and the two kinds of block that hold it."""
    sketch.label(0, 1.6, "One code", ha="left", weight="bold")
    sketch.box(10, 0, 8, 3.2, "sign", "1 bit", color="purple")
    sketch.box(18, 0, 16, 3.2, "exponent", "2 bits", color="green")
    sketch.box(34, 0, 8, 3.2, "mantissa", "1 bit", color="sky")

    sketch.label(0, 7, "Its levels", ha="left", weight="bold")
    sketch.line((10, 7), (61, 7))
    for level in (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6):
        x = 35.5 + 4.25 * level
        sketch.line((x, 6.4), (x, 7.6))
        sketch.note(x, 5.5 if level % 1 else 8.6, f"{level:g}".replace("-", "−"))

    blocks = [
        (12, "MXFP4", "a power of 2", 32, "32 weights share an 8-bit scale, which makes 4.25 bits for each"),
        (19, "NVFP4", "an FP8", 16, "16 weights share an 8-bit scale, which makes 4.5 bits for each"),
    ]
    for y, name, scale, count, note in blocks:
        sketch.label(0, y + 1.6, name, ha="left", weight="bold")
        sketch.box(10, y, 9, 3.2, "scale", scale, color="orange")
        sketch.cells(19.4, y, (1, count), cell=(1.3, 3.2), color="blue", strength=0.15)
        sketch.note(10, y + 4.3, note, ha="left")
    sketch.box(44, 19, 17, 3.2, "a second scale", "one for the whole matrix", color="orange", ls="--")
