"""Generation: choose a token, feed it back, and go round until something says stop."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from llamalab._display import html_table
from llamalab._errors import LlamalabError, brief
from llamalab.text.tokenizer import StreamDecoder

StopReason = Literal["stop_token", "stop_string", "max_tokens", "context"]


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while a character is incomplete; the token that completes it has all of it
    probability: float  # the model's own, before temperature and the filters


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """A finished reply. `text` and `ids` hold neither the prompt nor what stopped the reply."""

    text: str
    ids: list[int]
    stop_reason: StopReason
    prompt_tokens: int
    cached_tokens: int  # how many of the prompt's tokens the cache already held
    prefill_seconds: float  # from the prompt to the first token
    decode_seconds: float  # all the steps after that
    decode_steps: int

    @property
    def tokens_per_second(self) -> float:
        """The speed after the first token."""
        return self.decode_steps / self.decode_seconds if self.decode_seconds else 0.0

    def __repr__(self) -> str:
        return f"<Result {brief(self.text, 60)}, {len(self.ids)} tokens, {self.stop_reason}>"

    def _repr_html_(self) -> str:
        prompt = f"{self.prompt_tokens} tokens ({self.cached_tokens} cached) in {self.prefill_seconds:.2f} s"
        reply = f"{len(self.ids)} tokens at {self.tokens_per_second:.1f} tokens/s"
        rows = [("text", self.text), ("stop reason", self.stop_reason), ("prompt", prompt), ("reply", reply)]
        return html_table("Result", rows)


class StopStrings:
    """Holds back the tokens that may turn out to be the beginning of a stop string."""

    def __init__(self, stop: Any) -> None:
        strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
        self.strings = list(strings) if isinstance(strings, Iterable) else [strings]
        if not all(isinstance(string, str) and string for string in self.strings):
            raise LlamalabError(f"stop must be a string or a list of strings, none empty, not {brief(stop)}.")
        self.held: list[Token] = []

    def push(self, token: Token) -> bool:
        """Hold `token`. If a stop string is now complete, drop it and all after it, and say so."""
        self.held.append(token)
        text = self.text()
        found = [text.index(string) for string in self.strings if string in text]
        if found:
            before = self.release(min(found))
            rest = min(found) - sum(len(token.text) for token in before)
            last = next(i for i, token in enumerate(self.held) if token.text)
            cut = replace(self.held[last], text=self.held[last].text[:rest])
            self.held = [*before, *self.held[:last], cut] if rest else before
        return bool(found)

    def safe_tokens(self) -> list[Token]:
        text = self.text()
        doubtful = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self.strings))
        return self.release(next(doubtful, len(text)))

    def release(self, characters: int) -> list[Token]:
        """Let go of the tokens that lie within the first `characters`. An empty one waits for its text."""
        count = length = 0
        for index, token in enumerate(self.held):
            length += len(token.text)
            if token.text and length <= characters:
                count = index + 1
        released, self.held = self.held[:count], self.held[count:]
        return released

    def text(self) -> str:
        return "".join(token.text for token in self.held)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    cached_tokens: int
    max_tokens: int
    room: int  # the slots that the context has left after the prompt
    stop_ids: frozenset[int]


class Stream(Iterator[Token]):
    """A reply, one token at a time. Once it has run out, `result` holds the whole."""

    def __init__(self, tokens: Iterator[Token], outcome: list[Result]) -> None:
        self._tokens, self._outcome = tokens, outcome

    @property
    def result(self) -> Result | None:
        return self._outcome[0] if self._outcome else None

    def __next__(self) -> Token:
        return next(self._tokens)

    def close(self) -> None:
        """Give up on the rest of the reply."""
        self._tokens = iter(())


def write_reply(
    request: Request,
    next_token: Callable[[list[int]], tuple[int, float]],
    decoder: StreamDecoder,
    stops: StopStrings,
    outcome: list[Result],
) -> Iterator[Token]:
    """The loop. `next_token` feeds ids to the model and chooses what follows them."""
    reason: StopReason = "max_tokens" if request.max_tokens <= request.room else "context"
    reply: list[Token] = []
    seconds: list[float] = []
    fresh = request.prompt[request.cached_tokens :]
    for _ in range(min(request.max_tokens, request.room)):
        began = time.perf_counter()
        token_id, probability = next_token(fresh)
        seconds.append(time.perf_counter() - began)
        if token_id in request.stop_ids:
            reason = "stop_token"
            break
        if stops.push(Token(token_id, decoder.push(token_id), probability)):
            reason = "stop_string"
            break
        if not decoder.waiting:
            reply += (ready := stops.safe_tokens())
            yield from ready
        fresh = [token_id]

    if reason != "stop_string" and decoder.waiting:  # the reply ended inside a character
        last = stops.held.pop()
        if stops.push(replace(last, text=last.text + decoder.finish())):
            reason = "stop_string"
    reply += stops.held
    outcome.append(
        Result(
            text="".join(token.text for token in reply),
            ids=[token.id for token in reply],
            stop_reason=reason,
            prompt_tokens=len(request.prompt),
            cached_tokens=request.cached_tokens,
            prefill_seconds=sum(seconds[:1]),
            decode_seconds=sum(seconds[1:]),
            decode_steps=len(seconds[1:]),
        )
    )
    yield from stops.held
