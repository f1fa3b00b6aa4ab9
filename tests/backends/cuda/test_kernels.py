"""The real kernels against NumPy, on micro models. Without a GPU, test_without_gpu.py has them simulated."""

import gc
import weakref

import numpy as np
import pytest

import llamalab
from llamalab.backends import create
from llamalab.backends.sampling import Sampler
from tests.backends.cuda.micro import MODELS, micro_model
from tests.support import distance, refused

pytestmark = pytest.mark.gpu(simulator=True)
IDS = np.random.default_rng(1).integers(11, size=40).tolist()


def pair(folder, name, **changes):
    path = micro_model(folder / "micro.gguf", **MODELS[name] | changes)
    return llamalab.load(path, backend="cuda"), llamalab.load(path, backend="numpy")


def filled_caches(model, reference, tokens):
    """NumPy computes the earlier tokens for both, which spares the simulator."""
    from llamalab.backends.cuda.memory import gpu

    ours, theirs = model.new_cache(), reference.new_cache()
    reference.logits(IDS[:tokens], cache=theirs)
    theirs._storage[..., tokens:, :] = np.nan
    gpu().upload(ours._storage.address, theirs._storage)
    ours._entries = theirs._entries.copy()
    return ours, theirs


@pytest.mark.parametrize("name", MODELS)
def test_a_decode_step_deep_in_the_cache(tmp_path, name):
    model, reference = pair(tmp_path, name)
    ours, theirs = filled_caches(model, reference, 37)
    step = dict(ids=[3], positions=[1000])
    assert distance(model.logits(**step, cache=ours), reference.logits(**step, cache=theirs)) < 1e-5
    assert distance(ours._storage.to_numpy()[..., :38, :], theirs._storage[..., :38, :]) < 1e-5


def test_a_model_without_rope(tmp_path):
    model, reference = pair(tmp_path, "multipliers", dim=8, metadata={"rope.scaling.finetuned": False})
    ours, theirs = filled_caches(model, reference, 2)
    assert distance(model.logits([3], cache=ours), reference.logits([3], cache=theirs)) < 1e-5


@pytest.mark.parametrize(("name", "loudness"), [("ragged", 1), ("multipliers", 1000), ("q4_0", 1)])
def test_prefill_on_tensor_cores(tmp_path, name, loudness):
    model, reference = pair(tmp_path, name, loudness=loudness, metadata={"context_length": 5})
    if loudness > 1:
        assert abs(reference.trace(IDS[:4])["blk.0.ffn_hidden"]).max() > np.finfo(np.float16).max
    ours, theirs = filled_caches(model, reference, 1)
    assert distance(model.logits(IDS[1:4], cache=ours), reference.logits(IDS[1:4], cache=theirs)) < 5e-3


@pytest.mark.parametrize("name", ["ragged", "multipliers"])
def test_every_unfused_operation(tmp_path, name):
    model, reference = pair(tmp_path, name)
    caches = filled_caches(model, reference, 3)
    ours, theirs = (
        m.trace(IDS[3:5], cache=cache) for m, cache in zip((model, reference), caches, strict=True)
    )
    assert list(ours) == list(theirs)
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-4, atol=1e-5, err_msg=key)


def test_a_reply_sends_what_the_placement_says(tmp_path):
    from llamalab.backends.cuda.memory import gpu

    model, reference = pair(tmp_path, "ragged", dim=8, metadata={"context_length": 4})
    stream = model.stream(IDS[:2], max_tokens=2, temperature=0)
    tokens, before = [next(stream)], (gpu().uploaded, gpu().downloaded)
    tokens += stream
    assert [token.id for token in tokens] == reference.generate(IDS[:2], max_tokens=2, temperature=0).ids
    placement = model.placement()
    crossed = gpu().uploaded - before[0], gpu().downloaded - before[1]
    # Slot, count, cache and id; cos and sin of two pairs. Back come the id and its probability.
    assert crossed == (placement.bytes_to_gpu, placement.bytes_from_gpu) == (4 * 8 + 2 * 2 * 4, 8)


def test_other_types_are_expanded_with_a_notice(tmp_path):
    with pytest.warns(llamalab.LlamalabWarning, match="Q5_0.*expanded to F16"):
        model, reference = pair(tmp_path, "q8_0", up_kind="Q5_0")
    tensors = model.placement().tensors
    assert tensors["blk.0.ffn_up.weight"][1:] == ((32, 32), "F16", 2048)
    assert (tensors["blk.0.ffn_gate.weight"].type, tensors["rope.cos"].memory) == ("Q8_0", "host")
    assert distance(model.logits([1]), reference.logits([1])) < 5e-3


def test_a_model_too_large_for_the_card(tmp_path, monkeypatch):
    from llamalab.backends.cuda import availability
    from llamalab.backends.cuda.memory import gpu

    path = micro_model(tmp_path / "micro.gguf", **MODELS["q8_0"])
    model = llamalab.load(path, backend="cuda")
    monkeypatch.setattr(gpu(), "free_and_total", lambda: (1000, 10**9))
    with refused("This model, with one cache, needs .* has 1 kB free"):
        llamalab.load(path, backend="cuda")
    with refused("A cache for context=40 needs"):
        model.new_cache()
    monkeypatch.setattr(availability, "reason_to_avoid", str)
    with pytest.warns(llamalab.LlamalabWarning, match="runs on the CPU"):
        model = llamalab.load(path)
    assert model.backend == "numba" and "1 kB free" in model.placement().why_not_gpu


def test_deleting_a_model_needs_no_garbage_collector(tmp_path):
    model, _ = pair(tmp_path, "ragged", dim=8)
    gc.disable()
    try:
        model.generate([1], max_tokens=1, temperature=0)
        arrays = [model._placed.token_embd.bytes, model._backend.programs[1, False].logits.base]
        alive = [*map(weakref.ref, arrays)]
        del model, arrays
        assert [array() for array in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "sampler",
    [Sampler(0), Sampler(1.5, min_p=0.2), Sampler(0.9, top_k=60, top_p=0.6)],
    ids=["greedy", "min-p", "cuts"],
)
def test_sampling_follows_the_hosts_rules(sampler):
    backend = create("cuda")
    logits = np.random.default_rng(2).normal(-2, 1, (1, 1100)).astype(np.float32).round(1)  # with many ties
    logits[0, [1050, 1070]], logits[0, :9] = logits.max() + 0.5, -np.inf
    token, probability = backend.pick(backend.from_numpy(logits), sampler, 0.83)
    assert (token, probability) == pytest.approx(sampler.pick(logits[0], 0.83), rel=1e-5)


@pytest.mark.parametrize("broken", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_broken_logits_are_refused(broken):
    backend = create("cuda")
    with refused("NaN or infinity"):
        backend.pick(backend.from_numpy(np.float32([broken])), Sampler(0), 0.5)


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("step", ["thread per row", "warp per row", "16-byte loads"])
def test_the_ladder(step):
    from numba import cuda

    from llamalab.backends.cuda import ladder

    random = np.random.default_rng(3)
    matrix, x = random.normal(size=(5, 264)).astype(np.float16), random.normal(size=264).astype(np.float32)
    out = ladder.multiply(ladder.STEPS[step], cuda.to_device(matrix.view(np.uint16)), cuda.to_device(x))
    assert distance(out.copy_to_host(), matrix.astype(np.float64) @ x) < 1e-6
    with refused("viewed as uint16"):
        ladder.multiply(ladder.STEPS[step], matrix, x)


def test_a_cut_is_chosen_over_more_than_one_batch_of_slices():
    from llamalab.backends.cuda.compiler import Launch
    from llamalab.backends.cuda.kernels import sampling
    from llamalab.backends.cuda.memory import DeviceArray, gpu

    slices = 126  # as for Llama 3's vocabulary
    by_digit = np.random.default_rng(4).integers(5, size=(slices, 256))
    kept = by_digit[:, ::-1].cumsum(axis=1)[:, ::-1].astype(np.float32)
    state, ranks = DeviceArray.of(np.zeros(5, np.float32)), DeviceArray.of(np.zeros(2, np.int64))
    args = DeviceArray.of(kept), slices, sampling.TOP_K, 24, (1.0, 30_000.0, 1.0, 0.0), state, ranks
    gpu().launch(Launch(sampling.choose_cut, (1,), (sampling.THREADS,), args))
    assert ranks.to_numpy()[sampling.GUESS] >> 24 == np.flatnonzero(kept.sum(axis=0) >= 30_000).max()
