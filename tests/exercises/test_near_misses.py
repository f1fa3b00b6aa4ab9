"""Slips that give the right result on most inputs, and must still fail."""

import pytest

from llamalab import exercises
from tests.exercises.test_kernel_lessons import typed

BLOCKS_OF_FOUR = "cuda.blockIdx.x * 4 + cuda.threadIdx.x"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("softmax", "    return", "    exponentials = exponentials.squeeze()\n    return"),
        ("aligned", "offset + padding", "float(offset + padding)"),
        ("whole_characters", "first < 0xF0", "first != 0xF0"),
        ("rmsnorm", "* weight", "* weight[None, :]"),
        ("swiglu", "    return", "    gate = gate.clip(-500, 500)\n    return"),
        ("q8_matvec", "out[row] = total", "out[row] += total"),
        ("times_ten", "cuda.grid(1)", BLOCKS_OF_FOUR),
        ("add_bias", "cuda.grid(1)", BLOCKS_OF_FOUR),
        ("rope_kernel", "cuda.grid(1)", BLOCKS_OF_FOUR),
        ("row_matvec", "cuda.grid(1)", BLOCKS_OF_FOUR),
        ("tree_sum", "np.float32", "np.float16"),
        ("allowed_tokens", "state == len(machine) - 1", "state == len(machine) - 1 or not machine[state]"),
        ("first_divergence", "suspect[name]", "np.nan_to_num(suspect[name])"),
    ],
)
def test_a_solution_with_one_slip_fails(name, old, new):
    source = repr(exercises.solution(name)).replace(f"def {name}(", "def f(")
    assert old in source
    assert exercises.check(name, typed(source))
    assert exercises.check(name, typed(source.replace(old, new, 1))).status == "failed"


STOP_AT = """
def f(pieces, stop):
    held = ""
    for piece in pieces:
        held += piece
        if (at := held.find(stop)) >= 0:
            yield held[:at]
            return
        kept = max(n for n in range(len(stop)) if n <= len(held) and held.endswith(stop[:n]))
        yield held[: len(held) - kept]
        held = held[len(held) - kept :]
    yield held
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("held.endswith(stop[:n])", "held[len(held) - n :] in stop"),
        ("held[:at]", "held[:at].rstrip()"),
        ("held.find(stop)", "held.lower().find(stop.lower())"),
    ],
)
def test_a_stop_string_that_is_matched_loosely_fails(old, new):
    assert exercises.check("stop_at", typed(STOP_AT))
    assert exercises.check("stop_at", typed(STOP_AT.replace(old, new))).status == "failed"
