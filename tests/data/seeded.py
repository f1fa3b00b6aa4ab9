"""Random weights that depend only on a tensor's name and shape, so that checkpoints need not be stored."""

import zlib

import numpy as np


def seeded_tensor(name, shape):
    # NumPy promises that RandomState's stream never changes.
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if "norm" in name:
        values = 0.7 + 0.3 * noise
    elif name.endswith("A_log"):
        values = 0.5 * noise - 2  # a slow decay, so that old tokens count
    elif len(shape) < 2:
        values = 0.5 * noise
    else:
        values = 1.5 * noise / shape[-1] ** 0.5
    return values.astype(np.float32)


def seeded_adapter(shapes):
    """A LoRA's tensors. Its update is a few times smaller than the weights that it is added to."""
    tensors = {name: seeded_tensor(name, shape) for name, shape in shapes.items()}
    table, output = "base_model.model.model.embed_tokens.lora_embedding_", "base_model.model.lm_head.lora_"
    if f"{table}A" in tensors and f"{output}A.weight" in tensors:  # as ensure_weight_tying leaves them
        tensors[f"{output}A.weight"] = tensors[f"{table}B"].T.copy()
        tensors[f"{output}B.weight"] = tensors[f"{table}A"].T.copy()
    return {name: 0.4 * tensor if ".lora_" in name else tensor for name, tensor in tensors.items()}
