"""The clinic's faults. Reading this file spoils lesson 13.

Each one reaches the real computation as any user could: it replaces an operation, edits a value, or hands
the model the wrong positions or ids. The forward pass knows nothing of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from llamalab import rope
from llamalab.backends import reference
from llamalab.model.config import Config
from llamalab.model.families import family_of, tensor_shapes
from llamalab.model.hooks import Edits

WINDOWS = 16, 32  # the shortest and the longest that a patient gets


@dataclass(frozen=True)
class Fault:
    story: str
    ops: Mapping[str, Callable[..., np.ndarray]] = field(default_factory=dict)  # for `with_ops`
    edits: Callable[[np.ndarray], Edits] = lambda positions: {}  # for `trace`
    jump: int = 0  # added to every position after the prefill
    extra_bos: bool = False


def double_bos(config: Config, random: Generator) -> Fault:
    return Fault("It puts a BOS token before the chat template's own opening.", extra_bos=True)


def theta(config: Config, random: Generator) -> Fault:
    wrong = float(random.choice([other for other in (1e4, 5e5, 1e6) if other != config.rope_theta]))

    def tables(positions: np.ndarray) -> Edits:
        cos, sin = rope.precompute(positions[-1] + 1, config.rotated_size, wrong, config.rope_scaling)
        return {"rope.cos": lambda _: cos[positions], "rope.sin": lambda _: sin[positions]}

    return Fault(f"Its theta is {wrong:,.0f}, and the file says {config.rope_theta:,.0f}.", edits=tables)


def position_jump(config: Config, random: Generator) -> Fault:
    jump = int(random.integers(1, 4))
    return Fault(f"After the prefill, every position is {jump} too high.", jump=jump)


def epsilon(config: Config, random: Generator) -> Fault:
    wrong = 1e-6 if config.norm_eps > 5e-6 else 1e-5
    if config.embedding_scale > 1:  # such large values would swamp so small a change
        wrong = 1e-3
    return Fault(
        f"Its norms use an epsilon of {wrong:.0e}, and the file says {config.norm_eps:.0e}.",
        ops={
            "rmsnorm": lambda x, weight, eps: reference.rmsnorm(x, weight, wrong),
            "layernorm": lambda x, weight, bias, eps: reference.layernorm(x, weight, bias, wrong),
        },
    )


def pairing(config: Config, random: Generator) -> Fault:
    return Fault(
        f"These weights need RoPE's {config.pairing} pairing, and it uses the other.",
        ops={
            "rope": lambda x, cos, sin, right: reference.rope(
                x, cos, sin, "half" if right == "adjacent" else "adjacent"
            )
        },
    )


def head_grouping(config: Config, random: Generator) -> Fault:
    dealt = np.arange(config.heads) % config.kv_heads
    return Fault(
        f"Query head h reads KV head h % {config.kv_heads}, not h // {config.heads // config.kv_heads}.",
        ops={
            "attention_scores": lambda q, keys, scale: reference.attention_scores(q, keys[:, dealt], scale),
            "attention_mix": lambda weights, values: reference.attention_mix(weights, values[:, dealt]),
        },
    )


def short_window(config: Config, random: Generator) -> Fault:
    window = int(random.integers(*WINDOWS, endpoint=True))

    def scores(q: np.ndarray, keys: np.ndarray, scale: float) -> np.ndarray:
        slots = np.arange(len(keys))
        too_old = slots <= slots[-len(q) :, None] - window
        return np.where(too_old, -np.inf, reference.attention_scores(q, keys, scale))

    return Fault(f"Each token attends to only the last {window} tokens.", ops={"attention_scores": scores})


def activation(config: Config, random: Generator) -> Fault:
    if family_of(config).activation == "gelu":
        story = "Its feed-forward network uses x * sigmoid(x) in place of GELU."
        return Fault(story, ops={"gelu": reference.silu})
    story = "Its feed-forward gate goes through GELU in place of gate * sigmoid(gate)."
    return Fault(story, ops={"swiglu": lambda gate, up: reference.gelu(gate) * up})


def damaged_tensor(config: Config, random: Generator) -> Fault:
    block = int(random.integers(config.blocks // 4, config.blocks))
    has_gate = any(".ffn_gate" in name for name in tensor_shapes(config, tied=True))
    matrices = ["ffn_gate", "ffn_up"] if has_gate else ["ffn_up"]
    rows = config.experts.ffn_dim if config.experts else config.ffn_dim
    name, count = f"blk.{block}.{random.choice(matrices)}", max(rows // 12, 1)
    start = int(random.integers(rows - count + 1))

    def lose_rows(out: np.ndarray) -> np.ndarray:  # a matrix's row of zeros gives a column of zeros
        out[..., start : start + count] = 0
        return out

    tensor = f"each expert's {name}" if config.experts else f"{name}.weight"
    story = f"Rows {start} to {start + count - 1} of {tensor} are read as zeros."
    return Fault(story, edits=lambda positions: {name: lose_rows})


KINDS = {
    "double BOS": double_bos,
    "theta": theta,
    "position jump": position_jump,
    "epsilon": epsilon,
    "pairing": pairing,
    "head grouping": head_grouping,
    "short window": short_window,
    "activation": activation,
    "damaged tensor": damaged_tensor,
}


def possible(config: Config) -> list[str]:
    """The kinds that would change what this model computes."""
    harmless = [] if any(block.rope == "rope" for block in config.by_block) else ["theta"]
    harmless += [] if config.use_rope else ["pairing"]
    has_learned_positions = "position_embd.weight" in tensor_shapes(config, tied=True)
    harmless += [] if config.use_rope or has_learned_positions else ["position jump"]
    harmless += ["short window"] if all(0 < block.window <= WINDOWS[1] for block in config.by_block) else []
    harmless += ["head grouping"] if config.kv_heads in (1, config.heads) else []
    return [kind for kind in KINDS if kind not in harmless]
