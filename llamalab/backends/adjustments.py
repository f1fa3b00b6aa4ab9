"""The repetition penalty and a token mask, in a form that any backend can apply where the logits are.

Each needs a set of tokens. A set is stored as one bit for each token of the vocabulary, lowest bit first, so
it is 32 times smaller than a row of logits, and cheap to send to a GPU.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from llamalab.files.blocks import Array

TokenSet = np.ndarray  # uint8


def set_bytes(vocabulary: int) -> int:
    return (vocabulary + 7) // 8


def token_set(vocabulary: int, ids: Iterable[int]) -> TokenSet:
    flags = np.zeros(vocabulary, bool)
    flags[list(ids)] = True
    return np.packbits(flags, bitorder="little")


def add_token(tokens: TokenSet, token: int) -> None:
    tokens[token // 8] |= 1 << token % 8


def as_flags(tokens: TokenSet, vocabulary: int) -> np.ndarray:
    return np.unpackbits(tokens, count=vocabulary, bitorder="little").view(bool)


class Adjustment(NamedTuple):
    """What is done to one row of logits before a token is drawn from it."""

    penalty: float = 1.0
    seen: TokenSet | None = None  # the tokens to penalise
    allowed: TokenSet | None = None  # all other tokens are masked

    def penalised(self, logits: Array) -> Array:
        """A copy, with each token that has appeared less likely, however often it did, as in transformers."""
        result = logits.copy()
        if self.seen is not None:
            ids = np.flatnonzero(as_flags(self.seen, len(logits)))
            values = logits[ids]
            result[ids] = np.where(values < 0, values * self.penalty, values / self.penalty)
        return result

    def masked(self, logits: Array) -> Array:
        if self.allowed is None:
            return logits
        return np.where(as_flags(self.allowed, len(logits)), logits, np.float32(-np.inf))
