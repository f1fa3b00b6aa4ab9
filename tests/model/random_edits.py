"""Random edits at random names, in random company: drafts, reused caches, truncation and batches.

The right result comes from the plainest run that there is: on NumPy, with a fresh cache, one sequence, its
prompt whole and then each token.
"""

import random
from functools import cache

import numpy as np

from llamalab.backends import reference
from tests.support import distance, tiny

model_of = cache(lambda name, backend: tiny(name, backend=backend))


def random_edit(choose, name, takes_positions):
    """An edit without `positions` depends on the piece that it is shown, so any other piece is noticed."""
    strength, axis = choose.uniform(0.1, 0.4), 1 if name.endswith(("attn_scores", "attn_weights")) else 0
    if name.endswith("router_choice"):
        return (lambda x, positions: x[:, ::-1]) if takes_positions else (lambda x: x[::-1])

    def scaled(x, numbers):
        shape = [-1 if each == axis else 1 for each in range(x.ndim)]
        return x * (1 + strength * np.sin(numbers)).reshape(shape)

    if takes_positions:
        return lambda x, positions: scaled(x, positions)
    return lambda x: scaled(x, x.shape[axis] + np.arange(x.shape[axis]))


def plain_rows(twin, pieces):
    """The logits after each piece."""
    cache = twin.new_cache()
    return np.vstack([twin.next_logits([piece], [cache]) for piece in pieces])


def check_reply(plain, prompt, reply, tolerance):
    """Each token of a greedy reply must be the plain run's best, or within rounding of it."""
    assert reply.ids or reply.stop_reason == "stop_token"
    rows = plain_rows(plain, [prompt, *([token] for token in reply.ids)])
    for token, row in zip(reply.ids, rows, strict=False):
        assert row[token] >= row.max() - 10 * tolerance * row.std()


def check_random_edits(name, backend, seed, tolerance):
    choose = random.Random(f"{name} {seed}")
    models = model_of(name, backend), model_of(name, "numpy")
    names, takes_positions = list(models[1].trace([1])), seed % 2 == 1
    if takes_positions:  # an edit of a state comes at the end of each piece, and so depends on the pieces
        names = [each for each in names if not each.endswith("ssm_state")]
    # Patterns are chosen first, so that rare names come up as often as those that every block has.
    kinds = choose.sample(sorted({each.split(".")[-1] for each in names}), 4)
    chosen = [choose.choice([each for each in names if each.split(".")[-1] == kind]) for kind in kinds]
    edits = {each: random_edit(choose, each, takes_positions) for each in chosen}
    op = choose.choice(["swiglu", "softmax", "rmsnorm", "add", "top_k", "delta_rule"])
    twin, plain = (model.with_edits(edits).with_ops(**{op: getattr(reference, op)}) for model in models)

    def text(length):
        return [choose.randrange(5, 12) for _ in range(length)]  # few tokens, so that a lookup finds some

    greedy, cache, prompt = dict(temperature=0, max_tokens=6), twin.new_cache(), text(choose.randrange(3, 30))
    for draft in (None, "lookup", models[0]):
        reply = twin.generate(prompt, cache=cache, draft=draft, **greedy)
        check_reply(plain, prompt, reply, tolerance)
        prompt = [*prompt, *reply.ids][: choose.randrange(2, len(prompt) + 6)] + text(choose.randrange(4))

    prompts = [prompt, text(1), prompt + text(3), prompt, text(9)]
    for each, reply in zip(prompts, twin.generate_many(prompts, batch=3, **greedy), strict=True):
        check_reply(plain, each, reply, tolerance)

    # Three sequences in shared passes. Each is cut back once, to the end of one of its pieces.
    caches, fed = [twin.new_cache() for _ in range(3)], [[], [], []]
    for turn in range(5):
        if turn == 3:
            for cache, pieces in zip(caches, fed, strict=True):
                del pieces[choose.randrange(1, 3) :]
                cache.truncate(sum(map(len, pieces)))
        for pieces in fed:
            pieces.append(text(choose.choice([1, 1, 2, 13])))
        rows = twin.next_logits([pieces[-1] for pieces in fed], caches)
    assert distance(rows, np.array([plain_rows(plain, pieces)[-1] for pieces in fed])) < tolerance
