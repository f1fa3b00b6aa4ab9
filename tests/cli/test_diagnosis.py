"""`llamalab diff CHECKPOINT FILE` on healthy files and on files with the classic faults."""

import re

import numpy as np
import pytest

import llamalab
from llamalab import rope
from llamalab.cli import main
from tests.support import CHECKPOINTS, DATA, altered, in_other_pairing, tiny, tiny_path

DTYPES = ["f16", "q4_0", "q4_k_m"]
FAITHFUL = {"token ids", "chat template", "stop tokens", "RoPE", "settings", "weights", "activations"}


@pytest.fixture
def diff(capsys):
    def findings(a, b):
        """Each subject's verdict and text."""
        capsys.readouterr()
        assert main(["diff", str(a), str(b)]) == 0
        shown = re.sub(r"\n {24}", " ", capsys.readouterr().out)
        found = {m[1]: m[2] for m in re.finditer(r"^(\w+ ?\w+) {2,}((?:ok|note|FAULT) .*)", shown, re.M)}
        assert shown.endswith("No fault was found.\n") == (not faults(found))
        return found

    return findings


def faults(findings):
    """The activations follow from the others."""
    return {subject for subject, text in findings.items() if text.startswith("FAULT")} - {"activations"}


def is_cleared(findings):
    return findings.keys() == FAITHFUL and not any(text.startswith("FAULT") for text in findings.values())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_llama_cpps_conversion_is_cleared_from_either_side(diff, home, name):
    folder = DATA / "safetensors" / name
    assert is_cleared(diff(folder, tiny_path(name))) and is_cleared(diff(tiny_path(name), folder))


@pytest.mark.parametrize("dtype", [*DTYPES, "bf16", "q8_0"])
@pytest.mark.parametrize("name", ["mistral", "phi3", "gemma3", "qwen35moe"])
def test_quantisation_is_noise(diff, tmp_path, name, dtype):
    findings = diff(tiny_path(name), llamalab.convert(tiny_path(name), tmp_path / "b.gguf", dtype))
    assert is_cleared(findings)
    assert dtype == "f16" or "Only quantisation noise" in findings["activations"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "to"), [("mistral", "half"), ("mistral", "adjacent"), ("qwen3", "adjacent")]
)
def test_q_and_k_in_the_other_pairing(diff, home, tmp_path, name, to, dtype):
    broken = in_other_pairing(tiny(name), to).save(tmp_path / "b.gguf", dtype=dtype)
    findings = diff(DATA / "safetensors" / name, broken)
    assert faults(findings) == {"weights"} and "q and k are in the other pairing" in findings["weights"]
    assert "Rounding does not explain" not in findings["weights"]
    assert "begins at blk.0.attn_out" in findings["activations"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mistral", {"rope_theta": 123_000}, "wrong theta: 123,000"),
        ("mistral", {"rope_scaling": rope.Linear(2)}, "wrong scaling: Linear"),
        ("llama3-scaled", {"rope_scaling": rope.NoScaling()}, "wrong scaling: NoScaling"),
    ],
)
def test_a_wrong_rope(diff, home, tmp_path, name, options, message, dtype):
    findings = diff(DATA / "safetensors" / name, tiny(name, **options).save(tmp_path / "b.gguf", dtype=dtype))
    assert faults(findings) == {"RoPE"} and message in findings["RoPE"]


@pytest.mark.parametrize(
    ("keys", "subject", "message"),
    [
        ({"tokenizer.ggml.pre": "gpt-2"}, "token ids", "another pre-tokenizer"),
        ({"tokenizer.ggml.pre": None}, "token ids", "pre-tokenizer"),
        (
            {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1},
            "token ids",
            "Around a text",
        ),
        ({"tokenizer.chat_template": None}, "chat template", "B has none"),
        ({"tokenizer.chat_template": "{{ messages[-1].content }}"}, "chat template", "comes out differently"),
        ({"qwen2.attention.layer_norm_rms_epsilon": 0.01}, "settings", "norm_eps is .* 0.01 in B"),
        ({"qwen2.block_count": 3}, "weights", "B does not load"),
    ],
)
def test_a_wrong_key(diff, tmp_path, keys, subject, message):
    findings = diff(tiny_path("qwen2"), altered(tmp_path, "qwen2", keys))
    assert subject in faults(findings) and re.search(message, findings[subject])


def test_a_tokenizer_that_no_longer_loads_is_a_fault(diff, tmp_path):
    findings = diff(tiny_path(), altered(tmp_path, metadata={"tokenizer.ggml.pre": None}))
    assert "token ids" in faults(findings) and "does not name its pre-tokenizer" in findings["token ids"]


def test_another_way_to_store_the_same_weights_is_no_fault(diff, tmp_path):
    model = tiny("mixtral")
    tensors = {"output.weight": model.weights.output.weight.to_float32()}
    for index, block in enumerate(model.weights.blocks):
        at = f"blk.{index}."
        experts = [block.ffn_gate_exps.to_float32(), block.ffn_up_exps.to_float32()]
        qkv = [layer.weight.to_float32() for layer in (block.attn_q, block.attn_k, block.attn_v)]
        tensors |= {
            f"{at}ffn_gate_up_exps.weight": np.hstack(experts),
            f"{at}attn_qkv.weight": np.vstack(qkv),
        }
        for name in "ffn_gate_exps", "ffn_up_exps", "attn_q", "attn_k", "attn_v":
            tensors[f"{at}{name}.weight"] = None
    paths = tiny_path("mixtral"), altered(tmp_path, "mixtral", tensors=tensors)
    assert is_cleared(diff(*paths)) and is_cleared(diff(*reversed(paths)))


def test_an_architecture_that_cannot_run_is_not_cleared(capsys, tmp_path):
    other = str(altered(tmp_path, "qwen2", {"general.architecture": "mamba"}))
    assert main(["diff", other, other]) == 0
    shown = capsys.readouterr().out
    assert re.search("activations +skipped .*'mamba'", shown) and shown.endswith(
        "in what could be compared.\n"
    )


def test_a_missing_stop_token(diff, tmp_path):
    trusted = altered(tmp_path, "qwen2", {"tokenizer.ggml.eot_token_id": 70})
    findings = diff(trusted, tiny_path("qwen2"))
    assert faults(findings) == {"stop tokens"} and re.search(
        r"missing the stop .*\(70\)", findings["stop tokens"]
    )
    assert faults(diff(tiny_path("qwen2"), trusted)) == {"stop tokens"}


@pytest.mark.parametrize(("dtype", "factor"), [("f16", 1.01), ("q4_0", -1), ("f32", np.nan)])
def test_a_changed_weight_is_not_taken_for_noise(diff, tmp_path, dtype, factor):
    model, name = tiny("phi3"), "blk.1.attn_v.weight"  # which is a part of a stack
    changed = model.with_weights({name: factor * model.weights.blocks[1].attn_v.weight.to_float32()})
    findings = diff(tiny_path("phi3"), changed.save(tmp_path / "b.gguf", dtype=dtype))
    assert faults(findings) == {"weights"} and name in findings["weights"]
    assert "blk.1.attn_out" in findings["activations"]


def test_the_default_model(diff, default_model, tmp_path):
    trusted = default_model.file.path
    findings = diff(trusted, default_model.save(tmp_path / "healthy.gguf", dtype="q4_0"))
    assert is_cleared(findings) and findings["activations"].startswith("ok")

    keys = {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.eos_token_id": 0, "llama.rope.freq_base": 1e4}
    broken = in_other_pairing(default_model, to="half").save(tmp_path / "b.gguf", dtype="q4_0", metadata=keys)
    findings = diff(trusted, broken)
    assert "another pre-tokenizer" in findings["token ids"] and "<|im_end|>" in findings["stop tokens"]
    assert "wrong theta" in findings["RoPE"] and "other pairing" in findings["weights"]
    assert findings["activations"].startswith("FAULT")
