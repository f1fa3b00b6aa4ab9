"""Lesson 23: the simulator against queueing theory, the solutions, other right answers, and dodges."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons.prefix_tree import evict_leaf, match_and_insert
from llamalab.course.load import PoolScheduler, Request, goodput, nearest_rank, random_requests, serve
from llamalab.generation.scheduler import Scheduler
from tests.lesson_code import defined_in
from tests.support import refused

# The seconds for passes of 1, 2, 4, 8, 32 and 128 tokens, on three kinds of machine.
MACHINES = {
    "batching is free": [1, 1, 1, 1, 1.1, 1.3],
    "a laptop": [7, 10, 13, 20, 58, 205],
    "batching gains little": [1, 2, 4, 8, 28, 110],
}


def refusal(name, answer):
    verdict = exercises.check(name, answer)
    assert verdict.status == "failed"
    return verdict.message


def one_second(plan):
    return 1.0


def test_one_at_a_time_waits_as_long_as_the_pollaczek_khinchine_formula_says():
    rate = 0.2
    arrivals = np.cumsum(np.random.default_rng(1).exponential(1 / rate, 20_000))
    replies = np.random.default_rng(2).integers(1, 5, len(arrivals))
    requests = [Request(arrival, 1, reply) for arrival, reply in zip(arrivals, replies, strict=True)]
    waits = [times[0] - 1 for times in serve(requests, Scheduler([], 1), one_second)] - arrivals
    assert waits.mean() == pytest.approx(rate * 7.5 / (2 * (1 - rate * 2.5)), rel=0.06)


def test_a_preempted_request_reads_its_whole_text_again_ahead_of_the_queue():
    plans, scheduler = [], PoolScheduler(8, 4, 100)
    requests = [Request(0, 3, 4), Request(0, 3, 3), Request(0, 4, 1)]
    token_times = serve(requests, scheduler, lambda plan: plans.append(plan) or 1.0)
    assert plans == [{0: 3, 1: 3}, {0: 1, 1: 1}, {0: 1}, {0: 1}, {1: 5}, {2: 4}]
    assert token_times == [[1, 2, 3, 4], [1, 2, 5], [6]] and scheduler.preemptions == 1


def test_the_pool_is_never_overfull_and_a_roomy_one_changes_nothing():
    requests, scheduler = random_requests(100, 0.3), PoolScheduler(150, 8, 32)
    stored, most = {}, []

    def count_slots(plan):
        for request in set(stored) - set(scheduler.running):
            del stored[request]
        for request, tokens in plan.items():
            stored[request] = stored.get(request, 0) + tokens
        most.append(sum(stored.values()))
        return 1.0

    assert [*map(len, serve(requests, scheduler, count_slots))] == [request.reply for request in requests]
    assert max(most) == 150 and scheduler.preemptions > 0
    plain = serve(requests, Scheduler([], 8, 32), one_second)
    assert serve(requests, PoolScheduler(1088, 8, 32), one_second) == plain


def test_a_request_that_can_never_fit_is_refused():
    with refused("needs 11 slots, and the pool has 10"):
        serve([Request(0, 8, 9)], PoolScheduler(10, 2, 32), one_second)


def test_the_lesson_writes_out_the_simulation_that_its_figure_runs():
    lesson = defined_in("23", "random_requests", "serve", Request=Request)
    requests = random_requests(60, 0.2)
    assert lesson.random_requests(60, 0.2) == requests
    ours, theirs = (run(requests, Scheduler([], 8, 128), len) for run in (serve, lesson.serve))
    assert ours == theirs


def test_one_stall_does_not_skew_the_times_that_the_lesson_measures():
    def measured(stalled_pass):
        sizes = []

        def real_pass(plan):
            sizes.append(sum(plan.values()))
            return sizes[-1] + (1000 if len(sizes) == stalled_pass else 0)

        given = dict(real_pass=real_pass, caches={}, defaultdict=defaultdict)
        return defined_in("23", "time_pass", "time_sizes", **given).time_sizes(), sizes

    undisturbed, sizes = measured(None)
    assert all(seconds == size for size, seconds in undisturbed.items())
    large = [size for size in sizes if size > 8]
    assert len(set(large)) == len(large)  # a repeated size would run faster than it does in a server
    for stalled_pass in range(1, len(sizes) + 1):
        assert measured(stalled_pass)[0] == pytest.approx(undisturbed, abs=1)


@pytest.mark.parametrize("machine", MACHINES)
def test_the_lessons_claims_hold_on_machines_of_any_speed(machine):
    cost = np.interp(np.arange(129), [1, 2, 4, 8, 32, 128], MACHINES[machine]).tolist()
    names = ["new_scheduler", "simulated_pass", "capacity_of", "latencies"]
    names += ["one_machine", "replicas", "disaggregated"]
    given = dict(Request=Request, Scheduler=Scheduler, serve=serve, random_requests=random_requests)
    lesson = defined_in("23", *names, cost=cost, **given)
    capacity = lesson.capacity_of(lesson.new_scheduler())
    limits = 2 * (cost[48] + 31 * cost[1]), 1.5 * max(cost)

    def measured(load, server):
        requests = random_requests(1000, load * capacity)
        token_times = server(requests)
        ttfts, gaps = lesson.latencies(requests, token_times)
        good = goodput([request.arrival for request in requests], token_times, *limits)
        return np.array([np.median(ttfts), nearest_rank(ttfts, 99), nearest_rank(gaps, 99), good])

    def with_pool(slots):
        return partial(serve, scheduler=PoolScheduler(slots, 8, 128), run_pass=lesson.simulated_pass)

    light, busy, overloaded = (measured(load, with_pool(1088)) for load in (0.3, 0.7, 1.3))
    assert busy[0] < 1.5 * light[0] and busy[1] > 5 * busy[0]
    assert overloaded[1] > 20 * light[1] and overloaded[2] < 1.2 * light[2]
    assert overloaded[3] < busy[3] / 5
    cramped = measured(0.7, with_pool(300))
    assert cramped[1] > 2 * busy[1] and cramped[2] > 1.5 * busy[2]
    if cost[128] > 2 * cost[8]:  # the lesson says that disaggregation needs slow prefills
        apart, together = measured(0.8, lesson.disaggregated), measured(0.8, lesson.replicas)
        assert apart[2] < together[2] and apart[1] > together[1]


def test_nearest_rank_is_numpys_inverted_cdf():
    values = np.random.default_rng(0).exponential(size=173)
    for percent in range(1, 101):
        assert nearest_rank(values, percent) == np.percentile(values, percent, method="inverted_cdf")


def test_a_percentile_may_be_counted_but_not_borrowed_or_sorted_in_place():
    def counted(values, percent):
        return min(v for v in values if 100 * np.sum(np.array(values) <= v) >= percent * len(values))

    def borrowed(values, percent):
        return np.percentile(values, percent, method="inverted_cdf")

    def in_place(values, percent):
        values.sort()
        return values[math.ceil(percent * len(values) / 100) - 1]

    def in_whole_numbers(values, percent):
        return sorted(values)[(percent * len(values) + 99) // 100 - 1]

    assert exercises.check("nearest_rank", counted) and exercises.check("nearest_rank", in_whole_numbers)
    assert "does the whole exercise" in refusal("nearest_rank", borrowed)
    assert "`sort` and `pop` change a list" in refusal("nearest_rank", in_place)


def test_a_rank_just_over_a_whole_number_is_rounded_up():
    def nearly_up(values, percent):
        return sorted(values)[max(int(percent * len(values) / 100 + 0.9), 1) - 1]

    refusal("nearest_rank", nearly_up)


def test_a_percentile_may_be_of_negative_values():
    def by_magnitude(values, percent):
        return sorted(values, key=abs)[math.ceil(percent * len(values) / 100) - 1]

    refusal("nearest_rank", by_magnitude)


def test_a_wait_of_zero_counts_towards_a_percentile():
    def without_zeros(values, percent):
        return nearest_rank([value for value in values if value], percent)

    assert refusal("nearest_rank", without_zeros).startswith("Given")


def test_a_percentile_that_never_takes_the_smallest_value_is_told_about_ranks():
    def from_index_one(values, percent):
        return max(nearest_rank(values, percent), sorted(values)[:2][-1])

    assert "Ranks count from 1" in refusal("nearest_rank", from_index_one)


def test_a_percent_read_as_a_fraction_is_not_taken_for_another_mistake():
    def one_is_all(values, percent):
        return nearest_rank(values, 100 if percent == 1 else percent)

    assert refusal("nearest_rank", one_is_all).startswith("Given")


def test_goodput_is_the_lessons_example_and_may_be_written_with_pairs():
    def with_pairs(arrivals, token_times, ttft_limit, gap_limit, gaps=slice(None)):
        good = [
            times[0] - arrival <= ttft_limit and all(b - a <= gap_limit for a, b in pairs(times)[gaps])
            for arrival, times in zip(arrivals, token_times, strict=True)
        ]
        return sum(good) / (max(map(max, token_times)) - arrivals[0])

    def pairs(times):
        return [(times[i - 1], times[i]) for i in range(1, len(times))]

    assert goodput([0, 1], [[1, 2, 3], [4, 5]], 2, 1.5) == 0.2
    assert exercises.check("goodput", with_pairs)
    assert "after the first token" in refusal("goodput", partial(with_pairs, gaps=slice(1, None)))
    assert "only a reply's first" in refusal("goodput", partial(with_pairs, gaps=slice(1)))
    assert "only a reply's last" in refusal("goodput", partial(with_pairs, gaps=slice(-1, None)))
    for some in (slice(-1), slice(3)):
        refusal("goodput", partial(with_pairs, gaps=some))


def test_the_longest_request_is_not_the_length_of_the_run():
    def by_longest(arrivals, token_times, *limits):
        ends = np.array([times[-1] for times in token_times])
        good = goodput(arrivals, token_times, *limits) * (ends.max() - arrivals[0])
        return good / (ends - arrivals).max()

    assert "longest request" in refusal("goodput", by_longest)


def test_the_limits_have_no_slack():
    refusal("goodput", lambda arrivals, times, ttft, gap: goodput(arrivals, times, ttft, gap + 0.01))
    refusal("goodput", lambda arrivals, times, ttft, gap: goodput(arrivals, times, ttft + 0.01, gap))


def test_fixed_limits_and_a_rounded_run_are_not_taken_for_other_mistakes():
    def with_the_examples_limits(arrivals, token_times, *limits):
        return goodput(arrivals, token_times, 2, 1.5)

    def in_whole_seconds(arrivals, token_times, *limits):
        seconds = max(map(max, token_times)) - arrivals[0]
        return goodput(arrivals, token_times, *limits) * seconds / int(seconds)

    for answer in (with_the_examples_limits, in_whole_seconds):
        assert refusal("goodput", answer).startswith("Given")


def test_an_early_request_can_end_the_run():
    def ends_with_the_last_two(arrivals, token_times, *limits):
        good = goodput(arrivals, token_times, *limits) * (max(map(max, token_times)) - arrivals[0])
        return good / (max(map(max, token_times[-2:])) - arrivals[0])

    refusal("goodput", ends_with_the_last_two)


def test_a_reply_of_one_token_can_end_the_run():
    def ends_with_a_longer_reply(arrivals, token_times, *limits):
        good = goodput(arrivals, token_times, *limits) * (max(map(max, token_times)) - arrivals[0])
        longer = [times for times in token_times if len(times) > 1] or token_times
        return good / (max(map(max, longer)) - arrivals[0])

    refusal("goodput", ends_with_a_longer_reply)


def test_a_reply_of_one_token_does_not_inherit_the_gaps_of_the_reply_before():
    def with_old_gaps(arrivals, token_times, ttft_limit, gap_limit):
        good, longest_gap = 0, 0
        for arrival, times in zip(arrivals, token_times, strict=True):
            if len(times) > 1:
                longest_gap = np.diff(times).max()
            good += times[0] - arrival <= ttft_limit and longest_gap <= gap_limit
        return good / (max(map(max, token_times)) - arrivals[0])

    assert "the reply before it" in refusal("goodput", with_old_gaps)


def test_a_late_first_token_does_not_end_the_count():
    def stops_when_late(arrivals, token_times, ttft_limit, gap_limit):
        good = 0
        for arrival, times in zip(arrivals, token_times, strict=True):
            if times[0] - arrival > ttft_limit:
                break
            good += all(np.diff(times) <= gap_limit)
        return good / (max(map(max, token_times)) - arrivals[0])

    assert "must not end the count" in refusal("goodput", stops_when_late)


def test_requests_may_arrive_together_and_a_run_may_take_under_a_second():
    def count(arrivals, token_times, *limits):
        return goodput(arrivals, token_times, *limits) * (max(map(max, token_times)) - arrivals[0])

    def by_dict(arrivals, token_times, *limits):
        times_of = dict(zip(arrivals, token_times, strict=True))
        return goodput(list(times_of), list(times_of.values()), *limits)

    def by_index(arrivals, token_times, *limits):
        return goodput(arrivals, [token_times[arrivals.index(arrival)] for arrival in arrivals], *limits)

    def at_least_a_second(arrivals, token_times, *limits):
        return count(arrivals, token_times, *limits) / max(1, max(map(max, token_times)) - arrivals[0])

    for answer in (by_dict, by_index, at_least_a_second):
        refusal("goodput", answer)


def test_the_tree_finds_what_a_table_of_whole_prefixes_finds():
    """vLLM keeps such a table. It frees a prompt's blocks last first, so its oldest entry is a leaf."""
    random, root, table, total = np.random.default_rng(0), {"used": 0, "children": {}}, {}, 0
    for now in range(300):
        blocks = random.integers(2, size=random.integers(1, 6)).tolist()
        prefixes = [tuple(blocks[:end]) for end in range(len(blocks), 0, -1)]
        found = sum(table.pop(prefix, False) for prefix in prefixes)
        table |= dict.fromkeys(prefixes, True)
        assert match_and_insert(root, blocks, now) == found
        total += found
        while len(table) > 12:
            del table[next(iter(table))]
            evict_leaf(root)
    assert total > 300


def test_the_tree_may_be_walked_by_recursion():
    def match(node, blocks, now):
        node["used"] = now  # the root's too, which does not matter
        if not blocks:
            return 0
        found = blocks[0] in node["children"]
        return found + match(node["children"].setdefault(blocks[0], {"children": {}}), blocks[1:], now)

    def leaves(node, depth=0):
        for block, child in node["children"].items():
            if child["children"]:
                yield from leaves(child, depth + 1)
            else:
                yield {"used": child["used"], "depth": depth, "block": block, "parent": node}

    def evict(root, key=lambda leaf: leaf["used"]):
        leaf = min(leaves(root), key=key)
        return leaf["parent"]["children"].pop(leaf["block"])

    assert exercises.check("match_and_insert", match) and exercises.check("evict_leaf", evict)
    refusal("evict_leaf", partial(evict, key=lambda leaf: (-leaf["depth"], leaf["used"])))
    refusal("evict_leaf", partial(evict, key=lambda leaf: (leaf["depth"], leaf["used"])))
    refusal("evict_leaf", partial(evict, key=lambda leaf: leaf["block"]))
    assert "the time 0" in refusal("evict_leaf", partial(evict, key=lambda leaf: leaf["used"] or math.inf))
    for best in (100, 1000, 10**9):  # as if the search began with this time, and not with infinity
        refusal("evict_leaf", partial(evict, key=lambda leaf, best=best: min(leaf["used"], best)))
    for convert in (str, int):
        refusal("evict_leaf", partial(evict, key=lambda leaf, convert=convert: convert(leaf["used"])))

    def emptied(root):
        leaf = min(leaves(root), key=lambda leaf: leaf["used"])
        leaf["parent"]["children"][leaf["block"]] = None

    assert "Remove the key" in refusal("evict_leaf", emptied)

    def ages_the_parent(root):
        leaf = min(leaves(root), key=lambda leaf: leaf["used"])
        evict(root)
        if not leaf["parent"]["children"]:
            leaf["parent"]["used"] = leaf["used"]

    refusal("evict_leaf", ages_the_parent)

    def parent_by_block(root, order):
        parents = {leaf["block"]: leaf["parent"] for leaf in list(leaves(root))[::order]}
        block = min(leaves(root), key=lambda leaf: leaf["used"])["block"]
        del parents[block]["children"][block]

    assert "same block" in refusal("evict_leaf", partial(parent_by_block, order=1))
    refusal("evict_leaf", partial(parent_by_block, order=-1))


def test_a_match_counts_a_repeated_block_and_a_node_of_time_zero():
    def by_index(root, blocks, now):
        found = match_and_insert(root, blocks, now)
        return blocks.index(blocks[found - 1]) + 1 if found else 0

    def by_time(node, blocks, now):
        found = 0
        for block in blocks:
            node = node["children"].setdefault(block, {"used": 0, "children": {}})
            found += node["used"] > 0
            node["used"] = now
        return found

    refusal("match_and_insert", by_index)
    refusal("match_and_insert", by_time)


def test_a_match_counts_a_node_that_was_added_at_the_same_time():
    def older_only(node, blocks, now):
        found = 0
        for block in blocks:
            node = node["children"].setdefault(block, {"used": now, "children": {}})
            found += node["used"] < now
            node["used"] = now
        return found

    refusal("match_and_insert", older_only)


def test_a_match_must_look_beyond_the_first_child():
    def first_child_only(node, blocks, now):
        found = 0
        for block in blocks:
            if block == next(iter(node["children"]), None):
                found += 1
            else:
                node["children"][block] = {"children": {}}
            node = node["children"][block]
            node["used"] = now
        return found

    refusal("match_and_insert", first_child_only)


def test_a_new_node_that_replaces_its_siblings_is_explained():
    def replaces(node, blocks, now):
        found = 0
        for block in blocks:
            if block in node["children"]:
                found += 1
            else:
                node["children"] = {block: {"children": {}}}
            node = node["children"][block]
            node["used"] = now
        return found

    assert "keep the others" in refusal("match_and_insert", replaces)


def test_nodes_that_share_their_children_are_explained():
    def shared(node, blocks, now):
        empty, found = {}, 0
        for block in blocks:
            found += block in node["children"]
            node = node["children"].setdefault(block, {"children": empty})
            node["used"] = now
        return found

    assert "share one dict" in refusal("match_and_insert", shared)
