"""Files of random weights. A model's speed depends on its shape, and not on its values."""

import functools
import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from llamalab._errors import as_path, one_of, whole_number
from llamalab.files.blocks import DECODERS, Bytes
from llamalab.files.copying import copy_of
from llamalab.files.tensor import BLOCKS, from_array, stored_bytes
from llamalab.files.writer import Contents, Pending, typed, write
from llamalab.model.families import recipe_traits
from llamalab.model.model import Model
from llamalab.model.weights import by_name, is_linear
from llamalab.quantisation.recipes import FORMATS, tensor_types
from llamalab.sizing.presets import SHAPES
from llamalab.sizing.shapes import Shape, config_of, metadata_of
from llamalab.text.bpe import LETTER_OF_BYTE

POOL_BLOCKS = 65_521  # a prime, so that rows cut from the repeated pool differ
# The byte at which a K-quant's block has its F16 scales, and the ratio of them that centres its values on 0.
K_SCALES: dict[str, tuple[int, list[float]]]
K_SCALES = {"Q4_K": (0, [1, 7.5]), "Q5_K": (0, [1, 15.5]), "Q6_K": (208, [1])}


def random_model(shape: str | Shape, target: str | os.PathLike[str], dtype: str = "f16") -> Path:
    """Write a GGUF file of random weights that llamalab and llama.cpp can both run. It writes nonsense.

    dtype: any that `convert` writes.
    """
    if not isinstance(shape, Shape):
        shape = SHAPES[one_of("shape", shape, tuple(SHAPES))]
    dtype = one_of("dtype", dtype.lower() if isinstance(dtype, str) else dtype, tuple(FORMATS))
    whole_number("The vocabulary", shape.vocabulary, 257)
    random = np.random.default_rng(0)
    values = random.standard_normal((POOL_BLOCKS, 32), np.float32) / np.float32(math.sqrt(shape.dim))

    @functools.cache
    def pool(kind: str) -> np.ndarray:
        """Quantising billions of values would take minutes, so one pool of blocks is used over and over."""
        if kind in K_SCALES:
            return _random_blocks(kind, float(values.std()), random)
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)

    def encoded(name: str, size: tuple[int, ...], kind: str) -> np.ndarray:
        if len(size) == 1:
            sign = -1 if name.endswith("ssm_a") else 1  # a rate of decay
            return sign * random.uniform(0.5, 1.5, size).astype(np.float32)
        blocks, nbytes = pool(kind), stored_bytes(size, kind)
        count = min(math.ceil(nbytes / blocks.shape[1]), POOL_BLOCKS)
        return np.resize(blocks[np.arange(count) - random.integers(POOL_BLOCKS)], nbytes)

    shapes = shape.tensors()
    types = tensor_types(shapes, dtype, recipe_traits(config_of(shape)))
    tensors = {
        name: Pending(size, encoded=functools.partial(encoded, name, size), type=types[name])
        for name, size in shapes.items()
    }
    letters = list(LETTER_OF_BYTE.values())
    metadata = metadata_of(shape) | {
        "general.file_type": int(FORMATS[dtype]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*letters, "ab", *(f"Ġ{i}" for i in range(257, shape.vocabulary))],
        "tokenizer.ggml.merges": ["a b"],
    }
    contents = Contents({key: typed(value) for key, value in metadata.items()}, tensors)
    return write(contents, as_path(target), dtype)


def with_random_adapter(model: Model, rank: int) -> Model:
    """A twin with a random LoRA on every matrix of every block, other than those of experts."""
    random, tensors = np.random.default_rng(0), {}
    for name, weight in by_name(model.weights).items():
        if name.startswith("blk.") and is_linear(name, weight.shape):
            outputs, inputs = weight.shape
            a = random.standard_normal((rank, inputs), np.float32) / np.float32(math.sqrt(inputs))
            b = random.standard_normal((outputs, rank), np.float32) / np.float32(4 * math.sqrt(rank))
            for part, values in (("lora_a", a), ("lora_b", b)):
                tensors[f"{name}.{part}"] = copy_of(from_array(name, values))
    architecture = model.config.architecture
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    contents = Contents({key: typed(value) for key, value in metadata.items()}, tensors)
    with TemporaryDirectory() as folder:
        return model.with_adapter(write(contents, Path(folder, "adapter.gguf"), "f32"))


def _random_blocks(kind: str, deviation: float, random: np.random.Generator) -> Bytes:
    """No quantiser is needed: any bytes are a valid block, once their F16 scales are sensible."""
    blocks = random.integers(256, size=(POOL_BLOCKS, BLOCKS[kind][1]), dtype=np.uint8)
    start, ratio = K_SCALES[kind]
    scales = blocks[:, start : start + 2 * len(ratio)].view("<f2")
    scales[:] = ratio
    scales[:] = np.multiply(ratio, deviation / DECODERS[kind](blocks[:1024]).std())
    return blocks
