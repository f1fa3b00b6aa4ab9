"""llama.cpp's K-quant recipes: the type that its `llama-quantize` gives each tensor.

"Q4_K_M" names a mixture, and not a type. Most matrices are Q4_K, and those that suffer most get more bits.
"""

import gguf

from llamalab.files.tensor import BLOCKS
from llamalab.files.writer import FILE_TYPES, type_for
from llamalab.model.config import Config
from llamalab.model.families import family_of
from llamalab.model.weights import Shapes

RECIPES = {
    "q4_k_m": gguf.LlamaFileType.MOSTLY_Q4_K_M,
    "q5_k_m": gguf.LlamaFileType.MOSTLY_Q5_K_M,
    "q6_k": gguf.LlamaFileType.MOSTLY_Q6_K,
}
FORMATS = FILE_TYPES | RECIPES
# A K-quant's block holds 256 weights. Rows of another width get a larger type, whose block holds 32.
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def tensor_types(shapes: Shapes, dtype: str, config: Config | None) -> dict[str, str]:
    """Each tensor's type in one of `FORMATS`. Only a recipe needs the config."""
    if dtype not in RECIPES:
        return {name: type_for(name, shape, dtype) for name, shape in shapes.items()}
    assert config
    wanted = _mixture(shapes, dtype, config)
    return {name: _that_fits(name, shape, wanted[name]) for name, shape in shapes.items()}


def _mixture(shapes: Shapes, recipe: str, config: Config) -> dict[str, str]:
    usual = recipe[:4].upper()
    types = dict.fromkeys(shapes, usual)
    types["output.weight" if "output.weight" in shapes else "token_embd.weight"] = "Q6_K"

    def each_block(*layers: str) -> list[list[str]]:
        """The matrices of these names, block by block. A file's draft blocks count too."""
        blocks = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
        names = ([f"blk.{index}.{layer}.weight" for layer in layers] for index in range(blocks))
        return [found for block in names if (found := [name for name in block if name in shapes])]

    values = each_block("attn_v", "attn_qkv", "attn_qkv_gate")
    if family_of(config).is_70b(config) and usual == "Q4_K":
        # Eight heads share each value, so more bits cost little.
        types |= {name: "Q5_K" for block in values for name in block}
    for blocks in values, each_block("ffn_down", "ffn_down_exps", "ffn_down_shexp"):
        for index, block in enumerate(blocks):
            if _gets_more_bits(index, len(blocks)):
                types |= dict.fromkeys(block, "Q6_K")
    if config.experts and config.experts.total == 8:  # meant for Mixtral, whose attention is a small part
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
