"""How large a model is, worked out without running it: shapes, presets, memory accounting and `fit`."""
