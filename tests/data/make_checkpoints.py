"""Write tiny checkpoints with unusual settings, and record transformers' logits for them and for real ones.

python make_checkpoints.py OUT
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from make_families import gpt2, random_model
from make_tiny import VOCABULARY, rope

PASSAGE = Path(__file__).parents[2] / "llamalab" / "course" / "passage.txt"
SMALL = dict(hidden_size=24, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1)
SMALL |= rope("default", 1e4) | dict(num_hidden_layers=4, tie_word_embeddings=True)
WINDOW = dict(use_sliding_window=True, sliding_window=7)
CASES = {
    "gpt2": ("GPT2", gpt2(24, 2, 2) | dict(n_inner=40)),
    "smollm3": ("SmolLM3", SMALL),
    "smollm3-window": ("SmolLM3", SMALL | WINDOW | dict(no_rope_layer_interval=3)),
    "qwen2-window": ("Qwen2", SMALL | WINDOW | dict(max_window_layers=2)),
}


def tiny(out):
    for name, (family, settings) in CASES.items():
        torch.manual_seed(0)
        model, ids = random_model(family, settings), torch.randint(VOCABULARY, (1, 40))
        logits = model(ids).logits[0, ::5].numpy()
        model.half().save_pretrained(out / name)
        (out / name / "generation_config.json").unlink()
        np.savez(out / f"{name}.npz", ids=ids[0].numpy(), logits=logits)


def real(name, target):
    text = PASSAGE.read_text(encoding="utf-8")
    ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    top = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits[0].topk(4)
    arrays = dict(text=text, ids=ids[0].int(), top_ids=top.indices.int(), top_logits=top.values)
    np.savez_compressed(target, **arrays)


if __name__ == "__main__":
    with torch.no_grad():
        tiny(Path(sys.argv[1]))
        real("openai-community/gpt2", Path(sys.argv[1], "real-gpt2.npz"))
        real("ibm-granite/granite-3.1-1b-a400m-instruct", Path(sys.argv[1], "real-granite.npz"))
