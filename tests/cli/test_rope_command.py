import csv
import io
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from llamalab.cli import main
from llamalab.sizing.presets import ROPES
from tests.browser import point_at
from tests.support import DATA, gemma4_gguf, read_with_gguf, tiny_path


def test_with_no_model_it_lists_the_presets(capsys):
    assert main(["rope"]) == 0
    names = [name for name, settings in ROPES.items() for _ in settings.layers]
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["model", *names]


@pytest.mark.filterwarnings("error")
def test_the_table_and_the_csv_label_every_rope(tmp_path, capsys):
    assert main(["rope", str(gemma4_gguf(tmp_path)), "-o", str(tmp_path / "a.csv")]) == 0
    _, full, sliding, _ = capsys.readouterr().out.splitlines()
    assert re.search(r"192 of 256 pairs do not turn +6.28 to 188 +full_attention$", full)
    assert re.search(r"10,000 .* no scaling +6.28 to 58,470 +sliding_attention$", sliding)
    header, *rows = csv.reader(io.StringIO((tmp_path / "a.csv").read_text(encoding="utf-8")))
    released = "model head_size rotated_size theta magnitude pair divisor frequency wavelength"
    assert header == [*released.split(), "layer_type"]
    assert [row[-1] for row in rows] == ["full_attention"] * 256 + ["sliding_attention"] * 128
    assert [float(cell) for cell in rows[64][5:9]] == [64, np.inf, 0, np.inf]


def test_a_model_with_no_rope_is_said_to_have_none(capsys):
    assert main(["rope", str(DATA / "configs/nemotron-3.json")]) == 1
    assert "has no RoPE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "mark"), [("a.png", b"\x89PNG"), ("a.SVG", b"<svg"), ("new/a.pdf", b"%PDF")]
)
def test_writes_the_format_that_the_name_asks_for(name, mark, tmp_path):
    assert main(["rope", "llama-3.1", str(tiny_path()), "-o", str(tmp_path / name)]) == 0
    assert mark in (tmp_path / name).read_bytes()[:400]
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1


def test_the_page_reads_out_each_model_and_names_stay_text(tmp_path, saved):
    name = "<!--<script> <img src=x onerror=alert(1)>"
    (tmp_path / f"{name}.json").write_text('{"head_dim": 64, "rope_theta": 40000}')
    assert main(["rope", "llama-2", str(tmp_path / f"{name}.json"), "-o", str(tmp_path / "a.html")]) == 0
    page = saved(tmp_path / "a.html", width=360)
    point_at(page.locator(".wavelength"), 32.5 / 64)  # half way, the wavelength is 2 pi sqrt(theta)
    expect(page.locator(".readout")).to_contain_text(f"llama-2-7b, pair 32: 628 {name}, pair 16: 1,257")
    page.get_by_label("llama-2-7b").uncheck()
    page.get_by_label("show").select_option("frequency")
    point_at(page.locator(".frequency"), 16.5 / 32)
    expect(page.locator(".readout")).to_have_text(f"frequency of pair 16 {name}: 0.005")
    assert page.locator("img").count() == 0 and page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_csv_holds_every_pair_of_every_model(tmp_path):
    path = tiny_path("llama3-scaled")
    assert main(["rope", "llama-2", str(path), "--output", str(tmp_path / "a.csv")]) == 0
    rows = list(csv.DictReader(io.StringIO((tmp_path / "a.csv").read_text(encoding="utf-8"))))
    assert [row["model"] for row in rows] == ["llama-2-7b"] * 64 + ["llama3-scaled"] * 8
    stored = read_with_gguf(path)[1]["rope_freqs.weight"][0]
    expected = np.append(1e4 ** (-np.arange(64) / 64), 5e5 ** (-np.arange(8) / 8) / stored)
    np.testing.assert_allclose([float(row["frequency"]) for row in rows], expected, rtol=1e-14)
    np.testing.assert_allclose([float(row["wavelength"]) for row in rows], 2 * np.pi / expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@A1", "'@A1"),
        (" =1", "' =1"),
        ("a,=1;=2", "a,=1;=2"),
        ("模型", "模型"),
    ],
)
def test_a_name_cannot_become_a_formula(name, cell, tmp_path, capsys):
    (tmp_path / f"{name}.json").write_text('{"head_dim": 2, "rope_theta": 100}')
    assert main(["rope", str(tmp_path / f"{name}.json"), "-o", "-"]) == 0
    _, row = capsys.readouterr().out.splitlines()
    assert row.startswith(f'"{cell}",2,2,100.0,')


def test_context_chooses_longropes_set(capsys):
    assert main(["rope", "phi-3.5", "--context", "100"]) == 0
    assert "short set" in capsys.readouterr().out


def test_nothing_is_replaced_unasked_or_by_a_failure(tmp_path, capsys):
    target = tmp_path / "a.csv"
    target.write_text("mine")
    assert main(["rope", "llama-2", "-o", str(target)]) == 1
    assert "--force" in capsys.readouterr().err
    assert main(["rope", "llama-2", "absent", "-o", str(target), "--force"]) == 1
    assert target.read_text() == "mine"
    assert main(["rope", "llama-2", "-o", str(target), "--force"]) == 0
    assert target.read_text().startswith("model,")


@pytest.mark.parametrize(
    ("name", "message"), [("a.gguf", "must end in"), ("d.png", "is a folder"), ("f/a.png", "Cannot write")]
)
def test_a_bad_output_is_explained(name, message, tmp_path, capsys):
    (tmp_path / "d.png").mkdir()
    (tmp_path / "f").touch()
    assert main(["rope", "llama-2", "-o", str(tmp_path / name), "--force"]) == 1
    assert message in capsys.readouterr().err
