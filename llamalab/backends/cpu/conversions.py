"""From the types that weights are stored in to those that we compute in, a vector at a time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from llamalab.backends.cpu.hardware import CONVERTS_HALVES
from llamalab.backends.cpu.simd import F32, I32, I64, Vector, fenced


def _widening(to: Any) -> Any:
    @intrinsic
    def widen(_: Any, vector: Any) -> Any:
        def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            extend = builder.sext if vector.dtype.signed else builder.zext
            # Unfenced, the masks and shifts that follow would move onto the bytes, each to be widened again.
            return fenced(builder, extend(args[0], context.get_value_type(signature.return_type)))

        return Vector(to, vector.lanes)(vector), write

    return widen


widen, widen_to_16 = _widening(types.int32), _widening(types.int16)  # smaller integers as int32, or as int16


@intrinsic
def floats(_: Any, vector: Any) -> Any:
    """The values of an int32 vector, as float32."""
    kind = ir.VectorType(F32, vector.lanes)
    return Vector(types.float32, vector.lanes)(vector), lambda _, builder, __, args: builder.sitofp(
        args[0], kind
    )


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    """The float32, or the vector of them, that has these 32 bits."""
    signature = (
        Vector(types.float32, bits.lanes)(bits) if isinstance(bits, Vector) else types.float32(types.int32)
    )

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return signature, write


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _, builder, __, args: builder.bitcast(args[0], I32)


@intrinsic
def as_words(_: Any, vector: Any) -> Any:
    """Each two bytes as one int16, of which the second is the high byte."""
    kind = ir.VectorType(ir.IntType(16), vector.lanes // 2)
    signature = Vector(types.int16, kind.count)(vector)
    return signature, lambda _, builder, __, args: fenced(builder, builder.bitcast(args[0], kind))


@intrinsic
def low_16_bits(_: Any, vector: Any) -> Any:
    """Of each float32, as an int16."""
    wide, narrow = (ir.VectorType(ir.IntType(bits), vector.lanes) for bits in (32, 16))
    signature = Vector(types.int16, vector.lanes)(vector)
    return signature, lambda _, builder, __, args: builder.trunc(builder.bitcast(args[0], wide), narrow)


def _widen_halves(builder: Any, halves: Any) -> Any:
    lanes = halves.type.count
    integers, singles = ir.VectorType(I32, lanes), ir.VectorType(F32, lanes)
    if CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), singles)
    # As `_shift_halves` in files/widening.py; then the missing factor, or all ones for infinity and NaN.
    bits = builder.and_(builder.shl(builder.sext(halves, integers), integers(13)), integers(~0x7000_0000))
    finite = builder.fmul(builder.bitcast(bits, singles), singles(2.0**112))
    special = builder.icmp_signed("==", builder.and_(bits, integers(31 << 23)), integers(31 << 23))
    return builder.select(special, builder.bitcast(builder.or_(bits, integers(255 << 23)), singles), finite)


@intrinsic
def from_halves(_: Any, vector: Any) -> Any:
    """Numba has no float16. So halves are loaded as uint16, and this reads them as the floats they are."""
    signature = Vector(types.float32, vector.lanes)(vector)
    return signature, lambda _, builder, __, args: _widen_halves(builder, args[0])


def _from_table(context: Any, builder: Any, table: np.ndarray, entry: Any, index: Any) -> Any:
    """Compile `table` in, and load one entry. A load leaves the busy arithmetic units alone."""
    data = context.insert_const_bytes(builder.module, table.tobytes(), f"{table.dtype}_table")
    data.align = 64
    return builder.load(
        builder.gep(builder.bitcast(data, entry.as_pointer()), [builder.zext(index, I64)]), align=4
    )


def constant(values: np.ndarray) -> Any:
    """A function for kernels to call, which gives these numbers as a vector."""
    vector = Vector(getattr(types, values.dtype.name), len(values))

    @intrinsic
    def get(_: Any) -> Any:
        return vector(), lambda context, *_: ir.Constant(context.get_value_type(vector), values.tolist())

    return get


@intrinsic
def half(_: Any, pointer: Any) -> Any:
    """The one half at `pointer`, as a float32. There are only 65,536 halves, so a table has them all."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.load(builder.bitcast(args[0], ir.IntType(16).as_pointer()), align=1)
        with np.errstate(invalid="ignore"):
            table = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        return _from_table(context, builder, table, F32, bits)

    return types.float32(pointer), write


@intrinsic
def sixteens(_: Any, pointer: Any) -> Any:
    """An int16 lane for each bit of the 2 bytes at `pointer`: 16 where the bit is set, and 0 where not."""
    kind = ir.VectorType(ir.IntType(16), 16)

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.VectorType(ir.IntType(1), 16).as_pointer())
        return builder.select(builder.load(bits, align=1), kind(16), kind(0))

    return Vector(types.int16, 16)(pointer), write
