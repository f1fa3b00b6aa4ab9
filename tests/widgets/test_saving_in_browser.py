"""A saved notebook has what was on the screen, and a figure says when it is out of date."""

from playwright.sync_api import expect

from tests.browser import drag
from tests.support import soon
from tests.widgets.test_chat_accidents_in_browser import LOAD, send, tell

NOTEBOOK = "jupyterapp.shell.currentWidget.context"


def panels(page, count):
    """The page's widgets, once each has its script running. They may appear in any order."""
    expect(page.locator(".llamalab-live > [aria-busy]")).to_have_count(count)
    return page.locator(".llamalab-live").all()


def stored_outputs(lab, page):
    """The outputs in the notebook's file, as one text for each cell."""
    path = page.evaluate(f"{NOTEBOOK}.path")
    reply = {}

    def can_read():  # the server gives an error if a save has only half written the file
        reply.update(page.request.get(f"{lab.url}api/contents/{path}?token={lab.token}").json())
        return "content" in reply

    assert soon(can_read), reply
    return [str(cell["outputs"]) for cell in reply["content"]["cells"]]


def save(lab, page):
    lab.command(page, "docmanager:save")
    return stored_outputs(lab, page)


def test_a_chat_is_saved_as_it_stands_after_new_chat_and_after_a_reload(lab):
    page = lab.run(
        LOAD, "widgets.Chat(model, 'about apples', max_tokens=3)", "widgets.TokenChips(model.tokenizer, 'a')"
    )
    chat, chips = panels(page, 2)
    snapshot, chips_snapshot = (page.locator(".llamalab-snapshot").nth(index) for index in (0, 1))
    expect(snapshot).to_contain_text("3 tokens")
    assert "about apples" in save(lab, page)[1]

    chat.get_by_role("button", name="New chat").click()
    expect(snapshot).not_to_contain_text("about apples")
    assert "about apples" not in save(lab, page)[1]

    page.reload()
    panels(page, 2)
    send(chat, "about pears")
    expect(snapshot).to_contain_text("about pears")
    expect(snapshot).to_contain_text("3 tokens")
    chips.locator("textarea").fill("seven c")
    expect(chips_snapshot).to_contain_text("7 characters")
    _, chat_output, chips_output = save(lab, page)
    assert "about pears" in chat_output and "7 characters" in chips_output


def test_keys_in_a_text_box_use_the_text_and_ctrl_s_saves(lab):
    page = lab.run(
        LOAD,
        "widgets.Chat(model, max_tokens=3)",
        "widgets.AttentionHeads(model, 'one')",
        "widgets.ModelDiagram(model, 'one')",
    )
    chat, heads, diagram = panels(page, 3)
    for figure in (heads, diagram):
        for keys, text, last_token in [("Shift+Enter", "1 2 7", "7"), ("Control+Enter", "1 2 9", "9")]:
            figure.get_by_label("text", exact=True).fill(text)
            page.keyboard.press(keys)
            expect(figure.locator(".stage text").get_by_text(last_token, exact=True).first).to_be_attached()
            expect(figure.get_by_label("text", exact=True)).to_have_value(text)

    for box in (chat.get_by_placeholder("Type a prompt"), heads.get_by_label("text", exact=True)):
        word = f"word{len(save(lab, page)[1])}"
        chat.get_by_placeholder("Type a prompt").fill(word)
        page.keyboard.press("Shift+Enter")
        expect(page.locator(".llamalab-snapshot").first).to_contain_text(word)
        box.fill("not sent yet")
        page.keyboard.press("ControlOrMeta+s")
        assert soon(lambda word=word: word in stored_outputs(lab, page)[1])
        expect(box).to_have_value("not sent yet")


def test_a_figure_says_that_it_waits_for_python(lab):
    hold = (
        "encode = model.tokenizer.encode\nmodel.tokenizer.encode = lambda *a, **k: held() or encode(*a, **k)"
    )
    gate = lab.folder / "gate"  # a file, since the kernel may hear nothing while it is held
    held = f"import os, time\ndef held():\n    while os.path.exists({str(gate)!r}): time.sleep(0.05)"
    page = lab.run(
        f"{LOAD}\n{held}\n{hold}",
        "widgets.AttentionHeads(model, 'one')",
        "widgets.TokenChips(model.tokenizer, 'one')",
    )
    heads, chips = panels(page, 2)
    note, result = heads.get_by_text("Waiting for Python"), chips.locator(".widget-html:visible")
    expect(heads.locator(".tile").first).to_be_visible()
    gate.touch()
    try:
        heads.get_by_label("text", exact=True).fill("one two")
        heads.get_by_role("button", name="Read").click()
        expect(note).to_be_visible()
        expect(heads.locator(".stage")).not_to_have_css("opacity", "1")
        chips.locator("textarea").fill("one two")
        expect(result).not_to_have_css("opacity", "1")
    finally:
        gate.unlink()
    expect(note).to_be_hidden()
    expect(heads.locator(".stage")).to_have_css("opacity", "1")
    expect(result).to_contain_text("7 characters")
    expect(result).to_have_css("opacity", "1")


def test_the_dials_snapshot_has_the_theta_that_was_chosen(lab):
    page = lab.run("from llamalab import widgets\ndials = widgets.RopeDials()\ndials")
    live, picture = page.locator(".llamalab-live"), page.locator(".llamalab-snapshot img")
    before = picture.get_attribute("src")
    save(lab, page)
    page.reload()
    drag(live.get_by_label("theta"), 0)
    expect(live.locator(".caption")).to_contain_text("The dials have θ 1,000 and no scaling.")
    expect(picture).not_to_have_attribute("src", before)

    def is_stored():
        return picture.get_attribute("src").partition(",")[2] in save(lab, page)[0]

    assert soon(is_stored)


def test_a_control_character_does_not_stop_the_snapshot(lab):
    page = lab.run(LOAD, "widgets.DraftViewer(model, 'a\\x07b', max_tokens=3)")
    expect(page.locator(".llamalab-snapshot img")).to_be_attached()


def test_a_progress_bar_is_still_there_when_the_notebook_is_reopened(lab):
    code = (
        "from llamalab._display import progress\nwith progress(desc='Scoring', total=6) as bar: bar.update(6)"
    )
    page = lab.run(code)
    expect(page.locator(".jp-OutputArea")).to_contain_text("6/6")
    save(lab, page)
    name = page.evaluate(f"{NOTEBOOK}.path")
    lab.close()
    page = lab.open(name)
    expect(page.locator(".jp-OutputArea")).to_contain_text("6/6")
    expect(page.get_by_text("Error displaying widget")).to_have_count(0)


def test_again_follows_the_chat_box(lab):
    page = lab.run(LOAD, "bench = widgets.Workbench(model, 'Hello', temperature=0, max_tokens=4)\nbench")
    live = page.locator(".llamalab-live")
    expect(live).to_contain_text("4 tokens")
    for length, is_chat in [(5, False), (6, True)]:
        live.get_by_label("chat (off").set_checked(is_chat)
        live.get_by_label("max tokens").fill(str(length))
        live.get_by_role("button", name="Again").click()
        expect(live).to_contain_text(f"{length} tokens · ")
        prompt = [{"role": "user", "content": "Hello"}] if is_chat else "Hello"
        wanted = f"model.generate({prompt!r}, temperature=0, max_tokens={length}).text"
        tell(page, f"bench.wait(); assert bench.text == {wanted}")
