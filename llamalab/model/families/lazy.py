"""A checkpoint's tensor that has not been read yet, and the ways in which a family can rearrange it.

Each method only describes a new tensor. The values are read when the file is written, a few rows at a time,
so converting a large model needs little memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from llamalab.files.blocks import Array

Reordering = Callable[[np.ndarray], np.ndarray]  # puts the indices 0, 1, 2, ... into their new order


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    rows: Callable[[int, int], Array]  # reads `tensor[start:stop]` as float32

    def map(self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None) -> "LazyTensor":
        """Apply a function that treats each row separately. Give `shape` if the function changes it."""
        return LazyTensor(shape or self.shape, lambda start, stop: function(self.rows(start, stop)))

    def reorder_rows(self, reordering: Reordering) -> "LazyTensor":
        def rows(start: int, stop: int) -> Array:
            wanted = reordering(np.arange(self.shape[0]))[start:stop]
            first, last = int(wanted.min()), int(wanted.max())
            return self.rows(first, last + 1)[wanted - first]

        return LazyTensor(self.shape, rows)

    def reorder_columns(self, reordering: Reordering) -> "LazyTensor":
        return self.map(lambda rows: rows[:, reordering(np.arange(rows.shape[1]))])

    def transposed(self) -> "LazyTensor":
        """The transpose of a matrix, or of each matrix in a stack of experts."""
        shape = (*self.shape[:-2], *reversed(self.shape[-2:]))
        if len(shape) > 2:
            return self.map(lambda experts: experts.swapaxes(-1, -2), shape)
        return LazyTensor(shape, lambda start, stop: self.rows(0, self.shape[0]).T[start:stop])

    def halves(self) -> tuple["LazyTensor", "LazyTensor"]:
        """The top and the bottom half of a matrix, or of each matrix in a stack of experts."""
        if len(self.shape) == 3:
            experts, height, width = self.shape
            half = height // 2
            top = self.map(lambda stack: stack[:, :half], (experts, half, width))
            bottom = self.map(lambda stack: stack[:, half:], (experts, height - half, width))
            return top, bottom
        height, *rest = self.shape
        half = height // 2
        top = LazyTensor((half, *rest), self.rows)
        bottom = LazyTensor((height - half, *rest), lambda start, stop: self.rows(half + start, half + stop))
        return top, bottom


def stacked(experts: Sequence[LazyTensor]) -> LazyTensor:
    """Matrices of one shape as a single tensor, (experts, outputs, inputs)."""
    shape = experts[0].shape

    def rows(start: int, stop: int) -> Array:
        values = [expert.rows(0, shape[0]) for expert in experts[start:stop]]
        return np.stack(values) if len(values) > 1 else values[0][np.newaxis]  # a large one is not copied

    return LazyTensor((len(experts), *shape), rows)
