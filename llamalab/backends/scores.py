"""From rows of logits to the few numbers that score a text. A GPU computes the same where the logits are."""

import math
from typing import NamedTuple

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.files.blocks import Array

NOT_FINITE = "The logits hold NaN or infinity. Is a weight or an operation broken?"


class Scores(NamedTuple):
    """One entry for each row of logits."""

    log_probs: np.ndarray  # of the token that really came next
    best: np.ndarray  # the token that the model found most likely


def score_rows(logits: Array, targets: np.ndarray) -> Scores:
    """One row at a time, since a row fits in the processor's cache and the whole array does not."""
    scores = Scores(np.empty(len(targets)), np.empty(len(targets), np.int64))
    odds = np.empty(logits.shape[1], np.float32)
    for index, (row, target) in enumerate(zip(logits, targets, strict=True)):
        best = scores.best[index] = row.argmax()  # which finds a NaN too, if there is one
        if not math.isfinite(row[best]):
            raise LlamalabError(NOT_FINITE)
        np.exp(np.subtract(row, row[best], out=odds), out=odds)
        scores.log_probs[index] = float(row[target]) - float(row[best]) - math.log(odds.sum())
    return scores


def kl_divergences(reference: Array, other: Array) -> np.ndarray:
    """For each row of two models' logits, the nats that are lost on average by predicting with `other`."""
    divergences = np.empty(len(reference))
    for index, rows in enumerate(zip(reference, other, strict=True)):
        log_p, log_q = map(_log_softmax, rows)
        p = np.exp(log_p)
        with np.errstate(invalid="ignore"):  # a token that the reference masks counts for nothing
            divergences[index] = np.sum(p * (log_p - log_q), where=p > 0)
    return np.maximum(divergences, 0)


def _log_softmax(logits: Array) -> np.ndarray:
    """In float64: the KL divergence between two close models is below float32's rounding."""
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
