"""The keywords of `generate`, checked; and all that one reply needs, made from them and a prompt."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from llamalab._errors import LlamalabError, brief, number, whole_number
from llamalab.backends.sampling import Sampler
from llamalab.generation.choosing import Chooser, LogitsProcessor, RepetitionPenalty
from llamalab.generation.loop import Engine
from llamalab.generation.text import StopStrings, Transcript
from llamalab.text.tokenizer import StreamDecoder, Tokenizer


class Prompt(NamedTuple):
    """A prompt that the model has tokenized and checked."""

    ids: list[int]
    opens_message: bool  # the reply begins a message of a chat, and does not continue a text
    room: int  # the tokens that still fit in the context


class Request(NamedTuple):
    prompt: list[int]
    chooser: Chooser
    transcript: Transcript

    @property
    def slots(self) -> int:
        """The most that its cache can come to hold."""
        return len(self.prompt) + self.transcript.limit


class Settings:
    """What all the replies of one call share. `draft` is None, "lookup" or a draft model's engine."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, draft: Any, keywords: Mapping[str, Any]) -> None:
        self.engine, self.tokenizer, self.draft = engine, tokenizer, draft
        self.max_tokens = whole_number("max_tokens", keywords["max_tokens"])
        self.sampler = Sampler(*(keywords[name] for name in ("temperature", "top_k", "top_p", "min_p")))
        self.seed = None if keywords["seed"] is None else whole_number("seed", keywords["seed"])
        self.draft_tokens = whole_number("draft_tokens", keywords["draft_tokens"], 1)
        self.stop = _one_or_many(
            keywords["stop"],
            lambda string: isinstance(string, str) and bool(string),
            "stop must be a string or a list of strings, none empty",
        )
        self.processors = logits_processors(keywords["logits_processor"], keywords["repetition_penalty"])

    def request(self, prompt: Prompt, index: int = 0) -> Request:
        """All that is needed for the reply to the call's `index`-th prompt."""
        ids, seed = prompt.ids, None if self.seed is None else self.seed + index
        transcript = Transcript(
            decoder=StreamDecoder(self.tokenizer, None if prompt.opens_message else ids[-1]),
            stops=StopStrings(self.stop),
            stop_ids=self.tokenizer.stop_ids,
            limit=min(self.max_tokens, prompt.room),
            at_limit="max_tokens" if self.max_tokens <= prompt.room else "context",
            prompt_tokens=len(ids),
        )
        return Request(
            ids, Chooser(self.engine.backend, ids, self.sampler, self.processors, seed), transcript
        )


def logits_processors(given: Any, repetition_penalty: Any = 1) -> list[LogitsProcessor]:
    """In the order in which they apply."""
    rule = "logits_processor must be a function (ids, logits) -> logits, or a list of them"
    processors = _one_or_many(given, callable, rule)
    penalty = number("repetition_penalty", repetition_penalty, above=0)
    return processors if penalty == 1 else [RepetitionPenalty(penalty), *processors]


def _one_or_many(given: Any, is_good: Callable[[Any], bool], rule: str) -> list[Any]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    items = [] if given is None else [given] if is_one else list(given)
    if not all(map(is_good, items)):
        raise LlamalabError(f"{rule}, not {brief(given)}.")
    return items
