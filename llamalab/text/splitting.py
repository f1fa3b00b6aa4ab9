"""Pre-tokenizers: how each family cuts text into words. No token ever spans two words."""

from dataclasses import dataclass

import regex


def _either(*alternatives: str) -> str:
    return "|".join(alternatives)


CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # one space or mark may stand before a word
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
NEWLINES = r"\s*[\r\n]+"
SPACES = _either(r"\s+(?!\S)", r"\s+")  # the last space of a run is left to lead the next word
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

GPT2 = _either(CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", SYMBOLS, SPACES)


def _by_letters(digits: str) -> str:
    return _either(f"(?i:{CONTRACTION})", LEAD + r"\p{L}+", digits, SYMBOLS + r"[\r\n]*", NEWLINES, SPACES)


def _by_case(digits: str, ending: str = "") -> str:
    """These also cut camelCase in two."""
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}", f"{LEAD}{UPPER}+{LOWER}*{ending}"
    return _either(*words, digits, SYMBOLS + r"[\r\n/]*", NEWLINES, SPACES)


@dataclass(frozen=True)
class Splitter:
    passes: tuple[str, ...]  # each pattern cuts up the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken as it is, without merging
    add_bos: bool = False  # if the file does not say

    def split(self, text: str) -> list[str]:
        pieces = [text]
        for pattern in self.passes:
            cut = regex.compile(f"({pattern})").split  # keeps the matches, and the text between them
            pieces = [part for piece in pieces for part in cut(piece) if part]
        return pieces


# By the names that `tokenizer.ggml.pre` uses. The first name of each is the one that `convert` writes.
SPLITTERS = {
    name: splitter
    for names, splitter in {
        "gpt-2": Splitter((GPT2,)),
        "smollm refact starcoder": Splitter((DIGIT, GPT2)),
        "llama-bpe llama3 llama-v3": Splitter((_by_letters(THREE_DIGITS),), whole_words=True, add_bos=True),
        "dbrx smaug-bpe": Splitter((_by_letters(THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen": Splitter((_by_letters(DIGIT),)),
        "tekken": Splitter((_by_case(DIGIT),), whole_words=True, add_bos=True),
        "gpt-4o": Splitter((_by_case(THREE_DIGITS, f"(?i:{CONTRACTION})?"),)),
    }.items()
    for name in names.split()
}
