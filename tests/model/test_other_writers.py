"""Files as Ollama's converter and older converters write them. The expected logits are transformers'."""

import math

import numpy as np
import pytest
from gguf import GGUFValueType as Type

import llamalab
from llamalab import rope
from llamalab.model.families import read_config
from tests.support import altered, distance, expected, gguf_of, read_with_gguf, refused, tiny_path

pytestmark = [
    pytest.mark.filterwarnings("error::llamalab.LlamalabWarning"),
    pytest.mark.filterwarnings("ignore:.*(draft tensors|RoPE for each kind of layer)"),
]
NO_GEMMA_ROPE = dict.fromkeys(
    ["rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor"]
)
NO_EPSILON = {"attention.layer_norm_rms_epsilon": None}


def with_keys(folder, name, keys, tensors=None):
    """A copy of a tiny model, with some of the keys under its architecture changed."""
    architecture = llamalab.open_gguf(tiny_path(name)).metadata["general.architecture"]
    return altered(folder, name, {f"{architecture}.{key}": value for key, value in keys.items()}, tensors)


def loaded(path):
    return llamalab.load(path, backend="numpy", context=256)


def assert_same_model(name, path):
    ids, logits = expected(name)
    assert distance(loaded(path).logits(ids), logits) < 1e-4


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "gemma3",
            {"rope.freq_base": None, "rope.global.freq_base": 1e6}
            | {"rope.freq_base_swa": None, "rope.local.freq_base": 1e4},
        ),
        ("gemma3", NO_GEMMA_ROPE | {"mm.tokens_per_image": 256, "context_length": 131_072}),
        (
            "mistral3",
            {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 1.0}
            | {"attention.temperature_scale": None, "rope.scaling_beta": 0.1, "rope.scaling.mscale": 1.0},
        ),
        ("mistral3", {"rope.scaling.yarn_beta_fast": 0.0, "rope.scaling.yarn_beta_slow": 0.0}),
        ("llama2", {"rope.scaling.type": "", "rope.scaling.factor": 4.0}),
        ("llama2", {"rope.scaling.type": "default", "rope.scaling.factor": 0.0, "rope.freq_scale": 1.0}),
        ("llama2", {"attention.head_count_kv": 0, "attention.key_length": 0, "attention.value_length": 0}),
        ("mistral", {"attention.head_dim": 32, "rope.dimension_count": 16}),
        ("qwen2-yarn", {"rope.scaling.extrapolation_factor": 1.0}),
        ("qwen3moe", {"expert_feed_forward_length": None, "norm_top_k_prob": True}),
        ("qwen3moe", {"feed_forward_length": 0}),
        ("granitemoe-shared", {"expert_shared_feed_forward_length": None}),
        (
            "qwen35",
            {"rope.mrope_section": [2, 1, 1], "rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
            | {"attention.recurrent_layers": None, "full_attention_interval": 2}
            | {"attention.head_count_kv": [0, 0, 0, 2]},
        ),
    ],
)
def test_another_spelling_gives_the_same_logits(tmp_path, name, keys):
    assert_same_model(name, with_keys(tmp_path, name, keys))


def test_ollamas_phi3_has_empty_rope_factors(tmp_path):
    empty = dict.fromkeys(["rope_factors_long.weight", "rope_factors_short.weight"], np.zeros(0, np.float32))
    path = with_keys(tmp_path, "phi3", {"rope.scaling.original_context_length": 0}, empty)
    assert_same_model("phi3", path)
    assert_same_model("phi3", loaded(path).save(tmp_path / "new.gguf", metadata={"general.name": "Mine"}))


def test_ollamas_phi3_states_the_whole_head_as_rotated(tmp_path):
    name = "phi3-longrope-partial"
    assert_same_model(
        name, with_keys(tmp_path, name, {"rope.dimension_count": loaded(tiny_path(name)).config.head_size})
    )


def test_ollamas_mixtral_swaps_the_names_of_up_and_down(tmp_path):
    stored, swapped = read_with_gguf(tiny_path("mixtral"))[1], {}
    for name in [name for name in stored if "ffn_up_exps" in name]:
        other = name.replace("_up_", "_down_")
        swapped |= {name: stored[other], other: stored[name]}
    path = altered(tmp_path, "mixtral", tensors=swapped)
    assert_same_model("mixtral", path)

    model, ids = loaded(path), expected("mixtral")[0]
    twin = model.with_weights({"blk.0.ffn_up_exps.weight": -model.weights.blocks[0].ffn_up_exps.to_float32()})
    np.testing.assert_array_equal(loaded(twin.save(tmp_path / "twin.gguf")).logits(ids), twin.logits(ids))


@pytest.mark.parametrize("shape", [(-1,), (1, -1)], ids=["llama.cpp", "Ollama"])
def test_the_shared_experts_gate_in_either_shape(tmp_path, shape):
    stored = llamalab.open_gguf(tiny_path("qwen35moe")).tensors
    gates = {name: t.to_float32().reshape(shape) for name, t in stored.items() if "gate_inp_shexp" in name}
    path = with_keys(tmp_path, "qwen35moe", {"feed_forward_length": 0, "norm_top_k_prob": True}, gates)
    assert_same_model("qwen35moe", path)

    name, ids = "blk.0.ffn_gate_inp_shexp.weight", expected("qwen35moe")[0]
    twin = loaded(path).with_weights({name: -gates[name].reshape(1, -1)})
    np.testing.assert_array_equal(loaded(twin.save(tmp_path / "twin.gguf")).logits(ids), twin.logits(ids))


def test_a_vector_may_be_stored_as_a_matrix_of_one_row(tmp_path):
    norm = read_with_gguf(tiny_path())[1]["output_norm.weight"][0]
    path = altered(tmp_path, tensors={"output_norm.weight": norm[None]})
    assert_same_model("llama2", path)
    saved = loaded(path).with_weights({"output_norm.weight": 2 * norm}).save(tmp_path / "twin.gguf")
    np.testing.assert_array_equal(read_with_gguf(saved)[1]["output_norm.weight"][0], 2 * norm[None])


def test_gemma3s_defaults(tmp_path):
    config = loaded(
        with_keys(tmp_path, "gemma3", NO_GEMMA_ROPE | NO_EPSILON | {"context_length": 131_072})
    ).config
    assert (config.norm_eps, config.rope_theta, config.rope_scaling) == (1e-6, 1e6, rope.Linear(8))
    assert (config.sliding_rope.theta, config.sliding_rope.scaling) == (1e4, rope.NoScaling())


@pytest.mark.parametrize(
    ("keys", "scaling"),
    [
        ({"context_length": 131_072}, rope.Linear(8)),
        ({"context_length": 8192, "block_count": 34}, rope.Linear(8)),
        ({"context_length": 32_768, "block_count": 26}, rope.NoScaling()),
        ({"context_length": 131_072, "rope.scaling.type": "none"}, rope.NoScaling()),
        ({"context_length": 131_072, "attention.layer_norm_rms_epsilon": 1e-6}, rope.NoScaling()),
    ],
)
def test_only_ollamas_larger_gemmas_are_stretched_without_a_key(tmp_path, keys, scaling):
    settings = llamalab.read_rope(gguf_of(tmp_path, "gemma3", keys))
    assert (settings.theta, settings.scaling) == (1e6, scaling)


@pytest.mark.parametrize(("base", "softcap"), [("rope.local.freq_base", 0), ("rope.freq_base_swa", 30)])
def test_ollamas_gemma3_1b_states_a_softcap_that_the_model_does_not_have(tmp_path, base, softcap):
    keys = {"block_count": 26, "final_logit_softcapping": 30.0, base: 1e4}
    assert read_config(llamalab.open_gguf(with_keys(tmp_path, "gemma3", keys))).logit_softcap == softcap


def test_gemma3_has_more_tokens_than_embeddings_in_ollamas_files(tmp_path):
    keys = read_with_gguf(tiny_path("gemma3"))[0]
    extra = {"tokens": "<image_soft_token>", "scores": 0.0, "token_type": 3}
    longer = {
        key: ([*keys[key][0], value], *keys[key][1:])
        for name, value in extra.items()
        if (key := f"tokenizer.ggml.{name}") in keys
    }
    replies = [
        loaded(path).generate("Hello", max_tokens=5, temperature=0).text
        for path in (tiny_path("gemma3"), altered(tmp_path, "gemma3", longer))
    ]
    assert replies[0] == replies[1]


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64}
USUAL_MAGNITUDE = 1 + 0.1 * math.log(8)


@pytest.mark.parametrize(
    ("architecture", "keys", "scaling"),
    [
        ("gemma3", YARN | {"rope.scaling.beta_fast": 64.0}, rope.YaRN(8, 64, beta_fast=64)),
        ("llama", {"rope.freq_scale": 0.25}, rope.Linear(4)),
        ("qwen3", YARN | {"rope.scaling.factor": ([8.0], Type.ARRAY, Type.FLOAT32)}, rope.YaRN(8, 64)),
        ("gptoss", YARN | {"rope.scaling.type": None}, rope.YaRN(8, 64, truncate=False)),
        ("olmo3", YARN | {"rope.scaling.attn_factor": 1.25}, rope.YaRN(8, 64, attention_factor=1.25)),
        ("qwen25vl", {}, rope.NoScaling()),
    ],
)
def test_read_rope_knows_ollamas_names(tmp_path, architecture, keys, scaling):
    keys = {key: value for key, value in keys.items() if value is not None}
    assert llamalab.read_rope(gguf_of(tmp_path, architecture, keys)).scaling == scaling


def test_mscale_is_the_numerator_of_yarns_magnitude(tmp_path):
    keys = YARN | {"rope.scaling.mscale": 0.5, "rope.scaling.mscale_all_dim": 1.0}
    magnitude = llamalab.read_rope(gguf_of(tmp_path, "mistral3", keys)).scaling.magnitude
    assert magnitude == pytest.approx((1 + 0.05 * math.log(8)) / USUAL_MAGNITUDE)


@pytest.mark.parametrize(
    ("architecture", "keys", "size"),
    [
        ("gemma3", {"rope.local.freq_base": 5e4}, 128),
        ("gemma3n", {"rope.freq_base_local": 5e4, "head_dim": 256}, 256),
        ("laguna", {"rope.swa.freq_base": 5e4, "rope.swa.dimension_count": 32}, 32),
    ],
)
def test_read_rope_knows_ollamas_names_for_sliding_layers(tmp_path, architecture, keys, size):
    path = gguf_of(tmp_path, architecture, keys | {"attention.sliding_window": 512})
    sliding = llamalab.read_rope(path).layers["sliding_attention"]
    assert (sliding.theta, sliding.rotated_size) == (5e4, size)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama2", "rope.theta", 5e5),
        ("llama2", "rope.scaling.alpha", 1000.0),
        ("llama2", "attention.clamp_kqv", 8.0),
        ("qwen3", "attention.scale", 0.5),
        ("qwen2", "attention.temperature_scale", 0.1),
        ("gpt2", "attention.mystery", 1),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("qwen2-yarn", "rope.scaling.yarn_ext_factor", 0.5),
        ("qwen35", "ssm.v_head_reordered", False),
        ("qwen3moe", "norm_top_k_prob", False),
        ("mixtral", "expert_gating_func", 2),
        ("mixtral", "expert_weights_scale", 2.5),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_by_name(tmp_path, name, key, value):
    path = with_keys(tmp_path, name, {key: value})
    with refused(rf"{path.name}.*{key}|{key}.*{path.name}"):
        loaded(path)


def test_read_rope_and_a_key_that_it_does_not_know(tmp_path):
    with refused(r"llama\.rope\.theta"):
        llamalab.read_rope(gguf_of(tmp_path, "llama", {"rope.theta": 5e5}))
    with pytest.warns(llamalab.LlamalabWarning, match=r"falcon\.rope\.theta"):
        llamalab.read_rope(gguf_of(tmp_path, "falcon", {"rope.theta": 5e5}))


def test_the_advice_for_an_unknown_key_works(tmp_path):
    path = with_keys(tmp_path, "llama2", {"rope.theta": 5e5})
    with refused(r"--unset llama\.rope\.theta"):
        loaded(path)
    assert_same_model(
        "llama2", llamalab.convert(path, tmp_path / "new.gguf", metadata={"llama.rope.theta": None})
    )
