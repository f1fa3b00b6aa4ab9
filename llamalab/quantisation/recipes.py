"""llama.cpp's recipes: the type that its `llama-quantize` gives each tensor.

"Q4_K_M" names a mixture, and not a type. Most matrices are Q4_K, and those that suffer most get more bits.
"""

from collections.abc import Mapping
from typing import NamedTuple

import gguf

from llamalab.files.tensor import BLOCKS
from llamalab.files.writer import FILE_TYPES, type_for

K_RECIPES = {
    "q6_k": gguf.LlamaFileType.MOSTLY_Q6_K,
    "q5_k_m": gguf.LlamaFileType.MOSTLY_Q5_K_M,
    "q4_k_m": gguf.LlamaFileType.MOSTLY_Q4_K_M,
}
RECIPES = K_RECIPES | {"q4_0": gguf.LlamaFileType.MOSTLY_Q4_0}
PURE = {"q4_0_pure": gguf.LlamaFileType.MOSTLY_Q4_0}  # every matrix in Q4_0, as by `llama-quantize --pure`
FORMATS = FILE_TYPES | RECIPES | PURE
QUANTISED = ("q8_0", *RECIPES, *PURE)
# A K-quant's block holds 256 weights. Rows of another width get a larger type, whose block holds 32.
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class Traits(NamedTuple):
    """What a recipe asks about a model, beyond the shapes of its tensors."""

    is_70b: bool = False
    experts: int = 0


def tensor_types(shapes: Mapping[str, tuple[int, ...]], dtype: str, traits: Traits) -> dict[str, str]:
    """Each tensor's type in one of `FORMATS`."""
    if dtype not in RECIPES:
        return {name: type_for(name, shape, dtype.removesuffix("_pure")) for name, shape in shapes.items()}
    wanted = _mixture(shapes, dtype, traits)
    return {name: _that_fits(name, shape, wanted[name]) for name, shape in shapes.items()}


def _mixture(shapes: Mapping[str, tuple[int, ...]], recipe: str, traits: Traits) -> dict[str, str]:
    usual = recipe[:4].upper()
    types = dict.fromkeys(shapes, usual)
    types["output.weight" if "output.weight" in shapes else "token_embd.weight"] = "Q6_K"

    def each_block(*layers: str) -> list[list[str]]:
        """The matrices of these names, block by block. A file's draft blocks count too."""
        blocks = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
        names = ([f"blk.{index}.{layer}.weight" for layer in layers] for index in range(blocks))
        return [found for block in names if (found := [name for name in block if name in shapes])]

    values = each_block("attn_v", "attn_qkv", "attn_qkv_gate")
    if traits.is_70b and usual == "Q4_K":
        # Eight heads share each value, so more bits cost little.
        types |= {name: "Q5_K" for block in values for name in block}
    for blocks in values, each_block("ffn_down", "ffn_down_exps", "ffn_down_shexp"):
        for index, block in enumerate(blocks):
            if recipe in K_RECIPES and _gets_more_bits(index, len(blocks)):
                types |= dict.fromkeys(block, "Q6_K")
    if traits.experts == 8:  # meant for Mixtral, whose attention is a small part
        types |= {name: "Q8_0" for block in values + each_block("attn_k") for name in block}
        if usual == "Q4_K":
            types |= {name: "Q5_K" for block in each_block("attn_output") for name in block}
    return types


def _gets_more_bits(index: int, blocks: int) -> bool:
    """The first eighth of the blocks, the last eighth, and every third one between."""
    first, last = blocks // 8, 7 * blocks // 8
    return not first <= index < last or (index - first) % 3 == 2


def _that_fits(name: str, shape: tuple[int, ...], kind: str) -> str:
    if kind in FALLBACKS and shape and shape[-1] % BLOCKS[kind][0]:
        kind = FALLBACKS[kind]
    return type_for(name, shape, kind)
