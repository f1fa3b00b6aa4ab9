"""How likely a model finds each token of a text, given the tokens before it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab.backends.operations import Value
from llamalab.files.blocks import Array
from llamalab.model.checks import checked_piece
from llamalab.model.engine import Engine
from llamalab.text.prompts import continuing_ids, is_chat, prompt_ids
from llamalab.text.tokenizer import Tokenizer, checked_ids


class Predictions:
    """A model's logits for a text, handed out some rows at a time. They stay in the backend's memory.

    Only one pass's logits are held at a time. Those of 4,096 tokens could take 4 GB.
    """

    def __init__(self, engine: Engine, ids: np.ndarray, is_alone: bool) -> None:
        self.engine, self.is_alone = engine, is_alone
        self.passes = engine.passes([checked_piece(engine, ids, None)])
        self.waiting: Value = ()  # the rows that have been computed, and not yet taken

    def ready(self) -> int:
        """How many rows can be taken now. If there are none, this runs the next pass."""
        if not len(self.waiting):
            self.waiting = ()  # an empty view would keep the last pass's memory
            group, _ = next(self.passes)
            logits = self.engine.run(group, last_only=False)
            # Another model's pass may come before these rows are used, and could overwrite them.
            self.waiting = logits if self.is_alone else self.engine.backend.keep(logits)
        return len(self.waiting)

    def take(self, rows: int) -> Value:
        taken, self.waiting = self.waiting[:rows], self.waiting[rows:]
        return taken


def predictions(engines: Sequence[Engine], ids: np.ndarray) -> Iterator[tuple[np.ndarray, list[Value]]]:
    """Go through `ids[1:]` in runs. With each run come every engine's logits for its tokens."""
    sources, done = [Predictions(engine, ids, len(engines) == 1) for engine in engines], 1
    while done < len(ids):
        rows = min(len(ids) - done, *(source.ready() for source in sources))
        yield ids[done : done + rows], [source.take(rows) for source in sources]
        done += rows


def log_probs(tokenizer: Callable[[], Tokenizer], engine: Engine, text_or_ids: Any, prefix: Any) -> Array:
    """`tokenizer` is called only for text, so that a file with none can still score ids."""

    def as_ids(prompt: Any) -> np.ndarray:
        needs_tokenizer = isinstance(prompt, str) or is_chat(prompt)
        ids = prompt_ids(tokenizer(), prompt)[0] if needs_tokenizer else prompt
        return checked_ids(ids, engine.config.vocabulary)

    if is_chat(text_or_ids):
        raise LlamalabError(
            f"log_probs scores a text or ids, not {brief(text_or_ids, 40)}. "
            "To score a reply: log_probs(reply, prefix=messages)."
        )
    if prefix is None:
        ids, first = as_ids(text_or_ids), 1
    else:
        if not (first := len(before := as_ids(prefix))):
            raise LlamalabError("The prefix is empty, so nothing predicts the first token. Leave it out.")
        if isinstance(text_or_ids, str):
            text_or_ids = continuing_ids(tokenizer(), text_or_ids, None if is_chat(prefix) else before[-1])
        ids = np.concatenate([before, as_ids(text_or_ids)])
    runs = [
        engine.backend.score(logits, targets).log_probs for targets, (logits,) in predictions([engine], ids)
    ]
    return np.concatenate([np.empty(0), *runs])[first - 1 :].astype(np.float32)
