"""Qwen3.5's mixtures of experts: a Qwen3.5 with experts in place of each feed-forward network.

Every token also uses one shared expert, whose output is scaled by a gate between 0 and 1.
"""

from dataclasses import replace
from functools import partial

from llamalab._errors import LlamalabError
from llamalab.backends.operations import Value
from llamalab.files.metadata import Metadata
from llamalab.model.config import BlockConfig, Config
from llamalab.model.families import llama, mixture, qwen35
from llamalab.model.families.family import Keys
from llamalab.model.steps import Pass
from llamalab.model.weights import Shapes


def feed_forward(run: Pass, index: int, h: Value) -> Value:
    ops, block = run.ops, run.weights.blocks[index]
    routed, shared = mixture.routed_experts(run, index, h), mixture.shared_expert(run, index, h)
    gate = ops.sigmoid(run.linear(h, block.ffn_gate_inp_shexp))  # (tokens, 1)
    return ops.add(routed, ops.multiply(shared, run.see(f"blk.{index}.ffn_shared_gate", gate)))


def block_tensors(config: Config, block: BlockConfig) -> Shapes:
    shapes = qwen35.mixing_tensors(config, block) | mixture.expert_tensors(config)
    return shapes | {"ffn_gate_inp_shexp": (1, config.dim)}


def configure(config: Config, keys: Metadata) -> Config:
    if not (config.experts and config.experts.shared_ffn_dim):
        raise LlamalabError(f"{keys.file} is a qwen35moe model, which must have experts and a shared expert.")
    return qwen35.configure(config, keys)


def gguf_keys(hf: Metadata) -> Keys:
    sizes = {
        "feed_forward_length": hf.count("moe_intermediate_size"),
        "expert_feed_forward_length": hf.count("moe_intermediate_size"),
        "expert_shared_feed_forward_length": hf.count("shared_expert_intermediate_size"),
    }
    return qwen35.gguf_keys(hf) | mixture.gguf_keys(hf) | sizes


NAMES = qwen35.NAMES | {
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
DEFAULTS = qwen35.DEFAULTS | {
    "num_hidden_layers": 40, "num_key_value_heads": 2, "num_local_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip
CHECKPOINT = replace(
    qwen35.CHECKPOINT, naming=llama.naming_with(NAMES), defaults=DEFAULTS, gguf_keys=gguf_keys
)

QWEN35_MOE = replace(
    qwen35.QWEN35,
    architecture="qwen35moe",
    forward=partial(qwen35.forward, feed_forward=feed_forward),
    block_tensors=block_tensors,
    configure=configure,
    model_types={"qwen3_5_moe_text": CHECKPOINT},
    vision_types={"qwen3_5_moe": False},
    may_have_experts=True,
)
