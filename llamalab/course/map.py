"""The path from a prompt to the next token, with the lessons that open each piece, and part two beneath."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llamalab._errors import LlamalabError, brief
from llamalab.drawing.sketch import Sketch
from llamalab.model.config import Config
from llamalab.model.model import Model


def course_map(config: Config | Model, *, ax: Axes | None = None) -> Figure:
    """One step of generation, with this model's sizes."""
    config = config.config if isinstance(config, Model) else config
    if not isinstance(config, Config):
        raise LlamalabError(f"Expected a model from llamalab.load(), or its config, not {brief(config)}.")
    differences = _differences(config)
    sketch = Sketch(61, 36 + 1.2 * len(differences), ax)
    sketch.label(0, 0, "Part one: how a model runs", ha="left", va="top", weight="bold")
    inside = "05 The forward pass\n06 Attention and the KV cache\n07 RoPE   08 Stretching RoPE"
    tokenizer = sketch.box(5, 5, 8, 7, "Tokenizer", "03 Tokens", color="green")
    model = sketch.box(18.5, 5, 18.5, 7, f"Model: {config.blocks} blocks", inside)
    sampler = sketch.box(44, 5, 11, 7, "Sampler", "04 Live\ngeneration", color="orange")
    stored = "02 Inside a GGUF file\n09 F16 versus F32\n10 Quantisation"
    weights = sketch.box(0, 17, 18, 7, "The weights", stored, color="grey")
    hardware = sketch.box(
        20.5, 17, 18, 7, "The hardware", "11 The speed limit\n12 Kernels on the GPU", color="grey"
    )
    sketch.box(44, 17, 17, 7, "All of it", "13 Bug clinic\n14 Your own engine", color="purple")
    sketch.arrow((0, 8.5), tokenizer.left, label="prompt")
    sketch.arrow(tokenizer.right, model.left, label="token\nids")
    sketch.arrow(model.right, sampler.left, label=f"{config.vocabulary:,}\nlogits")
    sketch.arrow(sampler.right, (61, 8.5), label="next\ntoken")
    again = "add the token to the ids, and go round again"
    sketch.arrow(sampler.top, (49.5, 3.2), (15.75, 3.2), (15.75, 5.6), label=again)
    sketch.arrow(weights.top, (9, 14.5), (24, 14.5), (24, 12))
    sketch.arrow(hardware.top, (29.5, 12))
    sketch.line((0, 26), (61, 26), color="grey", ls=":")
    sketch.label(0, 28, "Part two: how engines go further", ha="left", weight="bold")
    sketch.box(0, 30, 18, 5.4, "Longer texts", "15 Long texts\n16 Flash attention")
    sketch.box(
        21.5, 30, 18, 5.4, "More from each pass", "17 Many at once\n18 Speculative decoding", color="orange"
    )
    sketch.box(43, 30, 18, 5.4, "Changing the model", "19 Steering\n20 From GPT-2 to today", color="purple")
    if differences:
        sketch.note(0, 36.2, "\n".join(differences), ha="left", va="top")
    return sketch.figure


def _differences(config: Config) -> list[str]:
    """Where the lessons, which follow a Llama, do not describe this model."""
    recurrent = sum(block.recurrent for block in config.by_block)
    windows = sum(block.window > 0 for block in config.by_block)
    sentences = []
    if not any(block.rope for block in config.by_block):
        sentences.append("This model has no RoPE, so lessons 07 and 08 do not apply to it.")
    if recurrent:
        sentences.append(
            f"In {recurrent} of its blocks, a recurrent state stands in for attention and the KV cache."
        )
    if windows:
        sentences.append(
            f"In {windows} of its blocks, attention has a sliding window of {config.sliding_window:,} tokens."
        )
    if experts := config.experts:
        sentences.append(
            f"In each block, a router sends a token to {experts.used} of {experts.total} experts."
        )
    return sentences
