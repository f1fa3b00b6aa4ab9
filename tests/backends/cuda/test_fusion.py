"""Fused calls mean the same as those that they replace. NumPy carries them out here, so this needs no GPU."""

from collections import Counter

import numpy as np
import pytest

from llamalab.backends import reference
from llamalab.backends.contract import LAST_ROWS, Step
from llamalab.backends.cuda import padding
from llamalab.backends.cuda.fusion import Prepared, Projection, fuse
from llamalab.backends.layout import Span, Store, Stored
from llamalab.backends.numpy_backend import NumpyBackend
from llamalab.backends.recording import CALLBACK, Input, Placeholder, fuse_attention, record
from llamalab.measure.random_models import with_random_adapter
from llamalab.model.model import engine_of
from tests.adapters import ADAPTERS, Lora
from tests.backends.examples import normal
from tests.backends.graphs import LAYOUT, Graph, check_graph
from tests.support import EVERY_MODEL, TINY, distance, expected, tiny


def project(p):
    x = p.x if p.norm is None else reference.rmsnorm(p.x, p.norm, p.eps)
    ys = [
        reference.matmul(x, w) if p.chosen is None else reference.expert_matmul(x, w, p.chosen)
        for w in p.weights
    ]
    if p.lows:
        ys = [y + reference.matmul(low, b) for y, low, b in zip(ys, p.lows, p.bs, strict=True)]
    ys = [y + bias for y, bias in zip(ys, p.biases or [0] * len(ys), strict=True)]
    ys = [getattr(reference, p.gate)(ys[0]) * ys[1]] if p.gate else ys
    return [y * p.factor + (0 if p.residual is None else p.residual) for y in ys]


def attention(*args):
    def prepared(x, norm, eps, cos, sin, pairing):
        x = x if norm is None else reference.rmsnorm(x, norm, eps)
        return x if cos is None else reference.rope(x, cos, sin, pairing)

    q, k, (v, keys, values, scale, window) = prepared(*args[:6]), prepared(*args[6:12]), args[12:]
    scores = reference.attention_scores(q, reference.append(keys, k), scale)
    shares = reference.softmax(reference.window(scores, window) if window else scores)
    return reference.attention_mix(shares, reference.append(values, v))


class FusedNumpy(NumpyBackend):
    def runner(self, forward, layout):
        return lambda step, hooks: self.run(forward, layout, step)

    def run(self, forward, layout, step):
        fused = fuse(record(forward, layout, step))
        values = {Input(name): array for name, array in step.inputs.items()}

        def value(arg):
            if type(arg) is tuple:
                return tuple(map(value, arg))
            if isinstance(arg, Placeholder) and isinstance(arg.source, Store):
                return Stored(arg.source, *step.spans).view()
            return values[arg.source].reshape(arg.shape) if isinstance(arg, Placeholder) else arg

        for op, args, out in fused.calls:
            if op == CALLBACK:
                op, *args = args
            if op == "room":
                values[out.source] = np.full(out.shape, np.nan)
            elif op == "project":
                outs = out, *args.other_outs
                values |= zip((o.source for o in outs), project(Projection(*map(value, args))), strict=True)
            else:
                values[out.source] = (attention if op == "attention" else getattr(reference, op))(
                    *map(value, args)
                )
        return value(fused.result)


def step_of(engine, ids):
    span = Span(engine.backend.new_storage(engine.layout.nbytes(len(ids))), len(ids), 0, len(ids))
    return Step(engine.inputs(ids, np.arange(len(ids))), (span,))


def test_random_graphs():
    for seed in range(200):
        check_graph(FusedNumpy(), seed, [(3,), (2,)], tolerance=1e-5)


@pytest.mark.parametrize("rope", ["q", "k"])
def test_rope_on_the_queries_or_the_keys_alone(rope):
    check_graph(FusedNumpy(), 0, [(3,), (2,)], tolerance=1e-5, rope=rope, oddness=0)
    inputs = {"ids": np.zeros(2, int), "rope.cos": normal(2, 2), "rope.sin": normal(2, 2)}
    recording = record(Graph(FusedNumpy(), 0, rope, 0), LAYOUT, Step(inputs, (Span(None, 2, 0, 2),)))
    (args,) = (call.args for call in fuse(recording).calls if call.op == "attention")
    assert [Prepared(*args[at : at + 6]).cos is not None for at in (0, 6)] == [rope == "q", rope == "k"]


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_every_model_is_one_graph_that_gives_transformers_logits(name):
    engine, (ids, logits) = engine_of(tiny(name)), expected(name)
    step = step_of(engine, ids)
    assert distance(FusedNumpy().run(engine.forward, engine.layout, step), logits) < 1e-4
    example = padding.padded(Step(step.inputs | {LAST_ROWS: np.zeros(1, int)}, ()), 32, 8)
    recording = fuse_attention(record(engine.forward, engine.layout, example))
    assert CALLBACK not in [call.op for call in recording.calls]
    assert padding.row_kinds(recording, example, (32, 8))
    if name in TINY and "_K" not in name:
        ops, blocks = Counter(call.op for call in fuse(recording).calls), engine.config.blocks
        wanted = Counter(embed=1, take_rows=1, project=4 * blocks + 1, attention=blocks, room=2 * blocks)
        assert ops == wanted + Counter(scale=int(name == "granite"))


@pytest.mark.filterwarnings("ignore:.*draft tensors")
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_fused_adapter_gives_pefts_logits(tmp_path, name):
    lora = Lora(name, tmp_path)
    engine = engine_of(lora.base().with_adapter(lora.save()))
    logits = FusedNumpy().run(engine.forward, engine.layout, step_of(engine, lora.ids[:20]))
    assert distance(logits[19], lora.logits[0]) < 1e-4


def test_an_adapter_adds_one_launch_to_each_projection():
    engine = engine_of(with_random_adapter(tiny(), 4))
    calls = fuse(record(engine.forward, engine.layout, step_of(engine, np.arange(1)))).calls
    ops, blocks = Counter(call.op for call in calls if call.op != "room"), engine.config.blocks
    assert ops == Counter(embed=1, project=8 * blocks + 1, attention=blocks)


@pytest.mark.parametrize(
    ("change", "keeps_rows_apart"),
    [
        (lambda ops, x, inputs: ops.softmax(x.reshape(8, 3)), True),
        (lambda ops, x, inputs: ops.take_rows(x, inputs[LAST_ROWS]), True),
        (lambda ops, x, inputs: ops.softmax(x.reshape(2, 12)), False),
        (lambda ops, x, inputs: ops.softmax(x.reshape(24)), False),
        (lambda ops, x, inputs: ops.take_rows(x, inputs["ids"]), False),
        (lambda ops, x, inputs: ops.take_rows(x.reshape(8, 3), inputs[LAST_ROWS]), False),
        (lambda ops, x, inputs: ops.add(x, ops.take_rows(x, inputs[LAST_ROWS])), False),
    ],
)
def test_a_pass_that_mixes_rows_is_never_padded(change, keeps_rows_apart):
    step = padding.padded(
        Step({"x": normal(1, 6), "ids": np.zeros(1, int), LAST_ROWS: np.zeros(1, int)}, ()), 4, 4
    )
    recording = record(lambda ops, inputs, *_: change(ops, inputs["x"], inputs), LAYOUT, step)
    assert bool(padding.row_kinds(recording, step, (4, 4))) == keeps_rows_apart
