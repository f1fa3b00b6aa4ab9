"""Forward passes that nobody wrote: seeded, random graphs that come near to every pattern that is fused.

Each is a block of a transformer in which any step may be missing, doubled, moved or read a second time.
"""

import random

import numpy as np

from llamalab.backends.contract import LAST_ROWS, NO_HOOKS, Step
from llamalab.backends.layout import Layout, Span, Stored, keys_and_values, recurrent_state
from llamalab.backends.recording import CALLBACK, fuse_attention, record
from llamalab.backends.stepping import step_through
from llamalab.files.tensor import Tensor
from tests.backends.examples import NUMPY
from tests.support import distance

DIM, HEADS, KV_HEADS, SIZE, EXPERTS = 8, 2, 1, 4, 3
LAYOUT = Layout([keys_and_values(KV_HEADS, SIZE, "f4"), recurrent_state((2, DIM), (HEADS, SIZE, SIZE))], 96)


class Graph:
    """`rope` names which of q and k are turned. By default the seed chooses, as it does all the rest."""

    def __init__(self, backend, seed, rope=None, oddness=0.15):
        self.backend, self.seed, self.rope, self.oddness, self.weights = backend, seed, rope, oddness, {}

    def __call__(self, ops, inputs, cache, hooks):
        self.ops, self.inputs, self.random, self.count = ops, inputs, random.Random(self.seed), 0
        self.spare = []  # values that are read a second time, at the end
        x = ops.embed(self.weight(11, DIM), inputs["ids"])
        x = self.joined(x, self.linear(self.attention(self.norm(x), *cache[0]), DIM))
        mixer = self.random.choice([self.ffn] * 3 + [self.experts, self.deltanet])
        x = self.joined(x, mixer(self.norm(x), cache[1]))
        for value in self.spare:
            x = ops.add(x, self.linear(value.reshape(x.shape[0], -1), DIM, plain=True))
        x = ops.take_rows(x, inputs[LAST_ROWS]) if LAST_ROWS in inputs else x
        result = self.linear(self.norm(x), 6, plain=True)
        if self.odd():
            ops.scale(x, 2.0)  # the last call is not the result
        return result

    def odd(self):
        return self.random.random() < self.oddness

    def weight(self, *shape, vector=False):
        self.count += 1
        if self.count not in self.weights:
            values = np.random.default_rng([self.seed, self.count]).standard_normal(shape, np.float32)
            if len(shape) > 1 and not vector:
                data = (values / shape[-1] ** 0.5).astype(np.float16).reshape(-1).view(np.uint8)
                values = Tensor("random", shape, "F16", 0, data)
            self.weights[self.count] = self.backend.place(values)
        return self.weights[self.count]

    def disturbed(self, x):
        """Now and then, put a step between two that could have been fused, or look at the value between."""
        if self.random.random() < self.oddness / 2:
            ops = self.ops
            steps = [lambda: ops.scale(x, 0.7), lambda: ops.gelu(x), lambda: ops.softcap(x, 2.0)]
            x = self.random.choice([*steps, lambda: ops.add(x, x), lambda: self.spare.append(x) or x])()
        return x

    def norm(self, x):
        if self.odd():
            return self.ops.layernorm(x, self.weight(x.shape[-1]), self.weight(x.shape[-1]), 0.1)
        if self.odd():  # over half-rows, which is not the norm that a matmul can take in
            parts = x.reshape(x.shape[0], -1, x.shape[-1] // 2)
            return self.ops.rmsnorm(parts, self.weight(x.shape[-1] // 2), 0.1).reshape(*x.shape)
        return self.disturbed(self.ops.rmsnorm(x, self.weight(x.shape[-1]), self.random.choice([0.1, 0.5])))

    def linear(self, x, outputs, plain=False):
        y = self.ops.matmul(x, self.weight(outputs, x.shape[-1]))
        if not plain and self.odd():
            y = self.ops.scale(y, 1.5)  # before the bias, not after it
        y = self.ops.add(y, self.weight(outputs)) if self.random.random() < 0.3 else y
        return y if plain else self.disturbed(y)

    def joined(self, x, h):
        h = self.ops.scale(h, 0.5) if self.random.random() < 0.3 else h
        return self.ops.add(h, x) if self.odd() else self.ops.add(x, h)

    def turned(self, x, wanted):
        tables = [self.inputs["rope.cos"], self.inputs["rope.sin"]]
        if not wanted:
            return x
        x = self.ops.rope(x, *(tables[::-1] if self.odd() else tables), "half" if self.odd() else "adjacent")
        return self.norm(x) if self.odd() else self.disturbed(x)

    def attention(self, h, past_keys, past_values):
        ops, tokens, normed = self.ops, h.shape[0], self.random.random() < 0.4
        q, k, v = (self.linear(h, n * SIZE).reshape(tokens, n, SIZE) for n in (HEADS, KV_HEADS, KV_HEADS))
        q, k = (self.norm(x) if normed != self.odd() else x for x in (q, k))
        rope = self.random.choice(["qk"] * 4 + ["q", "k", ""]) if self.rope is None else self.rope
        q, k, v = self.turned(q, "q" in rope), self.turned(k, "k" in rope), self.turned(v, self.odd())
        keys, values = ops.append(past_keys, k), ops.append(past_values, k if self.odd() else v)
        if self.odd():
            keys, values = self.random.choice([(values, keys), (keys, keys), (ops.scale(keys, 2.0), values)])
        scores = ops.attention_scores(q, keys, 0.6)
        scores = ops.scale(scores, 1.3) if self.odd() else scores
        scores = ops.window(scores, 3) if self.random.random() < 0.3 else scores
        shares = ops.softmax(scores)
        mixed = ops.attention_mix(shares, values)
        if self.odd():
            self.spare.append(ops.attention_mix(shares, keys))
        return self.disturbed(mixed).reshape(tokens, -1)

    def ffn(self, h, _):
        gate = self.linear(h, 12)
        up = gate if self.odd() else self.linear(self.norm(h) if self.odd() else h, 12)
        hidden = self.ops.swiglu(*((up, gate) if self.odd() else (gate, up)))
        return self.linear(self.disturbed(hidden), DIM)

    def experts(self, h, _):
        ops, scores = self.ops, self.linear(h, EXPERTS, plain=True)
        chosen = ops.top_k(scores, 2)
        hidden = ops.silu(ops.expert_matmul(h.reshape(-1, 1, DIM), self.weight(EXPERTS, 6, DIM), chosen))
        outputs = ops.expert_matmul(hidden, self.weight(EXPERTS, DIM, 6), chosen)
        return ops.expert_mix(ops.expert_shares(scores, chosen), outputs)

    def deltanet(self, h, stores):
        ops, (past, state) = self.ops, stores
        v = ops.convolve(self.linear(h, DIM), self.weight(DIM, 3, vector=True), past).reshape(-1, HEADS, SIZE)
        q, k = (ops.l2norm(ops.columns(h, at, at + SIZE), 0.1).reshape(-1, 1, SIZE) for at in (0, SIZE))
        decay, beta = (ops.sigmoid(self.linear(h, HEADS)) for _ in range(2))
        return ops.multiply(ops.delta_rule(q, k, v, decay, beta, state).reshape(-1, DIM), h)


def results(backend, forward, lengths, replayed):
    """`lengths` has, for each step, the number of tokens of each sequence."""
    numbers = np.random.default_rng(0)
    runner = backend.runner(forward, LAYOUT) if replayed else None
    contexts = [sum(column) + index for index, column in enumerate(zip(*lengths, strict=True))]
    spans = [Span(backend.new_storage(LAYOUT.nbytes(n)), n, 0, 0) for n in contexts]
    for span in spans:
        for store in LAYOUT.stores(per_slot=False):
            backend.write(Stored(store, span), np.zeros(store.shape, np.float32))
    for number, counts in enumerate(lengths):
        spans = [span._replace(start=span.seen, tokens=n) for span, n in zip(spans, counts, strict=True)]
        angles = numbers.uniform(0, 6, (sum(counts), SIZE // 2)).astype(np.float32)
        inputs = {
            "ids": numbers.integers(11, size=sum(counts)),
            "rope.cos": np.cos(angles),
            "rope.sin": np.sin(angles),
        }
        if number % 2:
            inputs[LAST_ROWS] = np.cumsum([n for n in counts if n]) - 1
        step = Step(inputs, tuple(span for span in spans if span.tokens))
        logits = runner(step, NO_HOOKS) if runner else step_through(backend, forward, LAYOUT, step)
        yield backend.to_numpy(logits).copy()


def operations_in(seed, **options):
    """The names of the graph's calls once attention is fused. A call that cannot be replayed is CALLBACK."""
    tables = dict.fromkeys(("rope.cos", "rope.sin"), np.zeros((2, SIZE // 2), np.float32))
    step = Step({"ids": np.zeros(2, int), LAST_ROWS: np.zeros(1, int), **tables}, (Span(None, 9, 0, 2),))
    calls = fuse_attention(record(Graph(NUMPY, seed, **options), LAYOUT, step)).calls
    return {call.op for call in calls} | {call.args[0] for call in calls if call.op == CALLBACK}


def check_graph(backend, seed, lengths, tolerance=1e-4, **options):
    """Replayed on `backend`, against stepped on NumPy."""
    replayed = results(backend, Graph(backend, seed, **options), lengths, replayed=True)
    stepped = results(NUMPY, Graph(NUMPY, seed, **options), lengths, replayed=False)
    for ours, theirs in zip(replayed, stepped, strict=True):
        assert distance(ours, theirs) < tolerance
