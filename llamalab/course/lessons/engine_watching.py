"""Right numbers do not prove that an engine will work in later lessons, so lesson 14 watches its calls."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Function
from llamalab.course.lessons.engine_parts import embed_tokens, remember
from llamalab.course.lessons.refusals import must_call, refuse_float64, unchanged
from llamalab.course.lessons.toy_engine import Feeding, run_block, toy_parts, toy_weights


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


def _unseen(name: str, value: np.ndarray) -> np.ndarray:
    return value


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

    def shows(self, name: str, right: np.ndarray) -> bool:
        """Whether `see` got this array under this name. An answer need not show every array."""
        found = np.ravel(self.shown.get(name, right))
        return found.size == np.size(right) and np.allclose(found, np.ravel(right), atol=1e-4)

    def require(self, **expected: np.ndarray) -> None:
        for name, right in expected.items():
            if not self.shows(name, right):
                raise WrongRecord(
                    f"The array that it gives to `see` as `{name}` is not the lesson's `{name}`"
                )


def _check_block_records(records: Records, x: np.ndarray, w: dict) -> None:
    h, turn = records.returned["norm"][0], toy_parts().turn
    q, k, v = ((h @ w[f"attn_{name}"].T).reshape(len(h), -1, 4) for name in "qkv")
    records.require(attn_norm=h, q=q, k=k, v=v, q_rope=turn(q, 0), k_rope=turn(k, 0))
    records.require(attn_heads=records.returned["attend"][-1], ffn_hidden=records.returned["swiglu"][-1])
    records.require(ffn_norm=records.returned["norm"][-1], out=records.result)
    # An answer may record the right `mid`, and then normalise another array. Its result shows that mistake.
    mid = x + records.returned["attend"][-1].reshape(len(x), -1) @ w["attn_output"].T
    if not records.shows("mid", mid):
        records.require(mid=records.given["norm"][-1])


def through_block(function: Function, feeding: Feeding) -> np.ndarray:
    weights, cache, my = toy_weights(feeding.dim), np.zeros((2, 8, 2, 4), np.float32), toy_parts()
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
    if result is None:  # the checker will ask whether a `return` is missing
        return result
    refuse_float64(result)
    _refuse_slicing(function, feeding)
    prompt = embed_tokens(table, feeding.steps[0])
    _check_block_records(Records(function, prompt, 0, w, np.zeros_like(cache)), prompt, w)
    return result


def _refuse_slicing(function: Function, feeding: Feeding) -> None:
    """Slicing the cache gives the right numbers here, but lesson 15's stores cannot be sliced."""
    weights, cache, my = toy_weights(feeding.dim), np.zeros((2, 8, 2, 4), np.float32), toy_parts()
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


def through_model(function: Function, feeding: Feeding) -> np.ndarray:
    """The comparison would pass over a block's values if they were not shown, or had a wrong name."""
    weights, caches, my = toy_weights(feeding.dim), np.zeros((3, 2, 8, 2, 4), np.float32), toy_parts()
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
