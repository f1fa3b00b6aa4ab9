"""The dials' tables agree with the sampler, and their bars with a formula."""

import itertools

import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import widgets
from llamalab.backends.sampling import Sampler
from llamalab.generation.choosing import Chooser
from tests.support import refused, tiny
from tests.widgets.figures import HOSTILE, crowded_labels, fits, kept_tokens


@pytest.mark.parametrize("reshape", [np.copy, np.round, np.zeros_like], ids=["plain", "ties", "level"])
def test_the_count_is_that_of_the_tokens_that_the_sampler_can_draw(reshape):
    dials = widgets.SamplingDials(tiny().with_edits({"logits": reshape}), "Hello", top_k=500, top_p=0)
    for temperature in (0.0, 0.05, 0.7, 2.0):
        dials._set({"temperature": temperature})
        for cuts in itertools.product((0, 1, 7, 100, 500), (0.0, 0.01, 0.37, 0.93, 1.0), (0.0, 0.05, 1.0)):
            for name, value in zip(("top_k", "top_p", "min_p"), cuts, strict=True):
                dials._sliders[name].take(value)
            chances = Chooser(None, [], Sampler(temperature, *cuts), [], None).chances(dials._logits)
            assert kept_tokens(dials) == np.count_nonzero(chances), (temperature, cuts)


def test_every_dial_moves_the_bars_with_no_python(saved):
    model = tiny()
    logits = np.sort(model.logits(model.tokenizer.encode(HOSTILE))[-1].astype(float))[::-1]
    own = np.exp(logits) / np.exp(logits).sum()
    page = saved(widgets.SamplingDials(model, HOSTILE), width=340)
    expect(page.get_by_label("prompt")).to_have_value(HOSTILE)

    def expect_the_best(count, temperature):
        caption = f"{count} of 320 tokens can be drawn. They hold {own[:count].sum():.1%} of"
        expect(page.locator(".caption")).to_contain_text(caption)
        odds = np.exp(logits / temperature) * (np.arange(320) < count)
        shares = np.append(odds[:10], odds[10:].sum()) / odds.sum()
        expect(page.locator(".share")).to_have_text([f"{share:.1%}" if share else "cut" for share in shares])

    page.get_by_label("temperature").fill("30")  # 1.5
    page.get_by_label("top-k").fill("40")
    expect_the_best(40, 1.5)
    page.get_by_label("top-p").fill("59")  # 0.6, of what top-k left
    odds = np.exp((logits[:40] - logits[0]) / 1.5)
    expect_the_best(1 + np.sum(np.cumsum(odds) < 0.6 * odds.sum()), 1.5)
    page.get_by_label("min-p").fill("70")
    expect_the_best(np.sum(odds >= 0.7), 1.5)
    fits(page.locator("body"))
    assert crowded_labels(page) == []


def test_the_dials_take_a_penalty_and_processors():
    model = tiny()
    seen = model.tokenizer.encode("Hi")[-1]

    def above_one(ids, logits):
        return np.where(logits > 1, logits, -np.inf)

    level = model.with_edits({"logits": lambda x: np.where(np.isin(np.arange(320), [seen, 7]), 1.5, 0 * x)})
    dials = widgets.SamplingDials(level, "Hi", logits_processor=above_one, repetition_penalty=1.2)
    assert kept_tokens(dials) == 2
    dials._set({"repetition_penalty": 2})
    assert kept_tokens(dials) == 1
    with refused("repetition_penalty must be"):
        widgets.SamplingDials(model, "Hi", repetition_penalty=0)


def test_a_broken_model_is_refused():
    with refused("logits hold NaN"):
        widgets.SamplingDials(tiny().with_edits({"logits": lambda x: x * np.nan}), "Hi")
