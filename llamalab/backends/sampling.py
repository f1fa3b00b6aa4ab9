"""From logits to one token. It lives with the backends because a GPU does it where the logits are."""

from dataclasses import dataclass

import numpy as np

from llamalab._errors import LlamalabError, number, whole_number
from llamalab.files.blocks import Array

NOT_FINITE = "The logits hold NaN or infinity, so no token can be chosen. Is a weight or an operation broken?"


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, top-p and min-p, in transformers' order. Tied tokens stay or go together."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        number("temperature", self.temperature, least=0)
        whole_number("top_k", self.top_k)
        number("top_p", self.top_p, least=0, most=1)
        number("min_p", self.min_p, least=0, most=1)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_p == 0

    def odds(self, logits: Array) -> Array:
        """Each token's chance, as a multiple of the best token's. A token that is cut has 0."""
        with np.errstate(over="ignore"):  # a tiny temperature sends the others to -inf, and so to 0
            odds = np.exp((logits - logits.max()) / np.float32(min(max(self.temperature, 1e-30), 1e30)))
        if 0 < self.top_k < len(odds):
            odds *= logits >= np.partition(logits, -self.top_k)[-self.top_k]
        if self.top_p < 1:
            total = odds.sum(dtype=np.float64)
            # Tokens below this floor hold less than 1 - top_p between them, so they need not be sorted.
            floor = np.float32((1 - self.top_p) * total / len(odds))
            best_first = np.sort(odds[odds >= floor])[::-1]
            running = np.cumsum(best_first, dtype=np.float64)
            odds *= odds >= best_first[np.searchsorted(running[:-1], self.top_p * total)]
        if self.min_p > 0:
            odds *= odds >= self.min_p
        return odds

    def pick(self, logits: Array, draw: float, own: Array | None = None) -> tuple[int, float]:
        """The token that `draw`, from [0, 1), lands on, and its probability before any reshaping.

        If `logits` have been penalised or masked, `own` are the model's own.
        """
        token = best_token(logits)
        if not self.is_greedy:
            token = land(self.odds(logits), draw)
        return token, probability_of(token, logits if own is None else own)


def best_token(logits: Array) -> int:
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        raise LlamalabError(NOT_FINITE)
    return token


def land(weights: np.ndarray, draw: float) -> int:
    """Lay the weights end to end. Returns the index of the one at the fraction `draw` of the way."""
    possible = np.flatnonzero(weights > 0)
    running = np.cumsum(weights[possible], dtype=np.float64)
    return int(possible[np.searchsorted(running[:-1], draw * running[-1], side="right")])


def probability_of(token: int, logits: Array) -> float:
    odds = np.exp(logits - logits[best_token(logits)])
    return float(odds[token] / odds.sum())
