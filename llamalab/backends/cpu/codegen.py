"""Inner loops that are written in ordinary Python, and compiled with every step unrolled.

The body of an `@unrolled` function runs once, while a kernel is being compiled. Its arguments are not data.
They stand for addresses that the kernel will have, and each load or operator in the body adds one instruction
to the kernel. So its loops, lists and `if`s cost nothing when the kernel runs. Triton works in the same way.

    @unrolled
    def double(values):                       # a Numba kernel calls double(pointer)
        for offset in (0, VECTOR_BYTES):
            address = values + offset
            address.store(address.load(F32) * 2)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from llamalab.backends.cpu.conversions import write_widen_halves
from llamalab.backends.cpu.hardware import IS_ARM, ROWS
from llamalab.backends.cpu.memory import write_prefetch
from llamalab.backends.cpu.simd import F32, I8, I16, I32, I64, call_llvm, shuffle

VECTOR_BYTES = 4 * ROWS


def _operator(on_integers: str, on_floats: str = "") -> Callable[..., "Register"]:
    def apply(self: "Register", other: Any) -> "Register":
        write = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        value = other.value if isinstance(other, Register) else self.constant(other).value
        return self.new(write(self.value, value))

    return apply


@dataclass
class Register:
    """A vector whose operators work on every lane. Unless it is a `view`, it has ROWS lanes of 32 bits."""

    builder: Any
    value: Any

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")  # zeros come in at the top

    @property
    def element(self) -> Any:
        return self.value.type.element

    @property
    def lanes(self) -> int:
        return self.value.type.count

    def new(self, value: Any) -> "Register":
        return Register(self.builder, value)

    def constant(self, numbers: Any) -> "Register":
        """A register of the same type that holds a list of numbers, or one number in every lane."""
        return self.new(ir.Constant(self.value.type, numbers))

    def view(self, element: Any) -> "Register":
        """The same bits as another type, like NumPy's `view`."""
        bits = 32 if element == F32 else element.width
        return self.new(self.builder.bitcast(self.value, ir.VectorType(element, 32 * ROWS // bits)))

    def astype(self, element: Any) -> "Register":
        """Signed integers as floats, or as wider integers."""
        convert = self.builder.sitofp if element == F32 else self.builder.sext
        return self.new(convert(self.value, ir.VectorType(element, self.lanes)))

    def shuffle(self, lanes: Sequence[int], other: "Register | None" = None) -> "Register":
        """These lanes, in this order. The lanes of `other` are numbered after our own."""
        return self.new(shuffle(self.builder, self.value, (other or self).value, lanes))

    def where_equal(self, other: "Register", then: "Register", otherwise: "Register") -> "Register":
        is_equal = self.builder.icmp_unsigned("==", self.value, other.value)
        return self.new(self.builder.select(is_equal, then.value, otherwise.value))

    def low_half_as_float(self) -> "Register":
        """Read the low 16 bits of each lane as a float16."""
        halves = self.builder.trunc(self.value, ir.VectorType(I16, ROWS))
        return self.new(write_widen_halves(self.builder, halves))

    def call(self, name: str, element: Any, *arguments: "Register") -> "Register":
        """Call one of LLVM's intrinsics, whose result is a vector of `element`."""
        values = [argument.value for argument in (self, *arguments)]
        return self.new(call_llvm(self.builder, name, self.view(element).value.type, *values))

    def fenced(self) -> "Register":
        """The same bits, at no cost. LLVM cannot look through a fence, so it cannot undo what we wrote."""
        return self.view(F32).call(f"llvm.arithmetic.fence.v{ROWS}f32", F32).view(self.element)

    def in_order(self) -> "Register":
        """The same bits, by way of assembly with no instruction in it, which LLVM keeps in its place.

        Left to itself, LLVM would finish one accumulator before it began the next, and run out of registers.
        """
        signature, constraints = (
            ir.FunctionType(self.value.type, [self.value.type]),
            "=w,0" if IS_ARM else "=v,0",
        )
        return self.new(self.builder.asm(signature, "", constraints, [self.value], side_effect=True))


def fma(a: Register, b: Register, c: Register) -> Register:
    """`a * b + c` for floats: a fused multiply-add."""
    return a.call(f"llvm.fmuladd.v{ROWS}f32", F32, b, c)


@dataclass
class Address:
    """A pointer to bytes."""

    builder: Any
    value: Any

    def __add__(self, nbytes: Any) -> "Address":
        """`nbytes` is a Python integer, or an integer that the kernel passed in."""
        offset = I64(nbytes) if isinstance(nbytes, int) else nbytes
        return Address(self.builder, self.builder.gep(self.value, [offset]))

    def load(self, element: Any = I32, lanes: int = ROWS) -> Register:
        pointer = self.builder.bitcast(self.value, ir.VectorType(element, lanes).as_pointer())
        return Register(self.builder, self.builder.load(pointer, align=1))

    def broadcast(self, element: Any = I32) -> Register:
        """Load four bytes into every lane."""
        return self.load(element, lanes=1).shuffle([0] * ROWS)

    def store(self, register: Register) -> None:
        pointer = self.builder.bitcast(self.value, register.value.type.as_pointer())
        self.builder.store(register.value, pointer, align=1)

    def in_register(self) -> "Address":
        """The same address, kept whole in a register. Loads near it are then shorter instructions."""
        signature = ir.FunctionType(self.value.type, [self.value.type])
        return Address(self.builder, self.builder.asm(signature, "", "=r,0", [self.value], side_effect=False))

    def prefetch(self) -> None:
        write_prefetch(self.builder, self.value)


def gather_halves(addresses: list[Address]) -> Register:
    """Load a float16 from each address into its own lane, as a float32."""
    builder, halves = addresses[0].builder, ir.Constant(ir.VectorType(I16, ROWS), None)
    for lane, address in enumerate(addresses):
        half = builder.load(builder.bitcast(address.value, I16.as_pointer()), align=1)
        halves = builder.insert_element(halves, half, I32(lane))
    return Register(builder, write_widen_halves(builder, halves))


@intrinsic(prefer_literal=True)
def row_offsets(_: Any, count: Any, stride: Any, limit: Any) -> Any:
    """For Numba: the tuple of `min(i * stride, limit)` for each `i` in `range(count)`.

    With the last row's offset as the limit, that row is repeated wherever a matrix has too few.
    """
    offsets = types.UniTuple(types.int64, count.literal_value)

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        multiples = [builder.mul(I64(i), args[1]) for i in range(len(offsets))]
        limited = [call_llvm(builder, "llvm.smin.i64", I64, multiple, args[2]) for multiple in multiples]
        return context.make_tuple(builder, offsets, limited)

    return offsets(count, types.int64, types.int64), write


def _wrap(builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        items = cgutils.unpack_tuple(builder, value)
        return [_wrap(builder, item, item_kind) for item, item_kind in zip(items, kind, strict=True)]
    if isinstance(kind, types.CPointer):
        return Address(builder, builder.bitcast(value, I8.as_pointer()))
    return value


def unrolled(function: Callable[..., None]) -> Any:
    """Make `function` callable from Numba. It gets an Address for each pointer, and a list for each tuple."""

    @intrinsic
    def call(_: Any, *kinds: Any) -> Any:
        def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
            function(*_wrap(builder, args[0], signature.args[0]))

        return types.void(types.StarArgTuple.from_types(kinds)), write

    return call
