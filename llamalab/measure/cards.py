"""GPU measurements for the lesson on kernels: those recorded on real cards, and this machine's own."""

import json
from pathlib import Path
from typing import Any

from llamalab._errors import LlamalabError, brief
from llamalab.backends.cuda.availability import is_simulated
from llamalab.model.model import Model

RECORDED = Path(__file__).with_name("recorded")


def gpu_figures(model: Model | None = None) -> list[dict[str, Any]]:
    """One dict for each recorded card. If `model` is on a real GPU, that is measured now, and comes last."""
    if model is not None and not isinstance(model, Model):
        raise LlamalabError(f"Expected a model from llamalab.load, not {brief(model)}.")
    cards = [
        json.loads(path.read_bytes()) | {"model": "Llama 3.2 1B", "recorded": True}
        for path in sorted(RECORDED.glob("*.json"))
    ]
    if model is None or model.backend != "cuda" or is_simulated():
        return cards
    from llamalab.backends.cuda import timing

    placement = model.placement()
    own = {
        "card": placement.memory,
        "command": "measure.gpu_figures(model)",
        "bandwidth": timing.copy_bandwidth(),
        "ladder": timing.ladder_speeds(),
        "replay": timing.replay_speeds(model, min(128, model.config.context - 1)),
        "bus": {"to_gpu": placement.bytes_to_gpu, "from_gpu": placement.bytes_from_gpu},
        "benchmarks": {},
    }
    return [*cards, own | {"model": model.config.name, "recorded": False}]
