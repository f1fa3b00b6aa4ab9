"""Memory by group, against published parameter counts and files that have really been written."""

import json

import gguf
import numpy as np
import pytest

import llamalab
from llamalab import measure
from llamalab.files.metadata import Metadata
from llamalab.model.families import ARCHITECTURES
from llamalab.quantisation.recipes import FORMATS
from llamalab.sources.hf_config import HFConfig
from tests.support import DATA, EVERY_MODEL, TINY, public, refused, tiny, tiny_path, write_gguf

LLAMA_4 = {"model_type": "llama4_text", "hidden_size": 5120, "num_attention_heads": 40}
COUNTS = [json.loads(line) for line in (DATA / "counts.jsonl").read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    ("name", "parameters", "f32", "f16", "cache"),
    [
        ("llama-3.2-1b", 1_235_814_400, 4.94, 2.47, 65_536),
        ("llama-3.1-8b", 8_030_261_248, 32.12, 16.06, 262_144),
    ],
)
def test_named_shapes(name, parameters, f32, f16, cache):
    table = measure.memory_table(name)
    assert sum(table.parameters.values()) == parameters
    assert (round(table.total("f32") / 1e9, 2), round(table.total("F16") / 1e9, 2)) == (f32, f16)
    assert table.cache_bytes_per_token == cache
    assert f"{parameters:,}" in repr(table)


def test_groups():
    assert measure.memory_table(measure.SHAPES["llama-3.2-1b"]).parameters == {
        "embedding": 128_256 * 2048,
        "attention": 16 * 2 * 2048 * (2048 + 512),
        "feed-forward": 16 * 3 * 2048 * 8192,
        "vectors": 33 * 2048,
    }


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_predicts_what_convert_writes(tmp_path, dtype):
    written = gguf.GGUFReader(llamalab.convert(tiny_path("qwen2"), tmp_path / "out.gguf", dtype))
    predicted = measure.memory_table(tiny_path("qwen2"), dtype).total(dtype)
    assert predicted == sum(tensor.n_bytes for tensor in written.tensors)


@pytest.mark.parametrize("name", TINY)
def test_every_family_as_it_is_stored(name):
    model = tiny(name)
    table = measure.memory_table(model, ["file"])
    assert table.total("file") == sum(tensor.n_bytes for tensor in gguf.GGUFReader(tiny_path(name)).tensors)
    assert "other" not in table.parameters
    assert table.cache_bytes_per_token * model.config.context == model.new_cache().nbytes


def test_a_file_that_cannot_run_is_still_counted(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"general.name": "<b>"}, {"conv": np.ones((2, 3, 5), np.float32)})
    table = measure.memory_table(path, ["q4_0"])
    assert table.nbytes == {"q4_0": {"other": 60}}  # no block fits a row of 5, so it is F16
    assert table.cache_bytes_per_token is None
    with refused("cache's size is unknown.*names no architecture"):
        table.cache_bytes(1)
    with refused("recipe for its Q6_K is unknown"):
        measure.memory_table(path, "q6_k")
    assert "&lt;b&gt;" in table._repr_html_()


def test_refusals(tmp_path):
    with refused("named shapes are smollm2-135m, "):
        measure.memory_table("llama-3.2-1")
    with refused("no weights"):
        measure.memory_table(write_gguf(tmp_path / "a.gguf", {"a": 1}))
    for formats in (["f8"], ["file"], None, []):
        with refused("f32, f16, bf16"):
            measure.memory_table("llama-3.2-1b", formats)


def test_llama_8b_in_q4_k_m():
    table = measure.memory_table("Llama 3.1 8B", "Q4_K_M")
    assert round(table.total("q4_k_m") / 1e9, 2) == 4.91
    values = 32_768 * 32 * 2 * 8 * 128  # tokens, blocks, a key and a value, KV heads, head size
    assert table.cache_bytes(32_768) == 2 * values == 4_294_967_296
    assert [table.cache_bytes(32_768, kind) for kind in ("f32", "Q8_0")] == [4 * values, values // 32 * 34]


def test_the_recipe_gives_the_size_of_a_file_that_llama_quantize_made():
    table = measure.memory_table(tiny_path("qwen2-Q4_K_M"), ["q4_k_m", "file"])
    assert table.nbytes["q4_k_m"] == table.nbytes["file"]


@pytest.mark.parametrize("engine", ["llama.cpp", "llamalab"])
@pytest.mark.parametrize("name", ["llama-3.2-3b", "gemma-3-4b", "qwen3.5-0.8b"])
def test_the_longest_context_fits_and_one_more_token_does_not(name, engine):
    table = measure.memory_table(name, "q4_k_m")
    weights = table.total("q4_k_m")
    for room in (3e7, 1e9):  # inside Gemma's window, and far past it
        longest = table.longest_context(weights + room, "q4_k_m", engine=engine)
        assert (
            table.cache_bytes(longest, engine=engine) <= room < table.cache_bytes(longest + 1, engine=engine)
        )
    assert table.longest_context(weights, "q4_k_m", engine=engine) == 0
    assert table.longest_context(1e12, "q4_k_m") == (262_144 if "qwen" in name else 131_072)


@pytest.mark.parametrize("cache_type", ["f32", "f16"])
@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen35", "gpt2"])
def test_our_own_cache(name, cache_type):
    model = tiny(name, cache_type=cache_type)
    assert (
        measure.memory_table(model).cache_bytes(200, cache_type, engine="llamalab")
        == model.new_cache(200).nbytes
    )


def test_caches_that_no_engine_has():
    table = measure.memory_table(tiny_path())
    with refused("cannot hold heads of 16. Choose f32 or f16"):
        table.cache_bytes(1, "q8_0")
    with refused("cache_type in llamalab must be one of f32, f16"):
        table.cache_bytes(1, "q8_0", engine="llamalab")
    with refused("engine must be one of"):
        table.cache_bytes(1, engine="vllm")


def config_file(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@pytest.mark.parametrize("case", COUNTS, ids=lambda case: f"{case['name']}-{case['config']['model_type']}")
def test_a_config_counts_as_transformers_and_as_the_converted_file(tmp_path, case):
    table = measure.memory_table(config_file(tmp_path, case["config"]), FORMATS)
    assert sum(table.parameters.values()) == case["parameters"] and table.name == tmp_path.name[:60]
    if case["name"] in EVERY_MODEL:
        converted = measure.memory_table(tiny_path(case["name"]), FORMATS)
        assert table.cache_bytes(5000) == converted.cache_bytes(5000)
        for dtype in () if "qwen35" in case["name"] else FORMATS:  # its file has a draft block too
            rope_factors = {"vectors": 0}
            assert table.nbytes[dtype] | rope_factors == converted.nbytes[dtype] | rope_factors


def test_every_architecture_that_runs_has_a_counted_config():
    assert {HFConfig(Metadata(case["config"], "")).family.architecture for case in COUNTS} == set(
        ARCHITECTURES
    )


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama2", {"model_type": "gpt_oss"}, "'gpt_oss' model, which does not run here"),
        ("llama2", {"model_type": "mistral3", "text_config": LLAMA_4}, "'llama4_text' model, which does not"),
        ("llama2", {"vocab_size": None}, "lacks the key vocab_size"),
        ("llama2", {"num_hidden_layers": 10**9}, "not 1 to 4096"),
        ("llama2", {"hidden_size": 10**400}, "more than a GGUF file can state"),
        ("llama2", {"num_key_value_heads": 3}, "cannot share 3"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen35", {"linear_value_head_dim": 8}, "two sizes"),
    ],
)
def test_a_config_that_cannot_be_counted(tmp_path, name, changes, reason):
    config = next(case["config"] for case in COUNTS if case["name"] == name)
    with refused(reason) as error:
        measure.memory_table(config_file(tmp_path, config | changes))
    assert "config.json" in str(error.value)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("llama-3.1-8b", "llama-3.1-8b-instruct"),
        ("llama-3.2-1b", "llm_models-weights-Llama-3.2-1B-Instruct"),
        ("llama-3.2-3b", "Llama3"), ("llama-2-7b", "LWM-Text-Chat-1M"), ("gemma-3-4b", "Gemma3"),
        ("mistral-7b-v0.2", "Mistral-7B-Instruct-v0.2"), ("qwen3-0.6b", "Qwen--Qwen3-0.6B"),
        ("phi-3.5-mini", "llm_models-weights-phi3.5-mini-instruct"), ("qwen3.5-27b", "Qwen--Qwen3.5-27B"),
    ],
)  # fmt: skip
def test_a_preset_counts_as_its_published_config(name, file):
    preset, published = (measure.memory_table(s, "q4_k_m") for s in (name, public(f"configs/{file}.json")))
    assert preset.nbytes == published.nbytes and preset.cache_bytes(9000) == published.cache_bytes(9000)


def test_a_checkpoint_is_converted_only_for_its_own_types(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMALAB_HOME", str(tmp_path))
    counted = measure.memory_table(DATA / "safetensors/qwen2")
    assert not any(tmp_path.iterdir())
    converted = measure.memory_table(DATA / "safetensors/qwen2", ["f32", "f16", "file"])
    assert converted.nbytes.pop("file") and counted == converted
