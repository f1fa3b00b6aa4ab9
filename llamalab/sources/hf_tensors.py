"""From a checkpoint's tensors to a GGUF file's: rename them, arrange the experts, transform, and check."""

import re
from collections import defaultdict
from pathlib import Path

from llamalab._errors import LlamalabError, brief
from llamalab.model.config import Config
from llamalab.model.families import file_shapes
from llamalab.model.families.family import Naming
from llamalab.model.families.lazy import LazyTensor, stacked
from llamalab.model.weights import Shapes, gguf_name, with_biases
from llamalab.sources.hf_config import HFConfig

Tensors = dict[str, LazyTensor]

# The other networks that a checkpoint may hold: for images, and for drafting tokens (multi-token prediction).
OTHER_NETWORKS = {
    "visual", "vision_tower", "vision_model", "multi_modal_projector", "connector", "image_newline", "mtp",
}  # fmt: skip
# What transformers puts before the text model's own names. It varies with the class and the version.
PREFIX = re.compile(r"^((model|transformer|language_model|text_model)\.)*")
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d{1,9}(?=\.)")


def is_part_of_text_model(key: str, hf: HFConfig) -> bool:
    network = PREFIX.sub("", key).partition(".")[0]
    return network not in OTHER_NETWORKS and not key.endswith(hf.model_type.naming.buffers)


def gguf_tensors(stored: Tensors, hf: HFConfig, config: Config, folder: Path) -> Tensors:
    """They are checked against the family's own list, so that whatever converts also loads."""
    tensors = _renamed(stored, hf.model_type.naming, folder)
    if hf.tied and "token_embd.weight" not in tensors and "output.weight" in tensors:
        tensors["token_embd.weight"] = tensors.pop("output.weight")  # safetensors keeps either of a tied pair
    wanted = file_shapes(config, tied=hf.may_lack_output and "output.weight" not in tensors)
    tensors = with_gate_and_up_apart(tensors, wanted, folder)
    for name, tensor in tensors.items():
        tensors[name] = hf.model_type.transform(layer_of(name), tensor, config, hf.settings)
    _check_shapes(tensors, wanted, folder)
    return {name: tensors[name] for name in [*wanted, *tensors]}  # in the order in which they are used


def _renamed(stored: Tensors, naming: Naming, folder: Path) -> Tensors:
    """By their GGUF names. Experts that are stored one by one are stacked."""
    by_name: dict[str, dict[int | None, LazyTensor]] = defaultdict(dict)  # and then by the expert's number
    for key, tensor in stored.items():
        found = EXPERT_NUMBER.search(key)
        expert = int(found[0]) if found else None
        name = name_in_gguf(EXPERT_NUMBER.sub("*", PREFIX.sub("", key)), naming)
        if name is None or not tensor.shape or expert in by_name[name]:
            raise LlamalabError(f"{folder} has the tensor {brief(key)}, for which this model has no use.")
        by_name[name][expert] = tensor

    tensors = {}
    for name, parts in by_name.items():
        if parts.keys() == {None}:
            tensors[name] = parts[None]
        elif parts.keys() == set(range(len(parts))) and len({part.shape for part in parts.values()}) == 1:
            tensors[name] = stacked([parts[expert] for expert in range(len(parts))])
        else:
            raise LlamalabError(
                f"Some of the experts for {name} in {folder} are missing or of another shape. "
                "Is a shard missing?"
            )
    return tensors


def layer_of(name: str) -> str:
    """Such as "attn_q", for "blk.3.attn_q.weight"."""
    return name.split(".")[2 if name.startswith("blk.") else 0]


def name_in_gguf(key: str, naming: Naming) -> str | None:
    names, block = naming.outside_blocks, ""
    if in_block := re.fullmatch(rf"{naming.blocks}\.(\d+)\.(.+)", key):
        names, block, key = naming.in_block, f"blk.{in_block[1]}.", in_block[2]
    if key in names:  # a parameter that is not a layer's weight or bias
        return gguf_name(block + names[key])
    layer, _, part = key.rpartition(".")
    if layer in names and part in ("weight", "bias"):
        return f"{block}{names[layer]}.{part}"
    return None


def with_gate_and_up_apart(tensors: Tensors, wanted: Shapes, folder: Path) -> Tensors:
    """A checkpoint may hold an expert's gate and up in one matrix. llama.cpp needs two for most families."""
    result = dict(tensors)
    for name, both in tensors.items():
        if ".ffn_gate_up_" not in name:
            continue
        gate, up, down = (name.replace("gate_up", part) for part in ("gate", "up", "down"))
        if gate in tensors or up in tensors:
            raise LlamalabError(f"{folder} has the tensors for {gate} twice: both joined and apart.")
        if _are_transposed(both, tensors.get(down), wanted.get(down)):
            both, result[down] = both.transposed(), tensors[down].transposed()
        del result[name]
        result[gate], result[up] = both.halves()
    return result


def _are_transposed(gate_up: LazyTensor, down: LazyTensor | None, down_shape: tuple[int, ...] | None) -> bool:
    """transformers 4 stored Qwen3-VL's experts as (inputs, outputs). The two are never both square."""
    if down is None or down_shape is None or len(down_shape) != 3:
        return False
    experts, dim, ffn_dim = down_shape
    return gate_up.shape == (experts, dim, 2 * ffn_dim) and down.shape == (experts, ffn_dim, dim)


def _check_shapes(tensors: Tensors, wanted: Shapes, folder: Path) -> None:
    if missing := [name for name in wanted if name not in tensors]:
        raise LlamalabError(
            f"{folder} lacks the tensor for {missing[0]}. "
            "Is a shard missing, or is config.json another model's?"
        )
    allowed = with_biases(wanted)
    for name, tensor in tensors.items():
        if tensor.shape != allowed.get(name):
            implied = allowed.get(name, "no such tensor")
            raise LlamalabError(f"{name} in {folder} is {tensor.shape}, but config.json implies {implied}.")
