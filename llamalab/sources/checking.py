"""Is a file in the model folder whole?"""

import hashlib
from pathlib import Path

from llamalab._errors import LlamalabError
from llamalab.files.reader import GGUFFile, open_gguf
from llamalab.sources.locating import DEFAULT_MODEL

# The digest covers the weights and the tokenizer, and not the other keys, which differ between releases.
DEFAULT_MODEL_WEIGHTS = 134_515_008
DEFAULT_MODEL_DIGEST = "dfd5108c65284807240cfe098f5542abeb52a72017295da4c0df121cfd4e2a3c"
DIGESTED_KEYS = ("ggml.tokens", "ggml.token_type", "ggml.merges", "chat_template")


def open_whole(path: Path) -> GGUFFile:
    """Opening a file finds a copy that was cut short."""
    try:
        return open_gguf(path)
    except LlamalabError as error:
        raise _replace_it(path, str(error)) from None


def check_default_model(file: GGUFFile) -> None:
    """A bad disk or an interrupted copy can leave a file of the right length and the wrong contents."""
    if file.metadata.get("general.name") != DEFAULT_MODEL.repository.partition("/")[2]:
        raise _replace_it(file.path, f"{file.path.name} is not the default model.")
    if sum(tensor.size for tensor in file.tensors.values()) != DEFAULT_MODEL_WEIGHTS:
        return  # a mirror has served another model under this name, and we have no digest of that
    digest = hashlib.sha256(ascii([file.metadata.get(f"tokenizer.{key}") for key in DIGESTED_KEYS]).encode())
    for name in sorted(file.tensors):
        digest.update(name.encode("utf-8", "surrogateescape"))
        digest.update(file.tensors[name].data.data)
    if digest.hexdigest() != DEFAULT_MODEL_DIGEST:
        raise _replace_it(
            file.path, f"{file.path.name} is damaged: its contents are not the default model's."
        )


def _replace_it(path: Path, problem: str) -> LlamalabError:
    return LlamalabError(
        f"{problem} To replace it, delete it from {path.absolute().parent}, and then fetch or load it again."
    )
