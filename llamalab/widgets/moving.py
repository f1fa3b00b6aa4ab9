"""The base of the figures that run in the browser. Python computes, and a module in js/ draws."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from html import escape
from typing import Any, ClassVar, Literal

import anywidget
import numpy as np
import traitlets
from matplotlib.figure import Figure

from llamalab._errors import LlamalabError, as_path, brief
from llamalab.drawing.style import png
from llamalab.files.disk import atomic
from llamalab.widgets.base import Panel, as_text
from llamalab.widgets.pages import SAVED, SAVING, as_json, linked, packed, page


@dataclass(eq=False)
class Control:
    """Something to set. The script finds its value in `figure.state[name]`, and Python in `.value`.

    `runs` says who answers a change. "browser": the script alone. "python": `_data` is called again, so a
    saved copy cannot offer it. "ahead": the same, but a saved copy carries the data for every option.
    "both": `_data` is called again, and a saved copy draws from what `_saved_data` gave it.
    """

    name: str
    options: Sequence[Any] = ()  # numbers or strings; a range may be of any length
    value: Any = None  # by default the first option
    _: KW_ONLY
    label: str = ""  # by default the name
    labels: Sequence[str] = ()  # one for each option
    runs: Literal["browser", "ahead", "both", "python"] = "python"
    hidden: bool = False
    disabled: bool = False

    def __post_init__(self) -> None:
        self.take(self.options[0] if self.value is None else self.value)

    def take(self, value: Any) -> None:
        value = value.item() if isinstance(value, np.generic) else value  # a range finds an int at once
        if value not in self.options:
            raise LlamalabError(f"{self.label or self.name} cannot be {brief(value)}.")
        self.value = self.options[self.options.index(value)]

    def within_range(self, value: Any) -> Any:
        """The nearest option, if the options are a range. It may have shrunk since `value` was chosen."""
        if isinstance(self.options, range) and isinstance(value, int):
            return min(max(value, self.options[0]), self.options[-1])
        return value

    def include(self, value: float) -> None:
        """Move to a number that was given or typed, and make it one of the options if it is not yet."""
        self.options = sorted({*self.options, value})
        self.take(value)

    def described(self) -> dict[str, Any]:
        """What js/controls.js makes it from."""
        about = vars(self) | {"kind": type(self).__name__, "label": self.label or self.name, "value": None}
        if isinstance(options := self.options, range):
            about["options"] = {"start": options.start, "step": options.step, "length": len(options)}
        return about


@dataclass(eq=False, kw_only=True)
class Slider(Control):
    play: float = 0  # if given, a Play button moves it by this many options a second
    wide: bool = False


class Menu(Control):
    """One of a list."""


class NumberBox(Control):
    """A whole number to type, from a range that is too long for a slider."""


@dataclass(eq=False)
class Button(Control):
    """A click gives other controls the values in `moves`, in that order."""

    options: Sequence[Any] = (None,)
    moves: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Checkbox(Control):
    options: Sequence[Any] = (True, False)


@dataclass(eq=False, kw_only=True)
class TextBox(Control):
    """Text. The button sends it even if it has not changed. So does Enter, with Shift if it has many rows."""

    button: str = "Read"
    placeholder: str = ""
    rows: int = 1

    def __post_init__(self) -> None:
        self.take(self.value or "")

    def take(self, value: Any) -> None:
        self.value = str(value)


@dataclass(eq=False, kw_only=True)
class SearchList(TextBox):
    """A search, which is sent as it is typed, above a list of what it has found.

    Each of `entries` is a label and the moves of other controls that choosing it makes, as for a `Button`.
    A saved copy searches the labels that it was saved with.
    """

    entries: Sequence[tuple[str, dict[str, Any]]] = ()
    status: str = ""  # a line under the list


class Stage(anywidget.AnyWidget):
    """The line to js/figure.js. Both traits are JSON."""

    frame = traitlets.Unicode("{}").tag(sync=True)  # the controls, and the data to draw
    reply = traitlets.Unicode("{}").tag(sync=True)  # the controls' values, and which request this answers

    def __init__(self, script: str) -> None:
        self._esm = linked(script) + "export default { render: (view) => live(view, draw) };\n"
        super().__init__(layout={"width": "100%", "margin": "0"})


class MovingFigure(Panel):
    """A subclass names its `script`, passes its controls here, and writes `_data`."""

    script: ClassVar[str]  # a file in js/ that exports `draw(figure)`

    def __init__(self, *controls: Control) -> None:
        self._controls = {control.name: control for control in controls}
        self._frame, self._photo = self._new_frame(), b""  # an error here goes to the caller
        self._stage, self._replies = Stage(self.script), itertools.count()
        super().__init__(self._stage)
        self._stage.on_msg(self._heard)
        self._answer()

    def _data(self) -> dict[str, Any]:
        """What to draw for the controls' values: JSON's types and NumPy's. A "caption" is shown as text."""
        raise NotImplementedError

    def _saved_data(self) -> dict[str, Any]:
        """`_data` for a saved copy, which must also cover the options of the "both" controls."""
        return self._data()

    def _changed(self, control: Control) -> None:
        """Called before `_data`, for a control that resets others or reads something."""

    def _still(self) -> Figure | str:
        """The snapshot, as a plot or as HTML, for a notebook that is run with no browser to take one."""
        return as_text(escape(self._frame.get("caption", "")))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure as it stands to one HTML file, which needs no Python and no network."""
        if self.comm is None:
            raise LlamalabError("This figure is closed. Run its cell again, and then save it.")
        self.wait()
        with atomic(as_path(path)) as partial:
            partial.write_text(page(self._saved()), encoding="utf-8")

    def _set(self, changes: dict[str, Any], request: str = "") -> None:
        """Move controls, as the browser does. An error is shown, and `wait` raises it."""
        refused = self._error is not None
        with self._showing_errors():
            for name, value in changes.items():
                control = self._controls[name]
                control.take(control.within_range(value))
                self._changed(control)
            if refused or any(self._controls[name].runs != "browser" for name in changes):
                self._frame = self._new_frame()
        self._answer(request)

    def _heard(self, _: Any, message: dict[str, Any], buffers: Sequence[memoryview]) -> None:
        if buffers:  # the browser's picture of the figure, once it has come to rest
            self._photo = bytes(buffers[0])
            self._update_snapshots()
        else:
            self._set(message["changes"], message["request"])

    def _new_frame(self) -> dict[str, Any]:
        return self._data() | {"controls": self._described()}

    def _described(self) -> list[dict[str, Any]]:
        return [control.described() for control in self._controls.values()]

    def _state(self) -> dict[str, Any]:
        return {name: control.value for name, control in self._controls.items()}

    def _restore(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            self._controls[name].value = value

    def _answer(self, request: str = "") -> None:
        frame = {"controls": self._described(), "refused": True} if self._error else self._frame
        with self._stage.hold_sync():
            self._stage.frame = as_json(frame)
            self._stage.reply = as_json(
                {"state": self._state(), "request": request, "count": next(self._replies)}
            )

    def _saved(self) -> str:
        """A frame for each setting of the "ahead" controls. A part that frames share is stored once."""
        ahead = [control for control in self._controls.values() if control.runs == "ahead"]
        state, frames = self._state(), []
        parts: dict[str, int] = {}
        try:
            for values in itertools.product(*(control.options for control in ahead)):
                for control, value in zip(ahead, values, strict=True):
                    control.value = value
                try:
                    frame = self._saved_data() | {"controls": self._described()}
                except LlamalabError as error:
                    frame = {"controls": self._described(), "refused": True, "caption": str(error)}
                frames.append(
                    {key: parts.setdefault(as_json(part), len(parts)) for key, part in frame.items()}
                )
        finally:
            self._restore(state)
            self._frame = self._new_frame()
            self._restore(state)  # `_data` may move a control, such as a slider over a reply's steps
        about = {"script": self.script, "title": type(self).__name__, "state": state}
        return packed(about | {"frames": frames, "parts": list(parts)})

    def _snapshot(self) -> bytes | str:
        still = self._photo or ("" if os.environ.get(SAVING) else self._still())
        return png(still) if isinstance(still, Figure) else still

    def _snapshot_bundle(self) -> dict[str, Any]:
        return super()._snapshot_bundle() | ({SAVED: self._saved()} if os.environ.get(SAVING) else {})
