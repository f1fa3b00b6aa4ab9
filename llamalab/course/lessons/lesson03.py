"""Lesson 03, Tokens: one merge of BPE, and characters that arrive in pieces."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from llamalab.course.exercise import Exercise

Ranks = dict[tuple[str, str], int]


def merge_once(symbols: list[str], ranks: dict[tuple[str, str], int]) -> list[str]:
    places = [at for at in range(len(symbols) - 1) if (symbols[at], symbols[at + 1]) in ranks]
    if not places:
        return symbols
    at = min(places, key=lambda at: ranks[symbols[at], symbols[at + 1]])  # of equals, min gives the first
    return [*symbols[:at], symbols[at] + symbols[at + 1], *symbols[at + 2 :]]


def _merge_cases() -> Iterator[tuple[list[str], Ranks]]:
    yield list("lamb"), {("l", "a"): 7, ("a", "m"): 2}
    yield ["l", "am", "b"], {("am", "b"): 4, ("l", "am"): 9, ("a", "m"): 2}
    yield list("then"), {("t", "h"): 3, ("h", "e"): 0, ("e", "n"): 5}
    yield list("banana"), {("a", "n"): 1, ("b", "an"): 3, ("n", "a"): 6}
    yield list("ox"), {("a", "n"): 1}
    yield ["llama"], {("l", "l"): 1}
    yield list("ox"), {("o", "x"): 48_000}  # the first pair, and a rank as high as the real ones
    yield list("llama"), {("l", "a"): 1}  # its left symbol also comes earlier
    yield ["th", "e", "h", "e"], {("h", "e"): 1}  # its letters also come earlier
    yield ["t", "he"], {("th", "e"): 1}  # the same letters, but another pair


def _merge_slipped(slip: str, symbols: list[str], ranks: Ranks) -> Any:
    pairs = list(pairwise(symbols[:-1] if slip == "last pair" else symbols))
    offers = [(ranks[pair], at) for at, pair in enumerate(pairs) if pair in ranks]
    offers = [offer for offer in offers if offer[0] or slip != "rank 0"]
    offers = [offer for offer in offers if offer[0] < 1000 or slip != "ceiling"]
    if not offers:
        return None if slip == "nothing" else symbols
    choices = {
        "highest": max(offers),
        "first": offers[0],
        "listed": min(offers, key=lambda o: list(ranks).index(pairs[o[1]])),
        "rightmost": min(offers, key=lambda o: (o[0], -o[1])),
    }
    _, at = choices.get(slip, min(offers))
    at = symbols.index(symbols[at]) if slip == "index" else at
    head, rest = [*symbols[:at], "".join(pairs[at])], symbols[at + 1 + (slip != "left over") :]
    if slip == "every":
        while (shorter := merge_once(rest, {pairs[at]: 0})) != rest:
            rest = shorter
    return head + rest


def _merge_all(symbols: list[str], ranks: Ranks) -> list[str]:
    shorter = merge_once(symbols, ranks)
    return symbols if shorter == symbols else _merge_all(shorter, ranks)


MERGE_ONCE = Exercise(
    solution=merge_once,
    starter='''
def merge_once(symbols, ranks):
    """A new list, with the lowest-ranked pair joined. Unchanged if none has a rank."""
    raise NotImplementedError
''',
    hints=[
        "The pair at index `at` is `(symbols[at], symbols[at + 1])`. List the indices whose pair is in "
        "`ranks`.",
        "If there are none, return `symbols`. Otherwise, `min(indices, key=...)` finds the leftmost pair "
        "with the lowest rank.",
        "The result is `symbols[:at]`, then the joined pair, then `symbols[at + 2 :]`.",
    ],
    cases=_merge_cases,
    mistakes={
        _merge_all: "You made every possible merge. Join one pair and stop: the lesson supplies the loop.",
        **{
            partial(_merge_slipped, slip): hint
            for slip, hint in {
                "highest": "You joined the pair of highest rank. The lowest goes first.",
                "first": "You joined the first pair that has a rank. Compare them all, and take the lowest.",
                "listed": "You took the first pair that `ranks` lists, but it is not sorted. Compare ranks.",
                "rightmost": "When the best pair occurs twice, join the one on the left.",
                "every": "You joined the pair wherever it occurs. Join only the leftmost.",
                "rank 0": (
                    "You missed a pair of rank 0, because Python treats 0 as false. Test `pair in ranks`."
                ),
                "ceiling": (
                    "You missed a pair with a high rank. If you need a number that is larger than every "
                    "rank, use `float('inf')`."
                ),
                "index": (
                    "You searched the list for the pair's left symbol, but that symbol also comes earlier. "
                    "Remember the index of the pair instead."
                ),
                "last pair": "You never look at the last pair. `n` symbols have `n - 1` pairs.",
                "left over": "The right half of the pair is still there. The rest begins at `at + 2`.",
                "nothing": "When no pair has a rank, return the symbols as they are.",
            }.items()
        },
    },
)


def whole_characters(chunks: "Iterable[bytes]") -> "Iterator[str]":
    held = b""
    for chunk in chunks:
        held += chunk
        ready = 0
        while ready < len(held):
            first = held[ready]
            if first < 0x80:
                length = 1
            elif first < 0xE0:
                length = 2
            elif first < 0xF0:
                length = 3
            else:
                length = 4
            if ready + length > len(held):
                break  # the rest of this character is still to come
            ready += length
        yield held[:ready].decode()
        held = held[ready:]
    yield held.decode(errors="replace")  # nothing, unless the reply was cut off inside a character


def _character_cases() -> Iterator[tuple[list[bytes]]]:
    yield ([b"Hi", b" there"],)
    yield ([b"caf\xc3", b"\xa9", b"!"],)
    yield ([b"\xe2", b"\x82", b"\xac5"],)
    yield ([b" \xf0\x9f", b"\xa6", b"\x99\xf0", b"\x9f\xa6\x99"],)
    yield ([b"ok", b"\xf0\x9f"],)
    yield ([b"\xdf", b"\x80\xe0\xa4", b"\xb9\xef\xbc", b"\x81"],)  # first bytes at the table's edges
    yield ([b"\xf3\xa0\x81", b"\xa7"],)  # a character of four bytes need not begin with 0xF0
    yield ([b"a\x7f", b"b"],)  # the last character of one byte
    yield ([b"a\xef\xbf\xbd", b"b"],)  # the text itself has a U+FFFD


def _screens(function: Callable[..., Iterable[str]], chunks: list[bytes]) -> list[str]:
    """What has been yielded by the time that each chunk is done with, and by the end."""
    texts: list[str] = []
    counts: list[int] = []

    def arriving() -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            counts.append(len(texts))

    for text in function(arriving()):
        texts += [text]
    return ["".join(texts[:count]) for count in [*counts, len(texts)]]


def _all_or_nothing(chunks: Iterable[bytes]) -> Iterator[str]:
    held = b""
    for chunk in chunks:
        held += chunk
        if "\ufffd" not in held.decode(errors="replace"):
            yield held.decode()
            held = b""
    yield held.decode(errors="replace")


def _holds_the_sign(chunks: Iterable[bytes]) -> Iterator[str]:
    data, shown = b"", 0
    for chunk in chunks:
        data += chunk
        text = data.decode(errors="replace").rstrip("\ufffd")
        yield text[shown:]
        shown = len(text)
    yield data.decode(errors="replace")[shown:]


def _unfinished(ending: str, chunks: Iterable[bytes]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(ending)
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


WHOLE_CHARACTERS = Exercise(
    solution=whole_characters,
    starter='''
def whole_characters(chunks):
    """Yield the text of these UTF-8 chunks, each character as soon as it is whole."""
    raise NotImplementedError
''',
    hints=[
        "Keep the bytes that you have not yet yielded in a variable, `held`. Add each chunk to it.",
        "Step through `held` one character at a time, using the table of lengths, until you reach an "
        "unfinished character. Decode and yield the bytes before it, and keep the rest.",
        'After the loop, yield `held.decode(errors="replace")`.',
    ],
    cases=_character_cases,
    observe=_screens,
    observed="had shown, after each chunk and at the end,",
    mistakes={
        lambda chunks: (chunk.decode(errors="replace") for chunk in chunks): (
            "You decode each chunk alone. Hold the start of a character until the rest of it comes."
        ),
        lambda chunks: (chunk.decode(errors="ignore") for chunk in chunks): (
            "You drop the bytes of a split character. Hold them for the next chunk."
        ),
        lambda chunks: [b"".join(chunks).decode(errors="replace")]: (
            "The text is right, but it all comes at the end. Yield inside the loop."
        ),
        _all_or_nothing: (
            "You hold back complete characters along with the unfinished one. Yield the complete ones at "
            "once."
        ),
        _holds_the_sign: (
            "A text can have a real `�` in it, which is a complete character. Use the first byte of each "
            "character to tell whether it is complete."
        ),
        partial(_unfinished, "ignore"): "If the chunks end inside a character, yield one `�` to show it.",
        partial(_unfinished, "strict"): (
            'You decoded part of a character. Hold it back, and at the very end use `errors="replace"`.'
        ),
    },
)

EXERCISES = [MERGE_ONCE, WHOLE_CHARACTERS]
