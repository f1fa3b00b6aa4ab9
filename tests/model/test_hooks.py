import numpy as np
import pytest

from llamalab.backends import reference
from llamalab.backends.contract import LAST_ROWS, Step
from llamalab.backends.layout import Span
from llamalab.backends.operations import REPLACEABLE
from llamalab.model.model import engine_of
from tests.support import EVERY_MODEL, distance, expected, refused, tiny

IDS, LOGITS = expected()


def test_a_trace_holds_what_its_names_say(backend):
    model = tiny("mistral", backend=backend)
    cache = model.new_cache()
    model.logits(IDS[:5], cache=cache)
    trace = model.trace(IDS[5:12], cache=cache)
    assert len(cache) == 12 and trace["blk.1.k"].shape == (7, 2, 32)
    np.testing.assert_array_equal(trace["embed"], model.weights.token_embd.to_float32()[IDS[5:12]])
    np.testing.assert_array_equal(trace["blk.1.out"], trace["blk.1.mid"] + trace["blk.1.ffn_out"])
    weights = trace["blk.0.attn_weights"]
    assert weights.shape == (4, 7, 12) and not np.triu(weights, 6).any()
    np.testing.assert_allclose(weights.sum(axis=-1), 1, rtol=1e-5)
    whole = tiny("mistral").trace(IDS[:12])
    assert list(trace) == list(whole) and distance(weights, whole["blk.0.attn_weights"][:, 5:]) < 1e-4


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_the_memory_check_knows_the_size_of_each_value(name):
    model, ids = tiny(name), np.arange(7)
    engine, cache = engine_of(model), model.new_cache()
    model.logits(ids[:5], cache=cache)
    step = Step(engine.inputs(ids, ids), (Span(None, 12, 5, 7),))
    for value, array in model.trace(ids, cache=cache).items():
        assert engine.value_bytes(value, step) == array.nbytes, value
    last_only = Step(step.inputs | {LAST_ROWS: ids[-1:]}, step.spans)
    assert engine.value_bytes("logits", last_only) == 4 * model.config.vocabulary


def test_keep_and_edits(backend):
    model = tiny(backend=backend)

    def silence(weights):
        weights[:] = 0
        return weights

    trace = model.trace(IDS, keep=["blk.*.out", "blk.1.mid"], edits={"blk.1.attn_weights": silence})
    assert list(trace) == ["blk.0.out", "blk.1.mid", "blk.1.out"]
    np.testing.assert_array_equal(trace["blk.1.mid"], trace["blk.0.out"])
    assert list(model.trace(IDS, keep="logits")) == ["logits"]
    assert distance(model.logits(IDS), LOGITS) < 1e-4


@pytest.mark.parametrize("op", REPLACEABLE[: REPLACEABLE.index("layernorm")])
def test_each_of_llamas_operations_can_be_replaced(op, backend):
    plain = {"embed": lambda table, ids: table[ids], "matmul": lambda x, weight: x @ weight.T}
    calls = []

    def mine(*args):
        calls.append(all(isinstance(arg, np.ndarray | float | int | str) for arg in args))
        result = plain.get(op, getattr(reference, op))(*args).astype(np.float64)
        args[0][...] = 0  # working in place must do no harm
        return result

    name = "phi3-window" if op == "window" else "granite"
    model, (ids, logits) = tiny(name, backend=backend), expected(name)
    cache = model.new_cache()
    model.logits(ids[:9], cache=cache)
    twin = model.with_ops(**{op: mine})
    assert distance(twin.logits(ids[9:], cache=cache), logits[9:]) < 1e-4
    assert (
        twin.generate(ids[:9], temperature=0, max_tokens=5).ids
        == model.generate(ids[:9], temperature=0, max_tokens=5).ids
    )
    assert calls and all(calls) and twin.weights is model.weights


def test_a_replacement_is_really_used_and_only_by_the_twin(backend):
    model = tiny(backend=backend)
    twin = model.with_ops(rope=lambda x, cos, sin, pairing: x).with_ops(add=np.add)
    assert distance(twin.logits(IDS), model.logits(IDS, positions=[0] * 64)) < 1e-4
    assert distance(model.logits(IDS), LOGITS) < 1e-4


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m, c: m.with_ops(norm=abs), "no operation 'norm'.*rmsnorm"),
        (lambda m, c: m.with_ops(rmsnorm=3), "function"),
        (lambda m, c: m.with_ops(swiglu=lambda g, u: None).logits([1], cache=c), "Your swiglu.*None"),
        (lambda m, c: m.with_ops(swiglu=lambda g, u: g[0]).logits([1], cache=c), r"\(1, 96\).*\(96,\)"),
        (lambda m, c: m.trace([1], keep="blk.9.*", cache=c), r"'blk\.9\.\*'.*blk\.0\.q"),
        (lambda m, c: m.trace([1], edits={"logits": np.ravel}, cache=c), "edit of logits"),
    ],
)
def test_mistakes_are_named_and_leave_the_cache_alone(attempt, message):
    model = tiny()
    with refused(message):
        attempt(model, cache := model.new_cache())
    assert len(cache) == 0
