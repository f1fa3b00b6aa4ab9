"""Lesson 04, Live generation: top-p, min-p and stop strings."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise

RESCALE = "You kept the right tokens, but they no longer sum to 1. Divide by their sum."
FALLS_SHORT = "Rounding can leave the total of all the tokens just under `p`."


def top_p(probabilities: np.ndarray, p: float) -> np.ndarray:
    order = np.argsort(-probabilities)  # the likeliest first
    before = np.cumsum(probabilities[order]) - probabilities[order]  # the total of the likelier tokens
    kept = probabilities.copy()
    kept[order[before >= p]] = 0  # those had reached p without this token
    return kept / kept.sum()


def _top_p_cases() -> Iterator[tuple[np.ndarray, float]]:
    yield np.array([0.15, 0.5, 0.05, 0.3]), 0.7
    yield np.array([0.02, 0.08, 0.9]), 0.5
    yield np.array([0.25, 0.0625, 0.5, 0.1875]), 0.75  # reached exactly
    yield np.array([0.25, 0.625, 0.125]), 1.0
    yield np.full(4, 0.25), 0.5  # a tie at the cut
    yield np.random.default_rng(0).dirichlet(np.ones(50)), 0.9
    yield np.random.default_rng(0).dirichlet(np.ones(500)), 0.9  # hundreds survive
    yield np.random.default_rng(0).dirichlet(np.ones(5000)), 0.9  # and sometimes thousands
    yield np.array([0.2, 0.7, 0.1]), 1.0  # 0.7 + 0.2 + 0.1 rounds to just under 1


def _any_of_the_tied(function: Callable[..., Any], probabilities: np.ndarray, p: float) -> Any:
    """Among equally likely tokens any may be kept, so move the kept ones to the front."""
    given, kept = probabilities.copy(), function(probabilities, p)
    if np.shape(kept) != given.shape:
        return kept
    kept = np.array(kept)
    for value in np.unique(given):
        kept[given == value] = np.sort(kept[given == value])[::-1]
    return kept


def _top_p_slipped(slip: str, probabilities: np.ndarray, p: float) -> np.ndarray:
    order = np.argsort(probabilities if slip == "ascending" else -probabilities)
    order = np.arange(len(order)) if slip == "unsorted" else order
    ranked = probabilities[order]
    total = np.cumsum(ranked)
    keep = {"short": total <= p, "shorter": total < p, "past": total - ranked <= p}
    keep["ties"] = ranked >= ranked[total - ranked < p].min()
    if slip == "never reached":
        keep[slip] = np.arange(len(order)) <= np.argmax(total >= p)
    if slip == "off the end" and total[-1] < p:
        raise IndexError("no total reaches p")
    ranked = ranked * keep.get(slip, total - ranked < p)
    kept = ranked if slip == "left sorted" else ranked[np.argsort(order)]
    return kept if slip == "not rescaled" else kept / kept.sum()


TOP_P = Exercise(
    solution=top_p,
    starter='''
def top_p(probabilities, p):
    """(n,) -> (n,). Keep the fewest likeliest tokens whose total is at least p."""
    raise NotImplementedError
''',
    hints=[
        "`order = np.argsort(-probabilities)` lists the ids, likeliest first. `np.cumsum` gives running "
        "totals.",
        "Keep a token if the total of the tokens before it in that order is less than `p`.",
        "Call those totals `before`. Copy the array, set `kept[order[before >= p]] = 0`, and divide by the "
        "sum.",
    ],
    cases=_top_p_cases,
    observe=_any_of_the_tied,
    mistakes={
        partial(_top_p_slipped, slip): hint
        for slip, hint in {
            "short": (
                "You removed the token that takes the total past `p`. Keep it, or there may be no token left."
            ),
            "shorter": "Your tokens total less than `p`. Keep the one that reaches it, too.",
            "past": "When the total is exactly `p`, that is enough. You kept one token more.",
            "ties": (
                "You kept every token that ties with the last one. Keep only as many as you need to reach "
                "`p`."
            ),
            "unsorted": "You added up in the order of the ids. Begin with the likeliest token.",
            "ascending": "`np.argsort` puts the smallest first, so you kept the least likely tokens.",
            "left sorted": "The result is still sorted. Put each probability back in its token's place.",
            "not rescaled": RESCALE,
            "never reached": f"{FALLS_SHORT} Then keep every token. (`argmax` of all `False` is 0.)",
            "off the end": f"{FALLS_SHORT} Then keep every token, and look no further than the last.",
        }.items()
    },
)


def min_p(probabilities: np.ndarray, p: float) -> np.ndarray:
    kept = np.where(probabilities >= p * probabilities.max(), probabilities, 0)
    return kept / kept.sum()


def _min_p_cases() -> Iterator[tuple[np.ndarray, float]]:
    yield np.array([0.15, 0.5, 0.05, 0.3]), 0.2
    yield np.array([0.125, 0.5, 0.3125, 0.0625]), 0.25  # one is exactly at the threshold
    yield np.array([0.25, 0.625, 0.125]), 0.0
    yield np.array([0.5, 0.3, 0.15, 0.05]), 0.2  # the best at another place
    yield np.random.default_rng(0).dirichlet(np.ones(50)), 0.3


def _rescaled(kept: np.ndarray) -> np.ndarray:
    return kept / kept.sum()


MIN_P = Exercise(
    solution=min_p,
    starter='''
def min_p(probabilities, p):
    """(n,) -> (n,). Keep the tokens that are at least p times as likely as the best."""
    raise NotImplementedError
''',
    hints=[
        "The threshold is `p * probabilities.max()`. No sorting is needed.",
        "Use `np.where` to set the probabilities below the threshold to 0. Then divide by the sum.",
    ],
    cases=_min_p_cases,
    mistakes={
        lambda x, p: _rescaled(
            x * (x >= p)
        ): "The threshold is not `p` itself. It is `p` times the largest probability.",
        lambda x, p: _rescaled(x * (x > p * x.max())): (
            "Keep a token that is exactly at the threshold: use `>=`."
        ),
        lambda x, p: _rescaled(x * (x >= p * x.argmax())): (
            "`argmax` gives the best token's index. For its probability, use `max`."
        ),
        lambda x, p: x * (x >= p * x.max()): RESCALE,
        lambda x, p: _rescaled(x[x >= p * x.max()]): (
            "You removed tokens, so the ids of the rest have moved. Set them to 0 instead."
        ),
    },
)


def stop_at(pieces: "Iterable[str]", stop: str) -> "Iterator[str]":
    held = ""
    for piece in pieces:
        held += piece
        if stop in held:
            yield held[: held.index(stop)]
            return
        # Hold back the longest ending that could still grow into `stop`.
        safe = next(at for at in range(len(held) + 1) if stop.startswith(held[at:]))
        yield held[:safe]
        held = held[safe:]
    yield held  # the text is over, so this was not the start of `stop`


def _stop_at_cases() -> Iterator[tuple[list[str], str]]:
    yield ["Paris", ".", " It", " is"], "."
    yield ["Yes", ".\n", "Q", ":", " Why"], "\nQ:"
    yield ["a", "\nQ", "uiet", " day"], "\nQ:"
    yield ["The", " end", "\n"], "\nQ:"
    yield ["x", "a", "a", "a", "b", "y"], "aab"
    yield ["It is", " Lima. It", " is"], "."  # in the middle of a piece
    yield ["Note:", " hi"], "\nQ:"  # the colon is in `stop`, but cannot begin it
    yield ["Lima.\n\nQ:"], "\nQ:"  # white space before `stop` is part of the text
    yield ["a\nq: b"], "\nQ:"
    yield ["Well", " no... but"], "."  # more than once in a piece
    yield ["Hi", "", "\nUser", ":", " Bye"], "\nUser:"  # an empty piece, and a long wait


def _shown_by_then(function: Callable[..., Iterable[str]], pieces: list[str], stop: str) -> list[str]:
    """The text on the screen each time that `function` asks for a piece after the first, and at the end."""
    screen, moments = [""], []

    def source() -> Iterator[str]:
        for piece in pieces:
            yield piece
            moments.append("".join(screen))

    for text in function(source(), stop):
        screen.append(text)
    return [*moments, "".join(screen)]


def _stop_at_slipped(slip: str, pieces: Iterable[str], stop: str) -> Iterator[str]:
    held = ""
    for piece in list(pieces) if slip == "reads all" else pieces:
        held += piece
        if held.endswith(stop) if slip == "at the end" else stop in held:
            end = held.rindex(stop) if slip == "last" else held.index(stop)
            yield "" if slip == "drops" else held[: end + len(stop) * (slip == "keeps stop")]
            if slip == "breaks":
                break
            return
        starts = [at for at in range(len(held) + 1) if stop.startswith(held[at:])]
        safe = {
            "each piece": len(held),
            "holds all": 0,
            "fixed": max(len(held) - len(stop) + 1, 0),
            "whole only": 0 if starts[0] == 0 else len(held),
            "holds whole": 0 if starts[0] < len(held) else len(held),
            "shortest": starts[-2:][0],
            "minus zero": starts[0] if starts[0] < len(held) else 0,
        }.get(slip, starts[0])
        yield held[:safe]
        held = held[safe:]
    if slip != "no flush":
        yield held


def _stop_at_too_late(pieces: Iterable[str], stop: str) -> Iterator[str]:
    text = ""
    for piece in pieces:
        shown, text = len(text), text + piece
        yield text.split(stop)[0][shown:]
        if stop in text:
            return


STOP_AT = Exercise(
    solution=stop_at,
    starter='''
def stop_at(pieces, stop):
    """Yield the text before `stop`, each part as soon as it is safe to show."""
    raise NotImplementedError
''',
    hints=[
        "Keep the text that you have not yet yielded in a string, `held`. Add each piece to it, and check "
        "whether it contains `stop`.",
        "If it does not, find the first index `at` for which `stop.startswith(held[at:])`. Yield "
        "`held[:at]`, and keep the rest.",
        "When the pieces run out, yield whatever is still held.",
    ],
    cases=_stop_at_cases,
    observe=_shown_by_then,
    observed="left on the screen, piece by piece,",
    mistakes={
        _stop_at_too_late: "You stop in the right place, but the start of `stop` is already on the screen.",
        **{
            partial(_stop_at_slipped, slip): hint
            for slip, hint in {
                "each piece": "You look inside each piece, but a stop string can be spread over several.",
                "keeps stop": "The stop string itself should not be shown.",
                "holds all": "The text is right, but it all comes at the end. Yield what is safe as you go.",
                "minus zero": (
                    "When nothing should be held back, you hold back everything. Note that `held[:-0]` is "
                    "empty."
                ),
                "fixed": "You hold back more than you need. Hold only an ending that `stop` starts with.",
                "whole only": "The start of `stop` can come after other text in a piece. Hold that ending.",
                "holds whole": (
                    "Only the end of your text could be the start of `stop`, but you hold back all of it. "
                    "Yield the earlier part at once."
                ),
                "shortest": "When several endings could begin `stop`, hold the longest.",
                "at the end": "`stop` can end in the middle of a piece. Look for it with `stop in held`.",
                "last": "If a piece contains `stop` more than once, end at the first.",
                "drops": "The text just before `stop`, in the same piece, is lost. Yield it, then return.",
                "breaks": "After `break`, the `yield` below the loop still runs. Use `return`.",
                "reads all": "You read every piece before you yield any. Yield inside the loop over them.",
                "no flush": "When the pieces run out, what you are holding is lost. Yield it after the loop.",
            }.items()
        },
    },
)

EXERCISES = [TOP_P, MIN_P, STOP_AT]
