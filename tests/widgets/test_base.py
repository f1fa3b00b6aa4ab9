import ipywidgets
import pytest
from playwright.sync_api import expect

from llamalab import LlamalabError
from llamalab.widgets.base import VIEW, Panel

EXAMPLE = """
import ipywidgets
from llamalab.widgets.base import Panel

slider, result = ipywidgets.IntSlider(2, min=0, max=3), ipywidgets.HTML()

def update():
    result.value = f"The reciprocal is {1 / slider.value}"

panel = Panel(slider, result)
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
    hidden = ipywidgets.HTML("secret", layout={"display": "none"})
    bundle = Panel(ipywidgets.VBox([ipywidgets.HTML("plain"), hidden]))._repr_mimebundle_()
    assert VIEW in bundle and "plain" in bundle["text/html"] and "secret" not in bundle["text/html"]


def test_live_then_saved_and_opened_without_its_kernel(lab):
    page = lab.run(EXAMPLE)
    expect(page.locator(".llamalab-live")).to_contain_text("The reciprocal is 0.5")
    expect(page.locator(".llamalab-snapshot")).to_be_hidden()
    page.locator(".noUi-handle").press("ArrowLeft")
    expect(page.locator(".llamalab-live")).to_contain_text("The reciprocal is 1.0")
    page.locator(".noUi-handle").press("ArrowLeft")
    expect(page.locator(".llamalab-live [role=alert]")).to_contain_text("ZeroDivisionError")

    lab.command(page, "docmanager:save")
    name = page.evaluate("jupyterapp.shell.currentWidget.context.path")
    lab.close()
    page = lab.open(name)
    expect(page.locator(".llamalab-snapshot").get_by_text("The reciprocal is")).to_be_visible()
    expect(page.get_by_text("model not found")).to_be_attached()
    expect(page.get_by_text("model not found")).to_be_hidden()
