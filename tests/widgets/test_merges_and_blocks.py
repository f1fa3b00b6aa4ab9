import re

import gguf
import numpy as np
import pytest
from playwright.sync_api import expect

import llamalab
from llamalab import widgets
from llamalab.files.anatomy import PARTS, dissect, pack
from llamalab.text.steps import moments
from tests.support import public, random_matrix, refused, tiny, tiny_path, write_gguf
from tests.widgets.figures import click_at, crowded_labels, enter, fits, only

TEXT = "The  banana's 1234 aaaaa\n café 🦙 Việt<|im_end|><|end|> </s>x"


def text_of(part):
    return re.sub("<[^>]*>", "", part.value)


def vocabulary(folder, scheme, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"model": scheme}).items()}
    return llamalab.load_tokenizer(write_gguf(folder / f"{scheme}.gguf", keys))


def states(tokenizer, text):
    return [" ".join(s for word in moment.words for s in word.symbols) for moment in moments(tokenizer, text)]


def test_joins_follow_the_ranks_or_the_scores(tmp_path):
    tokens = ["a", "b", "c", "ab", "bc", "abc"]
    by_rank = vocabulary(tmp_path, "gpt2", pre="gpt-2", tokens=tokens, merges=["b c", "a b", "ab c"])
    assert states(by_rank, "abcab") == ["a b c a b", "a bc a b", "a bc ab"]  # "a bc" is not a merge
    by_score = vocabulary(tmp_path, "llama", tokens=["▁", *tokens], scores=[0.0] * 4 + [-3.0, -1.0, -2.0])
    assert states(by_score, "abcab") == ["▁ a b c a b", "▁ a bc a b", "▁ abc a b", "▁ abc ab"]
    assert "highest score, −1." in text_of(widgets.MergeStepper(by_score, "abcab")._symbols)
    assert "lowest rank, 1." in text_of(widgets.MergeStepper(by_rank, "abcab", step=1)._symbols)


@pytest.mark.parametrize("name", ["llama2", "qwen3", "phi3", "vocab/llama-bpe", "vocab/llama-spm"])
def test_the_last_step_is_what_encode_gives(name):
    tokenizer = llamalab.load_tokenizer(public(f"{name}.gguf") if "/" in name else tiny_path(name))
    *_, last = moments(tokenizer, TEXT)
    ids = tokenizer.encode(TEXT, bos=False, special=True)
    assert [token for word in last.words for token in word.ids] == ids
    known = tokenizer._vocabulary.ids
    for word in last.words:
        parts = [[s] if s in known else [f"<0x{byte:02X}>" for byte in s.encode()] for s in word.symbols]
        assert tuple(known[symbol] for part in parts for symbol in part) == word.ids
    assert "No two neighbours" in widgets.MergeStepper(tokenizer, TEXT, step=999)._symbols.value


def test_the_stepper_takes_any_text_and_refuses_the_rest():
    tokenizer = tiny().tokenizer
    stepper = widgets.MergeStepper(tokenizer, TEXT, step=999)
    stepper._text.value = ""
    stepper.wait()
    assert "0 of 0 merges" in stepper._symbols.value
    stepper._text.value = "x" * 201
    with refused("up to 200 characters"):
        stepper.wait()
    with refused("Expected a tokenizer"):
        widgets.MergeStepper("text")
    with refused("step must be"):
        widgets.MergeStepper(tokenizer, step=-1)


@pytest.mark.parametrize("kind", PARTS)
def test_each_weight_is_found_where_gguf_finds_it(kind):
    count = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    tensor, (values,) = random_matrix(kind, 1, count)
    for index, value in enumerate(values):
        weight = dissect(tensor.data, kind, index)
        assert weight.levels[weight.code + 127 * (kind == "Q8_0")] == pytest.approx(value, abs=1e-5)
        needed = np.isin(np.arange(tensor.nbytes), [weight.byte, *weight.scale_bytes])
        alone = gguf.dequantize(tensor.data * needed, gguf.GGMLQuantizationType[kind])
        assert alone[index] == value


def test_gguf_reads_our_q4_k_and_it_beats_q4_0():
    def read_back(rows, kind):
        return gguf.dequantize(np.array([pack(row, kind) for row in rows]), gguf.GGMLQuantizationType[kind])

    rows = np.random.default_rng(0).standard_normal((20, 256), np.float32)
    simple = read_back(rows.reshape(-1, 32), "Q4_0").reshape(rows.shape)
    assert np.std(read_back(rows, "Q4_K") - rows) < np.std(simple - rows) < 0.1
    flat = np.float32([[0], [3], [-3]]).repeat(256, axis=1)
    assert np.allclose(read_back(flat, "Q4_K"), flat, rtol=2e-3)


def test_a_quantised_file_shows_its_own_bytes():
    file = llamalab.open_gguf(tiny_path("qwen2-Q4_K_M"))
    tensor = next(tensor for tensor in file.tensors.values() if tensor.type == "Q4_K")
    anatomy = widgets.BlockAnatomy(file, tensor.name)
    anatomy._set({"row": 1, "column": 200})
    anatomy.wait()
    block = only(anatomy._frame["blocks"])
    assert "own bytes" in block["origin"] and block["before"] is None
    assert block["bytes"].tobytes() == tensor.data.reshape(tensor.shape[0], -1)[1, :144].tobytes()
    assert f"= {tensor.to_float32()[1, 200]:.4g}.".replace("-", "−") in block["stories"][200]


def test_odd_matrices(tmp_path, saved):
    tensors = {"<b>": np.ones((9, 300), np.float32), "zero": np.zeros((2, 32), np.float32)}
    tensors["<b>"][7, 299] = np.inf
    path = write_gguf(tmp_path / "odd.gguf", {}, tensors | {"nan": np.full((2, 32), np.nan, np.float32)})
    anatomy = widgets.BlockAnatomy(path, format="q4_k")
    anatomy._set({"row": 6, "column": 299})
    page = saved(anatomy)
    expect(page.locator(".stage")).to_contain_text("<b>, row 6, columns 256 to 511")
    expect(page.locator(".stage")).to_contain_text("No file could store")
    enter(page.get_by_label("row", exact=True), "7")
    expect(page.locator(".caption")).to_contain_text("This block holds inf")

    anatomy._set({"row": 8})
    assert "<b>, row 8" in only(anatomy._frame["blocks"])["origin"]  # saving left the whole matrix in reach
    anatomy._set({"matrix": "zero"})
    anatomy.wait()
    assert "zero, row 1" in only(anatomy._frame["blocks"])["origin"]
    anatomy._set({"matrix": "nan"})
    with refused("holds nan"):
        anatomy.wait()
    with refused("no matrix 'other'"):
        widgets.BlockAnatomy(path, "other")
    with refused("format must be one of"):
        widgets.BlockAnatomy(path, format="Q6_K")
    with refused("no matrices"):
        widgets.BlockAnatomy(write_gguf(tmp_path / "empty.gguf", {}))


def test_a_weight_is_followed_into_its_bytes_with_no_python(saved):
    name = "blk.0.ffn_down.weight"
    weights = next(t.data for t in gguf.GGUFReader(tiny_path("phi3")).tensors if t.name == name)
    page = saved(widgets.BlockAnatomy(tiny_path("phi3"), name), width=340, dark=True)
    enter(page.get_by_label("row", exact=True), "3")
    page.get_by_label("column").fill("48")
    for kind, byte, digits in (("Q4_0", 2, slice(1)), ("Q8_0", 18, slice(2))):
        page.get_by_label("format").select_option(kind)
        block = gguf.quantize(weights[3, 32:64].astype(np.float32), gguf.GGMLQuantizationType[kind])
        value = gguf.dequantize(block, gguf.GGMLQuantizationType[kind])[16]
        story = f"= {value:.4g}. It was {weights[3, 48]:.4g}.".replace("-", "−")
        expect(page.locator(".story")).to_contain_text(story)
        expect(page.locator(".bytes")).to_have_text(block.tobytes().hex())
        assert "".join(page.locator(".bytes u").all_text_contents()) == f"{block[byte]:02x}"[digits]
        fits(page.locator("body"))
        assert crowded_labels(page) == []
    click_at(page.locator(".stage .after").nth(1 + 5))  # the first dot is in the key
    expect(page.locator(".story")).to_contain_text("Column 37 has")


def test_in_the_browser(lab):
    page = lab.run(
        f"import llamalab\nfrom llamalab import widgets\npath = {str(tiny_path('phi3'))!r}",
        "widgets.MergeStepper(llamalab.load_tokenizer(path), 'in the <script>')",
        "widgets.BlockAnatomy(path)",
    )
    stepper, anatomy = page.locator(".llamalab-live").first, page.locator(".llamalab-live").nth(1)
    stepper.get_by_role("button", name="Merge").click()
    expect(stepper).to_contain_text(re.compile(r"1 of \d+ merges"))
    expect(stepper.locator("script")).to_have_count(0)
    anatomy.get_by_label("format").select_option("Q8_0")
    expect(anatomy).to_contain_text("32 weights in 34 bytes")
    anatomy.get_by_label("matrix").select_option("token_embd.weight")
    expect(anatomy).to_contain_text("token_embd.weight, row 0")
    enter(anatomy.get_by_label("row", exact=True), "300")
    anatomy.get_by_label("column").press("ArrowRight")
    expect(anatomy).to_contain_text("token_embd.weight, row 300")
    expect(anatomy.locator(".story")).to_contain_text("Column 1 has")
