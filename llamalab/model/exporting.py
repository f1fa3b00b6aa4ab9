"""The last step of `convert` and `save`: give each tensor its type, calibrate if asked to, and write."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llamalab._display import progress
from llamalab._errors import LlamalabError, one_of
from llamalab._memory import require_memory
from llamalab.backends.contract import Step
from llamalab.backends.layout import Span
from llamalab.backends.numpy_backend import NumpyBackend
from llamalab.backends.operations import Value
from llamalab.backends.stepping import step_through
from llamalab.backends.threads import cpu_threads
from llamalab.files.keys import with_changes
from llamalab.files.metadata import Metadata
from llamalab.files.writer import Contents, Put, stored_as, typed, write
from llamalab.model.cache import cache_layout
from llamalab.model.config import Config, with_choices
from llamalab.model.engine import Engine
from llamalab.model.families import config_from, read_tokenizer, recipe_traits
from llamalab.model.inputs import Inputs
from llamalab.model.key_changes import as_metadata, outlines
from llamalab.model.reading import find_weights
from llamalab.model.weights import Weights, is_matrix
from llamalab.quantisation.calibration import WINDOW, Calibrator, Matrix, windows_of
from llamalab.quantisation.grids import encode
from llamalab.quantisation.recipes import FORMATS, K_RECIPES, QUANTISED, RECIPES, Traits, tensor_types
from llamalab.text.prompts import text_ids
from llamalab.text.tokenizer import checked_ids

MOST_THREADS = 8  # each encodes one tensor, and holds a piece of it, or one expert, in memory


def checked_dtype(dtype: Any, calibration: Any) -> str | None:
    if dtype is not None:
        dtype = one_of("dtype", dtype.lower() if isinstance(dtype, str) else dtype, tuple(FORMATS))
    if calibration is not None and dtype not in QUANTISED:
        raise LlamalabError(f"Calibration needs a quantised dtype. Choose from {', '.join(QUANTISED)}.")
    if isinstance(calibration, Path):
        raise LlamalabError('calibration takes a text, not a path. Pass path.read_text(encoding="utf-8").')
    return dtype


def export(
    contents: Contents, target: Path, dtype: str | None, changes: Mapping[str, Any], calibration: Any
) -> Path:
    """With no `dtype`, each tensor keeps its own `type`. `changes` are to the metadata."""
    if dtype not in QUANTISED:
        return write(contents, target, dtype, changes)
    keys = as_metadata(with_changes(contents.metadata, changes), target.name)
    shapes = {name: tensor.shape for name, tensor in contents.tensors.items()}
    types = tensor_types(shapes, dtype, _traits(contents, keys, dtype))
    contents = Contents(
        contents.metadata | {"general.file_type": typed(int(FORMATS[dtype]))},
        {name: tensor._replace(type=types[name]) for name, tensor in contents.tensors.items()},
    )
    calibrate = None if calibration is None else _calibration(contents, keys, calibration)
    threads = min(cpu_threads(), MOST_THREADS)
    return write(contents, target, dtype, changes, encode=encode, first=calibrate, threads=threads)


def _config(contents: Contents, keys: Metadata, consequence: str) -> Config:
    tensors = outlines(contents)
    embedding = tensors.get("token_embd.weight")
    try:
        return config_from(keys, embedding.shape[0] if embedding and embedding.shape else 0, tensors)
    except LlamalabError as error:
        raise LlamalabError(f"This model cannot run here, so {consequence}. {error}") from None


def _traits(contents: Contents, keys: Metadata, dtype: str) -> Traits:
    if dtype not in RECIPES:
        return Traits()
    try:
        consequence = f"the recipe for its {dtype.upper()} is unknown. Choose q8_0 or q4_0"
        return recipe_traits(_config(contents, keys, consequence))
    except LlamalabError:
        if dtype in K_RECIPES:  # llama.cpp makes exceptions for other architectures
            raise
        return Traits()


def _calibration(contents: Contents, keys: Metadata, text: Any) -> partial[None]:
    """Check all that can be checked now, and return the work, which the writer starts once it has a file."""
    config = _config(contents, keys, "it cannot be calibrated. Leave calibration out")
    config = with_choices(config, min(WINDOW, config.trained_context), "f32", None, None)
    windows = _windows(keys, config, text)
    weights = _weights(contents, keys, config)
    matrices = [weight for weight in weights.values() if isinstance(weight, Matrix) and weight.is_calibrated]
    if "output.weight" in weights:  # the embedding is then only looked up, and so is not calibrated
        matrices = [matrix for matrix in matrices if matrix.name != "token_embd.weight"]
    if not matrices:
        raise LlamalabError(
            "Calibration has nothing to round: the matrices already have these types, or are too narrow for "
            "them. Start from the model in F16 or BF16, or leave calibration out."
        )
    engine = Engine(config, Weights(weights), NumpyBackend(), cache_layout(config), Inputs(config))
    widest = max(matrix.shape[-1] for matrix in matrices)
    per_token = 6 * widest + 10 * config.dim * (config.experts.used if config.experts else 1)
    floats = sum(map(len, windows)) * per_token + 8 * widest**2  # activations, and a Hessian being factorised
    nbytes = 4 * floats + len(windows) * engine.layout.state_bytes
    require_memory(nbytes, "Calibration", "Give it a shorter text, or leave calibration out.")
    return partial(_calibrate, engine, windows)


def _windows(keys: Metadata, config: Config, text: Any) -> list[np.ndarray]:
    try:
        tokenizer = read_tokenizer(keys)
    except LlamalabError:
        if isinstance(text, str):
            raise
        return windows_of(checked_ids(text, config.vocabulary), config.context, None)
    ids = checked_ids(text_ids(tokenizer, text) if isinstance(text, str) else text, config.vocabulary)
    return windows_of(ids, config.context, tokenizer.bos_id if tokenizer._add_bos else None)


def _weights(contents: Contents, keys: Metadata, config: Config) -> dict[str, Value]:
    """The weights by name, as in a loaded model. But the matrices are not read yet."""
    shapes = {name: tensor.shape for name, tensor in contents.tensors.items()}
    weights: dict[str, Value] = {}
    for name, (stored_name, shape, first_row) in find_weights(shapes, keys, config).items():
        tensor, start = contents.tensors[stored_name], first_row or 0
        if is_matrix(name, shape):
            weights[name] = Matrix(stored_name, tensor, shape, start)
        else:
            values = stored_as(stored_name, tensor, "F32").view(np.float32)
            weights[name] = values[start : start + math.prod(shape)].reshape(shape)
    return weights


def _calibrate(engine: Engine, windows: list[np.ndarray], put: Put) -> None:
    """Run the windows as one step of many sequences. Their caches hold only recurrent states, if any."""
    positions = np.concatenate([np.arange(len(window)) for window in windows])
    state_bytes = engine.layout.state_bytes
    spans = tuple(Span(np.zeros(state_bytes, np.uint8), len(window), 0, len(window)) for window in windows)
    step = Step(engine.inputs(np.concatenate(windows), positions), spans)
    with progress(desc="Calibrating", total=engine.config.blocks, unit="block") as bar:

        def count_blocks(name: str, value: Value) -> Value:
            bar.update(name.endswith(".out"))
            return value

        hooks = Calibrator(put, positions).hooks()._replace(see=count_blocks)
        with np.errstate(invalid="ignore", over="ignore"):  # the calibrator reports these, by name
            step_through(engine.backend, engine.forward, engine.layout, step, hooks)
