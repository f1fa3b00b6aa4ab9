"""Time one pass over a few tokens, as a multiple of a pass over one, taking turns.

python tools/time_passes.py [MODEL]
"""

import sys
import time
from statistics import median

import llamalab

DEPTH, REPEATS = 32, 15


def main(source: str | None = None) -> None:
    model = llamalab.load(source, backend="numba")
    cache, seconds = model.new_cache(), {tokens: [] for tokens in (1, 2, 4, 8, 16, 32)}
    model.logits([1] * DEPTH, cache=cache)
    for _ in range(REPEATS):
        for tokens, own in seconds.items():
            cache.truncate(DEPTH)
            began = time.perf_counter()
            model.logits(list(range(100, 100 + tokens)), cache=cache)
            own.append(time.perf_counter() - began)
    for tokens, own in seconds.items():
        print(
            f"{tokens:2} tokens: {1000 * median(own):5.1f} ms, {median(own) / median(seconds[1]):.2f} times"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
