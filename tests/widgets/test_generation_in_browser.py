"""The real model, in a real JupyterLab."""

import re

from playwright.sync_api import expect

LOAD = "import llamalab\nfrom llamalab import widgets\nmodel = llamalab.load()"
NASTY = "<script>window.hacked=1</script><img src=x onerror='window.hacked=1'> $x_$ and $y$"


def test_chat_streams_stops_and_keeps_text_as_text(lab, default_model):
    endless = "model.tokenizer.stop_ids = frozenset()"  # so that only the button ends the reply
    page = lab.run(LOAD, endless, "widgets.Chat(model, temperature=0, max_tokens=3000)")
    chat = page.locator(".llamalab-live")
    box = chat.get_by_role("textbox")
    box.fill("Tell me a story.")
    box.press("Enter")
    expect(chat).to_contain_text(re.compile(r"\d+ tokens/s · writing"))
    chat.get_by_role("button", name="Stop").click()
    expect(chat).to_contain_text("stopped")
    expect(chat.get_by_role("button", name="Stop")).to_be_disabled()
    expect(page.locator(".llamalab-snapshot")).to_contain_text("stopped")

    chat.get_by_role("button", name="New chat").click()
    box.fill(NASTY)
    chat.get_by_role("button", name="Send").click()
    expect(chat).to_contain_text(NASTY)
    expect(page.locator(".jp-OutputArea").locator("script, img, mjx-container")).to_have_count(0)
    assert page.evaluate("window.hacked") is None


def test_workbench_branches_at_a_clicked_token(lab, default_model):
    page = lab.run(
        LOAD,
        "widgets.Workbench(model, 'The capital of France is', chat=False, temperature=0, max_tokens=8)",
    )
    bench, tokens = page.locator(".llamalab-live"), page.locator(".llamalab-tokens button")
    others = page.locator(".llamalab-alternatives button")
    expect(tokens.nth(2)).to_contain_text("Paris")  # " Paris", ".", " Paris": equal labels must stay apart
    tokens.nth(2).click()
    expect(bench).to_contain_text("After Paris. the model expected")
    tokens.first.click()
    expect(others.first).to_contain_text("46.9%  ·Paris  ← taken")
    others.filter(has_text="·located").click()
    expect(tokens.first).to_contain_text("located")
    expect(tokens).to_have_count(9)
    bench.get_by_role("combobox").select_option(index=0)
    expect(tokens.first).to_contain_text("Paris")


def test_hostile_tokens_the_dials_and_foreground_streaming(lab, default_model):
    page = lab.run(
        LOAD,
        f"bench = widgets.Workbench(model, 'x', max_tokens=0)\nbench.wait()\nnasty = {NASTY!r}\n"
        "for index, token in enumerate(model.tokenizer.encode(nasty)):\n"
        "    bench._reply.add(token, 0.5)\nbench._show(bench._reply)\nbench",
        "widgets.SamplingDials(model, 'Once upon a')",
        "for token in widgets.live(model.stream('The capital of France is', temperature=0, max_tokens=2)):\n"
        "    pass",
    )
    expect(page.locator(".jp-OutputArea").last).to_contain_text("Paris.2 tokens")
    tokens = page.locator(".llamalab-tokens button")
    expect(tokens.first).to_be_visible()
    assert "".join(tokens.all_text_contents()).replace("\u2060", "") == NASTY
    assert page.evaluate("window.hacked") is None
    dials = page.locator(".llamalab-live").last
    dials.get_by_label("top-k").press("ArrowRight")
    expect(dials).to_contain_text("1 of 49,152 tokens")
    dials.get_by_label("prompt").fill("The capital of France is")
    dials.get_by_role("button", name="Read").click()
    expect(dials.locator(".stage")).to_contain_text("·Paris100.0%")
