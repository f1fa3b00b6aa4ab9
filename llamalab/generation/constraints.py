"""Constrained decoding: before each token, mask all those that could not lead to a reply that fits a schema.

llguidance turns the schema into a grammar, and works out each mask by running the vocabulary through it.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from llamalab._errors import LlamalabError, brief
from llamalab._interrupts import uninterrupted
from llamalab.backends.adjustments import TokenSet, add_token, set_bytes
from llamalab.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The layout of `json.dumps`. If white space were free, a model could fill its whole reply with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# `no_forcing` lets the model spell a fixed text, such as a key, with whichever tokens it likes.
GRAMMAR = '%llguidance {{"no_forcing": true}}\nstart: {space} value\nvalue: %json {schema}\n'
SHAPE_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "allOf", "oneOf", "properties", "items"}
_prepared: WeakKeyDictionary[Tokenizer, dict[int, "LLTokenizer"]] = WeakKeyDictionary()


def checked_schema(schema: Any) -> str:
    """The schema as JSON text, if llguidance can hold a reply to all of it. This needs no model."""
    with uninterrupted():
        from llguidance import LLMatcher

    if not isinstance(schema, Mapping):
        raise LlamalabError(
            f'json_schema must be a dict, such as {{"type": "object"}}, not {brief(schema)}. '
            "Use json.loads for a text, or model_json_schema() for a Pydantic class."
        )
    try:
        text = json.dumps({**schema, "x-guidance": LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise LlamalabError(f"json_schema must hold only what JSON can: {error}.") from None
    _, problems = LLMatcher.validate_grammar_with_warnings(GRAMMAR.format(space="", schema=text))
    if problems:
        raise _cannot_follow(problems[0])
    if schema and not schema.keys() & SHAPE_KEYWORDS:  # JSON Schema ignores the keys that it does not know
        raise LlamalabError(
            f'json_schema has no "type", so {brief(schema)} would allow any JSON. Write it like '
            '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.'
        )
    json.loads(text, object_hook=_refuse_inexact_numbers)  # which visits every part of the schema
    return text


def _refuse_inexact_numbers(part: dict[str, Any]) -> dict[str, Any]:
    """llguidance takes these two cases without complaint, and then allows a number that does not fit."""
    bounds = {key: value for key, value in part.items() if isinstance(value, int | float)}
    low = bounds.get("exclusiveMinimum", bounds.get("minimum", -math.inf))
    high = bounds.get("exclusiveMaximum", bounds.get("maximum", math.inf))
    excluded = bounds.get("exclusiveMinimum" if low >= 0 else "exclusiveMaximum")
    if excluded is not None and excluded % 1 == 0 and high - low < 1:
        raise _cannot_follow(
            f"{excluded} cannot be excluded from so narrow a range, so give a minimum and a maximum inside it"
        )
    choices = part["enum"] if isinstance(part.get("enum"), list) else [part.get("const")]
    for value in (*choices, max(low, 0), min(high, 0)):
        if isinstance(value, int) and float(value) != value:
            raise _cannot_follow(f"{value} has more digits than a float64 holds, so make it a string")
    return part


class Schema:
    """A JSON schema, compiled for one vocabulary."""

    def __init__(self, schema: Any, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.text, self.tokenizer, self.vocabulary = checked_schema(schema), tokenizer, vocabulary
        self.stop_ids = [token for token in tokenizer.stop_ids if token < vocabulary]
        self.matchers: dict[bool, LLMatcher] = {}
        self.constraint(may_open_with_space=False).allowed()  # so that a schema too large for it fails now

    def constraint(self, may_open_with_space: bool) -> "Constraint":
        """For one reply. A SentencePiece model opens a message with a space, which its text leaves out."""
        from llguidance import LLMatcher

        if may_open_with_space not in self.matchers:
            grammar = GRAMMAR.format(space='" "?' if may_open_with_space else "", schema=self.text)
            tokens = _for_llguidance(self.tokenizer, self.vocabulary)
            self.matchers[may_open_with_space] = LLMatcher(tokens, grammar, log_level=0)
        return Constraint(self, self.matchers[may_open_with_space].deep_copy())


class Constraint:
    """Follows one reply through the grammar."""

    def __init__(self, schema: Schema, matcher: "LLMatcher") -> None:
        self.schema, self.matcher = schema, matcher
        self.length = 0  # the tokens taken so far
        self.is_complete = False  # the reply fits the schema, and nothing more can follow

    def copy(self) -> "Constraint":
        return Constraint(self.schema, self.matcher.deep_copy())

    def allowed(self) -> TokenSet:
        """The tokens that may come next. A stop token may, if the reply could end here, as after a digit."""
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        if self.matcher.is_error():
            raise _cannot_follow(self.matcher.get_error())
        tokens = bits[: set_bytes(self.schema.vocabulary)].copy()
        if self.matcher.is_accepting():
            for token in self.schema.stop_ids:
                add_token(tokens, token)
        return tokens

    def take(self, token: int) -> None:
        self.length += 1
        if token in self.schema.stop_ids:
            self.is_complete = True
        elif self.matcher.consume_token(token):
            self.is_complete = self.matcher.is_stopped() and self.matcher.is_accepting()
        else:
            raise _cannot_follow(self.matcher.get_error())

    def ends_after(self, length: int) -> bool:
        """Whether the reply is complete with that many tokens. A draft can take several at once."""
        return self.is_complete and self.length == length


class _Vocabulary:
    """Our tokenizer, with the attributes that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        # llguidance wants one end token, and a model may have several or none. So it gets one of its own.
        self.tokens = [*map(tokenizer._bytes, range(size)), b"<end>"]
        self.eos_token_id = size
        special = filter(tokenizer._is_special, range(min(size, len(tokenizer))))
        stops = (token for token in tokenizer.stop_ids if token < size)
        self.special_token_ids = sorted({*special, *stops, self.eos_token_id})

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes only the text that it forces, and it is told to force none."""
        return []


def _for_llguidance(tokenizer: Tokenizer, vocabulary: int) -> "LLTokenizer":
    """This builds a trie of all the tokens, which takes long enough to be worth keeping."""
    from llguidance import LLTokenizer, TokenizerWrapper

    by_size = _prepared.setdefault(tokenizer, {})
    if vocabulary not in by_size:
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer, vocabulary))
        by_size[vocabulary] = LLTokenizer(wrapper, slices=LLTokenizer.json_slices())
    return by_size[vocabulary]


def _cannot_follow(problem: str) -> LlamalabError:
    """llguidance's message also quotes the grammar, which the user did not write."""
    reason = problem.split("failed to compile JSON schema: ")[-1]
    reason = re.split(r"\n\s*\d+ \||\n<state>", reason)[0]
    if reason.startswith("oneOf"):  # its own advice names an option that would let wrong replies through
        reason = "the choices of a oneOf may overlap, so write anyOf if that is what you mean"
    return LlamalabError(
        f"json_schema cannot be followed: {' '.join(reason.split()).rstrip('.')}. "
        "Change that part of the schema, or leave it out and check the reply for it yourself."
    )
