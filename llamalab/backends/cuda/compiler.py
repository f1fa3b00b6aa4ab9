"""From a kernel in Python to machine code for one kind of card, kept on disk for the next process.

Numba makes PTX, and NVIDIA's assembler makes that a *cubin*. `kernel[grid, block](...)` would do the same,
and then launch it, as in ladder.py. The engine keeps the steps apart, for two reasons: Numba's own cache
cannot tell when a helper in another file has changed, and it has no programmatic dependent launch.
"""

import math
import os
import re
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import platformdirs
from numba import cuda

from llamalab._process import FreshProcess
from llamalab.backends.cuda import ptx
from llamalab.backends.kernel_cache import CachedKernel, announce_compiling, digest
from llamalab.backends.threads import cpu_threads
from llamalab.files.disk import DiskError, atomic

REGISTERS = 65_536  # in each multiprocessor, of which a GPU has from a dozen to some hundreds
MOST_PROCESSES = 8
WHAT_IS_COMPILED = "the GPU kernels for this model"
_constants: dict[Any, tuple[Any, ...]] = {}  # what each specialised kernel was made from


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]  # blocks
    block: tuple[int, ...]  # threads in each
    args: tuple[Any, ...]  # arrays on the card, ints, floats, None, and tuples of those
    registers: int = 128  # the most for a thread: with fewer, more blocks fit on the GPU at once
    shared_bytes: int = 0  # for a shared array of size 0, which may be larger than the usual 48 KB

    def variant(self) -> "Variant":
        threads = math.prod(self.block)
        together = min(REGISTERS // (threads * self.registers), 1024 // threads, 16)  # the limits of 7.5
        return Variant(self.kernel, _kinds(self.args), (threads, max(together, 1)))


class Variant(NamedTuple):
    """All that the compiler is told of a launch."""

    kernel: Any
    signature: tuple[Any, ...]
    bounds: tuple[int, int]  # the threads in a block, and the blocks that must fit on one multiprocessor


class Binary(NamedTuple):
    name: str
    dependent_launch: bool  # it waits for the kernels before it by itself, so it may start before they end
    cubin: bytes


def specialised(make: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that makes a kernel for given constants. It makes each only once."""

    @cache
    @wraps(make)
    def make_once(*constants: Any) -> Any:
        kernel = make(*constants)
        _constants[kernel] = constants
        return kernel

    return make_once


def _kinds(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(map(_kinds, arg))
    if isinstance(arg, int | float):
        return float if isinstance(arg, float) else int
    return None if arg is None else arg.dtype.char


def to_ptx(variant: Variant) -> str:
    types = cuda.types

    def numba_type(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return types.Tuple([*map(numba_type, kind)])
        if isinstance(kind, str):
            return types.CPointer(getattr(types, np.dtype(kind).name))
        return {int: types.int64, float: types.float32, None: types.none}[kind]

    arguments = tuple(map(numba_type, variant.signature))
    return cuda.compile_ptx(variant.kernel.py_func, arguments, cc=ptx.target, launch_bounds=variant.bounds)[0]


def with_dependent_launch(text: str) -> str:
    """Let a kernel that does not say where it must wait start early too, and wait at its very beginning.

    Otherwise each small kernel would hold back the large one after it, whose weights could be on their way.
    A kernel with a large shared array is left as it is, since its waiting blocks would keep others out.
    """
    if ptx.target < ptx.HOPPER or "griddepcontrol.wait" in text or ".extern .shared" in text:
        return text
    body = text.index("{", text.index(".entry")) + 1
    return f"{text[:body]}\n\tgriddepcontrol.launch_dependents;\n\tgriddepcontrol.wait;{text[body:]}"


def assemble(text: str, capability: ptx.Capability) -> bytes:
    from cuda.core import Program, ProgramOptions

    architecture = "sm_{}{}".format(*capability)
    if "wgmma" in text:  # which belongs to Hopper alone, and so must be asked for by name
        text, architecture = (
            text.replace(f".target {architecture}", f".target {architecture}a"),
            f"{architecture}a",
        )
    options = ProgramOptions(arch=architecture)
    return bytes(Program(text, "ptx", options).compile("cubin").code)


def _cached(variant: Variant, capability: ptx.Capability) -> CachedKernel:
    module, function, constants = _origin(variant.kernel)
    recipe = digest([], _toolchain(), constants, variant[1:], ptx.target, capability)
    name = f"{module.rpartition('.')[2]}-{function}-{recipe}"
    return CachedKernel(_folder(), name, f"{name}.kernel")


def _origin(kernel: Any) -> tuple[str, str, Any]:
    return kernel.py_func.__module__, kernel.py_func.__name__, _constants.get(kernel)


def binary(variant: Variant, capability: ptx.Capability) -> Binary:
    cached = _cached(variant, capability)
    path = cached.folder / cached.pattern
    if cached.is_intact():
        with suppress(OSError):  # the folder may be cleared at any time
            entry, dependent_launch, cubin = path.read_bytes().split(b" ", 2)
            return Binary(entry.decode(), dependent_launch == b"1", cubin)

    announce_compiling(WHAT_IS_COMPILED)
    # Numba keeps tracebacks, and a traceback keeps the variables of every caller. Were the model among those,
    # deleting it would not free the card's memory. A new thread has no callers.
    with ThreadPoolExecutor(1) as elsewhere:
        text = with_dependent_launch(elsewhere.submit(to_ptx, variant).result())
    made = Binary(
        re.findall(r"\.entry (\S+?)\(", text)[0], "griddepcontrol.wait" in text, assemble(text, capability)
    )
    with suppress(OSError, DiskError):  # with nowhere to write, the next process compiles again
        with atomic(path) as partial:
            partial.write_bytes(b"%s %d %s" % (made.name.encode(), made.dependent_launch, made.cubin))
        cached.write_checksum()
    return made


def compile_side_by_side(variants: Collection[Variant], capability: ptx.Capability) -> None:
    """Numba uses one core, so fill the folder from several processes. `binary` makes up for a failure."""
    waiting = [variant for variant in variants if not _cached(variant, capability).is_intact()]
    # A process takes as long to start as two kernels to compile.
    if (processes := min(cpu_threads() // 2, len(waiting) // 2, MOST_PROCESSES)) < 2:
        return
    announce_compiling(WHAT_IS_COMPILED)

    def work() -> None:
        with closing(FreshProcess("The compiler", {})) as process:
            while waiting:
                variant = waiting.pop()
                process.call(_compile_there, _origin(variant.kernel), variant[1:], ptx.target, capability)

    with ThreadPoolExecutor(processes) as pool:
        try:
            wait([pool.submit(work) for _ in range(processes)])
        finally:
            waiting.clear()  # after an interrupt, each ends with the kernel that it has


def _compile_there(origin: Any, details: Any, target: ptx.Capability, capability: ptx.Capability) -> None:
    module, name, constants = origin
    kernel, ptx.target = getattr(import_module(module), name), target
    binary(Variant(kernel if constants is None else kernel(*constants), *details), capability)


def _folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_path("llamalab-kernels", appauthor=False), "cuda")


@cache
def _toolchain() -> str:
    """A digest of everything, but its constants, that decides what a kernel compiles to."""
    here = Path(__file__).parent
    sources = [
        *(here / f"{name}.py" for name in ("compiler", "hardware", "planes", "ptx")),
        *here.glob("kernels/*.py"),
    ]
    return digest(sources, numba.__version__, sys.modules["numba_cuda"].__version__)
