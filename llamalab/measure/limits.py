"""What bounds a model's speed on this CPU: the memory's roof, and the arithmetic's."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from llamalab._browser import refuse_in_browser
from llamalab._errors import LlamalabError
from llamalab.measure.benchmark import bandwidth
from llamalab.model.model import Model, checked_model
from llamalab.model.weights import by_name


@dataclass(frozen=True, kw_only=True)
class Roofline:
    name: str
    bandwidth: float  # bytes per second
    flops: float  # per second, in NumPy's product of two large float32 matrices
    passes: dict[int, tuple[float, float]]  # by tokens in the pass: (FLOPs per byte, FLOPs per second)


def roofline(model: Model) -> Roofline:
    """Measure both roofs, and passes of 1, 2, 4, ... 256 tokens. Only the matrices' work is counted."""
    require_cpu(model)
    limit = bandwidth()  # first, because a browser cannot measure it, and would take minutes over the rest
    weights = dict(by_name(model.weights))
    if "output.weight" in weights:  # the embedding table is then only looked up
        del weights["token_embd.weight"]
    size, nbytes = sum(w.size for w in weights.values()), sum(w.nbytes for w in weights.values())
    cache, passes = model.new_cache(), {}

    def run(tokens: int) -> None:
        cache.truncate(0)
        model.logits([0] * tokens, cache=cache)

    for tokens in (2**power for power in range(9) if 2**power <= model.config.context):
        work = 2 * size * tokens
        passes[tokens] = work / nbytes, work / shortest(partial(run, tokens), 3 if tokens > 16 else 6)
    # Last, because BLAS's threads keep spinning for a while, which would slow the first passes.
    square = np.ones((2048, 2048), np.float32)
    flops = 2 * len(square) ** 3 / shortest(lambda: square @ square, 4)
    name = f"{model.config.name}, {model.weights.type}, on {model.backend}"
    return Roofline(name=name, bandwidth=limit, flops=flops, passes=passes)


def shortest(work: Callable[[], object], repeats: int) -> float:
    """Whatever else the machine does can only add time, so the shortest run is the truest."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def require_cpu(model: Model) -> None:
    checked_model(model)
    if model.backend == "cuda":
        raise LlamalabError('This measures the CPU. Load the model with backend="numba".')


def cpu_ladder() -> dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]:
    """A Q4_0 matvec in several steps, from a plain loop to the engine's kernel: `{step: matvec(blocks, x)}`.

    `blocks` is the matrix's bytes, uint8 (rows, blocks, 18), and `x` is a float32 vector.
    """
    refuse_in_browser("Numba")
    from llamalab.backends.cpu import ladder  # imports Numba

    return {step: partial(ladder.multiply, step) for step in ladder.STEPS}
