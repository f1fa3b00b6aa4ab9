"""Whole models on a real GPU, against NumPy and transformers."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import llamalab
from llamalab.backends import create, reference
from llamalab.backends.adjustments import Adjustment, token_set
from llamalab.backends.contract import Step
from llamalab.backends.layout import Layout, Span, keys_and_values, recurrent_state
from llamalab.backends.sampling import Sampler
from llamalab.backends.stepping import step_through
from llamalab.files.blocks import DECODERS
from llamalab.measure import SHAPES, Shape, compare_models, random_model
from llamalab.measure.random_models import with_random_adapter
from llamalab.model.model import engine_of
from tests.adapters import ADAPTERS, Lora
from tests.backends.examples import InCache, normal, outcome
from tests.backends.graphs import check_graph
from tests.model.random_edits import check_random_edits
from tests.support import (
    DEFAULT,
    EVERY_MODEL,
    distance,
    expected,
    never_stop,
    public,
    python,
    ragged_batch,
    random_matrix,
    tiny,
    token_by_token,
)

pytestmark = pytest.mark.gpu
EXACT, ROUNDED = 1e-4, 5e-3  # in float32 throughout; with float16 tensor cores, or a float16 cache


def float16_matmul(x, weight):
    return x.astype(np.float16).astype(np.float32) @ weight.astype(np.float16).astype(np.float32).T


def with_fixed_routing(model, numpy_model, ids):
    """A rounding can tip a router's near tie, so a mixture's products are compared on NumPy's choices."""
    if not model.config.experts:
        return model
    choices = numpy_model.trace(ids, keep="*.router_choice")
    return model.with_edits(
        {name: lambda _, positions, name=name: choices[name][positions] for name in choices}
    )


def compare(model, numpy_model, ids, exact=EXACT):
    """One token at a time, a few at a time, and all at once."""
    wanted, cache, fixed = (
        numpy_model.logits(ids),
        model.new_cache(),
        with_fixed_routing(model, numpy_model, ids),
    )
    few = np.vstack([fixed.logits(part, cache=cache) for part in np.array_split(ids, -(-len(ids) // 37))])
    distances = [distance(ours, wanted) for ours in (token_by_token(model, ids), few, fixed.logits(ids))]
    print("distances:", *(f"{d:.1e}" for d in distances))
    assert distances[0] < exact and max(distances) < ROUNDED


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_every_tiny_model(name):
    model, (ids, logits) = tiny(name, backend="cuda"), expected(name)
    assert distance(token_by_token(model, ids), logits) < EXACT
    assert distance(model.trace(ids, keep="logits")["logits"], logits) < EXACT
    cache, fixed = model.new_cache(), with_fixed_routing(model, tiny(name), ids)
    assert distance(fixed.logits(ids, cache=cache), logits) < ROUNDED
    cache.truncate(20)
    assert distance(fixed.logits(ids[20:], cache=cache), logits[20:]) < ROUNDED
    batched, rows = ragged_batch(fixed, ids)
    assert distance(batched, logits[rows]) < ROUNDED
    compare(model, tiny(name), np.resize(ids, 150))
    model.logits(ids)
    plain = [
        program for (stops, *_), program in engine_of(model).runner.programs.kept.items() if not any(stops)
    ]
    assert len(plain) >= 2 and all(len(program.segments) == 1 for program in plain), (
        "a pass was not one graph"
    )


@pytest.mark.parametrize("cache_type", ["f32", "f16"])
@pytest.mark.parametrize("head_size", [48, 64, 96, 128])
def test_flash_attention_over_many_tiles_of_keys(head_size, cache_type):
    """Each size is compiled on its own, and 400 and 900 rows take blocks of four and of eight warps."""
    layout, results = Layout([keys_and_values(2, head_size, f"f{int(cache_type[1:]) // 8}")], 1300), []

    def forward(ops, inputs, cache, hooks):
        keys, values = (ops.append(store, inputs[name]) for store, name in zip(cache[0], "kv", strict=True))
        return ops.attention_mix(ops.softmax(ops.attention_scores(inputs["q"], keys, 0.2)), values)

    for backend in (create("cuda"), create("numpy")):
        run, random = backend.runner(forward, layout), np.random.default_rng(0)
        span = Span(backend.new_storage(layout.nbytes(1300)), 1300, 0, 0)
        for tokens in (400, 900):
            sizes = dict(q=8, k=2, v=2)
            inputs = {
                name: random.standard_normal((tokens, n, head_size), np.float32) for name, n in sizes.items()
            }
            step = Step(inputs, (span := span._replace(start=span.seen, tokens=tokens),))
            results.append(run(step).to_numpy() if run else step_through(backend, forward, layout, step))
    assert distance(np.vstack(results[:2]), np.vstack(results[2:])) < 2e-3


@pytest.mark.parametrize("size", [6, 40, 128, 256, 260])
def test_the_delta_rule_over_whole_and_partial_tiles_of_tokens(size):
    random = np.random.default_rng(0)
    for tokens in (1, 2, 16, 37):
        q, k = random.standard_normal((2, tokens, 2, size), np.float32) / np.float32(size**0.5)
        decay, beta = random.random((2, tokens, 4), np.float32)
        state = InCache(recurrent_state((5,), (4, size, size)), 2)
        example = q, k, normal(tokens, 4, size), decay, beta, state
        ours, theirs = (outcome(create(name), "delta_rule", example) for name in ("cuda", "numpy"))
        assert max(map(distance, ours, theirs)) < 1e-5


@pytest.mark.filterwarnings("ignore:.*draft tensors")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_agrees_with_peft(tmp_path, name):
    lora = Lora(name, tmp_path)
    twin = lora.base("cuda").with_adapter(lora.save())
    assert distance(token_by_token(twin, lora.ids)[19::20], lora.logits) < EXACT
    assert distance(twin.trace(lora.ids, keep="logits")["logits"][19::20], lora.logits) < EXACT
    # Rounding errors grow with a random model's depth, so the bound is what the same rounding gives in NumPy.
    rounding = llamalab.load(twin.file.path, backend="numpy", context=256).with_adapter(lora.folder)
    assert lora.error(twin) < 3 * lora.error(rounding.with_ops(matmul=float16_matmul))


def test_an_adapter_on_a_quantised_base(tmp_path):
    lora = Lora("rslora-by-layer", tmp_path)
    path = lora.base().save(tmp_path / "q4.gguf", dtype="q4_0")
    twins = (llamalab.load(path, backend=name).with_adapter(lora.save()) for name in ("cuda", "numpy"))
    compare(*twins, lora.ids)


@pytest.mark.parametrize(("dtype", "rank"), [("q4_k_m", 16), ("f16", 7), ("q8_0", 64), ("q4_0", 80)])
def test_an_adapter_in_each_matrix_kernel(tmp_path, dtype, rank):
    shape = replace(SHAPES["llama-3.2-1b"], blocks=1, vocabulary=512)
    path = random_model(shape, tmp_path / "base.gguf", dtype)
    models = [llamalab.load(path, backend=name, context=300) for name in ("cuda", "numpy")]
    model, reference = (with_random_adapter(each, rank) for each in models)
    for tokens in (1, 3, 12, 30, 40, 300):
        ids = np.arange(tokens)
        assert distance(model.logits(ids), reference.logits(ids)) < (EXACT if tokens == 1 else ROUNDED)


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen35"])
def test_a_float16_cache(name):
    model, (ids, logits) = tiny(name, backend="cuda", cache_type="f16"), expected(name)
    compare(model, tiny(name), np.resize(ids, 150), ROUNDED)
    batched, rows = ragged_batch(model, ids)
    assert distance(batched, logits[rows]) < ROUNDED


@pytest.mark.parametrize("name", ["llama2", "qwen3moe", "qwen35"])
@pytest.mark.parametrize("sequences", [20, 70])
def test_many_sequences_of_many_lengths(name, sequences):
    random, results = np.random.default_rng(0), []
    rounds = [
        [random.integers(300, size=random.integers(1, most)) for _ in range(sequences)] for most in (40, 2, 3)
    ]
    for model in (tiny(name, backend="cuda"), tiny(name)):
        caches = [model.new_cache(45 + index) for index in range(sequences)]
        results.append(np.vstack([model.next_logits(lists, caches) for lists in rounds]))
    assert distance(*results) < ROUNDED


def test_each_reply_of_a_batch_has_its_own_tokens_and_draws():
    model, prompts = tiny(backend="cuda"), [[5 + index] * (1 + 3 * index) for index in range(12)]
    for index, reply in enumerate(model.generate_many(prompts, batch=5, max_tokens=8, top_k=5, seed=3)):
        logits = tiny().logits(prompts[index] + reply.ids)[len(prompts[index]) - 1 :]
        for token, row, draw in zip(
            reply.ids, logits, np.random.default_rng(3 + index).random(8), strict=False
        ):
            # The logits are rounded, so a draw near a boundary may land on either side.
            near = np.clip([draw - 0.01, draw, draw + 0.01], 0, 0.9999)
            assert token in [Sampler(0.7, top_k=5).pick(row, one)[0] for one in near]


@pytest.mark.parametrize("first", range(0, 48, 4))
def test_random_graphs_replay_as_they_step(first):
    for seed in range(first, first + 4):
        check_graph(create("cuda"), seed, [(1,)] * 5, EXACT)
        check_graph(create("cuda"), seed, [(3, 0, 0), (1, 18, 2), (1, 1, 1), (70, 0, 1), (0, 1, 0)], ROUNDED)


@pytest.mark.parametrize("kind", DECODERS)
def test_each_type_in_each_matrix_kernel(kind):
    backend, (tensor, values) = create("cuda"), random_matrix(kind, 37, 2304)
    matrix = backend.place(tensor)
    run = backend.runner(lambda ops, inputs, *_: ops.matmul(inputs["x"], matrix), Layout([], 200))
    for tokens in (1, 2, 9, 16, 17, 32, 50, 200):
        x, span = normal(tokens, 2304), Span(backend.new_storage(16), 200, 0, tokens)
        assert distance(run(Step({"x": x}, (span,))).to_numpy(), x @ values.T) < (
            1e-5 if tokens == 1 else 1e-3
        )


@pytest.mark.parametrize("height", [1000, 2047, 4001, 8200])
def test_each_size_of_tile(height):
    backend, (tensor, values) = create("cuda"), random_matrix("Q4_K", height, 768)
    matrix = backend.place(tensor)
    run = backend.runner(lambda ops, inputs, *_: ops.matmul(inputs["x"], matrix), Layout([], 300))
    for tokens in (17, 33, 65, 200, 300):
        x, span = normal(tokens, 768), Span(backend.new_storage(16), 300, 0, tokens)
        assert distance(run(Step({"x": x}, (span,))).to_numpy(), x @ values.T) < 1e-3


def test_a_trace_is_exact_in_each_size_of_tile(tmp_path):
    shape = replace(SHAPES["llama-3.2-1b"], blocks=1, vocabulary=512)
    path = random_model(shape, tmp_path / "model.gguf", "q4_k_m")
    model, numpy_model = (llamalab.load(path, backend=name, context=600) for name in ("cuda", "numpy"))
    ids = np.random.default_rng(0).integers(512, size=600)
    wanted = numpy_model.logits(ids)
    for tokens in (20, 50, 100, 600):
        assert distance(model.trace(ids[:tokens], keep="logits")["logits"], wanted[:tokens]) < EXACT


@pytest.mark.parametrize("cache_type", ["f32", "f16"])
@pytest.mark.parametrize(
    ("name", "kind", "blocks"),
    [("gemma-3-270m", "bf16", 6), ("qwen3.5-0.8b", "q8_0", 4), ("granite-3-1b-a400m", "q4_0", 2)],
)
def test_real_shapes(tmp_path, name, kind, blocks, cache_type):
    """Heads of 256, a window that the text outgrows, 32 experts, and states of 128 x 128."""
    shape = replace(SHAPES[name], blocks=blocks, vocabulary=1001)
    if experts := shape.own_keys.get(
        "expert_count"
    ):  # with all in use, no rounding can change the router's choice
        shape = replace(shape, own_keys={**shape.own_keys, "expert_used_count": experts}, ffn_dim=96)
    path = random_model(shape, tmp_path / "model.gguf", kind)
    model = llamalab.load(path, backend="cuda", context=700, cache_type=cache_type)
    ids = np.random.default_rng(0).integers(1001, size=640)
    compare(
        model,
        llamalab.load(path, backend="numpy", context=700),
        ids,
        EXACT if cache_type == "f32" else ROUNDED,
    )


@pytest.mark.parametrize("tokens", [5, 30, 100, 400, 1500])
def test_a_mixture_with_its_routing_held_fixed(tmp_path, tokens):
    """A rounding can tip a router's near tie, so the products are compared on NumPy's choices."""
    experts = {"expert_count": 32, "expert_used_count": 4}
    shape = Shape(
        blocks=3, dim=512, heads=8, kv_heads=2, head_size=128, ffn_dim=256, vocabulary=1001, tied=False,
        architecture="qwen3moe", own_keys=experts,
    )  # fmt: skip
    path = random_model(shape, tmp_path / "model.gguf", "q4_k_m")
    model, numpy_model = (llamalab.load(path, backend=name, context=tokens) for name in ("cuda", "numpy"))
    ids, differing = np.random.default_rng(0).integers(1001, size=tokens), []
    wanted = numpy_model.trace(ids, keep=["*.router_choice", "logits"])

    def fixed(name, chosen):
        differing.append((np.sort(chosen) != np.sort(wanted[name])).any(axis=1))
        return wanted[name]

    twin = model.with_edits({name: partial(fixed, name) for name in wanted if name != "logits"})
    assert distance(twin.logits(ids), wanted["logits"]) < ROUNDED
    print(f"A free router differs in {np.mean(differing):.2%} of {np.size(differing)} rows.")
    assert np.sum(differing) <= 1 + 0.03 * np.size(differing)
    assert distance(twin.trace(ids, keep="logits")["logits"], wanted["logits"]) < EXACT


def test_gemma_with_activations_beyond_float16():
    louder = {"blk.1.attn_norm.weight": 1e6, "blk.1.ffn_norm.weight": 1e4, "blk.0.post_ffw_norm.weight": 1e6}
    arrays = {
        name: tiny("gemma3").file.tensors[name].to_float32() * factor for name, factor in louder.items()
    }
    model, numpy_model = (tiny("gemma3", backend=name).with_weights(arrays) for name in ("cuda", "numpy"))
    ids = np.resize(expected("gemma3")[0], 150)
    trace = numpy_model.trace(ids)
    assert all(
        abs(trace[f"blk.1.{name}"]).max() > 65_504 for name in ("v", "attn_heads", "ffn_hidden", "out")
    )
    compare(model, numpy_model, ids)


def test_twins_take_turns_with_one_cache():
    name, replies = "blk.0.attn_v.weight", []
    for model in (tiny(backend="cuda"), tiny()):
        changed = model.with_weights({name: -model.file.tensors[name].to_float32()})
        edited, cache = model.with_edits({"blk.0.k": lambda k: -k}), model.new_cache()
        twins = model, changed, edited, model
        replies.append(
            [twin.generate([5, 6, 7], max_tokens=6, temperature=0, cache=cache).ids for twin in twins]
        )
    assert replies[0] == replies[1] and len({*map(tuple, replies[0])}) == 3


@pytest.mark.parametrize("name", ["llama2", "gemma3", "qwen3moe", "qwen35"])
def test_random_edits_give_what_a_plain_run_gives(name):
    for seed in range(4):
        check_random_edits(name, "cuda", seed, ROUNDED)


def test_scoring_brings_no_logits_to_the_host():
    from llamalab.backends.cuda.memory import gpu

    ids, results = np.resize(expected()[0], 200), []
    for model in (tiny(), tiny(backend="cuda")):
        one, other = (model.with_weights({"output_norm.weight": np.full(64, x)}) for x in (1.0, 1.5))
        before = gpu().downloaded
        comparison = compare_models(one, other, ids, context=90)
        results.append([comparison.kl, *comparison.perplexities, *model.log_probs(ids)])
    assert gpu().downloaded - before < 50 * len(ids)
    assert distance(*np.array(results)) < ROUNDED and results[0][0] == pytest.approx(results[1][0], rel=0.01)
    assert compare_models(model, tiny(), ids).kl < 1e-3


def test_removing_slots():
    results = []
    for model in (tiny(backend="cuda"), tiny()):
        cache = model.new_cache(20)
        model.trace(range(5, 15), cache=cache)
        cache.remove(2, 6)
        results.append(model.logits([8], cache=cache))
    assert distance(*results) < EXACT


@pytest.mark.default_model
def test_the_default_model():
    """LLAMALAB_TEST_MODEL names another file, for a machine that cannot download."""
    path = os.environ.get("LLAMALAB_TEST_MODEL")
    model, numpy_model = (llamalab.load(path, backend=name) for name in ("cuda", "numpy"))
    compare(model, numpy_model, DEFAULT["passage"]["ids"][:200])


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_a_long_text_in_each_type(tmp_path, kind):
    """Several chunks, tiles, turns and spans, none of them full."""
    shape = Shape(
        blocks=2, dim=1184, heads=14, kv_heads=2, head_size=80, ffn_dim=2336, vocabulary=1001, tied=False
    )
    path = random_model(shape, tmp_path / "model.gguf", kind)
    model, numpy_model = (llamalab.load(path, backend=name, context=1200) for name in ("cuda", "numpy"))
    ids = np.random.default_rng(0).integers(1001, size=1100)
    compare(model, numpy_model, ids)


def test_the_known_story():
    model = llamalab.load(public("stories260K.gguf"))
    assert model.backend == "cuda"
    text = model.generate("Once upon a time", max_tokens=40, temperature=0).text
    assert text.startswith(", there was a little girl named Lily. She loved to play outside in the park.")


def test_f16_and_its_expansion_agree_to_the_bit(tmp_path):
    shape = Shape(
        blocks=2, dim=2048, heads=8, kv_heads=2, head_size=64, ffn_dim=512, vocabulary=500, tied=False
    )
    path = random_model(shape, tmp_path / "model.gguf", "f16")
    native, expanded = (llamalab.load(path, backend="cuda", weights=how) for how in ("native", "f32"))
    assert (native.weights.type, expanded.weights.type) == ("F16", "F32")
    assert native.generate([1, 2, 3], temperature=0).ids == expanded.generate([1, 2, 3], temperature=0).ids
    np.testing.assert_array_equal(token_by_token(native, range(9)), token_by_token(expanded, range(9)))


@pytest.mark.parametrize("op", ["embed", "rmsnorm", "matmul", "rope", "attention_scores", "attention_mix"])
def test_one_operation_on_the_host(op):
    own = {"embed": lambda table, ids: table[ids], "matmul": lambda x, weight: x @ weight.T}
    model = tiny("qwen3", backend="cuda").with_ops(**{op: own.get(op, getattr(reference, op))})
    ids, logits = expected("qwen3")
    assert distance(token_by_token(model, ids), logits) < EXACT
    assert distance(model.trace(ids, keep="logits")["logits"], logits) < EXACT
    assert distance(model.logits(ids), logits) < ROUNDED  # a twin has its model's precision
    assert (
        model.generate(ids[:5], max_tokens=5, seed=1).ids
        == tiny("qwen3").generate(ids[:5], max_tokens=5, seed=1).ids
    )


def test_positions_edits_and_copied_caches():
    results = []
    for model in (tiny(backend="cuda"), tiny()):
        cache = model.new_cache()
        model.trace([5, 6, 7], cache=cache, positions=[0, 9, 70_000], edits={"blk.0.k": lambda k: -k})
        twin = cache.copy()
        cache.truncate(1)
        results.append(np.vstack([model.logits([8], cache=c) for c in (cache, twin, cache, twin)]))
    assert distance(*results) < EXACT


def test_queued_uploads_keep_their_values_when_their_source_changes():
    """The card is kept busy, and the uploads fill the staging buffer several times over."""
    from llamalab.backends.cuda.memory import DeviceArray, gpu

    busy, targets = DeviceArray((2**28,)), DeviceArray((100, 100_001))
    source = np.empty((1, 100_001), np.float32)
    for row in range(100):
        gpu().clear(busy.address, busy.nbytes)
        source[:] = row
        targets[row : row + 1].assign(source)
    assert (targets.to_numpy() == np.arange(100)[:, None]).all()


def test_threads_share_a_model():
    model = tiny(backend="cuda")

    def reply(seed):
        return model.generate([seed, 7], max_tokens=100, top_p=0.9, seed=seed).ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(12))) == list(map(reply, range(12)))


@pytest.mark.parametrize("spread", [1, 6])
@pytest.mark.parametrize(
    "sampler",
    [
        Sampler(0), Sampler(1e-40), Sampler(0.7), Sampler(top_k=1), Sampler(top_k=40), Sampler(top_k=10**9),
        Sampler(0.8, top_p=0.9), Sampler(top_p=1e-9), Sampler(min_p=1), Sampler(2, 5000, 0.7, 0.05),
    ],
    ids=str,
)  # fmt: skip
def test_sampling_a_large_vocabulary(sampler, spread):
    backend, random = create("cuda"), np.random.default_rng(0)
    logits = random.normal(0, spread, (1, 128_256)).astype(np.float32)
    odds = sampler.odds(logits[0]).astype(np.float64)
    ends, plain = np.cumsum(odds) / odds.sum(), reference.softmax(logits[0].astype(np.float64))
    draws = [0, 1 - 2**-53, *random.random(50)]
    rows = backend.from_numpy(np.vstack([logits] * len(draws)))
    for draw, (token, probability) in zip(draws, backend.pick(rows, sampler, draws), strict=True):
        # The sums are float32, so a draw within rounding of a boundary may land on either side.
        assert odds[token] > 0 and ends[token] - odds[token] / odds.sum() - 2e-5 < draw < ends[token] + 2e-5
        assert probability == pytest.approx(plain[token], rel=1e-4)


@pytest.mark.parametrize("sampler", [Sampler(0), Sampler(0.8, top_p=0.9)], ids=str)
def test_penalties_and_masks_over_a_large_vocabulary(sampler):
    backend, random, size = create("cuda"), np.random.default_rng(0), 50_257
    logits, draws = random.normal(0, 3, (20, size)).astype(np.float32), random.random(20)
    seen = [np.argsort(row)[-500:] for row in logits]
    allowed = [random.integers(size, size=2 + 1000 * index) for index in range(20)]
    adjustments = [
        Adjustment(1.4, token_set(size, one), token_set(size, other))
        for one, other in zip(seen, allowed, strict=True)
    ]
    picks = backend.pick(backend.from_numpy(logits), sampler, draws, adjustments)
    for index, (token, probability) in enumerate(picks):
        row = np.full(size, -np.inf, np.float32)
        row[allowed[index]] = logits[index, allowed[index]]
        row[seen[index]] /= np.float32(1.4)  # the best logits are all positive
        assert token in [sampler.pick(row, draws[index] + nudge)[0] for nudge in (-2e-5, 0, 2e-5)]
        assert probability == pytest.approx(reference.softmax(logits[index])[token], rel=1e-4)


def test_only_a_processor_brings_the_logits_to_the_host_and_in_one_copy(monkeypatch):
    from llamalab.backends.cuda.memory import gpu

    model, sizes, download = tiny(backend="cuda"), [], gpu().download
    monkeypatch.setattr(gpu(), "download", lambda array, at: (sizes.append(array.size), download(array, at)))
    prompts, settings = [[5], [6, 7], [8], [9]], dict(top_p=0.9, repetition_penalty=1.3, seed=0)
    for result in model.generate_many(prompts, json_schema={"enum": ["cat", "dog"]}, **settings):
        assert result.text in ('"cat"', '"dog"')
    assert max(sizes) == 4 * 2  # each row's token and its probability
    model.generate_many(prompts, max_tokens=3, logits_processor=never_stop, **settings)
    assert [size for size in sizes if size > 4 * 2] == [4 * 320] * 3


@pytest.mark.parametrize("processor", [None, never_stop])
def test_a_penalised_reply_is_the_hosts(processor):
    settings = dict(temperature=0, max_tokens=12, repetition_penalty=1.5, logits_processor=processor)
    ours, wanted = (list(tiny(backend=name).stream([5], **settings)) for name in ("cuda", "numpy"))
    assert [token.id for token in ours] == [token.id for token in wanted]
    np.testing.assert_allclose([t.probability for t in ours], [t.probability for t in wanted], rtol=1e-2)


@pytest.mark.parametrize("name", ["llama2", "qwen35"])
def test_a_shared_prefix_is_copied_on_the_card(name):
    from llamalab.backends.cuda.memory import gpu

    model, shared = tiny(name, backend="cuda"), np.random.default_rng(0).integers(5, 300, 150).tolist()
    prompts, before = [shared + [5 + index] * (1 + index) for index in range(6)], gpu().downloaded
    results = model.generate_many(prompts, temperature=0, max_tokens=3)
    assert gpu().downloaded - before <= 6 * 3 * 8
    assert [result.cached_tokens for result in results] == [0] + [150] * 5
    for prompt, result in zip(prompts, results, strict=True):
        logits = tiny(name).logits(prompt + result.ids)[len(prompt) - 1 :]
        for token, row in zip(result.ids, logits, strict=False):
            assert row[token] > row.max() - 0.05  # the card rounds, so a near tie may go either way


def test_a_recurrent_state_goes_back_to_a_snapshot_on_the_card():
    model, (ids, logits) = tiny("qwen35", backend="cuda"), expected("qwen35")
    cache = model.new_cache()
    model.generate(ids[:30], max_tokens=20, cache=cache, logits_processor=never_stop)
    assert model.generate(ids[:33], max_tokens=1, cache=cache).cached_tokens >= 30
    assert distance(model.logits(ids[33:], cache=cache), logits[33:]) < ROUNDED


def test_deleting_a_model_frees_its_memory(tmp_path, monkeypatch):
    from llamalab.backends.cuda import device

    live, call = set(), device.call

    def watched(function, *args):
        result = call(function, *args)
        if function is device.driver.cuMemAlloc:
            live.add(int(result))
        elif function is device.driver.cuMemFree:
            live.discard(args[0])
        return result

    monkeypatch.setattr(device, "call", watched)
    model = tiny(backend="cuda")
    model.generate("Hello", max_tokens=3), model.logits([1, 2]), model.trace([1, 2])
    assert len(live) > 20
    del model
    assert not live


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)], ids=str)
def test_the_code_for_older_cards(capability):
    """A newer card can run it, and so check the instructions and the tiles that differ."""
    program = (
        "from llamalab.backends.cuda import memory, ptx; from tests.support import *;"
        "from tests.backends.cuda.test_on_gpu import test_each_size_of_tile;"
        f"memory.gpu(); ptx.target = {capability}; test_each_size_of_tile(8200);"
        "model = tiny('qwen2', backend='cuda'); ids, logits = expected('qwen2');"
        "long = model.logits([*ids, *ids])[: len(ids)];"
        "print(*(distance(ours, logits) for ours in (token_by_token(model, ids), model.logits(ids), long)))"
    )
    run = python("-c", program)
    assert run.returncode == 0, run.stderr
    stepwise, *together = map(float, run.stdout.split())
    assert stepwise < EXACT and max(together) < ROUNDED


def test_a_card_with_little_memory_reads_a_prompt_in_smaller_chunks(tmp_path, monkeypatch):
    from llamalab.backends.cuda.memory import gpu

    shape = Shape(
        blocks=1, dim=256, heads=4, kv_heads=2, head_size=64, ffn_dim=256, vocabulary=1001, tied=True
    )
    path = random_model(shape, tmp_path / "model.gguf", "q8_0")
    monkeypatch.setattr(gpu(), "free_and_total", lambda: (2 * 10**9, 4 * 10**9))
    model, numpy_model = (llamalab.load(path, backend=name, context=1100) for name in ("cuda", "numpy"))
    ids = np.random.default_rng(0).integers(1001, size=1100)
    assert engine_of(model).backend.chunk == 512
    assert distance(model.logits(ids), numpy_model.logits(ids)) < ROUNDED
