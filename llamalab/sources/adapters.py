"""Find an adapter on the disk or on the Hub, and read it. This file reads llama.cpp's GGUF adapters."""

from pathlib import Path
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, as_path, brief
from llamalab.files.metadata import Metadata
from llamalab.files.reader import open_gguf
from llamalab.model.adapters import EMBEDDING, Adapter
from llamalab.model.config import Config
from llamalab.model.weights import LowRank
from llamalab.sources import hub
from llamalab.sources.addresses import Address, parse_address
from llamalab.sources.paths import ADAPTER_FILES, downloaded_files, downloaded_gguf, only_gguf
from llamalab.sources.peft import checked_pair, read_peft

EXPECTED = f"An adapter is a folder with {' and '.join(ADAPTER_FILES)}, or a GGUF adapter."


def read_adapter(source: Any, config: Config) -> Adapter:
    """`config` is the base model's, whose family says how a checkpoint's names and rows become GGUF's."""
    address = parse_address(source)
    path = _downloaded(address) if address else as_path(source)
    if path.name in ADAPTER_FILES:
        path = path.parent
    if (path / ADAPTER_FILES[0]).exists():
        adapter = read_peft(path, config)
    elif path.is_dir() and not any(path.glob("*.gguf")):
        raise LlamalabError(f"{path} has no {ADAPTER_FILES[0]}. {EXPECTED}")
    else:
        adapter = _read_gguf(only_gguf(path), config)

    if not (adapter.updates or adapter.whole):
        raise LlamalabError(f"{source} holds no tensors for the model, so it would change nothing.")
    arrays = [(name, array) for name, pair in adapter.updates.items() for array in pair]
    for name, array in [*arrays, *adapter.whole.items()]:
        if not np.isfinite(array).all():
            raise LlamalabError(
                f"{source} has NaN or infinite values for {brief(name)}. Its training has diverged: "
                "take an earlier checkpoint of it."
            )
    return adapter._replace(source=str(source))


def _downloaded(address: Address) -> Path:
    if address.file.lower().endswith(".gguf"):
        return downloaded_gguf(address)
    folder = Path(address.file).parent if Path(address.file).name in ADAPTER_FILES else Path(address.file)
    try:
        return downloaded_files(address, [(folder / name).as_posix() for name in ADAPTER_FILES])[0]
    except hub.MissingFileError as error:
        raise LlamalabError(f"{error} {EXPECTED}") from None


def _read_gguf(path: Path, config: Config) -> Adapter:
    """Its tensors are in GGUF's order already, and are named like blk.0.attn_q.weight.lora_a."""
    file = open_gguf(path)
    keys = Metadata(file.metadata, str(path))
    if keys.get("general.type") != "adapter":
        raise LlamalabError(f"{path} is not an adapter: its general.type does not say so. {EXPECTED}")
    if (kind := keys.text("adapter.type")) != "lora":
        raise LlamalabError(f"{path} is a {brief(kind)} adapter, and only LoRA is supported.")
    if "adapter.alora.invocation_tokens" in keys:
        raise LlamalabError(f"{path} is an activated LoRA (aLoRA), which is not supported.")
    if (architecture := keys.text("general.architecture")) != config.architecture:
        raise LlamalabError(
            f"{path} is an adapter for the architecture {brief(architecture)}, and {config.name} is a "
            f"{config.architecture}. Load the base model that the adapter was trained on."
        )

    alpha, updates = keys.real("adapter.lora.alpha", 0.0), {}
    arrays = {name: tensor.to_float32() for name, tensor in file.tensors.items()}
    for name in dict.fromkeys(n.rpartition(".")[0] for n in arrays if n.endswith((".lora_a", ".lora_b"))):
        a, b = arrays.pop(f"{name}.lora_a", None), arrays.pop(f"{name}.lora_b", None)
        if name == EMBEDDING and a is not None and b is not None:  # stored as (vocabulary, rank), (dim, rank)
            a, b = b.T, a
        a, b = checked_pair(name, a, b, path)
        updates[name] = LowRank(a, b * np.float32(alpha / len(a) if alpha else 1))
    return Adapter(str(path), updates, arrays)
