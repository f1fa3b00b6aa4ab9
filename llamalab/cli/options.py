"""Arguments that several commands share."""

import argparse
import inspect
from collections.abc import Callable

from llamalab._display import typed_tokens


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, a folder of safetensors, hf://owner/repo or hf://owner/repo/file.gguf "
        "(default: SmolLM2-135M-Instruct, downloaded once)",
    )


def token_count(text: str, least: int = 1) -> int:
    """The value of --context, such as 8192 or 32k."""
    return typed_tokens("--context", text, "--context 32k", least=least)


def add_settings(
    parser: argparse.ArgumentParser, function: Callable, settings: dict[str, tuple[type, str]]
) -> None:
    """A flag for each of these keywords of `function`, with the function's own default."""
    defaults = inspect.signature(function).parameters
    for name, (kind, text) in settings.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(
            flag, type=kind, default=defaults[name].default, help=f"{text} (default: %(default)s)"
        )
