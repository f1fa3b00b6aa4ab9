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


def _by_letters(digits: str, letter: str = r"\p{L}", symbols: str = SYMBOLS) -> str:
    return _either(f"(?i:{CONTRACTION})", f"{LEAD}{letter}+", digits, symbols + r"[\r\n]*", NEWLINES, SPACES)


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


LLAMA3, QWEN2 = _by_letters(THREE_DIGITS), _by_letters(DIGIT)
QWEN35 = _by_letters(DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+")  # an accent stays with its letter
TEKKEN, GPT4O = _by_case(DIGIT), _by_case(THREE_DIGITS, f"(?i:{CONTRACTION})?")

# The names that `tokenizer.ggml.pre` has for each. llama.cpp names a vocabulary, and many share a splitter.
# The first is the one that `convert` writes.
NAMES = {
    Splitter((GPT2,)): """gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum
        modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code""",
    Splitter((DIGIT, GPT2)): "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2",
    Splitter(
        (LLAMA3,), whole_words=True, add_bos=True
    ): """llama-bpe llama3 llama-v3 pixtral falcon3 falcon-h1
        lfm2 midm-2.0 jina-v5-nano""",
    Splitter((LLAMA3,), whole_words=True): "glm4 glm5",
    Splitter((LLAMA3,)): "dbrx smaug-bpe chatglm-bpe",
    Splitter((QWEN2,)): """qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo f2llmv2 domyn-edge solar-open
        grok-2 bailingmoe bailingmoe2 llada-moe""",
    Splitter((QWEN35,)): "qwen35",
    Splitter((TEKKEN,), whole_words=True, add_bos=True): "tekken nemotron-3.5-embed",
    Splitter((GPT4O,)): "gpt-4o llama4 kanana2 talkie minimax-m2",
    Splitter((GPT4O,), whole_words=True): "inkling2 granite-embed-multi-97m",
}
ASSUME_NFC = ("qwen2", "deepseek-r1-qwen", "qwen35")  # Qwen normalises its text, though few files say so
SPLITTERS = {name: splitter for splitter, names in NAMES.items() for name in names.split()}
