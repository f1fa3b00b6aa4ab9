"""Lesson 19, Steering: the tokens that a state machine allows, and a steering vector."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.refusals import as_a_mask

Rows = list[np.ndarray]


def allowed_tokens(machine: list[dict[str, int]], state: int, pieces: list[str], eos: int) -> np.ndarray:
    def survives(piece: str) -> bool:
        at = state
        for character in piece:
            if character not in machine[at]:
                return False
            at = machine[at][character]
        return True

    allowed = np.array([survives(piece) for piece in pieces])
    allowed[eos] = state == len(machine) - 1  # whatever its spelling
    return allowed


def _allowed_cases() -> Iterator[tuple[list[dict[str, int]], int, list[str], int]]:
    number = [{"[": 1}, {"4": 2, "7": 2}, {"0": 2, "2": 2, "4": 2, "7": 2, "]": 3}, {}]
    pieces = ["4", "42", "7]", "0", "4th", "]", "<end>"]
    yield number, 1, pieces, 6
    yield number, 3, pieces, 6
    yield number, 2, ["<end>", "]]", "20", "2]", "]2", "2x", "]x", "["], 0
    yield number, 0, ["[", "<end>", "[7]", "[0", "[[", "7"], 1
    back_to_zero = [{"a": 1}, {"b": 0, "!": 2}, {}]
    yield back_to_zero, 1, ["b", "ba", "bab", "bb", "ba!", "!a", "<end>"], 6
    yield [{"e": 1}, {"n": 1, "d": 1}], 0, ["e", "end", "n", "en"], 1  # EOS is spelt like a legal text
    yield [{"e": 1}, {"n": 1, "d": 1}], 1, ["e", "dn", "<end>"], 2  # the text may end, or go on
    yield (
        number,
        1,
        ["42x", "4x2", "<end>", "4207]", "4207]]", "7020247x"],
        2,
    )  # the last character counts too
    yield number, 3, ["<end>", "]", "<end>"], 0  # EOS has the id 0, and another token has its text
    yield [{" ": 1}, {"a": 2}, {}], 0, [" a", "a", " ", " a ", "<end>"], 4  # a space is a character
    yield [{"A": 1}, {"b": 1}], 0, ["A", "a", "Ab", "AB", "<end>"], 4  # upper and lower case differ
    yield [{"<": 1}, {"b": 1, ">": 2}, {}], 0, ["<", "<b>", "<end>"], 2  # only EOS is special
    yield [{"a": 1}, {"a": 2}, {"a": 2}], 1, ["a", "b", "<end>"], 2  # the same arrows as the last state
    yield [{"a": 1}, {"b": 2}, {"c": 3, "d": 4}, {}, {}], 3, ["a", "<end>"], 1  # a dead end, but not the last
    yield number, 1, ["4", "]", "4", "<end>"], 3  # two tokens have the same text
    yield number, 1, ["4", "]", "4"], 2  # an earlier token has the text of EOS


def _allowed_slipped(
    slip: str, machine: list[dict[str, int]], state: int, pieces: list[str], eos: int
) -> Any:
    def survives(piece: str) -> bool:
        at = 0 if slip == "from the start" else state
        for character in {"first only": piece[:1], "stripped": piece.strip()}.get(slip, piece):
            if character not in machine[at] or (slip == "zero" and not machine[at][character]):
                return False
            at = at if slip == "stays" else machine[at][character]
            if slip == "stops at zero" and at == 0:
                break
            if slip == "stops at the end" and at == len(machine) - 1:
                break
        if slip == "ends at zero":
            return at != 0
        return at == len(machine) - 1 or slip != "must finish"

    allowed, at_end = np.array([survives(piece) for piece in pieces]), state == len(machine) - 1
    endings = {
        "no eos": allowed[eos], "eos always": True, "eos as text": at_end or allowed[eos],
        "eos if stuck": not machine[state],
    }  # fmt: skip
    allowed[-1 if slip == "eos last" else eos] = endings.get(slip, at_end)
    if slip == "inverted":
        return ~allowed
    if slip in ("int", "float"):
        return allowed.astype(slip)
    return np.flatnonzero(allowed) if slip == "ids" else allowed


ALLOWED_TOKENS = Exercise(
    solution=allowed_tokens,
    starter='''
def allowed_tokens(machine, state, pieces, eos):
    """pieces: each token's text, by id; eos: the id of EOS
    -> booleans, (len(pieces),): True for each token that may come next."""
    raise NotImplementedError
''',
    hints=[
        "Write a small function for one piece. Start at `state`, and follow one arrow for each character.",
        "If `character not in machine[at]`, the piece fails. Otherwise `at = machine[at][character]`.",
        "Make an array of the answers. Last of all, set `allowed[eos] = state == len(machine) - 1`.",
    ],
    cases=_allowed_cases,
    observe=as_a_mask,
    mistakes={
        partial(_allowed_slipped, slip): hint
        for slip, hint in {
            "first only": "You test only a token's first character. Each one needs an arrow to follow.",
            "stays": "You test every character in the same state. Each one moves the machine on.",
            "from the start": "Your walks begin at state 0. Begin at `state`.",
            "must finish": "A token need not reach the last state. It only has to stay on the arrows.",
            "zero": "State 0 is a real state, but Python takes 0 as false. Test with `in`, or `is None`.",
            "stops at zero": "Your walk stops at state 0, which Python takes as false. Test with `is None`.",
            "stops at the end": "Your walk stops at the last state. Any characters left need arrows too.",
            "ends at zero": "A token may end in state 0, which Python takes as false. Test with `is None`.",
            "stripped": "A space is a character too, and it needs an arrow. Do not strip the pieces.",
            "no eos": "You treat EOS like any other text. Find it by its id, and allow it only at the end.",
            "eos always": "EOS is allowed too early. Allow it only if you were given the last state.",
            "eos as text": "EOS got through by its spelling. Only the state decides whether it is allowed.",
            "eos if stuck": "The last state is `len(machine) - 1`. EOS is allowed there, even with arrows.",
            "eos last": "EOS is not always the last token. Its id is `eos`.",
            "inverted": "Your mask is the wrong way round. True means that the token may come next.",
            "ids": "Those are the right tokens' ids. Return True or False for every token instead.",
            "int": "Your array holds the integers 1 and 0. Make it with `dtype=bool`.",
            "float": "Your array holds the floats 1.0 and 0.0. Make it with `dtype=bool`.",
        }.items()
    },
)


def steering_vector(positive: list[np.ndarray], negative: list[np.ndarray]) -> np.ndarray:
    towards = np.mean([states[-1] for states in positive], axis=0)  # (dim,)
    away = np.mean([states[-1] for states in negative], axis=0)
    return towards - away


def _vector_cases() -> Iterator[tuple[Rows, Rows]]:
    yield [np.array([[9.0, 9], [3, 1]]), np.array([[7.0, 8], [0, 0], [5, 3]])], [np.array([[9.0, 9], [1, 4]])]
    random = np.random.default_rng(0)
    for lengths in ([(3, 4, 2), (5, 2, 3)], [(4,), (1, 6, 2, 3)]):
        positive, negative = ([random.normal(size=(tokens, 7)) for tokens in side] for side in lengths)
        yield positive, negative


def _contrast(summary: Callable[[Rows], Any]) -> Function:
    return lambda positive, negative: summary(positive) - summary(negative)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


STEERING_VECTOR = Exercise(
    solution=steering_vector,
    starter='''
def steering_vector(positive, negative):
    """Two lists of (tokens, dim) arrays, one array for each prompt -> (dim,)."""
    raise NotImplementedError
''',
    hints=[
        "`states[-1]` is a prompt's last row. Collect those of each side in a list.",
        "`np.mean(rows, axis=0)` averages over the prompts. Subtract the negative side's mean.",
    ],
    cases=_vector_cases,
    atol=1e-5,
    mistakes={
        lambda p, n: steering_vector(
            n, p
        ): "Your vector points to the negative side. Subtract the other way.",
        _contrast(lambda side: np.concatenate(side).mean(axis=0)): (
            "You pool all the tokens, and the first ones' massive activations with them. Take each last row."
        ),
        _contrast(lambda side: np.mean([states.mean(axis=0) for states in side], axis=0)): (
            "You average over each prompt's tokens. Take only its last row."
        ),
        _contrast(lambda side: np.mean([states[0] for states in side], axis=0)): (
            "You take each prompt's first row, which has seen nothing of the rest. Take the last."
        ),
        _contrast(lambda side: np.sum([states[-1] for states in side], axis=0)): (
            "You add up the rows, so the side with more prompts weighs more. Take their mean."
        ),
        _contrast(lambda side: np.mean([states[-1] for states in side])): (
            "You average over the components too, which leaves one number. Give `axis=0`."
        ),
        lambda p, n: np.mean([a[-1] - b[-1] for a, b in zip(p, n, strict=False)], axis=0): (
            "`zip` drops the longer side's last prompts. Average each side by itself."
        ),
        lambda p, n: _unit(steering_vector(p, n)): (
            "The direction is right. Keep its length too: that is what a strength of 1 will mean."
        ),
    },
)

EXERCISES = [ALLOWED_TOKENS, STEERING_VECTOR]
