"""Write a checkpoint in which no size is round and every layer has a bias, with transformers' logits.

python make_odd.py OUT
"""

import sys
from pathlib import Path

import numpy as np
import torch
from make_tiny import random_model, rope, save_tokenizer

SETTINGS = rope(
    "yarn", 1e4, factor=3.0, original_max_position_embeddings=48, beta_fast=8, attention_factor=1.2
)
SETTINGS |= dict(
    hidden_size=45, intermediate_size=77, num_attention_heads=3, num_key_value_heads=1, head_dim=10
)
SETTINGS |= dict(vocab_size=331, attention_bias=True, mlp_bias=True)

if __name__ == "__main__":
    out = Path(sys.argv[1])
    torch.manual_seed(0)
    model = random_model("Llama", SETTINGS)
    ids = torch.randint(331, (1, 300))
    with torch.no_grad():
        np.savez(out / "odd.npz", ids=ids[0].numpy(), logits=model(ids).logits[0, ::5].numpy())
    model.half().save_pretrained(out / "odd", max_shard_size="40KB")
    save_tokenizer(out / "odd")
