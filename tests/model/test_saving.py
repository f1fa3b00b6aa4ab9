import shutil
import subprocess
import warnings

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Type

import llamalab
from llamalab import LlamalabWarning, rope
from llamalab.cli import main
from llamalab.model.weights import by_name
from tests.support import (
    DATA,
    EVERY_MODEL,
    altered,
    distance,
    expected,
    program,
    read_with_gguf,
    refused,
    tiny,
    tiny_path,
)

IDS = expected()[0][:12]


def reloaded(path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*draft tensors")
        return llamalab.load(path, backend="numpy", context=256, **options)


def values(model, name):
    weight = by_name(model.weights)[name]
    return weight.copy() if isinstance(weight, np.ndarray) else weight.to_float32()


def changes(old, new):
    """The keys that differ, with their new values and types, and the tensors that do: by the gguf package."""
    (old_keys, old_tensors), (keys, tensors) = read_with_gguf(old), read_with_gguf(new)
    before, after = (
        {k: (a.tobytes(), a.shape, kind) for k, (a, kind) in t.items()} for t in (old_tensors, tensors)
    )
    return (
        {key: keys.get(key) for key in old_keys | keys if keys.get(key) != old_keys.get(key)},
        {name for name in before | after if before.get(name) != after.get(name)},
    )


@pytest.mark.parametrize("weights", ["native", "f32"])
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_an_untouched_model_keeps_every_key_and_byte(tmp_path, name, weights):
    assert changes(tiny_path(name), tiny(name, weights=weights).save(tmp_path / "m.gguf")) == ({}, set())


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_every_weight_of_a_twin_is_saved(tmp_path, name):
    model, random = tiny(name), np.random.default_rng(0)
    new = {
        key: values(model, key) * random.uniform(0.8, 1.2, w.shape)
        for key, w in by_name(model.weights).items()
    }
    twin = model.with_weights(new)
    saved = reloaded(twin.save(tmp_path / "m.gguf", dtype="f32"))
    assert saved.file.tensors.keys() == model.file.tensors.keys()
    np.testing.assert_array_equal(saved.logits(IDS), twin.logits(IDS))
    assert distance(twin.logits(IDS), model.logits(IDS)) > 0.01


@pytest.mark.parametrize(
    ("name", "weight", "stored"),
    [
        ("phi3", "blk.1.attn_k.weight", "blk.1.attn_qkv.weight"),
        ("phi3", "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"),
        ("gpt2", "blk.0.attn_v.bias", "blk.0.attn_qkv.bias"),
        ("qwen35-stacked", "blk.0.ssm_alpha.weight", "blk.0.ssm_beta_alpha.weight"),
        ("qwen3moe", "blk.1.ffn_up_exps.weight", "blk.1.ffn_up_exps.weight"),
        ("gemma3", "token_embd.weight", "token_embd.weight"),
    ],
)
def test_only_the_tensor_that_holds_a_weight_changes(tmp_path, name, weight, stored):
    model = tiny(name)
    twin = model.with_weights({weight: -values(model, weight)})
    saved = reloaded(twin.save(tmp_path / "m.gguf"))
    assert changes(tiny_path(name), saved.file.path) == ({}, {stored})
    assert saved.file.tensors[stored].type == model.file.tensors[stored].type
    np.testing.assert_array_equal(saved.logits(IDS), twin.logits(IDS))


def test_untying_the_output_and_adding_a_bias(tmp_path):
    model = tiny("gemma3")
    twin = model.with_weights({"output.weight": -values(model, "token_embd.weight")})
    assert changes(model.file.path, twin.save(tmp_path / "m.gguf")) == ({}, {"output.weight"})
    twin = twin.with_weights({"blk.0.ffn_down.bias": np.arange(model.config.dim)})
    with pytest.warns(LlamalabWarning, match="had no blk.0.ffn_down.bias"):
        np.testing.assert_array_equal(reloaded(twin.save(tmp_path / "m.gguf")).logits(IDS), twin.logits(IDS))


def test_rows_that_did_not_change_are_not_rounded_again(tmp_path):
    name, (rows, dim) = "token_embd.weight", tiny().weights.token_embd.shape
    blocks = np.random.default_rng(0).integers(0, 60, (rows, dim // 32 * 34), np.uint8)  # no code reaches 127
    model = reloaded(altered(tmp_path, tensors={name: (blocks, "Q8_0")}))
    table = values(model, name)
    table[5] = np.linspace(-1, 1, dim)
    blocks[5] = gguf.quantize(table[5], gguf.GGMLQuantizationType.Q8_0)
    saved = read_with_gguf(model.with_weights({name: table}).save(tmp_path / "m.gguf"))[1]
    np.testing.assert_array_equal(saved[name][0], blocks)


def test_a_changed_k_quant_becomes_q8_0_unless_it_is_given_as_one(tmp_path):
    model, name = tiny("qwen2-Q4_K_M"), "blk.0.ffn_gate.weight"
    assert model.file.tensors[name].type == "Q4_K"
    path = model.with_weights({name: -values(model, name)}).save(tmp_path / "m.gguf")
    assert changes(model.file.path, path) == ({}, {name})
    due = gguf.quantize(-values(model, name), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(read_with_gguf(path)[1][name][0], due)
    other = model.file.tensors["blk.0.ffn_up.weight"]
    saved = llamalab.open_gguf(model.with_weights({name: other}).save(path)).tensors[name]
    assert (saved.type, saved.data.tobytes()) == ("Q4_K", other.data.tobytes())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama2", {"rope_theta": 123.0}),
        ("llama2", {"rope_scaling": rope.Llama3(8, 1, 4, 32)}),
        ("llama2-linear", {"rope_scaling": rope.YaRN(4, 16)}),
        ("llama3-scaled", {"rope_scaling": rope.NoScaling()}),
        ("qwen2-yarn", {"rope_scaling": rope.Linear(2), "rope_theta": 500.0}),
        ("qwen3", {"rope_scaling": rope.NTK(4)}),
        ("phi3-longrope-partial", {"rope_scaling": rope.NoScaling()}),
        ("gemma3", {"rope_theta": 50.0}),
        ("mistral3", {"rope_scaling": rope.Linear(2)}),
        ("llama2", {"rope_scaling": rope.DynamicNTK(2, 32)}),
        ("qwen3", {"rope_scaling": rope.YaRN(4, 32, truncate=False)}),
    ],
)
@pytest.mark.filterwarnings("error::llamalab.LlamalabWarning")
def test_the_rope_that_load_was_given_is_saved(tmp_path, name, options):
    model, (ids, own) = tiny(name, **options), expected(name)
    assert distance(model.logits(ids), own) > 1e-3
    assert distance(reloaded(model.save(tmp_path / "m.gguf")).logits(ids), model.logits(ids)) < 1e-5


@pytest.mark.parametrize("scaling", [rope.Llama3(8, 1, 4, 32), rope.LongRoPE([1.5] * 8, [3] * 8, 32, 1.1)])
def test_divisors_that_llama_cpp_would_refuse_as_tensors_are_saved_as_keys(tmp_path, scaling):
    model, ids = tiny("qwen2", rope_scaling=scaling), expected("qwen2")[0]
    with pytest.warns(LlamalabWarning, match="only llamalab will apply it"):
        saved = reloaded(model.save(tmp_path / "m.gguf"))
    assert saved.file.tensors.keys() == model.file.tensors.keys()
    assert distance(saved.logits(ids), model.logits(ids)) < 1e-5


@pytest.mark.parametrize(
    ("schemes", "length"),
    [
        ([rope.YaRN(4, 256)], 1024),
        ([rope.Linear(2)], 512),
        ([rope.NTK(3)], 768),
        ([rope.Llama3(8, 1, 4, 256)], 2048),
        ([rope.DynamicNTK(2, 256)], 256),
        ([rope.YaRN(2, 64)], 256),
        ([rope.YaRN(4, 256), rope.YaRN(2, 256)], 512),
        ([rope.Linear(4), rope.Linear(2)], 512),
        ([rope.YaRN(4, 256), rope.NoScaling()], 256),
    ],
    ids=str,
)
def test_a_saved_file_states_the_length_that_its_scaling_reaches(tmp_path, schemes, length):
    path = tiny_path()
    for index, scaling in enumerate(schemes):
        path = reloaded(path, rope_scaling=scaling).save(tmp_path / f"{index}.gguf")
    assert read_with_gguf(path)[0]["llama.context_length"] == (length, Type.UINT32)


def test_a_change_to_ollamas_gemma3_does_not_move_its_implied_scaling(tmp_path):
    keys = {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.local.freq_base": 1e4}
    keys["context_length"] = 131_072
    source = altered(tmp_path, "gemma3", {f"gemma3.{key}": value for key, value in keys.items()})
    shorter = llamalab.convert(source, tmp_path / "short.gguf", metadata={"gemma3.context_length": 256})
    assert reloaded(shorter).config.rope_scaling == rope.Linear(8)
    unscaled = reloaded(source, rope_scaling=rope.NoScaling()).save(tmp_path / "unscaled.gguf")
    assert reloaded(unscaled).config.rope_scaling == rope.NoScaling()


@pytest.mark.parametrize(
    ("dtype", "size", "saved_as"),
    [
        ("q4_0", 0.02, "F16"),
        ("q4_0", 0.5, "Q8_0"),
        ("q8_0", 0.02, "F16"),
        ("f16", 1e-4, "F32"),
        ("bf16", 0.02, "F16"),
    ],
)
def test_a_changed_tensor_is_saved_in_a_type_that_keeps_the_edit(tmp_path, dtype, size, saved_as):
    model, name = (
        reloaded(llamalab.convert(tiny_path(), tmp_path / "source.gguf", dtype)),
        "blk.1.ffn_up.weight",
    )
    old = values(model, name)
    edit = np.random.default_rng(0).normal(size=old.shape)
    edit *= size * np.linalg.norm(old) / np.linalg.norm(edit)
    twin = model.with_weights({name: old + edit})
    saved = reloaded(twin.save(tmp_path / "m.gguf"))
    assert distance(values(saved, name) - old, edit) < 0.02
    assert changes(model.file.path, saved.file.path) == ({}, {name})
    assert saved.file.tensors[name].type == saved_as
    assert reloaded(twin.save(tmp_path / "same.gguf", dtype=dtype)).file.tensors[name].type == dtype.upper()


def test_an_edit_too_large_for_f16_and_an_untied_output_are_kept(tmp_path):
    model = reloaded(llamalab.convert(tiny_path("gemma3"), tmp_path / "source.gguf", "q4_0"))
    table = values(model, "token_embd.weight")
    edits = {
        "output.weight": table + 1e-3,
        "blk.0.ffn_up.weight": 1e12 * values(model, "blk.0.ffn_up.weight"),
    }
    saved = reloaded(model.with_weights(edits).save(tmp_path / "m.gguf"))
    assert distance(values(saved, "output.weight") - table, np.full_like(table, 1e-3)) < 0.02
    np.testing.assert_array_equal(values(saved, "blk.0.ffn_up.weight"), edits["blk.0.ffn_up.weight"])


def test_what_a_file_cannot_hold_is_refused_and_nothing_is_replaced(tmp_path):
    model, target = tiny(), tmp_path / "m.gguf"
    target.write_text("mine")
    huge = model.with_weights({"blk.1.ffn_up.weight": 1e9 * values(model, "blk.1.ffn_up.weight")})
    for twin, options, message in [
        (model.with_edits({"blk.0.out": abs}), {}, "blk.0.out.*only weights"),
        (model.with_ops(add=np.add), {}, "add.*only weights"),
        (tiny("mistral3", rope_scaling=rope.YaRN(2, 7)), {}, "cannot record"),
        (huge, {"dtype": "f16"}, "F16 cannot store"),
        (model, {"dtype": "q3_k_m"}, "dtype must be"),
        (model, {"metadata": ["general.name"]}, "must be a dict"),
        (model, {"metadata": {"llama.context_length": 2**32}}, "UINT32, which cannot hold"),
        (model, {"metadata": {"llama.context_length": 1.5}}, "UINT32, which cannot hold"),
        (model, {"metadata": {"llama.rope.freq_base": True}}, "FLOAT32, which cannot hold"),
        (model, {"metadata": {"llama.rope.freq_base": 1e39}}, "FLOAT32, which cannot hold"),
        (model, {"metadata": {"general.name": 7}}, "STRING, which cannot hold"),
        (model, {"metadata": {"tokenizer.ggml.tokens": []}}, "list of one or more STRING"),
        (model, {"metadata": {"mine": [1, "a"]}}, "of the same kind"),
        (model, {"metadata": {"mine": "\ud800"}}, "not valid Unicode"),
        (model, {"metadata": {"general.alignment": 64}}, "cannot be set"),
    ]:
        with refused(message):
            twin.save(target, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    model.tokenizer = tiny("qwen3").tokenizer
    twin = model.with_weights({})
    with refused("not the one that you assigned"):
        twin.save(target)
    assert target.read_text() == "mine"
    twin.tokenizer = None
    assert reloaded(twin.save(target)).tokenizer.encode("Hi") == tiny().tokenizer.encode("Hi")


def test_a_model_never_overwrites_its_own_file(tmp_path):
    model = reloaded(path := shutil.copy(tiny_path(), tmp_path / "m.gguf"))
    for spelling in (path, tmp_path / "out/../m.gguf"):
        with refused("is the source"):
            model.save(spelling, dtype="q4_0")
    assert path.read_bytes() == tiny_path().read_bytes()


def test_a_file_that_was_written_to_since_is_not_copied(tmp_path):
    model = reloaded(path := shutil.copy(tiny_path(), tmp_path / "m.gguf"))
    with path.open("ab") as stream:
        stream.write(b"more")
    with refused("changed on disk"):
        model.save(tmp_path / "new.gguf")
    assert list(tmp_path.iterdir()) == [path]


def test_a_key_keeps_its_type_and_a_new_one_gets_the_standard_type(tmp_path):
    name = "qwen2-Q4_K_M"
    source = altered(
        tmp_path, name, {"small": (1, Type.INT8), "bytes": ([1], Type.ARRAY, Type.UINT8), "old": 1}
    )
    cases = {  # as Python, as typed, and as stored
        "small": (np.int64(-3), "-3", (-3, Type.INT8)),
        "bytes": ((2, 3), "[2, 3]", ([2, 3], Type.ARRAY, Type.UINT8)),
        "general.name": ("1=1", "1=1", ("1=1", Type.STRING)),
        "general.version": ("1.0", "1.0", ("1.0", Type.STRING)),
        "qwen2.context_length": (8e3, "8e3", (8000, Type.UINT32)),
        "qwen2.rope.freq_base": (5, "5", (5.0, Type.FLOAT32)),
        "qwen2.rope.scaling.factor": (4, "4", (4.0, Type.FLOAT32)),
        "mine.flag": (False, "False", (False, Type.BOOL)),
        "mine.count": (2**40, str(2**40), (2**40, Type.INT64)),
        "mine.ids": ([1, 2], "[1,2]", ([1, 2], Type.ARRAY, Type.INT32)),
        "mine.note": ("café", "café", ("café", Type.STRING)),
    }
    metadata = {key: case[0] for key, case in cases.items()} | {"old": None}
    due, target = {key: case[2] for key, case in cases.items()} | {"old": None}, tmp_path / "m.gguf"
    assert changes(source, llamalab.convert(source, target, metadata=metadata)) == (due, set())
    assert changes(source, reloaded(source).save(target, metadata=metadata)) == (due, set())
    flags = [f"--set={key}={case[1]}" for key, case in cases.items()]
    assert main(["convert", str(source), str(target), "--force", "--unset", "old", *flags]) == 0
    assert changes(source, target) == (due, set())
    for options in ({}, {"dtype": "f16", "metadata": metadata}):
        assert reloaded(llamalab.convert(source, target, **options)).weights.type == "F16"


def test_keys_of_a_checkpoint(tmp_path):
    source, target = DATA / "safetensors/qwen3", tmp_path / "m.gguf"
    assert reloaded(llamalab.convert(source, target, metadata={"general.name": "Mine"})).config.name == "Mine"
    with refused("7 query heads"):
        llamalab.convert(source, target, metadata={"qwen3.attention.head_count": 7})


@pytest.mark.slow
@pytest.mark.default_model
def test_llama_cpp_runs_a_saved_twin(tmp_path):
    """Its output matrix has the rows of two cities swapped, so llama.cpp must have read what was changed."""
    command, model = program("llama-completion"), llamalab.load(backend="numba")
    cities, table = model.tokenizer.encode(" Paris Rome"), model.weights.token_embd.to_float32()
    table[cities] = table[cities[::-1]]
    twin, prompt = model.with_weights({"output.weight": table}), "The capital of France is"
    path = twin.save(tmp_path / "m.gguf", metadata={"general.name": "Mine"})
    reply = twin.generate(prompt, temperature=0, max_tokens=4).text
    options = ["-m", path, "-p", prompt, "-n", "4", "--temp", "0", "-no-cnv", "-t", "1"]
    run = subprocess.run([command, *options], capture_output=True, stdin=subprocess.DEVNULL)
    assert reply.startswith(" Rome") and prompt + reply in run.stdout.decode()
    path.unlink()
