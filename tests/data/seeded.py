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
