import json
import tracemalloc

import numpy as np
import pytest

import llamalab
from llamalab import measure
from llamalab.backends import create
from llamalab.cli import main
from tests.support import DATA, DEFAULT, EVERY_MODEL, altered, expected, python, refused, tiny, tiny_path

SCORES = json.loads((DATA / "default-scores.json").read_text(encoding="utf-8"))
WINDOWS = json.loads((DATA / "windows.json").read_text(encoding="utf-8"))
TEXT = "The lamp is lit, and the llama reads by it.\nThen it sleeps. " * 3


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def of_next(logits, ids):
    return log_softmax(logits)[np.arange(len(ids) - 1), ids[1:]]


def standard_error(values):
    return np.std(values, ddof=1) / np.sqrt(len(values))


@pytest.mark.default_model
def test_the_default_model_scores_as_in_transformers():
    model, text = llamalab.load(backend="numba"), DEFAULT["passage"]["text"]
    np.testing.assert_allclose(model.log_probs(text), SCORES["log_probs"], atol=0.002)
    for context, theirs in SCORES["perplexities"].items():
        assert measure.perplexity(model, text, context=int(context)) == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_every_family_scores_as_in_transformers(name, monkeypatch):
    model, (ids, logits) = tiny(name), expected(name)
    monkeypatch.setattr(model._engine.backend, "chunk", 24)  # so that the text takes three passes
    theirs = of_next(logits, ids)
    np.testing.assert_allclose(model.log_probs(ids), theirs, atol=2e-3)
    for cut in (1, 24, 25, 50, 64):
        np.testing.assert_allclose(model.log_probs(ids[cut:], prefix=ids[:cut]), theirs[cut - 1 :], atol=2e-3)
    assert measure.perplexity(model, ids) == pytest.approx(np.exp(-theirs.mean()), rel=1e-4)


@pytest.mark.parametrize("name", ["llama2", "qwen3"])
def test_a_text_after_a_prefix_is_scored_as_in_the_whole(name):
    model = tiny(name)
    whole, rest = model.log_probs("The lamp is lit"), model.log_probs(" is lit", prefix="The lamp")
    np.testing.assert_array_equal(np.append(model.log_probs("The lamp"), rest).round(3), whole.round(3))
    chat, tokenizer = [{"role": "user", "content": "Hi"}], model.tokenizer
    by_ids = model.log_probs(tokenizer.encode("Hello", bos=False), prefix=tokenizer.encode_chat(chat))
    np.testing.assert_array_equal(model.log_probs("Hello", prefix=chat), by_ids)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("context", [2, 21, 30])  # 21 leaves one token over
def test_a_comparison_follows_the_formulas(backend, context):
    model, (ids, _) = tiny(backend=backend), expected()
    twin = model.with_weights(
        {"blk.0.ffn_down.weight": 0.7 * model.weights.blocks[0].ffn_down.weight.to_float32()}
    )
    windows = [ids[start : start + context] for start in range(0, 64, context)]
    p, q = (np.concatenate([log_softmax(m.logits(w))[:-1] for w in windows]) for m in (model, twin))
    came = np.arange(len(p)), np.concatenate([window[1:] for window in windows])
    kl, same = (np.exp(p) * (p - q)).sum(axis=1), p.argmax(axis=1) == q.argmax(axis=1)
    result = measure.compare_models(model, twin, ids, context=context)
    assert result.tokens == 64 - len(windows) and kl.mean() > 1e-4
    assert (result.kl, result.kl_error) == pytest.approx((kl.mean(), standard_error(kl)))
    assert (result.same_top, result.same_top_error) == pytest.approx((same.mean(), standard_error(same)))
    assert result.perplexities == pytest.approx([np.exp(-x[came].mean()) for x in (p, q)])
    errors = [np.exp(-x[came].mean()) * standard_error(x[came]) for x in (p, q)]
    assert result.perplexity_errors == pytest.approx(errors)
    itself = measure.compare_models(model, model, ids, context=context)
    assert (itself.kl, itself.same_top) == (0, 1) and "100.0% ± 0.0%" in repr(itself)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_a_real_vocabulary_is_scored_by_the_formula(backend):
    logits = np.random.default_rng(0).normal(0, 3, (5, 49_157)).astype(np.float32)
    logits[0, [3000, 3001, 40_000]], logits[1, -1], logits[2, :2000] = 20, 30, -np.inf
    targets = np.array([0, 49_156, 7, 1024, 5])
    scores = create(backend).score(logits, targets)
    np.testing.assert_allclose(scores.log_probs, log_softmax(logits)[range(5), targets], atol=1e-6, rtol=0)
    assert scores.best.tolist() == logits.argmax(axis=1).tolist()
    for broken in (np.nan, np.inf):
        logits[3, 2500] = broken
        with refused("NaN or infinity"):
            create(backend).score(logits, targets)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_a_masked_token_costs_infinity_and_nan_is_refused(backend):
    model = tiny(backend=backend)
    masked = model.with_edits({"logits": lambda x: np.where(np.arange(x.shape[1]) == 7, -np.inf, x)})
    assert (
        measure.perplexity(masked, [1, 7, 3, 4])
        == measure.compare_models(model, masked, [1, 2, 3]).kl
        == np.inf
    )
    assert 0 < measure.compare_models(masked, model, [1, 2, 3]).kl < np.inf
    with refused("NaN"):
        measure.perplexity(model.with_edits({"logits": lambda x: x * np.nan}), [1, 2])


def test_memory_does_not_grow_with_the_text():
    model = tiny()

    def peak(windows):
        ids = np.arange(64 * windows) % 100
        tracemalloc.start()
        measure.compare_models(model, model, ids, context=64)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(22) - peak(2) < 20 * 64 * 4 * model.config.vocabulary / 10  # a tenth of the added logits


def test_refusals(tmp_path):
    model = tiny()
    tokens = model.file.metadata["tokenizer.ggml.tokens"]
    swapped = llamalab.load(
        altered(tmp_path, metadata={"tokenizer.ggml.tokens": tokens[::-1]}), backend="numpy"
    )
    for call, message in [
        (lambda: measure.perplexity(model, [1]), "at least two tokens"),
        (lambda: measure.perplexity(model, [1, 2], context=1), "context must be"),
        (lambda: measure.perplexity(model, [1] * 300, context=512), "A window has 300 tokens"),
        (lambda: measure.perplexity("model.gguf", "text"), "Expected a model"),
        (lambda: measure.compare_models(model, swapped, "text"), "different vocabularies"),
        (lambda: model.log_probs([]), "no token ids"),
        (lambda: model.log_probs([1], prefix=[]), "prefix is empty"),
        (lambda: model.log_probs([10**6]), "outside the vocabulary"),
        (lambda: model.log_probs([1] * 200, prefix=[1] * 57), "257 tokens"),
        (lambda: model.log_probs([{"role": "user", "content": "Hi"}]), "prefix=messages"),
    ]:
        with refused(message):
            call()


def test_the_command(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    paths = [str(tiny_path()), str(llamalab.convert(tiny_path(), tmp_path / "q4.gguf", "q4_0"))]
    words = ["eval", *paths, "--text", str(text), "--context", "32", "--backend", "numpy"]
    other = llamalab.load(paths[1], backend="numpy")
    due = measure.compare_models(tiny(), other, TEXT, context=32)
    assert main([*words, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    first, second = report["models"]
    assert (report["tokens"], first["kl"], second["bytes"]) == (due.tokens, None, other.weights.nbytes)
    assert (first["perplexity"], second["perplexity"]) == due.perplexities
    assert [second[key] for key in ("kl", "kl_error", "same_top")] == [due.kl, due.kl_error, due.same_top]
    assert main(words) == 0
    assert f"{due.perplexities[1]:.3f} ± {due.perplexity_errors[1]:.3f}" in capsys.readouterr().out
    text.write_text(" \n")
    assert main(words) == 1 and "holds no text" in capsys.readouterr().err


@pytest.fixture
def with_bos(tmp_path):
    return altered(tmp_path, "llama3-scaled", metadata={"tokenizer.ggml.add_bos_token": True})


@pytest.mark.parametrize("context", WINDOWS["perplexities"])
def test_each_window_begins_with_bos_if_the_model_asks_for_it(with_bos, context):
    model, theirs = llamalab.load(with_bos, backend="numpy"), WINDOWS["perplexities"][context]
    for text in (WINDOWS["text"], model.tokenizer.encode(WINDOWS["text"])):
        assert measure.perplexity(model, text, context=int(context)) == pytest.approx(theirs, rel=1e-5)


def test_the_default_window_is_at_most_the_trained_length(with_bos):
    model = llamalab.load(with_bos, backend="numpy", context=512)
    assert measure.perplexity(model, WINDOWS["text"]) == pytest.approx(WINDOWS["perplexities"]["256"], 1e-5)
    assert measure.compare_models(model, model, WINDOWS["text"]).tokens == WINDOWS["tokens"] - 2


@pytest.mark.parametrize(
    ("flags", "window"),
    [([], 256), (["--context", "300"], 300), (["--context", "16k"], WINDOWS["tokens"])],
    ids=["the trained length", "as asked", "the text's length"],
)
def test_eval_reports_the_window_that_it_used(with_bos, tmp_path, capsys, flags, window):
    (text := tmp_path / "text.txt").write_text(WINDOWS["text"])
    words = ["eval", str(with_bos), "--text", str(text), "--backend", "numpy", *flags]
    assert main([*words, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    model = llamalab.load(with_bos, backend="numpy", context=window)
    assert report["context"] == window
    assert report["models"][0]["perplexity"] == measure.perplexity(model, WINDOWS["text"], context=window)
    assert main(words) == 0 and f" of {window}." in capsys.readouterr().out


def test_eval_makes_no_more_room_than_the_text_needs(tmp_path, capsys):
    """Room for a million tokens would also switch LongRoPE to its factors for long texts."""
    (text := tmp_path / "text.txt").write_text("The lamp is lit")
    words = ["eval", str(tiny_path("phi3-longrope-partial")), "--text", str(text), "--backend", "numpy"]
    assert main([*words, "--context", "1M", "--json"]) == 0
    short = tiny("phi3-longrope-partial", context=32)
    (record,) = json.loads(capsys.readouterr().out)["models"]
    assert record["perplexity"] == measure.perplexity(short, "The lamp is lit")


def test_a_special_token_in_the_text_is_treated_as_generate_treats_it(tmp_path):
    model, text = tiny(), "One.<|endoftext|>Two."
    with pytest.warns(llamalab.LlamalabWarning, match="spells out the special token"):
        assert measure.perplexity(model, text) == measure.perplexity(model, model.tokenizer.encode(text))
    (path := tmp_path / "text.txt").write_text(text)
    run = python("-m", "llamalab", "eval", tiny_path(), "--text", path, "--backend", "numpy")
    assert run.returncode == 0 and run.stderr.count("spells out the special token") == 1
