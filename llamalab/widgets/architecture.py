"""The diagram of a block, in which a click on a step shows its values for a prompt."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from llamalab._errors import LlamalabError, one_of
from llamalab.model.model import Model, Prompt
from llamalab.plots.architecture import checked_block, draw
from llamalab.plots.architecture.graph import Graph
from llamalab.plots.architecture.scene import Scene, tall_scene, wide_scene
from llamalab.plots.inside import prompt_ids
from llamalab.plots.tokens import token_label
from llamalab.widgets.moving import Menu, MovingFigure, Slider, TextBox
from llamalab.widgets.prompted import typed_ids

MOST_TOKENS = 32  # every value of the block goes to the browser
DIGITS = 3  # as many as the read-out has. Rounded numbers take less room in a saved lesson


class ModelDiagram(MovingFigure):
    """`plots.model_diagram`, with the values of each step for `prompt`. It opens at the one named `step`."""

    script = "architecture.js"

    def __init__(self, model: Model, prompt: Prompt, *, block: int = 0, step: str = "out") -> None:
        self._model, self._ids = model, prompt_ids(model, prompt)
        self._graph = Graph(model)
        self._block = Slider("block", range(model.config.blocks), checked_block(model.config, block))
        self._text = TextBox(
            "text", value=prompt if isinstance(prompt, str) else model.tokenizer.decode(self._ids)
        )
        self._text_read = self._text.value
        steps = tuple(_steps(wide_scene(self._graph, block)))
        self._step = Menu("step", steps, one_of("step", step, steps), runs="browser")
        super().__init__(self._text, self._block, self._step)

    def _data(self) -> dict[str, Any]:
        model, block = self._model, self._block.value
        if self._text.value != self._text_read:
            self._ids, self._text_read = typed_ids(model, self._text.value), self._text.value
        if len(self._ids) > MOST_TOKENS:
            raise LlamalabError(
                f"The text has {len(self._ids):,} tokens, and there is room to show {MOST_TOKENS}."
            )
        scenes = wide_scene(self._graph, block), tall_scene(self._graph, block)
        steps = _steps(scenes[0])
        self._step.options = tuple(steps)  # a hybrid's blocks differ
        self._step.take(self._step.value if self._step.value in steps else "out")
        trace = model.trace(self._ids, keep=list(steps.values()))
        return {
            "scenes": [_as_data(scene) for scene in scenes],
            "tokens": [token_label(model.tokenizer, token) for token in self._ids],
            "steps": {
                step: _values(name, trace[name], self._graph.named[name].token_axis)
                for step, name in steps.items()
            },
        }

    def _still(self) -> Figure:
        scene = wide_scene(self._graph, self._block.value)
        return draw(scene, {_steps(scene)[self._step.value]})


def _steps(scene: Scene) -> dict[str, str]:
    """Each value's name in a trace, by its name in the menu."""
    names = (shape.shows for shape in scene.shapes if shape.shows)
    return {
        name.removeprefix(scene.prefix) if name.startswith(scene.prefix) else "in": name for name in names
    }


def _as_data(scene: Scene) -> dict[str, Any]:
    parts: dict[str, Any] = {"shapes": scene.shapes, "arrows": scene.arrows, "labels": scene.labels}
    return vars(scene) | {key: [part._asdict() for part in some] for key, some in parts.items()}


def _values(name: str, array: np.ndarray, token_axis: int) -> dict[str, Any]:
    """A row for each token, in which the heads or experts lie end to end."""
    rows = np.moveaxis(array, token_axis, 0).reshape(array.shape[token_axis], -1).astype(np.float64)
    finite = rows[np.isfinite(rows)] if np.isfinite(rows).any() else np.zeros(1)
    return {
        "name": name,
        "shape": array.shape,
        "tokenAxis": token_axis,
        "rows": _rounded(rows),
        "least": finite.min(),
        "most": finite.max(),
        # The size that gets the full colour. A few numbers may be a thousand times the others.
        "darkest": np.quantile(np.abs(finite), 0.99) or np.abs(finite).max() or 1,
    }


def _rounded(numbers: np.ndarray) -> np.ndarray:
    sizes = np.where(np.isfinite(numbers) & (numbers != 0), np.abs(numbers), 1)
    unit = 10 ** (np.floor(np.log10(sizes)) - DIGITS + 1)
    return (np.rint(numbers / np.minimum(unit, 1)) * np.minimum(unit, 1)).astype(np.float32)
