"""Record transformers' perplexities for a tiny model, over windows that each begin with BOS.

python make_windows.py OUT.json

As in llama-perplexity, BOS is put before the text, and then replaces the first token of every window.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CHECKPOINT = Path(__file__).parent / "safetensors" / "llama3-scaled"
TEXT = "The lamp is lit, and the llama reads by it.\nThen it sleeps. " * 12
CONTEXTS = (7, 100, 256)


@torch.no_grad()
def record(out):
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    bos = model.config.bos_token_id
    ids = torch.tensor([[bos, *AutoTokenizer.from_pretrained(CHECKPOINT)(TEXT).input_ids]])
    perplexities = {}
    for context in CONTEXTS:
        windows = [window.clone() for window in ids.split(context, dim=1) if window.shape[1] > 1]
        for window in windows:
            window[0, 0] = bos
        loss = sum(model(window, labels=window).loss * (window.shape[1] - 1) for window in windows)
        perplexities[context] = (loss / sum(window.shape[1] - 1 for window in windows)).exp().item()
    results = dict(text=TEXT, tokens=ids.shape[1], perplexities=perplexities)
    Path(out).write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
