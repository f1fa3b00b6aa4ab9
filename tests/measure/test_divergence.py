from fnmatch import fnmatchcase

import numpy as np
import pytest
from ml_dtypes import bfloat16

from llamalab import measure
from tests.support import DATA, TINY, in_other_pairing, refused, tiny

IDS = [5, 9, 2, 7, 3]


def first(healthy, suspect, **options):
    return measure.compare_traces(healthy, suspect, **options).first


def test_a_distance_is_relative_to_each_tokens_own_row():
    healthy = {"x": np.array([[3000.0, 4000], [3, 4]])}
    comparison = measure.compare_traces(healthy, {"x": [[3000, 4001], [3, 5]]}, tolerance=0.01)
    np.testing.assert_allclose(comparison.distances["x"], [1 / 5000, 1 / 5])
    assert comparison.first == ("x", 1)


@pytest.mark.parametrize("family", TINY)
def test_steps_join_up_to_one_pass_and_an_edit_is_found(family):
    model = tiny(family)
    healthy, cache = model.trace(IDS), model.new_cache()
    steps = [model.trace(ids, cache=cache) for ids in (IDS[:3], IDS[3:4], IDS[4:])]
    comparison = measure.compare_traces(healthy, steps)
    assert comparison.first is None and list(comparison.distances) == list(healthy)
    nudged = model.trace(IDS, edits={"blk.1.v": lambda v: v * np.reshape([1, 1, 1.01, 1, 9], (5, 1, 1))})
    assert first(steps, nudged) == ("blk.1.v", 2)


def test_another_engine_may_give_some_names_in_any_order_and_layout():
    healthy = tiny().trace(IDS)
    mine = {
        "logits": healthy["logits"] + 1,
        "blk.0.out": healthy["blk.0.out"].astype(bfloat16),
        "blk.0.attn_weights": healthy["blk.0.attn_weights"][None],
        "blk.0.q": healthy["blk.0.q"].reshape(5, -1),
        "embed": healthy["embed"][None].tolist(),
        "blk.0.otu": healthy["blk.0.out"],
    }
    comparison = measure.compare_traces(healthy, mine)
    assert comparison.first == ("blk.0.out", 0)
    assert "up to blk.0.attn_weights agrees" in repr(comparison) and "'blk.0.otu'" in repr(comparison)
    assert first(healthy, mine, tolerance=0.01) == ("logits", 0)


@pytest.mark.parametrize("pieces", [[5], [3, 1, 1], [1]])
def test_either_side_may_come_from_pytorchs_hooks(pieces):
    model, names = tiny(), ["embed", "blk.0.q", "blk.0.k", "blk.0.v", "blk.0.attn_heads", "blk.1.out"]
    ours, starts = model.trace(IDS[: sum(pieces)], keep=names), np.cumsum([0, *pieces])
    hooked = [
        {name: ours[name][start : start + count].reshape(1, count, -1).copy() for name in names}
        for start, count in zip(starts, pieces, strict=False)
    ]
    assert first(ours, hooked) is None and first(hooked, ours) is None
    hooked[-1]["blk.0.v"][0, -1] += 1
    assert first(ours, hooked) == first(hooked, ours) == ("blk.0.v", sum(pieces) - 1)


def hooks(name, keep):
    """What transformers' hooks give: see data/make_hooks.py."""
    with np.load(DATA / "hooks.npz") as saved:
        found = {key.partition(" ")[2]: saved[key] for key in saved if key.startswith(f"{name} ")}
    return {key: array for key, array in found.items() if fnmatchcase(key, keep)}


@pytest.mark.parametrize("name", ["mistral", "qwen3"])
def test_a_healthy_file_agrees_with_transformers_hooks(name):
    ours, theirs = tiny(name).trace(IDS), hooks(name, "*")
    for sides in ((ours, theirs), (theirs, ours)):
        comparison = measure.compare_traces(*sides)
        assert comparison.first is None and "pairing" not in repr(comparison)
        assert ("Hugging Face's ordering" in repr(comparison)) == (name == "mistral")
    theirs["blk.1.k"][0, 3] *= 2
    assert first(ours, theirs) == ("blk.1.k", 3)


@pytest.mark.parametrize("keep", ["*", "blk.0.[qkv]", "blk.*.[qk]"])
def test_a_llama_that_was_never_permuted_is_not_cleared(keep):
    healthy = tiny("mistral")
    broken = in_other_pairing(healthy, to="half").trace(IDS)
    for sides in ((broken, hooks("mistral", keep)), (hooks("mistral", keep), broken)):
        assert "never permuted" in repr(measure.compare_traces(*sides))
    comparison = measure.compare_traces(healthy.trace(IDS, keep=keep), broken)
    assert comparison.first == ("blk.0.q", 0) and "in the other pairing" in repr(comparison)


def test_a_family_that_needs_no_permutation_is_blamed_for_one():
    comparison = measure.compare_traces(
        hooks("qwen3", "*"), in_other_pairing(tiny("qwen3"), to="adjacent").trace(IDS)
    )
    assert comparison.first == ("blk.0.q", 0) and "in the other pairing" in repr(comparison)


def test_a_wrong_theta_is_not_taken_for_the_pairing():
    comparison = measure.compare_traces(hooks("mistral", "*"), tiny("mistral", rope_theta=50).trace(IDS))
    assert comparison.first == ("blk.0.attn_out", 1) and "pairing" not in repr(comparison)


def test_odd_values_never_pass_for_agreement():
    healthy = {"x": np.array([[0.0, 0], [1, -np.inf], [1, 2]])}
    assert first(healthy, healthy) is None
    for token, row in [(0, [0, 1e-9]), (1, [1, 0]), (2, [1, np.nan]), (2, [np.inf, 2])]:
        suspect = healthy["x"].copy()
        suspect[token] = row
        assert first(healthy, {"x": suspect}) == ("x", token)
    assert first({"ids": [7, 40_000]}, {"ids": [7, 40_001]}) == ("ids", 1)


def test_a_wrong_shape_is_a_divergence():
    healthy = {"x": np.ones((3, 4))}
    for shape, token in [((4, 3), 0), ((2, 4), 2), ((5, 4), 3)]:
        comparison = measure.compare_traces(healthy, {"x": np.ones(shape)})
        assert comparison.first == ("x", token)
        assert f"the shape is {shape} and should be (3, 4)" in repr(comparison)


def test_refusals():
    healthy = {"x": np.ones((3, 4))}
    for suspect, message in [
        ({"y": [1]}, "no name in common"),
        ([], "no name in common"),
        (np.ones(3), "suspect must be a dict"),
        ({"x": None}, "must be an array of numbers"),
        ({"x": [[1], [1, 2]]}, "must be an array of numbers"),
        ([healthy, {"x": np.ones((1, 5))}], "do not fit together"),
    ]:
        with refused(message):
            measure.compare_traces(healthy, suspect)
    with refused("tolerance must be a number"):
        measure.compare_traces(healthy, healthy, tolerance=np.nan)
