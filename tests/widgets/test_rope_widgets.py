import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import rope, widgets
from llamalab.sizing.presets import ROPES
from tests.browser import drag, point_at
from tests.support import DATA, refused, tiny, tiny_path
from tests.widgets.figures import HOSTILE, try_dials, try_explorer


def move(figure, **changes):
    figure._set(changes)
    figure.wait()


def wider(dials):
    """How many pairs have opened wider than in training."""
    return np.sum(dials._distance.value > dials._frame["longestMet"])


def divisors(explorer):
    return {curve["name"]: curve["divisor"] for curve in explorer._frame["curves"]}


def test_the_hands_turn_as_the_model_does():
    model = tiny("llama3-scaled")
    trace = model.trace([1, 2], positions=[41, 44], keep="rope.*")
    angles = np.outer([41, 44], widgets.RopeDials(model)._frame["frequency"])
    np.testing.assert_allclose(np.exp(1j * angles), trace["rope.cos"] + 1j * trace["rope.sin"], atol=1e-6)


def test_new_angles_appear_past_the_trained_length_and_scaling_removes_them():
    dials = widgets.RopeDials(distance=20_000)
    assert wider(dials) == 12
    move(dials, scaling="Llama 3.1 ×4")
    assert wider(dials) == 0
    move(dials, scaling="none", end=8192)
    assert dials._distance.value == 8192 and wider(dials) == 0
    move(dials, theta=10_000)
    assert wider(dials) == 12


def test_a_linear_stretch_keeps_every_angle_within_training():
    dials = widgets.RopeDials(rope.Settings(128, 128, 1e4, rope.Linear(4), 4096), distance=16_384)
    assert "trained on 4,096 tokens, and is stretched to 16,384" in dials._frame["caption"]
    assert wider(dials) == 0
    move(dials, scaling="none")
    assert wider(dials) == 18  # 2 pi 10,000 ** (i / 64) > 4,096 from pair 46 on


def test_the_dials_have_each_rope_and_only_the_pairs_that_turn():
    dials = widgets.RopeDials("gemma-4", position=5)
    assert dials._frame["shown"].tolist() == list(range(64))
    np.testing.assert_allclose(dials._frame["frequency"][:64], 1e6 ** (-np.arange(64) / 256))
    move(dials, layers="sliding_attention")
    np.testing.assert_allclose(dials._frame["frequency"], 1e4 ** (-np.arange(128) / 128))


def test_the_explorer_has_each_rope():
    explorer = widgets.ScalingExplorer(DATA / "configs/gemma-3-4b.json")
    shown = divisors(explorer)
    assert (shown["its full_attention layers"][0], shown["its sliding_attention layers"][0]) == (8, 1)
    move(explorer, layer="sliding_attention")
    assert explorer._sliders["theta"].value == 10_000


def test_a_large_head_shows_a_sample_of_its_pairs():
    dials = widgets.RopeDials(rope.Settings(512, 512, 1e4, rope.NoScaling()), position=np.int64(10**12))
    assert "64 of the 256 pairs" in dials._frame["caption"] and dials._position.value == 10**12


def test_with_no_browser_there_is_still_a_snapshot():
    html = widgets.RopeDials(position=1, distance=1)._repr_mimebundle_()["text/html"]
    assert "<td>0</td><td>6.28</td><td>57.3°</td><td>114.6°</td>" in html
    assert "image/png" in widgets.ScalingExplorer()._repr_mimebundle_()


@pytest.mark.parametrize("options", [{"position": -1}, {"distance": 1.5}, {"position": 10**30}])
def test_bad_positions(options):
    with refused("must be"):
        widgets.RopeDials(**options)


def test_every_slider_reaches_the_curves():
    explorer = widgets.ScalingExplorer()
    move(explorer, head_size=128, theta=10_000, original=4096, factor=16)
    move(explorer, low=2, high=8, beta_slow=2, beta_fast=64)
    shown = divisors(explorer)
    np.testing.assert_allclose(shown["Llama 3.1"], rope.Llama3(16, 2, 8, 4096).divisors(128, 1e4))
    np.testing.assert_allclose(
        shown["YaRN"], rope.YaRN(16, 4096, beta_fast=64, beta_slow=2).divisors(128, 1e4)
    )


def test_a_preset_or_a_file_sets_the_sliders():
    explorer = widgets.ScalingExplorer()
    for name in ("llama-3.1-8b", "gemma-4-e2b", "gpt-oss-120b", "phi-3.5-mini"):
        move(explorer, model=name)
        assert explorer._sliders["theta"].value == ROPES[name].theta
    assert divisors(explorer)["the model's own"][-1] == 64.84
    move(explorer, factor=1)
    assert divisors(explorer)["the model's own"][-1] == 2.84  # LongRoPE's short list
    move(explorer, source=str(tiny_path("llama3-scaled")))
    assert [explorer._sliders[name].value for name in ("head_size", "factor", "original")] == [16, 32, 64]
    np.testing.assert_allclose(
        divisors(explorer)["the model's own"], divisors(explorer)["Llama 3.1"], rtol=1e-6
    )


def test_errors_show_in_the_explorer_and_pass():
    explorer = widgets.ScalingExplorer()
    with refused("neither a file nor a preset"):
        move(explorer, source="absent")
    with refused("Llama low .* must not be above"):
        move(explorer, low=8)
    move(explorer, high=8)


def test_saved_dials_keep_their_scalings_and_their_sliders_ends(saved):
    page = saved(widgets.RopeDials(distance=20_000))
    caption = page.locator(".caption")
    expect(caption).to_contain_text("12 of 32 pairs have opened wider")
    point_at(page.locator("circle").last)
    expect(page.locator(".readout")).to_contain_text("16.4° apart training never passed 6.7°")
    page.get_by_label("scaling").select_option("Llama 3.1 ×4")
    expect(caption).not_to_contain_text("opened wider")
    page.get_by_label("sliders go up to").select_option("64 tokens")
    expect(caption).to_contain_text("the query at 64.")
    page.get_by_role("button", name="Play").first.click()
    expect(caption).not_to_contain_text("The key is at 0 ")


@pytest.mark.parametrize(
    ("model", "changes", "pairs", "original", "theta"),
    [
        ("smollm2-135m", {"head_size": 32}, 16, 8192, 1e5),
        ("gemma-4-e2b", {"layer": "sliding_attention", "original": 8192}, 128, 8192, 1e4),
    ],
)
def test_the_bands_lie_over_their_own_pairs_beside_a_larger_head(
    model, changes, pairs, original, theta, saved
):
    explorer = widgets.ScalingExplorer(model)
    move(explorer, **changes)
    page = saved(explorer)
    turns = original * theta ** (-np.arange(pairs) / pairs) / (2 * np.pi)
    plot, slowed = (page.locator(part).first.bounding_box() for part in (".wavelength", "rect[fill*=orange]"))
    begins, ends = ((x - plot["x"]) / plot["width"] for x in (slowed["x"], slowed["x"] + slowed["width"]))
    assert begins == pytest.approx(np.sum(turns > 1) / pairs, abs=0.5 / pairs)
    assert ends == pytest.approx(1, abs=0.002)
    point_at(page.locator(".wavelength"), 0.999)
    expect(page.locator(".readout")).to_contain_text(f"Llama 3.1, pair {pairs - 1} (slowed)")


def test_two_files_of_one_name_each_have_an_entry(tmp_path, saved):
    explorer = widgets.ScalingExplorer()
    for folder, theta in [("a", 111), ("b", 222), ("a", 333)]:
        path = tmp_path / folder / "m" / "config.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"head_dim": 64, "rope_theta": theta}))
        move(explorer, source=str(path))
    entries = saved(explorer).get_by_label("model", exact=True).locator("option").all_text_contents()
    assert entries[len(ROPES) :] == ["m", f"m ({tmp_path.resolve() / 'b/m/config.json'})"]
    for entry, theta in zip(entries[len(ROPES) :], (333, 222), strict=True):
        move(explorer, model=entry)
        assert explorer._sliders["theta"].value == theta


@pytest.mark.parametrize("model", ["gemma-3-4b", "llama-3.2-1b"])
def test_a_stretched_model_is_given_one_length(model, saved):
    caption = saved(widgets.ScalingExplorer(model)).locator(".caption").inner_text()
    assert re.findall(r"stretch\w* (?:is )?to ([\d,]+)", caption) == ["131,072"]


def test_a_sliding_layer_was_trained_on_the_same_length_as_the_rest():
    explorer = widgets.ScalingExplorer("gemma-3-4b")
    move(explorer, layer="sliding_attention")
    assert explorer._frame["original"] == 32_768 and "trained on 32,768" in explorer._frame["model"]


def test_the_dials_caption_follows_theta_and_the_scaling(saved):
    page = saved(widgets.RopeDials())
    drag(page.get_by_label("theta"), 0)
    page.get_by_label("scaling").select_option("YaRN ×4")
    expect(page.locator(".caption")).to_contain_text("The dials have θ 1,000 and YaRN ×4 scaling.")


def test_the_dials_and_the_chart_name_each_pairs_mrope_axis(saved):
    page = saved(widgets.RopeDials("qwen3.5-0.8b"))
    expect(page.locator(".axis-letter")).to_have_text([*"thw" * 11][:32])
    point_at(page.locator("circle").nth(1))
    expect(page.locator(".readout")).to_contain_text("it turns with the height")
    page = saved(widgets.ScalingExplorer("qwen3.5-0.8b"))
    point_at(page.locator("rect.wavelength"))
    expect(page.locator(".readout")).to_contain_text("(M-RoPE: ")


def test_in_jupyterlab_both_answer_a_drag_and_a_hover(lab):
    page = lab.run("from llamalab import widgets\nwidgets.RopeDials()", "widgets.ScalingExplorer()")
    dials, explorer = page.locator(".llamalab-live").all()
    for width in (1100, 390):
        page.set_viewport_size({"width": width, "height": 1000})
        try_dials(dials)
        try_explorer(explorer)


def test_in_jupyterlab_the_explorer_follows_its_boxes_and_an_edited_config(lab, tmp_path):
    page = lab.run("from llamalab import widgets\nwidgets.ScalingExplorer()")
    live = page.locator(".llamalab-live")
    box, stage = live.get_by_label("or read"), live.locator(".stage")

    expect(live).to_contain_text("YaRN also multiplies cos and sin by 1.139.")
    for name in ("none", "linear", "NTK", "Llama 3.1", "YaRN", "the model's own"):
        live.get_by_label(name, exact=True).uncheck()
    expect(live).to_contain_text("Tick at least one scheme.")
    live.get_by_label("the model's own").check()
    # A pair is slow if 2 pi theta ** (i / pairs) > 8,192: from 20 of 32, then 19 of 32, then 24 of 40.
    expect(live).to_contain_text("12 of 32 pairs")
    expect(live).not_to_contain_text("YaRN also multiplies")
    for slider, count in (("theta", "13 of 32 pairs"), ("head size", "16 of 40 pairs")):
        live.get_by_label(slider).press("ArrowRight")
        expect(live).to_contain_text(count)

    box.fill(HOSTILE)
    box.press("Enter")
    expect(live.get_by_role("alert")).to_contain_text(f"'{HOSTILE}' is neither")
    path = tmp_path / f"{HOSTILE}.json"
    box.fill(str(path))

    def enter(**config):
        path.write_text(json.dumps({"head_dim": 64} | config))
        box.press("Enter")

    enter(rope_theta=123_456)
    expect(live).to_contain_text(f"{HOSTILE} itself has head 64, θ 123,456")
    expect(live.locator(".Slider", has_text="theta")).to_contain_text("123,456")
    enter(rope_theta=5e5, model_type="newcomer")
    expect(live).to_contain_text("'newcomer', which has not been checked")
    point_at(live.locator(".wavelength"), 16.5 / 32)
    expect(live.locator(".readout")).to_contain_text(f"the model's own: {2 * np.pi * 5e5**0.5:,.0f}")
    expect(live.locator("img, b")).to_have_count(0)
    enter(model_type="gpt2")
    expect(live).to_contain_text("has no RoPE")
    expect(stage).to_be_hidden()
    enter(model_type="gemma3_text")
    expect(stage).to_be_visible()
    expect(live).to_contain_text("for sliding_attention, head 64, θ 10,000")
    expect(live).not_to_contain_text("has not been checked")
