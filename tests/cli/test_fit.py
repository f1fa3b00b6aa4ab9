import json

import numpy as np
import pytest

from llamalab.cli import main
from tests.support import altered, write_gguf


def fit(capsys, *words):
    assert main(["fit", *map(str, words)]) == 0
    return capsys.readouterr().out


def test_the_tables(capsys):
    text = fit(capsys, "llama-3.1-8b", "--context", "32k", "--budget", "8GB")
    totals, longest = (" ".join(line.split()) for line in text.splitlines() if line.startswith("Q4_K_M"))
    assert totals == "Q4_K_M 4.91 GB 13.5 GB 9.21 GB 7.19 GB fits"
    assert longest == "Q4_K_M 11,776 23,552 44,334"  # 3.087 GB are left, and an F16 token takes 131,072 bytes
    assert "4.29 GB" in text and "cache is llama.cpp's" in text and "working memory" in text


@pytest.mark.parametrize(
    ("context", "budget", "wanted"),
    [("32K", "8 gb", (32_768, 8e9)), ("1M", "24GiB", (2**20, 24 * 2**30)), ("8,000", "512M", (8000, 512e6)),
     ("1.5k", "6000000000", (1536, 6e9))],
)  # fmt: skip
def test_sizes_as_people_write_them(capsys, context, budget, wanted):
    report = json.loads(fit(capsys, "llama-3.2-1b", "--context", context, "--budget", budget, "--json"))
    assert (report["context"], report["budget_bytes"]) == wanted
    assert all(row["fits"] == (row["total_bytes"] <= wanted[1]) for row in report["rows"])


@pytest.mark.parametrize(
    ("words", "note"),
    [
        ("gemma-3-4b", "29 of 34 blocks keep only their window of 1,024"),
        ("gemma-3-4b --engine llamalab", "window of 1,024 tokens saves nothing"),
        ("qwen3.5-0.8b", "18 of 24 blocks are recurrent"),
        ("granite-3-1b-a400m", "All 32 experts are counted"),
        ("granite-3-1b-a400m", "granite-3.0-1b-a400m: "),
        ("granite-3.1-1b-a400m", "limit is 131,072 tokens"),
        ("qwen2.5-7b", "This preset is Qwen/Qwen2.5-7B-Instruct."),
        ("llama-2-7b --context 8k", "limit is 4,096 tokens, which is less than 8,192"),
    ],
)
def test_it_says_what_it_counted(capsys, words, note):
    assert note in fit(capsys, *words.split())


def test_a_file_has_a_row_of_its_own_and_its_name_stays_text(capsys, tmp_path):
    text = fit(capsys, altered(tmp_path, metadata={"general.name": "\x1b[2J"}))
    assert "\nfile " in text and "\x1b" not in text and "Q8_0 cache" not in text  # its heads are too small


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("gpt-oss-120b", "only its RoPE is known"),
        ("llama-3.2", "The named shapes are"),
        ("mamba.gguf", "cache cannot be counted. Its weights take 256 bytes"),
        ("llama-2-7b --budget 8", "needs a unit, as in --budget 8GB"),
        ("llama-2-7b --budget lots", "Try --budget 8GB"),
        ("llama-2-7b --budget nan", "--budget must be"),
        ("llama-2-7b --context 0", "--context must be"),
    ],
)
def test_refusals(capsys, tmp_path, monkeypatch, words, reason):
    monkeypatch.chdir(tmp_path)
    write_gguf(tmp_path / "mamba.gguf", {"general.architecture": "mamba"}, {"a": np.ones((8, 8), np.float32)})
    assert main(["fit", *words.split()]) == 1
    assert reason in capsys.readouterr().err
