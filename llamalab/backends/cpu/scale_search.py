"""The kernels that choose a scale for each group of weights that is to be quantised.

The obvious scale puts a group's extreme weights on the outermost levels. A slightly different one often suits
the other weights better. So each kernel tries about twenty: it rounds the group, fits the scale to those
codes by weighted least squares, and keeps the best. A group is one vector, with a lane for each weight.
"""

from typing import Any

import numpy as np
from numba import float32

from llamalab.backends.cpu.compiling import Floats, Kernel, Task, helper, share
from llamalab.backends.cpu.jobs import JobList
from llamalab.backends.cpu.memory import load
from llamalab.backends.cpu.replay import Table, scratch_for
from llamalab.backends.cpu.simd import ROUNDER, horizontal_max, horizontal_sum, maximum
from llamalab.files.blocks import Array


@helper
def _nearest_codes(x: Any, lowest: int, highest: int) -> Any:
    zeros = x * 0
    above_lowest = maximum(x, zeros + lowest)
    clipped = zeros - maximum(zeros - above_lowest, zeros - highest)
    return clipped + ROUNDER - ROUNDER


@helper
def _best_scale(x: Any, importance: Any, lowest: int, highest: int) -> float:
    """For `x ≈ scale * code`. The largest weight, whatever its sign, goes near the lowest code."""
    top, bottom = horizontal_max(x), -horizontal_max(x * -1)
    extreme = top if top > -bottom else bottom
    best_scale, best_gain = float32(0), float32(0)
    for tenths in range(-9, 10):
        codes = _nearest_codes(x * (float32(lowest + 0.1 * tenths) / extreme), lowest, highest)
        product = horizontal_sum(importance * codes * x)
        scale = product / horizontal_sum(importance * codes * codes)
        gain = scale * product  # how much of the group's squared size these codes account for
        if gain > best_gain:  # never true of the NaN that a group of zeros gives
            best_scale, best_gain = scale, gain
    return best_scale


@Kernel
def search_scales(
    task: Task, out: Floats, values: Floats, importance: Floats, groups: int, size: int, low: int, high: int
) -> None:
    first, last = share(task, groups)
    for group in range(first, last):
        x, weights = values + group * size, importance + group * size
        if size == 16:
            out[group] = _best_scale(load(x, float32, 16), load(weights, float32, 16), low, high)
        else:
            out[group] = _best_scale(load(x, float32, 32), load(weights, float32, 32), low, high)


@helper
def _squared_error(x: Any, importance: Any, codes: Any, scale: float, offset: float) -> float:
    error = codes * scale + offset - x
    return horizontal_sum(importance * error * error)


@helper
def _best_line(x: Any, importance: Any, highest: int) -> tuple[float, float]:
    """For `x ≈ scale * code + offset`. The K-quants cannot store an offset above zero."""
    top, best_offset = horizontal_max(x), min(-horizontal_max(x * -1), float32(0))
    best_scale = (top - best_offset) / float32(highest)
    codes = _nearest_codes((x - best_offset) / best_scale, 0, highest)
    best_error = _squared_error(x, importance, codes, best_scale, best_offset)
    sum_1, sum_x = horizontal_sum(importance), horizontal_sum(importance * x)
    for tenths in range(-10 if highest < 16 else -5, 11):  # the candidates that llama.cpp tries
        per_unit = float32(highest + 0.1 * tenths) / (top - best_offset)
        codes = _nearest_codes((x - best_offset) * per_unit, 0, highest)
        weighted = importance * codes
        sum_c, sum_cc, sum_cx = (
            horizontal_sum(weighted),
            horizontal_sum(weighted * codes),
            horizontal_sum(weighted * x),
        )
        determinant = sum_1 * sum_cc - sum_c * sum_c
        scale = (sum_1 * sum_cx - sum_x * sum_c) / determinant
        offset = (sum_cc * sum_x - sum_c * sum_cx) / determinant
        if offset > 0:
            scale, offset = sum_cx / sum_cc, float32(0)
        error = _squared_error(x, importance, codes, scale, offset)
        if determinant > 0 and error < best_error:
            best_scale, best_offset, best_error = scale, offset, error
    return best_scale, best_offset


@Kernel
def search_lines(task: Task, out: Floats, values: Floats, importance: Floats, groups: int, high: int) -> None:
    first, last = share(task, groups)
    for group in range(first, last):
        x, weights = load(values + group * 32, float32, 32), load(importance + group * 32, float32, 32)
        out[group], out[groups + group] = _best_line(x, weights, high)


@Kernel
def search_multiples(
    task: Task, multiples: Floats, values: Floats, importance: Floats, groups: int, units: Floats, high: int
) -> None:
    first, last = share(task, groups)
    for group in range(first, last):
        x, weights = load(values + group * 32, float32, 32), load(importance + group * 32, float32, 32)
        scale_unit, minimum_unit = units[group], units[groups + group]
        first_scale, first_minimum = int(multiples[group]), int(multiples[groups + group])
        # A larger scale needs a larger minimum, to keep the middle of the levels where it was.
        slope = high / 2 * scale_unit / minimum_unit if minimum_unit > 0 else 0.0
        best_error = float32(np.inf)
        for scale_multiple in range(max(first_scale - 5, 0), min(first_scale + 5, 63) + 1):
            scale = float32(scale_multiple) * scale_unit
            per_unit = float32(1) / scale if scale > 0 else float32(0)
            middle = round(min(max(first_minimum + slope * (scale_multiple - first_scale), 0), 63))
            for minimum_multiple in range(max(middle - 3, 0), min(middle + 3, 63) + 1):
                minimum = float32(minimum_multiple) * minimum_unit
                codes = _nearest_codes((x + minimum) * per_unit, 0, high)
                error = _squared_error(x, weights, codes, scale, -minimum)
                if error < best_error:
                    best_error = error
                    multiples[group], multiples[groups + group] = scale_multiple, minimum_multiple


def best_scales(groups: Array, importance: Array, lowest: int, highest: int) -> Array:
    """A scale for each group of 16 or 32 weights. `importance` weighs each weight's squared error."""
    scales = np.empty(len(groups), np.float32)
    _run(search_scales, scales, groups, importance, groups.shape[1], lowest, highest)
    return scales


def best_scales_and_offsets(groups: Array, importance: Array, highest: int) -> Array:
    """(2, groups): a scale and an offset for each group of 32 weights, whose codes count from 0."""
    lines = np.empty((2, len(groups)), np.float32)
    _run(search_lines, lines, groups, importance, highest)
    return lines


def best_multiples(groups: Array, importance: Array, multiples: Array, units: Array, highest: int) -> Array:
    """Q4_K and Q5_K store a group's scale and its minimum as 6-bit multiples of two units. This tries the
    pairs near `multiples`, and returns the best. `multiples` and `units` are (2, groups)."""
    best = multiples.astype(np.float32)
    _run(search_multiples, best, groups, importance, units, highest)
    return best


def _run(kernel: Kernel, out: Array, groups: Array, importance: Array, *others: Any) -> None:
    groups, importance = (np.ascontiguousarray(array, np.float32) for array in (groups, importance))
    work = JobList(1, {})  # on this thread alone, since the writer gives each of its threads a tensor
    work.job(kernel, out, groups, importance, len(groups), *others, tasks=1, cost=200 * groups.size)
    Table(work.jobs, scratch_for(work.jobs, 1)).run()
