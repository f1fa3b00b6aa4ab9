"""Each kind of checkpoint that converts, laid out as transformers saves it: see data/make_layouts.py."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import llamalab
from llamalab import measure
from llamalab.backends import reference
from llamalab.files.metadata import Metadata
from llamalab.model.families import ARCHITECTURES
from llamalab.sizing.outlines import outline_of
from llamalab.sources.checkpoint import Checkpoint
from llamalab.sources.hf_config import FAMILY_OF, HFConfig
from tests.data.seeded import seeded_tensor
from tests.support import DATA, distance, llama_cpp_logits, refused

LAYOUTS = sorted(path.stem for path in (DATA / "layouts").glob("*.npz"))
# llama.cpp ignores these families' windows. b9222 needs a period for the kinds of block, and a global block.
NOT_IN_LLAMA_CPP = {
    "mistral", "ministral", "mixtral-window", "phi3-window", "qwen3moe-window", "gemma3-irregular",
    "qwen35-irregular", "gemma3-all-sliding",
}  # fmt: skip


class Case:
    """A checkpoint whose `config` and `tensors` a test may change before it is saved."""

    def __init__(self, name, folder):
        with np.load(DATA / "layouts" / f"{name}.npz") as saved:
            layout, self.ids, self.logits = json.loads(saved["layout"].item()), saved["ids"], saved["logits"]
        self.folder, self.config = folder, layout["config"]
        self.tensors = {key: seeded_tensor(key, shape) for key, shape in layout["shapes"].items()}

    def save(self, shards=1):
        shutil.copy(DATA / "safetensors/qwen2/tokenizer.json", self.folder)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        names = [f"part-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
        places = {key: names[index % shards] for index, key in enumerate(self.tensors)}
        for name in names:
            part = {key: tensor for key, tensor in self.tensors.items() if places[key] == name}
            safetensors.numpy.save_file(part, self.folder / name)
        if shards > 1:
            (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def converted(self, shards=1):
        self.save(shards)
        path = llamalab.convert(self.folder, self.folder / "model.gguf", "f32")
        return llamalab.load(path, backend="numpy")

    def error(self, model):
        return distance(model.logits(self.ids)[9::10], self.logits)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_logits_are_transformers_and_fit_counts_the_same_model(tmp_path, monkeypatch, name):
    monkeypatch.setattr("llamalab.files.tensor.WEIGHTS_AT_A_TIME", 64 * 23)  # pieces that end inside a head
    case = Case(name, tmp_path)
    model = case.converted(shards=3)
    assert case.error(model) < 1e-4
    counted = measure.memory_table(tmp_path / "config.json")
    assert sum(counted.parameters.values()) == model.weights.size
    assert counted.cache_bytes(5000) == measure.memory_table(model).cache_bytes(5000)


def gelu_from_table(x):
    """llama.cpp looks GELU up in a table of float16 values."""
    return reference.gelu(x.astype(np.float16).astype(np.float32)).astype(np.float16).astype(np.float32)


def tolerance(model):
    """Even with the same table, a value at the boundary between two entries may fall on either side."""
    return 1e-3 if ARCHITECTURES[model.config.architecture].activation == "gelu" else 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in LAYOUTS if not n.endswith("-v5") and n not in NOT_IN_LLAMA_CPP])
def test_llama_cpp_gets_the_same_logits_from_our_file(tmp_path, name):
    model = Case(name, tmp_path).converted()
    prompt = "The lamp stood by the window, and the keeper wrote in his book."
    ids, theirs = llama_cpp_logits(model.file.path, prompt, tmp_path)
    assert ids == model.tokenizer.encode(prompt) and len(ids) > 32
    assert distance(model.with_ops(gelu=gelu_from_table).logits(ids)[-1], theirs) < tolerance(model)


def test_a_draft_block_is_left_out(tmp_path):
    case = Case("qwen35-vision", tmp_path)
    case.tensors["mtp.layers.0.mlp.up_proj.weight"] = np.ones((96, 64), np.float32)
    assert case.error(case.converted()) < 1e-4


def test_experts_that_are_stored_transposed(tmp_path):
    case = Case("qwen3moe-vision", tmp_path)
    for key in [key for key in case.tensors if ".experts." in key]:
        case.tensors[key] = case.tensors[key].swapaxes(1, 2).copy()
    assert case.error(case.converted()) < 1e-4


def test_a_vision_model_that_ties_its_output_by_default(tmp_path):
    case = Case("mistral-vision", tmp_path)
    del case.config["tie_word_embeddings"], case.config["text_config"]["tie_word_embeddings"]
    assert case.error(case.converted()) < 1e-4


def test_a_tied_table_that_was_saved_under_the_outputs_name(tmp_path):
    case = Case("granitemoe", tmp_path)
    case.tensors["lm_head.weight"] = case.tensors.pop("model.embed_tokens.weight")
    assert case.error(case.converted()) < 1e-4


def test_gemma3_as_transformers_4_described_it(tmp_path):
    case = Case("gemma3-pattern", tmp_path)
    for key in "layer_types", "rope_parameters", "_sliding_window_pattern", "tie_word_embeddings":
        del case.config[key]
    case.config |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert case.error(case.converted()) < 1e-4


def test_ministral3_as_transformers_4_described_it(tmp_path):
    case = Case("ministral3", tmp_path)
    case.config["rope_scaling"] = case.config.pop("rope_parameters")
    case.config["rope_theta"] = case.config["rope_scaling"].pop("rope_theta")
    assert case.error(case.converted()) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "ministral3-vision",
            {"quantization_config": {"quant_method": "fp8"}},
            r"quantised \('fp8'\).*mistral3",
        ),
        ("qwen35", {"quantization": {"bits": 4}}, "already quantised"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob .* only True"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "blocks without experts"),
        ("mixtral", {"num_local_experts": 4}, r"config.json implies \(4, "),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["sliding_attention"]}, "1 entries, and there are 7 blocks"),
        ("qwen35", {"layer_types": ["mamba"] * 4}, "'mamba', which is not supported"),
        ("qwen35", {"linear_num_value_heads": 5}, "cannot share 2 key heads"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("llava", {"model_type": "paligemma"}, "'paligemma' model, which does not run here"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, name, changes, message):
    case = Case(name, tmp_path)
    case.config |= changes
    with refused(message):
        case.converted()


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        (
            "mixtral",
            "model.layers.1.block_sparse_moe.experts.2.w1.weight",
            None,
            "experts for blk.1.ffn_gate",
        ),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w1.weight", None, r"implies \(5, 40, 64\)"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.gate_up_proj", np.ones((5, 80, 64)), "twice"),
        ("phi3", "model.layers.0.self_attn.qkv_proj.weight", np.ones((128, 64), "i1"), "the type I8"),
        ("qwen35", "model.layers.0.linear_attn.conv1d.weight", np.ones(4), "ssm_conv1d.* implies"),
        ("qwen35-vision", "model.audio_tower.weight", np.ones(4), "'model.audio_tower.weight'.* no use"),
        ("llava", "language_model.lm_head.weight", None, "lacks the tensor for output"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, name, key, tensor, message):
    case = Case(name, tmp_path)
    case.tensors[key] = tensor
    if tensor is None:
        del case.tensors[key]
    with refused(message):
        case.converted()


@pytest.mark.parametrize("model_type", FAMILY_OF)
def test_an_absent_key_has_transformers_default(model_type):
    lines = (DATA / "layouts/defaults.jsonl").read_text().splitlines()
    (full,) = (config for config in map(json.loads, lines) if config["model_type"] == model_type)
    theirs, ours = (
        HFConfig(Metadata(config, "config.json")) for config in (full, {"model_type": model_type})
    )
    assert (ours.keys, ours.tied, ours.biased) == (theirs.keys, theirs.tied, theirs.biased)


def test_fit_and_convert_agree_on_what_an_absent_key_means(tmp_path):
    """transformers gives a Mistral 8 KV heads, and a Qwen2 a window of 4,096 in the blocks from the 29th."""

    def both(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Checkpoint(tmp_path, "name").model, outline_of(tmp_path / "config.json").config

    sizes = {"num_hidden_layers": 30, "intermediate_size": 64, "vocab_size": 300}
    for config in both(model_type="mistral", num_attention_heads=64, **sizes):
        assert config.kv_heads == 8
    for config in both(model_type="qwen2", use_sliding_window=True, **sizes):
        assert [block.window for block in config.by_block] == [0] * 28 + [4096] * 2


def test_converting_holds_only_a_piece_of_a_tensor_in_memory(tmp_path, monkeypatch):
    """The embedding table of a large model is several GB, and so is a block's stack of experts."""
    monkeypatch.setattr("llamalab.files.tensor.WEIGHTS_AT_A_TIME", 2**14)
    case = Case("granitemoe", tmp_path)
    case.config |= {"num_local_experts": 1000}
    for key in [key for key in case.tensors if "block_sparse_moe" in key]:
        case.tensors[key] = np.tile(case.tensors[key].T, 200).T.copy()
    case.save()
    llamalab.convert(tmp_path, tmp_path / "first.gguf", "f32")  # so that the imports are not counted
    tracemalloc.start()
    try:
        path = llamalab.convert(tmp_path, tmp_path / "second.gguf", "f32")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < llamalab.open_gguf(path).tensors["blk.0.ffn_down_exps.weight"].nbytes / 4
