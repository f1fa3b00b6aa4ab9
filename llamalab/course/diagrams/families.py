"""Lesson 20: the parts of a block that have changed since GPT-2."""

import numpy as np

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Box, Sketch


@register("gpt2-and-llama", width=56, height=35)
def gpt2_and_llama(sketch: Sketch) -> None:
    """Two blocks, with each part of one level with the same part of the other."""
    parts = {
        "GPT-2": [
            ("Embedding", "token's row + position's row"),
            ("LayerNorm", ""),
            ("Attention", "12 query heads\n12 KV heads"),
            ("LayerNorm", ""),
            ("MLP", "up, GELU, down"),
        ],
        "Llama (SmolLM2)": [
            ("Embedding", "token's row"),
            ("RMSNorm", ""),
            ("Attention", "9 query heads\n3 KV heads, RoPE"),
            ("RMSNorm", ""),
            ("MLP", "gate and up, SwiGLU, down"),
        ],
    }
    for left, (name, steps) in zip((0, 30), parts.items(), strict=True):
        sketch.label(left + 13, 0.8, name, size=1.5, weight="bold")
        _large_box(sketch, left, 2.5, 26, 4, *steps[0], color="grey")
        stream = left + 2
        sketch.arrow((stream, 6.5), (stream, 35), lw=3.5, head=1.1)
        for top, height, norm, layer, color in (
            (8, 5.6, steps[1], steps[2], "green"),
            (22, 4.2, steps[3], steps[4], "blue"),
        ):
            first = _large_box(sketch, left + 6, top, 20, 2.8, *norm, color="orange")
            second = _large_box(sketch, left + 6, top + 4.4, 20, height, *layer, color=color)
            sketch.arrow((stream, first.left[1]), first.left)
            sketch.arrow(first.bottom, second.top)
            level = second.bottom[1] + 1.6
            plus = sketch.box(stream - 1.1, level - 1.1, 2.2, 2.2, "+", color="grey", strength=0, zorder=3.5)
            sketch.arrow(second.bottom, (second.bottom[0], level), plus.right)
        sketch.label(stream + 1.2, 34.3, "residual stream", ha="left")


def _large_box(
    sketch: Sketch, x: float, y: float, width: float, height: float, title: str, detail: str, *, color: str
) -> Box:
    """A box whose text can be read from the back of a room."""
    box = sketch.box(x, y, width, height, color=color, strength=0.3, lw=1.6)
    middle, level = box.center
    sketch.label(middle, level - 0.75 * len(detail.splitlines()), title, size=1.3, weight="bold")
    if detail:
        sketch.label(middle, level + 0.9, detail, size=1.15)
    return box


@register("hybrid", width=56, height=13)
def hybrid(sketch: Sketch) -> None:
    """Four blocks of Qwen3.5, and what each keeps between passes."""
    for place in range(4):
        is_attention = place == 3
        title, color = ("Attention", "orange") if is_attention else ("Delta rule", "green")
        block = _large_box(sketch, 2.5 + 13.5 * place, 0, 10.5, 4.4, title, "and an MLP", color=color)
        sketch.arrow((block.x - 2.5, block.left[1]), block.left, lw=3, head=1)
        shape = (4, 8) if is_attention else (4, 4)
        left = block.bottom[0] - 0.5 * shape[1]
        kept = sketch.cells(left, 6, shape, cell=1.0, color=color, strength=0.5)
        sketch.line(block.bottom, kept.top)
        words = "a KV cache,\nwhich grows" if is_attention else "a state of\na fixed size"
        sketch.label(kept.bottom[0], 11.8, words, size=1.1)


@register("gated-deltanet", width=56, height=31)
def gated_deltanet(sketch: Sketch) -> None:
    """What stands in the place of attention in a recurrent block."""
    norm = _large_box(sketch, 0, 0, 56, 2.8, "RMSNorm of the residual stream", "", color="orange")
    qkv = _large_box(sketch, 0, 4.6, 24, 2.8, "× a matrix", "", color="blue")
    convolution = _large_box(sketch, 0, 9.2, 24, 2.8, "Short convolution", "", color="purple")
    unit = _large_box(sketch, 0, 13.8, 16, 2.8, "L2 norm", "", color="orange")
    dials = _large_box(sketch, 26, 4.6, 17, 4.2, "× two matrices", "results from 0 to 1", color="blue")
    gate = _large_box(sketch, 45, 4.6, 11, 2.8, "× a matrix", "", color="blue")
    rule = _large_box(sketch, 0, 19.6, 43, 4.2, "Delta rule", "your function, in each head", color="purple")
    out = _large_box(sketch, 0, 25.6, 56, 2.8, "RMSNorm, the gate, and × a matrix", "", color="blue")
    arrows = [
        (12, norm, qkv, ""), (12, qkv, convolution, ""), (8, convolution, unit, ""), (34.5, norm, dials, ""),
        (50.5, norm, gate, ""), (4, unit, rule, "q"), (12, unit, rule, "k"), (20, convolution, rule, "v"),
        (30, dials, rule, "decay"), (38, dials, rule, "beta"), (50.5, gate, out, "gate"),
        (21.5, rule, out, ""),
    ]  # fmt: skip
    for x, source, target, name in arrows:
        sketch.arrow((x, source.bottom[1]), (x, target.y), lw=1.5)
        sketch.label(x + 0.7, 17.9, name, size=1.15, ha="left")
    sketch.arrow(out.bottom, (28, 31), lw=1.5)
    sketch.label(29, 30, "added to the residual stream", size=1.15, ha="left")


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


@register("cache-designs", width=62, height=15)
def cache_designs(sketch: Sketch) -> None:
    """What one block keeps of six tokens, with four query heads."""
    tokens = [f"token {token}" for token in range(6)]
    designs = [
        (5, 4, "multi-head", "a key and a value\nfor every head", 0.5),
        (19, 2, "grouped-query", "one for each\ngroup of heads", 0.5),
        (31, 1, "latent", "one short vector\ngives every head's\nkey and value", 0.5),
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
