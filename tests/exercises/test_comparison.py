"""Which results count as the same. Each pair is (an answer's result, the solution's)."""

import pickle
from collections import deque
from datetime import date
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from unittest.mock import ANY

import ml_dtypes
import numpy as np
import pytest

from llamalab.exercises import Exercise
from llamalab.exercises.checker.judging import judge
from llamalab.exercises.grading import messages

DIFFERENT = {
    "bytes without their padding": (b"ab", b"ab\0\0"),
    "bytes with too much padding": (b"\0\0", b""),
    "text without its last NUL": ("ab", "ab\0"),
    "padding inside a list": ([(1, b"a")], [(1, b"a\0")]),
    "padding inside a dict": ({"block": b"a"}, {"block": b"a\0"}),
    "an array of bytes, which drops padding": (np.array([b"a"]), [b"a\0"]),
    "a number as text": (np.array(["1", "a"]), [1, "a"]),
    "text for bytes": ("ab", b"ab"),
    "a large integer, rounded": (float(2**53), 2**53 + 1),
    "large integers in an array, rounded": (np.array([2.0**53]), np.array([2**53 + 1])),
    "a large integer beside a float": (np.array([2.0**53, 0.5]), [2**53 + 1, 0.5]),
    "an object that equals everything": (ANY, 3),
    "objects that equal everything": ([ANY, ANY], np.array([1, 2])),
    "a value under a mask": (np.ma.array([1, 2], mask=[0, 1]), np.array([1, 2])),
    "a missing mask": (np.array([1, 2]), np.ma.array([1, 2], mask=[0, 1])),
    "infinity for a large half": (np.float16("inf"), np.float16(65504)),
    "a finite number for infinity": (1e308, float("inf")),
    "a number for NaN": (0.0, float("nan")),
    "nothing for NaN": (None, float("nan")),
    "an imaginary part": (1 + 1j, 1.0),
    "an empty array of another shape": ([], np.zeros((0, 3))),
    "a column for a row": (np.ones((2, 1)), [1.0, 1.0]),
    "a set for a list": ({1}, [1]),
    "letters for text": (["a", "b"], "ab"),
    "another date": (date(2020, 1, 1), date(2020, 1, 2)),
    "another field": (SimpleNamespace(x=b"a"), SimpleNamespace(x=b"a\0")),
    "a huge integer for a float": (10**400, 1.0),
}
SAME = {
    "a bytearray for bytes": (bytearray(b"a\0"), b"a\0"),
    "a memoryview for bytes": (memoryview(b"a\0"), b"a\0"),
    "a list for an array": ([[1, 2.0000001]], np.array([[1.0, 2.0]])),
    "an array for a tuple": (np.array([1, 2]), (1, 2)),
    "a range for a list": (range(3), [0, 1, 2]),
    "a deque for a list": (deque([1]), [1]),
    "whole floats for integers": (np.array([1.0, 2.0]), np.array([1, 2])),
    "NumPy's scalars": ((np.int8(1), np.True_, np.str_("a"), np.array(0.5)), (1, True, "a", 0.5)),
    "rounding in bfloat16": (np.array([1.0000001]), np.array([1], ml_dtypes.bfloat16)),
    "rounding in an array of objects": ([0.1 + 0.2, None], np.array([0.3, None])),
    "rounding in a record": ([(1, 0.1 + 0.2)], np.array([(1, 0.3)], "i4,f8")),
    "NaN and infinity": ([float("nan"), -np.inf], np.array([np.nan, -np.inf], np.float16)),
    "fractions and decimals": ([Fraction(1, 3), Decimal("0.5")], [1 / 3, Fraction(1, 2)]),
    "complex numbers": (np.complex64(0.1 + 0.2j), 0.1 + 0.2j),
    "keys for a set": ({(1, b"a"): 0}.keys(), {(1, b"a")}),
    "a dict in another order": ({(1, 2): None, 3: "\ud83d"}, {3: "\ud83d", (1, 2): None}),
    "huge integers": (10**5000, 10**5000),
    "arrays of text": (np.array(["a", "bc"]), ["a", "bc"]),
    "dates": ({date(2020, 1, 1)}, {date(2020, 1, 1)}),
    "empty arrays": (np.zeros((0, 3)), np.zeros((0, 3), int)),
}


def out_of_the_sandbox(value):
    return messages.decode(messages.encode(value))


def status(answer, solution, *arguments):
    def wanted(*given):
        return solution(*given)

    return judge(Exercise(solution=wanted, starter="", cases=[arguments]), answer)[0]


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_different_result_fails(name):
    given, wanted = DIFFERENT[name]
    assert status(lambda: given, lambda: wanted) == "failed"
    assert status(lambda: out_of_the_sandbox(given), lambda: wanted) == "failed"


@pytest.mark.parametrize("name", SAME)
def test_the_same_result_in_another_form_passes(name):
    given, wanted = SAME[name]
    assert status(lambda: given, lambda: wanted) == "passed"
    assert status(lambda: out_of_the_sandbox(given), lambda: wanted) == "passed"


@pytest.mark.parametrize(
    "line",
    [
        pickle.dumps(print),
        b'{"a": 1}',
        b'["array", "|O8", [1], ["bytes", "AAAAAAAAAAA="]]',
        b'["array", "<f8", [1000000, 1000000], ["bytes", ""]]',
        b'["set", ["dict"]]',
        b'["fraction", 1, 0]',
        b'["tuple",' * 100_000,
    ],
    ids=range(7),
)
def test_a_message_from_the_sandbox_is_plain_data_or_is_refused(line):
    with pytest.raises(ValueError):
        messages.decode(line)


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        (bytearray(b"a"), lambda block: block.append(0)),
        ([b"a\0"], lambda blocks: blocks.append(blocks.pop().rstrip(b"\0"))),
        ({"a": 1}, dict.clear),
        ({1}, set.clear),
        ((np.ones(2),), lambda pair: pair[0].fill(0)),
    ],
    ids=["bytearray", "padding", "dict", "set", "array in a tuple"],
)
def test_changing_an_argument_that_the_solution_leaves_alone_fails(argument, change):
    assert status(lambda x: change(x) or 1, lambda x: 1, argument) == "failed"


def test_a_solution_that_changes_one_argument_does_not_excuse_changing_another():
    def solution(out, x):
        out[:] = 2 * x
        return out

    def spoiler(out, x):
        x *= 2
        return solution(out, x / 2)

    assert status(solution, solution, np.zeros(2), np.ones(2)) == "passed"
    assert status(spoiler, solution, np.zeros(2), np.ones(2)) == "failed"
    assert status(lambda out, x: 2 * x, solution, np.zeros(2), np.ones(2)) == "failed"


def test_a_result_that_contains_itself_fails_and_raises_nothing():
    endless = []
    endless.append(endless)
    assert status(lambda: endless, lambda: [[1]]) == "failed"
