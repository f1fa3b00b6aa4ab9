"""Lesson 16: attention in tiles, and attention to a cache in splits."""

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch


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
        sketch.note(x + 15, 3.1, "fast memory: small, and close to the cores")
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


@register("rows-of-tiles", width=58, height=22)
def rows_of_tiles(sketch: Sketch) -> None:
    """Ten tokens in tiles of four, so that the last row of tiles is short."""
    starts, positions = (0, 4, 8), np.arange(10)
    names = ["0 to 3", "4 to 7", "8 and 9"]
    for row, first_query in enumerate(starts):
        queries, y = positions[first_query : first_query + 4, None], 3.6 + 7 * row
        for column, first_key in enumerate(starts[: row + 1]):
            allowed = positions[first_key : first_key + 4] <= queries
            color = np.where(allowed, "orange" if row == column else "blue", "grey")
            strength = np.where(allowed, 0.5, 0.1)
            tile = sketch.cells(11 + 7.5 * column, y, allowed.shape, cell=1.6, color=color, strength=strength)
        sketch.label(10, tile.center[1], f"queries\n{names[row]}", ha="right")
        sketch.label(tile.center[0], 1.5, f"keys\n{names[row]}")
    legend = [
        ("orange", 0.5, "a diagonal tile, which needs a mask"),
        ("grey", 0.1, "a masked score"),
        ("blue", 0.5, "any other tile, which needs no mask"),
    ]
    for line, (hue, shade, text) in enumerate(legend):
        swatch = sketch.cells(33, 8 + 2.8 * line, (1, 1), cell=1.6, color=hue, strength=shade)
        sketch.label(35.4, swatch.center[1], text, ha="left")


@register("cached-and-new-keys", width=58, height=18)
def cached_and_new_keys(sketch: Sketch) -> None:
    """The scores of three new tokens against ten cached keys, and against their own keys."""
    allowed = np.tri(3, dtype=bool)
    splits = [
        sketch.cells(x, 4.6, (3, keys), cell=2.2, strength=0.5) for x, keys in [(9, 4), (21, 4), (33, 2)]
    ]
    color, strength = np.where(allowed, "orange", "grey"), np.where(allowed, 0.5, 0.1)
    new = sketch.cells(46, 4.6, (3, 3), cell=2.2, color=color, strength=strength)
    sketch.label(8, new.center[1], "3 new\nqueries", ha="right")
    sketch.label(23.2, 0.8, "10 cached keys: no mask", weight="bold")
    sketch.label(new.center[0], 0.8, "3 new keys: a causal mask", weight="bold")
    for split in splits:
        sketch.note(split.center[0], 3.6, "a split")
    for scores in [*splits, new]:
        result = sketch.box(scores.center[0] - 4.4, 14.4, 8.8, 3, note="a partial result", color="green")
        sketch.arrow(scores.bottom, result.top)
