"""What an edit is shown in every combination, and what a user's code costs the engine."""

import numpy as np
import pytest

from llamalab.backends import reference
from llamalab.backends.cpu import backend as cpu
from tests.model.random_edits import check_random_edits
from tests.support import distance, expected, ragged_batch, refused, tiny, token_by_token

IDS, LOGITS = expected()
REPETITIVE = [5, 6, 7, 8] * 6
GREEDY = dict(temperature=0, max_tokens=8)


def steer_last_row(x):
    x[-1] += np.linspace(-3, 3, x.shape[-1])
    return x


@pytest.mark.parametrize("name", ["llama2", "gemma3", "gpt2", "qwen3moe", "qwen35"])
def test_random_edits_give_what_a_plain_run_gives(name, backend):
    for seed in range(8):
        check_random_edits(name, backend, seed, tolerance=1e-4)


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_banned_word_stays_banned_with_a_draft(backend, draft):
    model = tiny(backend=backend)
    banned, rows = model.generate(REPETITIVE, **GREEDY).ids[1:], []

    def ban(logits):
        rows.append(len(logits))
        logits[-1, banned] = -np.inf
        return logits

    twin = model.with_edits({"logits": ban})
    reply = twin.generate(REPETITIVE + banned, draft=model if draft == "model" else draft, **GREEDY).ids
    assert set(rows) == {1} and not set(reply) & set(banned)
    assert reply == twin.generate(REPETITIVE + banned, **GREEDY).ids


def test_a_reused_cache_does_not_split_a_prompt(backend):
    rows = []
    twin = tiny(backend=backend).with_edits({"blk.0.out": lambda x: rows.append(len(x)) or x})
    cache = twin.new_cache()
    for length in (10, 15):
        rows.clear()
        assert twin.generate(IDS[:length], cache=cache, temperature=0, max_tokens=3).cached_tokens == 0
        assert rows == [length, 1, 1]


def test_an_edit_with_positions_keeps_reuse_chunks_and_drafts(backend, monkeypatch):
    pieces = []
    model = tiny(backend=backend)
    monkeypatch.setattr(model._engine.backend, "chunk", 8)
    twin = model.with_edits({"blk.0.out": lambda x, positions: pieces.append(positions.tolist()) or x})
    twin.generate(IDS[:10], cache=(cache := twin.new_cache()), max_tokens=1)
    assert twin.generate(IDS[:13], cache=cache, max_tokens=1).cached_tokens == 10
    assert pieces == [list(range(8)), [8, 9], [10, 11, 12]]
    assert twin.generate(REPETITIVE, draft=model, **GREEDY).accepted > 0


def test_a_default_called_positions_belongs_to_the_user():
    def edit(x, positions=(1, 2)):
        x[list(positions)] = 0
        return x

    edited = tiny().trace(IDS[:4], keep="embed", edits={"embed": edit})["embed"]
    assert edited.any(axis=1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("kept", [24, 20, 11], ids=["in the reply", "after the prompt", "in the prompt"])
def test_a_recurrent_state_is_rebuilt_as_the_edit_first_made_it(backend, kept):
    """The same steering, written by position, does not depend on the pieces and so gives the right result."""
    model, (ids, _) = tiny("qwen35", backend=backend), expected("qwen35")
    twin, cache = model.with_edits({"blk.0.out": steer_last_row}), model.new_cache()
    for piece in (ids[:20], *ids[20:28, None]):
        twin.logits(piece, cache=cache)
    cache.truncate(kept)

    def by_position(x, positions):
        return x + np.outer(positions >= min(kept, 19), np.linspace(-3, 3, x.shape[-1]))

    wanted = tiny("qwen35").trace([*ids[:kept], 9], keep="logits", edits={"blk.0.out": by_position})
    assert distance(twin.logits([9], cache=cache), wanted["logits"][-1:]) < 1e-4


@pytest.mark.parametrize("name", ["llama2", "qwen35"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_edit_that_fails_leaves_the_model_and_the_cache_usable(backend, name, error):
    model, (ids, logits) = tiny(name, backend=backend), expected(name)
    fails = [False]

    def fragile(x):
        if fails[0]:
            raise error
        return x

    twin, cache = model.with_edits({"blk.1.mid": fragile}), model.new_cache()
    twin.logits(ids[:9], cache=cache)
    fails[0] = True
    with pytest.raises(error):
        twin.logits(ids[9:20], cache=cache)
    fails[0] = False
    assert len(cache) == 9 and distance(twin.logits(ids[9:20], cache=cache), logits[9:20]) < 1e-4
    assert distance(model.logits(ids[20:], cache=cache), logits[20:]) < 1e-4


def test_an_edit_may_call_the_twin_that_it_is_in(backend):
    depth = []

    def nested(x):
        if not depth:
            depth.append(1)
            twin.logits(IDS[::-1])
        return x

    twin = tiny(backend=backend).with_edits({"blk.0.mid": nested})
    for _ in range(2):  # the second time, both calls ask for a program that has been kept
        depth.clear()
        assert distance(twin.logits(IDS), LOGITS) < 1e-4


def test_twins_that_stop_at_the_same_places_record_nothing_new(monkeypatch):
    recordings, record = [], cpu.record
    monkeypatch.setattr(cpu, "record", lambda *args: recordings.append(args[2].tokens) or record(*args))
    model, replies = tiny(backend="numba"), set()
    for strength in (0, 2, -5):
        push = strength * np.linspace(-1, 1, 64)
        twin = model.with_edits({"blk.0.out": lambda x, push=push: x + push, "blk.1.attn_scores": abs})
        replies.add(tuple(twin.generate(IDS[:5], **GREEDY).ids))
    assert recordings == [5, 1] and len(replies) == 3


def test_only_the_attention_that_is_edited_comes_apart():
    model = tiny(backend="numba")
    model.with_edits({"blk.1.attn_weights": lambda x: x}).logits(IDS)
    (program,) = model._engine.runner.programs.kept.values()
    ops = [call.op for call in program.recording.calls]
    assert ops.count("attention") == 1 and ops.index("attention") < ops.index("callback")


def naive_attention(q, keys, values, scale, window):
    out, group = np.empty_like(q), q.shape[1] // keys.shape[1]
    for token, head in np.ndindex(q.shape[:2]):
        stop = len(keys) - len(q) + token + 1
        seen = slice(max(stop - window, 0) if window else 0, stop)
        shares = reference.softmax(keys[seen, head // group] @ q[token, head] * scale)
        out[token, head] = shares @ values[seen, head // group]
    return out


@pytest.mark.parametrize("name", ["llama2", "gemma3", "gpt2", "qwen35"])
def test_attention_can_be_replaced_whole(backend, name):
    twin, (ids, logits) = tiny(name, backend=backend).with_ops(attention=naive_attention), expected(name)
    assert distance(twin.logits(ids), logits) < 1e-4 > distance(token_by_token(twin, ids[:9]), logits[:9])
    batched, rows = ragged_batch(twin, ids)
    assert distance(batched, logits[rows]) < 1e-4
    silent = twin.with_ops(attention=lambda q, keys, values, scale, window: 0 * q).trace(ids[:3])
    heads = [array for name, array in silent.items() if name.endswith("attn_heads")]
    assert heads and not np.any(heads) and not any(name.endswith("attn_scores") for name in silent)


def test_code_that_a_replaced_attention_would_skip_is_refused():
    model, own = tiny(), dict(attention=naive_attention)
    with refused("takes the place of blk.0.attn_scores"):
        model.with_edits({"blk.0.attn_scores": abs}).with_ops(**own)
    with refused("takes the place of softmax"):
        model.with_ops(**own).with_ops(softmax=abs)
    with refused("Nothing in the trace is named"):
        model.with_ops(**own).with_edits({"blk.0.attn_scores": abs})
