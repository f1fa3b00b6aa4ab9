"""The kernel that scores a text. It gives what `score_rows` in backends/scores.py does."""

import math

from numba import float32, float64

from llamalab.backends.cpu.compiling import Floats, Integers, Kernel, Task, share
from llamalab.backends.cpu.memory import pointer_to
from llamalab.backends.cpu.rows import add_up, exp, largest

RUN = 1024  # tokens whose odds are added in float32, before their sum joins a float64


@Kernel
def score(
    task: Task, log_probs: Integers, best: Integers, logits: Floats, targets: Integers, rows: int, size: int
) -> None:
    """`log_probs` is float64. A NaN or an infinity among a row's logits makes its entry NaN."""
    first, last = share(task, rows)
    for index in range(first, last):
        row, odds = logits + index * size, task.scratch
        top, total, winner = largest(row, size), float64(0), size
        for start in range(0, size, RUN):
            count = min(RUN, size - start)
            for i in range(count):
                odds[i] = exp(row[start + i] - top)
            subtotal = add_up(odds, count)
            total += subtotal
            if winner == size and subtotal >= float32(1):  # the best token's own odds are 1
                for token in range(start + count - 1, start - 1, -1):
                    winner = token if row[token] == top else winner
        best[index] = winner
        pointer_to(float64, log_probs)[index] = float64(row[targets[index]]) - float64(top) - math.log(total)
