"""Say what a file really is, when it is not GGUF."""

from llamalab._errors import LlamalabError
from llamalab.files.header import IncompleteFileError

LFS_POINTER = b"version https://git-lfs"
SIGNATURES = {
    LFS_POINTER: "a Git LFS pointer, which only names the real file. Run `git lfs pull`",
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml"): (
        "an HTML page: an error, or the page about the model. Use the download link on that page"
    ),
    (
        b"pk\x03\x04",
        b"\x80\x02",
    ): "a zip archive or a PyTorch checkpoint. Look for a GGUF or safetensors copy",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    (b"lmgg", b"fmgg", b"tjgg"): "in the GGML format that came before GGUF. Download a GGUF copy",
    b"{": "JSON text. For a Hugging Face checkpoint, give the folder that holds it",
}


def check_magic(start: bytes, name: str) -> None:
    """Raise unless `start`, the first bytes of the file called `name`, are those of a GGUF file."""
    if start.startswith(b"GGUF"):
        return
    if b"GGUF".startswith(start):
        size = f"has {len(start)} bytes" if start else "is empty"
        raise IncompleteFileError(f"{name} is incomplete: it {size}. Download it again.")
    raise LlamalabError(f"{name} is not a GGUF file. {_describe(start)}.")


def adapter_as_model(name: str) -> LlamalabError:
    return LlamalabError(
        f"{name} is an adapter, not a whole model. Load the model that it was trained on, and add it: "
        "llamalab.load(BASE).with_adapter(ADAPTER), or `llamalab run BASE --adapter ADAPTER`. "
        "To merge the two: `llamalab convert BASE TARGET --adapter ADAPTER`."
    )


def _describe(start: bytes) -> str:
    if start[4:9] == b"\0\0\0\0{":  # a 64-bit length, then JSON
        return (
            "It is a safetensors file. Give the folder that holds it, beside config.json and tokenizer.json"
        )
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signature, description in SIGNATURES.items():
        if text.startswith(signature):  # type: ignore[arg-type]
            return f"It is {description}"
    return f"It begins with {start[:8]!r}, not with GGUF"
