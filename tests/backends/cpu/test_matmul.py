"""The matrix products, against the `gguf` package's values for the weights."""

import gguf
import numpy as np
import pytest

import llamalab
from llamalab import LlamalabError
from llamalab.backends.contract import Step
from llamalab.backends.cpu import backend as cpu
from llamalab.backends.cpu import hardware, ladder, matmul
from llamalab.backends.cpu.conversions import FLOAT_FORMATS
from llamalab.backends.cpu.decoders import DECODERS
from llamalab.backends.layout import Layout, Span
from llamalab.files import blocks
from llamalab.files.formats import QUANTISED
from llamalab.files.tensor import BLOCKS, Tensor
from tests.support import distance, expected, random_matrix, tiny

OPS = cpu.Stepper(threads=3)
LARGEST = {"int16": 32_639, "int8": 127}
STAYS_IN_FLOATS = hardware.IS_ARM and not hardware.HAS_SDOT  # with int16


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def replayed(op, x, weight, activations="int16", **more):
    def forward(ops, inputs, *_):
        return getattr(ops, op)(inputs["x"], weight, *(inputs[name] for name in more))

    step = Step({"x": x, **more}, (Span(np.zeros(1), len(x), 0, len(x)),))
    return cpu.NumbaBackend(activations).runner(forward, Layout([], 1))(step)


def assert_is_product(ours, x, values, tolerance=2e-6):
    """Each result is held to the size of its own terms, so that a large row cannot hide a small one."""
    x, values = x.astype(np.float64), values.astype(np.float64)
    assert (np.abs(ours - x @ values.T) <= tolerance * (np.abs(x) @ np.abs(values).T)).all()


def on_the_grid(tokens, columns, activations):
    """Activations that are rounded to known integers, and those integers times each group's scale."""
    random, largest = np.random.default_rng(tokens), LARGEST[activations]
    integers = random.integers(1 - largest, largest, (tokens, columns // 32, 32))
    nudged = integers + random.uniform(-0.45, 0.45, integers.shape)
    integers[..., 7] = nudged[..., 7] = largest * random.choice([-1, 1], integers.shape[:2])
    scales = random.uniform(1, 9, (tokens, columns // 32, 1)) / largest
    scales[:, 1] = 0
    return (nudged * scales).astype(np.float32).reshape(tokens, -1), (integers * scales).reshape(tokens, -1)


def test_every_format_has_a_decoder_and_its_facts():
    assert DECODERS.keys() == QUANTISED.keys() == blocks.DECODERS.keys() - FLOAT_FORMATS.keys()


@pytest.mark.parametrize("kind", FLOAT_FORMATS)
def test_floats(kind):
    for columns in (1, 31, 300, 768):
        weight, values = random_matrix(kind, 211, columns)
        np.testing.assert_array_equal(OPS.embed(weight, np.arange(211)[::-1].copy()), values[::-1])
        for tokens in (1, 2, 3, 4, 5, 21, 67):
            x = normal(tokens, columns)
            assert_is_product(OPS.matmul(x, weight), x, values)


@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_weights_with_exact_activations(kind):
    for columns in (768,) if BLOCKS[kind][0] == 256 else (32, 800):
        weight, values = random_matrix(kind, 211, columns)
        np.testing.assert_array_equal(OPS.embed(weight, np.arange(211)[::-1].copy()), values[::-1])
        for tokens in (1, 2, 67):
            x = normal(tokens, columns)
            assert_is_product(OPS.matmul(x, weight), x, values)


@pytest.mark.parametrize("activations", LARGEST)
@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_activations(kind, activations):
    weight, values = random_matrix(kind, 211, columns := 768 if BLOCKS[kind][0] == 256 else 800)
    is_exact = STAYS_IN_FLOATS and activations == "int16"
    for tokens in (1, 9, 67, *((2, 3, 4, 7) if kind == "Q4_K" else ())):
        x, rounded = on_the_grid(tokens, columns, activations)
        assert_is_product(replayed("matmul", x, weight, activations), x if is_exact else rounded, values)
        for broken in (np.nan, np.inf):
            x[-1, 99] = broken
            ours = replayed("matmul", x, weight, activations)
            assert not np.isfinite(ours[-1]).any() and np.isfinite(ours[:-1]).all()


@pytest.mark.parametrize("activations", LARGEST)
@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "MXFP4"])
def test_the_largest_codes_and_activations_do_not_overflow(kind, activations):
    data = np.full((9, BLOCKS[kind][1] * 256 // BLOCKS[kind][0]), 0xFF, np.uint8)
    if kind == "Q6_K":
        data[:, 208:] = 0x30  # the scale
    elif kind.endswith("K"):
        data[:, :4] = 0x30
    else:
        data[:] = {"Q8_0": 0x7F, "MXFP4": 0x77}[kind]
        data[:, int(kind == "Q8_0") :: BLOCKS[kind][1]] = 0x70
    weight = Tensor("largest", (9, 256), kind, 0, data.reshape(-1))
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    for x in (np.ones((1, 256), np.float32), -np.ones((9, 256), np.float32)):
        assert_is_product(replayed("matmul", x, weight, activations), x, values)


def test_the_smallest_scales_of_mxfp4():
    data = np.full((3, 17), 0x71, np.uint8)
    data[:, 0] = 0, 1, 2
    weight = Tensor("small", (3, 32), "MXFP4", 0, data.reshape(-1))
    wanted = gguf.dequantize(data, gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(OPS.embed(weight, np.arange(3)), wanted)


def test_a_token_gets_the_same_bits_alone_and_in_a_batch():
    (weight, _), x = random_matrix("Q4_K", 70, 768), normal(9, 768)
    alone = np.concatenate([replayed("matmul", row[None], weight, "int8") for row in x])
    np.testing.assert_array_equal(replayed("matmul", x, weight, "int8"), alone)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 64])
def test_a_q4_k_m_model_multiplies_in_integers_and_matches_transformers(tokens, monkeypatch):
    in_integers, choose = set(), matmul.choose
    monkeypatch.setattr(matmul, "choose", lambda *args: in_integers.add(args[0]) or choose(*args))
    model, (ids, logits) = tiny("qwen2-Q4_K_M", backend="numba"), expected("qwen2-Q4_K_M")
    cache, starts = model.new_cache(), range(0, len(ids), tokens)
    ours = np.concatenate([model.logits(ids[start : start + tokens], cache=cache) for start in starts])
    assert in_integers == (set() if STAYS_IN_FLOATS else {"Q4_K", "Q5_0", "Q6_K", "Q8_0"})
    assert distance(ours, logits) < 5e-4


def test_int8_activations_move_the_logits_but_not_a_trace_or_floats():
    model, (ids, logits) = tiny("qwen2-Q4_K_M", backend="auto", activations="int8"), expected("qwen2-Q4_K_M")
    assert model.backend == "numba"
    assert 1e-3 < distance(model.logits(ids), logits) < 5e-2
    assert distance(model.trace(ids)["logits"], logits) < 1e-5
    ids, _ = expected()
    np.testing.assert_array_equal(
        tiny(backend="numba", activations="int8").logits(ids), tiny(backend="numba").logits(ids)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(activations="int4"), "activations must be.*int16"),
        (dict(activations="int8", backend="numpy"), "numpy backend has no kernels for int8"),
        (dict(activations="int8", backend="cuda"), "cuda backend has no kernels for int8"),
    ],
)
def test_activations_that_cannot_be_had_are_refused_before_any_download(options, message):
    with pytest.raises(LlamalabError, match=message):
        llamalab.load("missing.gguf", **options)


@pytest.mark.parametrize(("kind", "tolerance"), [("F16", 1e-5), ("Q8_0", 1e-4), ("Q4_K", 1e-4)])
@pytest.mark.parametrize("rows", [1, 3], ids=["one row for all", "a row for each expert"])
def test_experts(kind, tolerance, rows):
    """One or two tokens here have a GEMV for each choice, and more are grouped by expert."""
    matrix, values = random_matrix(kind, 12 * 70, 256)
    weights, values = Tensor("experts", (12, 70, 256), kind, 0, matrix.data), values.reshape(12, 70, 256)
    for tokens in (1, 2, 3, 5, 40):
        x, chosen = normal(tokens, rows, 256), normal(tokens, 12).argsort(axis=1)[:, :3].copy()
        ours = replayed("expert_matmul", x, weights, chosen=chosen)
        assert distance(ours, (values[chosen] @ x.astype(np.float64)[..., None])[..., 0]) < tolerance


@pytest.mark.parametrize("tokens", [1, 2, 5, 7, 21, 67])
@pytest.mark.parametrize(("kind", "columns"), [("F16", 45), ("Q4_0", 64)])
def test_any_number_of_rows(kind, columns, tokens):
    """Three threads share them, so a share is empty, or ends at each place within a vector of rows."""
    x = normal(tokens, columns)
    for rows in range(1, 35):
        weight, values = random_matrix(kind, rows, columns)
        assert_is_product(OPS.matmul(x, weight), x, values)


@pytest.mark.parametrize("rank", [4, 8, 16])
def test_one_token_and_rows_as_narrow_as_an_adapters(rank):
    x, matrix = normal(1, rank), normal(2053, rank)
    ours = OPS.matmul(x, Tensor("b", matrix.shape, "F32", 0, matrix.view(np.uint8).ravel()))
    assert_is_product(ours, x, matrix)


def test_a_task_of_many_cache_blocks():
    (weight, values), x = random_matrix("F16", 1000, 300), normal(50, 300)
    assert_is_product(OPS.matmul(x, weight), x, values)


@pytest.mark.parametrize("step", ladder.STEPS)
def test_each_step_of_the_ladder(step):
    (weight, values), x = random_matrix("Q4_0", 211, 96), normal(96)
    ours = ladder.multiply(step, weight.data.reshape(211, 3, 18), x)
    tolerance = {"16-bit integers": 1e-4, "8-bit integers": 2e-2, "every core": 2e-2}.get(step, 2e-6)
    assert_is_product(ours[None], x[None], values, tolerance)


@pytest.mark.parametrize(
    ("shape", "x"),
    [((4, 3, 34), normal(96)), ((4, 3, 18), normal(64)), ((4, 3, 18), np.ones(96)), ((4, 0, 18), normal(0))],
)
def test_the_ladder_refuses_arrays_that_it_would_misread(shape, x):
    with pytest.raises(LlamalabError, match="The ladder takes uint8"):
        ladder.multiply("SIMD", np.zeros(shape, np.uint8), x)
