"""Lesson 17: many requests in one pass, and their caches in one pool."""

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch

USERS = {"A": "blue", "B": "orange", "C": "green", "D": "purple", "E": "red"}


@register("batch", width=60, height=15.5)
def batch(sketch: Sketch) -> None:
    """Three requests share the matrices, and each attends to its own cache."""
    names = [*"ABC"]
    colors = [[USERS[name]] for name in names]
    rows = sketch.cells(2, 4.5, (3, 4), color=colors, strength=0.5, rows=names, title="A row each")
    weights = sketch.box(13, 2.7, 12, 9, "The weights", "fetched once,\nfor all the rows", color="grey")
    after = sketch.cells(29, 4.5, (3, 4), color=colors, strength=0.5)
    sketch.arrow(rows.right, weights.left)
    sketch.arrow(weights.right, after.left)
    for index, (name, length) in enumerate(zip(names, [6, 11, 3], strict=True)):
        cache = sketch.cells(42, 2.9 + 3.5 * index, (1, length), cell=1.6, color=USERS[name], strength=0.25)
        sketch.arrow(after[index, -1].right, cache.left, color=USERS[name])
    sketch.label(42, 1.2, "A KV cache each", weight="bold", ha="left")
    sketch.note(19, 14, "Matrix products are shared.")
    sketch.note(48, 14, "Attention is not.")


@register("continuous-batching", width=56, height=19)
def continuous_batching(sketch: Sketch) -> None:
    """Five replies, of 2, 7, 3, 4 and 3 tokens, in a batch of three."""
    timelines = {
        "Static batching: 11 passes": ["AA     DDDD", "BBBBBBBEEE ", "CCC        "],
        "Continuous batching: 7 passes": ["AADDDD ", "BBBBBBB", "CCCEEE "],
    }
    for index, (title, lanes) in enumerate(timelines.items()):
        names, y = np.array([[*lane] for lane in lanes]), 1.8 + 9 * index
        colors = [[USERS.get(name, "grey") for name in lane] for lane in lanes]
        grid = sketch.cells(
            1, y, names.shape, cell=(3, 1.8), color=colors, strength=0.5 * (names != " "), text=names
        )
        sketch.label(1, y - 1.1, title, weight="bold", ha="left")
        note = ["D and E wait for B,\nthough there is room.", "D takes A's place in the very next pass."][
            index
        ]
        sketch.note(grid.right[0] + 1.5, grid.right[1], note, ha="left")
    sketch.arrow((1, 17.6), (34, 17.6))
    sketch.note(35.5, 17.6, "time: a column for each pass", ha="left")


@register("block-table", width=60, height=19)
def block_table(sketch: Sketch) -> None:
    """Two requests' tokens, in blocks of four, scattered over one pool."""
    requests = {"A": ([5, 1, 3], 10), "B": ([0, 6], 5)}
    for block in range(7):
        sketch.cells(1.6 + 8.3 * block, 12.5, (1, 4), color="grey", strength=0)
        sketch.note(5.2 + 8.3 * block, 15.3, f"block {block}")
    for (name, (table, tokens)), x in zip(requests.items(), (15, 38), strict=True):
        color, title = USERS[name], f"{name}'s block table: {tokens} tokens"
        entries = sketch.cells(x, 2, (1, len(table)), cell=(4.5, 2.2), color=color, text=table, title=title)
        for index, block in enumerate(table):
            held = np.arange(4 * index, 4 * index + 4)
            slots = sketch.cells(
                1.6 + 8.3 * block, 12.5, (1, 4), color=color, strength=0.5 * (held < tokens),
                text=np.where(held < tokens, held.astype(str), ""),
            )  # fmt: skip
            sketch.arrow(entries[0, index].bottom, slots.top, color=color)
    sketch.note(30, 17.8, "The pool. Each slot holds one token's keys and values, and shows its position.")
