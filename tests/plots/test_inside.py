import numpy as np
import pytest

from llamalab import plots
from llamalab.backends.reference import softmax
from llamalab.drawing.style import png
from llamalab.plots.inside import guesses_by_block
from llamalab.plots.tokens import token_label
from tests.support import TINY, expected, refused, tiny


@pytest.mark.parametrize("name", [name for name in TINY if "Q4" not in name])
def test_the_last_guesses_are_those_of_transformers(name):
    ids, logits = expected(name)
    best, probability = guesses_by_block(tiny(name), ids, len(ids))
    np.testing.assert_array_equal(best[-1], logits.argmax(axis=-1))
    np.testing.assert_allclose(probability[-1], softmax(logits).max(axis=-1), rtol=1e-3)


@pytest.mark.parametrize("name", ["granite", "qwen2-Q4_K_M"])
def test_each_row_is_the_model_without_its_later_blocks(name):
    model, ids = tiny(name), expected(name)[0][:7]
    (ax, _), blocks = plots.best_guesses(model, ids, last=4).axes, model.config.blocks
    shown = ax.images[0].get_array()
    assert shown.shape == (blocks + 1, 4) and len(ax.texts) == shown.size
    for row in range(blocks + 1):
        edits = {f"blk.{block}.*_out": np.zeros_like for block in range(row, blocks)}
        logits = model.trace(ids, keep="logits", edits=edits)["logits"][-4:]
        np.testing.assert_allclose(shown[row], softmax(logits).max(axis=-1), rtol=1e-3)


def test_tokens_are_drawn_as_text():
    _, ax = plots.subplots()
    figure = plots.best_guesses(tiny("qwen2"), "$^$ 語", ax=ax)
    assert figure is ax.figure and png(figure)
    assert not any(text.get_parse_math() for text in [*ax.texts, *ax.get_xticklabels()])


def test_new_queries_against_a_cache_are_labelled_with_the_last_tokens():
    model = tiny("qwen2")
    ids, cache = model.tokenizer.encode("a1b2c"), model.new_cache()
    model.logits(ids[:-2], cache=cache)
    shares = model.trace(ids[-2:], cache=cache)["blk.0.attn_weights"][0]
    ax = plots.attention_map(model.tokenizer, ids, shares).axes[0]
    labels = [token_label(model.tokenizer, token) for token in ids]
    assert [text.get_text() for text in ax.get_xticklabels()] == labels
    assert [text.get_text() for text in ax.get_yticklabels()] == labels[-2:]
    assert np.argwhere(ax.images[0].get_array().mask).tolist() == [[0, len(ids) - 1]]


def test_attention_that_leaks_into_the_future_is_not_hidden():
    ax = plots.attention_map(tiny().tokenizer, [5, 6], np.full((2, 2), 0.5)).axes[0]
    assert ax.images[0].get_array().count() == 4


def test_bad_input():
    model = tiny("qwen2")
    for arguments, options, words in [
        (("hi", model), {}, "Expected a model"),
        ((model, ""), {}, "empty"),
        ((model, "hi"), {"last": 0}, "last must be"),
        ((model, "hi"), {"last": 1000}, "at most 64"),
    ]:
        with refused(words):
            plots.best_guesses(*arguments, **options)
    for weights, words in [(np.ones((4, 2, 2)), "one head"), (np.eye(3), "2 ids"), (-np.eye(2), "softmax")]:
        with refused(words):
            plots.attention_map(model.tokenizer, [5, 6], weights)
    with refused("Expected a tokenizer"):
        plots.attention_map(model.config, [5, 6], np.eye(2))
