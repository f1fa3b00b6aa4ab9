"""The figures of lessons 15 to 17: their numbers, and then the same numbers read from a browser."""

import re
from itertools import pairwise, product
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import measure, widgets
from llamalab.course.lessons.lesson15 import evict
from llamalab.course.lessons.lesson17 import schedule
from llamalab.course.lessons.serving import serve
from llamalab.course.simulations import online_softmax
from tests.browser import drag, point_at
from tests.support import refused, tiny, tiny_path
from tests.widgets.figures import crowded_labels

IDS = list(range(5, 25))
FIVE = [(1, 2), (1, 7), (1, 3), (1, 4), (1, 3)]
MARKUP = "<img src=x> & <b>"


def frame(figure, **changes):
    figure._set(changes)
    figure.wait()
    return figure._frame


@pytest.mark.parametrize("name", ["llama2", "gpt2", "gemma3"])
def test_a_policys_perplexity_is_that_of_a_cache_that_really_evicts(name):
    model, sinks = tiny(name), int(name != "gemma3")  # its own window counts slots, and the mask positions
    cache, losses = model.new_cache(4 + sinks), []
    for token, following in pairwise(IDS):
        evict(cache, 1, 4 + sinks, sinks)
        logits = model.logits([token], cache=cache)[0].astype(float)
        losses.append(np.logaddexp.reduce(logits) - logits[following])
    data = frame(widgets.CachePolicy(model, IDS), window=4, sinks=sinks)
    shown = [float(text.replace(",", "")) for text in re.findall(r"[\d,]+\.\d", data["caption"])]
    assert shown == pytest.approx([np.exp(np.mean(losses)), measure.perplexity(model, IDS)], rel=1e-3)
    assert data["held"][-1] == [0] * sinks + [16, 17, 18, 19]
    np.testing.assert_allclose(np.nansum(data["shares"], axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("name", ["llama2", "gemma3"])
def test_each_tile_has_the_online_softmaxs_state_and_the_last_gives_the_models_shares(name):
    trace = tiny(name).trace(IDS)
    steps = frame(widgets.FlashTiles(tiny(name), IDS, head=1), tile=8)["steps"]
    assert [(s["row"], s["column"]) for s in steps] == [(0, 0), (8, 0), (8, 8), (16, 0), (16, 8), (16, 16)]
    row, state = trace["blk.0.attn_scores"][1, -1], (-1e30, 0)
    for step in steps[3:]:
        state = online_softmax(*state, row[step["column"] :][:8])
        assert step["total"][-1] == pytest.approx(state[1], rel=1e-5)
    shares = np.exp(row - steps[-1]["best"][-1]) / steps[-1]["total"][-1]
    np.testing.assert_allclose(shares, trace["blk.0.attn_weights"][1, -1], atol=1e-6)


def test_the_timeline_of_five_requests_two_at_a_time_as_worked_by_hand():
    figure = widgets.BatchTimeline(FIVE, {1: 1, 8: 1})
    for policy, began, ended in [
        ("continuous", [0, 0, 2, 5, 7], [2, 7, 5, 9, 10]),
        ("static", [0, 0, 7, 7, 11], [2, 7, 10, 11, 14]),
    ]:
        data = frame(figure, batching=policy, max_seqs=2)
        assert data["began"] == began and [times[-1] for times in data["tokens_at"]] == ended
        assert {"policy": policy, "seats": 2, "throughput": 19 / ended[-1], "latency": 1} in data["points"]


def test_a_long_prompt_is_read_in_chunks_while_the_other_reply_goes_on():
    data = frame(widgets.BatchTimeline([(1, 4), (70, 1)], {1: 1}), max_seqs=2, max_tokens=32)
    assert [times.tolist() for times in data["tokens_at"]] == [[32, 64, 73, 74], [73]]


def passes_of_the_lessons_server(prompts, policy, max_seqs, max_tokens):
    """Lesson 17's `serve`, on a model that counts down to its stop token."""
    passes = []

    def step(feeds):
        passes.append(feeds)
        return {request: np.eye(64)[ids[-1] - 1] for request, ids in feeds.items()}

    def scheduler(running, waiting):
        return schedule(running, {} if running and policy == "static" else waiting, max_seqs, max_tokens)

    serve(prompts, SimpleNamespace(step=step, release=lambda request: None), scheduler, {0}, 64)
    return len(passes)


def test_the_timeline_takes_as_many_passes_as_the_lessons_server_at_every_setting(saved):
    requests = [(35, 48), (37, 8), (37, 8), (5, 8), (300, 30), (37, 1), (20, 8), (37, 9), (36, 48)]
    prompts = [[reply] * prompt for prompt, reply in requests]
    page = saved(widgets.BatchTimeline(requests, {1: 1}))
    for policy in ("static", "continuous"):
        page.get_by_label("batching").select_option(policy)
        for (across, max_seqs), (down, max_tokens) in product(
            enumerate([1, 2, 4, 8, 16]), enumerate([32, 128, 512])
        ):
            page.get_by_label("max_seqs").fill(str(across))
            page.get_by_label("max_tokens").fill(str(down))
            passes = passes_of_the_lessons_server(prompts, policy, max_seqs, max_tokens)
            expect(page.locator(".caption")).to_contain_text(f"Simulated: {passes} passes")


def test_a_prompt_that_fills_its_last_block_can_share_it_with_a_longer_one():
    figure = widgets.BlockTable(tiny(), [[1, 2, 3, 4], [1, 2, 3, 4, 5], [1, 2, 3, 4]], [1, 1, 1])
    assert frame(figure, share=True, **{"block size": 4})["tables"] == [[0], [0, 1], [2]]


@pytest.mark.parametrize(
    "call", [f"FlashTiles(model, {IDS})", f"BlockTable(model, [{IDS}])"], ids=["tiles", "table"]
)
def test_the_first_play_starts_at_the_beginning(call, saved):
    page = saved(eval(f"widgets.{call}", {"widgets": widgets, "model": tiny()}))
    first_shown = page.locator(".Slider:has(.play)").evaluate(
        """async (box) => {
            const slider = box.querySelector("input"), opening = slider.value;
            box.querySelector(".play").click();
            while (slider.value === opening) await new Promise(requestAnimationFrame);
            return slider.valueAsNumber;
        }"""
    )
    assert first_shown <= 1  # a slow first frame may carry it one step on


def test_blocks_are_shared_only_after_the_same_beginning_and_are_used_again():
    prompts = [[1, 2, 3, 4, 5, 6, 7, 8, 9], [1, 2, 3, 4, 9, 9, 9, 9, 9], [2, 2, 3, 4, 5, 6, 7, 8, 9]]
    figure = widgets.BlockTable(tiny(), prompts, [1, 6, 2])
    assert frame(figure, **{"block size": 4})["in_use"].tolist() == [36, 24, 12, 12, 16, 16, 0]
    data = frame(figure, share=True)
    assert data["in_use"].tolist() == [32, 24, 12, 12, 16, 16, 0]
    assert data["stored"].tolist() == [23, 20, 11, 12, 13, 14, 0]
    first, second, third = data["tables"]
    assert first == [0, 1, 2] and second[:3] == [0, 3, 4] and third == [5, 6, 7] and second[3] in third


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: widgets.CachePolicy(tiny(), [1]), "2 to 64 tokens"),
        (lambda: widgets.CachePolicy(tiny("qwen35"), IDS), "recurrent state"),
        (lambda: widgets.FlashTiles(tiny(), IDS * 4), "the text has 80"),
        (lambda: widgets.FlashTiles(tiny(), IDS, head=99), "no head 99"),
        (lambda: widgets.FlashTiles(tiny("qwen35"), IDS), "Block 0 .* is recurrent"),
        (lambda: widgets.BatchTimeline([], {1: 1}), "number of requests"),
        (lambda: widgets.BatchTimeline([5, 7], {1: 1}), "is a pair"),
        (lambda: widgets.BatchTimeline(FIVE, 0.01), "must map"),
        (lambda: widgets.BatchTimeline(FIVE, {1: 0}), "above 0"),
        (lambda: widgets.BlockTable(tiny(), "Hello"), "list of prompts"),
        (lambda: widgets.BlockTable(tiny(), [IDS, []]), "Prompt 1: .* prompt tokens"),
        (lambda: widgets.BlockTable(tiny(), [IDS], [3, 4]), "2 reply_tokens for 1"),
    ],
)
def test_bad_input_is_named(make, message):
    with refused(message):
        make()


def use_the_policy(figure):
    drag(figure.get_by_label("sinks"), 0.5)
    expect(figure.locator(".slot")).to_have_count(9)
    drag(figure.get_by_label("window"), 0)
    expect(figure.locator(".caption")).to_contain_text("with 3 slots")
    point_at(figure.locator(".slot").nth(1))
    expect(figure.locator(".readout")).to_contain_text("slot 1: position 18")


def use_the_tiles(figure):
    drag(figure.get_by_label("tile size"), 1)
    expect(figure.locator(".caption")).to_contain_text("256 of the 400 scores")
    drag(figure.get_by_label("step"), 1)
    expect(figure.locator(".caption")).to_contain_text("Query 19")
    point_at(figure.locator(".tile"), 0.1, 0.9)
    expect(figure.locator(".readout")).to_contain_text(re.compile(r"query 19 .*\s+key 16 .*\s+score"))
    shown = figure.locator(".readout").inner_text().rpartition("running sum ")[2]
    shares = tiny().trace(IDS)["blk.0.attn_weights"][0, -1]
    assert float(shown) == pytest.approx(1 / shares.max(), rel=5e-3)


def use_the_timeline(figure):
    drag(figure.get_by_label("max_seqs"), 1 / 3)
    expect(figure.locator(".caption")).to_contain_text("10 passes")
    figure.get_by_label("batching").select_option("static")
    expect(figure.locator(".caption")).to_contain_text("14 passes")
    point_at(figure.locator(".prefill").last)
    expect(figure.locator(".readout")).to_contain_text("first token at 12 s, last at 14 s")
    point_at(figure.locator("circle").first)
    expect(figure.locator(".readout")).to_contain_text("max_seqs 1 continuous: 1 tokens/s, 1,000 ms a token")


def use_the_table(figure):
    drag(figure.get_by_label("pass"), 0)
    expect(figure.locator(".caption")).to_contain_text("64 slots are taken, and 40")
    figure.get_by_label("share a prefix").check()
    expect(figure.locator(".caption")).to_contain_text("48 slots are taken, and 24")
    point_at(figure.locator(".block").first)
    expect(figure.locator(".readout")).to_contain_text("block 0: 16 of 16 slots, for A, B")


FIGURES = {
    f"CachePolicy(model, {IDS})": use_the_policy,
    f"FlashTiles(model, {IDS})": use_the_tiles,
    f"BatchTimeline({FIVE}, {{1: 1, 8: 1}})": use_the_timeline,
    f"BlockTable(model, [{IDS}] * 2)": use_the_table,
}


@pytest.mark.parametrize("call", FIGURES, ids=lambda call: call.partition("(")[0])
def test_saved_for_the_book_on_a_phone(call, saved):
    page = saved(eval(f"widgets.{call}", {"widgets": widgets, "model": tiny()}), width=360, dark=True)
    FIGURES[call](page.locator(".llamalab-saved"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("width", [360, 800])
@pytest.mark.parametrize("call", FIGURES, ids=lambda call: call.partition("(")[0])
def test_no_label_lies_on_another(call, width, saved):
    page = saved(eval(f"widgets.{call}", {"widgets": widgets, "model": tiny()}), width=width)
    assert crowded_labels(page) == []


def test_a_prompts_text_stays_text(saved):
    figure = widgets.BlockTable(tiny(), [MARKUP])
    frame(figure, **{"block size": 64})
    page = saved(figure)
    point_at(page.locator(".block").first)
    expect(page.locator(".readout")).to_contain_text(MARKUP)


def test_live_in_jupyterlab(lab):
    setup = f"from llamalab import load, widgets\nmodel = load({str(tiny_path())!r}, backend='numpy')"
    page = lab.run(setup, *(f"widgets.{call}" for call in FIGURES))
    for index, use in enumerate(FIGURES.values()):
        use(page.locator(".llamalab-live").nth(index))
