"""The kernels for the calls that fusion.py makes. Which ones depends on how many rows there are room for."""

from typing import Any

import numpy as np

from llamalab._integers import ceil_div, round_up
from llamalab.backends.cuda import tuning
from llamalab.backends.cuda.compiler import Launch
from llamalab.backends.cuda.fusion import Prepared, Projection
from llamalab.backends.cuda.hardware import WARP
from llamalab.backends.cuda.kernels import adapters, attention, experts, flash, skinny
from llamalab.backends.cuda.kernels.attention import Heads, Turning
from llamalab.backends.cuda.kernels.halves import STEP_WORDS, narrow
from llamalab.backends.cuda.kernels.matmul import add_splits, matmul
from llamalab.backends.cuda.launches import (
    THREADS,
    Launches,
    Plain,
    epilogue,
    geometry_of,
    matrices_of,
    matvec_launch,
    rows_of,
)
from llamalab.backends.cuda.memory import DeviceArray
from llamalab.backends.cuda.planes import STRIP


def _turning(side: Prepared) -> Turning:
    return 0 if side.cos is None else side.cos.shape[1], side.pairing == "adjacent"


def _threads_for(items: int) -> int:
    """Whole warps, with a thread for each item if one block can have so many."""
    return min(WARP * ceil_div(max(items, 1), WARP), 512)


def _low_rank(out: DeviceArray, projection: Projection) -> Launch:
    (tokens, rank), inputs = out.shape, projection.x.shape[-1]
    threads, outs = _threads_for(inputs // 4), (out, *projection.other_outs)
    args = projection.x, projection.norm, projection.eps, tuple(a.floats for a in projection.weights), outs
    return Launch(adapters.low_rank(inputs, rank, threads), (rank, tokens, len(outs)), (threads,), args, 64)


class Fused(Plain):
    def __init__(self, exact: bool) -> None:
        """If `exact`, nothing is rounded to float16's digits, at some cost in speed."""
        self.exact = exact
        self.scratch: dict[Any, DeviceArray] = {}
        self.narrowed: tuple[Any, ...] = ()  # what the last launch of `narrow` was given

    def _scratch(self, name: str, size: int, dtype: Any = np.float32) -> DeviceArray:
        """Memory between two launches of one call. Every block of the model uses the same."""
        if (name, size) not in self.scratch:
            self.scratch[name, size] = DeviceArray((size,), dtype)
        return self.scratch[name, size]

    def room(self, out: DeviceArray) -> Launches:
        return []

    def project(
        self, out: DeviceArray, count: DeviceArray | None, projection: Projection, is_routing: bool,
        recorded_x: Any,
    ) -> Launches:  # fmt: skip
        """`count` holds how many tokens are in use. It is None where there is room for just one.

        A router's choice is all or nothing, and so a product that `is_routing` is always exact.
        `recorded_x` is the input in the recording. Its address cannot identify it, since memory is reused.
        """
        tokens, exact = out.shape[0], self.exact or is_routing
        if projection.is_low_rank and tokens <= tuning.FEW_ROWS:
            return [_low_rank(out, projection)]
        if count is None or (exact and tokens <= skinny.TOKENS):
            return [matvec_launch(projection, out)]
        launches, counts, groups, matrices = [], count, None, 1
        if (chosen := projection.chosen) is not None:
            matrices = projection.weights[0].shape[0]
            counts = self._scratch("counts", matrices, np.int64)
            groups = self._scratch("groups", matrices * chosen.size, np.int64), chosen.size
            args, threads = (count, chosen.shape[1], chosen, counts, groups), _threads_for(chosen.size)
            launches.append(Launch(experts.group_by_expert, (matrices,), (threads,), args))

        # A router does not share out the tokens evenly, so allow each expert twice its share.
        expected = tokens if chosen is None else min(ceil_div(2 * chosen.size, matrices), tokens)
        is_skinny = not exact and tuning.is_skinny(geometry_of(projection), expected)
        parts = 2 if exact else 1
        narrowing, halves, sizes = self._narrow(count, tokens, projection, parts, for_tiles=not is_skinny)
        # Neighbouring products often share an input: a matrix and its adapter, or q and v of different types.
        narrowed = narrowing.kernel, recorded_x, id(projection.norm), projection.eps
        if narrowed != self.narrowed:
            launches.append(narrowing)
            self.narrowed = narrowed
        operands = counts, groups, rows_of(out) // rows_of(projection.x), halves, sizes
        if is_skinny:
            return [*launches, self._skinny(out, projection, operands, matrices, expected)]
        return [*launches, *self._matmul(out, projection, operands, matrices, expected, parts)]

    def _narrow(
        self, count: DeviceArray, tokens: int, projection: Projection, parts: int, for_tiles: bool
    ) -> tuple[Launch, DeviceArray, DeviceArray]:
        """The launch that rounds the input to float16, and its two results."""
        geometry, rows = geometry_of(projection), rows_of(projection.x)
        halves = self._scratch("halves", rows * parts * geometry.steps * STEP_WORDS, np.uint32)
        sizes, threads = self._scratch("sizes", rows), _threads_for(geometry.inputs // 8)
        args = count, rows // tokens, projection.x, projection.norm, projection.eps, halves, sizes
        kernel = narrow(geometry.inputs, threads, parts, for_tiles)
        return Launch(kernel, (rows,), (threads,), args), halves, sizes

    def _skinny(
        self, out: DeviceArray, projection: Projection, operands: tuple[Any, ...], matrices: int, tokens: int
    ) -> Launch:
        geometry, tokens = geometry_of(projection), round_up(tokens, skinny.TOKENS)
        warps, registers = tuning.streaming_block(geometry, matrices, tokens)
        grid = sum(geometry.blocks(1)), matrices
        args = *operands, matrices_of(projection), *epilogue(projection, out)
        return Launch(skinny.skinny(geometry, warps, tokens), grid, (WARP * warps,), args, registers)

    def _matmul(
        self, out: DeviceArray, projection: Projection, operands: tuple[Any, ...], matrices: int, tokens: int,
        parts: int,
    ) -> Launches:  # fmt: skip
        """`tokens` is how many each of the `matrices` is expected to meet."""
        geometry, (counts, groups, *_) = geometry_of(projection), operands
        tile = tuning.matmul_tile(geometry, tokens, parts, is_grouped=groups is not None)
        splits = tuning.matmul_splits(geometry, tile, tokens) if groups is None else 1
        token_tiles, row_tiles = ceil_div(tokens, tile.tokens), sum(geometry.blocks(tile.block_pairs))
        room, partial = token_tiles * tile.tokens, None
        if splits > 1:
            partial = self._scratch("partial sums", splits * room * row_tiles * tile.block_pairs * 2 * STRIP)
        grid = token_tiles, row_tiles, matrices * splits
        adapters, *finishing = epilogue(projection, out)
        args = *operands, partial, matrices_of(projection), adapters, *finishing
        product = Launch(
            matmul(geometry, tile), grid, (WARP * tile.warps,), args, tile.registers, tile.shared_bytes
        )
        if splits == 1:
            return [product]
        args = counts, partial, room, *finishing
        kernel = add_splits(geometry, tile.block_pairs, splits)
        return [product, Launch(kernel, (row_tiles, tokens), (tile.block_pairs * STRIP,), args)]

    def attention(self, out: DeviceArray, *args: Any) -> Launches:
        q, k, (v, keys, values, scale, window) = Prepared(*args[:6]), Prepared(*args[6:12]), args[12:]
        rows, heads, head_size = out.shape
        kv_heads, table, window = v.shape[1], keys.table, int(window) or None
        shape = Heads(heads, kv_heads, min(keys.slots, values.slots))  # aligned only if both are
        group, turned = heads // kv_heads, self._scratch("queries", out.size)
        kernel = attention.rope_and_append(shape, _turning(q), _turning(k))
        grid = ceil_div(heads + 2 * kv_heads, 4), rows
        first = Launch(kernel, grid, (WARP, 4), (table, q[:5], k[:5], v, keys.where, values.where, turned))
        args = turned, keys.where, values.where, float(scale), window

        # If there is room for as many sequences as rows, then most rows are a sequence of their own.
        if rows > max(tuning.FEW_ROWS, keys.sequences) and not self.exact:
            tile = tuning.flash_tile(shape, rows)
            runs = ceil_div(rows * group, 16 * tile.warps) + keys.sequences - 1
            args = table, keys.starts, keys.sequences, *args, out
            grid, block = (kv_heads, runs), (WARP * tile.warps,)
            return [first, Launch(flash.flash(tile), grid, block, args, tile.registers, tile.shared_bytes)]

        warps, splits = max(n for n in range(1, 9) if group % n == 0), tuning.attention_splits(rows)
        parts = (
            self._scratch("mixes", splits * out.size),
            self._scratch("softmaxes", splits * rows * heads * 2),
        )
        lanes = ceil_div(head_size, 4) * attention.merge_team(splits)
        threads = min(WARP * ceil_div(lanes, WARP), THREADS)
        attend, merge = attention.attend(shape, splits), attention.merge(head_size, splits)
        return [
            first,
            Launch(attend, (heads // warps, splits, rows), (WARP, warps), (table, *args, *parts)),
            Launch(merge, (ceil_div(lanes, threads), heads, rows), (threads,), (table, window, *parts, out)),
        ]
