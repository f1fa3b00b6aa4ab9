"""Lessons 15 to 17: the solutions against something independent, other right answers, and dodges."""

import math
import tracemalloc

import gguf
import numpy as np
import pytest

from llamalab import exercises
from llamalab.backends import reference
from llamalab.course.lessons import lesson15, lesson16, lesson17
from llamalab.course.lessons.partial_results import merge
from llamalab.course.simulations import online_softmax
from tests.support import tiny

random = np.random.default_rng(0)


def attention(q, k, v):
    """One head, by the engine's own operations."""
    scores = reference.attention_scores(q[:, None], k[:, None], q.shape[1] ** -0.5)
    return reference.attention_mix(reference.softmax(scores), v[:, None])[:, 0]


def refusal(name, answer):
    verdict = exercises.check(name, answer)
    assert verdict.status == "failed"
    return verdict.message


def test_the_window_mask_is_the_lessons_example_and_without_sinks_the_engines_window():
    assert lesson15.window_mask(2, 6, 2, 1).tolist() == [[1, 0, 0, 1, 1, 0], [1, 0, 0, 0, 1, 1]]
    scores = reference.attention_scores(np.ones((3, 1, 2)), np.ones((9, 1, 2)), 1.0)
    assert (lesson15.window_mask(3, 9, 4, 0) == np.isfinite(reference.window(scores, 4)[0])).all()


def test_evicting_from_a_real_cache_gives_the_logits_of_the_mask():
    model, ids = tiny(), list(range(1, 15))
    hide = {"blk.*.attn_scores": lambda s: np.where(lesson15.window_mask(*s.shape[1:], 4, 2), s, -np.inf)}
    cache, rows = model.new_cache(6), []
    for token in ids:
        lesson15.evict(cache, 1, 6, 2)
        rows.append(model.logits([token], cache=cache)[0])
    np.testing.assert_allclose(rows, model.with_edits(hide).logits(ids), atol=1e-4)
    assert np.abs(rows - model.logits(ids)).max() > 1e-2


def test_evict_may_take_one_token_at_a_time_and_must_use_the_cache():
    def one_by_one(cache, incoming, slots, sinks):
        while len(cache) + incoming > slots:
            cache.remove(sinks, sinks + 1)
        return cache

    assert exercises.check("evict", one_by_one)
    assert "left the positions" in refusal("evict", lambda cache, incoming, slots, sinks: (sinks, sinks + 1))


def test_evicting_a_token_for_each_that_comes_is_named():
    def answer(cache, incoming, slots, sinks):
        if len(cache) + incoming > slots:
            cache.remove(sinks, sinks + incoming)

    assert "empty already" in refusal("evict", answer)


def test_eight_bits_for_a_head_of_32_are_the_codes_of_q8_0():
    x = random.standard_normal((5, 2, 32), np.float32)
    blocks = gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0)
    codes, scales = lesson15.quantise_cache(x, 8)
    assert (codes == blocks[..., 2:].view(np.int8)).all()
    assert (scales.astype(np.float16) == blocks[..., :2].copy().view(np.float16)).all()


def test_a_head_of_zeros_may_have_any_finite_scale():
    def quantiser(scale_of_zeros):
        def answer(x, bits):
            peaks = np.abs(x.astype(float)).max(axis=2)[..., None]
            scales = np.where(peaks > 0, peaks / (2 ** (bits - 1) - 1), scale_of_zeros)
            return np.rint(x / scales), scales

        return answer

    assert exercises.check("quantise_cache", quantiser(1))
    assert "0 / 0 is NaN" in refusal("quantise_cache", quantiser(0))
    assert "two arrays" in refusal("quantise_cache", lambda x, bits: np.multiply(*quantiser(1)(x, bits)))


def test_the_online_softmax_ends_at_the_log_of_the_sum_of_exponentials():
    scores, best, total = 500 * random.normal(size=40), -np.inf, 0.0
    for tile in np.array_split(scores, 7):
        best, total = online_softmax(best, total, tile)
    assert best == scores.max()
    assert best + np.log(total) == pytest.approx(np.logaddexp.reduce(scores))


def test_the_online_softmax_must_handle_a_negative_max_a_max_of_zero_and_a_tie():
    def rescales_above_zero(best, total, scores):
        new_best = max(best, scores.max())
        rescale = np.exp(best - new_best) if best > 0 else 1
        return new_best, total * rescale + np.exp(scores - new_best).sum()

    def ignores_a_tie(best, total, scores):
        return (best, total) if scores.max() == best else online_softmax(best, total, scores)

    def starts_again_at_zero(best, total, scores):
        return online_softmax(best or -np.inf, total, scores)

    def forgets_a_negative_max(best, total, scores):
        new_best = scores.max() if best < 0 else max(best, scores.max())
        return new_best, total * np.exp(best - new_best) + np.exp(scores - new_best).sum()

    def forgets_a_max_of_zero(best, total, scores):
        new_best = max(best, scores.max()) if best else scores.max()
        return new_best, total * np.exp(best - new_best) + np.exp(scores - new_best).sum()

    refusal("online_softmax", forgets_a_max_of_zero)
    refusal("online_softmax", forgets_a_negative_max)
    refusal("online_softmax", rescales_above_zero)
    refusal("online_softmax", starts_again_at_zero)
    refusal("online_softmax", ignores_a_tie)


def test_a_max_that_rises_by_a_thousand_must_not_overflow():
    def divides(best, total, scores):
        new_best = max(best, scores.max())
        return new_best, total / math.exp(new_best - best) + np.exp(scores - new_best).sum()

    def adds_at_the_first_max(a, b):
        best = np.maximum(a[0], b[0])
        to_a, to_best = np.exp(b[0] - a[0]), np.exp(a[0] - best)
        return best, (a[1] + b[1] * to_a) * to_best, (a[2] + b[2] * to_a) * to_best

    refusal("merge", adds_at_the_first_max)
    assert "OverflowError" in refusal("online_softmax", divides)


def test_the_online_softmax_must_not_round_its_max():
    def whole_max(best, total, scores):
        new_best = max(best, int(scores.max()))
        return new_best, total * np.exp(best - new_best) + np.exp(scores - new_best).sum()

    refusal("online_softmax", whole_max)


def test_the_online_softmax_must_find_a_max_in_the_middle_of_the_scores():
    def looks_at_the_ends(best, total, scores):
        new_best = max(best, scores[0], scores[-1])
        return new_best, total * np.exp(best - new_best) + np.exp(scores - new_best).sum()

    refusal("online_softmax", looks_at_the_ends)


def test_merging_in_any_order_gives_the_softmaxs_mix():
    scores, v = 5 * random.normal(size=(3, 9)), random.normal(size=(9, 2))
    ones = [(scores[:, [key]], np.ones((3, 1)), np.tile(v[key], (3, 1))) for key in random.permutation(9)]
    while len(ones) > 1:
        ones = [*ones[2:], merge(*ones[:2])]
    np.testing.assert_allclose(ones[0][2] / ones[0][1], reference.softmax(scores) @ v)


def test_merge_must_leave_its_arguments_alone():
    def in_place(a, b):
        for old, new in zip(a, merge(a, b), strict=True):
            old[:] = new
        return a

    assert "`*=` change an array in place" in refusal("merge", in_place)


@pytest.mark.parametrize("tile", [1, 4, 7, 64])
def test_tiled_attention_is_the_engines_attention(tile):
    q, k, v = random.standard_normal((3, 21, 8), np.float32)
    np.testing.assert_allclose(lesson16.tiled_attention(q, k, v, tile), attention(q, k, v), atol=1e-5)


def partial_results(q, k, v, i, tile, product=np.matmul):
    """The lesson's way, in float64."""
    for j in range(0, i + 1, tile):
        scores = product(q[i : i + tile], k[j : j + tile].T) / np.sqrt(q.shape[1])
        scores = np.where(np.tri(*scores.shape, i - j), scores, -np.inf)
        best = scores.max(axis=1, keepdims=True)
        odds = np.exp(scores - best)
        yield best, odds.sum(axis=1, keepdims=True), odds @ v[j : j + tile]


def by_merging(product):
    def answer(q, k, v, tile):
        rows = []
        for i in range(0, len(q), tile):
            result, *rest = partial_results(q, k, v, i, tile, product)
            for other in rest:
                result = merge(result, other)
            rows.append(result[2] / result[1])
        return np.vstack(rows)

    return answer


def keys_outermost(q, k, v, tile):
    """The first paper's order, with a running result for every query, and no tile skipped."""
    best, total, mix = np.full((len(q), 1), -1e30), np.zeros((len(q), 1)), np.zeros(q.shape)
    k = k.astype(float) / math.sqrt(q.shape[1])
    for j, i in np.ndindex(*[math.ceil(len(q) / tile)] * 2):
        rows, columns = slice(i * tile, (i + 1) * tile), slice(j * tile, (j + 1) * tile)
        scores = q[rows] @ k.T[:, columns]
        scores[~np.tri(*scores.shape, (i - j) * tile, dtype=bool)] = -np.inf
        new = np.maximum(best[rows], scores.max(axis=1, keepdims=True))
        odds, shrink = np.exp(scores - new), np.exp(best[rows] - new)
        total[rows] = total[rows] * shrink + odds.sum(axis=1, keepdims=True)
        best[rows], mix[rows] = new, mix[rows] * shrink + odds @ v[columns]
    return mix / total


PRODUCTS = [np.matmul, np.dot, np.ndarray.dot, lambda a, b: np.einsum("id,dj->ij", a, b)]


@pytest.mark.parametrize("answer", [keys_outermost, *map(by_merging, PRODUCTS)])
def test_other_ways_to_tile_pass(answer):
    verdict = exercises.check("tiled_attention", answer)
    assert verdict, verdict.message
    assert not tracemalloc.is_tracing()


def in_strips(q, k, v, tile):
    return np.vstack(
        [attention(q[i : i + tile], k[: i + tile], v[: i + tile]) for i in range(0, len(q), tile)]
    )


def tiles_kept_for_one_softmax(q, k, v, tile):
    rows = []
    for i in range(0, len(q), tile):
        scores = np.hstack([q[i : i + tile] @ k[j : j + tile].T for j in range(0, i + 1, tile)])
        scores[~np.tri(*scores.shape, i, dtype=bool)] = -np.inf
        rows.append(reference.softmax(scores / q.shape[1] ** 0.5) @ v[: i + tile])
    return np.vstack(rows)


@pytest.mark.parametrize(
    "dodge",
    [
        lambda q, k, v, tile: attention(q, k, v),
        lambda q, k, v, tile: attention(q, np.array(k), v),
        lambda q, k, v, tile: lesson16.tiled_attention(q, k, v, len(q)),
        in_strips,
        tiles_kept_for_one_softmax,
    ],
)
def test_the_right_numbers_without_tiles_are_refused(dodge):
    assert refusal("tiled_attention", dodge).startswith("The numbers are right, but")


def test_the_scheduler_gives_the_lessons_example_and_keeps_its_limits_until_all_is_read():
    assert lesson17.schedule({"a": 1}, {"b": 5, "c": 9, "d": 2}, 4, 10) == {"a": 1, "b": 5, "c": 4}
    waiting, running, ended = dict(enumerate(random.integers(1, 40, 20).tolist())), {}, []
    while waiting or running:
        plan = lesson17.schedule(running, waiting, 3, 16)
        assert len(plan) <= 3 and sum(plan.values()) <= 16 and plan.keys() >= running.keys()
        for name, count in plan.items():
            running[name] = (running.get(name) or waiting.pop(name)) - count
            if not running[name]:
                del running[name]
                ended.append(name)
    assert ended == list(range(20))


def test_a_running_request_that_gets_no_tokens_is_left_out_of_the_plan():
    def answer(running, waiting, max_seqs, max_tokens):
        return dict.fromkeys(running, 0) | lesson17.schedule(running, waiting, max_seqs, max_tokens)

    assert "would get 0 tokens" in refusal("schedule", answer)


def test_gathered_rows_must_be_one_array():
    def rows(pool, table, tokens):
        return [row for block in table for row in pool[block]][:tokens]

    assert "np.array" in refusal("paged_gather", rows)
    assert exercises.check("paged_gather", lambda pool, table, tokens: np.array(rows(pool, table, tokens)))


def test_an_allocator_may_take_any_free_block_but_not_one_twice():
    def allocator(take):
        def answer(table, free, tokens, block_size):
            if (len(table) + len(free)) * block_size < tokens:
                return False
            while len(table) * block_size < tokens:
                table.append(take(free))
            return True

        return answer

    assert exercises.check("allocate", allocator(lambda free: free.pop(free.index(min(free)))))
    assert "lost or doubled" in refusal("allocate", allocator(lambda free: (free[0], free.pop())[0]))


def test_an_allocator_takes_nothing_for_a_roomy_table_and_may_empty_the_pool():
    def allocator(spare):
        def answer(table, free, tokens, block_size):
            missing = math.ceil(tokens / block_size) - len(table)
            if missing + spare > len(free):
                return False
            table += free[:missing]
            del free[:missing]
            return True

        return answer

    assert "negative count" in refusal("allocate", allocator(0))
    assert "Exactly enough" in refusal("allocate", allocator(1))


def test_requests_that_grow_in_turn_each_gather_what_they_wrote():
    texts = random.standard_normal((3, 10, 2, 3))
    pool, free, tables = np.full((9, 4, 2, 3), np.nan), random.permutation(9).tolist(), [[], [], []]
    for position, request in np.ndindex(10, 3):
        assert lesson17.allocate(tables[request], free, position + 1, 4)
        pool[tables[request][position // 4], position % 4] = texts[request, position]
    assert free == [] and not lesson17.allocate(tables[0], free, 13, 4)
    assert (texts == [lesson17.paged_gather(pool, table, 10) for table in tables]).all()
