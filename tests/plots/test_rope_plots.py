import io
import json

import numpy as np
import pytest
from matplotlib.figure import Figure

from llamalab import load, plots, read_rope, rope
from llamalab.drawing.style import png
from llamalab.plots.rope_curves import curve_of, curves_of, recognised, stretch_of
from llamalab.sizing.presets import ROPES, preset_name
from llamalab.widgets import RopeDials, ScalingExplorer
from tests.support import DATA, TINY, altered, gemma4_gguf, gguf_of, refused, tiny, tiny_path

LLAMA3 = dict(
    rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
)
YARN = dict(type="yarn", factor=4.0, original_max_position_embeddings=32768)
PUBLISHED = {  # hidden_size, num_attention_heads, rope_theta, max_position_embeddings and rope_scaling
    "smollm2-135m": (576, 9, 100_000, 8192, None),
    "llama-2-7b": (4096, 32, 10_000, 4096, None),
    "llama-3.1-8b": (4096, 32, 500_000, 131_072, LLAMA3 | {"factor": 8.0}),
    "llama-3.2-1b": (2048, 32, 500_000, 131_072, LLAMA3 | {"factor": 32.0}),
    "llama-3.2-3b": (3072, 24, 500_000, 131_072, LLAMA3 | {"factor": 32.0}),
    "qwen2.5-7b": (3584, 28, 1_000_000, 32_768, None),
    "qwen2.5-7b-yarn": (3584, 28, 1_000_000, 131_072, YARN),
    "mistral-7b-v0.2": (4096, 32, 1_000_000, 32_768, None),
}


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def drawn(figure):
    return dict(zip(legend(figure), (line.get_ydata() for line in figure.axes[0].lines), strict=False))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_is_what_its_config_reads_as(name, tmp_path):
    keys = "hidden_size", "num_attention_heads", "rope_theta", "max_position_embeddings", "rope_scaling"
    (tmp_path / "config.json").write_text(json.dumps(dict(zip(keys, PUBLISHED[name], strict=True))))
    assert ROPES[name] == read_rope(tmp_path)


def test_the_default_preset_is_the_default_model(default_model):
    assert ROPES["smollm2-135m"] == read_rope(default_model.file.path)


def test_longrope_shows_the_set_for_the_context():
    long, short = curve_of("phi-3.5"), curve_of("phi-3.5", context=4096)
    assert (long.divisor[-1], short.divisor[-1], len(long.divisor)) == (64.84, 2.84, 48)
    assert long.settings.scaling.magnitude == pytest.approx(1.190238)
    assert "short set" in legend(plots.rope_models(tiny("phi3-longrope-partial", context=32)))[0]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Llama 2", "llama-2-7b"), ("llama3.1", "llama-3.1-8b"), ("llama-3.2", "llama-3.2-1b"),
        ("LLAMA_3.2_3B", "llama-3.2-3b"), ("Qwen2.5", "qwen2.5-7b"), ("mistral", "mistral-7b-v0.2"),
        ("llama", None), ("llama-3", None), ("llama-31", None), ("qwen2", None), ("", None),
        ("Qwen3", "qwen3-0.6b"), ("qwen3.5", "qwen3.5-27b"), ("Gemma 4", "gemma-4-e2b"), ("gemma", None),
        ("DeepSeek V3", "deepseek-v3"), ("gpt-oss", "gpt-oss-120b"), ("gpt", None),
    ],
)  # fmt: skip
def test_spellings_of_presets(text, name):
    assert preset_name(text) == name


def test_a_file_comes_before_a_preset_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mistral").write_text('{"head_dim": 8, "rope_theta": 50}')
    assert curve_of("mistral").settings.theta == 50


def test_the_schemes_follow_their_formulas():
    figure = plots.rope_schemes(head_size=128, theta=5e5, factor=8, original_context=8192)
    lines, power = drawn(figure), np.arange(64) / 64
    plain = 2 * np.pi * 5e5**power
    kept = np.clip((8192 / plain - 1) / 3, 0, 1)
    assert list(lines) == ["none", "linear", "NTK", "Llama 3.1", "YaRN"]
    np.testing.assert_allclose(lines["none"], plain)
    np.testing.assert_allclose(lines["linear"], 8 * plain)
    np.testing.assert_allclose(lines["NTK"], 2 * np.pi * (5e5 * 8 ** (128 / 126)) ** power)
    np.testing.assert_allclose(lines["Llama 3.1"], plain / (kept + (1 - kept) / 8))
    np.testing.assert_allclose(lines["YaRN"][[0, -1]], plain[[0, -1]] * [1, 8])
    ax = figure.axes[0]
    widths = [ax.transData.inverted().transform_bbox(band.get_window_extent()).width for band in ax.patches]
    assert widths == pytest.approx([np.sum(kept == 1), np.sum((kept > 0) & (kept < 1)), np.sum(kept == 0)])


def test_a_model_supplies_the_numbers_and_its_own_curve():
    own, scheme = "the model's own:\nLlama 3.1 ×32", "Llama 3.1"
    lines = drawn(plots.rope_schemes(tiny_path("llama3-scaled"), show="divisor"))
    np.testing.assert_allclose(lines[own], lines[scheme], rtol=1e-6)
    assert own not in legend(plots.rope_schemes("llama-3.2", head_size=32))


def test_schemes_of_ones_own_on_ones_own_axes():
    ax = Figure().subplots()
    schemes = {"mine": rope.LongRoPE([1, 1], [2, 3], 8192), "plain": None}
    figure = plots.rope_schemes(head_size=4, theta=100, schemes=schemes, show="frequency", ax=ax)
    assert figure is ax.figure
    np.testing.assert_allclose(list(drawn(figure).values()), [[0.5, 0.1 / 3], [1, 0.1]])


def test_stored_divisors_are_recognised_only_if_the_formula_made_them():
    from_gguf, from_config = (
        read_rope(path) for path in (tiny_path("llama3-scaled"), DATA / "safetensors/llama3-scaled")
    )
    assert recognised(from_gguf) == from_config.scaling
    assert stretch_of(from_gguf) == (32, 64)
    for values in ([1, 2, 3, 4], [1, 1, 1, 1]):
        other = rope.Settings(8, 8, 1e4, rope.Divisors(values))
        assert recognised(other) == other.scaling


def test_heads_of_different_sizes_share_an_axis():
    small, large = plots.rope_models("llama-3.2-1b", "llama-3.2-3b").axes[0].lines
    np.testing.assert_allclose(small.get_xydata(), large.get_xydata()[::2])


@pytest.mark.filterwarnings("error")
def test_both_plots_label_every_rope():
    path = DATA / "configs/deepseek-v4.json"
    main, compress = drawn(plots.rope_models(path)).items()
    assert main[0].startswith("deepseek-v4, main:") and compress[0].startswith("deepseek-v4, compress:")
    np.testing.assert_allclose(main[1], 2 * np.pi * 1e4 ** (np.arange(32) / 32))
    figure = plots.rope_schemes(path)
    own = {name.split(":")[0]: values for name, values in drawn(figure).items()}
    np.testing.assert_allclose([own["its main layers"], own["its compress layers"]], [main[1], compress[1]])
    assert "65,536 tokens stretched ×16" in figure.axes[0].get_title(loc="left")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plot", [plots.rope_models, plots.rope_schemes])
@pytest.mark.parametrize("show", ["wavelength", "frequency", "divisor"])
def test_pairs_that_do_not_turn_are_marked_and_leave_the_axis_alone(tmp_path, plot, show):
    figure = plot(gemma4_gguf(tmp_path), show=show)
    png(figure)
    low, high = figure.axes[0].get_ylim()
    assert 1e-6 < low < high < 1e6
    assert "these pairs do not turn" in [text.get_text() for text in figure.axes[0].texts]
    assert np.isfinite(figure.axes[0].lines[0].get_ydata()).sum() == 64


def test_a_loaded_model_is_drawn_as_it_was_loaded():
    model = load(DATA / "families/gemma3.gguf", backend="numpy", rope_theta=500, rope_scaling=rope.Linear(2))
    full, sliding = drawn(plots.rope_models(model, show="frequency")).items()
    assert "full_attention" in full[0] and "sliding_attention" in sliding[0]
    power = -np.arange(16) / 16
    np.testing.assert_allclose([full[1], sliding[1]], [500**power / 2, 1e4**power])


@pytest.mark.parametrize("show", [plots.rope_models, plots.rope_schemes, RopeDials, ScalingExplorer])
def test_a_loaded_model_with_no_rope(tmp_path, show):
    granite = altered(tmp_path, "granite", {"granite.rope.scaling.finetuned": False})
    for path in (granite, DATA / "families/gpt2.gguf"):
        model = load(path, backend="numpy")
        with refused("has no RoPE"):
            show(model)


def test_a_linear_factor_stretches_the_stated_length(tmp_path):
    config = dict(
        model_type="llama", max_position_embeddings=4096, rope_scaling=dict(type="linear", factor=4)
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    stated = {
        "context_length": 16384,
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 4096,
    }
    for source in (
        tmp_path / "config.json",
        gguf_of(tmp_path, "llama", {"rope.scaling.factor": 4.0}),
        gguf_of(tmp_path, "qwen2", stated),
    ):
        ax = plots.rope_schemes(source).axes[0]
        assert "trained on 4,096" in [text.get_text() for text in ax.texts]
        assert "4,096 tokens stretched ×4" in ax.get_title(loc="left")


def test_no_name_comes_twice(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "m.json").write_text('{"head_dim": 8, "rope_theta": 50}')
    curves = curves_of(
        [
            tmp_path / "a/m.json",
            tmp_path / "b/m.json",
            "mistral",
            "mistral",
            DATA / "safetensors/qwen2/config.json",
        ]
    )
    assert len({curve.name for curve in curves}) == 5 and curves[-1].name == "qwen2"


@pytest.mark.filterwarnings("error")
def test_names_stay_text():
    names = [r"$\bad{$", "_hidden", "模型\n", "x" * 500]
    figure = plots.rope_models(dict.fromkeys(names, "llama-2"))
    figure.savefig(io.BytesIO(), format="svg")
    assert [text.split(":")[0] for text in legend(figure)[:3]] == [r"$\bad{$", "_hidden", r"\u6a21\u578b\n"]
    png(figure)
    assert figure.axes[0].get_legend().get_window_extent().x1 <= figure.bbox.x1


@pytest.mark.filterwarnings("error")
def test_every_family_and_the_smallest_head_can_be_drawn():
    figures = [plots.rope_models([tiny_path(name) for name in TINY]), plots.rope_schemes(head_size=2)]
    assert len(legend(figures[0])) == len(TINY)
    assert all(png(figure).startswith(b"\x89PNG") for figure in figures)


@pytest.mark.parametrize(
    ("plot", "message"),
    [
        (lambda: plots.rope_models(), "at least one model"),
        (lambda: plots.rope_models("lama-2"), "neither a file nor a preset: smollm2"),
        (lambda: plots.rope_models("absent/model.gguf"), "model.gguf"),
        (lambda: plots.rope_models(128), "not 128"),
        (lambda: plots.rope_models("llama-2", show="angle"), "show must be one of"),
        (lambda: plots.rope_models("llama-2", context=0), "context must be"),
        (lambda: plots.rope_schemes(head_size=63), "must be even"),
        (lambda: plots.rope_schemes(head_size="64"), "whole number"),
        (lambda: plots.rope_schemes(theta=0), "theta must be"),
        (lambda: plots.rope_schemes(factor=float("nan")), "factor must be"),
        (lambda: plots.rope_schemes(schemes=[rope.NTK(2)]), "must be a dict"),
        (lambda: plots.rope_schemes(schemes={"a": "yarn"}), "A scheme must be"),
    ],
)
def test_bad_input(plot, message):
    with refused(message):
        plot()
