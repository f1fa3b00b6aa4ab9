"""Chat messages: check them, and keep their text from passing for the template's markers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import regex

from llamalab._errors import LlamalabError, brief

Messages = Sequence[Mapping[str, Any]]
PRIVATE_USE = range(0xF0000, 0xFFFFE)
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
EXAMPLE = '[{"role": "user", "content": "Hello"}]'
PART = '{"type": "text", "text": "Hello"}'


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    """The messages as plain dicts. A content is a text, or a list of parts that each have one."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise LlamalabError(
            f"A chat is a list of one or more messages, like {EXAMPLE}, not {brief(messages)}."
        )
    return [_checked_message(message) for message in messages]


def _checked_message(given: Any) -> dict[str, Any]:
    # Chat APIs write None for what is absent, which a template would print as "None".
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, Mapping) else {}
    if isinstance(message.get("content"), list | tuple):
        message["content"] = [_checked_part(part) for part in message["content"]]
    if names := [name for name in REASONING_FIELDS if name in message]:  # templates differ in which they read
        message = {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise LlamalabError(
            f"Each message needs a role and a content, both text, as in {EXAMPLE}, not {brief(given)}."
        )
    return message


def _checked_part(part: Any) -> dict[str, Any]:
    if isinstance(part, Mapping) and part.get("type", "text") == "text" and isinstance(part.get("text"), str):
        return dict(part) if "type" in part else {"type": "text", **part}
    raise LlamalabError(
        f"The model reads only text, so each part of a content must be like {PART}, not {brief(part)}."
    )


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parts of a checked message's content, or none if that is a plain text."""
    content = message.get("content")
    return content if isinstance(content, list) else []


def with_parts_joined(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("content"), list):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def checked_dicts(name: str, items: Any, example: str) -> Any:
    """A chat's tools or documents, or None."""
    if items is None or (
        isinstance(items, list | tuple) and all(isinstance(item, Mapping) for item in items)
    ):
        return items
    raise LlamalabError(f"{name} must be a list of dicts, like [{example}], not {brief(items)}.")


def checked_keywords(keywords: Any) -> dict[str, Any]:
    if keywords is None:
        return {}
    if not isinstance(keywords, Mapping) or not all(isinstance(name, str) for name in keywords):
        raise LlamalabError(
            f'chat_template_kwargs must be a dict, like {{"enable_thinking": False}}, not {brief(keywords)}.'
        )
    if "messages" in keywords:
        raise LlamalabError("chat_template_kwargs cannot hold the messages. Give them as the prompt.")
    return dict(keywords)


def any_of(spellings: Collection[str]) -> regex.Pattern[str]:
    """A pattern that finds any of these, the longest first. With none, it finds nothing."""
    return regex.compile(r"(\L<spellings>)", spellings=spellings) if spellings else regex.compile("((?!))")


class Disguise:
    """Once a template has pasted the messages in, nobody can tell whose "<|im_end|>" is whose.

    So we swap the first character of every marker in a message for one that is otherwise unused, render,
    find the markers that remain, and swap back.
    """

    def __init__(self, markers: Collection[str], seen: str, compose: Callable[[str], str]) -> None:
        """`seen` holds the characters that are in use, as they are or as `repr` spells them.

        `compose` is the tokenizer's Unicode normalisation, which could turn other text into a marker.
        """
        self.compose = compose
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
        value = self.compose(value)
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
