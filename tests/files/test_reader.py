import itertools
import os
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGUFValueType as Type
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import llamalab
from llamalab.files import header
from tests.support import DATA, TINY, public, read_with_gguf, refused, tiny_path, write_gguf

SCALARS = {
    **{Type[f"UINT{n}"]: st.integers(0, 2**n - 1) for n in (8, 16, 32, 64)},
    **{Type[f"INT{n}"]: st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    Type.FLOAT32: st.floats(width=32, allow_nan=False),
    Type.FLOAT64: st.floats(allow_nan=False),
    Type.BOOL: st.booleans(),
    Type.STRING: st.text(),
}
VALUES = st.one_of(
    *(st.tuples(values, st.just(kind)) for kind, values in SCALARS.items()),
    *(st.tuples(st.lists(v, min_size=1), st.just(Type.ARRAY), st.just(kind)) for kind, v in SCALARS.items()),
    st.tuples(st.lists(st.lists(st.text(), min_size=1), min_size=1), st.just(Type.ARRAY)),
)
TENSORS = arrays.arrays(
    st.sampled_from(["f2", "f4", "i1", "i2"]), arrays.array_shapes(max_dims=4, max_side=4)
)
WHOLE = tiny_path().read_bytes()


def text(value):
    return struct.pack("<Q", len(value)) + value


def raw(folder, keys, body, tensors=0):
    (path := folder / "raw.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body)
    return path


def entry(name, dimensions, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


@given(st.dictionaries(st.text(), VALUES, max_size=6), st.dictionaries(st.text(), TENSORS, max_size=3))
def test_reads_what_gguf_wrote(tmp_path_factory, metadata, tensors):
    path = write_gguf(tmp_path_factory.mktemp("any") / "x.gguf", metadata, tensors)
    file = llamalab.open_gguf(path)
    assert file.metadata == {key: value[0] for key, value in metadata.items()}
    assert list(file.tensors) == list(tensors)
    for name, values in tensors.items():
        tensor = file.tensors[name]
        np.testing.assert_array_equal(tensor.to_float32(), values.astype(np.float32), strict=True)
        assert path.read_bytes()[tensor.offset :][: tensor.nbytes] == values.tobytes()


@pytest.mark.parametrize("name", TINY)
def test_agrees_with_the_gguf_reader(name):
    metadata, tensors = read_with_gguf(tiny_path(name))
    file = llamalab.open_gguf(tiny_path(name))
    assert file.metadata == {key: value[0] for key, value in metadata.items()}
    ours = {name: (tensor.data.tobytes(), tensor.type) for name, tensor in file.tensors.items()}
    assert ours == {name: (data.tobytes(), kind) for name, (data, kind) in tensors.items()}


def test_the_fields_account_for_every_byte_of_the_header():
    file = llamalab.open_gguf(tiny_path())
    assert file.fields[0].start == 0
    assert all(a.end == b.start for a, b in itertools.pairwise(file.fields))
    assert 0 <= file.data_start - file.fields[-1].end < 32
    spans = {(field.owner, field.role): WHOLE[field.start : field.end] for field in file.fields}
    assert spans["general.architecture", "name"] == b"general.architecture"
    assert spans["general.architecture", "value"] == b"llama"
    assert spans["llama.block_count", "value"] == struct.pack("<I", 2)


@given(st.integers(0, 9000) | st.integers(0, len(WHOLE) - 1) | st.just(len(WHOLE) - 1))
def test_a_file_cut_at_any_byte_is_incomplete(tmp_path_factory, length):
    (path := tmp_path_factory.mktemp("cut") / "cut.gguf").write_bytes(WHOLE[:length])
    with refused(r"cut\.gguf is incomplete"):
        llamalab.open_gguf(path)


@given(st.integers(0, 1200) | st.integers(5000, 8000), st.integers(0, 255))
@example(0, WHOLE[0])  # no change, which must run
def test_a_changed_header_byte_runs_or_is_refused(tmp_path_factory, at, byte):
    (path := tmp_path_factory.mktemp("bad") / "bad.gguf").write_bytes(
        WHOLE[:at] + bytes([byte]) + WHOLE[at + 1 :]
    )
    try:
        with np.errstate(all="ignore"):
            outcome = llamalab.load(path, backend="numpy").logits([1, 2]).shape
    except llamalab.LlamalabError as error:
        outcome = str(error)
    assert outcome == (2, 320) or (byte != WHOLE[at] and "bad.gguf" in outcome)


def test_half_a_file_gives_both_sizes(tmp_path):
    (tmp_path / "half.gguf").write_bytes(WHOLE[:100_000])
    with refused(f"100,000 of {len(WHOLE):,} bytes"):
        llamalab.open_gguf(tmp_path / "half.gguf")


ARRAY = text(b"a") + struct.pack("<I", 9)
DAMAGE = {
    "2**40 numbers": (1, ARRAY + struct.pack("<IQ", 5, 2**40), 0, "1,099,511,627,776 items"),
    "2**40 strings": (1, ARRAY + struct.pack("<IQ", 8, 2**40), 0, "1,099,511,627,776 items"),
    "a long string": (1, text(b"a") + struct.pack("<IQ", 8, 2**40), 0, "incomplete"),
    "2**60 keys": (2**60, b"", 0, "incomplete"),
    "2**60 tensors": (0, b"", 2**60, "incomplete"),
    "deep nesting": (1, ARRAY + struct.pack("<IQ", 9, 1) * 5000, 0, "nested"),
    "many values": (1, ARRAY + struct.pack("<IQ", 0, 5 * 10**6) + bytes(5 * 10**6), 0, "4,000,000 values"),
    "many keys": (70_000, bytes(10**6), 0, "65,536 keys"),
    "unknown value type": (1, text(b"a") + struct.pack("<IQ", 77, 0), 0, "value type 77"),
    "a key twice": (2, (text(b"a") + struct.pack("<IB", 0, 1)) * 2, 0, "twice"),
    "no alignment": (1, text(b"general.alignment") + struct.pack("<II", 4, 0), 0, "power of two"),
    "a huge tensor": (0, entry(b"t", [2**30, 2**30]), 1, "incomplete"),
    "a huge empty tensor": (0, entry(b"t", [0, 2**63]), 1, "cannot be"),
    "five dimensions": (0, entry(b"t", [1] * 5), 1, "5 dimensions"),
    "part of a block": (0, entry(b"t", [33], kind=8) + bytes(99), 1, "Q8_0"),
    "misaligned": (0, entry(b"t", [1], offset=3) + bytes(99), 1, "multiple of 32"),
    "overlapping": (0, entry(b"t", [16]) + entry(b"u", [8], offset=32) + bytes(99), 2, "overlaps"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_false_header_is_refused_in_little_memory(tmp_path, name):
    *contents, message = DAMAGE[name]
    path = raw(tmp_path, *contents)
    tracemalloc.start()
    try:
        with refused(message):
            llamalab.open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_metadata_past_the_limit(tmp_path):
    path = raw(tmp_path, 1, text(b"a") + struct.pack("<IQ", 8, header.MAX_HEADER_BYTES))
    os.truncate(path, 2 * header.MAX_HEADER_BYTES)
    with refused("more metadata than the limit"):
        llamalab.open_gguf(path)


def test_an_unknown_tensor_type_can_be_inspected(tmp_path):
    tensor = llamalab.open_gguf(raw(tmp_path, 0, entry(b"t", [8], kind=200) + bytes(71), 1)).tensors["t"]
    assert (tensor.type, tensor.nbytes) == ("TYPE_200", 64)
    with refused("TYPE_200"):
        tensor.to_float32()


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        ((DATA / "safetensors/qwen2/model.safetensors").read_bytes()[:999], "safetensors file"),
        (b"GGUF\x01\0\0\0" + bytes(30), "version 1.*newer file"),
        (b"", "empty"),
    ],
    ids=["lfs", "html", "safetensors", "v1", "empty"],
)
def test_says_what_the_file_really_is(tmp_path, start, message):
    (tmp_path / "model.gguf").write_bytes(start)
    with refused(message):
        llamalab.load(tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["modèle à moi.GGUF", "sha256-0f3a"])
def test_awkward_paths(tmp_path, monkeypatch, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    shutil.copy(tiny_path(), tmp_path / name)
    assert llamalab.load(f"~/{name}", backend="numpy").config.blocks == 2


@pytest.mark.parametrize("path", ["absent.gguf", "x" * 5000, "a\0b", 3], ids=["absent", "long", "nul", "int"])
def test_not_a_path(path):
    for function in (llamalab.open_gguf, llamalab.load, llamalab.read_rope):
        with refused("does not exist|cannot be opened|not a path|Expected the path"):
            function(path)


def test_metadata_stays_text(tmp_path):
    file = llamalab.open_gguf(write_gguf(tmp_path / "x.gguf", {"<b>\x1b": "<script>$x_$"}))
    shown = file._repr_html_()
    assert "&lt;script&gt;$x_$" in shown and "mathjax_ignore" in shown
    assert "<script>" not in shown and "\x1b" not in shown


@pytest.mark.parametrize("part", [1, 2])
def test_either_part_opens_a_split_file(tmp_path, part):
    path = public(f"formats/stories260K-split-0000{part}-of-00002.gguf")
    split, whole = (llamalab.load(p, backend="numpy") for p in (path, public("stories260K.gguf")))
    np.testing.assert_array_equal(split.logits([1, 403, 407]), whole.logits([1, 403, 407]))
    with refused(f"Missing.*0000{3 - part}-of-00002"):
        llamalab.open_gguf(shutil.copy(path, tmp_path))


def test_other_versions_and_byte_orders():
    little = llamalab.open_gguf(public("vocab/llama-spm.gguf"))
    big = llamalab.open_gguf(public("formats/big-endian-vocab-llama-spm.gguf"))
    assert big.big_endian and big.metadata == little.metadata
    assert llamalab.open_gguf(public("formats/v2-vocab-falcon.gguf")).version == 2
    assert llamalab.open_gguf(public("formats/dummy-00001-of-00002.gguf")).tensors
    assert llamalab.open_gguf(public("formats/dummy.gguf")).metadata
    with refused("version 1"):
        llamalab.open_gguf(public("formats/v1-tinyllamas-stories-260k-f32.gguf"))
