"""Run a language model in the open, from the bytes of a GGUF file to the next word.

The names here, and those in `llamalab.rope`, are public. docs/api.md describes them.
"""

from llamalab import rope
from llamalab._errors import LlamalabError, LlamalabWarning
from llamalab.files.reader import open_gguf
from llamalab.sources.conversion import convert
from llamalab.sources.loading import load, load_tokenizer
from llamalab.sources.rope_reader import read_rope

__version__ = "0.3.4"
__all__ = [
    "LlamalabError", "LlamalabWarning", "convert", "load", "load_tokenizer", "open_gguf", "read_rope", "rope",
]  # fmt: skip
