"""Whether an answer's result is the same as the solution's.

Both are first reduced to plain data, so that no `__eq__` of the answer's has a say. NumPy compares only
arrays of numbers: it would drop the zeros at the end of bytes or text, and round a large integer to a float.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

NUMERIC_KINDS = "biufc"  # of a dtype: booleans, integers, floats and complex numbers
NUMBERS: tuple[Any, ...] = (int, Fraction, float, complex)
CONTAINERS = (np.ndarray, np.generic, list, tuple, dict, set, frozenset)


@dataclass(frozen=True)
class Instance:
    """An object that is not plain data, as the name of its class and the plain data that it holds."""

    kind: str
    state: Any = field(hash=False)


def plain(value: Any, *, look_into_objects: bool = True) -> Any:
    """`value` made of None, numbers, str, bytes, tuple, frozenset, dict, numeric arrays and Instance.

    Without `look_into_objects`, only arrays and Python's own containers are opened.
    """

    def reduce(item: Any) -> Any:
        if item is None or isinstance(item, Instance):
            return item
        if isinstance(item, str):
            return str.__str__(item)
        if isinstance(item, bytes | bytearray | memoryview):
            return bytes(item)
        if isinstance(item, Decimal):
            return Fraction(item) if item.is_finite() else float(item)
        for kind in NUMBERS:
            if isinstance(item, kind):
                return kind(item)
        if not look_into_objects and not isinstance(item, CONTAINERS):
            return Instance(type(item).__qualname__, None)
        if isinstance(item, Mapping):
            return {reduce(key): reduce(entry) for key, entry in item.items()}
        if isinstance(item, Set):
            return frozenset(map(reduce, item))
        if isinstance(item, Sequence):
            return tuple(map(reduce, item))
        if isinstance(item, type | FunctionType | BuiltinFunctionType):
            return Instance("function", item.__qualname__)
        if hasattr(item, "__array__"):
            array = _standard_array(item)
            is_numeric = array.dtype.kind in NUMERIC_KINDS and not np.ma.is_masked(array)
            return np.array(array) if is_numeric and array.ndim else reduce(array.tolist())
        return Instance(type(item).__qualname__, reduce(_state(item)))

    return reduce(value)


def _standard_array(value: Any) -> np.ndarray:
    """Floats that Python has no type for, such as bfloat16 and long double, become float64."""
    array = value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    if array.dtype.kind in "biu":
        return array
    for standard in (np.float64, np.complex128):
        if np.can_cast(array.dtype, standard, "same_kind"):
            return array.astype(standard, copy=False)
    return array


def _state(value: Any) -> Any:
    """What `copy` would rebuild the object from. An iterator, or what cannot be copied, equals nothing."""
    if not isinstance(value, Iterator):
        with suppress(TypeError):
            recipe = value.__reduce_ex__(4)
            return recipe if isinstance(recipe, str) else recipe[1:3]
    return uuid.uuid4().hex


def same(given: Any, wanted: Any, rtol: float = 0, atol: float = 0) -> bool:
    """Equal, but a list may stand for a tuple or an array, and floats may differ by rounding."""
    try:
        with np.errstate(all="ignore"):
            return _same(plain(given), plain(wanted), rtol, atol)
    except Exception:  # a list that contains itself, or an integer that no float can hold
        return False


def _same(given: Any, wanted: Any, rtol: float, atol: float) -> bool:
    if isinstance(given, np.ndarray) and isinstance(wanted, np.ndarray):
        if given.shape != wanted.shape:
            return False
        if wanted.dtype.kind in "fc":
            return np.allclose(given, wanted, rtol, atol, equal_nan=True)
        return given.tolist() == wanted.tolist()
    if isinstance(given, tuple | np.ndarray) and isinstance(wanted, tuple | np.ndarray):
        if len(given) != len(wanted):
            return False
        if not len(wanted):
            return np.shape(given) == np.shape(wanted)
        return all(_same(*pair, rtol, atol) for pair in zip(_items(given), _items(wanted), strict=True))
    if isinstance(given, NUMBERS) and isinstance(wanted, NUMBERS):
        if given == wanted or isinstance(wanted, int | Fraction):
            return given == wanted
        return np.allclose(complex(given), wanted, rtol, atol, equal_nan=True)
    if type(given) is not type(wanted):
        return False
    if isinstance(wanted, dict):
        same_keys = given.keys() == wanted.keys()
        return same_keys and all(_same(given[key], wanted[key], rtol, atol) for key in wanted)
    if isinstance(wanted, Instance):
        return given.kind == wanted.kind and _same(given.state, wanted.state, rtol, atol)
    return given == wanted


def _items(sequence: tuple[Any, ...] | np.ndarray) -> Any:
    """The numbers of an array as Python's own, which compare exactly."""
    return sequence.tolist() if isinstance(sequence, np.ndarray) and sequence.ndim == 1 else sequence
