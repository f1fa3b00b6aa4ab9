"""LoRAs, against peft's own logits and llama.cpp's own GGUF adapter: see data/make_adapters.py."""

import json

import ml_dtypes
import numpy as np
import pytest

import llamalab
from llamalab.cli import main
from llamalab.model.weights import by_name
from tests.adapters import ADAPTERS, Lora
from tests.support import DATA, distance, read_with_gguf, refused, tiny, tiny_path, token_by_token, write_gguf

GGUF_ADAPTER = DATA / "adapters/mistral.gguf"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def lora(tmp_path):
    return Lora("rslora-by-layer", tmp_path)


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_logits_are_pefts_merged_and_not(tmp_path, monkeypatch, name):
    monkeypatch.setattr("llamalab.files.tensor.WEIGHTS_AT_A_TIME", 64 * 23)  # merged in several pieces
    lora = Lora(name, tmp_path)
    base = lora.base()
    twin = base.with_adapter(lora.save())
    assert lora.error(twin) < 1e-4 and lora.error(base) > 0.01
    merged = llamalab.load(twin.save(tmp_path / "merged.gguf", dtype="f32"), backend="numpy")
    assert lora.error(merged) < 1e-4


@pytest.mark.parametrize("name", ["rslora-by-layer", "qwen35moe"])
def test_the_cpu_backend_agrees_with_peft(tmp_path, name):
    lora = Lora(name, tmp_path)
    twin = lora.base("numba").with_adapter(lora.save())
    assert lora.error(twin) < 1e-4
    assert distance(token_by_token(twin, lora.ids)[19::20], lora.logits) < 1e-4
    assert distance(twin.logits(lora.ids[:3]), twin.logits(lora.ids)[:3]) < 1e-5


def test_llama_cpps_gguf_adapter_is_the_same_adapter(tmp_path):
    assert Lora("mistral", tmp_path).error(tiny("mistral").with_adapter(GGUF_ADAPTER)) < 1e-4


def test_a_quantised_base_stays_in_its_file_and_a_merge_keeps_the_update(tmp_path, lora):
    base = llamalab.load(lora.base().save(tmp_path / "q4.gguf", dtype="q4_0"), backend="numpy")
    twin = base.with_adapter(lora.save())
    assert all(weight is by_name(base.weights)[name] for name, weight in by_name(twin.weights).items())
    assert twin.placement().tensors["blk.0.attn_q.weight.lora_a"].shape == (4, base.config.dim)
    merged = llamalab.load(twin.save(tmp_path / "merged.gguf"), backend="numpy")
    plain, adapted = base.logits(lora.ids), twin.logits(lora.ids)
    assert distance(merged.logits(lora.ids), adapted) < 0.05 * distance(plain, adapted)


def test_twins_chain(tmp_path, lora):
    base, folder = lora.base(), lora.save()
    assert distance(base.with_adapter(folder, scale=0).logits(lora.ids), base.logits(lora.ids)) < 1e-6
    assert lora.error(base.with_adapter(folder, scale=1.5).with_adapter(folder, scale=-0.5)) < 1e-4

    down = {"blk.1.ffn_down.weight": 0.5 * base.weights.blocks[1].ffn_down.weight.to_float32()}
    edit = {"blk.0.out": lambda x: 2 * x}
    before = base.with_edits(edit).with_weights(down).with_adapter(folder).logits(lora.ids)
    after = base.with_adapter(folder).with_weights(down).with_edits(edit).logits(lora.ids)
    saved = base.with_adapter(folder).with_weights(down).save(tmp_path / "both.gguf", dtype="f32")
    merged = llamalab.load(saved, backend="numpy").with_edits(edit).logits(lora.ids)
    assert distance(before, merged) < 1e-4 and distance(after, merged) < 1e-4


def test_a_twin_does_not_reuse_its_bases_cached_prompt(lora):
    base = lora.base()
    cache, ids = base.new_cache(), lora.ids.tolist()
    base.generate(ids, cache=cache, max_tokens=1)
    assert base.with_adapter(lora.save()).generate(ids, cache=cache, max_tokens=1).cached_tokens == 0


def test_an_adapter_as_people_save_it(lora):
    """In bfloat16, with a BOM and CRLF, with an untrained vision model, and named by one of its files."""
    base, rounded = lora.base(), {key: t.astype(ml_dtypes.bfloat16) for key, t in lora.tensors.items()}
    lora.tensors = {key: tensor.astype(np.float32) for key, tensor in rounded.items()}
    wanted = base.with_adapter(lora.save()).logits(lora.ids)
    vision = "base_model.model.model.vision_tower.layers.0.q_proj"
    lora.tensors = rounded | {
        f"{vision}.lora_A.weight": np.ones((4, 8), "f4"),
        f"{vision}.lora_B.weight": np.zeros((8, 4), "f4"),
    }
    file = lora.save() / "adapter_config.json"
    file.write_text(json.dumps(lora.config, indent=2), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(base.with_adapter(file).logits(lora.ids), wanted)
    lora.tensors[f"{vision}.lora_B.weight"] += 1
    with refused("vision_tower"):
        base.with_adapter(lora.save())


@pytest.mark.parametrize(("name", "message"), [("dora", "DoRA"), ("experts", "experts cannot be adapted")])
def test_what_peft_can_do_and_we_cannot_is_refused_by_name(tmp_path, name, message):
    lora = Lora(name, tmp_path)
    with refused(f"{message}.*merge_and_unload"):
        lora.base().with_adapter(lora.save())


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "'IA3', and only LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "'pissa_niter_4', which changes the base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, {}, "layer_replication"),
        ({"a_later_variant": True}, {}, "a_later_variant"),
        ({"rank_pattern": {}}, {}, "the rank 4, but its matrices have the rank 2"),
        ({"alpha_pattern": {"(": 1}}, {}, "not a usable regular expression"),
        ({"lora_alpha": "big"}, {}, "lora_alpha in .* must be a number"),
        ({}, {f"{Q}.lora_B.weight": None}, "lacks the matrix B for .*q_proj"),
        ({}, {f"{Q}.lora_B.weight": np.ones((7, 4), "f4")}, r"blk.0.attn_q.weight of the shape \(7, "),
        ({}, {f"{Q}.lora_B.weight": np.ones((7, 5), "f4")}, r"a B of \(7, 5\)"),
        ({}, {f"{Q}.lora_B.bias": np.ones(7, "f4")}, "q_proj.lora_B.bias"),
        ({}, {f"{Q}.lora_A.weight": np.ones((4, 64), "i1")}, "not an array of floats"),
        ({}, {"base_model.model.score.weight": np.ones((2, 64), "f4")}, "score.weight"),
        ({}, {"base_model.model.lm_head.weight": np.ones((9999, 64), "f4")}, r"output.weight .*\(9999, 64\)"),
    ],
)
def test_nothing_in_an_adapter_is_dropped(lora, settings, tensors, message):
    lora.config |= settings
    lora.tensors = {key: tensor for key, tensor in (lora.tensors | tensors).items() if tensor is not None}
    with refused(message):
        lora.base().with_adapter(lora.save())


def test_an_adapter_for_a_deeper_model_a_diverged_one_and_an_empty_one_are_refused(lora):
    base, tensors = lora.base(), lora.tensors
    for lora.tensors, message in [
        ({key.replace("layers.0.", "layers.9."): t for key, t in tensors.items()}, "blk.9.* no such matrix"),
        (tensors | {f"{Q}.lora_A.weight": np.nan * tensors[f"{Q}.lora_A.weight"]}, "NaN .*blk.0.attn_q"),
        ({}, "would change nothing"),
    ]:
        with refused(message):
            base.with_adapter(lora.save())
    (lora.folder / "adapter_model.safetensors").rename(lora.folder / "adapter_model.bin")
    with refused("save it again"):
        base.with_adapter(lora.folder)


def test_other_sources_are_refused(tmp_path):
    keys, tensors = read_with_gguf(GGUF_ADAPTER)
    activated = write_gguf(tmp_path / "a.gguf", keys | {"adapter.alora.invocation_tokens": [5]}, tensors)
    stray = write_gguf(tmp_path / "b.gguf", keys, tensors | {"stray": np.ones(3, "f4")})
    for source, message in [
        (tiny_path(), "is not an adapter"),
        (DATA / "safetensors/mistral", "has no adapter_config.json"),
        (tmp_path / "absent", "does not exist"),
        (None, "Expected the path"),
        (activated, "aLoRA"),
        (stray, "no weight 'stray'"),
    ]:
        with refused(message):
            tiny("mistral").with_adapter(source)
    with refused("architecture 'llama', and .* is a qwen2"):
        tiny("qwen2").with_adapter(GGUF_ADAPTER)
    with refused("scale must be a number"):
        tiny("mistral").with_adapter(GGUF_ADAPTER, scale=np.nan)


def test_an_adapter_given_as_a_model_leads_to_with_adapter(lora):
    folder = lora.save()
    (folder / "config.json").write_bytes((DATA / "safetensors/mistral/config.json").read_bytes())
    for source in folder, folder / "adapter_model.safetensors", GGUF_ADAPTER:
        with refused("is an adapter.*with_adapter.*--adapter"):
            llamalab.load(source)
    with refused("is an adapter"):
        llamalab.convert(folder, folder / "out.gguf")


def test_run_eval_and_convert_take_an_adapter(tmp_path, lora, capsys, home):
    base, merged, folder = str(tiny_path("mistral")), str(tmp_path / "merged.gguf"), str(lora.save())
    checkpoint = str(DATA / "safetensors/mistral")
    assert main(["convert", checkpoint, merged, "--adapter", folder, "--dtype", "f32"]) == 0
    assert lora.error(llamalab.load(merged, backend="numpy")) < 1e-4

    def output(*words):
        capsys.readouterr()
        assert main([*words, "--backend", "numpy"]) == 0
        return capsys.readouterr().out

    greedy = "-p", "Once upon", "--temperature", "0", "--max-tokens", "8"
    adapted = output("run", base, "--adapter", folder, *greedy)
    assert output("run", merged, *greedy) == adapted != output("run", base, *greedy)

    (text := tmp_path / "text.txt").write_text("Once upon a time there was a llama.")
    report = output("eval", base, merged, base, "--adapter", folder, "--text", str(text), "--json")
    first, same, plain = json.loads(report)["models"]
    assert first["model"] == f"{base} + {folder}" and same["kl"] < 1e-6 < 0.01 < plain["kl"]


def test_convert_never_writes_over_the_adapter(tmp_path):
    (adapter := tmp_path / "lora.gguf").write_bytes(GGUF_ADAPTER.read_bytes())
    with refused("lora.gguf"):
        llamalab.convert(tiny_path("mistral"), adapter, adapter=adapter)
    assert adapter.read_bytes() == GGUF_ADAPTER.read_bytes()
