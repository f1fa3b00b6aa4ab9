"""The launches of kernels/scores.py."""

from collections.abc import Callable
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.backends.cuda.compiler import Launch
from llamalab.backends.cuda.hardware import WARP
from llamalab.backends.cuda.kernels import scores
from llamalab.backends.cuda.memory import DeviceArray, gpu
from llamalab.backends.scores import NOT_FINITE, Scores


def score_rows(logits: DeviceArray, targets: np.ndarray) -> Scores:
    out, on_card = DeviceArray((len(logits), scores.SCORE_COLUMNS)), DeviceArray.of(targets.astype(np.int64))
    _launch_for_each_row(scores.score, logits, logits.shape[1], on_card, out)
    answers = out.to_numpy().astype(np.float64)
    if not np.isfinite(answers[:, scores.LOG_TOTAL]).all():
        raise LlamalabError(NOT_FINITE)
    return Scores(answers[:, scores.LOG_PROB], answers[:, scores.BEST].astype(np.int64))


def kl_divergences(reference: DeviceArray, other: DeviceArray) -> np.ndarray:
    out = DeviceArray((len(reference),))
    _launch_for_each_row(scores.kl_divergence, reference, other, reference.shape[1], out)
    return out.to_numpy().astype(np.float64)


def _launch_for_each_row(kernel: Callable[[int], Any], logits: DeviceArray, *args: Any) -> None:
    rows, size = logits.shape
    warps = min(max(size // 1024, 1), 32)  # a real vocabulary gets the largest block that there is
    gpu().launch(Launch(kernel(warps), (rows,), (warps * WARP,), (logits, *args)))
