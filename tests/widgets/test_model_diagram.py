import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import widgets
from tests.browser import drag, point_at
from tests.support import refused, tiny, tiny_path

TEXT = "<b>$a$</b>"


def shown(number):
    return f"{number:.3g}".replace("-", "−")


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "granitemoe-shared", "qwen35"])
def test_it_holds_the_traces_values_in_each_kind_of_block(name):
    model = tiny(name)
    figure, trace = widgets.ModelDiagram(model, [5, 9, 2]), model.trace([5, 9, 2])
    for block in range(model.config.blocks):
        figure._set({"block": block})
        figure.wait()
        steps = figure._frame["steps"]
        assert steps["in"]["name"] == (f"blk.{block - 1}.out" if block else "embed")
        assert {"attn_norm", "attn_out", "mid", "ffn_out", "out"} < steps.keys()
        for step in steps.values():
            array = trace[step["name"]]
            last = array[:, -1] if step["name"].endswith(("attn_scores", "attn_weights")) else array[-1]
            np.testing.assert_allclose(step["rows"][-1], last.ravel(), rtol=0.0051)


def test_what_it_cannot_show():
    with refused("step must be one of .*attn_norm"):
        widgets.ModelDiagram(tiny(), "Hi", step="query")
    with refused("33 tokens"):
        widgets.ModelDiagram(tiny(), [1] * 33)
    figure = widgets.ModelDiagram(tiny("qwen35"), "Hi", step="ssm_q")
    figure._set({"block": 3})  # it has attention, and no ssm_q
    assert figure._state()["step"] == "out"
    figure._set({"text": "x " * 99})
    with refused("room to show 32"):
        figure.wait()
    figure._set({"text": "Hi"})
    figure.wait()


def explore(figure, trace, block):
    """Click, hover and use the keys, and read what a trace has."""
    stage, readout, at = figure.locator(".stage"), figure.locator(".readout"), f"blk.{block}."
    weights = trace[at + "attn_weights"]
    point_at(figure.locator("[data-step=attn_weights]"))
    expect(readout).to_have_text(f"{at}attn_weights {weights.shape}\nfrom 0 to 1")
    figure.page.mouse.down()
    figure.page.mouse.up()
    expect(figure.locator(".chosen")).to_have_text(f"{at}attn_weights {weights.shape}")
    tokens = weights.shape[1]
    point_at(figure.locator(".frame").nth(2), 1.5 / tokens, 4.5 / tokens)
    expect(readout).to_contain_text(f"{at}attn_weights[2, 4, 1] = {shown(weights[2, 4, 1])}")
    stage.press("ArrowUp")
    expect(readout).to_contain_text(f"{at}attn_weights[2, 3, 1] = {shown(weights[2, 3, 1])}")

    point_at(figure.locator("[data-step=k]"))
    stage.press("ArrowLeft")
    stage.press("Enter")
    expect(figure.get_by_label("step", exact=True)).to_have_value("q")
    q = trace[at + "q"]
    expect(figure.locator(".chosen")).to_have_text(f"{at}q {q.shape}")
    point_at(figure.locator(".frame").nth(1), 0.5, 0.5 / tokens)
    expect(readout).to_contain_text(f"{at}q[0, 1, ")
    index = int(readout.inner_text().partition("]")[0].split()[-1])
    expect(readout).to_contain_text(f"= {shown(q[0, 1, index])}")


def test_saved_on_a_phone(saved):
    model = tiny()
    page = saved(widgets.ModelDiagram(model, TEXT, block=1), width=360, dark=True)
    figure = page.locator(".llamalab-saved")
    explore(figure, model.trace(model.tokenizer.encode(TEXT)), 1)
    expect(figure.get_by_label("block")).to_be_disabled()
    assert figure.locator("b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_live(lab):
    load = f"llamalab.load({str(tiny_path())!r}, backend='numpy', context=256)"
    page = lab.run(f"import llamalab\nfrom llamalab import widgets\nwidgets.ModelDiagram({load}, 'Hi')")
    figure, model = page.locator(".llamalab-live"), tiny()
    figure.get_by_label("text", exact=True).fill(TEXT)
    figure.get_by_label("text", exact=True).press("Enter")
    drag(figure.get_by_label("block"), 1)
    trace = model.trace(model.tokenizer.encode(TEXT))
    expect(figure.locator(".chosen")).to_have_text(f"blk.1.out {trace['blk.1.out'].shape}")
    explore(figure, trace, 1)


def test_a_special_token_stays_one_token_when_the_text_is_edited():
    model = tiny("qwen2")
    figure = widgets.ModelDiagram(model, [model.tokenizer.eos_id, 5])
    before = figure._frame["tokens"]
    figure._set({"text": figure._text.value + " a"})
    figure.wait()
    assert figure._frame["tokens"][0] == before[0]
