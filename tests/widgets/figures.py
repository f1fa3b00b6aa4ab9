"""What a reader does to each moving figure, in JupyterLab and in the book, and the right numbers."""

import numpy as np
from playwright.sync_api import expect

from tests.browser import drag, point_at

HOSTILE = "<img src=x onerror=alert(1)> $x$ <b>"
THETA, PAIRS = 100_000, 32  # the default model's


def only(parts):
    """The one close-up or block of a live frame."""
    (part,) = parts.values()
    return part


def kept_tokens(dials):
    """How many tokens a SamplingDials says can be drawn, looked up as its script does."""
    frame = dials._frame
    sliders = [dials._sliders[name] for name in ("top_k", "top_p", "min_p")]
    top_k, top_p, min_p = (slider.options.index(slider.value) for slider in sliders)
    outcome = min(frame["outcomeByTopKAndP"][top_k, top_p], frame["outcomeByMinP"][min_p])
    return frame["outcomes"]["kept"][outcome]


def enter(box, text):
    box.fill(text)
    box.press("Enter")


def click_at(part, across=0.5, down=0.5):
    point_at(part, across, down)
    part.page.mouse.down()
    part.page.mouse.up()


def fits(figure):
    """Nothing sticks out at the side, once the figure has followed its window."""
    figure.page.wait_for_function(
        "all => all.scrollWidth <= all.clientWidth + 1 && all.getBoundingClientRect().right <= innerWidth",
        arg=figure.locator(".figure").element_handle(),
    )


def crowded_labels(figure):
    """The pairs of texts in the drawing that overlap."""
    return figure.locator(".stage").evaluate(
        """stage => {
            const texts = [...stage.querySelectorAll("text")];
            const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
                && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
            return texts.flatMap((a, index) => texts.slice(0, index)
                .filter((b) => meet(a.getBoundingClientRect(), b.getBoundingClientRect()))
                .map((b) => [a.textContent, b.textContent]));
        }"""
    )


def try_dials(figure):
    fits(figure)
    sliders = [figure.get_by_label(name) for name in ("position", "distance")]
    for slider, share in zip(sliders, (0.3, 0.7), strict=True):
        drag(slider, share)
    position, distance = (int(slider.input_value()) for slider in sliders)
    assert 0 < position < distance
    expect(figure.locator(".caption")).to_contain_text(
        f"at {position:,} and the query at {position + distance:,}."
    )

    frequencies = THETA ** (-np.arange(PAIRS) / PAIRS)
    for hand, at in (("key", position), ("query", position + distance)):
        ends = figure.locator(".stage").evaluate(
            "(stage, hand) => [...stage.querySelectorAll(hand)].map((line) =>"
            " ['x1', 'y1', 'x2', 'y2'].map((name) => Number(line.getAttribute(name))))",
            f".{hand}",
        )
        arrows = np.array([complex(x2 - x1, y1 - y2) for x1, y1, x2, y2 in ends])
        np.testing.assert_allclose(arrows / abs(arrows), np.exp(1j * at * frequencies), atol=1e-6)

    point_at(figure.locator("circle").nth(9))
    key, query, apart = np.degrees(frequencies[9] * np.array([position, position + distance, distance])) % 360
    expect(figure.locator(".readout")).to_contain_text(
        f"pair 9: wavelength 160 tokens key at {key:.1f}°, query at {query:.1f}° {apart:.1f}° apart"
    )


def try_explorer(figure):
    fits(figure)
    plain = 2 * np.pi * THETA ** (24 / PAIRS)
    for share, factor in ((0, 1), (1, 128)):
        drag(figure.get_by_label("factor"), share)
        expect(figure.locator(".caption")).to_contain_text(f"The stretch is to {8192 * factor:,}.")
    point_at(figure.locator(".wavelength"), 24.5 / PAIRS)
    expect(figure.locator(".readout")).to_contain_text(
        f"wavelength of pair 24 (slowed) none: {plain:,.0f} linear: {128 * plain:,.0f} "
        f"NTK: {plain * 128 ** (24 / 31):,.0f} Llama 3.1: {128 * plain:,.0f}"
    )
    point_at(figure.locator(".divisor"), 3.5 / PAIRS)
    expect(figure.locator(".readout")).to_contain_text(
        "pair 3 (kept) none: 1 linear: 128 NTK: 1.6 Llama 3.1: 1"
    )


def try_attention(figure, model, ids):
    """Ends with the pointer on query 3 and key 1."""
    fits(figure)
    last = model.config.blocks - 1
    drag(figure.get_by_label("block"), 0)
    drag(figure.get_by_label("head", exact=True), 0)
    expect(figure.locator(".stage")).to_contain_text("block 0, head 0")
    drag(figure.get_by_label("block"), 1)
    click_at(figure.locator(".tile").nth(2))
    expect(figure.locator(".stage")).to_contain_text(f"block {last}, head 2")

    shares = model.trace(ids, keep="*.attn_weights")[f"blk.{last}.attn_weights"][2]
    for key in (0, 1):
        point_at(figure.locator(".map"), (key + 0.5) / len(ids), 3.5 / len(ids))
        expect(figure.locator(".readout")).to_contain_text(f"key {key}:")
        query, _, share = figure.locator(".readout").text_content().split("\n")
        assert query.startswith("query 3:")
        assert abs(float(share.replace("under 0.1", "0").rstrip("%")) / 100 - shares[3, key]) < 0.0006
