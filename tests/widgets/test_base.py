import ipywidgets
import pytest
from playwright.sync_api import expect

from llamalab import LlamalabError, plots
from llamalab.widgets.base import VIEW, Panel, Picture

EXAMPLE = """
import ipywidgets
from llamalab import plots
from llamalab.widgets.base import Panel, Picture

slider = ipywidgets.IntSlider(2, min=0, max=3)
figure, ax = plots.subplots()
(line,) = ax.plot([0, 1], [0, 1])
picture = Picture(figure)

def update():
    line.set_ydata([0, 1 / slider.value])
    picture.redraw()

panel = Panel(slider, picture)
panel._watch([slider], update)
panel
"""


def test_an_error_shows_as_text_until_the_next_success():
    slider = ipywidgets.IntSlider()
    panel = Panel(slider)

    def update():
        if slider.value == 1:
            raise LlamalabError("<b>no</b>")

    panel._watch([slider], update)
    slider.value = 1
    assert "&lt;b&gt;no" in panel._notice.value and panel._notice.layout.display is None
    with pytest.raises(LlamalabError, match="no"):
        panel.wait()
    slider.value = 2
    panel.wait()
    assert panel._notice.layout.display == "none"


def test_the_snapshot_holds_what_is_visible():
    figure, _ = plots.subplots()
    assert {VIEW, "image/png"} <= Panel(ipywidgets.IntSlider(), Picture(figure))._repr_mimebundle_().keys()
    hidden = ipywidgets.HTML("secret", layout={"display": "none"})
    panel = Panel(ipywidgets.VBox([ipywidgets.HTML("plain"), hidden]), Picture(figure))
    html = panel._repr_mimebundle_()["text/html"]
    assert "plain" in html and "<img" in html and "secret" not in html


def test_live_then_saved_and_opened_without_its_kernel(lab):
    page = lab.run(EXAMPLE)
    picture = page.locator(".llamalab-live img")
    before = picture.get_attribute("src")
    expect(page.locator(".llamalab-snapshot")).to_be_hidden()
    page.locator(".noUi-handle").press("ArrowLeft")
    expect(picture).not_to_have_attribute("src", before)
    page.locator(".noUi-handle").press("ArrowLeft")
    expect(page.locator(".llamalab-live [role=alert]")).to_contain_text("ZeroDivisionError")

    lab.command(page, "docmanager:save")
    name = page.evaluate("jupyterapp.shell.currentWidget.context.path")
    lab.close()
    page = lab.open(name)
    expect(page.locator(".llamalab-snapshot img")).to_be_visible()
    expect(page.get_by_text("model not found")).to_be_attached()
    expect(page.get_by_text("model not found")).to_be_hidden()
