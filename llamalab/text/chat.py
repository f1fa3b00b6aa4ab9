"""Chat messages: check them, and keep their text from passing for the template's markers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import regex

from llamalab._errors import LlamalabError, brief

Messages = Sequence[Mapping[str, Any]]
PRIVATE_USE = range(0xF0000, 0xFFFFE)
EXAMPLE = '[{"role": "user", "content": "Hello"}]'


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise LlamalabError(
            f"A chat is a list of one or more messages, like {EXAMPLE}, not {brief(messages)}."
        )
    for message in messages:
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or message.get("tool_calls"))
        ):
            raise LlamalabError(
                f"Each message needs a role and a content, both text, as in {EXAMPLE}, not {brief(message)}."
            )
    return [dict(message) for message in messages]


def any_of(spellings: Collection[str]) -> regex.Pattern[str]:
    """A pattern that finds any of these, the longest first. With none, it finds nothing."""
    return regex.compile(r"(\L<spellings>)", spellings=spellings) if spellings else regex.compile("((?!))")


class Disguise:
    """Once a template has pasted the messages in, nobody can tell whose "<|im_end|>" is whose.

    So we swap the first character of every marker in a message for one that is otherwise unused, render,
    find the markers that remain, and swap back.
    """

    def __init__(self, markers: Collection[str], seen: str) -> None:
        """`seen` holds the characters that are in use, as they are or as `repr` spells them."""
        self.pattern = any_of(markers)
        self.longest = max(map(len, markers), default=0)
        self.beginnings = {marker[:length] for marker in markers for length in range(1, min(len(marker), 64))}
        used = set(seen) | {chr(int(code, 16)) for code in regex.findall(r"\\U(000f[0-9a-f]{4})", seen)}
        unused = (chr(code) for code in PRIVATE_USE if chr(code) not in used)
        firsts = {marker[0] for marker in markers}
        self.stand_ins = dict(zip(firsts, unused, strict=False))
        if len(self.stand_ins) < len(firsts):
            raise LlamalabError("The messages use every private-use character, so they cannot be encoded.")
        self.originals = {ord(stand_in): first for first, stand_in in self.stand_ins.items()}

    def hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        starts = [match.start() for match in self.pattern.finditer(value, overlapped=True)]
        # The beginning of a marker counts too if it ends the text, since the next message could finish it.
        end = len(value.rstrip())
        starts += [at for at in range(max(end - self.longest, 0), end) if value[at:end] in self.beginnings]
        characters = list(value)
        for at in starts:
            characters[at] = self.stand_ins[value[at]]
        return "".join(characters)

    def reveal(self, text: str) -> str:
        return text.translate(self.originals)
