"""The architectures that run. Each has one file here, which says all that is particular to it: see family.py.

mixture.py, common.py and lazy.py hold what several of them share.
"""

from collections.abc import Iterable, Mapping

from llamalab._errors import LlamalabError, brief
from llamalab.files.identify import adapter_as_model
from llamalab.files.metadata import Metadata, WatchedKeys
from llamalab.files.reader import GGUFFile
from llamalab.files.tensor import Tensor
from llamalab.model.config import Config, all_but_every, changed_blocks, common_config, refuse_unused_keys
from llamalab.model.families import (
    gemma3,
    gpt2,
    granite,
    llama,
    mistral3,
    mixture,
    phi3,
    qwen2,
    qwen3,
    qwen35,
    qwen35moe,
    smollm3,
)
from llamalab.model.families.family import Family
from llamalab.model.weights import STACKS, Shapes, gguf_name
from llamalab.quantisation.recipes import Traits
from llamalab.rope.spellings import standard_keys
from llamalab.text.tokenizer import Tokenizer

MOST_BLOCKS = 4096

FAMILIES = (
    llama.LLAMA,
    qwen2.QWEN2,
    qwen3.QWEN3,
    phi3.PHI3,
    granite.GRANITE,
    smollm3.SMOLLM3,
    mistral3.MISTRAL3,
    granite.GRANITE_MOE,
    qwen3.QWEN3_MOE,
    gpt2.GPT2,
    gemma3.GEMMA3,
    qwen35.QWEN35,
    qwen35moe.QWEN35_MOE,
)
ARCHITECTURES = {family.architecture: family for family in FAMILIES}


def family_of(config: Config) -> Family:
    return ARCHITECTURES[config.architecture]


def tensor_shapes(config: Config, tied: bool) -> Shapes:
    """Every tensor that the model needs, by its GGUF name: for loading, converting and counting alike.

    A `tied` model uses its embedding table as its output matrix too. Any matrix may also have a bias.
    """
    family, table = family_of(config), (config.vocabulary, config.dim)
    shapes: Shapes = {"token_embd": table}
    for index, block in enumerate(config.by_block):
        shapes |= {
            f"blk.{index}.{name}": shape for name, shape in family.block_tensors(config, block).items()
        }
    shapes |= (
        {"output_norm": (config.dim,)} | family.other_tensors(config) | ({} if tied else {"output": table})
    )
    return {gguf_name(name): shape for name, shape in shapes.items()}


def file_shapes(config: Config, tied: bool, biased: Iterable[str] = ()) -> Shapes:
    """The tensors as llama.cpp expects them in a file: with the family's biases, and its matrices stacked.

    `biased` names more of a block's matrices that have a bias.
    """
    family, shapes = family_of(config), tensor_shapes(config, tied)
    endings = tuple(f".{layer}.weight" for layer in (*family.biased, *biased))
    shapes |= {
        name.removesuffix("weight") + "bias": shape[:1]
        for name, shape in shapes.items()
        if name.endswith(endings)
    }
    stack_of = {part: stack for stack in family.stacks for part in STACKS[stack]}
    stacked: Shapes = {}
    for name, (rows, *rest) in shapes.items():
        whole = ".".join(stack_of.get(word, word) for word in name.split("."))
        rows_above = stacked[whole][0] if whole in stacked else 0
        stacked[whole] = (rows_above + rows, *rest)
    return stacked


def config_from(metadata: Metadata, vocabulary: int, tensors: Mapping[str, Tensor] | None = None) -> Config:
    """From a GGUF file's keys. Of its `tensors`, only the shapes and RoPE's factors are read."""
    tensors = tensors or {}
    _runnable_architecture(metadata)
    watched = WatchedKeys(standard_keys(metadata, tensors).values)
    config = _configured(Metadata(watched, metadata.file), vocabulary, tensors)
    refuse_unused_keys(watched, metadata.file)
    return config


def _configured(metadata: Metadata, vocabulary: int, tensors: Mapping[str, Tensor]) -> Config:
    architecture = _runnable_architecture(metadata)
    keys, family = metadata.under(architecture), ARCHITECTURES[architecture]
    draft_blocks = keys.count("nextn_predict_layers", 0, least=0)
    blocks = keys.count("block_count") - draft_blocks
    if not 0 < blocks <= MOST_BLOCKS:
        raise LlamalabError(f"{keys.label('block_count')} makes {blocks} blocks, not 1 to {MOST_BLOCKS}.")
    config = common_config(metadata, tensors, vocabulary, blocks)
    windowed = all_but_every(keys, "attention.sliding_window_pattern", 0, blocks)
    config = changed_blocks(config, [not flag for flag in windowed], window=0)
    if keys.count("expert_count", 0, least=0):
        if not family.may_have_experts:
            raise _refusal(metadata, f"is a {architecture} model with experts, which is not supported.")
        config = mixture.configure(config, keys, tensors)
    return family.configure(config, keys)


def recipe_traits(config: Config) -> Traits:
    return Traits(family_of(config).is_70b(config), config.experts.total if config.experts else 0)


def read_config(file: GGUFFile) -> Config:
    metadata = Metadata(file.metadata, file.path.name)
    if metadata.get("general.type") == "adapter":
        raise adapter_as_model(metadata.file)
    if not file.tensors:
        reason = "holds no weights, so it cannot run. A vocabulary alone opens with load_tokenizer."
        raise _refusal(metadata, reason)
    if file.big_endian:
        raise _refusal(metadata, "is big-endian, and only little-endian files can run.")
    _runnable_architecture(metadata)
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2 or not embedding.size:
        raise LlamalabError(f"{metadata.file} lacks the matrix token_embd.weight.")
    return config_from(metadata, embedding.shape[0], file.tensors)


def read_tokenizer(metadata: Metadata) -> Tokenizer:
    """The tokenizer in a file of any architecture. One that runs here may supply keys that the file lacks."""
    family = ARCHITECTURES.get(str(metadata.get("general.architecture")))
    return Tokenizer(metadata, family.tokenizer_defaults if family else None)


def _runnable_architecture(metadata: Metadata) -> str:
    if "general.architecture" not in metadata:
        raise _refusal(metadata, "names no architecture (general.architecture), so it cannot run.")
    if (architecture := metadata.text("general.architecture")) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise _refusal(metadata, f"has the architecture {brief(architecture)}. Those that run are {known}.")
    if not metadata.under(architecture).flag("attention.causal", True):
        reason = "is an embedding model (attention.causal is false), which does not generate text."
        raise _refusal(metadata, reason)
    if key := next((key for key in metadata.values if key.startswith("prism.hadamard.")), None):
        reason = f"has weights that need a Hadamard transform ({brief(key)}), which is not supported."
        raise _refusal(metadata, reason)
    return architecture


def _refusal(metadata: Metadata, reason: str) -> LlamalabError:
    return LlamalabError(f"{metadata.file} {reason} You can still look inside it with open_gguf.")
