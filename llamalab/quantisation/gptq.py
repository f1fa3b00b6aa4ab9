"""Round a matrix against its real inputs, as in GPTQ (Frantar and others, 2022).

What matters is the error in a matrix's output, `inputs @ errors.T`, and not the error in its weights. Inputs
are correlated, so an error in one column of weights can be cancelled by a change in others. We round one
column at a time, and aim each column so that it makes up for the errors of those before it.

For one row of errors `e`, the squared output error is `e @ hessian @ e`, where `hessian = inputs.T @ inputs`.
The Cholesky factorisation turns that into a sum of squares, one for each column k:

    importance[k] * (e[k] + feedback[k, :k] @ e[:k]) ** 2

Each term is smallest if column k is rounded towards `weights[k] + feedback[k, :k] @ e[:k]`. This is the LDLQ
form of GPTQ (Chee and others, 2023), which needs no inverse of the Hessian.

The columns go one block of the format at a time, and a block's scales are fitted when its turn comes. Scales
that were fitted to the original weights would no longer suit the targets, which have moved by then.
"""

from typing import NamedTuple

import numpy as np

from llamalab.files.blocks import Array, Bytes
from llamalab.quantisation.grids import CODES, Grid, fit_grid, nearest_codes

# Damping adds to the Hessian's diagonal, so that we trust the text's correlations less. Without it, the
# weights would fit this text and suffer on others. Few tokens for many columns call for more of it.
DAMPING = 0.5
DAMPING_FOR_FEW_TOKENS = 0.5  # times columns / tokens


class Factors(NamedTuple):
    """All that rounding needs to know of the inputs. Matrices that have the same inputs share it."""

    order: np.ndarray  # the columns, in the order to round them
    feedback: Array  # (columns, columns), in that order, and lower triangular
    importance: Array  # (columns,), in the matrix's own order


def factorise(inputs: Array, block_size: int) -> Factors:
    """`inputs` is (tokens, columns). An expert may have no tokens, and then nothing is fed back."""
    tokens, columns = inputs.shape
    hessian = inputs.T @ inputs
    energy = hessian.diagonal().copy()
    # An input that is small in this text may be larger in another, so the damping includes the median energy.
    typical = max(np.median(energy), 1e-6 * energy.mean()) or 1
    damping = DAMPING + DAMPING_FOR_FEW_TOKENS * columns / max(tokens, 1)
    hessian[np.diag_indices(columns)] += damping * (energy + typical)

    order = _largest_first(energy.reshape(-1, block_size))
    # Cholesky's factor ties each column to those after it. We want those before it, so we work in reverse.
    hessian = hessian[np.ix_(order[::-1], order[::-1])]
    # The Hessian is symmetric, so `.T` changes no value, and it spares LAPACK a slow transposing copy.
    factor = np.linalg.cholesky(hessian.T, upper=True)[::-1, ::-1]
    pivots = factor.diagonal()
    importance = np.empty(columns, np.float32)
    importance[order] = np.square(pivots / pivots.mean())
    return Factors(order, np.ascontiguousarray(factor / pivots[:, None]), importance)


def _largest_first(energy: Array) -> np.ndarray:
    """The order of the columns, from their energy, (blocks, block size). Each block stays together.

    Blocks, and the columns within each, are sorted by the size of their inputs. The largest go first, while
    many columns remain to cancel their errors.
    """
    blocks = np.argsort(-energy.sum(axis=1), kind="stable")
    within = np.argsort(-energy[blocks], axis=1, kind="stable")
    return (blocks[:, None] * energy.shape[1] + within).reshape(-1)


def round_matrix(weights: Array, factors: Factors, kind: str) -> Bytes:
    """`weights`, (rows, columns), as flat bytes of the type `kind`. Every row is rounded on its own."""
    order, feedback, importance = factors
    rows, size = len(weights), CODES[kind].block
    columns = weights.T[order]  # (columns, rows): transposed, so that a column lies together in memory
    errors = np.empty_like(columns)
    packed = {}
    for start in range(0, len(order), size):
        here = slice(start, start + size)
        block, places = order[start] // size, order[here] % size
        # The errors of all earlier blocks arrive in one matrix product, which is where the speed comes from.
        # The targets are the unrounded values for this block that would best cancel those errors.
        shifts = np.linalg.inv(feedback[here, here]) @ (feedback[here, :start] @ errors[:start])
        targets = columns[here] + shifts

        values = targets[np.argsort(places)].T  # (rows, size), in the order in which they are stored
        block_importance = np.broadcast_to(importance.reshape(-1, size)[block], values.shape)
        grid = fit_grid(values, block_importance, kind, thorough=True)
        codes, residuals = _round_block(targets, feedback[here, here], places, grid)
        errors[here] = residuals - shifts  # the original weights minus the rounded ones
        packed[block] = grid.pack(codes.T).reshape(rows, -1)
    return np.hstack([packed[block] for block in sorted(packed)]).reshape(-1)


def _round_block(targets: Array, feedback: Array, places: np.ndarray, grid: Grid) -> tuple[Array, Array]:
    """Round one block of every row, a column at a time. `targets[k]` is stored at `places[k]` in the block.

    Returns the codes in their stored order, and `targets` minus the rounded values. Both are (size, rows).
    """
    rows = targets.shape[1]
    scales = grid.scales.reshape(rows, -1).T.copy()  # (groups in a block, rows)
    offsets = grid.offsets.reshape(rows, -1).T.copy()
    codes, residuals = np.empty_like(targets), np.empty_like(targets)
    for k, place in enumerate(places):
        group = place // CODES[grid.kind].group
        target = targets[k] + feedback[k, :k] @ residuals[:k]
        codes[place] = nearest_codes(target, scales[group], offsets[group], grid.kind)
        residuals[k] = targets[k] - (scales[group] * codes[place] + offsets[group])
    return codes, residuals
