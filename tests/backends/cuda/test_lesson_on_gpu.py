"""What lesson 12 does only where there is a card. Its exercises' own tests use one too, if they find it."""

import numpy as np
import pytest

from llamalab import exercises, measure
from llamalab.exercises import gpu
from tests.exercises.test_kernel_lessons import typed
from tests.support import distance, expected, refused, tiny, token_by_token

pytestmark = pytest.mark.gpu


def test_a_stray_write_spoils_neither_the_model_nor_the_next_launch():
    model, out = tiny(backend="cuda"), np.zeros(2)
    assert gpu.name() == model.placement().memory
    with refused("ILLEGAL_ADDRESS"):
        gpu.launch(typed("def f(out): out[2**40] = 7"), 1, 1, out)
    gpu.launch(typed("def f(out): out[cuda.grid(1)] = 7"), 1, 2, out)
    assert out.tolist() == [7, 7]
    ids, logits = expected("llama2")
    assert distance(token_by_token(model, ids), logits) < 1e-4


def test_a_kernel_that_only_the_simulator_can_run_fails():
    source = repr(exercises.solution("sum_squares")).replace("sum_squares", "f")
    verdict = exercises.check("sum_squares", typed(source.replace("np.float32(0)", "np.zeros(1)[0]")))
    assert verdict.status == "failed" and "zeros" in verdict.message, verdict.message


def test_the_own_card_comes_after_the_recorded_ones():
    model = tiny(backend="cuda")
    *recorded, own = measure.gpu_figures(model)
    assert recorded == measure.gpu_figures() and not own["recorded"]
    assert own["card"] == model.placement().memory and [*own["ladder"]] == [*recorded[0]["ladder"]]
    assert own["bus"]["to_gpu"] == 8 + 3 * 8 + 4 * model.config.head_size
