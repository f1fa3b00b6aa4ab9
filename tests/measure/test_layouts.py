import sys

import pytest

import llamalab
from llamalab import measure
from tests.support import refused, tiny_path, write_gguf


@pytest.mark.slow
def test_expanding_costs_memory_and_changes_no_token(tmp_path):
    sizes = dict(
        blocks=2, dim=512, heads=8, kv_heads=8, head_size=64, ffn_dim=8192, vocabulary=512, tied=True
    )
    path = measure.random_model(measure.Shape(**sizes), tmp_path / "model.gguf")
    table = measure.memory_table(path)
    result = measure.compare_layouts(path, backend="numpy", prompt="abc", tokens=4, repeats=1)
    native, expanded = result.native, result.expanded

    here = llamalab.load(path, backend="numpy").generate("abc", max_tokens=4, temperature=0)
    assert native.ids == expanded.ids == here.ids and len(here.ids) == 4
    assert (native.type, native.weights_bytes) == ("F16", table.total("f16"))
    assert (expanded.type, expanded.weights_bytes) == ("F32", table.total("f32"))
    assert native.load_seconds > 0 and native.tokens_per_second > 0
    assert "resident memory" in result._repr_html_()
    if sys.platform == "linux":
        assert native.mapped_bytes == pytest.approx(table.total("f16"), rel=0.1)
        assert native.resident_bytes - native.mapped_bytes < 0.5 * table.total("f16")
        assert expanded.resident_bytes - expanded.mapped_bytes == pytest.approx(table.total("f32"), rel=0.2)


def test_refusals(tmp_path):
    with refused("holds no weights"):
        measure.compare_layouts(write_gguf(tmp_path / "a.gguf", {"a": 1}))
    for name, value in dict(tokens=1, repeats=0, backend="gpu", prompt=[1]).items():
        with refused(name):
            measure.compare_layouts(tiny_path(), **{name: value})
