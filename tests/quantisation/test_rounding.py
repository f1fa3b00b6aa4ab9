"""The encoders against llama.cpp's quantiser, and GPTQ against its definition."""

import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest

import llamalab
from llamalab import measure
from llamalab.quantisation import gptq, grids
from llamalab.quantisation.recipes import RECIPES
from tests.sizing.test_recipes import CASES, SMALL, types
from tests.support import program


def decoded(data, kind, shape):
    return gguf.dequantize(data.reshape(shape[0], -1), gguf.GGMLQuantizationType[kind])


def correlated(tokens, columns, seed=0):
    mixing = np.random.default_rng(0).standard_normal((32, columns), np.float32)
    random = np.random.default_rng(seed)
    noise = random.standard_normal((tokens, columns), np.float32)
    return random.standard_normal((tokens, 32), np.float32) @ mixing + noise


@pytest.mark.parametrize("dtype", [*RECIPES, "q4_0_pure"])
@pytest.mark.parametrize("name", ["llama", "odd rows", "mixtral"])
def test_convert_writes_what_llama_quantize_does(tmp_path, name, dtype):
    shape = replace(CASES.get(name) or replace(SMALL, dim=96), blocks=2)
    source, theirs = measure.random_model(shape, tmp_path / "f16.gguf"), tmp_path / "theirs.gguf"
    options = ["--pure"] if dtype.endswith("_pure") else []
    command = [program("llama-quantize"), *options, source, theirs, dtype.removesuffix("_pure"), "1"]
    subprocess.run(command, check=True, capture_output=True)
    ours = llamalab.convert(source, tmp_path / "ours.gguf", dtype)
    assert types(ours) == types(theirs)
    files = [llamalab.open_gguf(path).tensors for path in (source, ours, theirs)]
    for tensor in files[0]:
        exact, our_values, their_values = (file[tensor].to_float32() for file in files)
        # Sums are added in another order, so a near tie between two scales may go the other way.
        assert np.mean(our_values == their_values) > 0.97, tensor
        assert np.linalg.norm(our_values - exact) <= 1.002 * np.linalg.norm(their_values - exact), tensor


@pytest.mark.parametrize("kind", grids.CODES)
@pytest.mark.filterwarnings("error")
def test_constant_and_extreme_rows_are_kept(kind):
    weights = np.repeat(np.float32([0, 1e-30, 0.5, -0.5, 6e4, -6e4])[:, None], 256, axis=1)
    factors = gptq.factorise(correlated(300, 256), grids.CODES[kind].block)
    for data in grids.encode("w", weights, kind), gptq.round_matrix(weights, factors, kind):
        np.testing.assert_allclose(decoded(data, kind, weights.shape), weights, rtol=5e-3, atol=1e-20)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_a_weight_that_cannot_be_stored_is_refused(kind, value):
    with pytest.raises(llamalab.LlamalabError, match=f"which {kind} cannot store"):
        grids.encode("w", np.full((1, 256), value, np.float32), kind)


@pytest.mark.parametrize("kind", grids.CODES)
def test_gptq_lowers_the_error_on_inputs_that_it_has_not_seen(kind):
    weights = np.random.default_rng(1).standard_normal((16, 512), np.float32)
    factors = gptq.factorise(correlated(4000, 512), grids.CODES[kind].block)
    calibrated = gptq.round_matrix(weights, factors, kind)
    plain, inputs = grids.encode("w", weights, kind), correlated(500, 512, seed=2)
    errors = [inputs @ (decoded(data, kind, weights.shape) - weights).T for data in (calibrated, plain)]
    assert calibrated.shape == plain.shape
    assert np.square(errors[0]).sum() < 0.3 * np.square(errors[1]).sum()


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K"])
def test_a_thorough_fit_has_less_error_and_stores_the_scales_that_it_chose(kind):
    weights = np.random.default_rng(1).standard_normal((64, 256), np.float32)
    groups, errors = weights.reshape(-1, 32), []
    for thorough in (True, False):
        grid = grids.fit_grid(weights, np.ones_like(weights), kind, thorough=thorough)
        scales, offsets = grid.scales[:, None], grid.offsets[:, None]
        codes = grids.nearest_codes(groups, scales, offsets, kind)
        stored = decoded(grid.pack(codes), kind, weights.shape).reshape(-1, 32)
        np.testing.assert_allclose(stored, scales * codes + offsets, atol=1e-6)
        errors.append(np.square(stored - groups).sum())
    assert errors[0] < 0.98 * errors[1]


def test_the_batched_form_is_the_papers_algorithm(monkeypatch):
    """The paper updates every later column after each one, by a row of the inverse Hessian."""
    monkeypatch.setattr(gptq, "DAMPING", 0)
    monkeypatch.setattr(gptq, "DAMPING_FOR_FEW_TOKENS", 0)
    inputs, weights = correlated(2000, 160), np.random.default_rng(1).standard_normal((8, 160), np.float32)
    factors = gptq.factorise(inputs, 32)
    inverse, wanted = np.linalg.inv(inputs.T.astype(float) @ inputs), weights.astype(float)
    energy = np.square(inputs).sum(axis=0)
    for block in sorted(np.arange(160).reshape(-1, 32), key=lambda block: -energy[block].sum()):
        importance = np.broadcast_to(factors.importance[block], (8, 32))
        scales = grids.fit_grid(wanted[:, block].astype("f4"), importance, "Q4_0").scales
        for k in sorted(block, key=lambda k: -energy[k]):
            rounded = scales * np.rint(wanted[:, k] / scales).clip(-8, 7)
            wanted -= np.outer((wanted[:, k] - rounded) / inverse[k, k], inverse[k])
            inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    ours = decoded(gptq.round_matrix(weights, factors, "Q4_0"), "Q4_0", weights.shape)
    assert np.isclose(ours, wanted, atol=1e-4).all(axis=1).sum() >= 7  # one near tie changes a row's rest


@pytest.mark.parametrize("tokens", [0, 1, 5, 40])
def test_an_expert_that_few_tokens_chose_is_no_worse_than_with_plain_rounding(tokens):
    weights = np.random.default_rng(1).standard_normal((64, 256), np.float32)
    data = gptq.round_matrix(weights, gptq.factorise(correlated(tokens, 256), 32), "Q4_0")
    plain = gguf.quantize(weights, gguf.GGMLQuantizationType.Q4_0)
    ours, theirs = (np.linalg.norm(decoded(each, "Q4_0", weights.shape) - weights) for each in (data, plain))
    assert ours < theirs
