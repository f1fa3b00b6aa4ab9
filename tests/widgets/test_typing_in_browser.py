"""What people type and press in the other widgets, and what then stands on the page."""

import gguf
import numpy as np
from playwright.sync_api import expect

from tests.support import tiny_path, write_gguf
from tests.widgets.figures import enter

LOAD = f"""
import numpy as np, llamalab
from llamalab import exercises, widgets
model = llamalab.load({str(tiny_path("qwen2"))!r}, backend="numpy", context=512)
"""


def test_a_refused_text_has_no_merges(lab):
    page = lab.run(LOAD, "widgets.MergeStepper(model.tokenizer, 'the other')", "pass")
    merges = page.locator(".llamalab-live")
    result = merges.get_by_text("Each box is a word")
    merges.locator("textarea").fill("x " * 300)
    expect(merges.get_by_role("alert")).to_be_visible()
    merges.locator(".noUi-handle").last.press("ArrowRight")
    lab.run_cell(page, 2)  # the kernel has now heard the slider
    expect(result).to_be_hidden()
    expect(merges.get_by_role("alert")).to_be_visible()
    merges.locator("textarea").fill("the other one")
    merges.locator(".noUi-handle").last.press("ArrowLeft")
    expect(result).to_be_visible()


def test_a_short_window_is_drawn_and_a_block_is_chosen_before_its_step(lab):
    page = lab.run(
        LOAD + "ids = list(range(5, 45))\npatient = exercises.patient(model, fault='short window')",
        "widgets.TraceComparison(model.trace(ids), patient.trace(ids))",
    )
    live = page.locator(".llamalab-live")
    expect(live).to_contain_text("At index 0, the first red mark, it has -inf")
    block, step = (live.get_by_label(name, exact=True) for name in ("block", "step"))
    block.press("ArrowRight")
    expect(live).to_contain_text("blk.1.attn_scores, token")
    step.press("ArrowRight")
    expect(live).to_contain_text("blk.1.attn_weights, token")
    block.press("ArrowRight")
    step.press("ArrowRight")
    expect(live).to_contain_text("logits, token")
    expect(step).to_have_attribute("max", "1")
    enter(live.get_by_label("or type one"), "0.03")
    live.get_by_role("button", name="Go to the first divergence").click()
    expect(live.locator(".finding")).to_contain_text("blk.0.attn_scores, token")
    expect(step).to_have_attribute("max", "16")


def test_typed_numbers_and_a_narrow_window(lab):
    page = lab.run(
        "from llamalab import widgets\nwidgets.BitInspector(1.5)", "widgets.MemoryComparison('llama-3.2-1b')"
    )
    bits, memory = page.locator(".llamalab-live").first, page.locator(".llamalab-live").nth(1)
    context, budget = (memory.get_by_label(f"or type a {name}") for name in ("context", "budget"))
    enter(budget, "3")
    expect(memory).to_contain_text("Within 3 GB: F16, Q8_0,")
    enter(context, "30,000")  # 0.98 GB
    expect(memory).to_contain_text("Within 3 GB: Q8_0,")
    enter(budget, "plenty")
    expect(memory.get_by_role("alert")).to_contain_text("'plenty' is not a number")
    enter(budget, "3500 MB")
    expect(memory).to_contain_text("Within 3.5 GB: F16, Q8_0,")
    enter(budget, "16 GiB")
    expect(memory).to_contain_text("Within 17.2 GB: F32,")
    enter(budget, "8G")
    expect(memory).to_contain_text("Within 8 GB: F32,")
    enter(context, "1M")
    expect(memory).to_contain_text("cache takes 34.4 GB")  # 2 ** 20 tokens of 2 ** 15 bytes
    memory.get_by_label("budget", exact=True).press("ArrowRight")
    expect(memory).to_contain_text("Within 12 GB: none.")
    expect(budget).to_have_value("")

    bits.get_by_title("F16 bit 15: sign").first.click()
    expect(bits.locator("input")).to_have_value("-1.5")
    page.set_viewport_size({"width": 1024, "height": 768})
    page.evaluate("jupyterapp.shell.expandLeft()")
    enter(bits.locator("input"), "65,504")
    expect(bits.locator("input")).to_have_value("65504.0")
    last = bits.get_by_title("F32 bit 0: mantissa").first.bounding_box()
    assert last["x"] + last["width"] <= bits.bounding_box()["x"] + bits.bounding_box()["width"]


def test_the_explorer_reaches_any_value_and_token_and_keeps_its_keys(lab, tmp_path):
    tokens = [f"w{index:x}" for index in range(8000)] + ["ĠcafÃ©"]
    metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": tokens}
    source = gguf.GGUFReader(tiny_path("qwen2-Q4_K_M"))
    tensor = next(tensor for tensor in source.tensors if tensor.tensor_type.name == "Q4_K")
    path = write_gguf(tmp_path / "a.gguf", metadata, {"matrix": (np.array(tensor.data), "Q4_K")})
    page = lab.run(f"from llamalab import widgets\nwidgets.GGUFExplorer({str(path)!r}, select='matrix')", "1")
    live = page.locator(".llamalab-live")
    enter(live.get_by_label("from value"), "100")
    value = gguf.dequantize(tensor.data, tensor.tensor_type)[0, 100]
    expect(live).to_contain_text(f"[0, 100] {value:.4g}")
    expect(live).to_contain_text(tensor.data[0, 128:144].tobytes().hex(" "))

    keys = live.locator("select").first
    for query, found in [("café", "tokens[8000]"), ("7042", "tokens[7042] = 'w1b82'"), ("w1b8", "'w1b8'")]:
        live.get_by_placeholder("Search keys").fill(query)
        expect(keys.locator("option").first).to_contain_text(found)
    keys.locator("option").first.click()
    expect(live.get_by_label("from item")).to_have_value(str(0x1B8))
    page.keyboard.press("ArrowDown")
    expect(live.get_by_label("from item")).to_have_value(str(0x1B80))
    expect(keys).to_be_focused()
