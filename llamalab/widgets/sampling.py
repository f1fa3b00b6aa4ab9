"""The sampler's sliders, and what they do to one distribution."""

from typing import Any

import ipywidgets

from llamalab._errors import LlamalabError, brief
from llamalab.backends.reference import softmax
from llamalab.backends.sampling import Sampler
from llamalab.drawing.style import dress, subplots
from llamalab.generation.choosing import Chooser
from llamalab.generation.request import checked_penalty, logits_processors
from llamalab.model.model import Model, engine_of
from llamalab.plots.tokens import next_tokens
from llamalab.text.prompts import opening_ids
from llamalab.widgets.base import Panel, Picture, as_text, row
from llamalab.widgets.chat import checked_model

RANGES = {  # the least, the most, the step, and the value that changes nothing
    "temperature": (0.0, 2.0, 0.05, 1.0),
    "top_k": (0, 100, 1, 0),
    "top_p": (0.01, 1.0, 0.01, 1.0),
    "min_p": (0.0, 1.0, 0.01, 0.0),
    "repetition_penalty": (1.0, 2.0, 0.05, 1.0),
}
LABELS = {"top_k": "top-k (0: off)", "repetition_penalty": "penalty"}


def sampler_sliders(given: dict[str, Any]) -> dict[str, Any]:
    """A slider for each of the sampler's settings. It stretches to hold a given value.

    The penalty has one only if it is given.
    """
    sliders = {}
    for name, (least, most, step, neutral) in RANGES.items():
        if name == "repetition_penalty" and name not in given:
            continue
        kind, value = ipywidgets.IntSlider if step == 1 else ipywidgets.FloatSlider, given.get(name, neutral)
        sliders[name] = kind(
            value, min=min(least, value), max=max(most, value), step=step,
            description=LABELS.get(name, name.replace("_", "-")),
            style={"description_width": "90px"}, layout={"width": "350px"},
        )  # fmt: skip
    return sliders


class SamplingDials(Panel):
    """The distribution of the token after `prompt`, reshaped by temperature, top-k, top-p and min-p."""

    def __init__(self, model: Model, prompt: str, **settings: Any) -> None:
        self._model = checked_model(model)
        if unknown := settings.keys() - (known := [*RANGES, "logits_processor"]):
            raise LlamalabError(f"There is no setting {min(unknown)!r}. There are: {', '.join(known)}.")
        self._processors = logits_processors(settings.pop("logits_processor", None))
        self._chooser([], **settings)  # a slider would quietly accept a value that is out of range
        if not isinstance(prompt, str):
            raise LlamalabError(f"The prompt must be text, not {brief(prompt)}.")
        self._sliders = sampler_sliders(settings)
        self._prompt = ipywidgets.Text(
            prompt, description="prompt", continuous_update=False,
            style={"description_width": "90px"}, layout={"width": "700px", "max_width": "98%"},
        )  # fmt: skip
        self._scored: str | None = None  # the prompt whose logits are kept
        figure, self._ax = subplots(size=(7.5, 3.8))
        self._picture, self._summary = Picture(figure), ipywidgets.HTML()
        super().__init__(self._prompt, row(*self._sliders.values()), self._picture, self._summary)
        self._watch([self._prompt, *self._sliders.values()], self._update)

    def _chooser(self, ids: list[int], repetition_penalty: float = 1.0, **sampling: Any) -> Chooser:
        backend, penalty = engine_of(self._model).backend, checked_penalty(repetition_penalty)
        return Chooser(backend, ids, Sampler(**sampling), self._processors, None, penalty=penalty)

    def _update(self) -> None:
        prompt, tokenizer = self._prompt.value, self._model.tokenizer
        if is_new := prompt != self._scored:
            if not (ids := opening_ids(tokenizer, prompt)):
                raise LlamalabError("The prompt is empty. Type something for the model to continue.")
            self._scored, self._ids, self._logits = prompt, ids, self._model.logits(ids)[-1].copy()
        logits = self._logits
        chooser = self._chooser(self._ids, **{name: slider.value for name, slider in self._sliders.items()})
        odds = chooser.sampler.odds(chooser.processed(logits))
        own, kept = softmax(logits), odds > 0
        self._ax.clear()
        dress(self._ax)
        next_tokens(tokenizer, own, reshaped=odds / odds.sum(), ax=self._ax)
        self._picture.redraw(layout=is_new)
        self._summary.value = as_text(
            f"<b>{kept.sum():,}</b> of {len(odds):,} tokens can be drawn. "
            f"They hold {own[kept].sum():.1%} of the model's own probability."
        )
