"""What a learner is shown: a note, a verdict, or source code."""

import re
from dataclasses import dataclass
from html import escape

from llamalab.course.exercise import Status

LOOKS = {
    "passed": ("✓", "passes", "#009E73"),
    "unsolved": ("○", "is not solved yet", "#8C8C8C"),
    "failed": ("✗", "is not right yet", "#D55E00"),
}


@dataclass(frozen=True, repr=False)
class Note:
    """A message in a box. Backticks mark code."""

    title: str
    message: str
    _color: str = "#0072B2"

    def __repr__(self) -> str:
        return f"{self.title}\n{self.message}"

    def _repr_html_(self) -> str:
        message = re.sub("`([^`]*)`", r"<code>\1</code>", escape(self.message))
        style = f"border-left:4px solid {self._color};padding:4px 10px;white-space:pre-wrap;line-height:1.5"
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
            f"<b>{escape(self.title)}</b><br>{message}</div>"
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class Verdict(Note):
    """True if the answer passed."""

    status: Status

    def __bool__(self) -> bool:
        return self.status == "passed"


@dataclass(frozen=True, repr=False)
class Source:
    _code: str

    def __repr__(self) -> str:
        return self._code

    def _repr_markdown_(self) -> str:
        return f"```python\n{self._code}```"
