"""Lesson 18's draft, which guesses by copying from earlier in the text."""

import operator
from collections.abc import Iterator
from functools import partial

import numpy as np

from llamalab.course.exercise import Exercise


def lookup(ids: list[int], n: int, most: int) -> list[int]:
    for end in range(len(ids) - 1, n - 1, -1):  # the latest first, but not the ending itself
        if ids[end - n : end] == ids[-n:]:
            return ids[end : end + most]
    return []


def _lookup_cases() -> Iterator[tuple[list[int], int, int]]:
    yield [9, 5, 6, 7, 8, 1, 4, 5, 6], 2, 3  # the lesson's two examples
    yield [7, 7, 7], 2, 3
    yield [1, 2, 3, 4, 9, 2, 3, 5, 6, 1, 2, 3], 3, 1  # a later place matches only the last two ids
    random = np.random.default_rng(4)  # the tests check that this seed catches each known slip
    # Few different ids make many matches and near misses. These share digits, and `is` fails on 1001.
    vocabulary = [0, 1, 11, 1001]
    for length in range(1, 13):
        for _ in range(3):
            tokens = random.choice(vocabulary, size=random.integers(2, 4), replace=False)
            ids = random.choice(tokens, size=length).tolist()
            yield ids, int(random.integers(1, 4)), int(random.integers(7))
    yield [7, 7, 7, 7, 7], 4, 3  # the match and the ending share all but one id
    yield [7, 7, 7, 7], 2, 3  # the latest match overlaps an earlier one
    ids = random.integers(50_000, size=270).tolist()
    near_miss = [0, *ids[1:12]]
    yield ids + near_miss + ids[:12], 12, 40  # the only match is at the very start


def _lookup_slipped(slip: str, ids: list[int], n: int, most: int) -> list[int]:
    n = 1 if slip == "one token" else n
    last = {"itself": len(ids), "no overlap": len(ids) - n}.get(slip, len(ids) - 1)
    ends = [end for end in range(n + (slip == "start"), last + 1) if ids[end - n : end] == ids[-n:]]
    ends = [end for end in ends if slip != "too few" or end + most <= len(ids)]
    if slip == "is":
        ends = [end for end in ends if all(map(operator.is_, ids[end - n : end], ids[-n:]))]
    if not ends or (slip == "short list" and len(ids) < most):
        return _lookup_slipped(slip, ids, n - 1, most) if slip == "shorter" and n > 1 else []
    start = ends[0 if slip == "earliest" else -1] - n * (slip == "match")
    if slip == "before the ending":
        return ids[:-n][start : start + most]
    return ids[start:] if slip == "no limit" else ids[start : start + most]


LOOKUP = Exercise(
    solution=lookup,
    starter='''
def lookup(ids, n, most):
    """-> up to `most` ids: those that followed the last n ids on an earlier occasion."""
    raise NotImplementedError
''',
    hints=[
        "The ending is `ids[-n:]`. Compare it with `ids[end - n : end]` for earlier values of `end`.",
        "Count `end` down from `len(ids) - 1` to `n`, so that the first match is the latest.",
        "At a match, return `ids[end : end + most]`. After the loop, return `[]`.",
    ],
    cases=_lookup_cases,
    mistakes={
        **{
            partial(_lookup_slipped, slip): hint
            for slip, hint in {
                "no overlap": "You miss a match that overlaps the ending. One id after it is enough.",
                "itself": "You miss a match. Try every earlier place, but not the ending itself.",
                "earliest": "You took the earliest match. Take the latest.",
                "is": "You miss a match of large ids. Compare them with `==`, and not with `is`.",
                "short list": "A list with fewer than `most` ids can still have a match.",
                "match": "Your guesses begin with the match itself. Return what follows it.",
                "no limit": "You return too many ids. Stop after `most` of them.",
                "one token": "You accept a place that does not match. Compare each of the last `n` ids.",
                "shorter": "When the last `n` ids have no match, return `[]`. Do not try fewer ids.",
                "start": "You miss a match at the very start of the list.",
                "before the ending": "The ids that follow a match may include the last `n` themselves.",
                "too few": "You skip a match that has fewer than `most` ids after it. Return those it has.",
            }.items()
        },
        lambda ids, n, most: lookup(ids, n, most) or None: "With no match, return an empty list.",
        lambda ids, n, most: lookup(ids[-100:], n, most): "You miss a match far back. Search the whole list.",
    },
)
