"""Two ways to steer a reply, to play with: a mask on the logits, and a vector in the residual stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, brief, number
from llamalab.backends.adjustments import Adjustment, token_set
from llamalab.backends.reference import softmax
from llamalab.files.blocks import Array
from llamalab.generation.choosing import LogitsProcessor
from llamalab.generation.request import checked_penalty
from llamalab.generation.text import every_choice
from llamalab.model.model import Model, checked_model
from llamalab.plots.tokens import percent, token_label
from llamalab.widgets.moving import Slider
from llamalab.widgets.prompted import PromptedFigure

BARS = 8


class TokenMask(PromptedFigure):
    """Each step of a reply: what the model wanted, and what a logits processor let it have."""

    script = "token_mask.js"

    def __init__(self, model: Model, prompt: Any, logits_processor: LogitsProcessor, **settings: Any) -> None:
        if not callable(logits_processor) or isinstance(logits_processor, type):
            raise LlamalabError(
                f"logits_processor must be a function (ids, logits) -> logits, not {brief(logits_processor)}."
            )
        self._processor = logits_processor
        self._step = Slider("step", [1], runs="browser", play=2, wide=True)
        super().__init__(model, prompt, settings, self._step)

    def _data(self) -> dict[str, Any]:
        seen: list[Array] = []  # the logits before the processor and after it, in turn

        def watch(_: list[int], logits: Array) -> Array:
            seen.append(logits.copy())
            return logits

        def penalise(ids: list[int], logits: Array) -> Array:
            penalty = checked_penalty(self._settings["repetition_penalty"])
            return Adjustment(penalty, token_set(len(logits), ids)).penalised(logits)

        # The penalty runs as a processor here, so that it comes after the look at the model's own logits.
        processors = [watch, penalise, self._processor, watch]
        settings: dict[str, Any] = {**self._settings, "logits_processor": processors, "repetition_penalty": 1}
        ids = [token.id for token in every_choice(self._model.stream(self._prompt(), **settings))]
        if not ids:
            raise LlamalabError(
                "The reply has no tokens. Leave room for some, in max_tokens and the context."
            )
        self._step.options, self._step.value = range(1, len(ids) + 1), 1
        return {"steps": list(map(self._described_step, ids, seen[::2], seen[1::2]))}

    def _described_step(self, chosen: int, before: Array, after: Array) -> dict[str, Any]:
        tokenizer, own, left, allowed = (
            self._model.tokenizer,
            softmax(before),
            softmax(after),
            after > -np.inf,
        )
        wanted, possible = np.argsort(-own)[:BARS].tolist(), np.argsort(-left)[:BARS].tolist()
        ranked = [chosen, *wanted[: BARS // 2 + 1], *filter(allowed.item, possible), *wanted]
        shown = [*dict.fromkeys(ranked)][:BARS]  # the model's favourites, and some that are left
        bars = [
            {
                "label": token_label(tokenizer, token), "own": float(own[token]), "left": float(left[token]),
                "allowed": bool(allowed[token]), "chosen": token == chosen,
                "text": f"the model gave it {percent(own[token])}, and "
                + (f"it now has {percent(left[token])}" if allowed[token] else "it is masked"),
            }
            for token in sorted(shown, key=own.item, reverse=True)
        ]  # fmt: skip
        kept = float(own[allowed].sum())
        caption = (
            f"{allowed.sum():,} of {len(own):,} tokens allowed, with {percent(kept)} of the probability."
        )
        return {"label": token_label(tokenizer, chosen), "kept": kept, "bars": bars, "caption": caption}


class SteeringSlider(PromptedFigure):
    """A reply, with `strength * vector` added to the value that the trace calls `at`, for every token."""

    script = "steering.js"

    def __init__(
        self, model: Model, prompt: Any, vector: Any, at: str, *,
        strengths: Sequence[float] = (-2, -1, -0.5, 0, 0.5, 1, 2), **settings: Any,
    ) -> None:  # fmt: skip
        if not isinstance(at, str):
            raise LlamalabError(f'at must be a name in the trace, such as "blk.0.out", not {brief(at)}.')
        self._at, self._vector = at, _checked_vector(vector, checked_model(model), at)
        if not isinstance(strengths, list | tuple | range | np.ndarray) or not np.size(
            np.array(strengths, object)
        ):
            raise LlamalabError(f"strengths must be a list of numbers, not {brief(strengths)}.")
        options = sorted({0.0, *(number("Each strength", strength) for strength in strengths)})
        self._strength = Slider(
            "strength", options, min(options, key=lambda s: abs(s - 1)), runs="ahead", wide=True
        )
        self._written: dict[float, list[dict[str, Any]]] = {}  # by strength, for the present prompt
        super().__init__(model, prompt, settings, self._strength)

    def _changed(self, control: Any) -> None:
        if control is self._box:
            self._written.clear()

    def _data(self) -> dict[str, Any]:
        plain, steered = self._reply(0.0), self._reply(self._strength.value)
        if plain and steered:
            own, other = (np.mean([token["loss"] for token in reply]) for reply in (plain, steered))
            caption = (
                f"The unsteered model gives its own reply a loss of {own:.2f}, "
                f"and the steered reply a loss of {other:.2f}."
            )
        else:
            caption = "An empty reply has no loss, so there is nothing to compare."
        return {"plain": plain, "steered": steered, "strength": self._strength.value, "caption": caption}

    def _reply(self, strength: float) -> list[dict[str, Any]]:
        if strength not in self._written:
            model, prompt, push = self._model, self._prompt(), strength * self._vector
            tokens = list(model.with_edits({self._at: lambda x: x + push}).stream(prompt, **self._settings))
            own = model.log_probs([token.id for token in tokens], prefix=prompt).tolist() if tokens else []
            self._written[strength] = [
                {
                    "text": token.text, "loss": -log,
                    "pushed": max(0.0, 1 - float(np.exp(log)) / max(token.probability, 1e-30)),
                    "about": f"{token_label(model.tokenizer, token.id)}: {percent(token.probability)} "
                    f"with the vector, {percent(np.exp(log))} without",
                }
                for token, log in zip(tokens, own, strict=True)
            ]  # fmt: skip
        return self._written[strength]


def _checked_vector(vector: Any, model: Model, at: str) -> np.ndarray:
    shapes = {value.shape[1:] for value in model.trace([0], keep=at).values()}
    if not isinstance(vector, np.ndarray) or vector.dtype.kind not in "fiu" or not np.isfinite(vector).all():
        raise LlamalabError(f"vector must be a NumPy array of finite numbers, not {brief(vector)}.")
    if wrong := shapes - {vector.shape}:
        raise LlamalabError(f"A token's {at} has the shape {min(wrong)}, and the vector has {vector.shape}.")
    return vector.copy()
