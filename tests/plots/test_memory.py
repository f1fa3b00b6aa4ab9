import pytest

from llamalab import measure, plots
from llamalab.drawing.style import png
from tests.support import altered, refused, tiny_path


def test_the_file_map_covers_the_file_once():
    (ax,) = plots.file_map(tiny_path()).axes
    spans = sorted(
        tuple(path.get_extents().intervalx) for bars in ax.collections for path in bars.get_paths()
    )
    assert ax.get_xlabel() == "offset in the file (kB)"
    assert [start for start, _ in spans] == pytest.approx([0] + [end for _, end in spans[:-1]])
    assert spans[-1][1] == pytest.approx(tiny_path().stat().st_size / 1000)


def test_bars_end_at_the_weights_plus_the_cache():
    figure, ax = plots.subplots()
    assert plots.memory_bars(measure.memory_table("llama-3.2-1b"), context=8192, budget=4e9, ax=ax) is figure
    ends = [bar.get_x() + bar.get_width() for bar in ax.containers[-1]]
    assert ends == pytest.approx([4.943 + 0.268, 2.472 + 0.268], abs=1e-3)
    assert [text.get_text() for text in ax.get_legend().texts][-2:] == ["F16 cache", "budget"]


def test_bars_of_a_source_name_the_type_and_the_engine_of_their_cache():
    (ax,) = plots.memory_bars("gemma-3-4b", context=32_768, cache_type="f32", engine="llamalab").axes
    assert ax.containers[-1][0].get_width() == pytest.approx(32_768 * 34 * 2 * 4 * 256 * 4 / 1e9)
    assert ax.get_legend().texts[-1].get_text() == "F32 cache" and "llamalab's cache" in ax.get_xlabel()
    assert "Q4_K_M" in [label.get_text() for label in ax.get_yticklabels()]


def test_a_name_is_not_read_as_a_formula(tmp_path):
    figure = plots.memory_bars(measure.memory_table(altered(tmp_path, metadata={"general.name": r"$\oops$"})))
    assert png(figure) and figure.axes[0].get_title("left") == r"$\oops$"


def test_refusals():
    with refused("named shapes"):
        plots.memory_bars("llama")
    with refused("context"):
        plots.memory_bars(measure.memory_table("llama-3.2-1b"), context=-1)
