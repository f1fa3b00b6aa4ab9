"""The figures of lessons 18 and 19: their numbers against the model's, and then in Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import widgets
from llamalab.backends.reference import softmax
from llamalab.plots.tokens import percent, token_label
from tests.browser import drag, point_at
from tests.support import refused, tiny

PROMPT, AT, SHORT = "The lamp", "blk.0.out", dict(max_tokens=12, temperature=0)


@pytest.fixture(scope="module")
def model():
    return tiny()


@pytest.fixture(scope="module")
def draft(model):
    """Often right, and often not."""
    down = model.weights.blocks[1].ffn_down.weight.to_float32()
    return model.with_weights(
        {"blk.1.ffn_down.weight": 0.6 * down, "output_norm.weight": 30 * model.weights.output_norm}
    )


@pytest.fixture(scope="module")
def vector(model):
    return model.trace([5, 9, 7])[AT][-1]


def only(*allowed):
    return lambda ids, logits: np.where(np.isin(np.arange(len(logits)), allowed), logits, -np.inf)


def steered(model, vector, strength, prompt=PROMPT):
    return model.with_edits({AT: lambda x: x + strength * vector}).generate(prompt, **SHORT)


def test_the_viewer_counts_the_passes_that_the_model_made(model, draft):
    passes = []
    counted = model.with_ops(embed=lambda table, ids: passes.append(len(ids)) or table[ids])
    frame = widgets.DraftViewer(counted, PROMPT, draft=draft, **SHORT)._frame
    result = model.generate(PROMPT, draft=draft, **SHORT)
    assert 0 < result.accepted < result.drafted
    wanted = (
        f"12 tokens in {len(passes)} passes. {result.accepted} of {result.drafted} guesses were accepted."
    )
    assert frame["caption"] == wanted
    assert "".join(token["text"] for token in frame["tokens"]) == model.generate(PROMPT, **SHORT).text


def test_the_mask_shows_the_step_that_ends_the_reply(model):
    eos = model.tokenizer.eos_id
    (step,) = widgets.TokenMask(model, [5, 9], only(eos))._frame["steps"]
    assert step["kept"] == pytest.approx(softmax(model.logits([5, 9])[-1])[eos], rel=1e-4)
    assert [(bar["label"], bar["left"]) for bar in step["bars"] if bar["allowed"] or bar["chosen"]] == [
        (token_label(model.tokenizer, eos), 1)
    ]


def test_editing_a_chat_replaces_its_last_message(model, vector):
    chat = [{"role": "user", "content": "Hi"}]
    figure = widgets.SteeringSlider(model, chat, vector, AT, **SHORT)
    figure._set({"prompt": "Hello"})
    figure.wait()
    wanted = steered(model, vector, 1, [{"role": "user", "content": "Hello"}])
    assert "".join(token["text"] for token in figure._frame["steered"]) == wanted.text
    assert chat[0]["content"] == "Hi"


def test_what_does_not_fit_is_refused(model, vector):
    with refused("has the shape"):
        widgets.SteeringSlider(model, PROMPT, vector[1:], AT)
    with refused("Nothing in the trace"):
        widgets.SteeringSlider(model, PROMPT, vector, "blk.9.out")
    with refused("no setting 'cache'"):
        widgets.DraftViewer(model, PROMPT, cache=None)
    with refused("masked every token"):
        widgets.TokenMask(model, PROMPT, only())
    with refused("no tokens"):
        widgets.TokenMask(model, PROMPT, only(5), max_tokens=0)


def test_the_viewer_in_a_browser(model, draft, saved):
    page = saved(widgets.DraftViewer(model, PROMPT, draft=draft, **SHORT), width=380)
    drag(page.get_by_label("guesses"), 0)
    tokens = list(stream := model.stream(PROMPT, draft=draft, draft_tokens=1, **SHORT))
    expect(page.locator(".caption")).to_contain_text(
        f"{stream.result.accepted} of {stream.result.drafted} guesses"
    )
    expect(page.locator(".accepted")).to_have_count(stream.result.accepted)
    wrong = next(token.rejected[0] for token in tokens if token.rejected)
    point_at(page.locator(".rejected").first)
    expect(page.locator(".readout")).to_contain_text(
        f"the draft guessed {token_label(model.tokenizer, wrong)}"
    )
    drag(page.get_by_label("passes"), 0)
    expect(page.locator(".own").first).to_be_hidden()


@pytest.mark.parametrize("length", [3, 4, 5, 6])  # so that the stop token is guessed, and is not
def test_the_viewer_counts_the_pass_that_ends_the_reply(length, saved):
    model, passes = tiny(), []
    down = model.weights.blocks[1].ffn_down.weight.to_float32()
    draft = model.with_weights(
        {"blk.1.ffn_down.weight": 0.6 * down, "output_norm.weight": 30 * model.weights.output_norm}
    )
    model.tokenizer.stop_ids = frozenset([model.generate(PROMPT, **SHORT).ids[length]])
    counted = model.with_ops(embed=lambda table, ids: passes.append(len(ids)) or table[ids])
    result = counted.generate(PROMPT, draft=draft, **SHORT)
    assert result.stop_reason == "stop_token"
    page = saved(widgets.DraftViewer(model, PROMPT, draft=draft, **SHORT))
    assert (
        page.locator(".caption")
        .inner_text()
        .startswith(
            f"{len(result.ids)} tokens in {len(passes)} passes. "
            f"{result.accepted} of {result.drafted} guesses were accepted."
        )
    )
    assert page.locator(".accepted").count() == result.accepted


def test_the_mask_shows_the_models_own_probabilities_under_a_penalty(model):
    prompt = [5, 9, 5, 9]
    figure = widgets.TokenMask(model, prompt, only(5, 9, 7), repetition_penalty=3, max_tokens=4)
    kept = softmax(model.logits(prompt)[-1])[[5, 9, 7]].sum()
    assert figure._frame["steps"][0]["kept"] == pytest.approx(kept, rel=1e-4)
    reply = model.generate(
        prompt, logits_processor=only(5, 9, 7), repetition_penalty=3, max_tokens=4, temperature=0
    )
    labels = [token_label(model.tokenizer, token) for token in reply.ids]
    assert [step["label"] for step in figure._frame["steps"]] == labels


def test_the_mask_names_the_stop_token_that_was_drawn():
    model = tiny()
    model.tokenizer.stop_ids = frozenset([5, 9])

    def nearly_even(ids, logits):
        return only(5, 9)(ids, 0.01 * np.arange(len(logits)))

    figures = [widgets.TokenMask(model, [7], nearly_even, temperature=1, seed=seed) for seed in range(6)]
    assert len({figure._frame["steps"][0]["label"] for figure in figures}) == 2


def test_an_empty_reply_is_given_no_loss(model, vector):
    assert "0.00" not in widgets.SteeringSlider(model, PROMPT, vector, AT, max_tokens=0)._frame["caption"]


def test_the_mask_in_a_browser(model, saved):
    ids = [model.tokenizer.encode(text, bos=False)[-1] for text in ("a<", "a&")]
    prompt, reply = (
        model.tokenizer.encode(PROMPT),
        model.generate(PROMPT, logits_processor=only(*ids), **SHORT),
    )
    kept = [softmax(row)[ids].sum() for row in model.logits(prompt + reply.ids)[len(prompt) - 1 :]]
    page = saved(widgets.TokenMask(model, PROMPT, only(*ids), **SHORT), dark=True)
    expect(page.locator(".token")).to_have_text([token_label(model.tokenizer, token) for token in reply.ids])
    drag(page.get_by_label("step"), 1)
    expect(page.locator(".caption")).to_contain_text(f"2 of 320 tokens allowed, with {percent(kept[11])}")
    point_at(page.locator(".token").nth(3))
    expect(page.locator(".readout")).to_contain_text(
        f"Step 4: 2 of 320 tokens allowed, with {percent(kept[3])}"
    )
    page.locator(".stage").press("Enter")
    expect(page.locator(".value")).to_have_text("4")


def test_the_slider_in_a_browser(model, vector, saved):
    page = saved(widgets.SteeringSlider(model, PROMPT, vector, AT, strengths=[-3, 1], **SHORT))
    drag(page.get_by_label("strength"), 0)
    wanted, plain = steered(model, vector, -3), model.generate(PROMPT, **SHORT)
    assert wanted.ids != plain.ids
    loss = -model.log_probs(wanted.ids, prefix=PROMPT).mean()
    expect(page.locator(".caption")).to_contain_text(f"the steered reply a loss of {loss:.2f}")
    assert [page.locator(part).text_content() for part in (".plain", ".steered")] == [plain.text, wanted.text]
    point_at(page.locator(".steered span:visible").first)
    expect(page.locator(".readout")).to_contain_text("with the vector")
