"""A LoRA as Hugging Face's peft library saves it: adapter_config.json and adapter_model.safetensors."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import regex

from llamalab._errors import LlamalabError, about, brief
from llamalab.files.blocks import Array
from llamalab.files.metadata import Metadata
from llamalab.model.adapters import EMBEDDING, OUTPUT, Adapter, other_shape
from llamalab.model.config import Config
from llamalab.model.families import family_of, file_shapes
from llamalab.model.families.family import ModelType
from llamalab.model.families.lazy import LazyTensor, Reordering
from llamalab.model.weights import LowRank
from llamalab.sources.checkpoint import FLOAT_TYPES, open_safetensors
from llamalab.sources.hf_json import read_json
from llamalab.sources.hf_tensors import OTHER_NETWORKS, PREFIX, layer_of, name_in_gguf, with_gate_and_up_apart
from llamalab.sources.paths import ADAPTER_FILES

# The settings that are applied here, that only the tensors' names reflect, or that matter only in training.
# Any other one that is switched on is refused, since peft keeps adding variants of LoRA.
UNDERSTOOD = {
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save", "bias", "fan_in_fan_out", "ensure_weight_tying",
    "base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode",
    "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config",
    "eva_config", "corda_config", "loftq_config",
}  # fmt: skip
VARIANTS = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "activated LoRA"}
# The other ways to start training, such as PiSSA and LoftQ, also change the base model's weights.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
PEFT_DEFAULT = 8  # of both the rank and alpha
FACTOR = re.compile(r"(?P<module>.+)\.lora_((?P<table>embedding_[AB])|[AB]\.weight)")
MERGE_ADVICE = "Merge it with peft's merge_and_unload(), save that model, and load its folder."


@dataclass(frozen=True)
class Factors:
    """The matrix `b @ a`, which a family's transform can rearrange as it does a checkpoint's `LazyTensor`."""

    a: Array  # (rank, inputs)
    b: Array  # (outputs, rank)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), self.a.shape[1]

    def reorder_rows(self, reordering: Reordering) -> "Factors":
        return Factors(self.a, self.b[reordering(np.arange(len(self.b)))])

    def reorder_columns(self, reordering: Reordering) -> "Factors":
        return Factors(self.a[:, reordering(np.arange(self.a.shape[1]))], self.b)

    def transposed(self) -> "Factors":
        """peft stores its factors in the same way even where a checkpoint's matrices are transposed."""
        return self

    def halves(self) -> tuple["Factors", "Factors"]:
        top, bottom = np.array_split(self.b, 2)
        return Factors(self.a, top), Factors(self.a, bottom)

    def map(self, *_: Any) -> NoReturn:
        raise LlamalabError(f"this weight is not a plain matrix. {MERGE_ADVICE}")


def read_peft(folder: Path, config: Config) -> Adapter:
    settings = read_json(folder / ADAPTER_FILES[0])
    _refuse_variants(settings)
    arrays = _read_arrays(folder)
    factors = _factors(arrays, settings, folder)
    trained_in_full = {
        key.replace(".base_layer.", "."): LazyTensor(array.shape, partial(_rows, array))
        for key, array in arrays.items()
        if not FACTOR.fullmatch(key)
    }
    model_type = _model_type(config, [*factors, *trained_in_full])
    updates = {
        name: LowRank(pair.a, pair.b) for name, pair in _as_in_gguf(factors, model_type, config, folder)
    }
    whole = {
        name: tensor.rows(0, tensor.shape[0])
        for name, tensor in _as_in_gguf(trained_in_full, model_type, config, folder)
    }
    # peft trains a copy of each module in modules_to_save, and a copy is tied to nothing.
    copies = [f"{module}.weight" for module in settings.items("modules_to_save", str, default=[])]
    is_table_copied = any(_name(key, model_type) in (EMBEDDING, OUTPUT) for key in copies)
    unties_output = is_table_copied and not settings.flag("ensure_weight_tying", False)
    return Adapter(str(folder), updates, whole, unties_output)


def checked_pair(name: str, a: Array | None, b: Array | None, path: Path) -> tuple[Array, Array]:
    if a is None or b is None:
        lacking = "A" if a is None else "B"
        raise LlamalabError(f"{path} lacks the matrix {lacking} for {brief(name)}. Save the adapter again.")
    if not (a.ndim == b.ndim == 2 and a.size and b.size and len(a) == b.shape[1]):
        raise LlamalabError(
            f"{path} has an A of the shape {a.shape} and a B of {b.shape} for {brief(name)}. Only matrices "
            f"of (rank, inputs) and (outputs, rank) can be applied, so experts cannot. {MERGE_ADVICE}"
        )
    return a, b


def _refuse_variants(settings: Metadata) -> None:
    if (kind := settings.text("peft_type")) != "LORA":
        raise LlamalabError(f"{settings.label('peft_type')} is {brief(kind)}, and only LoRA is supported.")
    for key, value in settings.values.items():
        if value and key not in UNDERSTOOD:
            feature = f"{VARIANTS[key]} ({key})" if key in VARIANTS else brief(key)
            raise LlamalabError(f"{settings.file} uses {feature}, which is not supported. {MERGE_ADVICE}")
    if (start := settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise LlamalabError(
            f"{settings.label('init_lora_weights')} is {brief(start)}, which changes the base model's "
            f"weights too, and that change is not in the adapter. {MERGE_ADVICE}"
        )


def _read_arrays(folder: Path) -> dict[str, Array]:
    """By their names in the base model."""
    path, arrays = folder / ADAPTER_FILES[1], {}
    if not path.exists() and path.with_suffix(".bin").exists():
        raise LlamalabError(
            f"{folder} has only adapter_model.bin, and PyTorch's .bin files are not read. "
            "Load it with peft, and save it again: save_pretrained now writes safetensors."
        )
    with open_safetensors(path) as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            view = file.get_slice(key)
            if view.get_dtype() not in FLOAT_TYPES or not view.get_shape():
                raise LlamalabError(f"{brief(key)} in {path} is not an array of floats. {MERGE_ADVICE}")
            arrays[key.removeprefix("base_model.model.")] = file.get_tensor(key).astype(np.float32)
    return arrays


def _rows(array: Array, start: int, stop: int) -> Array:
    return array[start:stop]


def _factors(arrays: dict[str, Array], settings: Metadata, folder: Path) -> dict[str, Factors]:
    """Each A with its B, scaled, by the name of the checkpoint's tensor that they adapt."""
    factors = {}
    matches = filter(None, map(FACTOR.fullmatch, arrays))
    for module, is_table in {match["module"]: bool(match["table"]) for match in matches}.items():
        names = (f"{module}.lora_embedding_{x}" if is_table else f"{module}.lora_{x}.weight" for x in "AB")
        a, b = map(arrays.get, names)
        if ".experts." in f"{module}.":
            raise LlamalabError(
                f"{folder} adapts {brief(module)}, and experts cannot be adapted. {MERGE_ADVICE}"
            )
        a, b = checked_pair(module, a, b, folder)
        if PREFIX.sub("", module).partition(".")[0] in OTHER_NETWORKS and not b.any():
            continue  # B starts as zeros, and a vision model's stays so if the training had no images
        b = b * np.float32(_scaling(settings, module, rank=len(a)))
        factors[f"{module}.weight"] = Factors(b.T, a.T) if is_table else Factors(a, b)
    return factors


def _scaling(settings: Metadata, module: str, rank: int) -> float:
    """alpha / rank, or for rsLoRA alpha / sqrt(rank). Either may differ from layer to layer."""

    def for_module(patterns_key: str, usual_key: str) -> float:
        patterns = settings.section(patterns_key)
        for pattern in patterns.values:
            try:
                if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=1):
                    return patterns.real(pattern)
            except (regex.error, TimeoutError):
                problem = f"{brief(pattern)}, which is not a usable regular expression"
                raise LlamalabError(f"{settings.label(patterns_key)} has {problem}.") from None
        return settings.real(usual_key, PEFT_DEFAULT)

    if (stated := for_module("rank_pattern", "r")) != rank:
        raise LlamalabError(
            f"{settings.file} gives {brief(module)} the rank {stated:g}, but its matrices have the rank "
            f"{rank}. Are the two files from different runs?"
        )
    alpha = for_module("alpha_pattern", "lora_alpha")
    return alpha / math.sqrt(rank) if settings.flag("use_rslora", False) else alpha / rank


def _model_type(config: Config, keys: list[str]) -> ModelType:
    """A GGUF file does not say which of its family's model types it came from, but the names do."""
    model_types = family_of(config).model_types.values()
    return max(model_types, key=lambda model_type: sum(bool(_name(key, model_type)) for key in keys))


def _name(key: str, model_type: ModelType) -> str | None:
    return name_in_gguf(PREFIX.sub("", key), model_type.naming)


def _as_in_gguf(
    tensors: dict[str, Any], model_type: ModelType, config: Config, folder: Path
) -> Iterator[tuple[str, Any]]:
    """Rename and rearrange `Factors` or `LazyTensor`s, in the same way as the converter does a checkpoint."""
    renamed = {}
    for key, tensor in tensors.items():
        name = _name(key, model_type)
        if name is None or name in renamed:
            raise LlamalabError(
                f"{folder} changes {brief(key)}, for which {config.name}, a {config.architecture} model, has "
                "no use. Is the adapter for another base model, or for another task than generating text?"
            )
        renamed[name] = tensor
    shapes = file_shapes(config, tied=False)
    no_config = Metadata({}, "an adapter")  # the base model's config.json is not at hand
    for name, tensor in with_gate_and_up_apart(renamed, {}, folder).items():
        with about(f"{folder} does not fit {config.name}"):
            if name in shapes and math.prod(tensor.shape) != math.prod(shapes[name]):
                raise other_shape(name, tensor.shape, shapes[name])  # which could not even be rearranged
        with about(f"{name} in {folder} cannot be applied"):
            transformed = model_type.transform(layer_of(name), tensor, config, no_config)
        yield name, transformed
