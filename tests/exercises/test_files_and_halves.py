"""Lessons 02 and 09: their solutions against other people's code, and the claims that no cell computes."""

import shutil
import struct

import gguf
import numpy as np
import pytest

import llamalab
from llamalab import exercises
from llamalab.course.lessons.lesson02 import aligned, count_parameters, read_header
from llamalab.course.lessons.lesson09 import decode_half, weight_bytes
from tests.support import tiny_path


def test_the_solutions_agree_with_the_gguf_package(tmp_path):
    path = llamalab.convert(tiny_path(), tmp_path / "half.gguf", "f16")
    reader = gguf.GGUFReader(path)
    counts = tuple(reader.fields[f"GGUF.{key}"].contents() for key in ("version", "tensor_count", "kv_count"))
    shapes = {tensor.name: tensor.data.shape for tensor in reader.tensors}
    assert read_header(path.read_bytes()) == counts
    assert count_parameters(shapes) == sum(tensor.n_elements for tensor in reader.tensors)
    assert weight_bytes(shapes, 16) == sum(tensor.n_bytes for tensor in reader.tensors)
    assert all(aligned(offset, 32) == gguf.GGUFWriter.ggml_pad(offset, 32) for offset in range(100))


def test_every_half():
    expected = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert np.array_equal([decode_half(bits) for bits in range(2**16)], expected, equal_nan=True)


def test_which_flipped_bits_the_reply_survives(default_model, tmp_path):
    copy = shutil.copyfile(default_model.file.path, tmp_path / "copy.gguf")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    healthy = llamalab.load(copy).generate(question, temperature=0, max_tokens=8).ids
    ids = default_model.tokenizer.encode_chat(question) + healthy[:-1]
    for name, bit, survives in [("ffn_down", 15, True), ("ffn_down", 14, False), ("attn_q", 14, True)]:
        weight = np.memmap(copy, "<u2", "r+", default_model.file.tensors[f"blk.0.{name}.weight"].offset, 1)
        weight ^= 1 << bit
        best = llamalab.load(copy).logits(ids)[-len(healthy) :].argmax(axis=1)
        weight ^= 1 << bit
        assert (best.tolist() == healthy) == survives


def test_only_subnormals_lack_the_mark_of_bf16(default_model):
    for tensor in default_model.file.tensors.values():
        if len(tensor.shape) == 2:
            bits = tensor.data.view(np.uint16)
            assert tensor.type == "F16"
            assert not (bits[bits % 8 != 0] & 0x7C00).any()


def test_token_0_ends_the_text(default_model):
    assert default_model.file.metadata["tokenizer.ggml.tokens"][0] == "<|endoftext|>"
    assert 0 in default_model.tokenizer.stop_ids


def answer(source):
    """The `f` that a learner's cell defines."""
    namespace = {"np": np, "struct": struct, "by_hand": decode_half}
    exec(source, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda bits: float(np.uint16(bits).view(np.float16))",
        "f = lambda bits: np.array([bits], 'u2').view('float16').astype(float)[0]",
        "f = lambda bits: np.frombuffer(bits.to_bytes(2, 'little'), '<f2')[0]",
        "f = lambda bits: [np.uint16(each).view(np.half) for each in [bits]][0]",
        "f = lambda bits: struct.unpack('>e', bits.to_bytes(2))[0]",
        "form = struct.Struct('>e')\nf = lambda bits: form.unpack(bits.to_bytes(2))[0]",
        "helper = lambda bits: np.uint16(bits).view('e')\nf = lambda bits: helper(bits)",
    ],
)
def test_a_library_may_not_decode_the_half(source):
    verdict = exercises.check("decode_half", answer(source))
    assert not verdict and "do it yourself" in verdict.message


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda bits: np.float16(by_hand(bits))",
        "f = lambda bits: struct.unpack('f', struct.pack('f', by_hand(bits)))[0]",
        "f = lambda bits: np.float32(by_hand(bits)).view('u4').view('f4')",
        "f = lambda bits: -f(bits - 0x8000) if bits >> 15 else by_hand(bits)",
        "def f(bits):\n    'Not a view as float16 at all.'\n    return by_hand(bits)",
    ],
)
def test_a_half_decoded_by_hand_may_use_a_library_for_the_rest(source):
    assert exercises.check("decode_half", answer(source))


def test_zero_may_lose_its_sign_as_the_lesson_says():
    # Whole numbers have no -0, so `(-1) ** sign * mantissa / 2**24` follows the table and gives 0.0.
    assert exercises.check("decode_half", lambda bits: decode_half(bits) or 0.0)


def test_every_mantissa_but_0_makes_a_nan():
    assert not exercises.check("decode_half", lambda bits: decode_half(0x7C00 if bits == 0x7C01 else bits))


def test_vectors_are_known_by_shape_and_bytes_are_exact():
    def by_name(shapes, bits):
        return sum(np.prod(shape) * (4 if "norm" in name else bits / 8) for name, shape in shapes.items())

    assert not exercises.check("weight_bytes", by_name)
    assert not exercises.check("weight_bytes", lambda *given: float(np.float32(weight_bytes(*given))))
