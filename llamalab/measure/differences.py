"""What differs between two GGUF files: their keys, their tensors' types, and their values."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from llamalab._errors import brief
from llamalab.files.copying import rows_of
from llamalab.files.reader import GGUFFile, value_types
from llamalab.files.tensor import Tensor, row_ranges, same_bytes
from llamalab.sizing.accounting import GROUPS, tensor_group

WIDTH = 34  # of a value, so that two fit beside a key


class Movement(NamedTuple):
    relative: float  # the length of the change, over the first tensor's length
    largest: float  # of the changes to one value


def changed_keys(a: GGUFFile, b: GGUFFile) -> Iterator[tuple[str, str, str]]:
    """Each key that differs, with as much of its two values as shows how."""
    types = value_types(a), value_types(b)
    for key in a.metadata | b.metadata:
        one, other = a.metadata.get(key), b.metadata.get(key)
        if not _equal(one, other):
            yield key, *contrast(one, other)
        elif types[0][key] != types[1][key]:
            yield key, f"{_short(one)} as {types[0][key]}", f"{_short(other)} as {types[1][key]}"


def _equal(one: Any, other: Any) -> bool:
    return one == other or repr(one) == repr(other)  # NaN is not equal to itself


def contrast(one: Any, other: Any) -> tuple[str, str]:
    if isinstance(one, list) and isinstance(other, list):
        places = [index for index, pair in enumerate(zip(one, other, strict=False)) if not _equal(*pair)]
        if places and len(one) == len(other):
            more = f" and {len(places) - 1:,} more" if places[1:] else ""
            first, second = contrast(one[places[0]], other[places[0]])
            return f"[{places[0]}] {first}", f"[{places[0]}] {second}{more}"
    if isinstance(one, str) and isinstance(other, str) and max(len(repr(one)), len(repr(other))) > WIDTH:
        shared = sum(1 for _ in takewhile(bool, map(str.__eq__, one, other)))
        start = max(shared - 8, 0)  # just before they part
        return "…" * (start > 0) + _short(one[start:]), "…" * (start > 0) + _short(other[start:])
    return _short(one), _short(other)


def _short(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value):,} items"
    if isinstance(value, float) and abs(value) < 3e38 and float(np.float32(value)) == value:
        return str(np.float32(value))  # 1e-05, and not 9.999999747378752e-06
    return "(absent)" if value is None else brief(value, WIDTH)


def types_by_group(file: GGUFFile) -> dict[str, Counter[str]]:
    """How many tensors of each group have each type."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for name, tensor in file.tensors.items():
        groups[tensor_group(name, tensor.shape)][tensor.type] += 1
    return {group: groups[group] for group in GROUPS if group in groups}


def movement(a: Tensor, b: Tensor) -> Movement:
    """Of two tensors with one shape, read a few rows at a time. A new NaN has moved infinitely far."""
    if same_bytes(a, b):
        return Movement(0.0, 0.0)
    length = change = largest = 0.0
    for rows in row_ranges(a.shape):
        old, new = (rows_of(tensor, *rows).astype(np.float64).ravel() for tensor in (a, b))
        if not (finite := np.isfinite(old) & np.isfinite(new)).all():
            if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
                return Movement(math.inf, math.inf)
            old, new = old[finite], new[finite]
        gap = new - old
        length, change = length + float(old @ old), change + float(gap @ gap)
        largest = float(np.abs(gap).max(initial=largest))
    return Movement(math.sqrt(change / length) if length else math.inf if change else 0.0, largest)
