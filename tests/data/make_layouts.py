"""Record how transformers saves a checkpoint of each kind that converts, and the logits that it gives.

    python make_layouts.py OUT

Each OUT/NAME.npz has the config.json and the tensors' names and shapes. The weights are those of seeded.py,
which transformers has loaded from the checkpoint. Nothing passes through llamalab.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from make_families import gemma, ministral, qwen35
from make_tiny import COMMON, GRANITE, VOCABULARY, longrope, rope
from safetensors.numpy import load_file, save_file
from seeded import seeded_tensor

PLAIN = rope("default", 1e4)
WIDE_HEADS = dict(head_dim=32)  # not dim / heads
TIED = dict(tie_word_embeddings=True)
WINDOW = dict(sliding_window=7)
EXPERTS = dict(intermediate_size=40, num_local_experts=5, num_experts_per_tok=2)
QWEN_EXPERTS = dict(moe_intermediate_size=24, num_experts=12, num_experts_per_tok=3)
GEMMA = gemma(7, 32, rope_type="linear", factor=8.0) | dict(num_hidden_layers=7)
QWEN35 = qwen35(2, 6, 16, 32) | dict(num_hidden_layers=4)
QWEN35_MOE = QWEN35 | QWEN_EXPERTS | dict(shared_expert_intermediate_size=40)
M_ROPE = rope("default", 1e6, mrope_section=[4, 2, 2])
SLIDING, LINEAR, FULL = "sliding_attention", "linear_attention", "full_attention"

TEXT = {
    "mistral": ("Mistral", PLAIN | WIDE_HEADS | WINDOW),
    "ministral": ("Ministral", PLAIN | WIDE_HEADS | WINDOW | dict(layer_types=[FULL, SLIDING])),
    "mixtral": ("Mixtral", PLAIN | WIDE_HEADS | EXPERTS),
    "mixtral-window": ("Mixtral", PLAIN | EXPERTS | WINDOW | TIED),
    "phi3": ("Phi3", PLAIN | dict(original_max_position_embeddings=256)),
    "phi3-longrope": ("Phi3", longrope(6, 32, partial_rotary_factor=0.75) | TIED),
    "phi3-window": ("Phi3", PLAIN | WINDOW | dict(original_max_position_embeddings=256)),
    "granite": ("Granite", PLAIN | GRANITE | dict(attention_bias=True, mlp_bias=True)),
    "granitemoe": ("GraniteMoe", PLAIN | GRANITE | EXPERTS | TIED),
    "granitemoe-shared": ("GraniteMoeShared", PLAIN | GRANITE | EXPERTS | dict(shared_intermediate_size=24)),
    "qwen3moe": ("Qwen3Moe", PLAIN | WIDE_HEADS | QWEN_EXPERTS | dict(norm_topk_prob=True)),
    "qwen3moe-window": (
        "Qwen3Moe", PLAIN | QWEN_EXPERTS | WINDOW | dict(norm_topk_prob=True, use_sliding_window=True),
    ),
    "ministral3": ("Ministral3", ministral(16, 16.0) | WIDE_HEADS),
    "gemma3": ("Gemma3Text", GEMMA),
    "gemma3-scalar": (
        "Gemma3Text",
        GEMMA | dict(query_pre_attn_scalar=12, final_logit_softcapping=3.0, tie_word_embeddings=False),
    ),
    "gemma3-all-sliding": ("Gemma3Text", gemma(7, 32)),
    "gemma3-pattern": ("Gemma3Text", GEMMA | dict(num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)),
    "gemma3-irregular": ("Gemma3Text", GEMMA | dict(num_hidden_layers=2, layer_types=[FULL, SLIDING])),
    "qwen35": ("Qwen3_5Text", QWEN35),
    "qwen35-interval": ("Qwen3_5Text", qwen35(3, 3, 8, 32) | TIED | dict(layer_types=[LINEAR, FULL])),
    "qwen35-irregular": ("Qwen3_5Text", qwen35(2, 4, 16, 32) | dict(layer_types=[FULL, LINEAR])),
    "qwen35moe": ("Qwen3_5MoeText", QWEN35_MOE),
}  # fmt: skip

VIT = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
VIT |= dict(image_size=16)
QWEN_VIT = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64, patch_size=2)
QWEN3_VIT = QWEN_VIT | dict(num_position_embeddings=4, deepstack_visual_indexes=[0])
# The outer model, its text model, and its vision model.
VISION = {
    "gemma3-vision": ("Gemma3", TEXT["gemma3"], VIT),
    "ministral3-vision": ("Mistral3", TEXT["ministral3"], VIT | dict(model_type="pixtral", head_dim=8)),
    "mistral-vision": ("Mistral3", ("Mistral", PLAIN | TIED), VIT | dict(model_type="pixtral", head_dim=8)),
    "llava": ("Llava", ("Llama", PLAIN), VIT | dict(model_type="clip_vision_model")),
    "smolvlm": ("SmolVLM", ("Llama", PLAIN), VIT),
    "qwen2.5-vision": ("Qwen2_5_VL", ("Qwen2_5_VLText", M_ROPE | TIED), QWEN_VIT),
    "qwen3-vision": ("Qwen3VL", ("Qwen3VLText", M_ROPE | dict(head_dim=16)), QWEN3_VIT),
    "qwen3moe-vision": ("Qwen3VLMoe", ("Qwen3VLMoeText", M_ROPE | QWEN_EXPERTS), QWEN3_VIT),
    "qwen35-vision": ("Qwen3_5", ("Qwen3_5Text", QWEN35 | TIED), QWEN3_VIT),
    "qwen35moe-vision": ("Qwen3_5Moe", TEXT["qwen35moe"], QWEN3_VIT),
}
OTHER_TYPES = {"gpt2", "qwen2", "qwen2_vl_text", "qwen3", "smollm3"}  # with no case here


def text_config(family, settings):
    return getattr(hf, f"{family}Config")(**COMMON | settings)


def configs():
    for name, case in TEXT.items():
        yield name, hf.AutoModelForCausalLM, text_config(*case)
    for name, (outer, case, vision) in VISION.items():
        text = text_config(*case)
        parts = dict(text_config=text.to_dict(), vision_config=dict(vision))
        config = getattr(hf, f"{outer}Config")(**parts, tie_word_embeddings=text.tie_word_embeddings)
        yield name, hf.AutoModelForImageTextToText, config


def saved_shapes(model, folder, is_original):
    """transformers 5 saves under the names of version 4, or else under its own."""
    model.save_pretrained(folder, save_original_format=is_original)
    return {name: list(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}


def record(auto, folder, shapes, target):
    tensors = {name: seeded_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    ids = torch.randint(3, VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))
    logits = model(input_ids=ids, use_cache=False).logits[0, 9::10].numpy()
    layout = json.dumps({"config": json.loads((folder / "config.json").read_text()), "shapes": shapes})
    np.savez_compressed(target, layout=layout.encode(), ids=ids[0].numpy(), logits=logits)


def write(out):
    out.mkdir(exist_ok=True)
    for name, auto, config in configs():
        with tempfile.TemporaryDirectory() as temporary:
            model, folder = auto.from_config(config), Path(temporary)
            old, new = saved_shapes(model, folder, True), saved_shapes(model, folder, False)
            record(auto, folder, old, out / f"{name}.npz")
            if new != old:
                record(auto, folder, new, out / f"{name}-v5.npz")


def write_defaults(out):
    """For each model type, the config that transformers makes when it is given no keys at all."""
    types = sorted({config.get_text_config().model_type for *_, config in configs()} | OTHER_TYPES)
    lines = [json.dumps(json.loads(hf.AutoConfig.for_model(name).to_json_string())) for name in types]
    (out / "defaults.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        write(Path(sys.argv[1]))
    write_defaults(Path(sys.argv[1]))
