"""The tokens of a model, and which of them are special."""

import regex
from gguf import TokenType

from llamalab._errors import LlamalabError
from llamalab.files.metadata import Metadata

# Files often name one end token and their models use another, so these end a reply as well, as in llama.cpp.
# The last two lines have those that a model of code writes between one file and the next.
STOP_SPELLINGS = (
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>",
    "<｜end▁of▁sentence｜>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>",
    "[EOT]", "[EOS]",
    "<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>",
    "<fim_pad>", "<fim-pad>", "<fim-repo>", "<reponame>", "<REPO>", "<PAD>", "[PAD]",
)  # fmt: skip
STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
MARKER = regex.compile(r"<[|｜].+[|｜]>|<(start|end)_of_\w+>")  # spelt as no ordinary text is
PADDING = regex.compile(r"\[PAD\d+\]")
# transformers' name for each special token's role, and GGUF's
ROLES = {
    "bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "cls": "cls",
    "mask": "mask",
}  # fmt: skip


def is_padding(spelling: str, kind: int) -> bool:
    """Padding rounds the embedding table up to a handy size. Ollama gives it the type of a real token."""
    return kind == TokenType.UNUSED or (kind == TokenType.USER_DEFINED and bool(PADDING.fullmatch(spelling)))


class Vocabulary:
    """Token `i` is spelt `spellings[i]`. Merging never makes a control token."""

    def __init__(self, metadata: Metadata, default_ids: dict[str, int]) -> None:
        self.keys = metadata.under("tokenizer.ggml")
        self.our_keys = metadata.under("tokenizer.llamalab")  # for what GGUF has no key of its own
        self.default_ids = default_ids
        self.spellings: list[str] = self.keys.items("tokens", str)
        kinds = self.per_token("token_type", TokenType.NORMAL, int)
        self.types = [
            TokenType.UNUSED if is_padding(spelling, kind) else kind
            for spelling, kind in zip(self.spellings, kinds, strict=True)
        ]
        self.ids = {spelling: i for i, spelling in enumerate(self.spellings)}
        self.stop_ids = self._find_stops()
        for i in self.stop_ids:
            if self.spellings[i] in STOP_SPELLINGS:  # a template must be able to write it, whatever its type
                self.types[i] = TokenType.CONTROL
        self.special = {
            self.spellings[i]: i
            for i, kind in enumerate(self.types)
            if kind in SPECIAL_TYPES and self.spellings[i]
        }
        # A user-defined token, such as <think>, is matched in any text. Control tokens steer the model, so
        # text can spell them only on request. Some files give the looser type to their markers by mistake.
        self.controls = {
            spelling
            for spelling, i in self.special.items()
            if self.types[i] != TokenType.USER_DEFINED or i in self.stop_ids or MARKER.fullmatch(spelling)
        }

    def _find_stops(self) -> frozenset[int]:
        # "</s>" is also an HTML tag: Qwen has it as an ordinary token, and Gemma as a user-defined one.
        spelt = {
            i
            for spelling in STOP_SPELLINGS
            if (i := self.ids.get(spelling)) is not None
            and (self.types[i] in SPECIAL_TYPES or MARKER.fullmatch(spelling))
            and not (spelling == "</s>" and "<end_of_turn>" in self.ids)
        }
        named = {i for i in map(self.named, STOP_KEYS) if i is not None}
        listed = {
            i for i in self.keys.items("eos_token_ids", int, default=[]) if 0 <= i < len(self.spellings)
        }
        return frozenset(spelt | named | listed)

    def template_variables(self) -> dict[str, str]:
        """`pad_token` and the like. Templates join BOS and EOS to text without asking if there are any."""
        ids = {f"{role}_token": self.named(key) for role, key in ROLES.items()}
        spellings = {name: self.spellings[i] for name, i in ids.items() if i is not None}
        return {"bos_token": "", "eos_token": ""} | spellings

    def named(self, role: str) -> int | None:
        """The id of the "bos" token, say. An id outside the vocabulary is a file's way to say none."""
        token_id = self.keys.get(f"{role}_token_id", self.default_ids.get(role))
        return token_id if type(token_id) is int and 0 <= token_id < len(self.spellings) else None

    def per_token(self, key: str, default: float, *kinds: type) -> list:
        values = self.keys.items(key, *kinds, default=[default] * len(self.spellings))
        if len(values) != len(self.spellings):
            raise LlamalabError(
                f"{self.keys.label(key)} has {len(values):,} items for {len(self.spellings):,} tokens."
            )
        return values
