"""Record what forward hooks in transformers give, under the names that a llamalab trace has.

python make_hooks.py OUT.npz
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf

IDS = [5, 9, 2, 7, 3]
MODULES = {
    "attn_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ffn_out": "mlp",
}
arrays = {}


def keep(key, module, inputs, output):
    arrays[key] = output.detach().numpy()


for name in "mistral", "qwen3":
    folder = Path(__file__).parent / "safetensors" / name
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for index, layer in enumerate(model.model.layers):
        for value, module in MODULES.items():
            layer.get_submodule(module).register_forward_hook(partial(keep, f"{name} blk.{index}.{value}"))
    model(torch.tensor([IDS]))
np.savez_compressed(sys.argv[1], **arrays)
