"""Memory by group, against published parameter counts and files that have really been written."""

import gguf
import numpy as np
import pytest

import llamalab
from llamalab import measure
from tests.support import TINY, refused, tiny, tiny_path, write_gguf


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
    assert "&lt;b&gt;" in table._repr_html_()


def test_refusals(tmp_path):
    with refused("named shapes are llama-3.2-1b"):
        measure.memory_table("llama-3.2-1")
    with refused("no weights"):
        measure.memory_table(write_gguf(tmp_path / "a.gguf", {"a": 1}))
    for formats in (["f8"], ["file"], None, []):
        with refused("f32, f16, bf16"):
            measure.memory_table("llama-3.2-1b", formats)
