"""A file's chat templates, applied by the rules of transformers' `apply_chat_template`."""

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any

from llamalab._errors import LlamalabError, brief
from llamalab._interrupts import uninterrupted
from llamalab.files.metadata import Metadata
from llamalab.text.chat import checked_dicts, parts_of, with_parts_joined

KEY = "tokenizer.chat_template"  # the default; the others have ".NAME" after it
TOOL = '{"type": "function", "function": {"name": "now", "description": "The time", "parameters": {}}}'
DOCUMENT = '{"title": "Llamas", "text": "They hum."}'
CUT_HERE = "LLAMALAB_REPLY_BEGINS"
PROBE = "LLAMALAB_PART"


class ChatTemplates:
    def __init__(self, metadata: Metadata, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` are the variables that every template has, such as `bos_token`."""
        self.file, self.special_tokens = metadata.file, special_tokens
        keys = {key[len(KEY) + 1 :]: key for key in metadata.values if key.startswith(f"{KEY}.")}
        self.by_name = {
            name: source
            for name, key in (keys | {"default": KEY}).items()
            if (source := metadata.text(key, ""))
        }

    def choose(self, wanted: Any, tools: Any) -> str:
        """The template that is named, or written out, or else the usual one."""
        if wanted is None:
            wanted = "tool_use" if tools is not None and "tool_use" in self.by_name else "default"
        if isinstance(wanted, str) and (wanted in self.by_name or "{{" in wanted or "{%" in wanted):
            return self.by_name.get(wanted, wanted)
        if not self.by_name:
            raise LlamalabError(
                f"{self.file} has no chat template, so it cannot take messages. Give it plain text."
            )
        raise LlamalabError(
            f"{self.file} has no chat template called {brief(wanted)}. It has {brief([*self.by_name], 200)}. "
            'Name one with chat_template_kwargs={"chat_template": NAME}, or with --chat-template.'
        )

    def render(
        self, source: str, messages: list[dict[str, Any]], now: datetime | None, keywords: Mapping[str, Any]
    ) -> str:
        with uninterrupted():  # Jinja is slow to import, and plain text does without
            from llamalab.text.template import render

        variables = {**self.special_tokens, **keywords}
        continuing = variables.pop("continue_final_message", False)
        if variables.setdefault("add_generation_prompt", not continuing) and continuing:
            raise LlamalabError(
                "add_generation_prompt opens a new message, and continue_final_message goes on with the "
                "last. Ask for only one."
            )
        for name, example in (("tools", TOOL), ("documents", DOCUMENT)):
            variables[name] = checked_dicts(name, variables.get(name), example)
            if variables[name] and name not in source and source != self.by_name.get("tool_use"):
                raise LlamalabError(
                    f"The chat template of {self.file} has no place for {name}, so the model would not see "
                    "them. Describe them in a message, or use a model that was trained with them."
                )

        rendered = partial(render, source, self.file, variables, now)
        if not self._reads_parts(rendered, source, messages):
            messages = [with_parts_joined(message) for message in messages]
        if continuing:
            field = continuing if isinstance(continuing, str) else "content"
            return self._left_open(rendered, messages, field)
        text = rendered(messages)
        if self._loses_system_message(rendered, messages, text):
            raise LlamalabError(
                f"The chat template of {self.file} drops system messages, so the model would not see yours. "
                "Put its text in the first user message."
            )
        return text

    @staticmethod
    def _reads_parts(rendered: partial[str], source: str, messages: list[dict[str, Any]]) -> bool:
        """Does the template take a content that is a list of parts? Most take only text.

        Those fail on a list, or drop it, or print it with its brackets and quotes. A trial shows which.
        """
        fields = {name for message in messages for part in parts_of(message) for name in part}
        if not fields:
            return False
        if any(str(name) in source for name in fields - {"type", "text"}):
            return True
        trial = [
            message | {"content": [part | {"text": PROBE} for part in parts]}
            if (parts := parts_of(message))
            else message
            for message in messages
        ]
        try:
            text = rendered(trial)
        except LlamalabError:
            return False
        return PROBE in text and f"'text': '{PROBE}'" not in text

    def _left_open(self, rendered: partial[str], messages: list[dict[str, Any]], field: str) -> str:
        """Assistant prefill. A template closes every message, so mark the end of the last, and cut there."""
        *earlier, last = messages
        if field == "content" and parts_of(last):
            *other_parts, last_part = parts_of(last)
            beginning = last_part["text"]
            marked: Any = [*other_parts, last_part | {"text": f"{beginning}{CUT_HERE} "}]
        elif isinstance(beginning := last.get(field), str):
            marked = f"{beginning}{CUT_HERE} "
        else:
            raise LlamalabError(f"The final message has no {brief(field)} to continue: {brief(last)}.")
        text, mark, rest = rendered([*earlier, last | {field: marked}]).rpartition(CUT_HERE)
        if not mark or beginning.strip() not in text:
            raise LlamalabError(
                f"The chat template of {self.file} leaves out some or all of the final message, "
                "so it cannot be continued."
            )
        return text if rest.startswith(" ") else text.rstrip()  # a template that trims, trims here too

    @staticmethod
    def _loses_system_message(rendered: partial[str], messages: list[dict[str, Any]], text: str) -> bool:
        first, *rest = messages
        if first["role"] != "system" or with_parts_joined(first).get("content", "").strip() in text:
            return False
        other = [part | {"text": "?"} for part in parts_of(first)] or "?"
        return rendered([first | {"content": other}, *rest]) == text  # or else the template only edited it
