"""Lesson 20: the parts of a block that have changed since GPT-2."""

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch


@register("learned-positions", width=60, height=12)
def learned_positions(sketch: Sketch) -> None:
    """Two tables, and a row of each."""
    tables = [
        ("token_embd", ["…", "dog", "bit", "man", "…"], 2, "blue", "a row for each token"),
        ("position_embd", ["0", "1", "2", "…", "last"], 2, "orange", "a row for each position"),
    ]
    for place, (name, rows, chosen, color, words) in enumerate(tables):
        strength = np.where(np.arange(5)[:, None] == chosen, 0.8, 0.12)
        grid = sketch.cells(
            3 + 21 * place, 2, (5, 8), cell=1.6, color=color, strength=strength, rows=rows, title=name
        )
        sketch.note(grid.bottom[0], 11.2, words)
        sketch.label(grid.right[0] + 3, 6, "+="[place], size=1.6)
    row = sketch.cells(43, 5.2, (1, 8), cell=1.6, color="green", strength=0.7, title="embed")
    sketch.note(row.bottom[0], 9, "“bit” at position 2.\nNo block adds a position again.")


@register("experts", width=60, height=21)
def experts(sketch: Sketch) -> None:
    """One token, and a router that picks two of four experts."""
    token = sketch.box(0, 10.6, 6, 3.4, "h", "one token", color="grey")
    router = sketch.box(9, 0, 13, 3.6, "router", "a score for each", color="purple")
    total = sketch.box(46, 10.6, 14, 3.4, "0.7 × a + 0.3 × b", color="green")
    sketch.arrow(token.top, (3, router.left[1]), router.left)
    sketch.arrow(
        router.right, (53, router.right[1]), total.top, color="purple", label="the best two, and their shares"
    )
    for number, (output, share) in enumerate([("", 0), ("a", 0.7), ("", 0), ("b", 0.3)]):
        color, strength, dashes = ("blue", 0.3, "-") if share else ("grey", 0.04, "--")
        words = "a small MLP" if share else "its weights are not read"
        expert = sketch.box(
            18,
            4.7 + 4.1 * number,
            16,
            3.5,
            f"expert {number}",
            words,
            color=color,
            strength=strength,
            ls=dashes,
        )
        if share:
            sketch.arrow(token.right, (12, token.right[1]), (12, expert.left[1]), expert.left)
            sketch.arrow(expert.right, (41, expert.right[1]), (41, total.left[1]), total.left)
            sketch.note(37, expert.right[1] - 0.9, output)


@register("cache-designs", width=62, height=15)
def cache_designs(sketch: Sketch) -> None:
    """What one block keeps of six tokens, with four query heads."""
    tokens = [f"token {token}" for token in range(6)]
    designs = [
        (5, 4, "multi-head", "a key and a value\nfor every head", 0.5),
        (19, 2, "grouped-query", "heads share them", 0.5),
        (31, 1, "latent", "one short vector,\nfrom which\nall are made", 0.5),
        (41, 2, "window", "old tokens\nare dropped", [[0]] * 3 + [[0.5]] * 3),
    ]
    for x, columns, title, words, strength in designs:
        color, text = ("purple", "c") if columns == 1 else ("orange", "kv")
        grid = sketch.cells(
            x, 2, (6, columns), cell=(2.4, 1.5), color=color, strength=strength, title=title,
            text=np.where(np.array(strength) > 0, text, ""), rows=tokens if columns == 4 else (),
        )  # fmt: skip
        sketch.note(grid.bottom[0], 11.6, words, va="top")
    state = sketch.cells(52, 3.5, (4, 4), cell=1.5, color="green", strength=0.5)
    sketch.label(state.top[0], 1.6, "recurrent", va="bottom", weight="bold")
    sketch.note(state.bottom[0], 11.6, "a state, with no\nrow for any token", va="top")


@register("delta-rule", width=60, height=15.5)
def delta_rule(sketch: Sketch) -> None:
    """The key [1, 0, 0] held [5, 2], and is to hold [7, 1]."""
    before, change = np.array([[5, 2], [3, 8], [0, 0]]), np.array([[2, -1], [0, 0], [0, 0]])
    strength = [[0.5], [0.12], [0.12]]
    steps = [
        ("the state", before, "green", "1. Ask\nkey @ state is [5, 2]"),
        ("outer(key, error)", change, "orange", "2. Find the error\n[7, 1] − [5, 2] is [2, −1]"),
        ("the new state", before + change, "green", "3. Add it\nkey @ state is now [7, 1]"),
    ]
    sketch.label(30, 0.5, "Store the value [7, 1] under the key [1, 0, 0]")
    for place, (title, numbers, color, words) in enumerate(steps):
        grid = sketch.cells(
            7 + 20 * place,
            4.5,
            (3, 2),
            cell=(3, 2.2),
            color=color,
            strength=strength,
            text=numbers,
            title=title,
        )
        sketch.note(grid.bottom[0], 13.4, words)
        if place < 2:
            sketch.label(grid.right[0] + 7, grid.center[1], "+="[place], size=1.6)
