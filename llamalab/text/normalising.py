"""What is done to a text before it is cut into words: Unicode normalisation, and SentencePiece's prefix."""

import unicodedata
from dataclasses import dataclass

from llamalab._errors import one_of
from llamalab.files.metadata import Metadata

SPACE = "▁"  # how SentencePiece spells a space
PREPEND_SCHEMES = ("never", "first", "always")


@dataclass(frozen=True)
class Normaliser:
    """SentencePiece puts a space before a text, so that its first word is spelt like any other word.

    Special tokens cut a text into runs, and tokenizers disagree about which of the runs get that space:

    - SentencePiece itself, llama.cpp, and transformers' Prepend normaliser add it to every run.
    - transformers' Metaspace adds it only if the run does not begin with a space already. Its scheme says
      whether it does so "always", in the "first" run only, or "never".
    """

    nfc: bool  # a letter and its accent are composed into one character
    marks_spaces: bool = False  # spaces become ▁ before the normalised special tokens are looked for
    prepends: bool = False  # every run gets a space
    metaspace: str = "never"

    def compose(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.nfc else text

    def normalise(self, run: str, prefix: bool = True) -> str:
        run = self.compose(run)
        if self.prepends and prefix:
            run = " " + run
        return run.replace(" ", SPACE) if self.marks_spaces else run

    def with_metaspace(self, run: str, is_first: bool) -> str:
        wants_space = self.metaspace == "always" or (self.metaspace == "first" and is_first)
        return " " + run if wants_space and not run.startswith((" ", SPACE)) else run


def sentencepiece_normaliser(keys: Metadata) -> Normaliser:
    nfc, has_prefix = keys.flag("normalizer.nfc", False), keys.flag("add_space_prefix", True)
    key = "metaspace.prepend_scheme"
    if key not in keys:
        return Normaliser(nfc, marks_spaces=True, prepends=has_prefix)
    scheme = one_of(keys.label(key), keys.get(key), PREPEND_SCHEMES)
    return Normaliser(nfc, metaspace=scheme if has_prefix else "never")
