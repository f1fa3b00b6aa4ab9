"""A matrix times many tokens (GEMM), on the tensor cores. Here arithmetic is the limit, not memory.

A block computes one *tile* of the result. Each of its warps has rows of its own, which it dequantises
straight into the registers that a tensor core reads. All its warps need the same tokens, so those pass
through shared memory, where several steps of them are on their way at once (software pipelining).

For experts this is a *grouped* GEMM: the grid has a layer for each expert, which takes the tokens that chose
it.
"""

from typing import Any, NamedTuple

from numba import cuda
from numpy import dtype, float32, int32, uint32

from llamalab.backends.cuda.compiler import specialised
from llamalab.backends.cuda.hardware import (
    TILE_ALIGNED,
    WARP,
    Floats,
    Integers,
    Words,
    commit_copies,
    from_index,
    launch_dependents,
    show_to_tensor_cores,
    start_copy,
    wait_for_copies,
    wait_for_dependencies,
)
from llamalab.backends.cuda.kernels.common import ZERO, natural
from llamalab.backends.cuda.kernels.experts import group_member
from llamalab.backends.cuda.kernels.formats import OCTETS
from llamalab.backends.cuda.kernels.halves import STEP_WORDS, put, weight_parts
from llamalab.backends.cuda.kernels.projection import Geometry, row_functions, strip_stream
from llamalab.backends.cuda.kernels.tensor_cores import PANEL_WORDS, tile_product, tile_word
from llamalab.backends.cuda.kernels.tile_adapters import DEPTH, tile_adapters
from llamalab.backends.cuda.planes import STRIP
from llamalab.backends.cuda.ptx import device

WORD = dtype(uint32)
STEP_OCTETS = STEP_WORDS // 4


class Tile(NamedTuple):
    """The piece of the result that a block computes."""

    tokens: int
    warps: int  # a multiple of four
    pairs: int  # of strips, for each warp
    stages: int  # the steps of the tokens that shared memory holds
    registers: int  # the most for a thread
    parts: int = 1  # the float16 that stand for each number: see halves.py
    by_warpgroup: bool = False  # see tensor_cores.py
    fetches_early: bool = False  # it loads the next step's weights sooner, which takes more registers

    @property
    def block_pairs(self) -> int:
        return self.warps * self.pairs

    @property
    def shared_bytes(self) -> int:
        return 4 * self.stages * self.parts * self.tokens * STEP_WORDS


@specialised
def matmul(geometry: Geometry, tile: Tile) -> Any:
    tokens, warps, pairs, stages, _, parts, by_warpgroup, fetches_early = tile
    locate, *_, finish, store = row_functions(geometry, tile.block_pairs)
    add_adapter_terms = tile_adapters(geometry, tile.block_pairs, pairs, tokens // 8, parts)
    words, fetch_step, fetch_octet, take = strip_stream(geometry, tile.block_pairs, pairs)
    begin_products, add_products, end_products = tile_product(pairs, tokens, tokens, False, by_warpgroup)
    decode, w_parts = weight_parts(geometry.type, parts)
    steps, strips, block_pairs, part_words = geometry.steps, 2 * pairs, tile.block_pairs, tokens * STEP_WORDS
    rank, token_octets, lines_at_once = geometry.rank, tokens // 8, warps * WARP // STEP_OCTETS
    copies, wait_for_oldest = tokens // lines_at_once, wait_for_copies(stages - 2)

    @device
    def own_copy() -> tuple[int, int]:
        """The first line that this thread copies, and the octet. Neighbours take neighbouring octets."""
        return natural(cuda.threadIdx.x) // STEP_OCTETS, natural(cuda.threadIdx.x) % STEP_OCTETS

    @device
    def split_start(split: int) -> Any:
        """The first step of a split. The division must be in 32 bits: see tensor_cores.py."""
        return int32(uint32(steps * split) // uint32(cuda.gridDim.z))

    @device
    def copy_tokens(own: Any, step: int, last_step: int, shared: Words, stage: int) -> None:
        """Start to copy one step of the block's tokens into shared memory.

        The lines past the last token are left as they are. They reach only sums that nobody reads.
        """
        (x, x_at, used), (line, octet) = own, own_copy()
        target = from_index(shared, stage * parts * part_words + tile_word(line, octet, tokens))
        if step <= last_step:
            for part in range(parts):
                source = from_index(x, (part * steps + step) * STEP_WORDS)
                for i in range(copies):
                    if i * lines_at_once < int32(used - line):
                        start_copy(
                            target, part * part_words + i * lines_at_once * PANEL_WORDS, source, x_at[i]
                        )
        commit_copies()

    @device
    def multiply_step(x: Words, source: Any, next_step: int, coming: Any, present: Any, sums: Any) -> None:
        """`x` is the step's tile of tokens."""
        w = cuda.local.array((2, w_parts, pairs, 4), uint32)
        for octet in range(OCTETS):
            for i in range(2):
                for pair in range(pairs):
                    decode(present[2 * pair], present[2 * pair + 1], 2 * octet + i, w[i], pair)
            if octet > 0 or not fetches_early:
                fetch_octet(source, next_step, octet, coming)
            begin_products()
            for i in range(2):
                add_products(w[i, 0], x, 2 * octet + i, sums)
                if parts == 2:
                    add_products(w[i, 0], from_index(x, part_words), 2 * octet + i, sums)
                if w_parts == 2:
                    add_products(w[i, w_parts - 1], x, 2 * octet + i, sums)
            end_products()

    @device
    def member(rows: Any, index: int) -> tuple[int, int]:
        """The row of the result and the row of x, for a token of the tile. Past the last, that one again."""
        groups, sharing, first, count = rows
        return group_member(groups, cuda.blockIdx.z, min(first + index, count - 1), sharing)

    @device
    def restore_sizes(rows: Any, sums: Any, sizes: Floats) -> None:
        """Each token was divided by its size, to fit float16."""
        for j in range(token_octets):
            for i in range(2):
                size = sizes[member(rows, 8 * j + 2 * (natural(cuda.threadIdx.x) % 4) + i)[1]]
                for pair in range(pairs):
                    sums[pair, j, i] *= size
                    sums[pair, j, 2 + i] *= size

    @device
    def add_adapters(place: Any, first: int, count: int, adapters: Any, sums: Any) -> None:
        """In split-K, the splits share out the adapter's terms too."""
        b, held = cuda.local.array((2, pairs, 4), uint32), cuda.local.array((token_octets, 4), float32)
        first_pair, start = natural(cuda.threadIdx.x) // WARP * pairs, DEPTH * cuda.blockIdx.z
        while start < rank:
            add_adapter_terms(place, first_pair, (first, count), adapters, start, b, held, sums)
            start += DEPTH * cuda.gridDim.z

    @device
    def write_results(place: Any, rows: Any, sums: Any, epilogue: Any) -> None:
        biases, factor, residual, outs = epilogue
        lane, first_pair = natural(cuda.threadIdx.x) % WARP, natural(cuda.threadIdx.x) // WARP * pairs
        # Every load comes before any store: a load cannot overtake a store, and each would wait on its own.
        for j in range(token_octets):
            for i in range(2):
                out_row = member(rows, 8 * j + 2 * (lane % 4) + i)[0]
                for pair in range(pairs):
                    both = sums[pair, j, i], sums[pair, j, 2 + i]
                    both = finish(
                        place, first_pair + pair, lane // 4, out_row, both, None, biases, factor, residual
                    )
                    sums[pair, j, i], sums[pair, j, 2 + i] = both
        for j in range(token_octets):
            for i in range(2):
                if rows[2] + 8 * j + 2 * (lane % 4) + i < rows[3]:
                    out_row = member(rows, 8 * j + 2 * (lane % 4) + i)[0]
                    for pair in range(pairs):
                        both = sums[pair, j, i], sums[pair, j, 2 + i]
                        store(place, first_pair + pair, lane // 4, out_row, both, outs)

    @device
    def write_partial_sums(partial: Floats, first: int, sums: Any) -> None:
        """`partial` is (splits, tokens, the launch's strips, 8)."""
        lane, first_pair = natural(cuda.threadIdx.x) % WARP, natural(cuda.threadIdx.x) // WARP * pairs
        width = cuda.gridDim.y * block_pairs * 2 * STRIP
        token = cuda.blockIdx.z * cuda.gridDim.x * tokens + first + 2 * (lane % 4)
        own = from_index(
            partial, token * width + (cuda.blockIdx.y * block_pairs + first_pair) * 2 * STRIP + lane // 4
        )
        for j in range(token_octets):
            for pair in range(pairs):
                for i in range(4):
                    own[(8 * j + i % 2) * width + (2 * pair + i // 2) * STRIP] = sums[pair, j, i]

    @cuda.jit
    def matmul(
        counts: Integers, groups: Integers, sharing: int, x: Words, sizes: Floats, partial: Floats,
        matrices: Any, adapters: Any, biases: Any, factor: float, residual: Floats, outs: Any,
    ) -> None:  # fmt: skip
        """The grid is (tiles of tokens, tiles of rows, layers).

        With `groups`, a layer is an expert. With `partial`, it is a share of the steps (split-K), which keeps
        the whole GPU busy when there are few tiles; `add_splits` then finishes the work.
        """
        place, first = locate(cuda.blockIdx.y), cuda.blockIdx.x * tokens
        shared = cuda.shared.array(0, WORD, TILE_ALIGNED)  # the launch says how large
        coming, present = cuda.local.array((strips, words), uint32), cuda.local.array((strips, words), uint32)
        x_at, sums = cuda.local.array(copies, uint32), cuda.local.array((pairs, token_octets, 4), float32)
        expert, first_step, last_step = 0, 0, steps - 1
        launch_dependents()
        if partial is not None:
            first_step = split_start(cuda.blockIdx.z)
            last_step = split_start(cuda.blockIdx.z + 1) - 1
        if groups is not None:
            wait_for_dependencies()
            expert = cuda.blockIdx.z
        count, source = counts[expert], (place, matrices, expert, natural(cuda.threadIdx.x) // WARP * pairs)

        while first < count:
            rows = groups, sharing, first, count
            fetch_step(source, first_step, coming)
            line, octet = own_copy()
            for i in range(copies):
                x_at[i] = member(rows, i * lines_at_once + line)[1] * parts * steps * STEP_WORDS + 4 * octet
            for pair in range(pairs):
                for j in range(token_octets):
                    put(sums[pair, j], (ZERO, ZERO, ZERO, ZERO))
            wait_for_dependencies()

            own = x, x_at, int32(count - first)
            for stage in range(stages - 1):
                copy_tokens(own, first_step + stage, last_step, shared, stage)
            step, stage, free_stage = first_step, 0, stages - 1
            while step <= last_step:
                wait_for_oldest()
                show_to_tensor_cores()
                take(coming, present)
                next_step = min(step + 1, last_step)
                if fetches_early:  # the assembler delays loads to save registers, but not past a barrier
                    fetch_octet(source, next_step, 0, coming)
                cuda.syncthreads()  # this step's tokens are all there, and the last step's are done with
                copy_tokens(own, step + stages - 1, last_step, shared, free_stage)
                step_tokens = from_index(shared, stage * parts * part_words)
                multiply_step(step_tokens, source, next_step, coming, present, sums)
                step += 1
                stage, free_stage = stage + 1 if stage + 1 < stages else 0, stage

            restore_sizes(rows, sums, sizes)
            if adapters is not None:
                add_adapters(place, first, count, adapters, sums)
            if partial is not None:
                write_partial_sums(partial, first, sums)
            else:
                write_results(place, rows, sums, (biases, factor, residual, outs))
            if groups is None:  # then the grid has a block for every tile
                break
            cuda.syncthreads()
            first += cuda.gridDim.x * tokens

    return matmul


@specialised
def add_splits(geometry: Geometry, block_pairs: int, splits: int) -> Any:
    locate, *_, finish, store = row_functions(geometry, block_pairs)
    width = sum(geometry.blocks(block_pairs)) * block_pairs * 2 * STRIP

    @cuda.jit
    def add_splits(
        count: Integers, partial: Floats, room: int, biases: Any, factor: float, residual: Floats, outs: Any
    ) -> None:
        """A block for each token and each tile of rows. A split of `partial` has `room` tokens."""
        pair, row = natural(cuda.threadIdx.x) // STRIP, natural(cuda.threadIdx.x) % STRIP
        place, token = locate(cuda.blockIdx.x), cuda.blockIdx.y
        launch_dependents()
        tokens = count[0]
        wait_for_dependencies()
        if token >= tokens:
            return
        at, top, bottom = token * width + (cuda.blockIdx.x * block_pairs + pair) * 2 * STRIP + row, ZERO, ZERO
        for split in range(splits):
            top += partial[split * room * width + at]
            bottom += partial[split * room * width + at + STRIP]
        both = finish(place, pair, row, token, (top, bottom), None, biases, factor, residual)
        store(place, pair, row, token, both, outs)

    return add_splits
