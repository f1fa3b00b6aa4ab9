"""The chat flags of `llamalab run`, and the conversation that they set up."""

import argparse
import json
import os
from typing import Any

from llamalab._errors import LlamalabError, as_path, brief
from llamalab.sources.hf_json import read_text

PYTHON_WORDS = {"true": True, "false": False, "none": None}  # as text, "False" would count as true


def add_chat(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shaping a chat", "Each of these implies --chat.")
    group.add_argument("--prefill", metavar="TEXT", default="", help="the words that each reply begins with")
    group.add_argument("--tools", metavar="FILE", help="a JSON file with a list of tools to offer the model")
    group.add_argument(
        "--chat-template", metavar="NAME", help="one of the model's named templates, or a Jinja file"
    )
    group.add_argument(
        "--chat-template-kwargs",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable of the template, such as enable_thinking=false, or a JSON object; may be repeated",
    )


class TerminalChat:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        self.turns: list[dict[str, str]] = []
        self.prefill: str = arguments.prefill
        variables = _template_variables(arguments)
        self.keywords: dict[str, Any] = {"chat_template_kwargs": variables} if variables else {}
        if self.prefill:
            self.keywords["continue_final_message"] = True
        self.is_wanted = bool(arguments.chat or self.system or self.keywords)

    def asking(self, question: str) -> list[dict[str, str]]:
        begun = [{"role": "assistant", "content": self.prefill}] if self.prefill else []
        return [*self.system, *self.turns, {"role": "user", "content": question}, *begun]

    def remember(self, question: str, reply: str) -> None:
        self.turns.append({"role": "user", "content": question})
        self.turns.append({"role": "assistant", "content": self.prefill + reply})


def _template_variables(arguments: argparse.Namespace) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for text in arguments.chat_template_kwargs:
        variables |= _assignments(text)
    if arguments.tools is not None:
        tools = parsed_json(read_text(as_path(arguments.tools)), arguments.tools)
        variables["tools"] = [tools] if isinstance(tools, dict) else tools
    if (template := arguments.chat_template) is not None:
        is_file = os.path.isfile(template) or template.endswith(".jinja")
        variables["chat_template"] = read_text(as_path(template)) if is_file else template
        if is_file and not variables["chat_template"].strip():
            raise LlamalabError(f"{template} is empty, and so is no chat template.")
    return variables


def _assignments(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return parsed_json(text, "--chat-template-kwargs")
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise LlamalabError(
            f"--chat-template-kwargs takes NAME=VALUE, such as enable_thinking=false, not {brief(text)}."
        )
    if value.startswith(("[", "{")):
        return {name: parsed_json(value, f"The value of {name}")}
    try:
        return {name: json.loads(value)}
    except ValueError:
        return {name: PYTHON_WORDS.get(value.lower(), value)}


def parsed_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LlamalabError(f"{name} is not valid JSON: {error}.") from None
