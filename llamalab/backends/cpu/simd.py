"""Pointers and vectors for Numba, and their arithmetic. memory.py and conversions.py have more.

A processor can apply one instruction to 4, 8 or 16 numbers at once. Numba finds that by itself in a simple
loop, but not in a block decoder. So this file adds a vector type, whose operators work on all its lanes as
NumPy's do. A vector may be wider than the hardware's: LLVM, the compiler below Numba, then spreads it over
several registers. Everything here is portable LLVM IR, with no instruction of any one processor.

An `@intrinsic` gets the *types* of its arguments. It returns its signature, and a function that writes IR.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from llamalab.backends.cpu.hardware import DOT_ROWS, LANES

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Pointer(types.CPointer):
    """An address. `p[i]` is an item, and `p + i` is the address of that item. Nothing checks the bounds."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


register_model(Pointer)(models.PointerModel)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def _in_step(builder: Any, vector: Any, pointer: Any, lanes: int) -> list[tuple[Any, Any]]:
    """Each so many lanes of a vector, with as many items from memory."""
    kind = ir.VectorType(vector.type.element, lanes).as_pointer()
    return [
        (
            shuffle(builder, vector, vector, range(at, at + lanes)),
            builder.load(builder.bitcast(builder.gep(pointer, [I64(at)]), kind), align=1),
        )
        for at in range(0, vector.type.count, lanes)
    ]


def fenced(builder: Any, integers: Any) -> Any:
    """The same bits, at no cost. But LLVM can no longer tell where they came from, and "improve" on that."""
    lanes = integers.type.count * integers.type.element.width // 32
    singles = builder.bitcast(integers, ir.VectorType(F32, lanes))
    return builder.bitcast(
        call_llvm(builder, f"llvm.arithmetic.fence.v{lanes}f32", singles.type, singles), integers.type
    )


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """A number that meets a vector is repeated in every lane."""
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, vector.dtype), I32(0))
    return shuffle(builder, first, first, [0] * vector.lanes)


def _operands(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    pairs = zip(args, signature.args, strict=True)
    return [_as_vector(context, builder, value, kind, signature.return_type) for value, kind in pairs]


# Operators


def _define(function: Callable[..., Any], on_floats: str, on_integers: str) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            return a if isinstance(a, Vector) and (b == a or isinstance(b, types.Number)) else None

        return typer

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        instruction = on_floats if signature.return_type.dtype == types.float32 else on_integers
        return getattr(builder, instruction)(*_operands(context, builder, signature, args))


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", "")
_define(operator.and_, "", "and_")
_define(operator.or_, "", "or_")
_define(operator.lshift, "", "shl")
_define(operator.rshift, "", "lshr")


@type_callable(operator.add)
def _pointer_sum_type(context: Any) -> Any:
    return lambda p, n: p if isinstance(p, Pointer) and isinstance(n, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _pointer_sum(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(
        args[0], [context.cast(builder, args[1], signature.args[1], types.int64)], inbounds=True
    )


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where there is one. `b` and `c` may be plain numbers."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _operands(context, builder, signature, args)
        return call_llvm(builder, f"llvm.fmuladd.v{a.lanes}f32", values[0].type, *values)

    return a(a, b, c), write


@intrinsic
def partial_dot(_: Any, vector: Any, pointer: Any) -> Any:
    """A dot product with the floats at `pointer`, but for the last step: LANES sums."""
    kind = ir.VectorType(F32, LANES)

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (a, b), *rest = _in_step(builder, args[0], args[1], LANES)
        sums = builder.fmul(a, b)
        for a, b in rest:
            sums = call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", kind, a, b, sums)
        return sums

    return Vector(types.float32, LANES)(vector, pointer), write


def _multiply_pairs(builder: Any, a: Any, b: Any) -> Any:
    """Multiply int16, and add neighbours as int32. LLVM sees that this is one instruction, `pmaddwd`."""
    lanes = a.type.count
    wide = ir.VectorType(I32, lanes)
    products = builder.mul(builder.sext(fenced(builder, a), wide), builder.sext(b, wide))
    return builder.add(*(shuffle(builder, products, products, range(i, lanes, 2)) for i in (0, 1)))


@intrinsic
def pair_products(_: Any, vector: Any, pointer: Any) -> Any:
    """The same for int16, in eight sums."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = [_multiply_pairs(builder, a, b) for a, b in _in_step(builder, args[0], args[1], 16)]
        return builder.sitofp(functools.reduce(builder.add, sums), ir.VectorType(F32, 8))

    return Vector(types.float32, 8)(vector, pointer), write


@intrinsic
def pair_fma(_: Any, pairs: Any, pair: Any, sums: Any) -> Any:
    """`fma` for int32 that each hold two int16: add the dot product of each of `pairs` with one `pair`."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c = _operands(context, builder, signature, args)
        halves = ir.VectorType(ir.IntType(16), 2 * sums.lanes)
        return builder.add(
            _multiply_pairs(builder, builder.bitcast(b, halves), builder.bitcast(a, halves)), c
        )

    return sums(pairs, pair, sums), write


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda _, builder, __, args: _larger(builder, *args)


# Making and reshaping vectors


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, lanes: Any) -> Any:
    """A float32 vector with `value` in every lane."""
    vector = Vector(types.float32, lanes.literal_value)
    return vector(value, lanes), lambda context, builder, _, args: _as_vector(
        context, builder, args[0], value, vector
    )


@intrinsic
def join(_: Any, a: Any, b: Any) -> Any:
    """The lanes of `a`, then those of `b`."""
    both = Vector(a.dtype, 2 * a.lanes)

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # `pair_products` takes int16 apart again. LLVM must not join them earlier, to work on both at once.
        first, second = (fenced(builder, arg) if a.dtype == types.int16 else arg for arg in args)
        return shuffle(builder, first, second, range(both.lanes))

    return both(a, a), write


def _fold(builder: Any, combine: Any, value: Any, parts: int) -> Any:
    """Combine the two halves of each part of a vector, until one lane is left of each."""
    while half := value.type.count // parts // 2:
        lower = [2 * half * part + lane for part in range(parts) for lane in range(half)]
        upper = [lane + half for lane in lower]
        value = combine(builder, *(shuffle(builder, value, value, lanes) for lanes in (lower, upper)))
    return value


def _reduction(combine: Any) -> Any:
    @intrinsic
    def reduce(_: Any, vector: Any) -> Any:
        return types.float32(vector), lambda _, builder, __, args: builder.extract_element(
            _fold(builder, combine, args[0], 1), I32(0)
        )

    return reduce


total, greatest = _reduction(ir.IRBuilder.fadd), _reduction(_larger)  # of a vector's lanes


@intrinsic
def row_totals(_: Any, vector: Any) -> Any:
    """The sum of each row's lanes, in a vector like `load_rows`'."""
    signature = Vector(types.float32, DOT_ROWS)(vector)
    return signature, lambda _, builder, __, args: _fold(builder, ir.IRBuilder.fadd, args[0], DOT_ROWS)


@intrinsic
def look_up(_: Any, table: Any, indices: Any) -> Any:
    """`table[indices]`, for 16 bytes each. LLVM sees that this is one instruction, a byte shuffle."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = args[0]
        for lane in map(I32, range(16)):
            entry = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, entry, lane)
        return result

    return table(table, indices), write


@intrinsic(prefer_literal=True)
def spread_in_halves(_: Any, vector: Any, lane: Any) -> Any:
    """Fill each half of a vector with one of its own lanes. A shuffle across the halves would be slower."""
    half = vector.lanes // 2
    lanes = [lane.literal_value] * half + [lane.literal_value + half] * half
    return vector(vector, lane), lambda _, builder, __, args: shuffle(builder, args[0], args[0], lanes)


@intrinsic
def evens_first(_: Any, vector: Any) -> Any:
    lanes = [*range(0, vector.lanes, 2), *range(1, vector.lanes, 2)]
    return vector(vector), lambda _, builder, __, args: shuffle(builder, args[0], args[0], lanes)


@intrinsic
def lanes_of(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: I64(vector.lanes)
