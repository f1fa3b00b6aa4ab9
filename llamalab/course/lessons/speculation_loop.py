"""Lesson 18's replacement for the engine's `speak`, and the toy target and draft that check it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.engine_parts import ToyStep


def speculate(
    step: "Function", ids: list[int], draft: "Function", verify: "Function", stop_ids: set, max_tokens: int
) -> list[int]:
    reply: list[int] = []
    unread, start = ids, 0  # the tokens that the cache lacks, and how many it holds
    while len(reply) < max_tokens:
        guesses = draft(ids + reply)
        logits = step(unread + guesses, start)
        new = verify(logits[len(unread) - 1 :], guesses)
        for token in new:
            if token in stop_ids or len(reply) == max_tokens:
                return reply
            reply.append(token)
        unread = [reply[-1]]
        start = len(ids) + len(reply) - 1  # the next pass writes over any rejected guess
    return reply


def _next_token(text: list[int]) -> int:
    return (sum(text) + len(text) // 3) % 10


class ToyTarget(ToyStep):
    """ToyStep's cache, with a rule whose replies do not soon repeat, so that a stop token can come late."""

    def __call__(self, ids: Any, start: int) -> np.ndarray:
        super().__call__(ids, start)
        cached = self.slots.tolist()
        choices = [_next_token(cached[: start + row + 1]) for row in range(len(ids))]
        return np.eye(10, dtype=np.float32)[choices]

    def __repr__(self) -> str:
        return "<toy step: next is (sum(text) + len(text) // 3) % 10>"


@dataclass
class ToyDraft:
    """Guesses the toy target's next tokens. Like lookup, it makes more guesses in some rounds than others."""

    counts: list[int]  # the text's length picks one of these as the number of guesses
    wrong: list[int]  # the positions in the text at which a guess is wrong

    def __call__(self, text: list[int]) -> list[int]:
        longer = list(text)
        for _ in range(self._count(len(text))):
            longer.append((_next_token(longer) + (len(longer) in self.wrong)) % 10)
        return longer[len(text) :]

    def _count(self, length: int) -> int:
        return self.counts[length % len(self.counts)]

    def rounds(self, length: int, final_length: int) -> int:
        """How many rounds a text needs to grow from `length` tokens to `final_length`."""
        rounds = 0
        while length < final_length:
            guesses_end = length + self._count(length)
            while length < guesses_end and length not in self.wrong:
                length += 1
            length += 1  # the target's own token
            rounds += 1
        return rounds

    def __repr__(self) -> str:
        counts = " or ".join(map(str, sorted(set(self.counts))))
        quality = f"wrong at the positions {self.wrong}" if self.wrong else "all right"
        return f"<a draft of {counts} guesses, {quality}>"


def _loop_cases() -> Iterator[tuple[ToyTarget, list[int], ToyDraft, set[int], int]]:
    yield ToyTarget(), [1, 2], ToyDraft([0], []), {0}, 3
    yield ToyTarget(), [3], ToyDraft([3], [6]), {0}, 8
    yield ToyTarget(), [1, 2], ToyDraft([4], []), {8}, 2  # a stop token just past the limit is rare
    yield ToyTarget(), [1, 0], ToyDraft([0], []), {0}, 2  # a stop token in the prompt, and in no guess
    yield ToyTarget(), [1, 2], ToyDraft([1], [2]), {4}, 3  # the first guess is a stop token, and is wrong
    random = np.random.default_rng(4)  # the tests check that this seed catches each known slip
    # Short replies come first, as the easiest to follow. A long reply needs few stop tokens, or none.
    sizes = [(limit, 3) for limit in range(12)] + [(24, 1)] * 6 + [(36, 0)] * 4
    for limit, stop_count in sizes:
        prompt = random.integers(10, size=random.integers(1, limit + 3)).tolist()
        counts = random.integers(limit // 3 + 5, size=3).tolist()
        error_rate = random.choice([0, 0.1, 0.4])
        positions = range(len(prompt), len(prompt) + limit)
        wrong = [position for position in positions if random.random() < error_rate]
        stop_ids = set(random.choice(10, size=stop_count, replace=False).tolist())
        yield ToyTarget(), prompt, ToyDraft(counts, wrong), stop_ids, limit


class WrongRows(LlamalabError):
    pass


class StaleText(LlamalabError):
    pass


class SpareRound(LlamalabError):
    pass


class DraftedTwice(LlamalabError):
    pass


class VerifiedTwice(LlamalabError):
    pass


def _speculated(
    function: Function, step: ToyTarget, prompt: list[int], draft: ToyDraft, stop_ids: set, max_tokens: int
) -> Any:
    """The toy model prefers 9 - t to its real next token t, so only `verify` can tell what that is."""
    passes: list[int] = []  # how many tokens each pass was fed
    texts: list[list[int]] = []
    guessed: list[int] = []  # every guess that the draft has made
    drafted: set[int] = set()  # how many passes there had been at each call of the draft
    verified: set[int] = set()  # the numbers of the passes that verify has seen

    def watched_draft(text: list[int]) -> list[int]:
        if list(text[: len(prompt)]) != prompt:
            raise StaleText("the draft needs the prompt and the whole reply so far")
        if passes and texts[-1:] == [list(text)]:
            if len(passes) in drafted:
                raise DraftedTwice("the draft was called twice in a round. Keep its first answer")
            raise StaleText(
                "the draft got the same text twice. Call it once in each round, with the prompt and the "
                "reply so far. Also end the loop at a stop token"
            )
        drafted.add(len(passes))
        texts.append(list(text))
        guesses = draft(text)
        guessed.extend(guesses)
        return guesses

    def counted_step(ids: list[int], start: int) -> np.ndarray:
        if texts:  # the draft's latest text shows how far the reply had come before this round
            so_far = texts[-1][len(prompt) :]
            if not stop_ids.isdisjoint(so_far):
                raise SpareRound("the loop ran another round after a token that is in stop_ids")
            if so_far and len(so_far) >= max_tokens:
                raise SpareRound("the loop ran another round when the reply had max_tokens tokens already")
        passes.append(len(ids))
        return step(ids, start)[:, ::-1]

    def verify(rows: np.ndarray, guesses: list[int]) -> list[int]:
        if np.shape(rows) != (len(guesses) + 1, 10):
            raise WrongRows(f"verify got {len(rows)} rows for {len(guesses)} guesses")
        if len(passes) in verified:
            raise VerifiedTwice("verify was called twice in a round. It may sample, so keep its first answer")
        verified.add(len(passes))
        choices = (9 - np.argmax(rows, axis=-1)).tolist()
        accepted = next((i for i, guess in enumerate(guesses) if guess != choices[i]), len(guesses))
        return choices[: accepted + 1]

    if (reply := function(counted_step, prompt, watched_draft, verify, stop_ids, max_tokens)) is None:
        return None
    chosen = min(len(reply) + 1, max_tokens)  # a shorter reply has chosen a stop token too
    rounds = max(1, draft.rounds(len(prompt), len(prompt) + chosen))
    prefills = int(bool(passes) and passes[0] <= len(prompt))  # the prompt may have a pass of its own
    waste = {
        "needless passes": len(passes) > rounds + prefills,
        "fed tokens again": step.fed > len(prompt) + len(guessed) + len(passes) - 1,
    }
    return {"reply": reply}, waste  # apart, so that a message which shortens a long reply still shows both


def _slipped_speculation(
    slip: str, step: Any, ids: list[int], draft: Any, verify: Any, stop_ids: set, max_tokens: int
) -> list[int]:
    reply: list[int] = []
    unread, start = ids, 0
    while len(reply) < max_tokens:
        guesses = [] if slip == "no draft" else draft(ids if slip == "prompt only" else ids + reply)
        guesses = guesses[:4] if slip == "four guesses" else guesses
        if slip == "guessed stop" and not stop_ids.isdisjoint(guesses):
            break
        if slip == "prompt stop" and unread[-1] in stop_ids:
            break
        logits = step(unread + guesses, start)
        rows = logits if slip == "all rows" else logits[len(unread) - 1 :]
        new = verify(rows[:, ::-1] if slip == "no verify" else rows, guesses)
        if slip == "drops a round" and len(reply + new) > max_tokens:
            break
        if slip == "later stop" and (stops := [token for token in stop_ids if token in new]):
            return (reply + new[: new.index(stops[0])])[:max_tokens]
        for index, token in enumerate(new):
            if token in stop_ids and (slip != "last only" or index == len(new) - 1):
                if slip in ("long", "long at a stop"):
                    return reply
                return [*reply, token][:max_tokens] if slip == "keeps stop" else reply[:max_tokens]
            reply.append(token)
        starts = {"no rewind": start + len(unread + guesses), "jump": len(ids + reply), "no cache": 0}
        starts["drift"] = start + len(unread + new)
        start = starts.get(slip, len(ids + reply) - 1)
        unread = ids + reply if slip == "no cache" else reply[-1:]
    return reply if slip == "long" else reply[:max_tokens]


SPECULATE = Exercise(
    solution=speculate,
    starter='''
def speculate(step, ids, draft, verify, stop_ids, max_tokens):
    """The ids of the reply, from one call of step(ids, start) for each round."""
    raise NotImplementedError
''',
    hints=[
        "Start from `speak`. A round feeds `unread + guesses`, where `guesses = draft(ids + reply)`.",
        "`verify` needs the last `len(guesses) + 1` rows. Add its tokens to the reply one at a time.",
        "After a round, `unread` is the reply's last token, and `start` is `len(ids) + len(reply) - 1`.",
    ],
    cases=_loop_cases,
    observe=_speculated,
    observed="had the outcome",
    mistakes={
        partial(_slipped_speculation, slip): hint
        for slip, hint in {
            "all rows": "Give `verify` only the last `len(guesses) + 1` rows of the logits.",
            "no verify": "Let `verify` choose the new tokens. It may sample, so do not use `argmax`.",
            "four guesses": "The reply is right, but it takes too many passes. Feed all the draft's guesses.",
            "no draft": "The reply is right, but it takes too many passes. A pass can give more than one "
            "token: feed all the guesses, and keep every token that `verify` returns.",
            "prompt only": "Give the draft the whole text: the prompt, and the reply so far.",
            "no rewind": "Rejected guesses stay in the cache. Move `start` on only past the tokens you keep.",
            "jump": "`start` is one too far. The reply's last token is not in the cache yet.",
            "drift": "`start` moves too far. The last of the new tokens is not in the cache yet.",
            "no cache": "The reply is right, but you feed tokens that are in the cache already. "
            "After a round, only the reply's last token is unread.",
            "last only": "You miss a stop token. Look for each token of a round in `stop_ids`.",
            "guessed stop": "You stop at a guess. Only a token that `verify` returns can end the reply.",
            "prompt stop": "A stop token in the prompt does not end the reply. Look only at the new tokens.",
            "keeps stop": "The stop token is no part of the reply.",
            "later stop": "A round can give two stop tokens. End the reply before the earlier one.",
            "drops a round": "You drop the whole last round. Keep the tokens that fit in `max_tokens`.",
            "long": "The last round can take the reply past `max_tokens`. Cut it there.",
            "long at a stop": "A stop token may come after the limit. Cut that reply at `max_tokens` too.",
        }.items()
    },
)
