"""Lesson 14's block and forward pass, and the toy model that answers are tried on."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab import rope
from llamalab.backends import reference
from llamalab.course.exercise import Function
from llamalab.course.lessons.engine_parts import embed_tokens, remember


def run_block(x: np.ndarray, start: int, w: dict, cache: np.ndarray, my: "Any", see: "Any") -> np.ndarray:
    h = see("attn_norm", my.norm(x, w["attn_norm"]))
    q = see("q", (h @ w["attn_q"].T).reshape(len(x), -1, my.head_size))
    k = see("k", (h @ w["attn_k"].T).reshape(len(x), -1, my.head_size))
    v = see("v", (h @ w["attn_v"].T).reshape(len(x), -1, my.head_size))
    q, k = see("q_rope", my.turn(q, start)), see("k_rope", my.turn(k, start))
    keys, values = my.remember(cache[0], k, start), my.remember(cache[1], v, start)
    heads = see("attn_heads", my.attend(q, keys, values))
    x = see("mid", x + heads.reshape(len(x), -1) @ w["attn_output"].T)

    h = see("ffn_norm", my.norm(x, w["ffn_norm"]))
    hidden = see("ffn_hidden", my.swiglu(h @ w["ffn_gate"].T, h @ w["ffn_up"].T))
    return see("out", x + hidden @ w["ffn_down"].T)


def run_model(
    ids: list[int], start: int, weights: dict, cache: np.ndarray, my: "Any", see: "Any"
) -> np.ndarray:
    x = see("embed", my.embed_tokens(weights["token_embd"], ids))
    for i, w in enumerate(weights["blocks"]):
        x = my.run_block(x, start, w, cache[i], my, lambda name, value, i=i: see(f"blk.{i}.{name}", value))
    h = see("output_norm", my.norm(x, weights["output_norm"]))
    return h @ weights["output"].T


def toy_parts() -> SimpleNamespace:
    """What the lesson calls `my`, for heads of 4. It is ours, so that each exercise stands alone."""
    cos, sin = rope.precompute(8, 4, 100.0)

    def attend(q: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        return reference.attention_mix(reference.softmax(reference.attention_scores(q, keys, 0.5)), values)

    return SimpleNamespace(
        head_size=4,
        norm=lambda x, weight: reference.rmsnorm(x, weight, 1e-5),
        turn=lambda x, start: reference.rope(x, cos[start:][: len(x)], sin[start:][: len(x)], "adjacent"),
        attend=attend,
        swiglu=reference.swiglu,
        embed_tokens=embed_tokens,
        remember=remember,
        run_block=run_block,
    )


def toy_weights(dim: int) -> dict[str, Any]:
    random = np.random.default_rng(14)
    shapes = dict(attn_q=(16, dim), attn_k=(8, dim), attn_v=(8, dim), attn_output=(dim, 16))
    shapes |= dict(ffn_gate=(24, dim), ffn_up=(24, dim), ffn_down=(dim, 24))

    def matrix(*shape: int) -> np.ndarray:
        return random.normal(0, 0.3, shape).astype(np.float32)

    def block() -> dict[str, np.ndarray]:
        norms = {"attn_norm": 1 + matrix(dim), "ffn_norm": 1 + matrix(dim)}
        return norms | {name: matrix(*shape) for name, shape in shapes.items()}

    ends = dict(
        token_embd=matrix(10, dim).astype(np.float16), output_norm=1 + matrix(dim), output=matrix(10, dim)
    )
    return {**ends, "blocks": [block(), block(), block()]}


@dataclass(repr=False)
class Feeding:
    """The ids for each of several calls that share a cache."""

    steps: list[list[int]]
    dim: int = 16  # the toy model's four query heads hold 16 numbers, whatever its dim

    def results(self, call: Function) -> np.ndarray:
        starts = np.cumsum([0, *map(len, self.steps)]).tolist()
        for ids, start in zip(self.steps, starts, strict=False):
            result = call(ids, start)
        return result

    def __repr__(self) -> str:
        model = "a toy model" if self.dim == 16 else f"a toy model with dim {self.dim} and 4 heads of 4"
        return f"<{model}, and the ids {', then '.join(map(str, self.steps))}>"
