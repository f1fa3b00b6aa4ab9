"""`with_edits` and `with_weights`, and what twins may share."""

import numpy as np
import pytest

import llamalab
from tests.support import altered, distance, expected, refused, tiny, token_by_token

IDS, LOGITS = expected()
STEER = {"blk.0.out": lambda x: x + np.linspace(-2, 2, 64)}
DOWN = np.random.default_rng(0).standard_normal((64, 96)).astype(np.float16)


def test_edits_apply_in_every_pass(backend):
    model = tiny(backend=backend)
    model.logits(IDS)  # a recording, which the twin must not replay
    twin, wanted = model.with_edits(STEER), tiny().trace(IDS, edits=STEER)["logits"]
    assert distance(wanted, LOGITS) > 0.1
    for logits in (twin.logits(IDS), token_by_token(twin, IDS), twin.trace(IDS)["logits"]):
        assert distance(logits, wanted) < 1e-4
    reply = twin.generate(IDS[:9], temperature=0, max_tokens=5).ids
    assert reply == twin.logits([*IDS[:9], *reply[:-1]])[8:].argmax(axis=1).tolist()
    undone = twin.with_edits({"blk.0.out": lambda x: x - np.linspace(-2, 2, 64)})
    assert distance(undone.logits(IDS), LOGITS) < 1e-4 > distance(model.logits(IDS), LOGITS)


def test_an_edit_sees_each_prompt_whole_and_on_its_own(backend):
    seen = []
    edits = dict.fromkeys(("blk.1.out", "blk.1.attn_weights"), lambda x: seen.append(x.shape) or x - x.mean())
    twin, ids = tiny(backend=backend, context=600).with_edits(edits), np.arange(600) % 320
    wanted = tiny(context=600).trace(ids, keep="logits", edits=edits)["logits"]
    assert distance(twin.logits(ids), wanted) < 1e-4
    assert twin.generate(ids[:599], temperature=0).ids == [twin.logits(ids[:599])[-1].argmax()]
    alone = np.array([twin.logits(ids[:n])[-1] for n in (3, 600, 7)])
    seen.clear()
    together = twin.next_logits([ids[:3], ids, ids[:7]], [twin.new_cache() for _ in range(3)])
    assert distance(together, alone) < 1e-4
    assert seen == [(4, 3, 3), (4, 600, 600), (3, 64), (600, 64), (4, 7, 7), (7, 64)]


def test_other_weights_give_what_a_file_with_them_gives(tmp_path, backend):
    bias, norm = np.ones(64, np.float32), np.linspace(0, 2, 64, dtype=np.float32)
    changes = {"blk.1.ffn_down.weight": DOWN.copy(), "blk.0.attn_q.bias": bias, "output_norm.weight": norm}
    wanted = llamalab.load(altered(tmp_path, tensors=changes), backend="numpy").logits(IDS)
    model = tiny(backend=backend)
    token_by_token(model, IDS[:2]), model.logits(IDS)
    twin = model
    for name, array in changes.items():
        twin = twin.with_weights({name: array})
    changes["blk.1.ffn_down.weight"][:] = 0  # the twin has its own copy
    assert distance(twin.logits(IDS), wanted) < 1e-4 > distance(token_by_token(twin, IDS), wanted)
    assert distance(model.logits(IDS), LOGITS) < 1e-4 < 0.1 < distance(wanted, LOGITS)
    assert twin.weights.blocks[0].ffn_down.weight is model.weights.blocks[0].ffn_down.weight
    np.testing.assert_array_equal(twin.weights.blocks[1].ffn_down.weight.to_float32(), DOWN)


def test_tied_and_stacked_weights():
    model, (ids, logits) = tiny("smollm3"), expected("smollm3")
    table = model.weights.token_embd.to_float32()
    assert distance(model.with_weights({"output.weight": 2 * table}).logits(ids), 2 * logits) < 1e-4
    both = model.with_weights({"token_embd.weight": 2 * table}).weights
    assert both.output.weight is both.token_embd
    phi = tiny("phi3")
    stack = phi.file.tensors["blk.0.attn_qkv.weight"].to_float32()
    stack[-32:] = 0
    by_part = phi.with_weights({"blk.0.attn_v.weight": np.zeros((32, 64))}).logits(IDS)
    np.testing.assert_allclose(phi.with_weights({"blk.0.attn_qkv.weight": stack}).logits(IDS), by_part, 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.with_edits({"blk.0.out": lambda x, positions: x + np.linspace(-2, 2, 64)}),
        lambda m: m.with_weights({"blk.0.ffn_down.weight": DOWN}),
        lambda m: m.with_ops(rope=lambda x, cos, sin, pairing: x),
    ],
)
def test_generate_reuses_only_its_own_prefix(backend, make):
    model, settings = tiny(backend=backend), dict(temperature=0, max_tokens=6)
    twin, cache = make(model), model.new_cache()
    for writer, reader in ((twin, model), (model, twin)):
        cache.truncate(0)
        reader.logits(IDS[:3], cache=cache)
        writer.logits(IDS[3:20], cache=cache)
        result = reader.generate(IDS[:22], cache=cache, **settings)
        assert (result.cached_tokens, result.ids) == (3, reader.generate(IDS[:22], **settings).ids)
        assert reader.generate(IDS[:22], cache=cache, **settings).cached_tokens == 21


def test_a_trace_with_edits_writes_as_a_twin():
    model = tiny()
    model.trace(IDS[:3], cache=(cache := model.new_cache()))
    model.trace(IDS[3:9], edits=STEER, cache=cache)
    assert model.generate(IDS[:12], max_tokens=1, cache=cache).cached_tokens == 3


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: m.with_edits({"blk.9.out": abs}), r"'blk\.9\.out'.*blk\.0\.out"),
        (lambda m: m.with_edits([abs]), "dict from patterns"),
        (lambda m: m.with_edits({"embed": np.ravel}).generate("Hi"), "edit of embed"),
        (lambda m: m.with_weights({"blk.1.ffn_down": DOWN}), r"no weight.*blk\.0\.ffn_down\.weight"),
        (lambda m: m.with_weights({"blk.1.ffn_down.weight": DOWN.T}), r"\(96, 64\).*\(64, 96\)"),
        (lambda m: m.with_weights({"blk.1.ffn_down.weight": "zeros"}), "NumPy array"),
        (lambda m: m.with_weights(DOWN), "takes a dict"),
        (lambda m: setattr(m, "weights", m.weights), "with_weights"),
        (lambda m: setattr(m.weights, "output_norm", DOWN), "with_weights"),
        (lambda m: setattr(m.weights.blocks[0], "attn_q", DOWN), "with_weights"),
        (lambda m: setattr(m.weights.blocks[0].ffn_down, "weight", DOWN), "with_weights"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with refused(message):
        attempt(tiny())
