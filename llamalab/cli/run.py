"""Continue a prompt, or chat, in the terminal."""

import argparse
import sys
from typing import Any

from llamalab import backends
from llamalab._display import printable
from llamalab._errors import LlamalabError
from llamalab.backends.sampling import Sampler
from llamalab.cli.options import add_model, add_settings
from llamalab.model.model import Model, Prompt
from llamalab.sources.loading import load
from llamalab.sources.storage import say

SAMPLING = {
    "max_tokens": (int, "the longest reply"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "keep only this many tokens; 0 keeps all"),
    "top_p": (float, "keep the likeliest tokens that make up this share"),
    "min_p": (float, "keep the tokens at least this likely, relative to the best"),
    "seed": (int, "makes a reply repeatable"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-p", "--prompt", help="text to continue; without it, you type one line at a time")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a chat message")
    parser.add_argument("--system", help="a system message, which implies --chat")
    add_settings(parser, Model.generate, SAMPLING)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the reply here; may be repeated")
    parser.add_argument("--backend", choices=backends.NAMES, default="auto")
    parser.add_argument("--weights", choices=("native", "f32"), default="native")
    parser.add_argument("--context", type=int, help="the tokens to make room for")


def execute(arguments: argparse.Namespace) -> None:
    Sampler(arguments.temperature, arguments.top_k, arguments.top_p, arguments.min_p)  # before any download
    model = load(
        arguments.model, backend=arguments.backend, weights=arguments.weights, context=arguments.context
    )
    options = {name: getattr(arguments, name) for name in (*SAMPLING, "stop")}
    history = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    as_chat = arguments.chat or bool(history)
    if arguments.prompt is None:
        _converse(model, history if as_chat or model.tokenizer.chat_template else None, options)
    else:
        question = [*history, {"role": "user", "content": arguments.prompt}]
        _reply(model, question if as_chat else arguments.prompt, options)


def _converse(model: Model, history: list[dict[str, str]] | None, options: dict[str, Any]) -> None:
    """With no `history`, each line is a text to continue."""
    typed = sys.stdin.isatty()
    if typed:
        say(f"Type a {'text to continue' if history is None else 'message'}. Ctrl+C stops a reply or quits.")
    options |= {"cache": model.new_cache()}
    while True:
        try:
            line = input("> " if typed else "")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise LlamalabError(f"The input is not {error.encoding} text.") from None
        if not line.strip():
            continue
        try:
            if history is None:
                _reply(model, line, options)
                continue
            question = {"role": "user", "content": line}
            history += [
                question,
                {"role": "assistant", "content": _reply(model, [*history, question], options)},
            ]
        except KeyboardInterrupt:
            if not typed:
                raise
            say("\n[stopped; that turn is forgotten]")


def _reply(model: Model, prompt: Prompt, options: dict[str, Any]) -> str:
    stream = model.stream(prompt, **options)
    if isinstance(prompt, str):
        _show(prompt)
    for token in stream:
        _show(token.text)
    _show("\n")
    result = stream.result
    assert result is not None
    speed = f"{result.tokens_per_second:.1f} tokens/s on {model.backend}"
    say(f"[{len(result.ids)} tokens, {speed}, {result.stop_reason}]")
    return result.text


def _show(text: str) -> None:
    """A model's control characters must not steer the terminal."""
    safe = (
        printable(char) if (char < " " and char not in "\n\t") or "\x7f" <= char < "\xa0" else char
        for char in text
    )
    print("".join(safe), end="", flush=True)
