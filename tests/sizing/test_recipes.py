"""The K-quant recipes and random files in them, against llama.cpp's quantiser and its engine."""

import re
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest

import llamalab
from llamalab import measure
from llamalab.quantisation.recipes import K_RECIPES, RECIPES
from tests.support import distance, llama_cpp_logits, program

SMALL = measure.Shape(
    blocks=3, dim=256, heads=4, kv_heads=2, head_size=64, ffn_dim=256, vocabulary=300, tied=False
)


def like(name, **changes):
    shape = measure.SHAPES[name]
    return replace(SMALL, architecture=shape.architecture, own_keys=shape.own_keys, **changes)


def mixture(architecture, experts, blocks, **keys):
    keys |= {"expert_count": experts, "expert_used_count": 2}
    return replace(SMALL, architecture=architecture, blocks=blocks, own_keys=keys)


THIN = dict(heads=2, kv_heads=1, head_size=16, ffn_dim=32)  # so that many blocks stay a small file
QWEN35_KEYS = measure.SHAPES["qwen3.5-0.8b"].own_keys
CASES = {
    "llama": SMALL,
    "tied": replace(SMALL, blocks=9, tied=True),
    "rows of 32": replace(SMALL, blocks=30, dim=96, **THIN),
    "rows of 8": replace(SMALL, ffn_dim=40),
    "70B": replace(SMALL, blocks=80, **THIN),
    "65B": replace(SMALL, blocks=80, **THIN | {"kv_heads": 2}),
    "qwen2": replace(SMALL, blocks=80, architecture="qwen2", **THIN),
    "qwen3": replace(SMALL, blocks=80, architecture="qwen3", **THIN),
    "phi3": replace(SMALL, blocks=5, architecture="phi3"),
    "gpt2": replace(SMALL, kv_heads=4, architecture="gpt2", tied=True, own_keys={"context_length": 64}),
    "gemma3": like("gemma-3-270m", blocks=7, dim=320, tied=True),
    "qwen35": like("qwen3.5-0.8b", blocks=4, head_size=256, tied=True),
    "qwen35moe": mixture(
        "qwen35moe",
        4,
        4,
        **QWEN35_KEYS,
        expert_feed_forward_length=256,
        expert_shared_feed_forward_length=256,
    ),
    "mixtral": mixture("llama", 8, 3),
    "qwen3moe": mixture("qwen3moe", 4, 5, expert_feed_forward_length=96),
    "granitemoe": mixture("granitemoe", 3, 4, logit_scale=6.0, expert_shared_feed_forward_length=256),
}


def types(path):
    file = llamalab.open_gguf(path)
    return {name: tensor.type for name, tensor in file.tensors.items()}, file.metadata["general.file_type"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_tensor_has_the_type_that_llama_quantize_gives_it(tmp_path, name):
    plain, theirs = measure.random_model(CASES[name], tmp_path / "f16.gguf"), tmp_path / "theirs.gguf"
    for recipe in RECIPES if CASES[name].blocks < 80 else ["q4_k_m"]:  # the only one with a rule for 70B
        if (name, recipe) == ("rows of 8", "q4_0"):  # which older releases of llama.cpp refuse
            continue
        subprocess.run(
            [program("llama-quantize"), plain, theirs, recipe, "1"], check=True, capture_output=True
        )
        assert types(measure.random_model(CASES[name], tmp_path / "ours.gguf", recipe)) == types(theirs)
        nbytes = sum(tensor.nbytes for tensor in llamalab.open_gguf(theirs).tensors.values())
        assert [measure.memory_table(s, recipe).total(recipe) for s in (CASES[name], plain)] == [nbytes] * 2


@pytest.mark.parametrize("recipe", K_RECIPES)
def test_random_blocks_are_spread_as_random_weights_are(tmp_path, recipe):
    tensors = gguf.GGUFReader(measure.random_model(SMALL, tmp_path / "x.gguf", recipe.upper())).tensors
    matrices = [tensor for tensor in tensors if len(tensor.shape) == 2]
    assert len(matrices) == 2 + 7 * SMALL.blocks
    for tensor in matrices:
        values = gguf.dequantize(tensor.data, tensor.tensor_type) * SMALL.dim**0.5
        assert tensor.tensor_type.name.endswith("_K")
        assert abs(values.mean()) < 0.1 and 0.9 < values.std() < 1.1


@pytest.mark.parametrize("recipe", K_RECIPES)
@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2", "gemma3", "qwen35", "granitemoe"])
def test_llama_cpp_gets_the_same_logits_from_a_random_file(tmp_path, name, recipe):
    path = measure.random_model(CASES[name], tmp_path / "x.gguf", recipe)
    ids, theirs = llama_cpp_logits(path, "Hello", tmp_path)
    ours = llamalab.load(path, backend="numpy", context=64).logits(ids)
    assert len(ids) > 3 and np.isfinite(ours).all()
    assert distance(theirs, ours[-1]) < 0.1  # it rounds activations to 8 bits


@pytest.mark.parametrize("cache_type", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("name", ["llama", "windowed llama", "gemma3", "qwen35"])
def test_the_cache_is_the_one_that_llama_cpp_allocates(tmp_path, name, cache_type):
    shape = CASES.get(name) or replace(SMALL, own_keys={"attention.sliding_window": 512})
    path = measure.random_model(shape, tmp_path / "x.gguf")
    command = [program("llama-completion"), "-m", path, "-p", "Hi", "-n", "1", "-c", "4096", "-t", "1", "-v"]
    command += ["-fa", "on", "-ctk", cache_type, "-ctv", cache_type, "-no-cnv", "--fit", "off", "--no-warmup"]
    run = subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    sizes = [float(size) for size in re.findall(rb"(?:KV|RS) buffer size = +([\d.]+) MiB", run.stderr)]
    ours = measure.memory_table(path).cache_bytes(4096, cache_type) / 2**20
    assert ours == pytest.approx(sum(sizes), abs=0.005 * len(sizes))  # it prints two decimals
