import time

import numpy as np
import pytest

from llamalab import measure, plots
from llamalab.drawing.style import png
from llamalab.measure import limits, operations
from tests.support import refused, tiny


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("name", ["qwen3", "granite", "phi3", "qwen2-Q4_K_M"])
def test_every_part_is_timed(name, backend):
    model = tiny(name, backend=backend)
    for tokens, depth in ((1, 200), (40, 0)):
        times = measure.time_by_operation(model, tokens, depth)
        assert tuple(times) == operations.PARTS and min(times.values()) > 0


def test_time_goes_to_the_part_that_spent_it(monkeypatch):
    clock = [0.0]

    def softmax(scores):
        clock[0] += 1
        return np.ones_like(scores)

    model = tiny().with_ops(softmax=softmax)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    times = measure.time_by_operation(model)
    assert times.pop("attention itself") == model.config.blocks and not any(times.values())


@pytest.mark.slow
def test_each_plot_takes_a_model(monkeypatch):
    monkeypatch.setattr(limits, "bandwidth", lambda: 1e10)  # it reads a gigabyte
    model = tiny("mistral", context=20, weights="f32")
    (ax,) = plots.roofline(model).axes
    assert ax.lines[2].get_xdata().tolist() == [0.5, 1, 2, 4, 8]  # two FLOPs for four bytes, for each token
    (ax,) = plots.time_by_operation(model).axes
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(300)
    titles = [ax.get_title("left").partition("\n")[2] for ax in plots.warp_reads(model).axes]
    assert titles == ["32 sectors, for 64 bytes", "2 sectors, for 64 bytes", "16 sectors, for 512 bytes"]


def test_a_load_can_straddle_sectors_and_labels_stay_text():
    figure = plots.warp_reads({r"$\no$": ([24, 24], 16)})
    assert figure.axes[0].get_title("left").endswith("2 sectors, for 16 bytes") and png(figure)
    assert png(plots.time_by_operation({r"$\no$": {r"$\no$": 1}}))


def test_refusals():
    for words, call in {
        "Expected a model": lambda: plots.roofline("llama-3.2-1b"),
        "at most 256": lambda: measure.time_by_operation(tiny(), 300),
        "room for 256": lambda: measure.time_by_operation(tiny(), depth=256),
        "part: seconds": lambda: plots.time_by_operation({"add": 1.0}),
        "must be .addresses, bytes.": lambda: plots.warp_reads({"a": 3}),
        "whole address": lambda: plots.warp_reads({"a": (np.arange(33), 2)}),
    }.items():
        with refused(words):
            call()
