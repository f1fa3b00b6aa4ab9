"""The tokens of a model, and which of them are special."""

import regex
from gguf import TokenType

from llamalab._errors import LlamalabError
from llamalab.files.metadata import Metadata

# Files often name one end token and their models use another, so these end a reply as well.
STOP_SPELLINGS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "</s>",
    "<｜end▁of▁sentence｜>",
)  # fmt: skip
STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
MARKER = regex.compile(r"<[|｜].+[|｜]>")


class Vocabulary:
    """Token `i` is spelt `spellings[i]`. Special tokens are whole: they take no part in merging."""

    def __init__(self, keys: Metadata, default_ids: dict[str, int]) -> None:
        self.keys, self.default_ids = keys, default_ids
        self.spellings: list[str] = keys.items("tokens", str)
        self.types = self.per_token("token_type", TokenType.NORMAL, int)
        self.ids = {spelling: i for i, spelling in enumerate(self.spellings)}
        self.special = {
            self.spellings[i]: i
            for i, kind in enumerate(self.types)
            if kind in SPECIAL_TYPES and self.spellings[i]
        }
        # By spelling only among the special tokens: in Qwen's vocabulary "</s>" is ordinary text.
        stops = [*map(self.named, STOP_KEYS), *map(self.special.get, STOP_SPELLINGS)]
        self.stop_ids = frozenset(i for i in stops if i is not None)
        # A user-defined token, such as <think>, is matched in any text. The rest steer the model, so text
        # can spell them only on request. Some files give that looser type to their markers by mistake.
        self.in_any_text = {
            spelling
            for spelling, i in self.special.items()
            if self.types[i] == TokenType.USER_DEFINED
            and not (i in self.stop_ids or MARKER.fullmatch(spelling))
        }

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
