"""From float32 weights to the simple types, whose scales need no search. quantisation/ has the K-quants."""

import gguf
import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab.files.blocks import Array, Bytes

ENCODABLE = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
LARGEST = {"F16": 65519.0, "Q8_0": 65504.0 * 127, "Q4_0": 65504.0 * 8}  # a block's scale is an F16
LARGEST |= {"Q5_0": 65504.0 * 16, "Q5_1": 65504.0, "Q4_1": 65504.0}  # and so is its minimum
LARGEST |= {"Q4_K": 65504.0 * 63, "Q5_K": 65504.0 * 63, "Q6_K": 65504.0 * 127 * 31}


def check_range(name: str, values: Array, kind: str) -> None:
    if kind in LARGEST and not (largest := np.abs(values).max()) <= LARGEST[kind]:
        raise LlamalabError(
            f"{brief(name)} holds {largest:g}, which {kind} cannot store. Convert to bf16 or f32."
        )


def encode(name: str, values: Array, kind: str) -> Bytes:
    """Some rows of the tensor called `name`, as flat bytes of the type `kind`."""
    check_range(name, values, kind)
    if kind not in ENCODABLE:
        raise LlamalabError(f"{brief(name)} cannot be written as {kind}. Choose a dtype, such as f32.")
    encoded = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[kind])
    return encoded.reshape(-1).view(np.uint8)
