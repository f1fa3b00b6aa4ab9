"""Every operation in plain NumPy. The other backends are tested against this one."""

from collections.abc import Callable

import numpy as np

from llamalab.backends.operations import Pairing
from llamalab.files.blocks import Array
from llamalab.files.tensor import Tensor, one_expert
from llamalab.files.widening import tiles, widened_rows, widening_for

# Llama


def embed(table: Tensor, ids: np.ndarray) -> Array:
    """Look up one row for each token. Only those rows are widened to float32."""
    return widened_rows(table, ids)  # (tokens, dim)


def rmsnorm(x: Array, weight: Array, eps: float) -> Array:
    """Divide each row of `x` by its root mean square, then multiply each column by its `weight`."""
    mean_square = (x * x).sum(axis=-1, keepdims=True) / x.shape[-1]  # (tokens, 1)
    return x / np.sqrt(mean_square + eps) * weight  # (tokens, dim)


def matmul(x: Array, weight: Tensor) -> Array:
    """`x @ weight.T`, a tile of rows at a time, so that the whole matrix never exists in float32."""
    x, widen = widening_for(x, weight)
    out = np.empty((len(x), weight.shape[0]), np.float32)  # (tokens, outputs)
    for rows, stored in tiles(weight):
        np.matmul(x, widen(stored).reshape(-1, x.shape[1]).T, out=out[:, rows])
    return out


def add(x: Array, y: Array) -> Array:
    return x + y


def scale(x: Array, factor: float) -> Array:
    return x * factor


def rope(x: Array, cos: Array, sin: Array, pairing: Pairing) -> Array:
    """Rotate each pair of values in each head by its angle. Any values after the pairs are unchanged."""
    pairs = cos.shape[-1]
    if pairing == "adjacent":  # also called interleaved
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:  # value i pairs with value i + pairs, as in GPT-NeoX and Hugging Face's `rotate_half`
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    cos, sin = cos[:, None], sin[:, None]  # (tokens, 1, pairs): every head uses the same angles
    a, b, out = x[..., first], x[..., second], x.copy()
    out[..., first] = a * cos - b * sin
    out[..., second] = a * sin + b * cos
    return out  # (tokens, heads, head_size)


def append(stored: np.ndarray, new: Array) -> Array:
    """Write the new tokens' keys or values at the end of the KV cache, and return those of all the tokens."""
    stored[-len(new) :] = new
    return stored.astype(np.float32, copy=False)  # (seen, kv_heads, head_size)


def attention_scores(q: Array, keys: Array, scale: float) -> Array:
    """How well each query matches each key. The causal mask gives -inf to a key after its query."""
    (tokens, heads, head_size), (seen, kv_heads, _) = q.shape, keys.shape
    # Grouped-query attention: neighbouring query heads share one key head.
    groups = q.transpose(1, 0, 2).reshape(kv_heads, -1, head_size)  # (kv_heads, group * tokens, head_size)
    scores = (groups @ keys.transpose(1, 2, 0)).reshape(heads, tokens, seen) * scale
    future = np.arange(seen) > np.arange(seen - tokens, seen)[:, None]  # the queries are the last tokens
    return np.where(future, np.float32(-np.inf), scores)  # (heads, tokens, seen)


def window(scores: Array, size: int) -> Array:
    """Sliding-window attention: a query sees only the last `size` keys, its own among them."""
    _, tokens, seen = scores.shape
    too_old = np.arange(seen) <= np.arange(seen - tokens, seen)[:, None] - size
    return np.where(too_old, np.float32(-np.inf), scores)


def softmax(scores: Array) -> Array:
    """Turn each row into positive weights that sum to 1."""
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))  # without the max, exp could overflow
    return odds / odds.sum(axis=-1, keepdims=True)


def attention_mix(weights: Array, values: Array) -> Array:
    """For each token and head, the weighted sum of the values."""
    (heads, tokens, seen), (_, kv_heads, head_size) = weights.shape, values.shape
    mixed = weights.reshape(kv_heads, -1, seen) @ values.transpose(1, 0, 2)
    return mixed.reshape(heads, tokens, head_size).transpose(1, 0, 2)  # (tokens, heads, head_size)


def swiglu(gate: Array, up: Array) -> Array:
    """`gate` decides how much of each value of `up` gets through."""
    return silu(gate) * up


def take_rows(x: Array, rows: np.ndarray) -> Array:
    return x[rows]


# Other families' norms, nonlinearities and gates


def layernorm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    """Like RMSNorm, but it first subtracts each row's mean, and it adds a bias at the end."""
    return rmsnorm(x - x.mean(axis=-1, keepdims=True), weight, eps) + bias


def l2norm(x: Array, eps: float) -> Array:
    """Scale each row to length 1."""
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + eps)


def gelu(x: Array) -> Array:
    """GELU's tanh approximation, which is the form that these models were trained with."""
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):  # for a very negative x, exp gives infinity and the result is 0
        return 1 / (1 + np.exp(-x))


def softcap(x: Array, cap: float) -> Array:
    """Leave small values nearly as they are, and keep large ones within ±cap."""
    return cap * np.tanh(x / cap)


def multiply(x: Array, y: Array) -> Array:
    return x * y


def columns(x: Array, start: int, stop: int) -> Array:
    return x[..., start:stop]


# A mixture of experts


def top_k(scores: Array, k: int) -> np.ndarray:
    """The router's choice: each token's `k` best experts, the best first."""
    return np.argsort(-scores, axis=-1, kind="stable")[:, :k]  # (tokens, k)


def expert_shares(scores: Array, chosen: np.ndarray) -> Array:
    """A softmax over the chosen experts alone."""
    return softmax(np.take_along_axis(scores, chosen, axis=-1))  # (tokens, k)


def expert_matmul(
    x: Array, weights: Tensor, chosen: np.ndarray, *, matmul: Callable[[Array, Tensor], Array] = matmul
) -> Array:
    """Each expert's matrix is read once, for all the tokens that chose it. The others are never read."""
    x = np.broadcast_to(x, (*chosen.shape, x.shape[-1]))  # (tokens, k, inputs)
    out = np.empty((*chosen.shape, weights.shape[1]), np.float32)
    for expert in np.unique(chosen):
        out[chosen == expert] = matmul(x[chosen == expert], one_expert(weights, expert))
    return out  # (tokens, k, outputs)


def expert_mix(shares: Array, outputs: Array) -> Array:
    return np.sum(shares[..., None] * outputs, axis=1)  # (tokens, dim)


# A gated DeltaNet. `past` and `state` are the cache, and are updated in place.


def convolve(x: Array, weight: Array, past: Array) -> Array:
    """A causal convolution: each channel becomes a weighted sum of its own last few values."""
    tokens, taps = len(x), weight.shape[1]
    history = np.concatenate([past, x])  # (taps - 1 + tokens, channels)
    past[:] = history[tokens:]
    return np.sum([history[tap : tap + tokens] * weight[:, tap] for tap in range(taps)], axis=0)


def decay(x: Array, rate: Array) -> Array:
    """The share of its memory that each head keeps. The rates are negative, so it lies between 0 and 1."""
    softplus = np.logaddexp(0, x)
    return np.exp(rate * softplus)  # (tokens, heads)


def delta_rule(q: Array, k: Array, v: Array, decay: Array, beta: Array, state: Array) -> Array:
    """Each head's memory is one matrix, which maps keys to values.

    Each token first updates the matrix, so that its own key maps more nearly to its own value. It then
    multiplies its query by the matrix to read from the memory.
    """
    key_head = np.arange(v.shape[1]) % k.shape[1]
    out = np.empty_like(v)
    for t in range(len(v)):
        query, key = q[t, key_head], k[t, key_head]  # (heads, n)
        state *= decay[t, :, None, None]  # forget a little
        error = v[t] - np.einsum("hi,hij->hj", key, state)  # what the memory gets wrong for this key
        state += np.einsum("hi,hj->hij", key, beta[t, :, None] * error)
        out[t] = np.einsum("hi,hij->hj", query, state)
    return out  # (tokens, heads, n)
