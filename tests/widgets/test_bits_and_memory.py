import struct

import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab import measure, widgets
from llamalab.widgets.bits import FORMATS
from llamalab.widgets.memory import BUDGETS, CONTEXTS
from tests.support import refused, tiny_path
from tests.widgets.figures import crowded_labels, fits

F32, F16, BF16 = FORMATS


def shown_bits(inspector, kind):
    return int("".join(button.description for button in reversed(inspector._buttons[kind])), 2)


@pytest.mark.parametrize("value", [0.1, -0.0, 65504, 6e-8, float("inf"), np.float16(-1.5)])
def test_the_bits_are_those_that_struct_packs(value):
    inspector = widgets.BitInspector(value)
    assert shown_bits(inspector, F32) == int.from_bytes(struct.pack(">f", value))
    assert shown_bits(inspector, F16) == int.from_bytes(struct.pack(">e", value))
    assert shown_bits(inspector, BF16) == round(shown_bits(inspector, F32) / 2**16)


def test_clicking_and_typing():
    inspector = widgets.BitInspector(1.5)
    inspector._buttons[F16][14].click()
    assert "NaN" in inspector._sums[F32].value and shown_bits(inspector, F16) == 0x7E00
    inspector._buttons[F16][14].click()
    assert inspector._text.value == "1.5"
    for text, words in {"70000": "too large", "1e-8": "too small", "1e-6": "subnormal"}.items():
        inspector._text.value = text
        assert words in inspector._sums[F16].value and words not in inspector._sums[BF16].value
    inspector._text.value = "one"
    with refused("'one' is not a number"):
        inspector.wait()
    with refused("one number"):
        widgets.BitInspector(np.ones(3))


def test_what_fits_in_a_budget_with_no_python(saved):
    comparison = widgets.MemoryComparison("llama-3.2-1b", tiny_path("qwen2-Q4_K_M"))
    page = saved(comparison, width=340)
    expect(page.get_by_label("model").locator("option")).to_have_count(1 + len(measure.SHAPES))
    page.get_by_label("budget", exact=True).fill(str(BUDGETS.index(4 * 10**9)))
    page.get_by_label("context (tokens)").fill(str(CONTEXTS.index(32_768)))
    caption = page.locator(".caption")
    # 32,768 tokens × 16 blocks × 8 heads × 64 numbers × 2 bytes, for keys and again for values
    expect(caption).to_contain_text("F16 cache takes 1.07 GB")
    expect(caption).to_contain_text("Within 4 GB: F16, Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0.")
    expect(page.locator(".total").nth(1)).to_have_text("3.55 GB")
    page.get_by_label("cache").select_option("F32, in llamalab")  # 2.15 GB, beside 2.47 GB of F16 weights
    expect(caption).to_contain_text("Within 4 GB: Q8_0, Q6_K,")
    page.get_by_label("model").select_option("llama-3.1-8b")
    expect(caption).to_contain_text("8,030,261,248 parameters")
    expect(caption).to_contain_text("Within 4 GB: none.")
    fits(page.locator("body"))
    assert crowded_labels(page) == []


@pytest.mark.parametrize(
    ("control", "text", "value"),
    [
        ("budget", "16 GiB", 16 * 2**30),
        ("budget", "8G", 8e9),
        ("budget", "1M", 1e6),
        ("budget", "3,500 mb", 3.5e9),
        ("budget", "2.5", 2.5e9),
        ("budget", "8000000000", 8e9),
        ("budget", " ", 0),
        ("context", "1M", 2**20),
        ("context", "32 K", 32_768),
        ("context", "30,000", 30_000),
    ],
)
def test_sizes_are_typed_as_for_the_fit_command(control, text, value):
    comparison = widgets.MemoryComparison()
    comparison._set({f"typed_{control}": text})
    comparison.wait()
    assert comparison._state()[control] == value


@pytest.mark.parametrize(("control", "text"), [("budget", "-1G"), ("budget", "nan"), ("context", "1e99")])
def test_impossible_sizes_are_refused(control, text):
    comparison = widgets.MemoryComparison()
    comparison._set({f"typed_{control}": text})
    with refused(f"The {control} must be"):
        comparison.wait()
