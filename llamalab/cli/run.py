"""Continue a prompt, or chat, in the terminal."""

import argparse
import json
import os
import re
import sys
from typing import Any

from llamalab import backends
from llamalab._display import CONTROLS, printable, printable_lines
from llamalab._errors import LlamalabError, as_path, brief
from llamalab.backends.sampling import Sampler
from llamalab.cli.chat import TerminalChat, add_chat, parsed_json
from llamalab.cli.options import add_activations, add_adapter, add_model, add_settings
from llamalab.generation.constraints import checked_schema
from llamalab.generation.request import checked_penalty
from llamalab.model.config import CACHE_TYPES
from llamalab.model.model import Model, Prompt
from llamalab.sources.hf_json import read_text
from llamalab.sources.loading import load
from llamalab.sources.storage import say

SAMPLING = {
    "max_tokens": (int, "the longest reply"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "keep only this many tokens; 0 keeps all"),
    "top_p": (float, "keep the likeliest tokens that make up this share"),
    "min_p": (float, "keep the tokens at least this likely, relative to the best"),
    "repetition_penalty": (float, "above 1, makes the tokens that have appeared less likely"),
    "seed": (int, "makes a reply repeatable"),
}
FOR_WHOLE_JSON = {
    "max_tokens": "Raise --max-tokens.",
    "context": "Raise --context.",
    "stop_string": "Leave out --stop.",
}
HELP = """\
/reset  forget the conversation
/exit   quit, as does `exit` or the end of the input
/help   show this
Ctrl+C stops a reply, or quits. To send one of these words to the model, type a space before it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_adapter(parser, "to apply")
    parser.add_argument("-p", "--prompt", help="text to continue; without it, you type one line at a time")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a chat message")
    parser.add_argument("--system", help="a system message, which implies --chat")
    add_settings(parser, Model.generate, SAMPLING)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the reply here; may be repeated")
    parser.add_argument(
        "--json-schema",
        metavar="SCHEMA",
        help="print only JSON that fits this schema: a file, or the JSON itself",
    )
    parser.add_argument("--backend", choices=backends.NAMES, default="auto")
    parser.add_argument("--weights", choices=("native", "f32"), default="native")
    parser.add_argument("--cache-type", type=str.lower, choices=CACHE_TYPES, default="f32")
    add_activations(parser)
    parser.add_argument("--context", type=int, help="the tokens to make room for")
    add_chat(parser)


def execute(arguments: argparse.Namespace) -> None:
    Sampler(arguments.temperature, arguments.top_k, arguments.top_p, arguments.min_p)  # before any download
    checked_penalty(arguments.repetition_penalty)
    schema = _schema(arguments)
    chat = TerminalChat(arguments)
    _refuse_a_prompt_as_model(arguments)
    model = load(
        arguments.model,
        backend=arguments.backend,
        weights=arguments.weights,
        context=arguments.context,
        cache_type=arguments.cache_type,
        activations=arguments.activations,
    )
    for adapter in arguments.adapter:
        model = model.with_adapter(adapter)
    options = {name: getattr(arguments, name) for name in (*SAMPLING, "stop")} | {"json_schema": schema}
    can_chat = bool(model.tokenizer.chat_template)
    if arguments.prompt is None:
        _converse(model, chat if chat.is_wanted or can_chat else None, options)
    elif chat.is_wanted:
        _answer(model, chat, arguments.prompt, options)
    else:
        reply = _reply(model, arguments.prompt, arguments.prompt, options)
        if (
            can_chat
            and schema is None
            and (not reply.strip() or arguments.prompt.rstrip().endswith(("?", "？")))
        ):
            say("[That was read as a text to continue. For an answer to it, add --chat.]")


def _schema(arguments: argparse.Namespace) -> Any:
    given = arguments.json_schema
    if given is None:
        return None
    if arguments.prefill:
        raise LlamalabError(
            "--json-schema shapes the whole reply, so it cannot begin with --prefill. Give one."
        )
    if given.lstrip().startswith("{"):
        schema = parsed_json(given, "--json-schema")
    else:
        schema = parsed_json(read_text(as_path(given)), given)
    checked_schema(schema)
    return schema


def _refuse_a_prompt_as_model(arguments: argparse.Namespace) -> None:
    word = arguments.model
    looks_like_a_file = word is None or re.search(r"(?i)\.gguf$|^\S*[/\\]", word)
    if arguments.prompt is None and not looks_like_a_file and not os.path.exists(word):
        raise LlamalabError(
            f'The model {brief(word)} does not exist. If that is a prompt: llamalab run --chat -p "TEXT"'
        )


def _converse(model: Model, chat: TerminalChat | None, options: dict[str, Any]) -> None:
    """With no `chat`, each line is a text to continue."""
    typed = sys.stdin.isatty()
    if chat:  # so that a bad flag fails before the user has typed anything
        model.tokenizer.render_chat(chat.asking("Hello"), **chat.keywords)
    if typed:
        say(f"Type a {'message' if chat else 'text to continue'}, or /help. Ctrl+C stops a reply or quits.")
    options |= {"cache": model.new_cache()}
    lines = iter(lambda: _next_line("> " if typed else ""), None)
    for number, line in enumerate(lines, 1):
        command = line.rstrip().lower()
        if command in ("/exit", "/quit", "/bye", "exit", "quit", "exit()", "quit()"):
            return
        if command in ("/reset", "/clear"):
            if chat:
                chat.turns.clear()
            say("[the conversation is forgotten]")
        elif re.fullmatch(r"/[\w?]*", command):
            say(HELP)
        elif command:
            try:
                if chat:
                    _answer(model, chat, line, options)
                else:
                    _reply(model, line, line, options)
            except KeyboardInterrupt:
                if not typed:
                    say(f"\n[stopped at line {number} of the input]")
                    raise
                say("\n[stopped; that turn is forgotten]")
            except LlamalabError as error:
                if not typed:
                    raise LlamalabError(f"Line {number} of the input: {error}") from None
                say(f"[{printable(str(error))} That turn is forgotten. /reset forgets them all.]")


def _next_line(sign: str) -> str | None:
    try:
        return input(sign)
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise LlamalabError(f"The input is not {error.encoding} text.") from None


def _answer(model: Model, chat: TerminalChat, question: str, options: dict[str, Any]) -> None:
    chat.remember(question, _reply(model, chat.asking(question), chat.prefill, options | chat.keywords))


def _reply(model: Model, prompt: Prompt, beginning: str, options: dict[str, Any]) -> str:
    """Show `beginning`, which ends the prompt, and then what the model adds to it."""
    stream = model.stream(prompt, **options)
    is_json = options["json_schema"] is not None
    _show("" if is_json else beginning)
    for token in stream:
        _show(_json_escaped(token.text) if is_json else token.text)
    _show("\n")
    result = stream.result
    assert result is not None
    speed = f"{result.tokens_per_second:.1f} tokens/s on {model.backend}"
    say(f"[{len(result.ids)} tokens, {speed}, {result.stop_reason}]")
    if is_json and result.stop_reason != "stop_token":
        say(f"[The JSON is cut short. {FOR_WHOLE_JSON[result.stop_reason]}]")
    return result.text


def _json_escaped(text: str) -> str:
    """Spell out, as JSON does, the characters that would steer a terminal or that it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"

    def is_safe(character: str) -> bool:
        return not CONTROLS.match(character) and bool(character.encode(encoding, "ignore"))

    return "".join(character if is_safe(character) else json.dumps(character)[1:-1] for character in text)


def _show(text: str) -> None:
    print(printable_lines(text), end="", flush=True)
