"""Lesson 15: what a cache keeps."""

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch


@register("cache-policies", width=60, height=23.5)
def cache_policies(sketch: Sketch) -> None:
    """Three masks over eight tokens, and below each the slots that its last query needs."""
    keys, queries = np.arange(8), np.arange(8)[:, None]
    policies = [("Full attention", 8, 0), ("A window of 4", 4, 0), ("A window of 3, and 1 sink", 3, 1)]
    for index, (title, window, sinks) in enumerate(policies):
        x, numbers = 3.6 + 20 * index, [str(key) for key in keys]
        read = (keys <= queries) & ((keys > queries - window) | (keys < sinks))
        color = np.where(read, np.where(keys < sinks, "orange", "blue"), "grey")
        strength = np.where(read, 0.55, np.where(keys > queries, 0, 0.25))
        mask = sketch.cells(
            x, 3, (8, 8), cell=1.6, color=color, strength=strength, rows=numbers, columns=numbers, title=title
        )
        sketch.note(x - 2.2, mask.left[1], "query", rotation=90)
        held = keys[read[-1]]
        left = mask.bottom[0] - 0.8 * len(held)
        slots = sketch.cells(
            left,
            18,
            (1, len(held)),
            cell=1.6,
            color=color[-1, held],
            strength=0.55,
            text=held,
            rows=["cache"],
        )
        sketch.arrow((mask.bottom[0], 16.1), (mask.bottom[0], 17.7))
        sketch.note(slots.bottom[0], 20.6, "grows for ever" if window == 8 else "always 4 slots")
    sketch.note(
        30, 22.9, "a column for each key      coloured: read      grey: forgotten      white: the future"
    )


@register("eviction", width=52, height=15)
def eviction(sketch: Sketch) -> None:
    """A full cache of six slots makes room for two tokens."""
    stages = [
        ("The store is full.", ["0", "1", "2", "3", "4", "5"]),
        ("store.remove(1, 3)", ["0", "3", "4", "5", "", ""]),
        ("Two tokens come in.", ["0", "3", "4", "5", "6", "7"]),
    ]
    colors = [["orange", "grey", "grey", *["blue"] * 3], ["orange", *["blue"] * 5]]
    colors.append(["orange", *["blue"] * 3, "green", "green"])
    grids = []
    for index, ((caption, positions), color) in enumerate(zip(stages, colors, strict=True)):
        grid = sketch.cells(
            14, 1.6 + 5 * index, (1, 6), cell=(4, 2.4), color=color, text=positions,
            strength=[0.45 * bool(position) for position in positions],
            columns=[f"slot {slot}" for slot in range(6)] if index == 0 else (),
        )  # fmt: skip
        sketch.label(13, grid.left[1], caption, ha="right", code=index == 1)
        grids.append(grid)
    for slot in (3, 4, 5):
        sketch.arrow(grids[0][0, slot].bottom, grids[1][0, slot - 2].top, color="blue")
    notes = ["Each number is a position.\n0 is the sink.", "The rest move down, and\nkeep their positions."]
    for grid, note in zip(grids, [*notes, "They get the next\ntwo positions."], strict=True):
        sketch.note(39, grid.right[1], note, ha="left")
