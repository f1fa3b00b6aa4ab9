"""How a line of PTX, the GPU's assembly language, becomes a function that a kernel can call."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda

# numba-cuda 0.30 asks for this old name of `vstack` before it compiles anything, and NumPy 2.5 dropped it.
vars(np).setdefault("row_stack", np.vstack)

SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
Capability = tuple[int, int]
OLDEST: Capability = (7, 5)
HOPPER: Capability = (9, 0)

target = OLDEST  # the compute capability that this process compiles for


if not SIMULATED:
    from numba.cuda.compiler import compile_cuda
    from numba.cuda.dispatcher import CUDADispatcher

    class DeviceFunction(CUDADispatcher):
        """A device function that is compiled for `target`, so that compiling needs no card.

        Numba's own would open the card to ask for its capability. That takes time and some of the card's
        memory in each process that compiles, and is impossible on a machine with no GPU.
        """

        def compile_device(self, args: tuple[Any, ...], return_type: Any = None) -> Any:
            if args not in self.overloads:
                compiled = compile_cuda(
                    self.py_func, return_type, args, forceinline=True, nvvm_options={"opt": 3}, cc=target
                )
                self.overloads[args] = compiled
                self.targetctx.insert_user_function(compiled.entry_point, compiled.fndesc, [compiled.library])
            return self.overloads[args]


def device(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. The compiler pastes it into each of them."""
    if SIMULATED:
        return function
    options = cuda.jit(device=True, forceinline=True)(function).targetoptions
    return DeviceFunction(function, options)


def _first_item(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """The address of an array, or a pointer as it is."""
    return context.make_array(kind)(context, builder, value).data if hasattr(kind, "ndim") else value


def instruction(
    text: str | dict[Capability, str], takes: str = "", gives: str = "", updates: int = 0
) -> Callable[..., Any]:
    """On a GPU, replace the decorated function with `text`. The simulator runs the function as it is.

    `text` may differ by the least capability that understands it. Its operands are $0, $1, ..., results
    first. `takes` and `gives` have a letter for each: f for a float32, r for 32 bits, l for 64, and g or s
    for an address in global or shared memory, which the caller gives as an array and an index.

    In place of giving results, an instruction may update so many float32 of a local array, its first
    argument.
    """
    if SIMULATED:
        return lambda twin: twin
    from numba.cuda import cgutils, types
    from numba.cuda.extending import intrinsic

    kinds = {"f": types.float32, "r": types.uint32, "l": types.int64}
    versions = text if isinstance(text, dict) else {OLDEST: text}
    result = types.UniTuple(kinds[gives[0]], len(gives)) if gives[1:] else kinds.get(gives, types.none)

    def flatten(builder: Any, value: Any, kind: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(kind, types.BaseTuple):
            for part in zip(cgutils.unpack_tuple(builder, value), kind, strict=True):
                yield from flatten(builder, *part)
        else:
            yield value, kind

    def operand(context: Any, builder: Any, letter: str, arguments: Iterator[tuple[Any, Any]]) -> Any:
        value, kind = next(arguments)
        if letter in kinds:
            return context.cast(builder, value, kind, kinds[letter])
        first = _first_item(context, builder, value, kind)
        space, bits = (1, ir.IntType(64)) if letter == "g" else (3, ir.IntType(32))
        first = builder.ptrtoint(
            builder.addrspacecast(first, ir.PointerType(first.type.pointee, space)), bits
        )
        index = context.cast(builder, *next(arguments), types.int64 if letter == "g" else types.int32)
        return builder.add(first, builder.mul(index, bits(kind.dtype.bitwidth // 8)))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = flatten(builder, values[0], signature.args[0])
        array = _first_item(context, builder, *next(arguments)) if updates else None
        updated = [builder.gep(array, [ir.IntType(32)(i)]) for i in range(updates)]
        operands = [operand(context, builder, letter, arguments) for letter in takes]
        operands += [builder.load(pointer) for pointer in updated]
        letters = gives or "f" * updates
        outputs = [context.get_value_type(kinds[letter]) for letter in letters]
        returned = ir.LiteralStructType(outputs) if letters[1:] else outputs[0] if letters else ir.VoidType()
        registers = [*(f"={letter}" for letter in letters), *takes.replace("g", "l").replace("s", "r")]
        registers += map(str, range(updates))  # these operands share the registers of the results
        assembly = ir.InlineAsm(
            ir.FunctionType(returned, [value.type for value in operands]),
            versions[max(least for least in versions if least <= target)],
            ",".join([*registers, "~{memory}"]),
            side_effect=True,
        )
        out = builder.call(assembly, operands, attrs=("convergent",))
        for i, pointer in enumerate(updated):
            builder.store(builder.extract_value(out, i), pointer)
        if gives[1:]:
            return cgutils.pack_array(builder, [builder.extract_value(out, i) for i in range(len(gives))])
        return out if gives else context.get_dummy_value()

    def typed(context: Any, *arguments: Any) -> Any:
        return result(types.StarArgTuple.from_types(arguments)), generate

    return lambda twin: intrinsic(typed)


def pointer_from_address(dtype: str) -> Callable[..., Any]:
    """On a GPU, replace the decorated function with one that reads its first argument as an address."""
    if SIMULATED:
        return lambda twin: twin
    from numba.cuda import types
    from numba.cuda.extending import intrinsic

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        item = context.get_data_type(signature.return_type.dtype)
        in_global_memory = builder.inttoptr(values[0], ir.PointerType(item, 1))
        return builder.addrspacecast(in_global_memory, ir.PointerType(item))

    def typed(context: Any, address: Any, length: Any) -> Any:
        return types.CPointer(getattr(types, dtype))(types.int64, types.int64), generate

    return lambda twin: intrinsic(typed)


def pointer_arithmetic(twin: Callable[..., Any]) -> Any:
    """On a GPU, replace the decorated function with one that moves an address on by so many items."""
    if SIMULATED:
        return twin
    from numba.cuda import types
    from numba.cuda.extending import intrinsic

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(_first_item(context, builder, values[0], signature.args[0]), [values[1]])

    def typed(context: Any, array: Any, start: Any) -> Any:
        return types.CPointer(array.dtype)(array, types.int64), generate

    return intrinsic(typed)
