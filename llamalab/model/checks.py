"""Checks of what a user gives a model, all made before any work starts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gguf import TokenType

from llamalab._errors import LlamalabError, brief
from llamalab.files.reader import GGUFFile
from llamalab.generation.request import Prompt
from llamalab.model.cache import Cache
from llamalab.model.engine import Engine, Piece
from llamalab.text.prompts import prompt_ids
from llamalab.text.tokenizer import Tokenizer, checked_ids, checked_integers


def checked_cache(engine: Engine, cache: Any) -> Cache:
    if not isinstance(cache, Cache) or cache._backend is not engine.backend:
        raise LlamalabError(f"cache must come from this model's new_cache(), and {brief(cache)} does not.")
    return cache


def context_of(engine: Engine, cache: Any) -> int:
    return engine.config.context if cache is None else checked_cache(engine, cache)._context


def check_length(engine: Engine, tokens: int, context: int, subject: str = "The prompt has") -> None:
    if tokens <= context:
        return
    if tokens <= engine.config.context:
        advice = "Make a longer cache with new_cache(context=), or evict tokens with cache.remove."
    elif 0 < engine.inputs.learned < tokens:
        advice = (
            f"This model has learned only {engine.inputs.learned} positions, so the text must be shorter."
        )
    else:
        wanted = min(tokens + 256, engine.inputs.learned or tokens + 256)
        advice = f"Raise it with load(..., context={wanted}), or --context on the command line."
    raise LlamalabError(f"{subject} {tokens} tokens, and the context has room for {context}. {advice}")


def checked_piece(engine: Engine, ids: Any, cache: Any, positions: Any = None) -> Piece:
    """With no cache, the ids get one that is just long enough."""
    ids, context = checked_ids(ids, engine.config.vocabulary), context_of(engine, cache)
    if not len(ids):
        raise LlamalabError("There are no token ids to run. Give at least one.")
    if cache:
        check_length(engine, len(cache) + len(ids), context, "The cache and the new ids together have")
    else:
        check_length(engine, len(ids), context)
    cache = engine.new_cache(len(ids)) if cache is None else cache
    if positions is None:
        return Piece(ids, cache._next_positions(len(ids)), cache)
    positions = checked_integers(positions, "positions")
    if len(positions) != len(ids):
        raise LlamalabError(f"There are {len(positions)} positions for {len(ids)} tokens.")
    if positions.min() < 0:
        raise LlamalabError(f"positions must not be negative, but one is {positions.min()}.")
    return Piece(ids, positions, cache)


def checked_prompt(engine: Engine, tokenizer: Tokenizer, prompt: Any, keywords: Mapping[str, Any]) -> Prompt:
    """A text, a chat or ids, as ids that fit in the context. `keywords` are those of `generate`."""
    context = context_of(engine, keywords.get("cache"))
    ids, opens_message = prompt_ids(
        tokenizer,
        prompt,
        continue_final_message=keywords["continue_final_message"],
        chat_template_kwargs=keywords["chat_template_kwargs"],
    )
    ids = checked_ids(ids, engine.config.vocabulary).tolist()
    if not ids:
        raise LlamalabError("The prompt is empty. The model needs at least one token to continue from.")
    check_length(engine, len(ids), context)
    return Prompt(ids, opens_message, room=context - len(ids))


def refuse_many_prompts(prompt: Any) -> None:
    is_list = isinstance(prompt, list | tuple) or (isinstance(prompt, np.ndarray) and prompt.ndim > 0)
    if is_list and len(prompt) > 0 and isinstance(prompt[0], str | list | tuple | np.ndarray):
        raise LlamalabError(f"{brief(prompt, 40)} is a list of prompts. Give it to generate_many.")


def unpadded_vocabulary(file: GGUFFile, size: int) -> list[str]:
    """The tokens' spellings without the padding at the end, in which the sizes of one family differ."""
    tokens, types = (file.metadata.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    used = min(len(tokens), size)
    while 0 < used <= len(types) and types[used - 1] == TokenType.UNUSED:
        used -= 1
    return tokens[:used]


def checked_list(name: str, items: Any, what: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise LlamalabError(f"{name} must be a list of {what}, not {brief(items)}.")
    return list(items)


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Say which of many things an error is about."""
    try:
        yield
    except LlamalabError as error:
        raise LlamalabError(f"{subject}: {error}") from None
