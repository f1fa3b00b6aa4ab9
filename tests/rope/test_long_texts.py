"""M-RoPE's sections, scalings that GGUF has no key for, and loss by position. See make_long_texts.py."""

import csv
import io
import json
import shutil
import subprocess
import warnings

import numpy as np
import pytest

import llamalab
from llamalab import LlamalabWarning, measure, plots, rope
from llamalab.cli import main
from llamalab.files.metadata import Metadata
from llamalab.rope.from_gguf import rope_from_gguf
from llamalab.rope.to_gguf import sliding_rope_to_gguf
from tests.support import DATA, distance, gguf_of, program, refused, tiny, tiny_path

pytestmark = pytest.mark.filterwarnings("error::llamalab.LlamalabWarning")
EXPECTED = json.loads((DATA / "long-texts.json").read_text())
IDS = EXPECTED["ids"]
QWEN2_VL = "t" * 16 + "h" * 24 + "w" * 24
QWEN3_VL = "thw" * 20 + "tttt"


def initials(settings):
    return settings.sections and "".join(axis[0] for axis in settings.sections)


def config_file(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


# Sections


@pytest.mark.parametrize("case", EXPECTED["sections"], ids=lambda case: case["config"]["model_type"])
def test_a_configs_sections_are_transformers(tmp_path, case):
    assert initials(llamalab.read_rope(config_file(tmp_path, case["config"]))) == case["axes"]


@pytest.mark.parametrize(
    ("architecture", "keys", "axes"),
    [
        ("qwen2vl", {"rope.dimension_sections": [16, 24, 24, 0]}, QWEN2_VL),
        ("qwen25vl", {"rope.mrope_section": [16, 24, 24]}, QWEN2_VL),
        ("qwen3vl", {"rope.dimension_sections": [24, 20, 20, 0]}, QWEN3_VL),
        ("qwen3vlmoe", {}, QWEN3_VL),
        ("glm4", {"rope.dimension_sections": [0, 0, 0, 0]}, None),
        ("llama", {}, None),
    ],
)
def test_a_files_sections(tmp_path, architecture, keys, axes):
    assert initials(llamalab.read_rope(gguf_of(tmp_path, architecture, keys))) == axes


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("qwen2_vl_text", {"mrope_section": [16, 24, 23]}), ("hunyuan_vl_text", {"xdrope_section": [16] * 4})],
)
def test_sections_that_cannot_be_shown_are_not_dropped_silently(tmp_path, model_type, scheme):
    path = config_file(tmp_path, {"model_type": model_type, "rope_parameters": scheme})
    with pytest.warns(LlamalabWarning, match="sections are left out"):
        assert llamalab.read_rope(path).sections is None


def test_settings_show_and_check_their_sections():
    settings = rope.Settings(8, 8, 1e4, rope.NoScaling(), sections=("time", "time", "height", "width"))
    assert all(
        "2 time, 1 height, 1 width, in runs" in text for text in (repr(settings), settings._repr_html_())
    )
    with refused("each of the 4 pairs"):
        rope.Settings(8, 8, 1e4, rope.NoScaling(), sections=("time",))


def test_the_table_and_the_csv_have_the_sections(capsys):
    assert main(["rope", "qwen3.5-0.8b", "llama-2-7b"]) == 0
    assert "11 time, 11 height, 10 width, interleaved" in capsys.readouterr().out
    assert main(["rope", "qwen3.5-0.8b", "llama-2-7b", "-o", "-"]) == 0
    axes = [row["axis"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert axes == (["time", "height", "width"] * 11)[:32] + [""] * 64


@pytest.mark.parametrize("plot", [plots.rope_models, plots.rope_schemes])
def test_the_plots_mark_each_pairs_axis(plot):
    def marked(model):
        return {
            line.get_gid(): line.get_xdata().tolist() for line in plot(model).axes[0].lines if line.get_gid()
        }

    assert marked(tiny("qwen35")) == {"time": [0, 3], "height": [1], "width": [2]}
    assert marked("llama-2-7b") == {}


# Converting


def converted(folder, name):
    checkpoint = shutil.copytree(DATA / "safetensors/qwen2", folder / "qwen2")
    config = json.loads((checkpoint / "config.json").read_text())
    config["rope_parameters"] |= EXPECTED["scalings"][name]["scaling"]
    config_file(checkpoint, config)
    with warnings.catch_warnings():
        if name in ("llama3", "longrope"):
            warnings.filterwarnings("ignore", ".*only llamalab will apply it")
        return llamalab.convert(checkpoint, folder / "model.gguf", "f32")


@pytest.mark.parametrize("name", EXPECTED["scalings"])
def test_a_converted_model_scales_as_its_checkpoint_does(tmp_path, name):
    model = llamalab.load(converted(tmp_path, name), backend="numpy", context=300)
    assert distance(model.logits(IDS[:300])[-1], np.array(EXPECTED["scalings"][name]["logits"])) < 1e-4
    assert not any(tensor.startswith("rope_") for tensor in model.file.tensors)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED["scalings"])
def test_llama_cpp_still_runs_such_a_file(tmp_path, name):
    options = ["-m", converted(tmp_path, name), "-p", "Hi", "-n", "1", "-no-cnv", "-t", "1", "-c", "256"]
    run = subprocess.run(
        [program("llama-completion"), *options], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert run.returncode == 0, run.stderr[-1000:]


@pytest.mark.parametrize("scaling", [rope.Linear(2), rope.YaRN(4, 64), rope.Llama3(8, 1, 4, 64)], ids=str)
def test_a_scaling_of_the_sliding_layers_is_recorded(scaling):
    sliding = rope.Settings(32, 32, 5e4, scaling)
    with pytest.warns(LlamalabWarning, match="sliding window.*only llamalab"):
        keys = {f"gemma3.{name}": value for name, value in sliding_rope_to_gguf(sliding, 32).items()}
    metadata = Metadata(llamalab.open_gguf(tiny_path("gemma3")).metadata | keys, "gemma3.gguf")
    full, found = rope_from_gguf(metadata, {}).layers.values()
    np.testing.assert_allclose(found.frequencies(), sliding.frequencies(), rtol=1e-6)
    assert (found.scaling.magnitude, full.scaling) == (scaling.magnitude, rope.Linear(8))


# Loss by position


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_loss_by_position_is_transformers(backend):
    model = tiny("qwen2", backend=backend, context=300, rope_scaling=rope.YaRN(4, 256))
    losses = measure.loss_by_position(model, IDS, context=300)
    np.testing.assert_allclose(losses, EXPECTED["loss_by_position"], atol=1e-3)
    assert measure.loss_by_position(model, IDS[:10], context=300).shape == (9,)
    with refused("301"):
        measure.loss_by_position(model, IDS, context=301)


def test_the_plot_shows_where_the_loss_rises():
    losses = np.repeat([2.0, 5.0], 480)
    ax = plots.loss_by_position({"$none": losses, "yarn": losses[:480]}, trained_context=480).axes[0]
    none, yarn, trained = ax.lines
    assert none.get_ydata().tolist() == [2] * 24 + [5] * 24
    assert yarn.get_xdata().tolist() == none.get_xdata()[:24].tolist() == np.arange(10.5, 480, 20).tolist()
    assert trained.get_xdata()[0] == 480
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$none", "yarn"]


@pytest.fixture
def evaluate(tmp_path):
    (text := tmp_path / "text.txt").write_text("The lamp is lit, and the llama reads by it. " * 40)

    def run(*words, model="qwen2"):
        return main(
            ["eval", str(tiny_path(model)), "--text", str(text), "--backend", "numpy", *map(str, words)]
        )

    run.text = text
    return run


def test_eval_compares_schemes_over_the_length_that_they_reach(evaluate, capsys, tmp_path):
    arguments = {
        "own": {},
        "YaRN:2": {"rope_scaling": rope.YaRN(2, 256)},
        "llama3:2:64": {"rope_scaling": rope.Llama3(2, 1, 4, 64)},
        "theta:50": {"rope_theta": 50},
    }
    assert evaluate(*(f"--rope={text}" for text in arguments), "--json", "--plot", tmp_path / "loss.svg") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["context"] == 512 and (tmp_path / "loss.svg").read_text().startswith("<?xml")
    assert len({record["perplexity"] for record in report["models"]}) == len(arguments)
    for record in report["models"]:
        model = tiny("qwen2", context=512, **arguments[record["rope"]])
        text = evaluate.text.read_text()
        assert record["perplexity"] == pytest.approx(measure.perplexity(model, text, context=512))
        first = record["loss_by_position"][0]
        losses = measure.loss_by_position(model, text, context=512)
        assert first == {"first": 1, "last": 63, "loss": pytest.approx(losses[:63].mean())}


def test_evals_table_of_losses(evaluate, capsys):
    assert evaluate("--rope", "none", "--rope", "linear:2", "--context", 64) == 0
    header, none, linear = capsys.readouterr().out.splitlines()[-3:]
    assert header.endswith("32 to 63") and ", none " in none and ", linear:2 " in linear


@pytest.mark.parametrize(
    ("words", "model", "message"),
    [
        (["--rope", "yarn"], "qwen2", "such as --rope yarn:4"),
        (["--rope", "yarn:four"], "qwen2", "such as --rope yarn:4"),
        (["--rope", "yarn:nan"], "qwen2", "above 0"),
        (["--rope", "yarn:4:0"], "qwen2", "at least 1"),
        (["--rope", "yarn:4"], "gpt2", "no RoPE"),
        (["--plot", "loss.txt"], "qwen2", ".png"),
    ],
)
def test_eval_refuses_before_it_scores(evaluate, capsys, words, model, message):
    assert evaluate(*words, model=model) != 0
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
