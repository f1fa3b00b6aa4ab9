"""A LoRA's product with B for many tokens: matmul.py adds it to its tile's sums, on the tensor cores."""

from typing import Any

from numpy import float32

from llamalab.backends.cuda.hardware import multiply_fragments, own_lane, reciprocal, shuffle
from llamalab.backends.cuda.kernels.common import ZERO, load_quad, unrolled
from llamalab.backends.cuda.kernels.halves import put, two_parts
from llamalab.backends.cuda.kernels.projection import Geometry, Place, row_functions
from llamalab.backends.cuda.ptx import device

DEPTH = 16  # the terms of each sum that a tensor core takes at once. Each of four lanes has four of them


@device
def to_fragment(low: Any) -> Any:
    """This lane's four of a token's 16 values, divided by the largest of those so that they fit float16.

    Returns them rounded, and their remainders, and the divisors of the two tokens whose sums this lane has.
    """
    size = max(abs(low[0]), abs(low[1]), abs(low[2]), abs(low[3]), float32(1e-30))
    size = max(size, shuffle(size, 1))
    size = max(size, shuffle(size, 2))
    gain, lane = reciprocal(size), own_lane()
    first, second = two_parts(low[0] * gain, low[1] * gain), two_parts(low[2] * gain, low[3] * gain)
    owner = 8 * (lane % 4)  # a lane that has the values of token 2 * (lane % 4)
    sizes = shuffle(size, lane ^ owner), shuffle(size, lane ^ (owner + 4))
    return (first[0], second[0]), (first[1], second[1]), sizes


def tile_adapters(geometry: Geometry, block_pairs: int, pairs: int, token_octets: int, parts: int) -> Any:
    """The function `add_terms`, for sums of the shape (pairs, token_octets, 4)."""
    functions, rank, gated = row_functions(geometry, block_pairs), geometry.rank, bool(geometry.gate)
    source, matrix_rows = functions.source, functions.matrix_rows
    # In a gated launch, the two strips of a pair belong to different matrices, each with its own adapter.
    adapters_in_pair = 2 if gated else 1

    @device
    def load_b(place: Place, first_pair: int, bs: Any, column: int, b: Any) -> None:
        for pair in range(pairs):
            rows = matrix_rows(place, first_pair + pair, own_lane() // 4)
            upper = load_quad(source(place, bs, 0), rows[0], column, rank)
            lower = load_quad(source(place, bs, 1), rows[1], column, rank)
            for i in range(2):
                b[0, pair, 2 * i], b[1, pair, 2 * i] = two_parts(upper[2 * i], upper[2 * i + 1])
                b[0, pair, 2 * i + 1], b[1, pair, 2 * i + 1] = two_parts(lower[2 * i], lower[2 * i + 1])

    @device
    def multiply(b: Any, low: Any, sums: Any) -> Any:
        return multiply_fragments((b[0], b[1], b[2], b[3]), low, sums)

    @device
    def add_to_octet(j: int, args: Any) -> None:
        strip, b, held, sums = args
        rounded, remainders, sizes = to_fragment(held[j])
        for pair in range(pairs):
            product = multiply(b[0, pair], rounded, (ZERO, ZERO, ZERO, ZERO))
            if parts == 2:
                product = multiply(b[1, pair], rounded, multiply(b[0, pair], remainders, product))
            for i in range(4):
                if not gated or i // 2 == strip:
                    sums[pair, j, i] += product[i] * sizes[i % 2]

    add_to_all_octets = unrolled(add_to_octet, token_octets)

    @device
    def add_one_adapter(strip: int, args: Any) -> None:
        place, (first, count), lows, column, b, held, sums = args
        low = source(place, lows, strip)
        for j in range(token_octets):  # all the loads come first, so that they overlap
            token = min(first + 8 * j + own_lane() // 4, count - 1)
            put(held[j], load_quad(low, token, column, rank))
        add_to_all_octets(0, (strip, b, held, sums))

    add_each_adapter = unrolled(add_one_adapter, adapters_in_pair)

    @device
    def add_terms(
        place: Place, first_pair: int, tokens: Any, adapters: Any, start: int, b: Any, held: Any, sums: Any
    ) -> None:
        """Add DEPTH terms of `lows @ b.T`, from `start` on. `tokens` is (the tile's first, how many in all).

        `b` is room for B and its remainders, (2, pairs, 4), and `held` for the lows, (token_octets, 4).
        """
        (lows, bs), column = adapters, start + 4 * (own_lane() % 4)
        load_b(place, first_pair, bs, column, b)
        add_each_adapter(0, (place, tokens, lows, column, b, held, sums))

    return add_terms
