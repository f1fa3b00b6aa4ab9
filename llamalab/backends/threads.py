"""How many threads the CPU kernels use. It is apart from them so that asking loads no Numba."""

import math
import os
from contextlib import suppress

import psutil

from llamalab._memory import CONTROL_GROUPS


def cpu_threads() -> int:
    """`NUMBA_NUM_THREADS`, or one for each core that we may use. A core's second thread adds no bandwidth."""
    with suppress(KeyError, ValueError):
        return max(int(os.environ["NUMBA_NUM_THREADS"]), 1)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    process = psutil.Process()
    if hasattr(process, "cpu_affinity") and (cores := process.cpu_affinity()):  # not on macOS
        limits.append(len(cores))
    with suppress(OSError, ValueError):  # a container's share of the processor
        quota, period = (CONTROL_GROUPS / "cpu.max").read_text(encoding="utf-8").split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
