import importlib.util
import json
import math

import numpy as np
import pytest

import llamalab
from llamalab import measure
from llamalab.cli import main
from tests.support import refused, tiny, tiny_path

QUICK = dict(prefill=20, decode=8, repeats=2)


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama-3.2-1b", 1_235_814_400), ("llama-3.1-8b", 8_030_261_248)]
)
def test_the_shapes_have_their_published_sizes(name, parameters):
    assert sum(map(math.prod, measure.SHAPES[name].tensors().values())) == parameters


def test_random_weights_run(tmp_path):
    shape = measure.Shape(
        blocks=2, dim=64, heads=4, kv_heads=2, head_size=32, ffn_dim=96, vocabulary=300, tied=False
    )
    model = llamalab.load(measure.random_model(shape, tmp_path / "x.gguf", "q4_0"), backend="numpy")
    assert {name: tensor.shape for name, tensor in model.file.tensors.items()} == shape.tensors()
    assert model.weights.type == "Q4_0" and 0.5 < np.std(model.logits(model.tokenizer.encode("Hello"))) < 2


@pytest.mark.slow
def test_the_command_reports_each_backend_and_format(capsys):
    options = [word for name, value in QUICK.items() for word in (f"--{name}", str(value))]
    assert (
        main(
            [
                "bench",
                str(tiny_path()),
                "--backends",
                "numpy,numba",
                "--formats",
                "f16,q8_0",
                "--json",
                *options,
            ]
        )
        == 0
    )
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(r["format"], r["backend"]) for r in rows] == [
        (f, b) for f in ("F16", "Q8_0") for b in ("numpy", "numba")
    ]
    assert rows[0]["bytes_per_token"] == tiny().weights.nbytes - 320 * 64 * 2  # but for the embedding table
    for row in rows:
        assert all(0 < row[k]["low"] <= row[k]["median"] <= row[k]["high"] for k in ("prefill", "decode"))
        assert row["peak_bytes"] > row["file_bytes"] and row["bandwidth"] > 0


@pytest.mark.slow
def test_the_table_compares_with_llama_cpp_when_it_is_installed():
    report = measure.benchmark(tiny_path(), **QUICK)
    peers = [row for row in report.rows if row.backend == "llama.cpp"]
    assert len(peers) == (importlib.util.find_spec("llama_cpp") is not None)
    assert "decode tokens/s" in str(report) and "<table" in report._repr_html_()
    for peer in peers:
        assert f"{report.rows[0].decode.median / peer.decode.median:.2f}x" in str(report)


@pytest.mark.parametrize(
    "option", [{"backends": ["tpu"]}, {"formats": ["q3"]}, {"repeats": 0}, {"top_p": 2}], ids=str
)
def test_bad_options(option):
    with refused(next(iter(option)).rstrip("s")):
        measure.benchmark(tiny_path(), **option)
