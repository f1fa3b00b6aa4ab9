"""Run in a browser's kernel by tests/test_in_browser.py: the WebAssembly operations against NumPy's own."""

from itertools import product

import gguf
import numpy as np

from llamalab.backends import reference, wasm
from llamalab.files.tensor import Tensor

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def agree(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-4)


def check_matmul(kind, tokens, outputs, inputs, first_bytes=b""):
    quantisation = gguf.GGMLQuantizationType[kind]
    stored = gguf.quantize(normal(outputs, inputs), quantisation).view(np.uint8)
    stored[0, : len(first_bytes)] = list(first_bytes)
    x, weight = normal(tokens, inputs), Tensor("weight", (outputs, inputs), kind, 0, stored.reshape(-1))
    with np.errstate(invalid="ignore"):
        results = wasm.matmul(x, weight)
        agree(results, x.astype(np.float64) @ gguf.dequantize(stored, quantisation).T)
        np.testing.assert_array_equal(wasm.matmul(x[-1:], weight), results[-1:])  # alone, or in a batch


# Q5_0 has no kernel. The sizes leave part of a tile over, and 67 tokens are more than one block of them.
for kind, tokens, outputs in product(["F32", "F16", "Q8_0", "Q4_0", "Q5_0"], [1, 2, 67], [1, 7, 64]):
    check_matmul(kind, tokens, outputs, 96)
for kind in ("F32", "F16"):
    check_matmul(kind, 3, 5, 13)
for kind, half in product(["F16", "Q8_0", "Q4_0"], [np.nan, np.inf, 6e-8, -0.0]):
    check_matmul(kind, 2, 5, 64, np.float16(half).tobytes())

for tokens, seen in [(1, 5), (1, 259), (5, 37), (21, 21)]:
    q, keys, values = normal(tokens, 6, 16), normal(seen, 2, 16), normal(seen, 2, 16)
    scores = reference.attention_scores(q, keys, 0.25)
    agree(wasm.attention_scores(q, keys, 0.25), scores)
    weights = reference.softmax(scores)
    agree(wasm.attention_mix(weights, values), reference.attention_mix(weights, values))

experts = Tensor("experts", (3, 5, 32), "F32", 0, normal(3, 5, 32).reshape(-1).view(np.uint8))
x, chosen = normal(4, 1, 32), np.array([[0, 1], [2, 0], [1, 2], [0, 2]])
agree(wasm.expert_matmul(x, experts, chosen), reference.expert_matmul(x, experts, chosen))
print("All agree.")
