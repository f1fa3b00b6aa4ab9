"""Find the special tokens in a text, by the rules that transformers has for its added tokens."""

from collections.abc import Iterator

import regex

from llamalab.text.chat import any_of
from llamalab.text.normalising import Normaliser
from llamalab.text.vocabulary import Vocabulary

OPTIONS = ("lstrip", "rstrip", "single_word", "normalized")  # a key of ours lists the tokens that have each
KEEP_SPACE_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")
SPACES_AFTER = regex.compile(r"\p{White_Space}*")
SPACES_BEFORE = regex.compile(r"\p{White_Space}*", regex.REVERSE)
WORD_CHARACTER = regex.compile(r"\w")


class SpecialTokens:
    """A token with `lstrip` or `rstrip` swallows the white space on that side of it.

    One with `single_word` is not found inside a word. One that is `normalized` is looked for in the
    normalised text, after all the others have been cut out of the original.
    """

    def __init__(self, vocabulary: Vocabulary, normaliser: Normaliser) -> None:
        self.lstrip, self.rstrip, self.single_word, self.normalized = (
            set(vocabulary.our_keys.items(f"{option}_token_ids", int, default=[])) for option in OPTIONS
        )
        # Phi-3 has `rstrip` on nearly all. Phi-4 is of the same family, but byte-level, and has not.
        if (
            vocabulary.our_keys.flag("rstrip_special_tokens", False)
            and vocabulary.keys.get("model") == "llama"
        ):
            special = vocabulary.special.items()
            self.rstrip |= {i for spelling, i in special if spelling not in KEEP_SPACE_IN_PHI3}

        # By whether control tokens are wanted, and whether the text is normalised: a pattern and its ids.
        self.searches: dict[tuple[bool, bool], tuple[regex.Pattern[str], dict[str, int]]] = {}
        for controls in (False, True):
            for normalised in (False, True):
                ids = {
                    normaliser.normalise(spelling) if normalised else spelling: i
                    for spelling, i in vocabulary.special.items()
                    if (i in self.normalized) == normalised
                    and (controls or spelling not in vocabulary.controls)
                }
                self.searches[controls, normalised] = any_of(ids), ids

    def split(self, text: str, *, controls: bool, normalised: bool) -> Iterator[int | str]:
        """The ids of the special tokens, and the runs of text between them. No run is empty."""
        pattern, ids = self.searches[controls, normalised]
        done = 0
        for match in pattern.finditer(text):
            token_id, (start, stop) = ids[match[0]], match.span()
            neighbours = text[max(start - 1, 0) : start] + text[stop : stop + 1]
            if token_id in self.single_word and WORD_CHARACTER.search(neighbours):
                continue
            if token_id in self.lstrip and (spaces := SPACES_BEFORE.match(text, done, start)):
                start = spaces.start()
            if token_id in self.rstrip and (spaces := SPACES_AFTER.match(text, stop)):
                stop = spaces.end()
            if done < start:
                yield text[done:start]
            yield token_id
            done = stop
        if done < len(text):
            yield text[done:]
