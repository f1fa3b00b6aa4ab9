import errno
import json
import os
import shutil
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import llamalab
from llamalab._display import progress
from llamalab.cli import main
from llamalab.files import writer
from llamalab.files.disk import atomic
from tests.support import (
    CHECKPOINTS,
    DATA,
    altered,
    distance,
    expected,
    public,
    python,
    read_with_gguf,
    refused,
    tiny_path,
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "safetensors/llama3-scaled", tmp_path / "checkpoint")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    path.write_bytes(safetensors.numpy.save(change(safetensors.numpy.load(path.read_bytes()))))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_converts_as_llama_cpp_converts_it(tmp_path, name, monkeypatch):
    monkeypatch.setattr("llamalab.files.tensor.WEIGHTS_AT_A_TIME", 64 * 7)  # pieces that end inside a head
    path = llamalab.convert(DATA / "safetensors" / name, tmp_path / "new folder" / "model.gguf")
    ids, logits = expected(name)
    assert distance(llamalab.load(path, backend="numpy").logits(ids), logits) < 1e-4
    (keys, tensors), (their_keys, theirs) = read_with_gguf(path), read_with_gguf(tiny_path(name))
    assert tensors.keys() == theirs.keys()
    for tensor, (data, kind) in theirs.items():
        assert tensors[tensor][1] == kind
        np.testing.assert_allclose(tensors[tensor][0], data, rtol=1e-6)
    for key in ("model", "pre", "tokens", "token_type", "merges", "eos_token_id"):
        assert keys[f"tokenizer.ggml.{key}"] == their_keys[f"tokenizer.ggml.{key}"]
    assert keys["tokenizer.chat_template"] == their_keys["tokenizer.chat_template"]


@pytest.mark.parametrize("dtype", writer.FILE_TYPES)
def test_each_type_is_what_gguf_would_write(tmp_path, dtype):
    keys, tensors = read_with_gguf(llamalab.convert(tiny_path("phi3"), tmp_path / "new.gguf", dtype))
    old_keys, old_tensors = read_with_gguf(tiny_path("phi3"))
    assert keys == old_keys | {"general.file_type": (writer.FILE_TYPES[dtype], gguf.GGUFValueType.UINT32)}
    for name, (values, _) in old_tensors.items():
        kind = dtype.upper() if values.ndim == 2 else "F32"
        wanted = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[kind])
        assert (tensors[name][0].tobytes(), tensors[name][1]) == (wanted.tobytes(), kind)


def test_a_split_file_joins_and_ragged_rows_fall_back_to_f16(tmp_path):
    source = public("formats/stories260K-split-00002-of-00002.gguf")
    file = llamalab.open_gguf(llamalab.convert(source, tmp_path / "one.gguf", "q8_0"))
    assert [file.tensors[f"blk.0.ffn_{name}.weight"].type for name in ("up", "down")] == ["Q8_0", "F16"]
    assert (
        file.metadata["tokenizer.ggml.tokens"] == llamalab.open_gguf(source).metadata["tokenizer.ggml.tokens"]
    )


def test_bytes_that_are_not_utf8_survive(tmp_path):
    source = altered(tmp_path, metadata={"general.name": (b"caf\xe9", gguf.GGUFValueType.STRING)})
    assert b"caf\xe9" in llamalab.convert(source, tmp_path / "new.gguf").read_bytes()


def test_a_folder_loads_in_its_own_type_and_converts_again_only_when_changed(home, folder):
    first = llamalab.load(folder, backend="numpy").file.path
    made = first.stat().st_mtime_ns
    assert llamalab.load(folder, backend="numpy").file.path.stat().st_mtime_ns == made
    edit_weights(
        folder,
        lambda tensors: {k: (v.astype("f4") * 1e6).astype(ml_dtypes.bfloat16) for k, v in tensors.items()},
    )
    assert llamalab.load(folder, backend="numpy").weights.type == "BF16"
    with refused("F16 cannot store.*bf16"):
        llamalab.convert(folder, home / "x.gguf")


def test_the_tokenizers_settings_carry_over(tmp_path, folder):
    layout = [{"SpecialToken": {"id": "<|im_start|>"}}, {"Sequence": {"id": "A"}}]
    edit(folder / "tokenizer.json", post_processor={"type": "TemplateProcessing", "single": layout})
    edit(folder / "tokenizer_config.json", bos_token={"content": "<|im_start|>"})
    edit(folder / "generation_config.json", eos_token_id=[2, 77])
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    tokenizer = llamalab.load_tokenizer(llamalab.convert(folder, tmp_path / "x.gguf"))
    assert (tokenizer.encode(""), tokenizer.stop_ids, tokenizer.chat_template) == ([1], {0, 2, 77}, "a\nb")


FAULTS = {
    "'gemma2'.*not run here, even from a GGUF": lambda f: edit(f / "config.json", model_type="gemma2"),
    "max_position_embeddings .* is 4294967296": lambda f: edit(
        f / "config.json", max_position_embeddings=2**32
    ),
    r"freq_base is 1e\+39": lambda f: edit(f / "config.json", rope_parameters={"rope_theta": 1e39}),
    "epsilon is 1e-60": lambda f: edit(f / "config.json", rms_norm_eps=1e-60),
    "not valid Unicode": lambda f: edit(f / "tokenizer.json", added_tokens=[{"id": 0, "content": "\ud800"}]),
    "attn_q_norm.weight .* no such tensor": lambda f: edit_weights(
        f, lambda tensors: tensors | {"model.layers.0.self_attn.q_norm.weight": np.ones(16, "f2")}
    ),
    "'gelu'": lambda f: edit(f / "config.json", hidden_act="gelu"),
    "quantised": lambda f: edit(f / "config.json", quantization_config={"bits": 4}),
    "tensor for output": lambda f: edit(f / "config.json", tie_word_embeddings=False),
    "config.json implies": lambda f: edit(f / "config.json", intermediate_size=97),
    "config.json does not exist": lambda f: (f / "config.json").unlink(),
    "not valid JSON": lambda f: (f / "tokenizer.json").write_text("{"),
    "not byte-level": lambda f: edit(f / "tokenizer.json", pre_tokenizer={"type": "Metaspace"}),
    "Lowercase": lambda f: edit(f / "tokenizer.json", normalizer={"type": "Lowercase"}),
    "malformed": lambda f: edit(f / "tokenizer.json", added_tokens=[{}]),
    "incomplete or damaged": lambda f: (f / "model.safetensors").write_bytes(b"\x08" + bytes(9)),
    "Git LFS": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
    "no .safetensors": lambda f: (f / "model.safetensors").unlink(),
    "'extra.weight'": lambda f: edit_weights(f, lambda tensors: tensors | {"extra.weight": np.ones(2, "f2")}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_is_refused_by_cause(tmp_path, folder, message):
    FAULTS[message](folder)
    with refused(message):
        llamalab.convert(folder, tmp_path / "x.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_shards_must_be_present_and_local(tmp_path):
    folder = shutil.copytree(DATA / "odd", tmp_path / "odd")
    (folder / "model-00002-of-00004.safetensors").unlink()
    with refused("00002-of-00004.safetensors is missing"):
        llamalab.convert(folder, tmp_path / "x.gguf")
    edit(folder / "model.safetensors.index.json", weight_map={"a": "../elsewhere.safetensors"})
    with refused("own folder"):
        llamalab.convert(folder, tmp_path / "x.gguf")


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=["full", "ctrl-c"]
)
def test_a_failed_conversion_leaves_the_old_file(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    (target := tmp_path / "x.gguf").write_bytes(b"old")
    monkeypatch.setattr(writer.DataSection, "put", fail)
    with refused("disk is full") if isinstance(error, OSError) else pytest.raises(KeyboardInterrupt):
        llamalab.convert(tiny_path(), target)
    assert list(tmp_path.iterdir()) == [target] and target.read_bytes() == b"old"


def test_what_a_killed_conversion_left_is_cleared_by_the_next_but_a_live_ones_file_stays(tmp_path):
    script = """
import llamalab.files.writer, os, sys
llamalab.files.writer.DataSection.put = lambda *_: os._exit(9)
llamalab.convert(*sys.argv[1:])
"""
    assert python("-c", script, tiny_path(), tmp_path / "x.gguf").returncode == 9
    (left,) = tmp_path.glob("*.partial")
    with atomic(tmp_path / "live") as partial:
        partial.write_bytes(b"half")
        llamalab.convert(tiny_path(), tmp_path / "y.gguf")
    assert not left.exists() and (tmp_path / "live").read_bytes() == b"half"


def test_the_source_is_never_overwritten(tmp_path, folder):
    copy, roundabout = shutil.copy(tiny_path(), tmp_path), tmp_path / "out/../llama2.gguf"
    for source, target in ((copy, copy), (copy, roundabout), (folder, folder / "model.safetensors")):
        with refused("is the source"):
            llamalab.convert(source, target, "q4_0")
    with refused("dtype.*q4_k"):
        llamalab.convert(copy, tmp_path / "x.gguf", "q4_k")


def test_a_roundabout_path_needs_force_too(tmp_path, capsys):
    (tmp_path / "x.gguf").write_bytes(b"old")
    assert main(["convert", str(tiny_path()), str(tmp_path / "out/../x.gguf")]) == 1
    assert "--force" in capsys.readouterr().err and (tmp_path / "x.gguf").read_bytes() == b"old"


@pytest.mark.skipif(os.name != "posix", reason="needs a FIFO")
def test_only_an_ordinary_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for target, message in (
        (pipe, "a pipe"),
        (tmp_path / "out/../pipe", "a pipe"),
        (tmp_path / "out/..", "folder"),
        (f"{tmp_path}/out/", "folder"),
    ):
        with refused(message):
            llamalab.convert(tiny_path(), target)
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a name is always Unicode")
def test_names_that_are_not_utf8(home, folder):
    folder = folder.rename(folder.with_name(os.fsdecode(b"caf\xe9")))
    ids, logits = expected("llama3-scaled")
    for source in (folder, llamalab.convert(folder, folder.with_suffix(".gguf"))):
        model = llamalab.load(source, backend="numpy")
        assert model.config.name == "caf\ufffd" and distance(model.logits(ids), logits) < 1e-4


def test_a_model_that_was_saved_without_its_prefix(tmp_path, folder):
    edit_weights(folder, lambda tensors: {name.removeprefix("model."): t for name, t in tensors.items()})
    model = llamalab.load(llamalab.convert(folder, tmp_path / "x.gguf"), backend="numpy")
    ids, logits = expected("llama3-scaled")
    assert distance(model.logits(ids), logits) < 1e-4


def test_a_log_gets_no_progress_bar(capsys):
    with progress(desc="Writing", total=2, unit="B") as bar:
        bar.update(2)
    assert capsys.readouterr().err == ""
