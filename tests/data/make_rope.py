"""Record the RoPE frequencies that transformers computes for many spellings of config.json.

python make_rope.py OUT.json
"""

import copy
import importlib
import json
import sys
from pathlib import Path

import numpy as np
import transformers as hf

BASE = dict(model_type="llama", hidden_size=128, num_attention_heads=4, max_position_embeddings=16384)
ORIGINAL = dict(original_max_position_embeddings=2048)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
YARN = dict(rope_type="yarn", factor=4.0, **ORIGINAL)
FACTORS = dict(short_factor=np.linspace(1, 2, 12).tolist(), long_factor=np.linspace(1, 30, 12).tolist())
PHI = dict(model_type="phi3", partial_rotary_factor=0.75, **ORIGINAL)
CASES = {
    "no keys at all": {},
    "head_dim": dict(head_dim=48, rope_theta=1000000, rope_scaling=None),
    "old linear": dict(rope_scaling=dict(type="linear", factor=4.0)),
    "new linear": dict(rope_parameters=dict(rope_type="linear", factor=2.5, rope_theta=3e4)),
    "dynamic": dict(rope_scaling=dict(type="dynamic", factor=2.0)),
    "old llama3": dict(rope_theta=5e5, rope_scaling=LLAMA3),
    "new llama3": dict(rope_parameters=dict(LLAMA3, rope_theta=5e5)),
    "yarn": dict(model_type="qwen2", rope_theta=1e6, rope_scaling=YARN),
    "yarn without original": dict(rope_scaling=dict(type="yarn", factor=4.0)),
    "yarn betas": dict(rope_scaling=dict(YARN, beta_fast=16, beta_slow=2, attention_factor=1.5)),
    "yarn untruncated": dict(rope_scaling=dict(YARN, truncate=False)),
    "yarn mscale": dict(rope_scaling=dict(YARN, mscale=1.0, mscale_all_dim=0.707)),
    "old longrope": dict(PHI, rope_scaling=dict(type="longrope", **FACTORS)),
    "longrope magnitude": dict(PHI, rope_scaling=dict(type="longrope", attention_factor=1.3, **FACTORS)),
    "new partial": dict(model_type="phi3", rope_parameters=dict(rope_theta=2e4, partial_rotary_factor=0.5)),
    "neox": dict(model_type="gpt_neox", rotary_pct=0.5, rotary_emb_base=20000),
    "phi default share": dict(model_type="phi"),
    "qwen3 default head": dict(model_type="qwen3", rope_theta=1e6),
    "mixtral default theta": dict(model_type="mixtral"),
    "deepseek": dict(model_type="deepseek_v3", qk_rope_head_dim=16, qk_nope_head_dim=32, rope_scaling=YARN),
}


def record(config):
    loaded = hf.AutoConfig.for_model(**copy.deepcopy(config))
    module = importlib.import_module(type(loaded).__module__.replace("configuration_", "modeling_"))
    rotary = getattr(module, type(loaded).__name__.replace("Config", "RotaryEmbedding"))(loaded)
    result = dict(config=config, frequencies=rotary.inv_freq.tolist(), magnitude=rotary.attention_scaling)
    rotary(rotary.inv_freq, rotary.inv_freq.new_tensor([[39_999]]).long())  # a sequence of 40,000 tokens
    return result | dict(frequencies_at_40000=rotary.inv_freq.tolist())


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(record(BASE | case))}" for name, case in CASES.items()]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
