import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from llamalab import plots
from llamalab.plots.tokens import token_label
from tests.support import python, refused, tiny


def test_bars_are_the_probabilities_in_order():
    ax = Figure().subplots()
    assert plots.next_tokens(tiny().tokenizer, [0.1, 0.5, 0.15, 0.25], top=2, ax=ax) is ax.figure
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([0.5, 0.25, 0.25])
    assert ax.get_yticklabels()[-1].get_text() == "2 others"


@pytest.mark.filterwarnings("error")  # matplotlib warns of a character that it cannot draw
def test_awkward_tokens_are_drawn_as_text(default_model):
    tokenizer = default_model.tokenizer
    ids = sorted({token for text in ["$$", "\\", "\n", "\t", "的", "🦙"] for token in tokenizer.encode(text)})
    probabilities = np.zeros(len(tokenizer))
    probabilities[ids] = 1 / len(ids)
    figure = plots.next_tokens(tokenizer, probabilities, reshaped=probabilities, top=len(ids))
    figure.savefig(io.BytesIO())
    assert {"$$", "↵", "\\t", "\\u7684"} <= {label.get_text() for label in figure.axes[0].get_yticklabels()}
    assert token_label(tokenizer, len(tokenizer)) == "[49152]"


@pytest.mark.parametrize(
    ("values", "message"), [([2.0, -1.0], "softmax"), ([[0.5, 0.5]], "one row"), ("ab", "numbers")]
)
def test_only_a_distribution_is_accepted(values, message):
    with refused(message):
        plots.next_tokens(tiny().tokenizer, values)


def test_the_map_has_the_models_sizes():
    config = tiny().config
    texts = [text.get_text() for text in plots.course_map(config).axes[0].texts]
    assert f"Model: {config.blocks} blocks" in texts and f"{config.vocabulary:,}\nlogits" in texts


@pytest.mark.slow
def test_plotting_leaves_matplotlib_as_it_was():
    script = (
        "import sys, matplotlib; before = matplotlib.rcParams.copy()\n"
        "from llamalab import plots\n"
        "assert plots.subplots()[0]._repr_png_()[0].startswith(b'\\x89PNG')\n"
        "assert 'matplotlib.pyplot' not in sys.modules\n"
        "assert dict.__eq__(before, matplotlib.rcParams)"
    )
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr
