"""`x @ weight.T`, where nearly all the time goes, and `embed`. They read the weights as the file has them.

For one token, each weight is used once, so the speed is that of the memory: `matvec` streams through the
rows. A few tokens share the reading and the decoding: up to four in the registers, by `shared_matvec`, and
more through a decoded copy of some rows, by `grouped_matmul`. Many tokens go through panel_matmul.py.
"""

import functools
from typing import NamedTuple

from numba import float32, uint8

from llamalab._interrupts import uninterrupted
from llamalab.backends.cpu.compiling import Bytes, Floats, Integers, Kernel, Task, helper, share
from llamalab.backends.cpu.decoders import DECODERS, IN_INTEGERS, PLAIN, block_size, row_decoder
from llamalab.backends.cpu.hardware import DOT_ROWS
from llamalab.backends.cpu.memory import in_memory, load, padded, pointer_to, prefetch, prefetch_stream
from llamalab.backends.cpu.rows import copy, dot
from llamalab.backends.cpu.simd import total
from llamalab.backends.cpu.sinks import GROUP, Copy, Dot, Sink, new_dot, new_integer_dot
from llamalab.backends.cpu.tiles import four_dots_of, four_rows

LOOK_AHEAD = 1024  # bytes
NARROW = (4, 8, 16)  # the usual ranks of an adapter that are less than one group of weights


@functools.cache
def narrow_matvec_for(inputs: int) -> Kernel:
    """For one token and an F32 matrix whose rows each fit in one vector, as an adapter's B does."""

    def narrow_matvec(task: Task, out: Floats, x: Floats, weight: Floats, outputs: int) -> None:
        first, last = share(task, outputs)
        values = load(x, float32, inputs)
        for row in range(first, last):
            prefetch(weight + row * inputs + LOOK_AHEAD)
            out[row] = total(load(weight + row * inputs, float32, inputs) * values)

    return Kernel(narrow_matvec, str(inputs))


class FormatKernels(NamedTuple):
    embed: Kernel
    matvecs: dict[int, Kernel]  # by the number of tokens
    expert_matvec: Kernel
    grouped_matmul: Kernel


@functools.cache
@uninterrupted()
def kernels_for(kind: str) -> FormatKernels:
    """The kernels, each compiled with one format's decoder inside it."""
    decode, new_sink = DECODERS[kind], new_integer_dot if kind in IN_INTEGERS else new_dot
    nbytes, decode_into = row_decoder(kind)
    block_weights, block_bytes = block_size(kind)
    is_plain = kind in PLAIN
    ask_for = prefetch_stream if is_plain else prefetch

    def embed(task: Task, out: Floats, table: Bytes, ids: Integers, tokens: int, dim: int) -> None:
        first, last = share(task, tokens)
        for token in range(first, last):
            decode_into(Copy(task.scratch), table + ids[token] * nbytes(dim), dim)
            copy(out + token * dim, task.scratch, dim)

    @helper
    def read_ahead_and_decode(block: Bytes, sink: Sink) -> Sink:
        for line in range(0, block_bytes, 64):
            ask_for(block + line + LOOK_AHEAD)
        return decode(block, sink)

    @helper
    def finish_whole(end_of_row: Bytes, rest: int, sink: Sink) -> float:
        return total(sink.sums)

    @helper
    def finish_ragged(end_of_row: Bytes, rest: int, sink: Dot) -> float:
        """The dot product, with the `rest` weights that come after the last whole block."""
        if rest:
            sink = decode(padded(end_of_row, nbytes(rest)), Dot(padded(sink.x, rest), sink.sums))
        return total(sink.sums)

    finish = finish_ragged if is_plain else finish_whole

    def matvec(task: Task, out: Floats, x: Floats, weight: Bytes, outputs: int, inputs: int) -> None:
        """Four rows at a time, one from each quarter of the task's share.

        The four share each load of `x`. And they lie far apart, since a core fetches more bytes in a second
        from four places than from one. Where the last quarter is short, its last row is repeated.
        For a format that is multiplied in integers, `x` comes from `round_activations`.
        """
        first, last = share(task, outputs)
        quarter, row_bytes = (last - first + 3) // 4, nbytes(inputs)
        rest = inputs % block_weights
        for line in range(0, LOOK_AHEAD, 64):  # the loop below asks only for what lies past these
            for part in range(4):
                prefetch(weight + (first + part * quarter) * row_bytes + line)
        end = nbytes(inputs - rest)
        for r0 in range(first, first + quarter):
            r1, r2 = min(r0 + quarter, last - 1), min(r0 + 2 * quarter, last - 1)
            r3 = min(r0 + 3 * quarter, last - 1)
            s0 = s1 = s2 = s3 = new_sink(x, inputs)
            for at in range(0, end, block_bytes):
                s0 = read_ahead_and_decode(weight + r0 * row_bytes + at, s0)
                s1 = read_ahead_and_decode(weight + r1 * row_bytes + at, s1)
                s2 = read_ahead_and_decode(weight + r2 * row_bytes + at, s2)
                s3 = read_ahead_and_decode(weight + r3 * row_bytes + at, s3)
            for row, sink in ((r0, s0), (r1, s1), (r2, s2), (r3, s3)):
                out[row] = finish(weight + row * row_bytes + end, rest, sink)

    def shared_matvec_for(tokens: int) -> Kernel:
        def shared_matvec(
            task: Task, out: Floats, x: Floats, weight: Bytes, outputs: int, inputs: int
        ) -> None:
            """One row at a time, for two to four tokens. The compiler decodes each block once for all."""
            first, last = share(task, outputs)
            x0, x1, x2, x3 = four_rows(x, inputs, tokens)
            for row in range(first, last):
                s0, s1 = new_sink(x0, inputs), new_sink(x1, inputs)
                s2, s3 = new_sink(x2, inputs), new_sink(x3, inputs)
                for at in range(row * nbytes(inputs), (row + 1) * nbytes(inputs), block_bytes):
                    s0, s1 = read_ahead_and_decode(weight + at, s0), decode(weight + at, s1)
                    s2 = decode(weight + at, s2) if tokens > 2 else s2
                    s3 = decode(weight + at, s3) if tokens > 3 else s3
                for token in range(tokens):
                    out[token * outputs + row] = total((s0, s1, s2, s3)[token].sums)

        return Kernel(shared_matvec, f"{kind}_{tokens}")

    one_matvec = helper(matvec)

    def expert_matvec(
        task: Task, out: Floats, x: Floats, weights: Bytes, chosen: Integers,
        choices: int, sharing: int, outputs: int, inputs: int,
    ) -> None:  # fmt: skip
        """A matvec for each choice of an expert. `sharing` choices have one row of `x` between them."""
        each = task.count // choices
        i, part = task.number // each, Task(task.number % each, each, task.scratch)
        matrix = weights + chosen[i] * outputs * nbytes(inputs)
        one_matvec(part, out + i * outputs, x + i // sharing * inputs, matrix, outputs, inputs)

    # Plain floats are as quick to read again as a decoded copy would be.
    dtype, to_floats = PLAIN[kind if is_plain else "F32"]
    four_dots = four_dots_of(dtype, to_floats, ask_for)
    one_dot = four_dots_of(dtype, to_floats, ask_for, first_only=True)

    @helper
    def rows_at_hand(matrix: Bytes, row: int, apart: int, inputs: int, room: Floats) -> tuple[Bytes, int]:
        """Where `four_dots` finds DOT_ROWS rows, and the bytes from each to the next."""
        if is_plain:
            return matrix + row * nbytes(inputs), apart * nbytes(inputs)
        for r in range(DOT_ROWS):
            decode_into(Copy(room + r * inputs), matrix + (row + r * apart) * nbytes(inputs), inputs)
        return pointer_to(uint8, room), 4 * inputs

    def grouped_matmul(
        task: Task, out: Floats, x: Floats, weights: Bytes, groups: Integers,
        matrices: int, outputs: int, inputs: int,
    ) -> None:  # fmt: skip
        """Each matrix, such as an expert's, times its own group of tokens. The matrices share out the tasks.

        `groups` says where each matrix's members begin and end, and then lists them: for each, a row of the
        result and a row of `x`.
        """
        each = task.count // matrices
        number, part = task.number // each, Task(task.number % each, each, task.scratch)
        members, count = groups + matrices + 1 + 2 * groups[number], groups[number + 1] - groups[number]
        first, last = share(part, outputs if count else 0)
        row_bytes, whole = nbytes(inputs), inputs - inputs % GROUP
        matrix, spacing = weights + number * outputs * row_bytes, (last - first) // DOT_ROWS
        step = row_bytes // max(whole // GROUP * ((count + 3) // 4), 1)
        for turn in range(last - first - spacing * (DOT_ROWS - 1)):
            # As in matvec, the rows lie far apart. Those that are left over go one at a time.
            row, apart = (first + turn, spacing) if turn < spacing else (last - 1 - turn + spacing, 0)
            rows, stride = rows_at_hand(matrix, row, apart, inputs, task.scratch)
            for at in range(0, count, 4):
                a, b, c, d = four_rows(members + 2 * at, 2, count - at)
                xs = x + a[1] * inputs, x + b[1] * inputs, x + c[1] * inputs, x + d[1] * inputs
                ahead = matrix + (row + 1) * row_bytes + at // 4 * (whole // GROUP) * step
                args = rows, stride, xs, whole, ahead, apart * row_bytes, step
                sums = one_dot(*args) if at == count - 1 else four_dots(*args)
                for t in range(4):
                    results, own = out + (a, b, c, d)[t][0] * outputs + row, in_memory(sums[t])
                    for r in range(DOT_ROWS):
                        results[r * apart] = own[r]
        for row in range(first, last if is_plain and whole < inputs else first):  # the ends of ragged rows
            decode_into(Copy(task.scratch), matrix + row * row_bytes + nbytes(whole), inputs - whole)
            for member in range(count):
                result, token = members[2 * member], members[2 * member + 1]
                out[result * outputs + row] += dot(task.scratch, x + token * inputs + whole, inputs - whole)

    matvecs = {1: Kernel(matvec, kind)} | ({} if is_plain else {n: shared_matvec_for(n) for n in (2, 3, 4)})
    return FormatKernels(
        Kernel(embed, kind), matvecs, Kernel(expert_matvec, kind), Kernel(grouped_matmul, kind)
    )
