"""The LoRAs that data/make_adapters.py recorded, as folders."""

import json
import shutil

import numpy as np
import safetensors.numpy

import llamalab
from tests.data.seeded import seeded_adapter
from tests.sources.test_every_checkpoint import Case
from tests.support import DATA, distance, tiny

REFUSED = {"dora", "experts"}
ADAPTERS = sorted({path.stem for path in (DATA / "adapters").glob("*.npz")} - REFUSED)


class Lora:
    """An adapter whose `config` and `tensors` a test may change before it is saved."""

    def __init__(self, name, parent):
        with np.load(DATA / "adapters" / f"{name}.npz") as saved:
            layout, self.ids, self.logits = json.loads(saved["layout"].item()), saved["ids"], saved["logits"]
        self.folder, self.config = parent / name, layout["config"]
        self.tensors = seeded_adapter(layout["shapes"])

    def save(self):
        self.folder.mkdir(exist_ok=True)
        (self.folder / "adapter_config.json").write_text(json.dumps(self.config))
        safetensors.numpy.save_file(self.tensors, self.folder / "adapter_model.safetensors")
        return self.folder

    def base(self, backend="numpy"):
        name, folder = self.config["base_model_name_or_path"], self.folder.with_name("base")
        if name.startswith("safetensors/"):  # as llama.cpp converted it
            return tiny(name.partition("/")[2], backend=backend)
        if name.startswith("checkpoints/"):
            shutil.copytree(DATA / name, folder)
            shutil.copy(DATA / "safetensors/qwen2/tokenizer.json", folder)
        else:
            folder.mkdir()
            Case(name, folder).save()
        return llamalab.load(llamalab.convert(folder, folder / "model.gguf", "f32"), backend=backend)

    def error(self, model):
        """How far the model's logits are from peft's."""
        return distance(model.logits(self.ids)[19::20], self.logits)
