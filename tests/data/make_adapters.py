"""Record how peft saves a LoRA for each kind of model, and the logits that it gives with it.

    python make_adapters.py OUT LLAMA_CPP

Each OUT/NAME.npz has the adapter_config.json and the tensors' names and shapes. The weights are those of
seeded.py. OUT/mistral.gguf is made by convert_lora_to_gguf.py, in the folder LLAMA_CPP of llama.cpp's source.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as hf
from safetensors.numpy import load_file, save_file
from seeded import seeded_adapter, seeded_tensor

DATA = Path(__file__).parent
ALL = dict(target_modules="all-linear")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
BY_LAYER = dict(
    rank_pattern={"layers.1.self_attn.q_proj": 7, "down_proj": 2}, alpha_pattern={r"0\.mlp\..*": 3}
)
# A folder in tests/data or the name of a layout, and the settings of the LoRA.
CASES = {
    "mistral": ("safetensors/mistral", dict(target_modules=[*ATTENTION, *MLP, "embed_tokens", "lm_head"])),
    "rslora-by-layer": ("safetensors/mistral", ALL | BY_LAYER | dict(use_rslora=True)),
    "some-layers": ("safetensors/qwen3", dict(target_modules=["q_proj", "v_proj"], layers_to_transform=[1])),
    "biases": ("granite", ALL | dict(bias="all")),
    "gpt2": ("checkpoints/gpt2", ALL | dict(fan_in_fan_out=True)),
    "phi3": ("phi3", ALL),
    "gemma3-norms": ("gemma3", ALL | dict(modules_to_save=["input_layernorm"])),
    "tied-table": ("gemma3", dict(target_modules=["embed_tokens"])),
    "tied-output": ("gemma3", dict(target_modules=["lm_head"])),
    "tied-copy": ("gemma3", dict(target_modules=["q_proj"], modules_to_save=["embed_tokens"])),
    "tied-both": ("gemma3", dict(target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True)),
    "qwen35": ("qwen35", ALL),
    "qwen35moe": ("qwen35moe", dict(target_modules=r".*(attn\..*proj.*|expert_gate|expert\.up_proj)")),
    "granite-shared": ("granitemoe-shared", dict(target_modules=r".*(shared_mlp\..*put_linear|k_proj)")),
    "mixtral": ("mixtral", dict(target_modules=ATTENTION)),
    "experts": ("qwen3moe", dict(target_modules=[], target_parameters=["mlp.experts.down_proj"])),
    "dora": ("safetensors/mistral", ALL | dict(use_dora=True)),
}  # fmt: skip


def base_folder(base, temporary):
    if "/" in base:
        return DATA / base
    layout = json.loads(np.load(DATA / "layouts" / f"{base}.npz")["layout"].item())
    (temporary / "config.json").write_text(json.dumps(layout["config"]))
    tensors = {name: seeded_tensor(name, shape) for name, shape in layout["shapes"].items()}
    save_file(tensors, temporary / "model.safetensors", {"format": "pt"})
    return temporary


def record(name, base, settings, temporary, out):
    def load():
        return hf.AutoModelForCausalLM.from_pretrained(
            source, attn_implementation="eager", dtype=torch.float32
        )

    source, folder = base_folder(base, temporary), temporary / "adapter"
    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    save_tables = name not in ("mistral", "tied-table", "tied-both") and "auto"
    peft.get_peft_model(load(), config).save_pretrained(folder, save_embedding_layers=save_tables)
    weights = folder / "adapter_model.safetensors"
    shapes = {key: list(tensor.shape) for key, tensor in load_file(weights).items()}
    save_file(seeded_adapter(shapes), weights, {"format": "pt"})

    ids = torch.randint(3, 200, (1, 40), generator=torch.Generator().manual_seed(0))
    logits = peft.PeftModel.from_pretrained(load(), folder)(input_ids=ids, use_cache=False).logits[0, 19::20]
    saved = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": base}
    layout = json.dumps({"config": saved, "shapes": shapes})
    np.savez_compressed(
        out / f"{name}.npz", layout=layout.encode(), ids=ids[0].numpy(), logits=logits.numpy()
    )
    if name == "mistral":
        converter = [sys.executable, Path(sys.argv[2], "convert_lora_to_gguf.py"), folder, "--base", source]
        subprocess.run([*converter, "--outtype", "f32", "--outfile", out / "mistral.gguf"], check=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for name, (base, settings) in CASES.items():
        with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
            record(name, base, settings, Path(temporary), Path(sys.argv[1]))
