"""The GPU instructions that Numba does not offer. No other file holds any assembly.

Each is given twice: as PTX, which a GPU runs, and as a plain Python twin, which says what the PTX means
and which the simulator runs. A *warp* is 32 threads that run in step, and a thread's *lane* is its place
in its warp. A *word* is 32 bits.
"""

import ctypes
import threading
from typing import Any

import numpy as np
from numba import cuda

from llamalab.backends.cuda.ptx import (
    HOPPER,
    OLDEST,
    SIMULATED,
    device,
    instruction,
    pointer_arithmetic,
    pointer_from_address,
)

# To a kernel, each of these is only an address, which it indexes like a flat array.
Floats = Any
Halves = Any  # float16, as 16 bits each
Integers = Any
Bytes = Any
Words = Any

WARP = 32
ALIGNED = None if SIMULATED else 16  # for a shared array that is read 16 bytes at a time
# A tile that a tensor core reads needs more, because its swizzle depends on the address.
TILE_ALIGNED = None if SIMULATED else 1024


# Wide loads and stores. One instruction moves up to 16 bytes, from an address that is a multiple of that.


def _read(array: Any, at: int, nbytes: int, dtype: Any) -> tuple[Any, ...]:
    count = nbytes // array[at].itemsize
    if at % count:
        raise IndexError(f"A load of {nbytes} bytes is not aligned.")
    return tuple(np.array([array[at + i] for i in range(count)]).view(dtype))


@instruction("ld.global.v4.f32 {$0, $1, $2, $3}, [$4];", takes="g", gives="ffff")
def load_4_floats(array: Floats, at: int) -> tuple[float, ...]:
    return _read(array, at, 16, np.float32)


@instruction("ld.global.v2.b32 {$0, $1}, [$2];", takes="g", gives="rr")
def load_2_words(array: Halves, at: int) -> tuple[int, ...]:
    return _read(array, at, 8, np.uint32)


# Each weight is used once, so it should not push anything out of the L1 cache.
@instruction("ld.global.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];", takes="g", gives="rrrr")
def load_16_bytes(array: Bytes, at: int) -> tuple[int, ...]:
    return _read(array, at, 16, np.uint32)


@instruction("ld.global.L1::no_allocate.v2.b32 {$0, $1}, [$2];", takes="g", gives="rr")
def load_8_bytes(array: Bytes, at: int) -> tuple[int, ...]:
    return _read(array, at, 8, np.uint32)


@instruction("ld.global.b32 $0, [$1];", takes="g", gives="r")
def load_4_bytes(array: Bytes, at: int) -> Any:
    return _read(array, at, 4, np.uint32)[0]


@instruction("ld.global.u16 $0, [$1];", takes="g", gives="r")
def load_2_bytes(array: Bytes, at: int) -> Any:
    return np.uint32(_read(array, at, 2, np.uint16)[0])


@instruction("ld.global.u8 $0, [$1];", takes="g", gives="r")
def load_byte(array: Bytes, at: int) -> Any:
    return np.uint32(array[at])


@instruction("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", takes="g", gives="rrrr")
def load_4_words(array: Words, at: int) -> tuple[int, ...]:
    return _read(array, at, 16, np.uint32)


@instruction("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];", takes="s", gives="ffff")
def load_4_shared_floats(shared: Floats, at: int) -> tuple[float, ...]:
    return _read(shared, at, 16, np.float32)


def _write(array: Any, at: int, values: tuple[Any, ...]) -> None:
    if at % len(values):
        raise IndexError(f"A store of {len(values)} words is not aligned.")
    for i, value in enumerate(values):
        array[at + i] = value


@instruction("st.shared.v4.f32 [$0], {$1, $2, $3, $4};", takes="sffff")
def share_4_floats(shared: Floats, at: int, values: tuple[float, ...]) -> None:
    _write(shared, at, values)


@instruction("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", takes="srrrr")
def share_4_words(shared: Words, at: int, words: tuple[int, ...]) -> None:
    _write(shared, at, words)


# Asynchronous copies, from global memory straight into shared memory. Before capability 8.0, and in the
# simulator, a copy is done at once.


@instruction(
    {
        OLDEST: "{ .reg .b32 a, b, c, d; ld.global.v4.b32 {a, b, c, d}, [$1];"
        "st.shared.v4.b32 [$0], {a, b, c, d}; }",
        (8, 0): "cp.async.cg.shared.global [$0], [$1], 16;",
    },
    takes="sg",
)
def start_copy(shared: Words, at: int, source: Any, source_at: int) -> None:
    """Of 16 bytes."""
    _write(shared, at, _read(source, source_at, 16, np.uint32))


@instruction({OLDEST: "", (8, 0): "cp.async.commit_group;"})
def commit_copies() -> None:
    """Make one batch of the copies that this thread has started since the last."""


def wait_for_copies(unfinished: int) -> Any:
    @instruction({OLDEST: "", (8, 0): f"cp.async.wait_group {unfinished};"})
    def wait() -> None:
        """Wait until all this thread's batches have arrived, but for so many of the newest."""

    return wait


@pointer_from_address("float32")
def floats_at(address: int, length: int) -> Floats:
    """The array at an address that the kernel has itself read from memory."""
    return np.ctypeslib.as_array((ctypes.c_float * int(length)).from_address(int(address)))


@pointer_from_address("uint16")
def halves_at(address: int, length: int) -> Halves:
    return np.ctypeslib.as_array((ctypes.c_uint16 * int(length)).from_address(int(address)))


@pointer_arithmetic
def from_index(array: Any, start: int) -> Any:
    return array[start:]


# Numbers from bits.


@instruction("mov.b32 $0, $1;", takes="r", gives="f")
def bits_as_float(word: int) -> Any:
    return np.uint32(int(word) & 0xFFFF_FFFF).view(np.float32)


@instruction("mov.b32 $0, $1;", takes="f", gives="r")
def float_as_bits(value: float) -> Any:
    return np.float32(value).view(np.uint32)


@instruction(
    "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }", takes="r", gives="ff"
)
def unpack_halves(word: int) -> tuple[float, ...]:
    """The two float16 in a word, the low one first."""
    return tuple(np.array([word], np.uint32).view(np.float16).astype(np.float32))


@instruction(
    {
        OLDEST: "{ .reg .f16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b}; }",
        (8, 0): "cvt.rn.f16x2.f32 $0, $2, $1;",
    },
    takes="ff",
    gives="r",
)
def pack_halves(low: float, high: float) -> Any:
    with np.errstate(over="ignore"):
        return np.array([low, high], np.float16).view(np.uint32)[0]


# The GPU is slow to convert integers. So put each byte under the top bits of 2.0**23, which makes the float
# 2**23 + byte, and subtract.
@instruction(
    "{ .reg .b32 t, zero; add.f32 zero, $5, 8388608.0;"
    + "".join(f"prmt.b32 t, $4, 0x4B000000, 0x744{i}; sub.f32 ${i}, t, zero;" for i in range(4))
    + "}",
    takes="rf",
    gives="ffff",
)
def unpack_bytes(word: int, zero: float) -> tuple[float, ...]:
    """The four bytes of a word, as numbers that count from `-zero`."""
    return tuple(np.array([word], np.uint32).view(np.uint8) - np.float32(zero))


# A byte below 128 fits right under the top bits of 128.0, which spares the subtraction.
@instruction("".join(f"prmt.b32 ${i}, $4, 0x43000000, 0x7{i}44;" for i in range(4)), takes="r", gives="ffff")
def bytes_plus_128(word: int) -> tuple[float, ...]:
    return tuple(np.array([word], np.uint32).view(np.uint8) + np.float32(128))


# The same trick in float16, where a byte fits under the top bits of 1024, and one instruction does two
# numbers.
@instruction(
    "{ .reg .b32 a, b; prmt.b32 a, $2, 0x64646464, 0x4140; prmt.b32 b, $2, 0x64646464, 0x4342;"
    "sub.f16x2 a, a, $3; sub.f16x2 b, b, $3; fma.rn.f16x2 $0, a, $4, $5; fma.rn.f16x2 $1, b, $4, $5; }",
    takes="rrrr",
    gives="rr",
)
def dequantise_to_halves(word: int, zeros: int, scales: int, minimums: int) -> tuple[int, ...]:
    """`(1024 + byte - zero) * scale + minimum` for four bytes. The last three words have a float16 twice."""
    zero, scale, minimum = np.array([zeros, scales, minimums], np.uint32).view(np.float16)[::2].astype(float)
    numbers = np.array([word], np.uint32).view(np.uint8) + 1024.0
    with np.errstate(over="ignore", invalid="ignore"):
        return tuple(((numbers - zero) * scale + minimum).astype(np.float16).view(np.uint32))


@instruction("cvt.rn.f32.s8 $0, $1;", takes="r", gives="f")
def signed_byte(word: int) -> Any:
    """The lowest byte. This is the slow conversion, but it has a circuit of its own, so a few are free."""
    return np.float32(np.array([word], np.uint32).view(np.int8)[0])


@instruction("prmt.b32 $0, $1, $2, $3;", takes="rrr", gives="r")
def permute_bytes(low: int, high: int, selectors: int) -> Any:
    """Four of the eight bytes of two words. Each of the four lowest nibbles of `selectors` names one."""
    choices = [int(selectors) >> shift & 15 for shift in (0, 4, 8, 12)]
    return np.array([low, high], np.uint32).view(np.uint8)[choices].view(np.uint32)[0]


@instruction("{ .reg .f32 t; mul.f32 t, $1, 0f3FB8AA3B; ex2.approx.ftz.f32 $0, t; }", takes="f", gives="f")
def exp(x: float) -> Any:
    """The GPU has a circuit for 2**x, and e**x is 2**(x * log2(e))."""
    with np.errstate(over="ignore"):
        return np.exp(np.float32(x))


@instruction("ex2.approx.ftz.f32 $0, $1;", takes="f", gives="f")
def exp2(x: float) -> Any:
    with np.errstate(over="ignore"):
        return np.exp2(np.float32(x))


@instruction("rcp.approx.ftz.f32 $0, $1;", takes="f", gives="f")
def reciprocal(x: float) -> Any:
    """One instruction, and right but for the last bit. An exact division takes a dozen."""
    return np.float32(1) / x


@instruction("rsqrt.approx.f32 $0, $1;", takes="f", gives="f")
def inverse_root(x: float) -> Any:
    return np.float32(1) / np.sqrt(x)


# Threads working together.


def _from_all_lanes(value: Any) -> tuple[int, list[Any]]:
    """In the simulator, each lane is a Python thread. Wait for all 32: (my lane, what each one brought)."""
    thread: Any = threading.current_thread()
    warp, lane = divmod(thread.thread_id, WARP)
    block = vars(thread._manager)
    if f"warp {warp}" not in block:
        block.setdefault(f"warp {warp}", (threading.Barrier(WARP, timeout=120), [[0] * WARP, [0] * WARP]))
    meeting, trays = block[f"warp {warp}"]
    thread.turn = 1 - getattr(thread, "turn", 0)  # two trays, so that a fast lane spoils nothing
    trays[thread.turn][lane] = value
    meeting.wait()
    return lane, trays[thread.turn]


def _simulated_barrier() -> None:
    thread: Any = threading.current_thread()
    thread.syncthreads()


# The simulator lends `cuda.syncthreads` and `cuda.threadIdx` only to the kernel's own module.
barrier = _simulated_barrier if SIMULATED else cuda.syncthreads


def _simulated_lane() -> int:
    thread: Any = threading.current_thread()
    return thread.thread_id % WARP


def _lane() -> int:
    return cuda.threadIdx.x & (WARP - 1)


own_lane = _simulated_lane if SIMULATED else device(_lane)


@instruction("bar.warp.sync -1;")
def sync_warp() -> None:
    """Wait for the warp's other lanes, and see what they have written to shared memory."""
    _from_all_lanes(None)


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", takes="fr", gives="f")
def shuffle(value: float, distance: int) -> float:
    """Swap values with the lane whose number is `lane ^ distance`, from register to register."""
    lane, values = _from_all_lanes(value)
    return values[lane ^ distance]


@instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", takes="s", gives="rrrr")
def load_fragments(shared: Words, at: int) -> tuple[int, ...]:
    """Deal out four 8 x 8 squares of float16, as a tensor core wants them: a word of each to each lane.

    Lanes 0 to 7 say where the rows of the first square are, lanes 8 to 15 those of the second, and so on.
    """
    lane, rows = _from_all_lanes(_read(shared, at, 16, np.uint32))
    return tuple(rows[8 * square + lane // 4][lane % 4] for square in range(4))


@instruction(
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];", takes="s", gives="rrrr"
)
def load_fragments_transposed(shared: Words, at: int) -> tuple[int, ...]:
    lane, rows = _from_all_lanes(_read(shared, at, 16, np.uint16))
    squares = np.array(rows).reshape(4, 8, 8).transpose(0, 2, 1).copy()
    return tuple(squares.view(np.uint32)[:, lane // 4, lane % 4])


_MMA = "mma.sync.aligned.m16n8k{}.row.col.f32.f16.f16.f32 {{$0, $1, $2, $3}}, {};"


@instruction(
    {
        OLDEST: _MMA.format(8, "{$4, $5}, {$8}, {$10, $11, $12, $13}")
        + _MMA.format(8, "{$6, $7}, {$9}, {$0, $1, $2, $3}"),
        (8, 0): _MMA.format(16, "{$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"),
    },
    takes="rrrrrrffff",
    gives="ffff",
)
def multiply_fragments(a: tuple[int, ...], b: tuple[int, ...], sums: tuple[float, ...]) -> tuple[float, ...]:
    """The tensor core: `sums + a @ b.T`, for float16 a (16, 16) and b (8, 16), spread over a warp.

    A lane holds four of the float32 sums (16, 8): in rows `lane // 4` and 8 below it, the columns
    `2 * (lane % 4)` and the next.
    """
    lane, words = _from_all_lanes((*a, *b))
    squares = np.array(words, np.uint32).T.copy().view(np.float16).reshape(6, 8, 8).astype(np.float32)
    product = np.block([[squares[0], squares[2]], [squares[1], squares[3]]]) @ np.hstack([*squares[4:]]).T
    row, column = lane // 4, 2 * (lane % 4)
    return tuple(np.array(sums, np.float32) + product[row::8, column : column + 2].ravel())


# Hopper's tensor cores read one of their two matrices from shared memory by themselves, and run in the
# background. Four warps, a *warpgroup*, must issue each of these instructions together.


@instruction({OLDEST: "", HOPPER: "fence.proxy.async.shared::cta;"})
def show_to_tensor_cores() -> None:
    """Follows this thread's writes to a tile, before the barrier after which the tile is used."""


@instruction("wgmma.fence.sync.aligned;")
def begin_tile_products() -> None:
    """Follows the writes to any registers that the next products will use."""


@instruction("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
def end_tile_products() -> None:
    """Wait until the products are done."""


def multiply_tile(columns: int, lines: int, transposed: bool) -> Any:
    """`multiply_fragments` for `columns / 8` matrices b at once, which lie in a tile of so many `lines`.

    kernels/tensor_cores.py describes a tile. Its lines are the columns of b, or if `transposed`, its rows.
    """
    count = columns // 2  # of a lane's sums
    sums, a = (", ".join(f"${i}" for i in some) for some in (range(count), range(count, count + 4)))
    # A *descriptor* has the address, and the distances to the next panel and to the next eight lines, all in
    # units of 16 bytes. Its top bits say that the tile is swizzled.
    text = (
        "{ .reg .b32 low; .reg .b64 descriptor; .reg .pred adds; setp.eq.b32 adds, 0, 0;"
        f"bfe.u32 low, ${count + 4}, 4, 14; or.b32 low, low, {(8 * lines if transposed else 1) << 16};"
        f"mov.b64 descriptor, {{low, {64 | 1 << 30}}};"
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {{{sums}}}, {{{a}}}, descriptor, adds, "
        f"1, 1, {int(transposed)}; }}"
    )

    @instruction(text, takes="rrrrs", updates=count)
    def multiply(sums: Any, a: tuple[int, ...], tile: Words, at: int) -> None:
        lane, words = _from_all_lanes(a)
        squares = np.array(words, np.uint32).T.copy().view(np.float16).reshape(4, 8, 8).astype(np.float32)
        rows = np.block([[squares[0], squares[2]], [squares[1], squares[3]]])[lane // 4 :: 8]
        column, depth = np.ogrid[:columns, :16]
        halves = 2 * at + (
            column // 64 * 64 * lines + 64 * depth + column % 64 if transposed else 64 * column + depth
        )
        b = np.asarray(tile).view(np.float16)[halves ^ (halves >> 6 & 7) << 3].astype(np.float32)
        product = (rows @ b.T).reshape(2, -1, 4, 2)[:, :, lane % 4]  # (2 rows, columns / 8, 2 columns)
        sums += product.transpose(1, 0, 2).reshape(-1, 4)

    return multiply


# Programmatic dependent launch (PDL). From capability 9.0 on, a kernel may start while the one before it
# still runs, and use the time to prefetch its weights. On older cards, and in the simulator, these three
# do nothing.


@instruction({OLDEST: "", (9, 0): "griddepcontrol.launch_dependents;"})
def launch_dependents() -> None:
    """Once every block has said this, the next kernel may take whatever room the GPU has left."""


@instruction({OLDEST: "", (9, 0): "griddepcontrol.wait;"})
def wait_for_dependencies() -> None:
    """Before this, a kernel must write nothing, and read nothing that another kernel writes."""


@instruction({OLDEST: "", (9, 0): "cp.async.bulk.prefetch.L2.global [$0], $1;"}, takes="gr")
def prefetch(array: Any, at: int, nbytes: int) -> None:
    """Start to bring a multiple of 16 bytes into the L2 cache, and do not wait for them."""
