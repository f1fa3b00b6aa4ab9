import numpy as np
import pytest

from llamalab.backends import reference
from llamalab.files.blocks import DECODERS
from llamalab.files.tensor import Tensor, expanded
from tests.support import random_matrix


@pytest.mark.parametrize("kind", [*DECODERS, "IQ2_XXS", "TQ1_0"])
def test_each_decoder_equals_gguf(kind):
    tensor, values = random_matrix(kind, 9, 512)
    np.testing.assert_array_equal(tensor.to_float32(), values, strict=True)


@pytest.mark.parametrize("finite_only", [True, False])
def test_the_matmul_widens_every_half_exactly(finite_only):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)] if finite_only else halves
    column = Tensor("halves", (len(halves), 1), "F16", 0, halves.view(np.uint8))
    with np.errstate(invalid="ignore"):
        for weight in (column, expanded(column)):
            np.testing.assert_array_equal(reference.matmul(np.ones((1, 1), np.float32), weight)[0], halves)


@pytest.mark.parametrize("size", [1e-30, 1, 65_535, 1e9])
def test_both_layouts_give_the_same_bits_for_activations_of_any_size(size):
    weight, _ = random_matrix("F16", 50, 64)
    x = np.linspace(-size, size, 64, dtype=np.float32)[None]
    np.testing.assert_array_equal(reference.matmul(x, weight), reference.matmul(x, expanded(weight)))
