"""Render a chat template with the settings and helpers that transformers gives it."""

import functools
import json
from datetime import datetime
from itertools import islice
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from llamalab._display import printable
from llamalab._errors import LlamalabError
from llamalab.text.sandbox import BoundedSandbox, LimitError

MAX_TEMPLATE_CHARACTERS = 200_000  # real ones seldom reach 20,000
# Compiling cannot be interrupted. Its cost goes by the words and signs, which seldom reach 3,000.
MAX_TEMPLATE_TOKENS = 10_000


class _Refusal(Exception):
    """The template's own objection to the messages."""


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise _Refusal(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which would change the prompt."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> tuple[BoundedSandbox, jinja2.Template]:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise LimitError(f"is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
    sandbox = BoundedSandbox(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    tokens = (kind for _, kind, _ in sandbox.lex(source) if kind != "whitespace")
    if any(islice(tokens, MAX_TEMPLATE_TOKENS, None)):
        raise LimitError(f"has more than {MAX_TEMPLATE_TOKENS:,} words and signs")
    return sandbox, sandbox.build(source)


def syntax_problem(source: str) -> str | None:
    """Why a template does not compile, or None if it does."""
    try:
        _compile(source)
    except (LimitError, jinja2.TemplateError, RecursionError) as error:
        return printable(str(error)[:400])
    return None


def render(source: str, file: str, variables: dict[str, Any], now: datetime | None, messages: Any) -> str:
    def strftime_now(layout: str) -> str:
        return (now or datetime.now()).strftime(layout[:200])

    try:
        sandbox, template = _compile(source)
        helpers = {"raise_exception": _refuse, "strftime_now": strftime_now}
        return sandbox.run(template, {**helpers, **variables, "messages": messages})
    except _Refusal as error:
        problem = f"refuses these messages: {error}"
    except LimitError as error:
        problem = f"{error}, which is the limit."
    except Exception as error:  # a template is a program from a file, and can raise anything
        problem = f"failed with {type(error).__name__}: {error}"
    raise LlamalabError(f"The chat template of {file} {printable(problem[:400])}")
