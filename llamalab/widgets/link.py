"""An invisible part of every panel, which connects it to js/panel.js."""

from typing import Any

import anywidget
import traitlets

from llamalab.widgets.pages import SCRIPTS

SCRIPT = (SCRIPTS / "panel.js").read_text(encoding="utf-8") + "export default { render };\n"
# The script sets aria-busy. The delay keeps a quick answer from making the panel flicker.
WAITING_STYLES = """
.llamalab-live { position: relative }
.llamalab-live:has(> [aria-busy=true]) .widget-html { opacity: 0.4; transition: opacity 0s 0.4s }
.llamalab-live::after {
  content: "Waiting for Python…"; visibility: hidden; position: absolute; top: 0; right: 0; padding: 2px 8px;
  background: var(--jp-layout-color2); color: var(--jp-ui-font-color0); pointer-events: none
}
.llamalab-live:has(> [aria-busy=true])::after { visibility: visible; transition: visibility 0s 0.4s }
"""


class BrowserLink(anywidget.AnyWidget):
    panel = traitlets.Unicode().tag(sync=True)  # the panel's model id, which its snapshot has as a class
    snapshot = traitlets.Unicode().tag(sync=True)  # the newest snapshot's MIME bundle, as JSON

    def __init__(self) -> None:
        self._esm = SCRIPT
        super().__init__(layout={"display": "none"})
        self.on_msg(self._echo)

    def _echo(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        self.send(message)
