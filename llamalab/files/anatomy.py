"""One quantised block: how to make it, and where each weight lies in it."""

from typing import NamedTuple

import gguf
import numpy as np

from llamalab._errors import LlamalabError
from llamalab.files import packing
from llamalab.files.blocks import DECODERS, Array, Bytes

GROUP = 32  # the weights that share one set of levels
# The parts of each format's block, with their bytes.
PARTS = {
    "Q8_0": {"scale": 2, "codes": 32},
    "Q4_0": {"scale": 2, "codes": 16},
    "Q4_K": {"d": 2, "dmin": 2, "scales and mins": 12, "codes": 128},
}


class Weight(NamedTuple):
    """One weight of a block: its value is `levels[code]`, or for Q8_0 `levels[code + 127]`."""

    code: int
    byte: int  # where the code is
    nibble: str  # "low", "high", or "" for the whole byte
    scale_bytes: list[int]  # every other byte that it depends on
    formula: str
    levels: np.ndarray  # the values that its group can take


def pack(weights: Array, kind: str) -> Bytes:
    """The bytes of one block."""
    with np.errstate(all="ignore"):
        block = (
            _pack_q4_k(weights) if kind == "Q4_K" else gguf.quantize(weights, gguf.GGMLQuantizationType[kind])
        )
        if np.isfinite(weights).all() and np.isfinite(DECODERS[kind](block[None])).all():
            return block
    raise LlamalabError(f"This block holds {np.abs(weights).max():g}, which {kind} cannot store.")


def _steps(values: np.ndarray, step: np.ndarray, most: int) -> Bytes:
    """How many steps reach each value. Where the step is 0, any number would do."""
    return np.round(values / np.where(step == 0, 1, step)).clip(0, most).astype(np.uint8)


def _pack_q4_k(weights: Array) -> Bytes:
    """Each group's levels run from its lowest weight to its highest. llama.cpp searches for a better fit."""
    groups = weights.reshape(8, GROUP)
    depths = -groups.min(axis=1).clip(max=0)
    steps = (groups.max(axis=1) + depths) / 15
    halves = np.array([steps.max() / 63, depths.max() / 63], "<f2")
    scale, minimum = halves.astype(np.float32)
    scales, minimums = _steps(steps, scale, 63), _steps(depths, minimum, 63)
    codes = _steps(groups + minimum * minimums[:, None], scale * scales[:, None], 15)
    six_bits = packing.eight_scales_and_minimums(scales[None], minimums[None])
    stored = np.hstack([halves.view(np.uint8)[None], six_bits])
    return packing.q4_k(stored, codes.reshape(1, -1))[0]


def dissect(block: Bytes, kind: str, index: int) -> Weight:
    """Follow weight `index` into the bytes of its block."""
    data = block.tolist()
    scale, minimum = block[:4].view("<f2").tolist()  # only Q4_K has the second
    if kind == "Q8_0":
        code = int(block.view(np.int8)[2 + index])
        return Weight(code, 2 + index, "", [0, 1], f"{scale:.4g} × {code}", scale * np.arange(-127, 128))
    group = index // GROUP
    byte, high = (
        (2 + index % 16, index // 16) if kind == "Q4_0" else (16 + group // 2 * 32 + index % 32, group % 2)
    )
    code, nibble = data[byte] >> 4 * high & 15, "high" if high else "low"
    if kind == "Q4_0":
        return Weight(code, byte, nibble, [0, 1], f"{scale:.4g} × ({code} − 8)", scale * np.arange(-8, 8))
    places = [4 + group % 4, 8 + group % 4, 12 + group % 4]
    first, second, third = (data[place] for place in places)
    if group < 4:
        step, depth, places = first & 63, second & 63, places[:2]
    else:
        step, depth = third & 15 | first >> 6 << 4, third >> 4 | second >> 6 << 4
    formula = f"({scale:.4g} × {step}) × {code} − ({minimum:.4g} × {depth})"
    levels = scale * step * np.arange(16) - minimum * depth
    return Weight(code, byte, nibble, [0, 1, 2, 3, *places], formula, levels)
