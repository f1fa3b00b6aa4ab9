import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import plots, widgets
from llamalab.drawing.style import png
from tests.support import tiny, tiny_path

IDS = [5, 9, 2, 7, 3]
MARKUP = r"<b>$\x$</b>"


def traces(family):
    model = tiny(family)
    return model.trace(IDS), model.trace(IDS, edits={"blk.1.k": lambda k: k * 1.005})


@pytest.mark.parametrize("family", ["qwen3", "granite"])
def test_the_plot_shows_the_distances_and_rings_the_first(family):
    figure = plots.trace_distance(*traces(family))
    overview, close_up = figure.axes[:2]
    assert figure.get_suptitle() == "First divergence: blk.1.k, token 0"
    assert overview.images[0].get_array()[:2].max() < 1e-7  # the input and block 0
    row = [label.get_text() for label in close_up.get_yticklabels()].index("k")
    np.testing.assert_allclose(close_up.images[0].get_array()[row], 0.005, rtol=1e-3)
    assert close_up.lines[0].get_xydata().tolist() == [[0, row]]


@pytest.mark.slow
def test_the_widget_follows_its_controls():
    healthy, suspect = traces("phi3")
    widget = widgets.TraceComparison(healthy, suspect)
    assert "first divergence is in blk.1.k, at token 0" in widget._verdict.value
    widget._stage.value, widget._step.value, widget._token.value = "out", "logits", 3
    np.testing.assert_array_equal(widget._lines[1].get_ydata(), suspect["logits"][3])
    widget._back.click()
    assert (widget._step.value, widget._token.value) == ("blk.1.k", 0)
    widget._tolerance.value = 0.1
    assert "values agree" in widget._verdict.value
    widget.wait()


@pytest.mark.slow
def test_broken_activations_are_drawn_and_names_stay_text():
    healthy = {MARKUP: np.ones((2, 3000)), "y": np.ones((1, 2))}
    suspect = {MARKUP: np.full((3, 3000), np.nan), "y": np.ones((1, 5))}
    assert png(plots.trace_distance(healthy, suspect))
    widget = widgets.TraceComparison(healthy, suspect)
    assert "NaN" in widget._caption.value and MARKUP not in widget._snapshot()
    widget._token.value, widget._step.value = 2, "y"
    widget.wait()


def test_in_a_browser_it_steps_away_from_the_divergence_and_back(lab):
    page = lab.run(
        "import llamalab\nfrom llamalab import widgets\n"
        f"model = llamalab.load({str(tiny_path())!r}, backend='numpy')\n"
        f"widgets.TraceComparison(model.trace({IDS}), model.trace({IDS}, edits={{'blk.1.k': abs}}))"
    )
    live = page.locator(".llamalab-live")
    expect(live).to_contain_text("blk.1.k, token 0: the relative error is")
    before = live.locator("img").last.get_attribute("src")
    live.locator(".noUi-handle").nth(1).press("ArrowLeft")
    expect(live).to_contain_text("blk.1.q, token 0: the relative error is 0.0e+00")
    expect(live.locator("img").last).not_to_have_attribute("src", before)
    live.get_by_role("button", name="Go to the first divergence").click()
    expect(live).to_contain_text("blk.1.k, token 0: the relative error is")


def test_a_hidden_key_is_marked_and_rounding_is_flat_beside_it():
    healthy, suspect = np.array([[1, 2, 3, -np.inf]]), np.array([[-np.inf, 2 + 1e-7, 3, -np.inf]])
    widget = widgets.TraceComparison({"scores": healthy}, {"scores": suspect})
    assert widget._marks[1].get_xdata().tolist() == [0] and widget._axes[1].get_ylim()[1] > 3
