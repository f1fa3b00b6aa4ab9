"""What a notebook sends to the grader: lines of JSON, which can hold any plain value and can run no code."""

import base64
import json
from fractions import Fraction
from typing import Any

import numpy as np

from llamalab.exercises.checker.comparing import NUMERIC_KINDS, Instance, plain


def encode(value: Any) -> bytes:
    return json.dumps(_tagged(plain(value)), separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Any:
    """The plain value that was encoded. The line is not trusted: anything else in it raises ValueError."""
    try:
        return _untagged(json.loads(line))
    except (TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _tagged(value: Any) -> Any:
    """A value that JSON has no form for becomes a list, whose first item names its type."""
    match value:
        case int() if value.bit_length() > 64:  # Python refuses to read thousands of decimal digits
            return ["int", hex(value)]
        case Fraction():
            return ["fraction", value.numerator, value.denominator]
        case complex():
            return ["complex", value.real, value.imag]
        case bytes():
            return ["bytes", base64.b64encode(value).decode()]
        case tuple():
            return ["tuple", *map(_tagged, value)]
        case frozenset():
            return ["set", *map(_tagged, value)]
        case dict():
            return ["dict", *map(_tagged, value.items())]
        case np.ndarray():
            return ["array", value.dtype.str, value.shape, _tagged(value.tobytes())]
        case Instance():
            return ["instance", value.kind, _tagged(value.state)]
    return value


def _untagged(item: Any) -> Any:
    match item:
        case None | int() | float() | str():
            return item
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["fraction", int(numerator), int(denominator)]:
            return Fraction(numerator, denominator)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["bytes", str(text)]:
            return base64.b64decode(text)
        case ["tuple", *items]:
            return tuple(map(_untagged, items))
        case ["set", *items]:
            return frozenset(map(_untagged, items))
        case ["dict", *pairs]:
            return dict(map(_untagged, pairs))
        case ["array", str(dtype), list(shape), data] if dtype[1:2] in NUMERIC_KINDS and dtype[2:].isdigit():
            return np.frombuffer(_untagged(data), dtype).reshape(shape)
        case ["instance", str(kind), state]:
            return Instance(kind, _untagged(state))
    raise ValueError("It is no encoded value.")
