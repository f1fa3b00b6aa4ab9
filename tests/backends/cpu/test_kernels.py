import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llamalab
from llamalab import measure
from llamalab.backends import reference
from llamalab.backends.contract import Step
from llamalab.backends.cpu import backend as cpu
from llamalab.backends.cpu import lowering, pool
from llamalab.backends.cpu.decoders import DECODERS, IN_INTEGERS
from llamalab.backends.cpu.hardware import MULTIPLIES_PAIRS
from llamalab.backends.layout import Layout, Span, keys_and_values
from llamalab.files import blocks
from llamalab.files.tensor import Tensor
from llamalab.model.model import engine_of
from tests.backends.examples import InCache
from tests.support import distance, expected, random_matrix, tiny, token_by_token

OPS = cpu.Stepper(threads=3)
IDS, LOGITS = expected()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("kind", blocks.DECODERS)
def test_each_format_against_gguf(kind):
    assert DECODERS.keys() == blocks.DECODERS.keys()
    for columns in (
        (1, 31, 300, 768)
        if kind in ("F32", "F16", "BF16")
        else (768,)
        if kind.endswith(("K", "XS"))
        else (32, 800)
    ):
        weight, values = random_matrix(kind, 211, columns)
        np.testing.assert_array_equal(OPS.embed(weight, np.arange(211)[::-1].copy()), values[::-1])
        for tokens in (1, 2, 3, 4, 5, 21, 67):
            x = normal(tokens, columns)
            assert distance(OPS.matmul(x, weight), x.astype(np.float64) @ values.T) < 1e-5


def replayed(op, x, weight, **more):
    def forward(ops, inputs, *_):
        return getattr(ops, op)(inputs["x"], weight, *(inputs[name] for name in more))

    step = Step({"x": x, **more}, (Span(np.zeros(1), len(x), 0, len(x)),))
    return cpu.NumbaBackend().runner(forward, Layout([], 1))(step)


@pytest.mark.parametrize("kind", IN_INTEGERS)
def test_a_replay_multiplies_in_integers_by_activations_of_16_bits(kind):
    weight, values = random_matrix(kind, 211, columns := 768 if kind.endswith(("K", "XS")) else 800)
    for tokens in (1, 2, 3, 4, *((21, 67) if MULTIPLIES_PAIRS else ())):
        x = normal(tokens, columns // 32, 32)
        x *= np.linspace(0, 9, columns // 32, dtype=np.float32)[:, None]  # each group has a scale of its own
        scales = np.maximum(np.abs(x).max(axis=2, keepdims=True), 1e-30) / 32767
        x, rounded = x.reshape(tokens, -1), (np.rint(x / scales) * scales).reshape(tokens, -1)
        ours = replayed("matmul", x, weight)
        assert distance(ours, rounded.astype(np.float64) @ values.T) < 1e-5
        assert distance(ours, x @ values.T) < 1e-4
        for broken in (np.nan, np.inf):
            x[-1, 99] = broken
            ours = replayed("matmul", x, weight)
            assert np.isnan(ours[-1]).all() and np.isfinite(ours[:-1]).all()


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, *([64] if MULTIPLIES_PAIRS else [])])
def test_a_q4_k_m_model_multiplies_in_integers_and_matches_transformers(tokens, monkeypatch):
    """Each matrix of 4 to 6 bits takes the integer kernels, however small, as those of a real file do."""
    in_integers, in_floats = set(), set()
    matmul, rounded = lowering.Lowering.matmul, lowering.Lowering.rounded
    quantised_inputs = []

    def noting_rounded(self, x, *options):
        quantised_inputs.append(x)
        return rounded(self, x, *options)

    def noting_matmul(self, out, x, weight):
        matmul(self, out, x, weight)
        was_quantised = any(x is other for other in quantised_inputs)
        (in_integers if was_quantised else in_floats).add(weight.type)

    monkeypatch.setattr(lowering.Lowering, "rounded", noting_rounded)
    monkeypatch.setattr(lowering.Lowering, "matmul", noting_matmul)
    model, (ids, logits) = tiny("qwen2-Q4_K_M", backend="numba"), expected("qwen2-Q4_K_M")
    cache, starts = model.new_cache(), range(0, len(ids), tokens)
    ours = np.concatenate([model.logits(ids[start : start + tokens], cache=cache) for start in starts])
    assert (in_integers, in_floats) == ({"Q4_K", "Q5_0", "Q6_K"}, {"Q8_0"})
    assert distance(ours, logits) < 5e-4


@pytest.mark.parametrize(("kind", "tolerance"), [("F16", 1e-5), ("Q8_0", 1e-5), ("Q4_K", 1e-4)])
@pytest.mark.parametrize("rows", [1, 3], ids=["one row for all", "a row for each expert"])
def test_experts_for_a_few_tokens(kind, tolerance, rows):
    """Up to four tokens here have a matvec for each choice, and more are grouped by expert."""
    matrix, values = random_matrix(kind, 6 * 70, 256)
    weights, values = Tensor("experts", (6, 70, 256), kind, 0, matrix.data), values.reshape(6, 70, 256)
    for tokens in (1, 2, 4, 5):
        x, chosen = normal(tokens, rows, 256), normal(tokens, 6).argsort(axis=1)[:, :3].copy()
        ours = replayed("expert_matmul", x, weights, chosen=chosen)
        assert distance(ours, (values[chosen] @ x.astype(np.float64)[..., None])[..., 0]) < tolerance


@pytest.mark.parametrize("tokens", [1, 2, 5, 7, 21, 67])
def test_any_number_of_rows(tokens):
    """Three threads share them, so a share is empty, or leaves each remainder when it is cut in four."""
    x = normal(tokens, 45)
    for rows in range(1, 28):
        weight, values = random_matrix("F16", rows, 45)
        np.testing.assert_allclose(OPS.matmul(x, weight), x.astype(np.float64) @ values.T, 1e-4, 1e-5)


@pytest.mark.parametrize("head_size", [6, 64, 80, 128])
def test_mixing_heads_of_any_size(head_size):
    weights, values = normal(4, 1, 37), normal(2, 37, head_size).transpose(1, 0, 2)
    wanted = np.einsum("hts,shi->thi", weights.astype(np.float64), values.repeat(2, axis=1))
    np.testing.assert_allclose(OPS.attention_mix(weights, values), wanted, atol=1e-5)


@pytest.mark.parametrize("rank", [4, 8, 16])
def test_one_token_and_rows_as_narrow_as_an_adapters(rank):
    x, matrix = normal(1, rank), normal(2053, rank)
    ours = OPS.matmul(x, Tensor("b", matrix.shape, "F32", 0, matrix.view(np.uint8).ravel()))
    np.testing.assert_allclose(ours, x @ matrix.T, atol=1e-5)


def test_a_task_of_many_patches():
    weight, values = random_matrix("F16", 1000, 300)
    x = normal(50, 300)
    assert distance(OPS.matmul(x, weight), x.astype(np.float64) @ values.T) < 1e-5


@pytest.mark.parametrize(("group", "head_size"), [(1, 64), (3, 64), (5, 128), (6, 80)])
@pytest.mark.parametrize(("cache_type", "tolerance"), [("f32", 1e-5), ("f16", 1e-3)])
def test_decoding_from_a_cache_that_is_split(group, head_size, cache_type, tolerance, tmp_path):
    sizes = dict(blocks=1, dim=64, ffn_dim=32, vocabulary=300, tied=True)
    shape = measure.Shape(heads=2 * group, kv_heads=2, head_size=head_size, **sizes)
    path, ids = measure.random_model(shape, tmp_path / "model.gguf"), np.arange(1100) * 7 % 300
    wanted = llamalab.load(path, backend="numpy", context=1100).logits(ids)
    model = llamalab.load(path, backend="numba", context=1100, cache_type=cache_type)
    model.logits(ids, cache=(cache := model.new_cache()))
    for slot in (1099, 1024, 513, 512, 511, 66, 3, 0):
        cache.truncate(slot)
        assert distance(model.logits(ids[slot : slot + 1], cache=cache)[0], wanted[slot]) < tolerance


def test_every_half_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    row = Tensor("halves", (1, 2**16), "F16", 0, halves.view(np.uint8))
    np.testing.assert_array_equal(OPS.embed(row, np.array([0]))[0], halves)


def test_an_f16_cache_rounds_as_numpy_does():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (halves[:-1] + halves[1:]) / 2
        values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 9e9), [65520, 1e9]])
        values, wanted = values.astype(np.float32), values.astype(np.float32).astype(np.float16)
    stored = InCache(keys_and_values(1, len(values), "f2"), tokens=1).on(cpu.NumbaBackend())
    np.testing.assert_array_equal(OPS.append(stored, values[None, None])[0, 0], wanted)


def test_the_exponential_over_its_whole_range():
    gate = np.concatenate([np.linspace(-80, 80, 20_001), [-1e30, -200, 200, 1e30, np.nan]]).astype(
        np.float32
    )[None]
    np.testing.assert_allclose(
        OPS.swiglu(gate, np.ones_like(gate)), reference.swiglu(gate.astype(float), 1), 1e-6, 1e-37
    )


def test_any_number_of_threads_gives_the_same_bits(monkeypatch):
    results = []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("NUMBA_NUM_THREADS", threads)
        model = tiny("qwen2-Q4_K_M", backend="numba")
        results.append([model.logits(IDS).tobytes(), token_by_token(model, IDS[:9]).tobytes()])
    assert results[0] == results[1] == results[2]


def test_threads_that_were_started_twice_do_not_share_their_scratch():
    """Two Python threads that make their first calls together may each start the pool."""
    weight, _ = random_matrix("Q8_0", 2048, 512)
    x, bells = normal(50, 512), [pool._bell.__wrapped__(os.getpid(), 1) for _ in range(3)]
    wanted = cpu.Stepper(threads=1).matmul(x, weight)
    for _ in range(200):
        for bell in bells:
            if bell.empty():
                bell.put(True)
        np.testing.assert_array_equal(OPS.matmul(x, weight), wanted)


def test_decoding_is_recorded_once_for_any_cache(monkeypatch):
    recordings, record = [], cpu.record
    monkeypatch.setattr(cpu, "record", lambda *args: recordings.append(args[2].tokens) or record(*args))
    model = tiny(backend="numba")
    caches = model.new_cache(), model.new_cache()
    for place, token in enumerate(IDS[:20]):
        assert distance(model.logits([token], cache=caches[0])[0], LOGITS[place]) < 1e-4
        model.logits([7], cache=caches[1])
    assert recordings == [1]


def test_working_memory_does_not_grow_with_the_prompt():
    sizes = []
    for tokens in (300, 3000):
        model = tiny(backend="numba", context=4096)
        model.generate([5] * tokens, max_tokens=1)
        sizes.append(max(program.memory.nbytes for program in engine_of(model).runner.programs.kept.values()))
    assert sizes[0] == sizes[1]


def test_python_threads_can_share_a_model():
    model, (ids, logits) = tiny("qwen2-Q4_K_M", backend="numba"), expected("qwen2-Q4_K_M")
    with ThreadPoolExecutor(4) as callers:
        errors = callers.map(lambda n: distance(token_by_token(model, ids[:n]), logits[:n]), range(1, 40))
        assert max(errors) < 5e-4
