import json

import pytest

from llamalab import measure
from llamalab.cli import main
from llamalab.measure import features
from tests.support import altered, refused, tiny


@pytest.mark.slow
def test_every_feature_is_timed_against_its_plain_work(tmp_path, capsys):
    path = altered(tmp_path, "qwen3", metadata={"qwen3.context_length": 1024})
    assert main(["bench", str(path), "--features", "--backends", "numba", "--repeats", "1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["against"] for row in rows].count("decoding") == 6 and len(rows) == 10
    for row in rows:
        assert row["share"] == pytest.approx(row["tokens_per_second"] / row["plain_tokens_per_second"])
        assert row["share"] > 0


def test_refusals(capsys):
    with refused(f"longest text has {features.CONTEXT} tokens"):
        measure.feature_speeds(tiny())
    with refused("Expected a model"):
        measure.feature_speeds("model.gguf")
    assert main(["bench", "--features", "--batch", "4"]) == 1
    assert "has no --batch" in capsys.readouterr().err
