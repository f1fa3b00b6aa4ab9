"""Lesson 14, Your own engine: a block and the forward pass, tried on a toy model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab import rope
from llamalab._errors import LlamalabError
from llamalab.backends import reference
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.engine_parts import EMBED_TOKENS, REMEMBER, SPEAK, embed_tokens, remember
from llamalab.course.lessons.refusals import must_call, unchanged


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


def _unseen(name: str, value: np.ndarray) -> np.ndarray:
    return value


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


def _toy_weights(dim: int) -> dict[str, Any]:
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


def _feeding_cases() -> Iterator[tuple[Feeding]]:
    for steps in ([[3]], [[3, 1, 4]], [[3, 1, 4], [1]], [[2, 7], [1, 8, 2]], [[2, 7], [1, 8, 2], [8]]):
        yield (Feeding(steps),)
    yield (Feeding([[3, 1, 4]], dim=12),)


class Bypassed(LlamalabError):
    pass


class Swapped(LlamalabError):
    pass


class TurnedLate(LlamalabError):
    pass


class TurnedTooFar(LlamalabError):
    pass


class WrongRecord(LlamalabError):
    pass


class Records:
    """One prefill by an answer: the arrays that it gave to `see`, and its calls of the parts of `my`.

    With the wrong array under a name, the lesson's comparison would blame an engine that is right. We judge
    the arrays by the answer's own calls, because the solution is not available while a notebook is graded.
    """

    def __init__(self, function: Function, *arguments: Any) -> None:
        self.shown: dict[str, np.ndarray] = {}
        self.given: dict[str, list[np.ndarray]] = defaultdict(list)  # each call's first argument
        self.returned: dict[str, list[np.ndarray]] = defaultdict(list)
        my = toy_parts()
        for name in ("norm", "attend", "swiglu"):
            setattr(my, name, partial(self._call, name, getattr(my, name)))
        self.result = function(*arguments, my, self._see)

    def _see(self, name: str, value: np.ndarray) -> np.ndarray:
        self.shown[name] = np.copy(value)
        return value

    def _call(self, name: str, part: Function, *arguments: Any, **options: Any) -> np.ndarray:
        result = part(*arguments, **options)
        self.given[name].append(np.copy([*arguments, *options.values()][0]))
        self.returned[name].append(np.copy(result))
        return result

    def require(self, **expected: np.ndarray) -> None:
        for name, right in expected.items():
            found = np.ravel(self.shown.get(name, right))
            if found.size != np.size(right) or not np.allclose(found, np.ravel(right), atol=1e-4):
                raise WrongRecord(
                    f"The array that it gives to `see` as `{name}` is not the lesson's `{name}`"
                )


def _check_block_records(records: Records, w: dict) -> None:
    h, turn = records.returned["norm"][0], toy_parts().turn
    q, k, v = ((h @ w[f"attn_{name}"].T).reshape(len(h), -1, 4) for name in "qkv")
    records.require(attn_norm=h, q=q, k=k, v=v, q_rope=turn(q, 0), k_rope=turn(k, 0))
    records.require(attn_heads=records.returned["attend"][-1], ffn_hidden=records.returned["swiglu"][-1])
    records.require(mid=records.given["norm"][-1], ffn_norm=records.returned["norm"][-1], out=records.result)


def _through_block(function: Function, feeding: Feeding) -> np.ndarray:
    weights, cache, my = _toy_weights(feeding.dim), np.zeros((2, 8, 2, 4), np.float32), toy_parts()
    table, w = weights["token_embd"], weights["blocks"][0]

    def watched_attend(q: np.ndarray, keys: np.ndarray, values: np.ndarray) -> Any:
        if np.shares_memory(keys, cache[1]) and np.shares_memory(values, cache[0]):
            raise Swapped("Attention got its keys from `cache[1]`, and its values from `cache[0]`")
        stored = cache[0][: len(keys)]
        if not np.array_equal(keys, stored) and np.array_equal(keys, toy_parts().turn(stored, 0)):
            raise TurnedLate("Turn the keys before you remember them. Lesson 15 moves them to other slots")
        return toy_parts().attend(q, keys, values)

    def call(ids: list[int], start: int) -> Any:
        x, end = embed_tokens(table, ids), start + len(ids)

        def watched_turn(x: np.ndarray, start: int) -> Any:
            """Scores depend only on distances, so the result would hide a shift of every position."""
            if start + len(x) > end:
                raise TurnedTooFar("It turns the tokens past their positions. The first one is at `start`")
            return toy_parts().turn(x, start)

        my.turn = watched_turn
        with (
            unchanged({"x": x, "w": w}),
            must_call(my, "swiglu", "in the MLP"),
            must_call(my, "attend", "for the attention"),
            must_call(my, "norm", "twice: before the attention, and before the MLP", times=2),
        ):
            return function(x, start, w, cache, my, _unseen)

    my.attend = watched_attend
    result = feeding.results(call)
    _refuse_slicing(function, feeding)
    prompt = embed_tokens(table, feeding.steps[0])
    _check_block_records(Records(function, prompt, 0, w, np.zeros_like(cache)), w)
    return result


def _refuse_slicing(function: Function, feeding: Feeding) -> None:
    """Slicing the cache gives the right numbers here, but lesson 15's stores cannot be sliced."""
    weights, cache, my = _toy_weights(feeding.dim), np.zeros((2, 8, 2, 4), np.float32), toy_parts()
    x = embed_tokens(weights["token_embd"], feeding.steps[0])
    attended: list[np.ndarray] = []

    def watched_attend(q: np.ndarray, keys: np.ndarray, values: np.ndarray) -> Any:
        attended.extend([keys, values])
        return toy_parts().attend(q, keys, values)

    my.remember = lambda stored, new, start: remember(stored.copy(), new, start)  # leaves the cache empty
    my.attend = watched_attend
    function(x, 0, weights["blocks"][0], cache, my, _unseen)
    if cache.any():
        raise Bypassed("It writes to the cache without `my.remember`, which later lessons replace")
    if any(len(rows) == len(x) and np.shares_memory(rows, cache) for rows in attended):
        raise Bypassed("Attend to what `my.remember` returns. Lesson 15's cache cannot be sliced")


class Misnamed(LlamalabError):
    pass


def _through_model(function: Function, feeding: Feeding) -> np.ndarray:
    """The comparison would pass over a block's values if they were not shown, or had a wrong name."""
    weights, caches, my = _toy_weights(feeding.dim), np.zeros((3, 2, 8, 2, 4), np.float32), toy_parts()
    block_norm = {"norm": my.norm}  # so that a block's norms do not count as the last norm
    shown: list[str] = []

    def note(name: str, value: np.ndarray) -> np.ndarray:
        shown.append(name)
        return value

    def watched_block(x: np.ndarray, start: int, w: dict, cache: np.ndarray, my: Any, see: Any) -> np.ndarray:
        i = [np.array_equal(w["attn_q"], block["attn_q"]) for block in weights["blocks"]].index(True)
        if np.shape(cache) != caches[i].shape or not np.shares_memory(cache[0], caches[i][0]):
            raise LlamalabError(f"Block {i} must get `cache[{i}]`, where it keeps its own keys and values")
        shown.clear()
        out = run_block(x, start, w, cache, SimpleNamespace(**vars(my) | block_norm), see)
        if not shown:
            raise Misnamed(f"blk.{i}.out never reached `see`")
        if shown[-1] != f"blk.{i}.out":
            raise Misnamed(f"blk.{i}.out was shown as {shown[-1]!r}")
        return out

    def call(ids: list[int], start: int) -> Any:
        with (
            unchanged({"ids": ids, "weights": weights}),
            must_call(my, "norm", "after the last block, with `weights['output_norm']`"),
            must_call(my, "run_block", "for each block"),
            must_call(my, "embed_tokens", "to pick the rows, and to convert them from F16"),
        ):
            return function(ids, start, weights, caches, my, note)

    my.run_block = watched_block
    result = feeding.results(call)
    records = Records(function, feeding.steps[0], 0, weights, np.zeros_like(caches))
    embedded = embed_tokens(weights["token_embd"], feeding.steps[0])
    records.require(embed=embedded, output_norm=records.returned["norm"][-1])
    return result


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
    observe=_through_block,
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
    observe=_through_model,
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
