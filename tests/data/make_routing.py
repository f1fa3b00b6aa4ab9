"""Write which experts transformers' routers choose in the tiny mixtures, and with what weights.

    python make_routing.py

It makes each model again from its seed in make_families.py. Nothing passes through llamalab.
"""

import json
from pathlib import Path

import numpy as np
import torch
from make_families import CASES, random_model

HERE = Path(__file__).parent
SEED, TOKENS = 100, 12


def routing(name):
    """For each block and token, the chosen experts and their weights."""
    torch.manual_seed(SEED + list(CASES).index(name))
    model = random_model(*CASES[name])
    stored = np.load(HERE / "families" / f"{name}.npz")
    blocks = []

    def record(router, inputs, outputs):
        used = model.config.num_experts_per_tok
        results = [each for each in outputs if each.shape[-1] == used]  # routers differ in their order
        (experts,) = (each for each in results if not each.is_floating_point())
        (weights,) = (each for each in results if each.is_floating_point())
        blocks.append({"experts": experts.tolist(), "weights": weights.double().round(decimals=5).tolist()})

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(record)
    with torch.no_grad():
        logits = model(torch.tensor(stored["ids"][None, :TOKENS]), use_cache=False).logits[0]
    np.testing.assert_allclose(logits, stored["logits"][:TOKENS], atol=1e-4)  # it is the stored model
    assert len(blocks) == model.config.num_hidden_layers
    return blocks


if __name__ == "__main__":
    names = ["granitemoe", "granitemoe-shared", "mixtral", "qwen3moe", "qwen3moe-stacked", "qwen35moe"]
    lines = [f"{json.dumps(name)}: {json.dumps(routing(name), separators=(',', ':'))}" for name in names]
    (HERE / "routing.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
