"""The NumPy backend in a browser, where NumPy has no BLAS. Matrix products go to WebAssembly kernels instead.

book/lite/matmul.py compiles the kernels when the site is built.
"""

import ctypes
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from llamalab._browser import site
from llamalab.backends import reference
from llamalab.files.blocks import DECODERS, Array
from llamalab.files.tensor import Tensor, stored_rows
from llamalab.files.widening import finite_halves, tiles

# The formats that a kernel reads as they are stored, and how many weights of a row it takes at a time.
BLOCK_WEIGHTS = {"F32": 4, "F16": 8, "Q8_0": 32, "Q4_0": 32}
# For little work, NumPy's own loops cost less than calling a kernel, or than transposing the values for it.
FEW_KEYS, FEW_TOKENS = 256, 4


@cache
def _kernel(name: str) -> Any:
    kernel = getattr(ctypes.CDLL(site().kernels), name)
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 4 + [ctypes.c_int] * 4, None
    return kernel


class Product:
    """`x @ weight.T` for one weight, whose `rows` are in the format `kind`.

    Python is slow in a browser, so all that does not depend on `x` is worked out once.
    """

    def __init__(self, rows: np.ndarray, inputs: int, kind: str) -> None:
        if rows.strides[1] != rows.itemsize:  # the rows may lie apart, but each must be in one piece
            rows = np.ascontiguousarray(rows)
        self.kernel = _kernel(f"matmul_{kind}")
        self.rows = rows
        self.panel = np.empty((4, inputs), np.float32)  # room for the kernel to widen four rows
        self.addresses = rows.ctypes.data, self.panel.ctypes.data
        self.sizes = len(rows), inputs, rows.strides[0]

    def __call__(self, x: Array) -> Array:
        x = np.ascontiguousarray(x, np.float32)
        out = np.empty((len(x), len(self.rows)), np.float32)  # (tokens, outputs)
        if out.size:
            self.kernel(out.ctypes.data, x.ctypes.data, *self.addresses, len(x), *self.sizes)
        return out


_products: WeakKeyDictionary[Tensor, Product] = WeakKeyDictionary()


def _float_product(x: Array, rows: Array) -> Array:
    """`x @ rows.T`, for any width."""
    if missing := -x.shape[1] % BLOCK_WEIGHTS["F32"]:
        x, rows = (np.pad(array, [(0, 0), (0, missing)]) for array in (x, rows))
    return Product(rows.astype(np.float32, copy=False), x.shape[1], "F32")(x)


def _has_kernel(weight: Tensor) -> bool:
    if weight.type not in BLOCK_WEIGHTS or weight.shape[1] % BLOCK_WEIGHTS[weight.type] != 0:
        return False
    return weight.type != "F16" or finite_halves(weight)


def matmul(x: Array, weight: Tensor) -> Array:
    product = _products.get(weight)
    if product is None and _has_kernel(weight):
        product = _products[weight] = Product(stored_rows(weight), weight.shape[1], weight.type)
    if product is not None:
        return product(x)
    out = np.empty((len(x), weight.shape[0]), np.float32)  # (tokens, outputs)
    for rows, stored in tiles(weight):
        out[:, rows] = _float_product(x, DECODERS[weight.type](stored).reshape(-1, x.shape[1]))
    return out


def expert_matmul(x: Array, weights: Tensor, chosen: np.ndarray) -> Array:
    return reference.expert_matmul(x, weights, chosen, matmul=matmul)


def attention_scores(q: Array, keys: Array, scale: float) -> Array:
    (tokens, heads, head_size), (seen, kv_heads, _) = q.shape, keys.shape
    groups = (q * scale).transpose(1, 0, 2).reshape(kv_heads, -1, head_size)
    if tokens == 1 and seen <= FEW_KEYS:  # without BLAS, `einsum` is faster than `@`
        return np.einsum("hgd,shd->hgs", groups, keys).reshape(heads, 1, seen)
    products = [_float_product(groups[head], keys[:, head]) for head in range(kv_heads)]
    scores = np.concatenate(products).reshape(heads, tokens, seen)
    future = np.arange(tokens) > np.arange(tokens)[:, None]  # only the new keys can come after a query
    np.copyto(scores[:, :, seen - tokens :], -np.inf, where=future)
    return scores


def attention_mix(weights: Array, values: Array) -> Array:
    (heads, tokens, seen), (_, kv_heads, head_size) = weights.shape, values.shape
    if tokens < FEW_TOKENS:
        return reference.attention_mix(weights, values)
    groups = weights.reshape(kv_heads, -1, seen)
    mixed = [_float_product(groups[head], values[:, head].T) for head in range(kv_heads)]
    return np.concatenate(mixed).reshape(heads, tokens, head_size).transpose(1, 0, 2)


OPERATIONS = {op.__name__: op for op in (matmul, expert_matmul, attention_scores, attention_mix)}
