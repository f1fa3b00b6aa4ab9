import numpy as np
import pytest

import llamalab
from llamalab import rope
from tests.support import (
    DATA,
    EVERY_MODEL,
    altered,
    distance,
    expected,
    public,
    random_matrix,
    tiny,
    token_by_token,
    tolerance,
)

IDS, LOGITS = expected()


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_every_family_matches_transformers(name, backend):
    model, (ids, logits) = tiny(name, backend=backend), expected(name)
    assert model.backend == backend and model.logits(ids).dtype == np.float32
    assert distance(model.logits(ids), logits) < tolerance(model)
    assert distance(token_by_token(model, ids), logits) < tolerance(model)
    cache = model.new_cache()
    assert distance(model.trace(ids, cache=cache)["logits"], logits) < 1e-4
    cache.truncate(23)
    assert distance(model.logits(ids[23:], cache=cache), logits[23:]) < tolerance(model)


@pytest.mark.parametrize(
    "pieces", [[300], [1] * 300, [2, 3, 5, 7, 17, 65, 201]], ids=["whole", "single", "mixed"]
)
def test_odd_sizes_biases_and_chunks(home, backend, pieces):
    saved = np.load(DATA / "odd.npz")
    native, expanded = (
        llamalab.load(DATA / "odd", backend=backend, context=300, weights=w) for w in ("native", "f32")
    )
    results = []
    for model in (native, expanded):
        cache, parts = model.new_cache(), np.split(saved["ids"], np.cumsum(pieces)[:-1])
        results.append(np.concatenate([model.logits(part, cache=cache) for part in parts]))
    assert distance(results[0][::5], saved["logits"]) < 1e-4
    assert (native.weights.type, expanded.weights.type) == ("F16", "F32")
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("shift", [1000, 10**9])
def test_only_distances_between_positions_matter(backend, shift):
    model = tiny(backend=backend, context=64)
    cache = model.new_cache()
    model.logits(IDS[:9], cache=cache, positions=range(shift, shift + 9))
    assert distance(model.logits(IDS[9:], cache=cache), LOGITS[9:]) < 1e-4


def test_gaps_and_replaced_scaling(backend):
    ids, logits = expected("llama2-linear")  # its file divides the positions by 4
    plain = tiny("llama2-linear", backend=backend, rope_scaling=rope.NoScaling())
    spread = tiny("llama2-linear", backend=backend).logits(ids, positions=4 * np.arange(64))
    assert distance(spread, plain.logits(ids)) < 1e-4 < 0.01 < distance(spread, logits)
    assert distance(tiny("llama2-linear", rope_scaling=rope.Linear(4)).logits(ids), logits) < 1e-4
    assert (
        distance(
            tiny(rope_theta=1e4 * 3 ** (16 / 14)).logits(ids), tiny(rope_scaling=rope.NTK(3)).logits(ids)
        )
        < 1e-4
    )


def test_the_context_chooses_longropes_factors():
    short, long = (tiny("phi3-longrope-partial", context=n).config for n in (32, 33))
    assert "short" in repr(short) and "long factors" in repr(long)
    assert (short.rope_scaling.divisors(12, 1e4)[-1], long.rope_scaling.divisors(12, 1e4)[-1]) == (1.5, 9)


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({"scaling.type": None}, {}),
        ({"scaling.type": None, "scaling.factor": None, "scale_linear": 4.0}, {}),
        ({"scaling.factor": 2.0}, {"rope_freqs.weight": np.full(8, 2, np.float32)}),
        ({"scaling.type": "none"}, {"rope_freqs.weight": np.full(8, 4, np.float32)}),
        ({"freq_base": None, "dimension_count": None}, {}),
    ],
)
def test_other_ways_to_store_the_same_rope(tmp_path, keys, tensors):
    path = altered(tmp_path, "llama2-linear", {f"llama.rope.{k}": v for k, v in keys.items()}, tensors)
    ids, logits = expected("llama2-linear")
    assert distance(llamalab.load(path, backend="numpy").logits(ids), logits) < 1e-4


def test_granite_without_rope(tmp_path, backend):
    model = llamalab.load(
        altered(tmp_path, "granite", {"granite.rope.scaling.finetuned": False}), backend=backend
    )
    assert distance(model.logits(IDS), tiny("granite").logits(IDS, positions=[0] * 64)) < 1e-4


def test_an_output_bias(tmp_path, backend):
    bias = np.linspace(-1, 1, 320, dtype=np.float32)
    model = llamalab.load(altered(tmp_path, tensors={"output.bias": bias}), backend=backend)
    assert distance(model.logits(IDS), LOGITS + bias) < 1e-4


def test_a_rare_format_is_expanded_with_a_notice(tmp_path, backend):
    tensor, values = random_matrix("NVFP4", 320, 64)
    rare = altered(tmp_path, tensors={"output.weight": (tensor.data.reshape(320, -1), "NVFP4")})
    with pytest.warns(llamalab.LlamalabWarning, match=r"NVFP4.*81\.9 kB"):
        model = llamalab.load(rare, backend=backend)
    assert distance(model.logits(IDS), tiny().trace(IDS)["output_norm"] @ values.T) < 1e-4


def test_native_weights_stay_in_the_file():
    model = tiny("phi3")
    assert np.shares_memory(
        model.weights.blocks[0].attn_k.weight.data, model.file.tensors["blk.0.attn_qkv.weight"].data
    )
    assert model.weights.nbytes == sum(tensor.nbytes for tensor in model.file.tensors.values())


def test_memory_follows_the_context(tmp_path):
    model = llamalab.load(altered(tmp_path, metadata={"llama.context_length": 131_072}), backend="numpy")
    assert (model.config.context, model.new_cache().nbytes) == (4096, 4096 * 1024)


def test_the_known_story(backend):
    model = llamalab.load(public("stories260K.gguf"), backend=backend)
    story = model.generate("Once upon a time", temperature=0, max_tokens=30).text
    assert story.startswith(", there was a little girl named Lily. She loved to play outside in the park.")
    assert model.generate("Once upon a time,", temperature=0, max_tokens=2).text == " there was"
