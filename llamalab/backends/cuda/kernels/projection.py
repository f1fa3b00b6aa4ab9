"""What the three matrix kernels share: which strips a block takes, and the *epilogue* of their sums.

One launch serves up to three matrices that read the same input. Either each has its own blocks and its own
result (q, k and v), or two are *gated*: SwiGLU or GeGLU makes one value of a row of each.

A warp works on *pairs* of strips, since a tensor core takes 16 rows. In a gated launch, a pair is a strip of
the gate matrix and the same strip of the up matrix. Otherwise it is two neighbouring strips.
"""

from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from llamalab._integers import ceil_div
from llamalab.backends.cuda import planes
from llamalab.backends.cuda.hardware import Floats, from_index, own_lane
from llamalab.backends.cuda.kernels.adapters import correction
from llamalab.backends.cuda.kernels.common import ACTIVATIONS, choose
from llamalab.backends.cuda.kernels.formats import OCTETS, fetcher
from llamalab.backends.cuda.planes import STRIP
from llamalab.backends.cuda.ptx import device

Place = Any  # a block's matrix, by its number; its first row in that matrix; and the matrix's height


class Geometry(NamedTuple):
    """All that the compiler is told of a launch's matrices."""

    type: str
    inputs: int
    heights: tuple[int, ...]  # each matrix's number of rows, or each of its experts'
    gate: str  # the activation of a gated pair, or ""
    rank: int = 0  # of the matrices' adapters, if they have any

    @property
    def steps(self) -> int:
        return ceil_div(self.inputs, planes.STEP)

    @property
    def strip_bytes(self) -> int:
        return planes.strip_layout(self.type, self.inputs).nbytes

    def blocks(self, pairs: int) -> list[int]:
        """How many blocks each result needs, if a block takes so many pairs of strips."""
        if self.gate:
            return [ceil_div(self.heights[0], pairs * STRIP)]
        return [ceil_div(height, 2 * pairs * STRIP) for height in self.heights]


class Rows(NamedTuple):
    """Device functions for the blocks of one launch. `row_functions` says what each does."""

    locate: Any
    source: Any
    matrix_rows: Any
    find_strip: Any
    corrections: Any
    finish: Any
    store: Any


@cache
def row_functions(geometry: Geometry, pairs: int) -> Rows:
    heights, gated, strip_bytes = geometry.heights, bool(geometry.gate), geometry.strip_bytes
    activation = ACTIVATIONS[geometry.gate or "silu"]
    rank = geometry.rank
    first_blocks = (0, *accumulate(geometry.blocks(pairs)[:-1]))
    pair_rows, second_row = (STRIP, 0) if gated else (2 * STRIP, STRIP)  # in a result
    ragged = any(height % (pairs * pair_rows) for height in heights)

    @device
    def locate(block: int) -> Place:
        number = 0
        for i in range(1, len(first_blocks)):
            number += block >= choose(first_blocks, i)
        return number, (block - choose(first_blocks, number)) * pairs * pair_rows, choose(heights, number)

    @device
    def source(place: Place, arrays: Any, is_second: int) -> Any:
        """The matrix, the bias or the adapter of the first or the second strip of a pair."""
        if gated:
            return arrays[-1] if is_second else arrays[0]
        return choose(arrays, place[0])

    @device
    def rows_of(place: Place, pair: int, row: int) -> tuple[int, int]:
        """Where this row of each of a pair's strips lies in its matrix. It may be past the matrix's end."""
        first = place[1] + pair * pair_rows + row
        return first, first + second_row

    @device
    def within(place: Place, row: int) -> int:
        """A block that runs past the end of its matrix takes the last row again."""
        return min(row, place[2] - 1) if ragged else row

    @device
    def matrix_rows(place: Place, pair: int, row: int) -> tuple[int, int]:
        """`rows_of`, kept within the matrix."""
        upper, lower = rows_of(place, pair, row)
        return within(place, upper), within(place, lower)

    @device
    def find_strip(place: Place, matrices: Any, expert: int, pair: int, is_second: int) -> Any:
        row = within(place, rows_of(place, pair, 0)[0] + second_row * is_second)
        strip = expert * ((place[2] + STRIP - 1) >> 3) + (row >> 3)
        return from_index(source(place, matrices, is_second), strip * strip_bytes)

    @device
    def corrections(
        place: Place, pair: int, row: int, token: int, adapters: Any, member: int, team: int
    ) -> Any:
        """What the adapters add to this row of both strips."""
        (lows, bs), (upper, lower) = adapters, matrix_rows(place, pair, row)
        return (
            correction(source(place, lows, 0), source(place, bs, 0), token, upper, rank, member, team),
            correction(source(place, lows, 1), source(place, bs, 1), token, lower, rank, member, team),
        )

    @device
    def finish(
        place: Place, pair: int, row: int, token: int, sums: Any, adapters: Any, biases: Any, factor: float,
        residual: Floats,
    ) -> Any:  # fmt: skip
        """Apply all the small operations that follow a matmul to the `sums` of this row of both strips."""
        (first, second), (upper, lower) = sums, matrix_rows(place, pair, row)
        at = token * place[2]
        if adapters is not None:
            added = corrections(place, pair, row, token, adapters, 0, 1)
            first, second = first + added[0], second + added[1]
        if biases is not None:
            first, second = first + source(place, biases, 0)[upper], second + source(place, biases, 1)[lower]
        first, second = (activation(first) * second if gated else first) * factor, second * factor
        if residual is not None:
            first, second = first + residual[at + upper], second + residual[at + lower]
        return first, second

    @device
    def store(place: Place, pair: int, row: int, token: int, results: Any, outs: Any) -> None:
        (upper, lower), out = rows_of(place, pair, row), from_index(choose(outs, place[0]), token * place[2])
        if not ragged or upper < place[2]:
            out[upper] = results[0]
        if not gated and (not ragged or lower < place[2]):
            out[lower] = results[1]

    return Rows(locate, source, matrix_rows, find_strip, corrections, finish, store)


class Stream(NamedTuple):
    """Device functions that keep a warp's weights coming. `strip_stream` says what each does."""

    words: int  # in a group
    fetch_step: Any
    fetch_octet: Any
    take: Any


@cache
def strip_stream(geometry: Geometry, block_pairs: int, pairs: int) -> Stream:
    """For a warp that reads `pairs` of its block's pairs. It has an array `coming`, (2 * pairs, words).

    `source` is (place, matrices, expert, the warp's first pair).
    """
    fetch, words = fetcher(geometry.type, geometry.inputs)
    find_strip = row_functions(geometry, block_pairs).find_strip

    @device
    def fetch_octet(source: Any, step: int, octet: int, coming: Any) -> None:
        """Start the loads for `step` that are due once this octet of the present step has been decoded."""
        place, matrices, expert, first_pair = source
        for i in range(2 * pairs):
            strip = find_strip(place, matrices, expert, first_pair + i // 2, i % 2)
            fetch(strip, step, own_lane(), octet, coming[i])

    @device
    def fetch_step(source: Any, step: int, coming: Any) -> None:
        """Start all the loads for a warp's first step."""
        for octet in range(OCTETS):
            fetch_octet(source, step, octet, coming)

    @device
    def take(coming: Any, present: Any) -> None:
        """Begin a step: what was coming is now present. The compiler only renames registers for this."""
        for i in range(2 * pairs):
            for word in range(words):
                present[i, word] = coming[i, word]

    return Stream(words, fetch_step, fetch_octet, take)
