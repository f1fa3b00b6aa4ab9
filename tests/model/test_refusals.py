import numpy as np
import pytest

import llamalab
from tests.support import altered, public, refused, tiny


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "gemma2"}, {}, "'gemma2'.*gemma3"),
        (
            {"llama.expert_count": 8, "llama.expert_used_count": 2},
            {},
            r"lacks the tensor blk\.0\.ffn_gate_inp",
        ),
        ({"llama.expert_count": 2, "llama.expert_used_count": 3}, {}, "2 experts.*cannot use 3"),
        ({"prism.hadamard.block_size": 64}, {}, r"Hadamard.*prism\.hadamard\.block_size"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "ALiBi"),
        ({}, {"blk.0.mystery.weight": np.ones(4, np.float32)}, r"blk\.0\.mystery\.weight"),
        ({}, {"blk.1.ffn_up.weight": None}, r"lacks the tensor blk\.1\.ffn_up\.weight"),
        ({"llama.block_count": 3}, {}, r"lacks the tensor blk\.2"),
        ({"llama.block_count": 2**31 - 1}, {}, "2147483647 blocks"),
        ({"llama.feed_forward_length": 95}, {}, r"\(96, 64\).*\(95, 64\)"),
        ({"llama.feed_forward_length": [96, 95]}, {}, "block to block"),
        ({"llama.attention.head_count_kv": 3}, {}, "4 query heads.*3 KV"),
        ({"llama.attention.head_count": 0}, {}, "head_count.*at least 1"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "lacks the key.*epsilon"),
        ({"llama.rope.dimension_count": 15}, {}, "even"),
        ({"llama.rope.dimension_count": 32}, {}, "32 values in a head of 16"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "'spiral'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope_factors_short"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "divisor"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(tmp_path, metadata, tensors, message):
    path = altered(tmp_path, metadata=metadata, tensors=tensors)
    with refused(message):
        llamalab.load(path, backend="numpy")
    assert llamalab.open_gguf(path).tensors


def test_a_vocabulary_has_no_weights():
    with refused("no weights"):
        llamalab.load(public("vocab/llama-spm.gguf"))


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "tpu"},
        {"weights": "f16"},
        {"context": 0},
        {"context": 10**12},
        {"rope_theta": -1},
        {"cache_type": "q8_0"},
    ],
    ids=str,
)
def test_bad_options(option):
    with refused(next(iter(option))):
        tiny(**option)


@pytest.mark.parametrize(
    ("ids", "positions", "message"),
    [
        ([], None, "at least one"),
        ([320], None, "outside the vocabulary"),
        ([1] * 257, None, "257 tokens.*256.*context="),
        ([1, 2], [0], "1 positions for 2"),
        ([1], [-1], "negative"),
        ([1], [0.5], "whole numbers"),
    ],
)
def test_bad_ids_leave_the_cache_alone(ids, positions, message):
    model = tiny()
    cache = model.new_cache()
    with refused(message):
        model.logits(ids, cache=cache, positions=positions)
    assert len(cache) == 0
