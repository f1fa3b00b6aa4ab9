"""What the model expects next, as bars."""

from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from llamalab._display import printable
from llamalab._errors import LlamalabError, brief, whole_number
from llamalab.drawing.style import COLORS, INK, panel, scaled
from llamalab.model.model import Model
from llamalab.text.tokenizer import Tokenizer

FONT = "DejaVu Sans Mono"  # it comes with matplotlib


def as_tokenizer(source: Any) -> Tokenizer:
    """A tokenizer, or a model's."""
    if not isinstance(source, Tokenizer | Model):
        raise LlamalabError(f"Expected a tokenizer, such as model.tokenizer, not {brief(source)}.")
    return source.tokenizer if isinstance(source, Model) else source


def token_label(tokenizer: Tokenizer, token_id: int) -> str:
    """One token, with nothing invisible: a space is a dot, and part of a character is its bytes."""
    data = tokenizer.token_bytes(token_id) if token_id < len(tokenizer) else b""
    text = data.decode("utf-8", "backslashreplace").replace(" ", "·").replace("\n", "↵")
    return printable(text) or f"[{token_id}]"


def percent(probability: float) -> str:
    if 0 < probability < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= probability < 1 - 1e-6 else f"{probability:.1%}"


def next_tokens(
    tokenizer: Tokenizer, probabilities: Any, *, reshaped: Any = None, top: int = 10, ax: Axes | None = None
) -> Figure:
    """The `top` likeliest tokens, and all the others as one bar.

    `reshaped` is the same distribution after temperature or a filter. It is drawn over the model's own.
    """
    tokenizer = as_tokenizer(tokenizer)
    own = _distribution("probabilities", probabilities)
    shown = own if reshaped is None else _distribution("reshaped", reshaped)
    if len(shown) != len(own):
        raise LlamalabError(f"reshaped has {len(shown):,} values, and probabilities has {len(own):,}.")
    order = np.argsort(-own, kind="stable")
    best, rest = np.split(order, [whole_number("top", top, 1)])
    labels = [drawable(token_label(tokenizer, token)) for token in best] + [f"{len(rest):,} others"]
    rows = np.arange(len(best) + bool(len(rest)))
    before, after = (np.append(p[best], p[rest].sum())[rows] for p in (own, shown))

    figure, ax = panel(ax, size=(7.5, 0.9 + 0.24 * (len(rows) + (reshaped is not None))))
    if reshaped is None:
        ax.barh(rows, after, 0.72, color=[COLORS["blue" if row < len(best) else "grey"] for row in rows])
    else:
        ax.barh(rows, before, 0.82, color="#CFCFCF", label="the model's own")
        ax.barh(rows, after, 0.44, color=COLORS["blue"], label="what is drawn from")
        ax.legend(loc="lower left", bbox_to_anchor=(0, 0.98), ncols=2, frameon=False, labelcolor=INK)
    for row, value, end in zip(rows, after, np.maximum(before, after), strict=True):
        text = "cut" if value == 0 and reshaped is not None else percent(value)
        ax.annotate(
            text, (end, row), (4, 0), textcoords="offset points", va="center", fontsize=scaled(9), color=INK
        )
    ax.set_yticks(rows, labels[: len(rows)], fontfamily=FONT, parse_math=False)
    ax.set(xlabel="probability of coming next", ylabel="token", ylim=(len(rows) - 0.4, -0.6))
    ax.set_xlim(0, 1.16 * max(before.max(), after.max()))
    ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(1.001, ax.get_xlim()[1])])
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _distribution(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise LlamalabError(f"{name} must be an array of numbers, not {brief(values)}.") from None
    if array.ndim != 1:
        raise LlamalabError(f"{name} must be one row, such as the last, not of shape {array.shape}.")
    if not (np.all(array >= 0) and abs(array.sum() - 1) < 1e-3):
        raise LlamalabError(f"{name} must sum to 1, with none negative. Logits need a softmax first.")
    return array


def drawable(label: str, limit: int = 20) -> str:
    """Spell out the characters that the font lacks, which would all be drawn as the same box."""
    font = font_manager.get_font(font_manager.findfont(FONT))
    label = "".join(char if font.get_char_index(ord(char)) else ascii(char)[1:-1] for char in label)
    return label if len(label) <= limit else label[: limit - 1] + "…"
