"""`calibration=`, from a text to a file, in each kind of model."""

from dataclasses import replace
from unittest.mock import Mock

import gguf
import numpy as np
import pytest

import llamalab
from llamalab import cli, exercises, measure
from llamalab.files.writer import Pending
from llamalab.quantisation import calibration, gptq, grids
from tests.sizing.test_recipes import CASES, SMALL, types
from tests.support import CHECKPOINTS, DATA, FAMILIES, distance, llama_cpp_logits, tiny, tiny_path


def text(seed, tokens=2100):
    """Of few different tokens, so that the inputs of the matrices are correlated, as a real text's are."""
    return np.random.default_rng(seed).integers(97, 105, tokens)


def refused(words):
    return pytest.raises(llamalab.LlamalabError, match=words)


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr("llamalab.model.exporting.WINDOW", 64)  # attention is then cheap


@pytest.mark.filterwarnings("ignore:.*draft tensors")
@pytest.mark.parametrize("name", ["llama2", *FAMILIES])
def test_each_family_comes_closer_in_a_file_of_the_same_size(tmp_path, name):
    plain = llamalab.convert(tiny_path(name), tmp_path / "plain.gguf", "q4_0_pure")
    ours = llamalab.convert(tiny_path(name), tmp_path / "ours.gguf", "q4_0_pure", calibration=text(0))
    assert types(ours) == types(plain) and ours.stat().st_size == plain.stat().st_size
    ids = text(1, 60)
    exact = tiny(name).logits(ids)
    errors = [
        distance(llamalab.load(p, backend="numpy", context=64).logits(ids), exact) for p in (ours, plain)
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize(("name", "dtype"), [("llama", "q4_k_m"), ("gpt2", "q5_k_m"), ("mixtral", "q4_0")])
def test_llama_cpp_runs_a_calibrated_file(tmp_path, name, dtype):
    source = measure.random_model(replace(CASES[name], blocks=1), tmp_path / "f16.gguf")
    path = llamalab.convert(source, tmp_path / "x.gguf", dtype, calibration=text(0))
    ids, theirs = llama_cpp_logits(path, "abcdefgh", tmp_path)
    assert distance(theirs, llamalab.load(path, backend="numpy", context=64).logits(ids)[-1]) < 0.05


def test_each_matrix_is_rounded_once_against_its_inputs_in_the_new_model(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "factorise", factorise := Mock(wraps=gptq.factorise))
    monkeypatch.setattr(calibration, "WEIGHTS_AT_A_TIME", 100 * 256)  # so that a matrix takes three pieces
    source = measure.random_model(replace(SMALL, blocks=2), tmp_path / "f16.gguf")
    path = llamalab.convert(source, tmp_path / "x.gguf", "q4_k_m", calibration=text(0))
    names = [
        f"blk.{i}.{name}" for i in (0, 1) for name in ("attn_norm", "attn_heads", "ffn_norm", "ffn_hidden")
    ]
    model = llamalab.load(path, backend="numpy", context=64)
    table = llamalab.open_gguf(source).tensors["token_embd.weight"].to_float32()
    ids = text(0)[64:128]
    trace = model.trace(ids, edits={"embed": lambda _: table[ids]})
    emphasis = np.sqrt(1 + 50 / np.arange(1, 65))[:, None]  # a sequence's first tokens count for more
    for name, call in zip([*names, "output_norm"], factorise.call_args_list, strict=True):
        assert distance(call.args[0][64:128], emphasis * trace[name].reshape(64, -1)) < 1e-4, name


@pytest.mark.parametrize("tied", [True, False])
def test_the_embedding_is_calibrated_only_if_it_is_the_output_matrix(tmp_path, tied):
    source = measure.random_model(replace(SMALL, blocks=1, tied=tied), tmp_path / "f16.gguf")
    plain = llamalab.convert(source, tmp_path / "plain.gguf", "q4_k_m")
    ours = llamalab.convert(source, tmp_path / "ours.gguf", "q4_k_m", calibration=text(0))
    tables = [llamalab.open_gguf(p).tensors["token_embd.weight"].to_float32() for p in (source, plain, ours)]
    hidden = llamalab.load(source, backend="numpy", context=64).trace(text(1, 60))["output_norm"]
    plain_error, our_error = (np.linalg.norm(hidden @ (table - tables[0]).T) for table in tables[1:])
    assert our_error < 0.8 * plain_error if tied else our_error == plain_error


def test_an_attention_sink_does_not_spoil_the_weights_for_other_tokens():
    random = np.random.default_rng(0)
    weights, inputs = (random.standard_normal((rows, 64), np.float32) for rows in (32, 2048))
    inputs[::512] = 3 * inputs[0]
    inputs[::512, 5] = 20_000  # a massive activation, in the first token of each sequence
    matrix = calibration.Matrix(
        "blk.0.ffn_down.weight", Pending((32, 64), lambda *_: weights, type="Q4_0"), (32, 64)
    )
    outputs = calibration.Calibrator(Mock(), np.arange(2048) % 512).matmul(inputs, matrix)
    plain = gguf.dequantize(
        gguf.quantize(weights, gguf.GGMLQuantizationType.Q4_0), gguf.GGMLQuantizationType.Q4_0
    )
    exact = inputs[1:512] @ weights.T
    assert distance(outputs[1:512], exact) < 1.5 * distance(inputs[1:512] @ plain.T, exact)


def test_a_checkpoint_a_file_a_model_and_the_command_agree(tmp_path):
    folder = DATA / "safetensors" / CHECKPOINTS[0]
    words = "".join(map(chr, text(0, 9000)))
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + words.encode() + b"\r\nend")
    words += "\nend"
    source = llamalab.convert(folder, tmp_path / "f32.gguf", "f32")
    paths = [
        llamalab.convert(folder, tmp_path / "a.gguf", "q4_0", calibration=words),
        llamalab.load(source, backend="numpy").save(tmp_path / "b.gguf", dtype="q4_0", calibration=words),
        tmp_path / "c.gguf",
        llamalab.convert(source, tmp_path / "plain.gguf", "q4_0"),
    ]
    options = ["--dtype", "Q4_0", "--calibration", str(tmp_path / "text.txt")]
    cli.main(["convert", str(source), str(paths[2]), *options])
    a, b, c, plain = (path.read_bytes() for path in paths)
    assert a == b == c != plain


@pytest.mark.parametrize("given", [None, text(0)], ids=["plain", "calibrated"])
def test_a_twin_is_quantised_with_its_own_weights(tmp_path, given):
    source = measure.random_model(replace(SMALL, blocks=1), tmp_path / "f16.gguf")
    model, name = llamalab.load(source, backend="numpy", context=64), "blk.0.ffn_up.weight"
    changed = -model.file.tensors[name].to_float32()
    path = model.with_weights({name: changed}).save(tmp_path / "x.gguf", dtype="q4_k_m", calibration=given)
    saved = llamalab.open_gguf(path).tensors[name]
    assert saved.type == "Q4_K" and distance(saved.to_float32(), changed) < 0.1


def test_a_long_text_is_sampled_from_end_to_end():
    windows = calibration.windows_of(np.arange(1, 1_000_001), 512, bos=0)
    assert sum(map(len, windows)) == calibration.MOST_TOKENS
    assert {window[0] for window in windows} == {0} and windows[0][1] == 2 and windows[-1][1] > 950_000


@pytest.mark.parametrize(
    ("dtype", "given", "words"),
    [
        ("q4_0", "", "too short|empty|at least"),
        ("q4_0", "notes.txt", "too short to help"),
        ("q4_0", text(0, 1000), "has 1,000 tokens"),
        ("q4_0", exercises.passage()[:500] * 50, "not counting repeated"),
        ("q4_0", [10**6] * 3000, "1,?000,?000"),
        ("q4_0", DATA / "README.md", "not a path"),
        ("f16", text(0), "needs a quantised dtype"),
        (None, text(0), "needs a quantised dtype"),
    ],
    ids=range(8),
)
def test_what_cannot_help_is_refused(tmp_path, dtype, given, words):
    with refused(words):
        llamalab.convert(tiny_path(), tmp_path / "x.gguf", dtype, calibration=given)
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_is_already_quantised_is_refused(tmp_path):
    source = llamalab.convert(tiny_path(), tmp_path / "q4.gguf", "q4_0")
    with refused("nothing to round.*F16 or BF16"):
        llamalab.convert(source, tmp_path / "x.gguf", "q4_0", calibration=text(0))


def test_an_embedding_that_is_only_looked_up_is_no_reason_to_calibrate(tmp_path):
    source = measure.random_model(replace(SMALL, blocks=1, tied=False), tmp_path / "q4.gguf", "q4_0")
    model, name = llamalab.load(source, backend="numpy", context=64), "token_embd.weight"
    twin = model.with_weights({name: 2 * model.file.tensors[name].to_float32()})
    with refused("nothing to round"):
        twin.save(tmp_path / "x.gguf", dtype="q4_0", calibration=text(0))


@pytest.mark.parametrize("name", ["blk.1.ffn_norm.weight", "blk.1.attn_v.weight"])
def test_a_damaged_weight_is_reported_and_leaves_no_file(tmp_path, name):
    model = tiny()
    twin = model.with_weights({name: np.full(model.file.tensors[name].shape, np.nan)})
    with refused(r"blk\.1\..*(NaN|nan)"):
        twin.save(tmp_path / "x.gguf", dtype="q4_0", calibration=text(0))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("given", [None, text(0)], ids=["plain", "calibrated"])
def test_an_interrupt_leaves_the_old_file_and_no_other(tmp_path, monkeypatch, given):
    source = measure.random_model(replace(SMALL, blocks=1), tmp_path / "f16.gguf")
    (target := tmp_path / "x.gguf").write_text("old")
    monkeypatch.setitem(grids.PACKERS, "Q6_K", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        llamalab.convert(source, target, "q4_k_m", calibration=given)
    assert set(tmp_path.iterdir()) == {source, target} and target.read_text() == "old"
