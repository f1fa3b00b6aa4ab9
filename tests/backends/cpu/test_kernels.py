import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llamalab
from llamalab import measure
from llamalab.backends import reference
from llamalab.backends.cpu import backend as cpu
from llamalab.backends.cpu import pool
from llamalab.backends.layout import keys_and_values
from llamalab.files.tensor import Tensor
from llamalab.model.model import engine_of
from tests.backends.examples import InCache
from tests.support import distance, expected, random_matrix, tiny, token_by_token

OPS = cpu.Stepper(threads=3)
IDS, LOGITS = expected()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("head_size", [6, 64, 80, 128])
def test_mixing_heads_of_any_size(head_size):
    weights, values = normal(4, 1, 37), normal(2, 37, head_size).transpose(1, 0, 2)
    wanted = np.einsum("hts,shi->thi", weights.astype(np.float64), values.repeat(2, axis=1))
    np.testing.assert_allclose(OPS.attention_mix(weights, values), wanted, atol=1e-5)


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
    x, queues = normal(50, 512), [pool._start_worker.__wrapped__(os.getpid(), 1) for _ in range(3)]
    wanted = cpu.Stepper(threads=1).matmul(x, weight)
    for _ in range(200):
        for queue in queues:
            if queue.empty():
                queue.put(True)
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
