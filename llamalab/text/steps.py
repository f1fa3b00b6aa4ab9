"""Encoding in slow motion, one join at a time. `merging.merge` reaches the same end sooner."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from llamalab.text.bpe import BytePairs, spelt
from llamalab.text.tokenizer import Tokenizer


class Word(NamedTuple):
    """A stretch of text within which neighbours may be joined."""

    symbols: tuple[str, ...]  # as the vocabulary spells them
    ranks: tuple[float | None, ...]  # of each pair of neighbours: the lowest is joined first
    ids: tuple[int, ...]  # what it comes to in the end
    kind: Literal["merged", "whole", "special"] = "merged"


class Moment(NamedTuple):
    words: tuple[Word, ...]
    join: tuple[int, int] | None  # what comes next: which word, and the left symbol of the pair


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """Do its symbols start as bytes, as in GPT-2, or as characters, as in SentencePiece?"""
    return isinstance(tokenizer._scheme, BytePairs)


def moments(tokenizer: Tokenizer, text: str) -> Iterator[Moment]:
    """The text before each join, and after the last. Words are independent, so all can share one order."""
    words = list(_words(tokenizer, text))
    while offers := [
        (rank, index, left)
        for index, word in enumerate(words)
        for left, rank in enumerate(word.ranks)
        if rank is not None
    ]:
        _, index, left = min(offers)
        yield Moment(tuple(words), (index, left))
        old = words[index].symbols
        new = (*old[:left], old[left] + old[left + 1], *old[left + 2 :])
        words[index] = _ranked(tokenizer, new, words[index].ids)
    yield Moment(tuple(words), None)


def _ranked(tokenizer: Tokenizer, symbols: tuple[str, ...], ids: tuple[int, ...]) -> Word:
    return Word(symbols, tuple(tokenizer._scheme.rank(*pair) for pair in pairwise(symbols)), ids)


def _words(tokenizer: Tokenizer, text: str) -> Iterator[Word]:
    scheme = tokenizer._scheme
    for piece in tokenizer._pieces(text, special=True):
        if isinstance(piece, int):
            yield Word((tokenizer._vocabulary.spellings[piece],), (), (piece,), "special")
            continue
        if not isinstance(scheme, BytePairs):  # as a rule, SentencePiece's cuts only save time
            words = scheme.words(piece)
            for run in filter(None, words if scheme.splits_at_spaces else ["".join(words)]):
                yield _ranked(tokenizer, tuple(run), tuple(scheme.encode_word(run, set())))
            continue
        for word in scheme.words(piece):
            letters, ids = spelt(word), tuple(scheme.encode_word(word, set()))
            if len(letters) > 1 and scheme.takes_whole(letters):
                yield Word((letters,), (), ids, "whole")
            else:
                yield _ranked(tokenizer, tuple(letters), ids)
