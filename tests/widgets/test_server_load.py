"""Lesson 23's figure: its numbers, and the same numbers read from a browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import widgets
from llamalab.course.load import random_requests
from tests.browser import drag, point_at
from tests.support import refused
from tests.widgets.figures import crowded_labels, fits


def test_when_each_token_takes_a_second_the_capacity_follows_from_the_count_of_tokens():
    tokens = [request.prompt + request.reply - 1 for request in random_requests(1000, 1)]
    data = widgets.ServerLoad({1: 1}, 500, 200)._frame
    assert data["capacity"] == pytest.approx(1 / np.mean(tokens))
    for run in data["runs"]:
        good = (run["ttfts"] <= 500) & (run["gaps"] <= 200)
        assert run["goodput"] == pytest.approx(run["throughput"] * good.mean())
        assert run["throughput"] == pytest.approx(min(run["load"] / 100, 1) * data["capacity"], rel=0.15)


def test_a_limit_must_be_above_zero():
    with refused("ttft_limit"):
        widgets.ServerLoad({1: 1}, 0, 1)


def test_overload_makes_requests_late_and_a_small_pool_preempts_them(saved):
    page = saved(widgets.ServerLoad({1: 0.007, 8: 0.02, 128: 0.2}, 0.6, 0.3), width=360)
    figure, caption = page.locator("body"), page.locator(".caption")
    fits(figure)
    assert crowded_labels(figure) == []
    drag(page.get_by_label("load", exact=True), 0)
    expect(caption).to_contain_text("300 of the 300 requests are good. Preemptions: 0.")
    expect(page.locator("circle.good")).to_have_count(300)
    point_at(page.locator("circle.good").nth(150))
    expect(page.locator(".readout")).to_contain_text("longest gap")
    drag(page.get_by_label("load", exact=True), 1)
    expect(page.locator("circle.bad").nth(200)).to_be_attached()
    drag(page.get_by_label("pool (slots)"), 0)
    expect(caption).not_to_contain_text("Preemptions: 0.")
