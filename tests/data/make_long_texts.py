"""Record what transformers makes of M-RoPE's sections, and of a tiny model under scalings that GGUF lacks.

python make_long_texts.py OUT.json
"""

import copy
import importlib
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf

CHECKPOINT = Path(__file__).parent / "safetensors" / "qwen2"
ORIGINAL = dict(original_max_position_embeddings=32)
FACTORS = dict(short_factor=np.linspace(1, 2, 8).tolist(), long_factor=np.linspace(1, 9, 8).tolist())
SCALINGS = {
    "dynamic": dict(rope_type="dynamic", factor=2.0),
    "yarn untruncated": dict(rope_type="yarn", factor=4.0, truncate=False, **ORIGINAL),
    "llama3": dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "longrope": dict(rope_type="longrope", **FACTORS, **ORIGINAL),
}
IDS = np.random.default_rng(0).integers(0, 300, 700)
LENGTH = 300  # past the 256 tokens that the checkpoint states
# Each model type's rotary module, and the sizes for which its default sections fit.
ROTARIES = {
    "cosmos3_edge_text": ("Cosmos3EdgeTextRotaryEmbedding", {}),
    "ernie4_5_vl_moe_text": ("Ernie4_5_VLMoeTextRotaryEmbedding", {}),
    "glm4v_text": ("Glm4vTextRotaryEmbedding", dict(partial_rotary_factor=0.5)),
    "glm4v_moe_text": ("Glm4vMoeTextRotaryEmbedding", dict(head_dim=128)),
    "glm_image_text": ("GlmImageTextRotaryEmbedding", dict(partial_rotary_factor=0.5)),
    "glm_ocr_text": ("GlmOcrTextRotaryEmbedding", {}),
    "hy_v4_vl_text": ("HYV4VLTextRotaryEmbedding", {}),
    "paddleocr_vl_text": ("PaddleOCRRotaryEmbedding", {}),
    "qwen2_5_omni_text": ("Qwen2_5OmniRotaryEmbedding", {}),
    "qwen2_5_vl_text": ("Qwen2_5_VLRotaryEmbedding", {}),
    "qwen2_vl_text": ("Qwen2VLRotaryEmbedding", {}),
    "qwen3_5_text": ("Qwen3_5TextRotaryEmbedding", {}),
    "qwen3_5_moe_text": ("Qwen3_5MoeTextRotaryEmbedding", {}),
    "qwen3_omni_moe_text": ("Qwen3OmniMoeThinkerTextRotaryEmbedding", dict(head_dim=128)),
    "qwen3_vl_text": ("Qwen3VLTextRotaryEmbedding", {}),
    "qwen3_vl_moe_text": ("Qwen3VLMoeTextRotaryEmbedding", {}),
    "qwen4_text": ("Qwen4TextRotaryEmbedding", dict(partial_rotary_factor=0.25)),
    "qwen4_exp_text": ("Qwen4ExpTextRotaryEmbedding", dict(partial_rotary_factor=0.25)),
    "qwen4_moe_text": ("Qwen4MoeTextRotaryEmbedding", dict(partial_rotary_factor=0.25)),
}


def axes_of(config):
    """For each pair, from fast to slow: t, h or w, by which of the three positions makes it rotate."""
    loaded = hf.AutoConfig.for_model(**copy.deepcopy(config))
    module = importlib.import_module(type(loaded).__module__.replace("configuration_", "modeling_"))
    names = [name for name in vars(module) if name.endswith("RotaryEmbedding") and "Vision" not in name]
    wanted = ROTARIES[config["model_type"]][0]
    rotary = getattr(module, wanted if wanted in names else names[0])(loaded)
    sines = torch.stack(
        [rotary(torch.zeros(1), axis.reshape(3, 1, 1))[1].flatten() for axis in torch.eye(3).long()]
    )
    values = sines.sum(0).argsort(descending=True)[::2]  # each pair's sine is there twice
    return "".join("thw"[axis] for axis in sines.argmax(0)[values])


def sections():
    configs = [dict(model_type=name, **sizes) for name, (_, sizes) in ROTARIES.items()]
    configs += [
        dict(model_type="qwen2_vl_text", rope_scaling=dict(type="mrope", mrope_section=[32, 8, 24])),
        dict(model_type="qwen3_vl_text", rope_parameters=dict(rope_theta=5e6, mrope_section=[40, 16, 8])),
        dict(
            model_type="ernie4_5_vl_moe_text", rope_parameters=dict(rope_theta=5e5, mrope_section=[8, 8, 48])
        ),
    ]
    return [dict(config=config, axes=axes_of(config)) for config in configs]


def model_with(scaling):
    config = json.loads((CHECKPOINT / "config.json").read_text())
    config["rope_parameters"] |= scaling
    loaded = hf.AutoConfig.for_model(**config)
    return hf.AutoModelForCausalLM.from_pretrained(CHECKPOINT, config=loaded, dtype=torch.float32)


def last_logits(scaling):
    logits = model_with(scaling)(torch.tensor(IDS[None, :LENGTH])).logits[0, -1]
    return dict(scaling=scaling, logits=logits.double().numpy().round(6).tolist())


def loss_by_position():
    """Under YaRN(4, 256), in windows of 300, 300 and 100 tokens."""
    model = model_with(dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256))
    losses = np.full((3, LENGTH - 1), np.nan)
    for row, window in zip(losses, torch.tensor(IDS).split(LENGTH), strict=True):
        logits = model(window[None]).logits[0, :-1]
        row[: len(logits)] = torch.nn.functional.cross_entropy(logits, window[1:], reduction="none")
    return np.nanmean(losses, axis=0).round(5).tolist()


if __name__ == "__main__":
    with torch.no_grad():
        results = dict(
            sections=sections(),
            ids=IDS.tolist(),
            scalings={name: last_logits(scaling) for name, scaling in SCALINGS.items()},
            loss_by_position=loss_by_position(),
        )
    Path(sys.argv[1]).write_text(json.dumps(results) + "\n")
