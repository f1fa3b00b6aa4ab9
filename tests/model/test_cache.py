import copy
import pickle
import threading

import numpy as np
import pytest

from llamalab.backends import reference
from llamalab.model import snapshots
from tests.support import counting, distance, expected, never_stop, refused, tiny

IDS, LOGITS = expected()


@pytest.mark.parametrize("name", ["llama2", "qwen35"])
def test_a_cache_can_be_copied_and_cut(backend, name):
    model, (ids, logits) = tiny(name, backend=backend), expected(name)
    cache = model.new_cache()
    model.logits(ids[:7], cache=cache)
    twin = copy.deepcopy(cache)
    model.logits(ids[30:40], cache=cache)
    assert (len(cache), len(twin)) == (17, 7)
    assert distance(model.logits(ids[7:16], cache=twin), logits[7:16]) < 1e-4
    cache.truncate(5)
    assert distance(model.logits(ids[5:9], cache=cache.copy()), logits[5:9]) < 1e-4
    with refused("holds 5"):
        cache.truncate(10)
    with refused("this model's new_cache"):
        tiny().logits(IDS, cache=cache)


def test_a_cache_is_as_large_as_its_context_and_type_say():
    per_token = 2 * 2 * 4 * 16  # blocks, keys and values, heads, head_size
    assert tiny().new_cache().nbytes == 256 * per_token * 4
    assert tiny(cache_type="f16").new_cache(context=10).nbytes == 10 * per_token * 2
    state = 3 * (3 * 128 + 4 * 16 * 16) * 4
    assert tiny("qwen35", cache_type="f16").new_cache(10).nbytes == state + 10 * 2 * 2 * 32 * 2
    for context in (0, 2.5, 257):
        with refused("context"):
            tiny().new_cache(context)


def test_a_short_cache_ends_a_reply():
    model = tiny()
    result = model.generate(IDS[:5], temperature=0, cache=model.new_cache(8))
    assert (result.ids, result.stop_reason) == (model.generate(IDS[:5], temperature=0).ids[:3], "context")


@pytest.mark.parametrize("cache_type", ["f32", "f16"])
def test_removing_slots_is_hiding_them(backend, cache_type):
    def hide(scores):  # slots 4 to 19, from the tokens after the first 30
        scores[:, 30:, 4:20] = -np.inf
        return scores

    wanted = tiny().trace(IDS, edits={"blk.*.attn_scores": hide})["logits"][30:]
    model = tiny(backend=backend, cache_type=cache_type)
    model.logits(IDS[:30], cache=(cache := model.new_cache(48)))
    cache.remove(4, 20)
    assert len(cache) == 14
    assert distance(model.logits(IDS[30:], cache=cache), wanted) < (1e-4 if cache_type == "f32" else 5e-3)
    assert distance(wanted, LOGITS[30:]) > 0.1
    assert model.generate(IDS[:9], max_tokens=1, cache=cache).cached_tokens == 4


def test_what_cannot_be_removed():
    for name, bounds, message in [
        ("llama2", (3, 9), "holds 8.*3 to 9"), ("llama2", (4, 3), "4 to 3"), ("llama2", (-1, 3), "start"),
        ("qwen35", (1, 3), "recurrent state.*truncate"),
    ]:  # fmt: skip
        model = tiny(name)
        model.logits(IDS[:8], cache=(cache := model.new_cache()))
        with refused(message):
            cache.remove(*bounds)
        cache.remove(2, 2)
        cache.remove(6, 8)
        assert len(cache) == 6


def test_removing_no_slots_does_nothing():
    cache = tiny().new_cache()
    cache.remove(2, 2)
    assert len(cache) == 0


def test_a_recurrent_prompt_is_reused_after_a_long_reply_and_the_count_is_true():
    plain = tiny("qwen35", context=2300)
    model, fed = counting(plain)
    prompt, cache = np.random.default_rng(0).integers(5, 300, 1500).tolist(), model.new_cache()
    assert len(model.generate(prompt, max_tokens=700, cache=cache, logits_processor=never_stop).ids) == 700
    half = prompt[:1000]
    for again, least in (([*prompt, 7, 8, 9], 1500), (prompt, 1499), ([*half, 7], 512), ([*half, 8], 1000)):
        fed.clear()
        [token] = stream = model.stream(again, temperature=0, max_tokens=1, cache=cache)
        assert stream.result.cached_tokens == len(again) - sum(fed) >= least
        [wanted] = plain.stream(again, temperature=0, max_tokens=1)
        assert (token.id, token.probability) == (wanted.id, pytest.approx(wanted.probability, rel=1e-3))


def test_a_recurrent_state_goes_back_to_a_snapshot_and_is_rebuilt_by_its_writers(backend, monkeypatch):
    monkeypatch.setattr(snapshots, "SNAPSHOT_EVERY", 10)
    fed, (ids, _) = [], expected("qwen35")
    model = tiny("qwen35", backend=backend).with_ops(embed=lambda table, i: fed.append(len(i)) or table[i])
    twin = model.with_edits({"embed": lambda x, positions: 2 * x})
    cache, fresh = model.new_cache(), model.new_cache()
    for writer, start, stop in ((model, 0, 12), (model, 12, 15), (twin, 15, 20), (model, 20, 40)):
        writer.logits(ids[start:stop], cache=cache)
    cache.truncate(18)
    fed.clear()
    again = model.logits(ids[18:22], cache=cache)
    assert fed == [3, 3, 4]
    model.logits(ids[:15], cache=fresh)
    twin.logits(ids[15:18], cache=fresh)
    assert distance(again, model.logits(ids[18:22], cache=fresh)) < 1e-4


def test_a_second_thread_on_a_cache_is_refused(backend):
    inside, done, model = threading.Event(), threading.Event(), tiny(backend=backend)
    slow = model.with_ops(softmax=lambda s: (inside.set(), done.wait(60), reference.softmax(s))[2])
    cache = model.new_cache()
    first = threading.Thread(target=lambda: slow.logits(IDS[:5], cache=cache))
    first.start()
    inside.wait(60)
    for attempt in (
        lambda: model.logits([1], cache=cache), lambda: model.trace([1], cache=cache),
        lambda: model.generate([1], cache=cache), lambda: model.next_logits([[1]], [cache]),
        lambda: cache.truncate(0), lambda: cache.remove(0, 0), cache.copy,
    ):  # fmt: skip
        with refused("Another thread"):
            attempt()
    done.set()
    first.join()
    assert distance(model.logits(IDS[5:], cache=cache), LOGITS[5:]) < 1e-4


def test_copies_work_and_pickles_are_refused(backend):
    model = tiny(backend=backend)
    for twin in (copy.copy(model), copy.deepcopy({"model": model})["model"]):
        assert distance(twin.logits(IDS, cache=model.new_cache()), LOGITS) < 1e-4
    for thing in (model, model.new_cache()):
        with refused("cannot be pickled"):
            pickle.dumps(thing)
    result = model.generate("Hi", max_tokens=3)
    assert pickle.loads(pickle.dumps((result, model.config))) == (result, model.config)
    assert copy.deepcopy(model.weights).blocks[1].attn_q.weight.shape == (64, 64)
