"""Calibration: one forward pass over a text, in which each matrix is rounded just before it is used.

The pass is the model's ordinary one, with the matrix products replaced. All of the text goes through each
block together, so a matrix is shown all its inputs at once. It is rounded against them, written to the file,
and the pass goes on with the rounded weights. No block runs twice, and one matrix is in memory at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab.backends import reference
from llamalab.backends.contract import Breakpoints, Hooks
from llamalab.files.blocks import Array
from llamalab.files.encoding import check_range
from llamalab.files.tensor import Tensor, row_ranges, stored_bytes
from llamalab.files.writer import Pending, Put
from llamalab.quantisation.gptq import Factors, factorise, round_matrix
from llamalab.quantisation.grids import CODES

WINDOW = 512  # tokens that are read as one sequence
FEWEST_TOKENS = 2048
MOST_TOKENS = 16_384  # memory grows with the tokens, since a block's activations are held for all of them
PHRASE = 8  # a token is a repeat if it ends a run of this many that the text has had before
WEIGHTS_AT_A_TIME = 2**24
# An error in one of a sequence's first tokens reaches all the later tokens, which attend to it. So each
# token's squared error is weighted by 1 + EARLY_TOKENS / (1 + position).
EARLY_TOKENS = 50
# The input vector of an attention sink can be thousands of times as long as the others, and would dominate
# the Hessian. So each token's weighted input is shortened to at most this many times the median length.
LONGEST_INPUT = 30


def windows_of(ids: np.ndarray, length: int, bos: int | None) -> list[np.ndarray]:
    """Cut a text into sequences, each beginning with `bos`. A long text is sampled from end to end."""
    starts = np.arange(0, len(ids), length)
    count = min(len(starts), MOST_TOKENS // length)
    chosen = starts[np.linspace(0, len(starts), count, endpoint=False).astype(int)]
    windows = [ids[start : start + length].copy() for start in chosen]

    used = [token for window in windows for token in window.tolist()]
    new = len({tuple(used[max(end - PHRASE, 0) : end]) for end in range(1, len(used) + 1)})
    if new < FEWEST_TOKENS:
        raise LlamalabError(
            f"The calibration text is too short to help: it has {new:,} tokens, not counting repeated "
            f"passages, and needs {FEWEST_TOKENS:,}. Give up to {MOST_TOKENS:,} tokens (about 70 kB) of the "
            "kind of text that the model will see, or leave calibration out."
        )
    if bos is not None:
        for window in windows:
            window[0] = bos
    return windows


class Matrix(NamedTuple):
    """A weight that is read only when the pass comes to it: a tensor of the new file, or some rows of one."""

    name: str  # the tensor's
    tensor: Pending
    shape: tuple[int, ...]
    first_row: int = 0

    @property
    def is_calibrated(self) -> bool:
        original = self.tensor.original
        is_copied = original is not None and original.type == self.tensor.type
        return self.tensor.type in CODES and not is_copied

    @property
    def block_size(self) -> int:
        return CODES[str(self.tensor.type)].block

    def read(self, start: int, stop: int) -> Array:
        """Some rows, or some experts."""
        assert self.tensor.rows
        if len(self.tensor.shape) == 1:  # a matrix of one row that is stored as a vector
            return self.tensor.rows(0, self.tensor.shape[0])[None]
        return self.tensor.rows(self.first_row + start, self.first_row + stop)


class Calibrator:
    """The operations that calibration replaces. `put` writes rounded bytes into the new file.

    A lookup has no inputs, so the embedding is calibrated only if it is also the output matrix.
    """

    def __init__(self, put: Put, positions: np.ndarray) -> None:
        self.put = put
        self.emphasis = np.sqrt(1 + EARLY_TOKENS / (1 + positions)).astype(np.float32)  # (tokens,)
        self.inputs: Array | None = None  # the latest inputs, kept so that `factors` can be reused
        self.factors: dict[int, Factors] = {}  # by the format's block size

    def hooks(self) -> Hooks:
        operations: dict[str, Callable[..., Array]] = {
            "embed": embed,
            "matmul": self.matmul,
            "expert_matmul": self.expert_matmul,
            "append": lambda stored, new: new,  # each sequence is read whole, so it needs no KV cache
            "attention": attention,
        }
        return Hooks(Breakpoints(replaced=frozenset(operations)), operations)

    def matmul(self, x: Array, matrix: Matrix) -> Array:
        if x is not self.inputs:  # q, k and v share inputs; so do gate and up
            self.inputs, self.factors = x, {}
        if matrix.is_calibrated and matrix.block_size not in self.factors:
            self.factors[matrix.block_size] = _factors_of(x, self.emphasis, matrix)
        # The logits would be by far the largest array of all, and nothing needs them.
        makes_logits = not matrix.name.startswith("blk.")
        if makes_logits:
            x = x[:1]
        rows, columns = matrix.shape
        out = np.empty((len(x), rows), np.float32)
        step = max(WEIGHTS_AT_A_TIME // columns, 1)
        for start in range(0, rows, step):
            weights = matrix.read(start, min(start + step, rows))
            if matrix.is_calibrated:
                factors = self.factors[matrix.block_size]
                weights = self.rounded(matrix, matrix.first_row + start, weights, factors)
            np.matmul(x, weights.T, out=out[:, start : start + step])
        return out

    def expert_matmul(self, x: Array, experts: Matrix, chosen: np.ndarray) -> Array:
        """Each expert is rounded against the tokens that chose it. The fewer they are, the less it adapts."""
        count, rows, _ = experts.shape
        x = np.broadcast_to(x, (*chosen.shape, x.shape[-1]))  # (tokens, used, columns)
        out = np.empty((*chosen.shape, rows), np.float32)
        for expert in range(count):
            inputs, weights = x[chosen == expert], experts.read(expert, expert + 1)[0]
            if experts.is_calibrated:
                tokens, _ = np.nonzero(chosen == expert)
                factors = _factors_of(inputs, self.emphasis[tokens], experts)
                weights = self.rounded(experts, expert * rows, weights, factors)
            out[chosen == expert] = inputs @ weights.T
        return out

    def rounded(self, matrix: Matrix, first_row: int, weights: Array, factors: Factors) -> Array:
        """Round some rows of a tensor, write them, and return the values that the file now holds."""
        kind = str(matrix.tensor.type)
        check_range(matrix.name, weights, kind)
        data = round_matrix(weights, factors, kind)
        self.put(matrix.name, stored_bytes((first_row, weights.shape[1]), kind), data)
        return Tensor(matrix.name, weights.shape, kind, 0, data).to_float32()


def _factors_of(inputs: Array, emphasis: Array, matrix: Matrix) -> Factors:
    lengths = np.sqrt(np.einsum("ti,ti->t", inputs, inputs))  # (tokens,)
    if not np.isfinite(lengths @ lengths):
        raise LlamalabError(
            f"On the calibration text, the inputs of {brief(matrix.name)} overflow or are NaN, so a weight "
            "before it is damaged. Download or train the model again."
        )
    if lengths.any():
        longest = LONGEST_INPUT * np.median(lengths[lengths > 0])
        emphasis = emphasis * longest / np.maximum(emphasis * lengths, longest)
    return factorise(inputs * emphasis[:, None], matrix.block_size)


def embed(table: Matrix, ids: np.ndarray) -> Array:
    out = np.empty((len(ids), table.shape[1]), np.float32)
    for start, stop in row_ranges(table.shape):
        here = (start <= ids) & (ids < stop)
        if here.any():
            out[here] = table.read(start, stop)[ids[here] - start]
    return out


def attention(q: Array, keys: Array, values: Array, scale: float, window: int) -> Array:
    """All of attention for one sequence, so that only one sequence's scores are in memory at a time."""
    scores = reference.attention_scores(q, keys, scale)
    if window:
        scores = reference.window(scores, window)
    return reference.attention_mix(reference.softmax(scores), values)
