"""A model: its config and weights, the forward pass, the KV cache and tracing."""
