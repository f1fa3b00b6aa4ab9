"""Three measurements for the lesson on GPU kernels. They need a real GPU."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from numba import cuda

from llamalab.backends.contract import NO_HOOKS, Backend, Step
from llamalab.backends.cuda import ladder
from llamalab.backends.cuda.memory import DeviceArray, gpu
from llamalab.backends.cuda.program import Program


def seconds(work: Callable[[], Any], wait: Callable[[], None], repeats: int = 20) -> float:
    """A launch returns before its kernel has run, so the clock must wait for the GPU."""
    times = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        times.append((time.perf_counter() - began) / repeats)
    return median(times[1:])  # the first round compiles and warms up


def copy_bandwidth() -> float:
    """Bytes per second, read and written, in a copy far larger than the card's caches."""
    nbytes = min(2**30, gpu().free_and_total()[0] // 4)
    source, target = DeviceArray((nbytes,), np.uint8), DeviceArray((nbytes,), np.uint8)
    return 2 * nbytes / seconds(lambda: gpu().copy(target.address, source.address, nbytes), gpu().wait)


def ladder_speeds(rows: int = 128_256, inputs: int = 2048) -> dict[str, float]:
    """Bytes of weights per second for each step. The default shape is Llama 3.2 1B's output matrix."""
    random = np.random.default_rng(0)
    matrix = np.resize(random.standard_normal(1_000_003).astype(np.float16), (rows, inputs))
    x = random.standard_normal(inputs, np.float32)
    arrays = cuda.to_device(matrix.view(np.uint16)), cuda.to_device(x), cuda.device_array(rows, np.float32)
    return {
        name: matrix.nbytes / seconds(partial(ladder.multiply, kernel, *arrays), cuda.synchronize)
        for name, kernel in ladder.STEPS.items()
    }


def replay_speeds(backend: Backend, program: Program, step: Step) -> dict[str, float]:
    """Forward passes per second from the same fused kernels, launched one by one and as a graph."""
    # This leaves the step's message on the card, so each launch below repeats the step.
    program.replay(backend, step, NO_HOOKS)

    def one_by_one() -> None:
        for launch in program.launches:
            gpu().launch(launch)

    return {
        "launches": len(program.launches),
        "one by one": 1 / seconds(one_by_one, gpu().wait),
        "one graph": 1 / seconds(gpu().graph(program.launches), gpu().wait),
    }
