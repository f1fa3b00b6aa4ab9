"""What runs in the kernels' process. The parent imports this too, so Numba is imported late."""

import importlib
import io
import pickle
import re
from contextlib import redirect_stdout
from functools import lru_cache
from typing import Any

import numpy as np

from llamalab.kernel_runner.effort import Effort
from llamalab.kernel_runner.errors import KernelError


def import_numba() -> None:
    """Apart from any launch, so that its seconds do not count against a kernel."""
    importlib.import_module("llamalab.backends.cuda.ptx")


@lru_cache(64)
def compiled(kernel: str | bytes) -> Any:
    from numba import cuda

    if isinstance(kernel, str):
        module, _, name = kernel.rpartition(".")
        return getattr(importlib.import_module(f"llamalab.backends.cuda.{module}"), name)
    function = pickle.loads(kernel)
    function.__globals__.setdefault("cuda", cuda)  # so that declaring an exercise need not import Numba
    return cuda.jit(function)


def on_gpu(kernel: Any, blocks: int, threads: int, arguments: list[Any]) -> list[Any]:
    from numba import cuda

    there = [cuda.to_device(a) if isinstance(a, np.ndarray) else a for a in arguments]
    kernel[blocks, threads](*there)
    cuda.synchronize()
    return [a.copy_to_host() if hasattr(a, "copy_to_host") else a for a in there]


def run(
    kernel: str | bytes, blocks: int, threads: int, arguments: tuple[Any, ...]
) -> tuple[list[Any], Effort]:
    from llamalab.backends.cuda.ptx import SIMULATED

    own = [np.array(a, order="C") if isinstance(a, np.ndarray) else a for a in arguments]
    if not SIMULATED:
        return on_gpu(compiled(kernel), blocks, threads, own), Effort()
    from llamalab.kernel_runner.watch import simulate

    return own, simulate(compiled(kernel), blocks, threads, own)


def plain_words(error: BaseException) -> str:
    """Without the compiler's colours, or the simulator's names for a thread, a block and itself."""
    text = re.sub(r"\x1b\[\d*m", "", str(error)).strip()[:1000]
    text = re.sub(r"'FakeCUDAModule' object has no attribute '(\w+)'", r"the simulator has no cuda.\1", text)
    advice = ", though a card has. Use shared memory and cuda.syncthreads()"
    text = re.sub(
        r"the simulator has no cuda\.(syncwarp|shfl_(up_|down_|xor_)?sync)\b", rf"\g<0>{advice}", text
    )
    return re.sub(r"tid=\[(\d+), 0, 0\] ctaid=\[(\d+), 0, 0\]", r"thread \1 of block \2", text)


def launch(*request: Any) -> tuple[str, Exception | None, tuple[list[Any], Effort] | None]:
    """What the kernel printed, and then either its error, or its arguments as it left them and its work."""
    error: Exception | None = None
    results = None
    with redirect_stdout(io.StringIO()) as printed:
        try:
            results = run(*request)
        except (KernelError, NotImplementedError) as known:
            error = type(known)(plain_words(known))
        except (Exception, SystemExit) as other:  # from the kernel's own code, the compiler or the driver
            error = KernelError(f"{plain_words(other)} ({type(other).__name__})")
    return printed.getvalue(), error, results
