"""The sizes of blocks and tiles, by the size of the work.

Each rule gives the fastest of the sizes that were timed on an H100, or nearly so, for the matrices of Llama
3.2 1B, Llama 3.1 8B and Qwen3-30B-A3B. Any size gives the right result.
"""

from llamalab._integers import ceil_div
from llamalab.backends.cuda import ptx
from llamalab.backends.cuda.compiler import REGISTERS
from llamalab.backends.cuda.hardware import WARP
from llamalab.backends.cuda.kernels.attention import Heads
from llamalab.backends.cuda.kernels.flash import FlashTile
from llamalab.backends.cuda.kernels.matmul import Tile
from llamalab.backends.cuda.kernels.projection import Geometry
from llamalab.backends.cuda.kernels.tensor_cores import has_warpgroups
from llamalab.backends.cuda.planes import QUANTISED

MULTIPROCESSORS = 132  # of an H100. A smaller card runs the same blocks in more turns
# A multiprocessor has 65,536 registers. With so many for each thread, it holds 32, 24, 16, 12 or 8 warps.
FEWEST_REGISTERS, FEWER_REGISTERS, SOME_REGISTERS, MANY_REGISTERS, ALL_REGISTERS = 64, 80, 128, 168, 255
NARROW_TYPES = QUANTISED.keys() - {"Q8_0"}  # a group of their weights takes at most 8 registers
FEW_ROWS = 32  # up to here, attention takes each row on its own


def is_skinny(geometry: Geometry, tokens: int) -> bool:
    """Whether skinny.py takes so many tokens, and not matmul.py.

    Each of its blocks reads all of the tokens for only 16 rows. That matters less beside wide weights.
    """
    return tokens <= (32 if geometry.type in ("F16", "BF16") else 16)


def streaming_block(geometry: Geometry, matrices: int, tokens: int = 1) -> tuple[int, int]:
    """For matvec.py and skinny.py: a block's warps, and the registers of a thread.

    These kernels wait for memory, so they need many warps with loads in flight, and so few registers for
    each. A launch with few blocks gets its warps from large blocks. With many, small blocks are better,
    since each warp then has more steps to overlap.
    """
    is_narrow = geometry.type in NARROW_TYPES
    blocks_each = sum(geometry.blocks(1)) * matrices / MULTIPROCESSORS
    if tokens > 16:  # every eight tokens take 16 registers
        most_warps, registers = (4, MANY_REGISTERS) if blocks_each > 2 else (8, SOME_REGISTERS)
    elif tokens > 8:
        most_warps = 16 if blocks_each <= 1 else 8
        registers = FEWER_REGISTERS if is_narrow and blocks_each > 2 else SOME_REGISTERS
    elif is_narrow:
        most_warps = 16 if blocks_each <= 3 else 8 if blocks_each <= 64 else 4
        registers = FEWEST_REGISTERS
    elif tokens == 1 and geometry.type != "F32":
        most_warps = 16 if blocks_each <= 16 else 8
        registers = SOME_REGISTERS if blocks_each <= 1 else FEWEST_REGISTERS
    else:
        most_warps = 16 if blocks_each <= 1 else 8 if blocks_each <= 4 else 4
        registers = SOME_REGISTERS
    turns = ceil_div(geometry.steps, most_warps)
    return ceil_div(geometry.steps, turns), registers


def matmul_tile(geometry: Geometry, tokens: int, parts: int, is_grouped: bool) -> Tile:
    """A large tile reads less for each product, but a small matrix has too few of them to fill a GPU."""
    hopper, is_oldest = has_warpgroups(), ptx.target < (8, 0)  # whose shared memory ends at 64 KB
    if parts == 2:
        if hopper and tokens > 64 and not is_grouped:  # takes more shared memory than most other cards have
            return Tile(128, 8, 1, 3, ALL_REGISTERS, parts, hopper, fetches_early=True)
        tile_tokens = 32 if tokens <= 32 or is_oldest else 64
        return Tile(tile_tokens, 8, 1, 3, ALL_REGISTERS, parts, hopper, fetches_early=hopper)
    has_room_for_two = geometry.type != "F32"  # pairs of strips, in a thread's registers
    if hopper and tokens <= 64 and has_room_for_two and not is_grouped:
        # Ten stages leave shared memory for only two blocks on a multiprocessor. With room for three, some
        # multiprocessors would take three while others had one.
        tile_tokens, stages = (32, 10) if tokens <= 32 else (64, 3)
        return Tile(tile_tokens, 8, 1, stages, SOME_REGISTERS, parts, hopper, fetches_early=True)
    if tokens <= 64 or is_grouped or is_oldest:
        warps, pairs = (4, 2) if has_room_for_two else (8, 1)
        tile_tokens, stages = (32, 4) if tokens <= 32 else (64, 3)
        fetches_early = hopper and geometry.type in NARROW_TYPES
        return Tile(tile_tokens, warps, pairs, stages, MANY_REGISTERS, parts, hopper, fetches_early)
    # The large tile is a third faster, unless it leaves many multiprocessors idle in its last turn.
    large_tiles = sum(geometry.blocks(16)) * ceil_div(tokens, 128)
    busy = large_tiles / (ceil_div(large_tiles, MULTIPROCESSORS) * MULTIPROCESSORS)
    if has_room_for_two and busy >= 0.8:
        return Tile(128, 8, 2, 3, ALL_REGISTERS, parts, hopper)
    return Tile(128, 8, 1, 3, ALL_REGISTERS, parts, hopper, fetches_early=hopper)


def matmul_splits(geometry: Geometry, tile: Tile, tokens: int) -> int:
    """Into how many parts to cut the steps, for as many blocks as the GPU can run at once."""
    blocks = sum(geometry.blocks(tile.block_pairs)) * ceil_div(tokens, tile.tokens)
    blocks_each = REGISTERS // (WARP * tile.warps * tile.registers)
    if tile.parts == 2 and tokens <= 64:
        blocks_each = 4  # shorter sums are more precise, and for so few tokens they cost little
    elif tile.tokens > 32 and 2 * blocks > MULTIPROCESSORS:
        return 1  # writing the partial sums would cost more than it gains
    return max(min(blocks_each * MULTIPROCESSORS // blocks, geometry.steps // 2), 1)


def flash_tile(shape: Heads, rows: int) -> FlashTile:
    """Eight warps share each tile of keys if that leaves enough blocks. A long head leaves few registers."""
    head_size, hopper = shape.slots.head_size, has_warpgroups() and shape.slots.head_size <= 128
    if head_size <= 64:
        return FlashTile(shape, 4, 64, MANY_REGISTERS, hopper)
    warps = 8 if 2 * rows * shape.heads // 128 > MULTIPROCESSORS else 4
    tile = FlashTile(shape, warps, 64 if head_size <= 128 else 16, ALL_REGISTERS, hopper)
    if hopper and warps == 8 and head_size <= 128 and tile.copies_directly:
        return tile._replace(slots=128)  # which takes more shared memory than most other cards have
    return tile


def attention_splits(rows: int) -> int:
    """Into how many pieces to cut each row's keys. The simulator is spared the empty ones."""
    return 2 if ptx.SIMULATED or rows > FEW_ROWS else 64 if rows == 1 else 16 if rows <= 8 else 4


def elementwise_threads(values: int) -> int:
    """A thread for each value does so little that a large launch is limited by how fast its blocks start."""
    return 512 if values > 512 * MULTIPROCESSORS else 128


def delta_tile(rows: int, sequences: int, head_size: int) -> int:
    """How many tokens the delta rule copies to shared memory at a time.

    In decoding, a sequence has only one token. A tile of very long keys would not fit.
    """
    if rows <= sequences or head_size > 256:
        return 1
    return 2 if ptx.SIMULATED else 16
