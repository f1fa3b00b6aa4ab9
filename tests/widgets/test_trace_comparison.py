import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import plots, widgets
from llamalab.drawing.style import png
from tests.support import refused, tiny
from tests.widgets.figures import crowded_labels, fits, only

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


def line_of(chart, index):
    """The values that one of a close-up's lines is drawn at."""
    return chart["low"] + chart["lines"][index]["heights"] / 254 * (chart["high"] - chart["low"])


def test_the_widget_follows_its_controls():
    healthy, suspect = traces("phi3")
    widget = widgets.TraceComparison(healthy, suspect)
    assert "first divergence is in blk.1.k, at token 0" in widget._frame["verdict"]["text"]
    widget._set({"block": "out", "step": 1, "token": 3})
    close_up = only(widget._frame["closeUps"])
    for chart, index, values in [
        ("values", 0, healthy["logits"][3]),
        ("values", 1, suspect["logits"][3]),
        ("gap", 0, suspect["logits"][3] - healthy["logits"][3]),
    ]:
        np.testing.assert_allclose(line_of(close_up[chart], index), values, atol=np.ptp(values) / 400)
    widget._set(widget._back.moves)
    assert only(widget._frame["closeUps"])["caption"].startswith("blk.1.k, token 0")
    widget._set({"typed_tolerance": "0.07"})
    assert "values agree" in widget._frame["verdict"]["text"] and widget._back.disabled
    widget._set({"typed_tolerance": "0"})
    with refused("The tolerance must be"):
        widget.wait()


def test_a_step_from_the_last_blocks_slider_is_not_refused():
    widget = widgets.TraceComparison(*traces("phi3"))
    widget._set({"block": "out"})
    widget._set({"step": 9})  # sent before the browser had heard that there are now two steps
    widget.wait()
    assert only(widget._frame["closeUps"])["caption"].startswith("logits, token 0")


def test_broken_activations_are_drawn_and_names_stay_text(saved):
    healthy = {MARKUP: np.ones((2, 3000)), "y": np.ones((1, 2))}
    suspect = {MARKUP: np.full((3, 3000), np.nan), "y": np.ones((1, 5))}
    assert png(plots.trace_distance(healthy, suspect))
    page = saved(widgets.TraceComparison(healthy, suspect))
    finding = page.locator(".finding")
    expect(finding).to_contain_text(f"{MARKUP}, token 0: the row has 3000 infinite or NaN values")
    page.get_by_label("step", exact=True).press("End")
    expect(finding).to_contain_text("y, token 0: the shape is (1, 5) and should be (1, 2)")
    page.get_by_label("token", exact=True).press("End")
    expect(finding).to_contain_text("y, token 2: neither trace has this token")


def test_with_no_python_it_steps_away_from_the_divergence_and_back(saved):
    healthy, suspect = traces("llama2")
    page = saved(widgets.TraceComparison(healthy, suspect), width=340)
    block, step, token = (page.get_by_label(name, exact=True) for name in ("block", "step", "token"))
    finding = page.locator(".finding")
    expect(finding).to_have_text("blk.1.k, token 0: the relative error is 5.0e-03.")
    step.press("ArrowLeft")
    expect(finding).to_have_text("blk.1.q, token 0: the relative error is 0.0e+00.")
    expect(page.locator("path.suspect")).to_be_visible()
    fits(page.locator("body"))
    assert crowded_labels(page) == []

    block.press("End")
    expect(step).to_have_attribute("max", "1")  # the output's norm, and the logits
    step.press("End")
    token.press("End")
    gap = np.linalg.norm(suspect["logits"][4] - healthy["logits"][4]) / np.linalg.norm(healthy["logits"][4])
    expect(finding).to_contain_text(f"logits, token 4: the relative error is {gap:.1e}".replace("e-0", "e-"))
    expect(finding).to_contain_text("needs Python")

    page.get_by_role("button", name="Go to the first divergence").click()
    expect(finding).to_contain_text("blk.1.k, token 0")
    expect(step).to_have_attribute("max", str(sum(name.startswith("blk.1.") for name in healthy) - 1))
    page.get_by_label("tolerance", exact=True).press("End")
    expect(page.locator(".verdict")).to_contain_text("values agree")


def test_a_hidden_key_is_marked_and_rounding_is_flat_beside_it():
    healthy, suspect = np.array([[1, 2, 3, -np.inf]]), np.array([[-np.inf, 2 + 1e-7, 3, -np.inf]])
    close_up = only(widgets.TraceComparison({"scores": healthy}, {"scores": suspect})._frame["closeUps"])
    assert close_up["marks"].tolist() == [0] and close_up["gap"]["high"] >= 3


def test_a_long_row_keeps_its_one_wrong_value():
    healthy, suspect = np.ones((1, 50_000)), np.ones((1, 50_000))
    suspect[0, 40_001] = 9
    close_up = only(widgets.TraceComparison({"x": healthy}, {"x": suspect})._frame["closeUps"])
    gap = line_of(close_up["gap"], 0)
    assert gap.max() == 8 and gap.argmax() / len(gap) == pytest.approx(0.8, abs=0.003)
