"""Lesson 14, Your own engine: a block and the forward pass, tried on a toy model."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab.backends import reference
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.engine_parts import EMBED_TOKENS, REMEMBER, SPEAK
from llamalab.course.lessons.engine_watching import through_block, through_model
from llamalab.course.lessons.toy_engine import Feeding, run_block, run_model


def _feeding_cases() -> Iterator[tuple[Feeding]]:
    for steps in ([[3]], [[3, 1, 4]], [[3, 1, 4], [1]], [[2, 7], [1, 8, 2]], [[2, 7], [1, 8, 2], [8]]):
        yield (Feeding(steps),)
    yield (Feeding([[3, 1, 4]], dim=12),)


def _slipped_block(slip: str, x: Any, start: int, w: dict, cache: np.ndarray, my: Any, see: Any) -> Any:
    """The solution, with one weight, one part or one value along the way changed."""
    seen: dict[str, np.ndarray] = {}
    swaps = {
        "one norm": {"ffn_norm": w["attn_norm"]},
        "gate": {"ffn_gate": w["ffn_up"], "ffn_up": w["ffn_gate"]},
        "q untransposed": {"attn_q": w["attn_q"].T},
        "output untransposed": {"attn_output": w["attn_output"].T},
    }
    parts = {
        "no start": {"turn": lambda x, _: my.turn(x, 0)},
        "no cache": {"remember": lambda _, new, at: new},
        "one store": {"remember": lambda _, new, at: my.remember(cache[0], new, at)},
        "real size": {"head_size": 64},
        "real attend": {"attend": lambda q, keys, values: my.attend(q * (4 / 64) ** 0.5, keys, values)},
    }
    edits: dict[tuple[str, str], Function] = {
        ("no rope", "q_rope"): lambda _: seen["q"],
        ("no rope", "k_rope"): lambda _: seen["k"],
        ("raw queries", "q_rope"): lambda _: seen["q"],
        ("raw keys", "k_rope"): lambda _: seen["k"],
        ("keys from 0", "k_rope"): lambda _: my.turn(seen["k"], 0),
        ("turned values", "v"): lambda v: my.turn(v, start),
        ("shape of x", "attn_heads"): lambda heads: heads.reshape(x.shape),
        ("replaced", "mid"): lambda mid: mid - x,
        ("added to norm", "mid"): lambda mid: mid - x + seen["attn_norm"],
        ("old stream", "ffn_norm"): lambda _: my.norm(x, w["ffn_norm"]),
        ("lost stream", "out"): lambda out: out - seen["mid"],
        ("lost attention", "out"): lambda out: out - seen["mid"] + x,
    }

    def edit(name: str, value: np.ndarray) -> np.ndarray:
        seen[name] = edits.get((slip, name), lambda same: same)(value)
        return seen[name]

    changed = SimpleNamespace(**vars(my) | parts.get(slip, {}))
    return run_block(x, start, w | swaps.get(slip, {}), cache, changed, edit)


RUN_BLOCK = Exercise(
    solution=run_block,
    starter='''
def run_block(x, start, w, cache, my, see):
    """x: (tokens, dim), the first at position start -> (tokens, dim)."""
    h = see("attn_norm", my.norm(x, w["attn_norm"]))
    q = see("q", (h @ w["attn_q"].T).reshape(len(x), -1, my.head_size))
    raise NotImplementedError
''',
    hints=[
        "Follow the table, one line of code to a row. Every matrix is used as `h @ w[name].T`.",
        "`keys = my.remember(cache[0], k, start)`, with `k` already turned. The values go in `cache[1]`.",
        "Join the heads with `.reshape(len(x), -1)` before `attn_output`. Both halves end in `x = x + ...`.",
    ],
    cases=_feeding_cases,
    observe=through_block,
    mistakes={
        partial(_slipped_block, slip): hint
        for slip, hint in {
            "one norm": "You used `attn_norm`'s weights twice. The second norm has its own, `ffn_norm`.",
            "gate": "Gate and up have changed places. It is `my.swiglu(gate, up)`.",
            "q untransposed": "`attn_q` needs its `.T`. It is square, so NumPy could not tell you.",
            "output untransposed": "`attn_output` needs its `.T`. It is square, so NumPy could not tell you.",
            "no start": "The prefill is right, but later calls turn from 0. Give `my.turn` the `start`.",
            "keys from 0": "The keys are turned from position 0 in every call. They need `start` too.",
            "no cache": "Later tokens cannot see the earlier ones. Give `my.remember` the `start`, and "
            "attend to what it returns.",
            "one store": "The values overwrote the keys. Keys go in `cache[0]`, and values in `cache[1]`.",
            "real size": "The shapes do not fit. Check that each matrix has its `.T`. Use `my.head_size` and "
            "`-1` to reshape, and `my.turn` for RoPE, since the toy model's sizes are not the real model's.",
            "real attend": "`attend` scales the scores for the real model's heads. Call `my.attend`.",
            "shape of x": "In some models, a token's heads do not hold `dim` numbers in all. Join them with "
            "`.reshape(len(x), -1)`.",
            "no rope": "Nothing was turned. The queries and the keys both go through `my.turn`.",
            "raw queries": "The queries were not turned to their positions. They need `my.turn` and `start`.",
            "raw keys": "Attention got keys that were never turned. Turn them before you remember them.",
            "turned values": "You turned the values too. RoPE is for queries and keys alone.",
            "replaced": "Attention's output replaced the stream. Add it to `x`.",
            "added to norm": "You added to the normalised copy. The stream itself, `x`, is never normalised.",
            "old stream": "The MLP read the block's input. It should read `mid`.",
            "lost stream": "You returned the MLP's output alone. Add it to `mid`.",
            "lost attention": "You added the MLP's output to the block's input. Add it to `mid`.",
        }.items()
    },
    atol=1e-4,
)


def _slipped_model(
    slip: str, ids: list[int], start: int, weights: dict, cache: Any, my: Any, see: Any
) -> Any:
    x = first = my.embed_tokens(weights["token_embd"], ids)
    for i, w in enumerate(weights["blocks"]):
        prefix = "" if slip == "no number" else f"blk.{i}."
        given, at = first if slip == "no chain" else x, 0 if slip == "no start" else start
        out = my.run_block(given, at, w, cache[i], my, lambda name, value, p=prefix: see(p + name, value))
        x = x + out if slip == "added" else out
    h = my.norm(x, weights["output_norm"])
    logits = h @ weights["token_embd" if slip == "tied" else "output"].T
    return {"last row": logits[-1], "no output": h, "softmax": reference.softmax(logits)}.get(slip, logits)


RUN_MODEL = Exercise(
    solution=run_model,
    starter='''
def run_model(ids, start, weights, cache, my, see):
    """ids: a list, the first at position start -> logits, (tokens, vocabulary)."""
    raise NotImplementedError
''',
    hints=[
        "Start with `x = my.embed_tokens(weights['token_embd'], ids)`.",
        "With `enumerate(weights['blocks'])`: `x = my.run_block(x, start, w, cache[i], my, ...)`.",
        "Finish with `my.norm` and `weights['output_norm']`, and then `@ weights['output'].T`.",
    ],
    cases=_feeding_cases,
    observe=through_model,
    mistakes={
        partial(_slipped_model, slip): hint
        for slip, hint in {
            "no chain": "Every block got the embedding. Each should get the output of the block before.",
            "added": "A block returns the whole stream, its input included. Write `x = `, and not `x += `.",
            "no number": "Give block `i` a `see` that puts `f'blk.{i}.'` before each name, counting from 0.",
            "no start": "The prefill is right, but each later call begins again at 0. Pass `start` on.",
            "tied": "You scored with `token_embd`. Not every model ties the two, so use `weights['output']`.",
            "last row": "Return a 2-D array with a row for every token, even when there is only one.",
            "no output": "These are not logits yet. Multiply by `weights['output'].T`.",
            "softmax": "These are probabilities. Return the logits as they are.",
        }.items()
    },
    atol=1e-4,
)


EXERCISES = [EMBED_TOKENS, REMEMBER, RUN_BLOCK, RUN_MODEL, SPEAK]
