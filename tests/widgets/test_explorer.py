"""The explorer shows the file's own bytes, and says what the gguf package says about them."""

import re
import struct

import gguf
import numpy as np
import pytest
from playwright.sync_api import expect

import llamalab
from llamalab import widgets
from llamalab.files.regions import regions
from llamalab.widgets import hexview
from llamalab.widgets.filemap import MOST_PIECES, divide
from tests.browser import point_at
from tests.support import public, refused, tiny_path, write_gguf
from tests.widgets.figures import click_at, crowded_labels, fits

SCRIPT = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>$x$"
OTHERS = [
    "formats/big-endian-vocab-llama-spm.gguf",
    "formats/dummy-00002-of-00002.gguf",
    "formats/stories260K-split-00001-of-00002.gguf",
    "vocab/llama-bpe.gguf",
]


def odd_file(folder):
    metadata = {
        "general.name": SCRIPT,
        SCRIPT: [SCRIPT, "é"],
        "nested": [[1, 2], [3]] * 9,
        "text": "long " * 99,
    }
    tensors = {
        SCRIPT[:60]: np.array([np.nan, np.inf, 3e38, -3e38, 0], np.float32),
        "cube": np.arange(30, dtype=np.int8).reshape(2, 3, 5),
        "empty": np.zeros((0, 4), np.float32),
        "undecodable": (np.zeros((1, 292), np.uint8), "Q8_K"),
    }
    return write_gguf(folder / "odd.gguf", metadata, tensors)


def region_of(path, name):
    return [region for region in regions(llamalab.open_gguf(path)) if region.name == name][-1]


@pytest.mark.parametrize("name", ["odd", "quantised", *OTHERS])
def test_every_byte_has_one_region_and_every_region_shows(tmp_path, name):
    made = {"odd": odd_file(tmp_path), "quantised": tiny_path("qwen2-Q4_K_M")}
    explorer = widgets.GGUFExplorer(made.get(name) or public(name))
    for path in explorer._file.parts:
        own = [region for region in explorer._regions if region.path == path]
        assert [r.start for r in own] + [path.stat().st_size] == [0] + [r.end for r in own]
    for index, region in enumerate(explorer._regions):
        for position in {0, max(hexview.positions(region)[1] - 1, 0)}:
            explorer._set({"region": index, "position": position})
            explorer.wait()
            assert explorer._position.value == position
            lines = hexview.lines(region, position)
            assert all(region.start <= line.start <= line.end <= region.end for line in lines)


def test_values_are_those_of_the_bytes_beside_them():
    path = tiny_path("qwen2-Q4_K_M")
    raw = path.read_bytes()
    for tensor in gguf.GGUFReader(path).tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
        weights, nbytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        first = len(values) // 2 // weights * weights + 20
        line = hexview.lines(region_of(path, tensor.name), first)[0]
        assert line.start == tensor.data_offset + first // weights * nbytes
        assert raw[line.start : line.end] in tensor.data.tobytes()
        shown = re.sub(r"\[.*?\]", "", line.meaning).split()[:4]
        assert [float(word) for word in shown] == pytest.approx(values[first:][:4], rel=1e-3)


@pytest.mark.parametrize(("name", "order"), [(OTHERS[0], ">"), (OTHERS[3], "<")])
def test_the_last_token_of_a_large_vocabulary(name, order):
    region = region_of(public(name), "tokenizer.ggml.tokens")
    tokens = region.fields[-1].value
    length, text = hexview.lines(region, len(tokens) - 1)[-2:]
    assert region.data[text.start : text.end].decode() == tokens[-1] and text.end == region.end
    assert region.data[length.start : length.end] == struct.pack(f"{order}Q", text.end - text.start)


def test_search_leads_to_an_item_and_a_tensor(tmp_path):
    words = [f"word{number}" for number in range(128_000)]
    tensors = {"a": np.ones(4, np.float32), "b": np.full(4, 2, np.float16)}
    explorer = widgets.GGUFExplorer(write_gguf(tmp_path / "a.gguf", {"n": 7, "x.tokens": words}, tensors))
    explorer._set({"keys": "WORD1279", "tensors": "f16"})
    (label, moves), *_, (last, _) = explorer._keys.entries
    assert (label, last) == ("tokens[1279] = 'word1279'", "… and 61 more tokens")
    explorer._set(moves)
    assert b"word1279".hex(" ") in explorer._snapshot() and explorer._position.value == 1279
    ((_, moves),) = explorer._tensors.entries
    explorer._set(moves)
    assert "00 40  00 40" in explorer._snapshot() and explorer._position.value == 0
    explorer.wait()


def test_a_strip_never_has_too_many_pieces(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {f"key{number}": 1 for number in range(3000)})
    keys = [region for region in regions(llamalab.open_gguf(path)) if region.section == "metadata"]
    pieces = divide(keys)
    assert len(pieces) <= MOST_PIECES and [region for piece in pieces for region in piece.regions] == keys


def test_refusals(tmp_path):
    with refused("no key or tensor called 'blk.99'"):
        widgets.GGUFExplorer(tiny_path(), select="blk.99")
    with refused("does not exist"):
        widgets.GGUFExplorer(tmp_path / "absent.gguf")


@pytest.mark.parametrize("width", [800, 340])
def test_picking_a_tensor_shows_its_bytes_and_values_with_no_python(saved, width):
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tiny_path()).tensors}
    page = saved(widgets.GGUFExplorer(tiny_path()), width=width)
    stage, tensors = page.locator(".stage"), page.get_by_label("tensors: found")

    def expect_tensor(name):
        expect(stage).to_contain_text(f"{name}, in the tensor table")
        digits = stored[name].tobytes()[:8].hex(" ")
        expect(stage).to_contain_text(digits)  # Playwright ignores doubled spaces
        point_at(page.locator(".patch"), 5.5 / 32, 2.5 / 8)
        expect(page.locator(".readout")).to_contain_text("row 2, column 5: ")
        shown = page.locator(".readout").text_content().partition(": ")[2].replace("−", "-")
        assert float(shown) == pytest.approx(float(stored[name][2, 5]), rel=1e-3)

    expect(stage).to_contain_text("47 47 55 46")
    page.get_by_placeholder("Search tensors").fill("BLK.1 ffn_up")
    expect(tensors.locator("option")).to_have_count(1)
    tensors.select_option(index=0)
    expect_tensor("blk.1.ffn_up.weight")
    click_at(page.locator(".piece", has_text="blk.0"))
    expect(stage).to_contain_text("blk.0: ")
    click_at(page.locator(".piece", has_text="attn_v"))
    expect_tensor("blk.0.attn_v.weight")
    expect(tensors).to_have_js_property("selectedIndex", -1)
    fits(page.locator("body"))
    assert crowded_labels(page) == []


def test_every_region_of_an_odd_file_is_drawn_and_a_script_in_it_stays_text(saved, tmp_path):
    path = odd_file(tmp_path)
    page = saved(widgets.GGUFExplorer(path, select=SCRIPT), width=340)
    expect(page.locator(".bytes")).to_contain_text(SCRIPT)
    expect(page.get_by_label("keys: found")).to_contain_text(SCRIPT)
    for index, name in enumerate([SCRIPT[:60], "cube", "empty", "undecodable"]):
        entry = page.get_by_label("tensors: found").locator("option", has_text=name)
        page.get_by_label("tensors: found").select_option(entry.text_content())
        expect(page.locator(".stage")).to_contain_text(f"{name}, in the tensor table")
        expect(page.locator(".patch")).to_have_count(int(index < 2))
        fits(page.locator("body"))
    assert page.evaluate("window.hacked") is None

    page = saved(widgets.MemoryComparison(path))
    expect(page.get_by_label("model")).to_contain_text("<script>")
    expect(page.locator(".caption")).to_contain_text("the size of its cache is unknown")
    assert page.evaluate("window.hacked") is None
