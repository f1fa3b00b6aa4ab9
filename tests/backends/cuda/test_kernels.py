"""The real kernels against NumPy, on micro models. Without a GPU, test_without_gpu.py has them simulated."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llamalab
from llamalab.backends import create
from llamalab.backends.adjustments import Adjustment, token_set
from llamalab.backends.contract import Step
from llamalab.backends.cuda.availability import is_simulated
from llamalab.backends.layout import Layout, Span, Stored
from llamalab.backends.operations import OPERATIONS
from llamalab.backends.sampling import Sampler
from llamalab.files.blocks import DECODERS
from llamalab.measure.random_models import with_random_adapter
from llamalab.model.model import engine_of
from tests.backends.cuda.micro import MODELS, micro_model
from tests.backends.examples import check_operation, normal
from tests.backends.graphs import check_graph, operations_in
from tests.support import distance, random_matrix, refused

pytestmark = pytest.mark.gpu(simulator=True)
IDS = np.random.default_rng(1).integers(11, size=40).tolist()


def pair(folder, name, cache_type="f32", **changes):
    path = micro_model(folder / "micro.gguf", **MODELS[name] | changes)
    return [llamalab.load(path, backend=backend, cache_type=cache_type) for backend in ("cuda", "numpy")]


def stores(cache, tokens):
    return [Stored(store, cache._span(0, tokens)) for store in cache._layout.stores(per_slot=True)]


def contents(cache):
    return np.array([cache._backend.read(stored) for stored in stores(cache, len(cache))])


def filled_caches(model, reference, tokens, context=40):
    """NumPy computes the earlier tokens for both, which spares the simulator. The later slots hold NaN."""
    ours, theirs = model.new_cache(context), reference.new_cache(context)
    reference.logits(IDS[:tokens], cache=theirs)
    for stored, values in zip(stores(ours, context), contents(theirs), strict=True):
        ours._backend.write(
            stored, np.pad(values, ((0, context - tokens), (0, 0), (0, 0)), constant_values=np.nan)
        )
    ours._entries = theirs._entries.copy()
    return ours, theirs


@pytest.fixture(params=["few rows", "many rows", "many rows on Hopper"])
def either_path(request, monkeypatch):
    """The kernels for many rows are tried on a few, which is all that the simulator can bear."""
    from llamalab.backends.cuda import tuning
    from llamalab.backends.cuda.kernels import skinny

    if request.param == "few rows":
        return
    by_warpgroup = request.param.endswith("Hopper")
    if by_warpgroup and not is_simulated() and not tuning.has_warpgroups():
        pytest.skip("needs an H100")
    warps = 4 if by_warpgroup else 1
    monkeypatch.setattr(skinny, "TOKENS", 1)
    monkeypatch.setattr(tuning, "FEW_ROWS", 1)
    monkeypatch.setattr(tuning, "is_skinny", lambda *_: False)
    monkeypatch.setattr(
        tuning, "flash_tile", lambda shape, _: tuning.FlashTile(shape, warps, 16, 255, by_warpgroup)
    )
    tile = tuning.Tile(16, 4, 1, 2, 255, by_warpgroup=by_warpgroup, fetches_early=by_warpgroup)
    monkeypatch.setattr(tuning, "matmul_tile", lambda _, __, parts, **___: tile._replace(parts=parts))


@pytest.mark.parametrize("op", OPERATIONS)
def test_each_operation(op):
    check_operation(create("cuda"), op)


@pytest.mark.parametrize("kind", DECODERS)
def test_each_type_stays_as_it_is(kind):
    backend, (tensor, values) = create("cuda"), random_matrix(kind, 8, 512)
    matrix, x = backend.place(tensor), normal(1, 512)
    assert backend.describe(matrix)[0] == kind and backend.describe(matrix)[1] <= 1.06 * tensor.nbytes
    rows = backend.ops.embed(matrix, backend.from_numpy(np.array([1]))).to_numpy()
    assert distance(rows, values[1:2]) < 1e-6
    assert distance(backend.ops.matmul(backend.from_numpy(x), matrix).to_numpy(), x @ values.T) < 1e-5


def test_a_k_quant_on_tensor_cores(either_path):
    backend, (tensor, values) = create("cuda"), random_matrix("Q5_K", 3, 256)
    matrix, x = backend.place(tensor), normal(2, 256)
    run = backend.runner(lambda ops, inputs, *_: ops.matmul(inputs["x"], matrix), Layout([], 2))
    step = Step({"x": x}, (Span(backend.new_storage(16), 2, 0, 2),))
    assert distance(run(step).to_numpy(), x @ values.T) < 1e-3


def test_a_skinny_product_with_more_than_eight_tokens():
    backend, (tensor, values) = create("cuda"), random_matrix("Q4_0", 3, 32)
    matrix, x = backend.place(tensor), normal(11, 32)
    run = backend.runner(lambda ops, inputs, *_: ops.matmul(inputs["x"], matrix), Layout([], 11))
    step = Step({"x": x}, (Span(backend.new_storage(16), 11, 0, 11),))
    assert distance(run(step).to_numpy(), x @ values.T) < 1e-3


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ragged", dict(cache_type="f16")),
        ("head-norms", dict(metadata={"attention.sliding_window": 19})),
        ("multipliers", {}),
        ("q8_0", dict(cache_type="f16")),
        ("q4_0", {}),
        ("multipliers", dict(dim=8, heads=1, head_size=64, cache_type="f16")),
        ("multipliers", dict(dim=8, heads=1, head_size=136, metadata={"rope.scaling.finetuned": False})),
    ],
)
def test_a_decode_step_deep_in_the_cache(tmp_path, name, changes):
    model, reference = pair(tmp_path, name, **changes)
    ours, theirs = filled_caches(model, reference, 37)
    step = dict(ids=[3], positions=[1000])
    assert distance(model.logits(**step, cache=ours), reference.logits(**step, cache=theirs)) < 1e-4
    assert distance(contents(ours), contents(theirs)) < 1e-4


def test_a_decode_step_with_an_adapter(tmp_path):
    model, reference = (with_random_adapter(each, 5) for each in pair(tmp_path, "ragged"))
    before = sum(place.nbytes for place in model.placement().tensors.values())
    assert distance(model.logits([3]), reference.logits([3])) < 1e-4
    assert sum(place.nbytes for place in model.placement().tensors.values()) > before  # the plain copies


@pytest.mark.parametrize("either_path", ["many rows"], indirect=True)
def test_a_prompt_with_an_adapter(tmp_path, either_path):
    model, reference = (with_random_adapter(each, 5) for each in pair(tmp_path, "ragged", dim=8))
    assert distance(model.logits([3, 4]), reference.logits([3, 4])) < 5e-3


def test_a_ragged_batch_with_a_window(tmp_path, either_path):
    model, reference = pair(tmp_path, "ragged", dim=8, metadata={"attention.sliding_window": 3})
    ours, theirs = zip(
        *(filled_caches(model, reference, *sizes) for sizes in [(4, 7), (17, 30)]), strict=True
    )
    lists = [[1, 2], [3]]
    assert distance(model.next_logits(lists, ours), reference.next_logits(lists, theirs)) < 5e-3
    assert all(distance(contents(a), contents(b)) < 5e-3 for a, b in zip(ours, theirs, strict=True))


def test_activations_beyond_float16(tmp_path, either_path):
    louder = {"attn_norm": 1e6, "ffn_norm": 1e4}
    model, reference = pair(tmp_path, "multipliers", dim=8, louder=louder)
    trace = reference.trace(IDS[:3])
    assert all(abs(trace[f"blk.0.{name}"]).max() > 65_504 for name in ("q", "k", "v", "ffn_hidden"))
    ours, _ = filled_caches(model, reference, 1)
    assert distance(model.logits(IDS[1:3], cache=ours), trace["logits"][1:]) < 5e-3


@pytest.mark.parametrize(("seed", "rope", "op"), [(3, "q", "expert_matmul"), (0, "k", "delta_rule")])
def test_a_batch_through_experts_or_a_deltanet_with_half_of_rope(seed, rope, op):
    assert op in operations_in(seed, rope=rope, oddness=0)
    check_graph(create("cuda"), seed, [(2, 1)], tolerance=5e-3, rope=rope, oddness=0)


def test_attention_that_cannot_be_fused_runs_between_two_graphs():
    assert "attention" not in operations_in(5)
    check_graph(create("cuda"), 5, [(1,), (1,)])
    check_graph(create("cuda"), 5, [(1, 1)], tolerance=5e-3)


def test_a_pass_that_mixes_rows_is_stepped_through():
    backend, x = create("cuda"), normal(2, 3)
    run = backend.runner(lambda ops, inputs, *_: ops.softmax(inputs["x"].reshape(1, -1)), Layout([], 2))
    result = run(Step({"x": x}, (Span(backend.new_storage(16), 2, 0, 2),)))
    assert distance(result.to_numpy(), np.exp(x).reshape(1, -1) / np.exp(x).sum()) < 1e-6


def test_edits_and_operations_in_a_padded_batch(tmp_path):
    """Three rows run in a program for four, and the user's functions must see only those three."""
    seen, results = [], []

    def halved(x, positions):
        seen.append(positions.tolist())
        return x / 2

    for model in pair(tmp_path, "ragged", dim=8):
        twin = model.with_edits({"blk.0.attn_scores": halved, "blk.0.mid": halved, "logits": halved})
        twin = twin.with_ops(swiglu=lambda gate, up: gate * up - up.mean())
        results.append(twin.next_logits([[1, 2], [3]], [model.new_cache(2), model.new_cache(2)]))
    assert distance(*results) < 5e-3
    assert seen == [[0, 1], [0], [0, 1], [0], [1], [0]] * 2


def test_scores_follow_the_formulas():
    backend, size = create("cuda"), 70 if is_simulated() else 128_256
    reference = np.random.default_rng(5).normal(0, 3, (4, size)).astype(np.float32)
    reference[1, [9, 50]], reference[2, :5] = 20, -np.inf
    other = reference + np.float32([[1e-4], [0.1], [3], [0]]) * normal(4, size)
    other[2, :3], other[3, 7] = 0, -np.inf
    log_p, log_q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in np.float64([reference, other]))
    with np.errstate(invalid="ignore"):
        wanted = np.sum(np.exp(log_p) * (log_p - log_q), axis=1, where=np.isfinite(log_p))
    on_card, targets = backend.from_numpy(reference), np.array([0, 50, 2, size - 1])
    scores = backend.score(on_card, targets)
    np.testing.assert_allclose(scores.log_probs, log_p[range(4), targets], rtol=1e-5, atol=1e-6)
    assert scores.best.tolist() == reference.argmax(axis=1).tolist()
    assert wanted[0] < 1e-7  # which is less than float32's rounding of one log-probability
    np.testing.assert_allclose(backend.kl_divergences(on_card, backend.from_numpy(other)), wanted, rtol=2e-2)
    np.testing.assert_allclose(
        backend.kl_divergences(on_card[1:3], backend.from_numpy(other[1:3])), wanted[1:3], rtol=1e-4
    )


def test_a_result_outlasts_another_threads_replay():
    backend = create("cuda")
    run = backend.runner(lambda ops, inputs, *_: ops.scale(inputs["x"], 2), Layout([], 1))
    first, second = (
        Step({"x": np.float32([[x]])}, (Span(backend.new_storage(16), 1, 0, 1),)) for x in (1, 5)
    )
    mine = run(first)
    with ThreadPoolExecutor(1) as elsewhere:
        theirs = elsewhere.submit(run, second).result()
    assert (backend.to_numpy(mine).item(), backend.to_numpy(theirs).item()) == (2, 10)


def test_a_reply_sends_what_the_placement_says(tmp_path):
    from llamalab.backends.cuda.memory import gpu

    model, reference = pair(tmp_path, "ragged", dim=8, metadata={"context_length": 4})
    stream = model.stream(IDS[:2], max_tokens=2, temperature=0)
    tokens, before = [next(stream)], (gpu().uploaded, gpu().downloaded)
    tokens += stream
    assert [token.id for token in tokens] == reference.generate(IDS[:2], max_tokens=2, temperature=0).ids
    placement = model.placement()
    crossed = gpu().uploaded - before[0], gpu().downloaded - before[1]
    # Cache, context, slot and id; cos and sin of two pairs. Back come the id and its probability.
    assert crossed == (placement.bytes_to_gpu, placement.bytes_from_gpu) == (4 * 8 + 2 * 2 * 4, 8)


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
        engine = engine_of(model)
        arrays = [engine.weights.token_embd.bytes, next(iter(engine.runner.programs.kept.values())).workspace]
        alive = [*map(weakref.ref, arrays)]
        del model, engine, arrays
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
    logits = np.random.default_rng(2).normal(-2, 1, (2, 1100)).astype(np.float32).round(1)  # with many ties
    logits[0, [1050, 1070]], logits[0, :9] = logits.max() + 0.5, -np.inf
    logits = (
        logits[:, -300:] if sampler.top_k and is_simulated() else logits
    )  # one slice, since cuts take long
    wanted = [sampler.pick(row, draw) for row, draw in zip(logits, [0.83, 0.2], strict=True)]
    np.testing.assert_allclose(
        backend.pick(backend.from_numpy(logits), sampler, [0.83, 0.2]), wanted, rtol=1e-5
    )


@pytest.mark.parametrize(("sampler", "is_masked"), [(Sampler(0), False), (Sampler(1.5), True)], ids=str)
def test_a_penalty_and_a_mask_are_applied_on_the_card(sampler, is_masked):
    from llamalab.backends.cuda.memory import gpu

    backend, size, draws = create("cuda"), 1101, [0.83, 0.2]
    logits = np.random.default_rng(2).normal([[-9], [2]], 1, (2, size)).astype(np.float32)
    best_first = np.argsort(-logits)
    seen = [token_set(size, row[:300]) for row in best_first]
    allowed = token_set(size, [*best_first[1, :3], *best_first[0, 100:], size - 1][::2])
    adjustments = [Adjustment(2.0, tokens, allowed if is_masked else None) for tokens in seen]
    on_card, before = backend.from_numpy(logits), gpu().downloaded
    picks = backend.pick(on_card, sampler, draws, adjustments)
    assert gpu().downloaded - before == 16
    np.testing.assert_allclose(picks, create("numpy").pick(logits, sampler, draws, adjustments), 1e-5)
    assert picks[0][0] not in best_first[0, :100]


def test_logits_from_the_host_can_be_picked_from_and_a_mask_cannot_hide_broken_ones():
    backend = create("cuda")
    assert backend.pick(np.float32([[0, 3, 3, -np.inf]]), Sampler(0), [0.5])[0][0] == 1
    for logits, allowed in (([0, np.nan], [0]), ([0, 1], [])):
        with refused("NaN or infinity"):
            mask = Adjustment(allowed=token_set(2, allowed))
            backend.pick(backend.from_numpy(np.float32([logits])), Sampler(0), [0.5], [mask])


@pytest.mark.parametrize("broken", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_broken_logits_are_refused(broken):
    backend = create("cuda")
    with refused("NaN or infinity"):
        backend.pick(backend.from_numpy(np.float32([broken])), Sampler(0), [0.5])
    with refused("NaN or infinity"):
        backend.score(backend.from_numpy(np.float32([broken])), np.array([0]))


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
    state, ranks = DeviceArray.of(np.zeros(3, np.float32)), DeviceArray.of(np.zeros(2, np.int64))
    args = (
        DeviceArray.of(by_digit.astype(np.float32)),
        slices,
        sampling.TOP_K,
        24,
        (1.0, 30_000.0, 1.0, 0.0),
        state,
        ranks,
    )
    gpu().launch(Launch(sampling.choose_cut, (1,), (sampling.THREADS,), args))
    assert ranks.to_numpy()[sampling.GUESS] >> 24 == np.flatnonzero(kept.sum(axis=0) >= 30_000).max()
