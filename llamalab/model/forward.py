"""The forward pass: from token ids to a score for every possible next token.

This is the only place where the model is written down. Every family runs through it, and so does every
backend: NumPy carries out each call to `ops` as it comes, and the fast backends record the calls once
and replay them.
"""

from collections.abc import Callable

from llamalab.backends.contract import KeysAndValues, Ops, Step, Value
from llamalab.model.config import Config
from llamalab.model.weights import Linear, Weights

Watcher = Callable[[str, Value], Value]


def unwatched(name: str, value: Value) -> Value:
    return value


def forward(
    config: Config, weights: Weights, ops: Ops, step: Step, cache: KeysAndValues, see: Watcher = unwatched
) -> Value:
    """`see` is shown each value by name, and may hand back another: that is all there is to `trace`."""
    heads, kv_heads, head_size, eps = config.heads, config.kv_heads, config.head_size, config.norm_eps

    def linear(x: Value, layer: Linear) -> Value:
        y = ops.matmul(x, layer.weight)
        return y if layer.bias is None else ops.add(y, layer.bias)

    def scaled(x: Value, factor: float) -> Value:  # only Granite has factors other than 1
        return x if factor == 1 else ops.scale(x, factor)

    # `x` is the residual stream: one row for each token. Each block reads it and adds to it.
    x = see("embed", scaled(ops.embed(weights.token_embd, step.ids), config.embedding_scale))  # (tokens, dim)
    cos, sin = see("rope.cos", step.cos), see("rope.sin", step.sin)  # (tokens, pairs)

    for index, (block, (past_keys, past_values)) in enumerate(zip(weights.blocks, cache, strict=True)):
        at = f"blk.{index}."

        # Attention: each token gathers from itself and the tokens before it.
        h = see(at + "attn_norm", ops.rmsnorm(x, block.attn_norm, eps))
        q = see(at + "q", linear(h, block.attn_q).reshape(-1, heads, head_size))
        k = see(at + "k", linear(h, block.attn_k).reshape(-1, kv_heads, head_size))
        v = see(at + "v", linear(h, block.attn_v).reshape(-1, kv_heads, head_size))
        if config.qk_norm:
            q = see(at + "q_norm", ops.rmsnorm(q, block.attn_q_norm, eps))
            k = see(at + "k_norm", ops.rmsnorm(k, block.attn_k_norm, eps))
        if config.use_rope:
            q = see(at + "q_rope", ops.rope(q, cos, sin, config.pairing))
            k = see(at + "k_rope", ops.rope(k, cos, sin, config.pairing))
        keys = ops.append(past_keys, k, step.start)  # (seen, kv_heads, head_size)
        values = ops.append(past_values, v, step.start)
        scores = see(at + "attn_scores", ops.attention_scores(q, keys, config.attention_scale))
        shares = see(at + "attn_weights", ops.softmax(scores))  # (heads, tokens, seen)
        mixed = see(at + "attn_heads", ops.attention_mix(shares, values))  # (tokens, heads, head_size)
        h = see(at + "attn_out", linear(mixed.reshape(-1, heads * head_size), block.attn_output))
        x = see(at + "mid", ops.add(x, scaled(h, config.residual_scale)))

        # Feed-forward: each token, on its own, works on what it has gathered.
        h = see(at + "ffn_norm", ops.rmsnorm(x, block.ffn_norm, eps))
        gate = see(at + "ffn_gate", linear(h, block.ffn_gate))  # (tokens, ffn_dim)
        up = see(at + "ffn_up", linear(h, block.ffn_up))
        h = see(at + "ffn_hidden", ops.swiglu(gate, up))
        h = see(at + "ffn_out", linear(h, block.ffn_down))  # (tokens, dim)
        x = see(at + "out", ops.add(x, scaled(h, config.residual_scale)))

    if step.last_only:  # to go on writing, we need only the last token's prediction
        x = ops.last_row(x)
    h = see("output_norm", ops.rmsnorm(x, weights.output_norm, eps))
    return see("logits", scaled(linear(h, weights.output), 1 / config.logit_scale))  # (tokens, vocabulary)
