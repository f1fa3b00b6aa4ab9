"""The chat with its lid off: sampling controls, each token's alternatives, and branches."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import ipywidgets
import numpy as np

from llamalab._errors import LlamalabError, brief, whole_number
from llamalab.model.model import Model
from llamalab.plots.tokens import percent, token_label
from llamalab.widgets.base import as_text, row
from llamalab.widgets.chat import Chat, button, checked_model
from llamalab.widgets.reply import Reply
from llamalab.widgets.sampling import sampler_sliders
from llamalab.widgets.token_text import colored, legend, plain, shade

ALTERNATIVES = 10
BUTTON = (
    "width:auto;height:24px;line-height:24px;padding:0;font-size:14px;white-space:pre;box-shadow:none;"
    "color:inherit;border-radius:0"
)
CHOSEN = "outline:2px solid #0A84D0;outline-offset:-2px"


class Choices(ipywidgets.VBox):
    """Many clickable pieces of text. HTML hears no clicks, and a Button for each is slow to make."""

    def __init__(self, name: str, style: str) -> None:
        self.buttons = ipywidgets.ToggleButtons(options=[], layout={"width": "auto", "margin": "2px 10px"})
        self._sheet, self._style = ipywidgets.HTML(layout={"display": "none"}), style
        self._offering = False
        super().__init__([self.buttons, self._sheet])
        self.add_class(name).add_class(f"llamalab-choices-{self.model_id}")

    def offer(self, labels: list[str], tooltips: list[str]) -> None:
        seen: Counter[str] = Counter()
        unique = []
        for label in labels:  # ToggleButtons tells its options apart by label, so add invisible characters
            unique.append(label + "\u2060" * seen[label])
            seen[label] += 1
        self._offering = True  # new options select the first of them, and that is no click
        with self.buttons.hold_sync():
            self.buttons.options, self.buttons.tooltips = unique, tooltips
            self.buttons.index = None
        self._offering = False

    def on_pick(self, action: Callable[[int], None]) -> None:
        def changed(change: Any) -> None:
            if not self._offering and change.new is not None:
                action(change.new)

        self.buttons.observe(changed, "index")

    def paint(self, styles: list[str]) -> None:
        root = f".llamalab-choices-{self.model_id} .widget-toggle-buttons"
        rules = [f"{root}>div{{display:flow-root;width:100%}}", f"{root} button{{{BUTTON};{self._style}}}"]
        rules += [f"{root} button:nth-child({at}){{{style}}}" for at, style in enumerate(styles, 1)]
        rules += [f"{root} button:hover,{root} button:focus-visible{{{CHOSEN}}}", f"{root} i{{display:none}}"]
        self._sheet.value = f"<style>{''.join(rules)}</style>"


class Workbench(Chat):
    """Click a token of the reply to see what else might have come, and click one of those to go that way.

    `chat=False` continues the prompt as plain text. `settings` are where the sampling controls start.
    """

    def __init__(self, model: Model, prompt: str = "", *, chat: bool = True, **settings: Any) -> None:
        self._chat_at_first = bool(chat and checked_model(model).tokenizer.chat_template)
        self._replies: list[Reply] = []
        self._selected, self._offered = 0, list[int]()
        super().__init__(model, "", **settings)
        self._again_button.on_click(self._guarded(self._again))
        self._tokens.on_pick(self._on_token)
        self._others.on_pick(self._on_alternative)
        self._history.observe(self._on_history, "value")
        self._show(None)
        if prompt != "":
            self.ask(prompt)

    def branch(self, index: int, token_id: int) -> None:
        """Keep the reply's first `index` tokens, take `token_id` next, and let the model go on from there."""
        with self._turn:
            self._halt()
            length = len(self._reply.tokens) if self._reply else 0
            if not self._reply or whole_number("index", index) > length:
                raise LlamalabError(f"The reply has {length} tokens, so it cannot branch at {brief(index)}.")
            if whole_number("token_id", token_id) >= self._model.config.vocabulary:
                raise LlamalabError(f"Token id {token_id} is outside the vocabulary.")
            reply = self._reply.up_to(index)
            if token_id in self._model.tokenizer.stop_ids:
                reply.ending = "stop_token"
                self._show(reply)
            else:
                reply.add(int(token_id), float(reply.probabilities(index, self._cache)[token_id]))
                self._start(reply)

    def _arranged(self, controls: Any) -> list[Any]:
        given = {"temperature": 0.7, "max_tokens": 128} | self._given
        self._sliders = sampler_sliders(given)
        small = {"style": {"description_width": "90px"}, "layout": {"width": "175px"}}
        seed = "" if given.get("seed") is None else str(given["seed"])
        self._seed = ipywidgets.Text(seed, description="seed", placeholder="random", **small)
        self._length = ipywidgets.IntText(given["max_tokens"], description="max tokens", **small)
        self._as_chat = ipywidgets.Checkbox(
            self._chat_at_first, description="chat (off: continue my text)", layout={"width": "340px"},
            disabled=not self._model.tokenizer.chat_template,
        )  # fmt: skip
        self._again_button = button(
            "Again", tooltip="Write this reply again, with the settings as they are now"
        )
        controls.children = [*controls.children[:-1], self._again_button, controls.children[-1]]
        self._history = ipywidgets.Dropdown(description="replies", layout={"width": "98%"})
        self._tokens = Choices("llamalab-tokens", "float:left;margin:0;min-width:4px")
        self._others = Choices(
            "llamalab-alternatives",
            "display:block;width:100%;max-width:460px;margin:1px 0;padding:0 6px;text-align:left;"
            "font-family:monospace",
        )
        self._caption = ipywidgets.HTML()
        return [
            row(*self._sliders.values()), row(self._seed, self._length, self._as_chat), controls,
            self._earlier, self._written, self._tokens, self._status, ipywidgets.HTML(legend()),
            self._caption, self._others, self._history,
        ]  # fmt: skip

    def _is_chat(self) -> bool:
        return bool(self._as_chat.value)

    def _settings(self) -> dict[str, Any]:
        seed = self._seed.value.strip()
        chosen = {"seed": int(seed) if seed.isdecimal() else seed or None, "max_tokens": self._length.value}
        return chosen | {name: slider.value for name, slider in self._sliders.items()}

    def _html(self, reply: Reply) -> str:
        return colored(reply.tokens) + ("" if reply.ending else "▌")

    def _again(self) -> None:
        with self._turn:
            self._halt()
            if self._reply:
                self._start(self._reply.up_to(0))

    def _show(self, reply: Reply | None) -> None:
        finished = bool(reply and reply.ending)
        self._reply = reply
        if reply and finished:
            labels = [token.text.replace("\n", "↵") for token in reply.tokens]
            tooltips = [percent(token.probability) for token in reply.tokens]
            if reply.ending == "stop_token":  # ending was a choice too, and has its alternatives
                labels, tooltips = [*labels, " ■ "], [*tooltips, "the end of the reply"]
            self._tokens.offer(labels, tooltips)
            self._paint(reply, None)
        if finished or not reply:
            self._remember(reply)
        self._caption.value = as_text("Click a token to see what else might have come.") if finished else ""
        shown = {self._written: not finished, self._tokens: finished, self._others: False}
        for part, visible in (shown | {self._history: len(self._replies) > finished}).items():
            part.layout.display = None if visible else "none"
        self._again_button.disabled, self._history.disabled = not reply, bool(reply) and not finished
        super()._show(reply)

    def _remember(self, reply: Reply | None) -> None:
        """No reply is ever lost: a branch, another try and an earlier turn all stay in the list."""
        if reply and reply not in self._replies:
            self._replies.append(reply)
        self._history.unobserve(self._on_history, "value")
        with self._history.hold_sync():
            self._history.options = [
                (f"{number}. {' '.join(each.text.split())[:100]}", each)
                for number, each in enumerate(self._replies, 1)
            ]
            self._history.value = reply
        self._history.observe(self._on_history, "value")

    def _on_history(self, _: Any) -> None:
        with self._turn, self._showing_errors():
            reply = self._history.value
            self._halt()
            self._show(reply)

    def _paint(self, reply: Reply, selected: int | None) -> None:
        styles = [f"background:{shade(token.probability)}" for token in reply.tokens] + ["background:none"]
        for index, token in enumerate(reply.tokens):
            styles[index + 1] += ";clear:left" * token.text.endswith("\n")
            styles[index] += f";{CHOSEN}" * (index == selected)
        self._tokens.paint(styles)

    def _on_token(self, index: int) -> None:
        with self._turn, self._showing_errors():
            if self._reply and self._reply.ending:
                self._show_alternatives(self._reply, index)

    def _show_alternatives(self, reply: Reply, index: int) -> None:
        probabilities = reply.probabilities(index, self._cache)
        taken = [token.id for token in reply.tokens[index : index + 1]]
        best = np.argsort(-probabilities, kind="stable")[:ALTERNATIVES].tolist()
        self._selected, self._offered = index, list(dict.fromkeys(best + taken))
        labels, bars = [], []
        for token in self._offered:
            name, share = token_label(self._model.tokenizer, token), float(probabilities[token])
            labels.append(f"{percent(share):>6}  {name}{'  ← taken' * (token in taken)}")
            bars.append(f"background:linear-gradient(90deg,#56B4E966 {share:.1%},#80808018 {share:.1%})")
        self._others.offer(labels, [f"token {token}" for token in self._offered])
        self._others.paint(bars)
        self._paint(reply, index)
        before = "".join(token.text for token in reply.tokens[:index]).replace("\n", "↵")
        where = f"After <b>{'…' * (len(before) > 40)}{plain(before[-40:])}</b>" if index else "At the start"
        self._caption.value = as_text(f"{where} the model expected these. Click one to go that way.")
        self._others.layout.display = None

    def _on_alternative(self, index: int) -> None:
        with self._showing_errors():
            self.branch(self._selected, self._offered[index])

    def _snapshot(self) -> str:
        return f"{self._earlier.value}{self._written.value}{self._status.value}{legend()}"
