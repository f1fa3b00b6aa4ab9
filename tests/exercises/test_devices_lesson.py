"""Lesson 24: the splits against the whole block, the ring against a sum, and dodges."""

import numpy as np
import pytest

from llamalab import exercises, measure
from llamalab.backends import reference
from llamalab.course.devices import all_reduce_seconds, pipeline_ends
from llamalab.course.lessons.lesson24 import ATTENTION, MLP, split_attention, split_mlp
from llamalab.course.lessons.ring import ring_all_reduce
from tests.lesson_code import defined_in

random = np.random.default_rng(0)


def refusal(name, answer):
    verdict = exercises.check(name, answer)
    assert verdict.status == "failed"
    return verdict.message


@pytest.mark.parametrize("devices", [2, 3])
def test_the_shards_partial_sums_add_up_to_the_whole(devices):
    shapes = [(36, 10), (12, 10), (12, 10), (10, 36), (17, 10), (17, 10), (10, 17)]
    w = dict(zip(ATTENTION + MLP, map(random.standard_normal, shapes), strict=True))
    h = random.standard_normal((5, 10))

    def attention(w):
        q, k, v = ((h @ w[name].T).reshape(5, -1, 4) for name in ATTENTION[:3])
        weights = reference.softmax(reference.attention_scores(q, k, 0.5))
        return reference.attention_mix(weights, v).reshape(5, -1) @ w["attn_output"].T

    def mlp(w):
        return reference.swiglu(h @ w["ffn_gate"].T, h @ w["ffn_up"].T) @ w["ffn_down"].T

    for part, shards in [(attention, split_attention(w, devices, 4)), (mlp, split_mlp(w, devices))]:
        assert len(shards) == devices
        np.testing.assert_allclose(sum(map(part, shards)), part(w), atol=1e-3)


def test_a_shard_may_be_a_copy_and_hold_more_but_one_device_may_not_take_everything():
    def by_groups(w, devices, head_size):
        kv_heads, shards = len(w["attn_k"]) // head_size, []
        for own in np.array_split(range(kv_heads), devices):
            shard = {"head_size": head_size}
            for name in ATTENTION:
                matrix = w[name].T if name == "attn_output" else w[name]
                part = np.concatenate(matrix.reshape(kv_heads, -1, matrix.shape[1])[own])
                shard[name] = part.T if name == "attn_output" else part
            shards.append(shard)
        return shards

    def by_axes(w, devices):
        parts = [np.array_split(w[name], devices, int(name == "ffn_down")) for name in MLP]
        return tuple(w | dict(zip(MLP, own, strict=True)) for own in zip(*parts, strict=True))

    assert exercises.check("split_attention", by_groups) and exercises.check("split_mlp", by_axes)
    refusal("split_mlp", lambda w, devices: [w])
    refusal("split_attention", lambda w, devices, head_size: [w] * devices)


def test_an_answer_may_not_assume_that_the_block_holds_only_the_matrices_to_split():
    def unpacks(w, devices):
        gate, up, down = w.values()
        return split_mlp({"ffn_gate": gate, "ffn_up": up, "ffn_down": down}, devices)

    def cuts_everything(w, devices):
        parts = {name: np.array_split(w[name], devices, 0 if name in MLP[:2] else 1) for name in w}
        return [{name: parts[name][rank] for name in w} for rank in range(devices)]

    def unpacks_attention(w, *sizes):
        return split_attention(dict(zip(ATTENTION, w.values(), strict=True)), *sizes)

    refusal("split_mlp", unpacks)
    refusal("split_mlp", cuts_everything)
    refusal("split_attention", unpacks_attention)


def test_the_shards_may_not_come_from_a_generator_which_one_pass_would_use_up():
    assert "Return a list" in refusal("split_mlp", lambda *given: (s for s in split_mlp(*given)))
    assert "Return a list" in refusal("split_attention", lambda *given: iter(split_attention(*given)))


def test_a_dict_of_lists_is_told_to_be_a_list_of_dicts():
    def by_name(w, devices):
        return {name: [shard[name] for shard in split_mlp(w, devices)] for name in MLP}

    assert "a dict for each device" in refusal("split_mlp", by_name)


def test_shards_with_the_right_numbers_in_the_wrong_places_are_explained():
    def interleaved(w, devices):
        parts = [slice(rank, None, devices) for rank in range(devices)]
        return [
            {"ffn_gate": w["ffn_gate"][own], "ffn_up": w["ffn_up"][own], "ffn_down": w["ffn_down"][:, own]}
            for own in parts
        ]

    def transposed(w, devices):
        return [shard | {"ffn_down": shard["ffn_down"].T} for shard in split_mlp(w, devices)]

    def exchanged(w, devices):
        return split_mlp(w | {"ffn_gate": w["ffn_up"], "ffn_up": w["ffn_gate"]}, devices)

    assert "neighbouring" in refusal("split_mlp", interleaved)
    assert "transposed" in refusal("split_mlp", transposed)
    assert "each other's names" in refusal("split_mlp", exchanged)


def test_parts_that_are_cut_from_another_matrix_of_the_same_shape_are_explained():
    def gate_twice(*given):
        return [shard | {"ffn_up": shard["ffn_gate"]} for shard in split_mlp(*given)]

    def keys_twice(*given):
        return [shard | {"attn_v": shard["attn_k"]} for shard in split_attention(*given)]

    assert "cut from `ffn_gate`" in refusal("split_mlp", gate_twice)
    assert "cut from `attn_k`" in refusal("split_attention", keys_twice)


def test_the_last_shard_may_not_take_only_what_is_left_over():
    def rounded_up(w, devices):
        size = -(-len(w["ffn_gate"]) // devices)
        parts = [slice(rank * size, (rank + 1) * size) for rank in range(devices)]
        return [
            {"ffn_gate": w["ffn_gate"][own], "ffn_up": w["ffn_up"][own], "ffn_down": w["ffn_down"][:, own]}
            for own in parts
        ]

    assert "at most one" in refusal("split_mlp", rounded_up)


@pytest.mark.parametrize(
    ("first_head", "advice"),
    [
        (lambda rank, heads, devices: rank * -(-heads // devices), "differ by at most one"),
        (lambda rank, heads, devices: rank * heads // devices, "first devices take the extra"),
        (lambda rank, heads, devices: rank and rank * (heads // devices) + heads % devices, "one extra"),
    ],
)
def test_kv_heads_that_are_shared_out_in_another_way_are_explained(first_head, advice):
    def split(w, devices, head_size):
        heads, group = len(w["attn_k"]) // head_size, len(w["attn_q"]) // len(w["attn_k"])
        shards = []
        for rank in range(devices):
            start, stop = (head_size * first_head(r, heads, devices) for r in (rank, rank + 1))
            kv, q = slice(start, stop), slice(group * start, group * stop)
            parts = w["attn_q"][q], w["attn_k"][kv], w["attn_v"][kv], w["attn_output"][:, q]
            shards.append(dict(zip(ATTENTION, parts, strict=True)))
        return shards

    assert advice in refusal("split_attention", split)


@pytest.mark.parametrize("devices", [1, 2, 3, 6])
def test_the_lessons_ring_gives_the_sum_in_the_time_that_the_formula_says(devices):
    sizes, arrays = [], list(random.standard_normal((devices, 4, 6)))
    lesson = defined_in("24", "resume", "all_reduce", ring=ring_all_reduce, message_sizes=sizes)
    np.testing.assert_allclose(lesson.all_reduce(arrays), np.sum(arrays, axis=0))
    seconds = sum(0.5 + size / 100 for size in sizes)
    assert all_reduce_seconds(arrays[0].nbytes, devices, 100, 0.5) == pytest.approx(seconds)


def test_a_ring_may_start_from_another_chunk():
    def two_loops(chunks, rank):
        n = len(chunks)
        for step in range(n - 1):
            received = yield chunks[(rank - step - 1) % n]
            chunks[(rank - step - 2) % n] += received
        for step in range(n - 1):
            chunks[(rank - step - 1) % n] = yield chunks[(rank - step) % n]

    assert exercises.check("ring_all_reduce", two_loops)


def test_a_ring_must_use_its_link_and_must_end():
    shared = {}

    def through_a_global(chunks, rank):
        shared[rank] = chunks.copy()
        for _ in range(2 * (len(chunks) - 1)):
            yield chunks[0]
        chunks[:] = sum(shared[other] for other in range(len(chunks)))

    def endless(chunks, rank):
        while True:
            yield chunks[0]

    assert "only from what it receives" in refusal("ring_all_reduce", through_a_global)
    assert "must be a generator" in refusal("ring_all_reduce", lambda chunks, rank: chunks)
    refusal("ring_all_reduce", endless)


def test_a_ring_that_loses_the_fractions_is_not_accused_of_bypassing_its_link():
    def whole_numbers(chunks, rank):
        devices = len(chunks)
        for step in range(2 * (devices - 1)):
            received = yield chunks[(rank - step) % devices]
            index = (rank - step - 1) % devices
            with np.errstate(invalid="ignore"):
                chunks[index] = chunks[index] + received if step < devices - 1 else received.astype(int)

    assert "It should be" in refusal("ring_all_reduce", whole_numbers)


def test_whole_arrays_in_the_right_number_of_steps_are_explained():
    def whole(chunks, rank):
        message = chunks.copy()
        for step in range(2 * (len(chunks) - 1)):
            message = yield message
            if step < len(chunks) - 1:
                chunks += message

    assert "Send only one chunk" in refusal("ring_all_reduce", whole)


def test_no_device_may_take_a_step_more_than_the_others():
    def lingering(chunks, rank):
        yield from ring_all_reduce(chunks, rank)
        if rank == 1:
            yield chunks[0]

    assert "same number of steps" in refusal("ring_all_reduce", lingering)


def test_what_the_lesson_says_of_the_links_holds_for_the_recorded_h100():
    h100 = measure.gpu_figures()[0]["benchmarks"]["8B"]
    speeds = h100["rows"][0]
    assert (speeds["format"], h100["settings"]["prefill"]) == ("F16", 512)
    one_gpu = {1: 1 / speeds["decode"]["median"], 512: 512 / speeds["prefill"]["median"]}
    llama = measure.SHAPES["llama-3.1-8b"]
    speed_up = defined_in("24", "all_reduce_seconds", "speed_up", llama=llama, one_gpu=one_gpu).speed_up
    assert 1 < speed_up(1, 4, 450e9, 3e-6) < speed_up(512, 4, 450e9, 3e-6) < 3
    assert speed_up(1, 4, 12.5e9, 10e-6) == pytest.approx(1, abs=0.1)
    assert speed_up(512, 4, 12.5e9, 10e-6) < 1 < speed_up(512, 4, 125e9, 10e-6)
    assert round(speed_up(1, 4, np.inf, 10e-6), 1) == 1  # the latency alone uses up the time that is saved


def test_after_the_first_micro_batch_the_slowest_stage_sets_the_pace():
    stages = random.uniform(1, 5, 4)
    np.testing.assert_allclose(pipeline_ends(stages, 7)[:, -1], stages.sum() + stages.max() * np.arange(7))


def test_the_lesson_writes_out_the_estimates_that_its_figures_draw():
    lesson = defined_in("24", "all_reduce_seconds", "pipeline_ends")
    assert lesson.all_reduce_seconds(700, 5, 11, 3) == all_reduce_seconds(700, 5, 11, 3)
    np.testing.assert_array_equal(lesson.pipeline_ends([2, 5, 3], 4), pipeline_ends([2, 5, 3], 4))
