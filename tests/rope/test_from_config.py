import json
import lzma
import os
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import llamalab
from llamalab import rope
from llamalab.files.metadata import Metadata
from llamalab.rope.config_defaults import known_types
from llamalab.rope.from_config import NoRope, rope_from_config
from llamalab.sizing.presets import ROPES
from tests.support import CHECKPOINTS, DATA, public, refused, tiny_path, write_gguf

CASES = json.loads((DATA / "rope.json").read_text(encoding="utf-8"))
LLAMA3 = CASES["old llama3"]["config"]
ODD = DATA / "configs"
ODD_RESULTS = json.loads((ODD / "expected.json").read_text(encoding="utf-8"))


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return llamalab.read_rope(folder)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_transformers(tmp_path, name):
    case = CASES[name]
    for config in (case["config"], {"model_type": "llava", "hidden_size": 7, "text_config": case["config"]}):
        found = read(tmp_path, config)
        np.testing.assert_allclose(found.frequencies(), case["frequencies"], rtol=2e-6)
        np.testing.assert_allclose(found.frequencies(40_000), case["frequencies_at_40000"], rtol=2e-6)
        assert found.scaling.magnitude == pytest.approx(case["magnitude"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "saved.txt"])
def test_a_config_saved_on_windows(tmp_path, encoding, name):
    (tmp_path / name).write_text(json.dumps(LLAMA3, indent=2), encoding=encoding, newline="\r\n")
    assert llamalab.read_rope(tmp_path / name) == rope.Settings(
        32, 32, 5e5, rope.Llama3(8, 1, 4, 2048), 16384
    )


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_gguf_agrees_with_its_checkpoint(name):
    stored, original = llamalab.read_rope(tiny_path(name)), llamalab.read_rope(DATA / "safetensors" / name)
    assert (stored.head_size, stored.theta) == (original.head_size, original.theta)
    np.testing.assert_allclose(stored.frequencies(), original.frequencies(), rtol=1e-6)


def test_an_architecture_that_cannot_run(tmp_path):
    keys = {"embedding_length": 512, "attention.head_count": 4, "rope.dimension_count": 32}
    metadata = {"general.architecture": "gptneox"} | {f"gptneox.{key}": value for key, value in keys.items()}
    found = llamalab.read_rope(write_gguf(tmp_path / "x.gguf", metadata))
    assert found == rope.Settings(128, 32, 1e4, rope.NoScaling())


@pytest.mark.skipif(os.name != "posix", reason="needs sparse files")
def test_a_40_gb_file(tmp_path):
    os.truncate(path := shutil.copy(tiny_path("qwen2-yarn"), tmp_path), 40 * 10**9)
    assert llamalab.read_rope(path).scaling == rope.YaRN(4, 64)


def test_each_kind_of_layer_has_its_own(tmp_path):
    layers = {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8},
    }
    with pytest.warns(llamalab.LlamalabWarning, match="full attention"):
        found = read(tmp_path, {"model_type": "gemma3_text", "rope_parameters": layers})
    assert (found.head_size, found.theta, found.scaling) == (256, 1e6, rope.Linear(8))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA3 | {"rope_scaling": {"rope_type": "spiral"}}, "'spiral'"),
        (LLAMA3 | {"rope_scaling": {"factor": 2}}, "no rope_type"),
        (LLAMA3 | {"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        (LLAMA3 | {"rope_scaling": "yarn"}, "rope_scaling.*object"),
        (LLAMA3 | {"rope_theta": "big"}, "rope_theta"),
        (LLAMA3 | {"head_dim": 7}, "even"),
        ({"model_type": "newcomer", "n_embd": 768, "n_head": 12}, "no rope_theta.*'newcomer'"),
        ({"model_type": "llava"}, "no text_config"),
        (LLAMA3 | {"rope_theta": [1e4, 1e5]}, "layer_types"),
        ({"model_type": "gemma4_text", "global_head_dim": 10**12}, "at most"),
        ({"model_type": "gemma4_text", "layer_types": "all"}, "layer_types.*list"),
        ([1], "JSON object"),
    ],
)
def test_a_bad_config(tmp_path, config, message):
    with refused(message):
        read(tmp_path, config)


def outcome(config):
    """The RoPEs by kind of layer, or the error; and whether a notice came with them."""
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        try:
            return rope_from_config(Metadata(config, "config.json")).layers, bool(notices)
        except NoRope:
            return {}, False
        except llamalab.LlamalabError as error:
            return error, False


def agree(ours, theirs):
    """Each of their RoPEs is one of ours, under the same name if it has one, and we have no others."""

    def same(settings, recorded):
        found, wanted = settings.frequencies(), recorded["inv_freq"]
        return (
            len(found) == len(wanted)
            and np.allclose(found, wanted, rtol=1e-5, atol=0)
            and settings.scaling.magnitude == pytest.approx(recorded["attention_factor"], rel=1e-5)
        )

    return all(
        any(same(one, recorded) for one in ([ours[kind]] if kind in ours else ours.values()))
        for kind, recorded in theirs.items()
    ) and all(any(same(one, recorded) for recorded in theirs.values()) for one in ours.values())


def test_no_text_model_of_transformers_is_wrong_without_a_notice():
    record = json.loads(lzma.decompress((DATA / "model_types.json.xz").read_bytes()))
    assert known_types().keys() <= record.keys()
    wrong, right = [], 0
    for model_type, cases in record.items():
        for config, theirs in cases:
            ours, has_notice = outcome(config)
            if isinstance(ours, llamalab.LlamalabError):
                # Some classes default to a head of odd size, which no checkpoint has.
                is_fine = model_type not in known_types() or re.search("is odd|no text_config", str(ours))
            else:
                is_right = agree(ours, theirs)
                is_fine, right = is_right or has_notice, right + (is_right and not has_notice)
            wrong += [] if is_fine else [(config, ours)]
    assert wrong == []
    assert right > 2600


def test_the_configs_of_real_models():
    expected = json.loads(public("configs/expected.json").read_text(encoding="utf-8"))
    assert len(expected) == 54
    for name, case in expected.items():
        ours, _ = outcome(json.loads(public(f"configs/{name}").read_text(encoding="utf-8")))
        theirs = case.get("ropes", {})
        assert agree(ours, theirs), name
        assert list(ours) == (["full_attention"] if "all" in theirs else list(theirs)), name


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("qwen3-0.6b", "Qwen--Qwen3-0.6B"),
        ("qwen3.5-27b", "Qwen--Qwen3.5-27B"),
        ("gemma-3-4b", "Gemma3"),
        ("gemma-4-e2b", "Gemma4"),
        ("deepseek-v3", "deepseek-ai--DeepSeek-R1"),  # R1 is V3, trained further
        ("gpt-oss-120b", "openai--gpt-oss-120b"),
    ],
)
def test_a_preset_is_its_published_config(preset, name):
    config = json.loads(public(f"configs/{name}.json").read_text(encoding="utf-8"))
    assert outcome(config) == (ROPES[preset].layers, False)


@pytest.mark.parametrize("name", ["deepseek-v4", "gemma-3-4b", "gemma-4", "modernbert"])
def test_a_model_with_two_ropes(name):
    with pytest.warns(llamalab.LlamalabWarning, match=r"each kind of layer.*\.layers"):
        found = llamalab.read_rope(ODD / f"{name}.json")
    theirs = ODD_RESULTS[f"{name}.json"]["ropes"]
    assert list(found.layers) == list(theirs) and agree(found.layers, theirs)
    assert found == next(iter(found.layers.values()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["jetmoe", "qwen3-yarn-added-to-v5"])
def test_keys_in_unusual_places(name):
    found = llamalab.read_rope(ODD / f"{name}.json")
    assert found.head_size == 128 and agree(found.layers, ODD_RESULTS[f"{name}.json"]["ropes"])


@pytest.mark.parametrize(
    "config",
    [
        json.loads((ODD / "nemotron-3.json").read_text()),
        json.loads((ODD / "granite-4-h.json").read_text()),
        {"model_type": "gpt2", "n_embd": 768, "n_head": 12},
        {"model_type": "falcon", "alibi": True},
        {"model_type": "olmo_hybrid", "rope_theta": None},
        {"model_type": "smollm3", "no_rope_layers": [0, 0]},
        {"model_type": "llava", "text_config": {"model_type": "opt"}},
        {"model_type": "newcomer", "head_dim": 8, "rope_theta": 1e4, "position_embedding_type": "absolute"},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_model_with_no_rope(tmp_path, config):
    with pytest.raises(NoRope, match="has no RoPE"):
        read(tmp_path, config)


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "newcomer", "rope_theta": 5e5},
        {"model_type": "xlm-roberta", "position_embedding_type": "rotary", "rotary_emb_base": 5e5},
        {"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}},
    ],
)
def test_an_unchecked_type_is_read_with_a_notice(tmp_path, keys):
    with pytest.warns(llamalab.LlamalabWarning, match=f"'{keys['model_type']}', which has not been checked"):
        assert read(tmp_path, keys | {"head_dim": 8}).theta == 5e5


def test_a_block_pasted_beside_schemes_by_layer_is_for_full_attention():
    config = {
        "model_type": "gemma3_text",
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 2e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        },
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512},
    }
    found = [(one.theta, one.scaling) for one in outcome(config)[0].values()]
    assert found == [(2e6, rope.YaRN(4, 512)), (2e4, rope.NoScaling())]


def test_convert_keeps_the_theta_beside_a_pasted_block(tmp_path):
    folder = Path(shutil.copytree(DATA / "safetensors" / "qwen3", tmp_path / "qwen3"))
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(config))
    llamalab.convert(folder, tmp_path / "out.gguf")
    found = llamalab.read_rope(tmp_path / "out.gguf")
    assert (found.theta, found.scaling) == (1e6, rope.YaRN(4, 64))

    config["layer_types"] = ["full_attention", "sliding_attention"]
    config["rope_parameters"] = {kind: {"rope_theta": 1e4} for kind in config["layer_types"]}
    (folder / "config.json").write_text(json.dumps(config))
    with refused("a RoPE for each kind of layer"):
        llamalab.convert(folder, tmp_path / "two.gguf")
