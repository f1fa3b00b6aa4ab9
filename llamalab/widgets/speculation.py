"""A reply written with a draft, pass by pass: what was accepted, what was rejected, and what came instead."""

from typing import Any, cast

from llamalab._errors import whole_number
from llamalab.generation.text import Result, every_choice
from llamalab.model.model import Model
from llamalab.plots.tokens import percent, token_label
from llamalab.widgets.moving import Slider
from llamalab.widgets.prompted import PromptedFigure


class DraftViewer(PromptedFigure):
    """Speculative decoding, as text coloured by the fate of each guess, in a race with plain decoding."""

    script = "speculation.js"

    def __init__(
        self,
        model: Model,
        prompt: Any,
        *,
        draft: str | Model = "lookup",
        draft_tokens: int = 4,
        **settings: Any,
    ) -> None:
        first = whole_number("draft_tokens", draft_tokens, 1)
        self._draft = draft
        self._guesses = Slider("guesses", sorted({1, 2, 4, 8, first}), first, runs="ahead")
        self._passes = Slider("passes", [0], runs="browser", play=4)
        super().__init__(model, prompt, settings, self._guesses, self._passes)

    def _data(self) -> dict[str, Any]:
        stream = self._model.stream(
            self._prompt(), draft=self._draft, draft_tokens=self._guesses.value, **self._settings
        )
        choices = every_choice(stream)
        result = cast(Result, stream.result)
        tokenizer = self._model.tokenizer
        tokens: list[dict[str, Any]] = []
        passes, is_open = 0, False
        for index, token in enumerate(choices):
            kind = "accepted" if token.drafted else "corrected" if token.rejected else "own"
            passes += not is_open
            is_open = token.drafted  # a pass ends with the one token that the model chose by itself
            label = token_label(tokenizer, token.id)
            text = token.text if index < len(result.ids) else label  # a stop token has no text
            tokens.append(
                {
                    "text": text, "label": label, "kind": kind,
                    "pass": passes, "probability": percent(token.probability),
                    "rejected": [token_label(tokenizer, guess) for guess in token.rejected],
                }
            )  # fmt: skip
        self._passes.options, self._passes.value = range(len(tokens) + 1), len(tokens)
        caption = (
            f"{len(result.ids)} token{'s' * (len(result.ids) != 1)} in {passes} pass{'es' * (passes != 1)}. "
            f"{result.accepted} of {result.drafted} guesses were accepted."
        )
        if len(choices) > len(result.ids):
            caption += " The last pass chose the stop token, which ends the reply."
        return {"tokens": tokens, "caption": caption}
