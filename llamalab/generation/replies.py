"""The two ways in: one reply as a stream, and many replies as a list. The prompts are already ids."""

from collections.abc import Iterator, Sequence
from typing import cast

from llamalab._display import progress
from llamalab.generation.batching import write_replies
from llamalab.generation.loop import Cache, Engine, feed, write_reply
from llamalab.generation.request import Prompt, Request, Settings
from llamalab.generation.speculation import Drafter, DraftModel, PromptLookup, write_speculatively
from llamalab.generation.text import Result, Stream


def stream_reply(settings: Settings, prompt: Prompt, cache: Cache | None) -> Stream:
    return _stream(settings, settings.request(prompt), cache)


def many_replies(settings: Settings, prompts: Sequence[Prompt], batch: int) -> list[Result]:
    requests = [settings.request(prompt, index) for index, prompt in enumerate(prompts)]
    with progress(desc="Replies", total=len(requests), unit="reply", delay=2) as bar:
        if settings.draft is None:
            for ended in write_replies(settings.engine, requests, batch):
                bar.update(ended)
        else:  # a draft fills each pass with the tokens of one reply
            for request in requests:
                to_the_end(_stream(settings, request, None))
                bar.update()
    return [cast(Result, request.transcript.result()) for request in requests]


def to_the_end(stream: Stream) -> Result:
    for _ in stream:
        pass
    return cast(Result, stream.result)


def _stream(settings: Settings, request: Request, cache: Cache | None) -> Stream:
    is_kept = cache is not None
    if cache is None:
        cache = settings.engine.new_cache(request.slots)
    return Stream(cache._undisturbed(_choices(settings, request, cache, is_kept)), request.transcript)


def _choices(settings: Settings, request: Request, cache: Cache, is_kept: bool) -> Iterator[tuple]:
    engine, transcript = settings.engine, request.transcript
    if is_kept:
        transcript.cached_tokens = engine.reuse_prefix(cache, request.prompt)
        if engine.layout.state_bytes:
            _prepare_to_come_back(engine, request.prompt, cache)
    if settings.draft is None or engine.needs_whole_prompts:  # such an edit must see each token alone
        yield from write_reply(
            engine, request.prompt, cache, request.chooser, transcript.stop_ids, transcript.limit
        )
    else:
        drafter = _drafter(settings, request)
        yield from write_speculatively(engine, request, cache, drafter, settings.draft_tokens)


def _prepare_to_come_back(engine: Engine, prompt: list[int], cache: Cache) -> None:
    """Have the recurrent state saved at the places from which the user's next prompt is likely to go on.

    Those are the place where this prompt parted from the last one, the end of this prompt, and one token
    before its end, in case the same prompt is asked again. A state can be saved only between two passes.
    """
    cache._bookmark(len(cache), len(prompt) - 1, len(prompt))
    unread = prompt[len(cache) : -1]
    if unread and not engine.needs_whole_prompts:
        feed(engine, unread, cache)


def _drafter(settings: Settings, request: Request) -> Drafter:
    draft = settings.draft
    if isinstance(draft, str):
        return PromptLookup()
    return DraftModel(draft, settings.engine.config.vocabulary, request)
