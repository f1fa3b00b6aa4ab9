import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import widgets
from llamalab.widgets.attention import NOT_A_SHARE
from tests.support import refused, tiny, tiny_path
from tests.widgets.figures import HOSTILE, try_attention


@pytest.mark.parametrize("name", ["llama2", "qwen3", "phi3", "granite"])
def test_the_sliders_choose_a_head_of_the_trace(name):
    model, ids = tiny(name), [5, 9, 7, 30, 8]
    config = model.config
    browser = widgets.AttentionHeads(model, ids, block=1)
    weights, frame = model.trace(ids)["blk.1.attn_weights"], browser._frame
    np.testing.assert_array_equal(frame["thousandths"], np.where(np.tri(5), np.rint(1000 * weights), -1))
    assert f"KV head {config.kv_heads - 1}." in frame["captions"][-1]
    assert (
        f"{np.mean([weights[-1, t, t - 1] for t in (2, 3, 4)]):.0%} to the previous" in frame["captions"][-1]
    )


def test_reading_a_chat_again_gives_the_same_tokens():
    model = tiny("llama3-scaled")
    browser = widgets.AttentionHeads(model, [model.tokenizer.bos_id, *model.tokenizer.encode("Hi", False)])
    before, ids, text = browser._weights, browser._ids, browser._text.value
    browser._text.value = "Something else"
    browser._data()
    assert browser._ids != ids
    browser._text.value = text
    browser._data()
    assert browser._ids == ids
    np.testing.assert_array_equal(list(browser._weights.values()), list(before.values()))


def test_bad_input():
    model = tiny(context=512)
    for prompt, options, words in [
        ([5], {"block": 99}, "no block 99"),
        ([5], {"head": -1}, "head must be"),
        ([], {}, "empty"),
        ([5] * 257, {}, "257 tokens"),
    ]:
        with refused(words):
            widgets.AttentionHeads(model, prompt, **options)


def test_a_faulty_model_is_shown_as_it_is():
    def faulty(scores):
        return np.zeros_like(scores) + np.array([0.25, np.nan, 7], np.float32)

    model = tiny().with_edits({"blk.0.attn_weights": faulty})
    browser = widgets.AttentionHeads(model, [5, 9, 7])
    assert browser._frame["thousandths"][0, 0].tolist() == [250, NOT_A_SHARE, NOT_A_SHARE]
    assert "image/png" in browser._repr_mimebundle_()


def test_in_jupyterlab(lab):
    model, ids = tiny("qwen2"), [5, 9, 7, 30, 8]
    page = lab.run(
        "import numpy as np, llamalab\nfrom llamalab import widgets\n"
        f"model = llamalab.load({str(tiny_path('qwen2'))!r}, backend='numpy', context=512)\n"
        f"widgets.attention.token_label = lambda _, token: {HOSTILE!r} + str(token)\n"
        f"widgets.AttentionHeads(model, {ids})",
        "sink = model.with_ops(softmax=lambda x: np.zeros_like(x) + (np.arange(x.shape[-1]) == 0))\n"
        "widgets.AttentionHeads(sink, [5] * 217)",
    )
    live, long = page.locator(".llamalab-live").all()
    for width in (1100, 390):
        page.set_viewport_size({"width": width, "height": 1000})
        try_attention(live, model, ids)
        expect(live.locator(".readout")).to_contain_text(f"key 1: {HOSTILE}9")
        expect(live.locator("img, b")).to_have_count(0)

        # Each tile of a long text keeps its first column.
        edges = long.locator(".stage").evaluate(
            """stage => [...stage.querySelectorAll(".tile")].map((tile) => {
                const { x, y, height } = tile.getBBox();
                const context = stage.querySelector("canvas").getContext("2d");
                return context.getImageData(x + 2, y + height / 2, 1, 1).data[3];
            })"""
        )
        assert edges == [255] * model.config.heads

    # A refused text has no map, even after a slider has moved.
    for text, words in [("", "The prompt is empty"), ("x " * 300, "room to show 256")]:
        live.locator("textarea").fill(text)
        live.get_by_role("button", name="Read").click()
        expect(live.get_by_role("alert")).to_contain_text(words)
    live.get_by_label("head", exact=True).press("ArrowRight")
    lab.run_cell(page, 1)  # the kernel has now heard the slider
    expect(live.locator(".stage")).to_be_hidden()
    expect(live.get_by_role("alert")).to_be_visible()
    live.locator("textarea").fill("")
    live.locator("textarea").press_sequentially("add a box")  # to JupyterLab, these keys are commands
    expect(live.locator("textarea")).to_have_value("add a box")
    live.get_by_label("head", exact=True).press("ArrowLeft")
    expect(live.locator(".stage")).to_be_visible()
    expect(live.get_by_role("alert")).to_be_hidden()


@pytest.mark.filterwarnings("ignore:.*draft tensors")
def test_a_saved_copy_has_every_block_and_the_keyboard_chooses_a_tile(saved):
    page = saved(widgets.AttentionHeads(tiny("qwen35"), [5, 9, 7]))
    expect(page.locator(".caption")).to_contain_text("Block 0 has no attention weights")
    expect(page.get_by_label("head", exact=True)).to_be_disabled()
    expect(page.locator(".TextBox")).to_contain_text("needs Python")
    page.get_by_label("block").press("End")
    expect(page.locator(".caption")).to_contain_text("Head 0 reads")
    for _ in range(2):
        page.locator(".stage").press("ArrowRight")
    expect(page.locator(".readout")).to_contain_text("cannot see it")
    for key in ["ArrowRight"] * 3 + ["Enter"]:
        page.locator(".stage").press(key)
    expect(page.locator(".caption")).to_contain_text("Head 1 reads")
