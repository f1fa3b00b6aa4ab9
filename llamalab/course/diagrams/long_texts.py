"""Lessons 15 and 16: what a cache keeps, and attention in tiles."""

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


@register("flash-tiles", width=62, height=22)
def flash_tiles(sketch: Sketch) -> None:
    """Plain attention stores every score. Flash attention has one tile of them at a time."""
    keys, queries = np.arange(12), np.arange(12)[:, None]
    past = keys <= queries
    sketch.cells(
        2, 3.6, (12, 12), cell=1.2, color=np.where(past, "blue", "grey"), strength=np.where(past, 0.55, 0.25)
    )
    sketch.label(9.2, 0.6, "Plain attention", weight="bold")
    sketch.note(9.2, 2.7, "keys")
    sketch.note(1, 10.8, "queries", rotation=90)
    sketch.note(9.2, 20.2, "Every score is written to memory,\neven the masked ones (grey).")

    sketch.label(42, 0.6, "Flash attention", weight="bold")
    sketch.note(31.2, 2.7, "keys")
    sketch.note(23, 10.8, "queries", rotation=90)
    for row, column in np.ndindex(3, 3):
        x, y = 24 + 4.8 * column, 3.6 + 4.8 * row
        if (row, column) == (2, 1):
            tile = sketch.cells(x, y, (4, 4), cell=1.2, strength=0.55)
        else:
            word = "never\nmade" if column > row else "next" if (row, column) == (2, 2) else "merged"
            color = {"merged": "green", "next": "blue"}.get(word, "grey")
            sketch.box(
                x + 0.15, y + 0.15, 4.5, 4.5, note=word, color=color, strength=0.2 * (column <= row), ls=":"
            )
    sketch.arrow(tile.bottom, (tile.bottom[0], 19.2), (48, 19.2), (48, 18.2), color="blue")
    sketch.note(39.6, 20.2, "Each tile is merged in, and then thrown away.")
    sketch.cells(42.5, 13.2, (4, 1), cell=(2.6, 1.2), color="orange", strength=0.5, columns=["max"])
    sketch.cells(45.7, 13.2, (4, 1), cell=(2.6, 1.2), color="orange", strength=0.5, columns=["sum"])
    accumulator = sketch.cells(48.9, 13.2, (4, 5), cell=1.2, color="green", strength=0.5)
    sketch.note(accumulator.top[0] + 0.3, 12.95, "accumulator", va="bottom")
    sketch.note(48.7, 9.4, "All that is kept,\nfor each query:")
    sketch.note(55.5, accumulator.right[1], "result =\naccumulator\n÷ sum", ha="left")


@register("fast-and-slow-memory", width=62, height=23)
def fast_and_slow_memory(sketch: Sketch) -> None:
    """What travels between a processor's small fast memory and its large slow one."""
    for x, title in [(0, "Plain attention"), (32, "Flash attention")]:
        sketch.label(x + 15, 0.6, title, weight="bold")
        sketch.box(x + 3, 2, 24, 6.4, color="orange", strength=0.08)
        sketch.note(x + 15, 3.1, "fast memory: small, beside the arithmetic")
        sketch.box(x, 13, 30, 9.6, color="grey", strength=0.1)
        sketch.note(x + 15, 21.6, "slow memory: large")
        inputs = sketch.box(x + 1, 14, 6, 2.6, "q, k, v", color="blue")
        result = sketch.box(x + 23, 14, 6, 2.6, "result", color="green")
        sketch.arrow(inputs.at(0.7, 0), (inputs.at(0.7, 0)[0], 8.4), color="blue")
        sketch.arrow((result.at(0.3, 0)[0], 8.4), result.at(0.3, 0), color="green")
    sketch.box(6, 4.4, 18, 3.2, note="one step at a time:\nscores, softmax, weighted sum", color="orange")
    for left, name in [(8, "all the\nscores"), (15.4, "all the\nattention\nweights")]:
        square = sketch.box(left, 14, 6.6, 6.4, note=name, color="red", strength=0.25)
        down, up = square.at(0.25, 0), square.at(0.75, 0)
        sketch.arrow((down[0], 8.4), down, color="red", lw=2.5, head=0.9)
        sketch.arrow(up, (up[0], 8.4), color="red", lw=2.5, head=0.9)
    sketch.box(36.5, 4.4, 8, 3.2, note="one tile\nof scores", color="red", strength=0.25)
    sketch.box(45.5, 4.4, 12, 3.2, note="running max and sum,\naccumulator", color="orange")
    sketch.note(38, 10.7, "k and v are read again\nfor each row of tiles", ha="left")
    sketch.note(47, 18.4, "No score is ever stored here.")


@register("split-keys", width=56, height=15.5)
def split_keys(sketch: Sketch) -> None:
    """One query's cache, cut in three for three cores."""
    merged = sketch.box(19, 11.8, 18, 3.4, "merge", "and then accumulator ÷ sum", color="green")
    sketch.note(28, 0.4, "the keys and values that one query reads")
    for index, color in enumerate(["blue", "orange", "purple"]):
        keys = sketch.cells(1 + 18 * index, 1.5, (1, 10), cell=1.8, color=color, strength=0.45)
        part = sketch.box(keys.x + 2.5, 5.4, 13, 3.4, f"core {index}", "a partial result", color=color)
        sketch.arrow(keys.bottom, part.top)
        sketch.arrow(part.bottom, merged.at(0.25 * (index + 1), 0))
