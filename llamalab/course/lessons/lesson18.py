"""Lesson 18, Speculative decoding: prompt lookup, the loop, the acceptance rule and the expected gain."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.engine_parts import ToyStep


def lookup(ids: list[int], n: int, most: int) -> list[int]:
    for end in range(len(ids) - 1, n - 1, -1):  # the latest first, but not the ending itself
        if ids[end - n : end] == ids[-n:]:
            return ids[end : end + most]
    return []


def _lookup_cases() -> Iterator[tuple[list[int], int, int]]:
    yield [9, 5, 6, 7, 8, 1, 4, 5, 6], 2, 3
    yield [1, 2, 3, 4], 2, 3  # no match
    yield [0, 5, 6, 1, 1, 5, 6, 2, 2, 5, 6], 2, 2  # two matches
    yield [5, 6, 7, 8, 0, 6, 9, 9, 5, 6], 2, 2  # at the very start, and a later match of one token only
    yield [3, 1, 2, 1, 2], 2, 4  # fewer follow than are asked for
    yield [4, 7, 7, 7], 2, 3  # the match overlaps the ending
    yield [0, 1, 2, 3, 8, 9, 2, 3, 7, 4, 1, 2, 3], 3, 1
    yield [1, 2, 3, 8, 1, 0, 3, 9, 1, 2, 3], 3, 1  # a later place differs only in the middle
    yield [6, 4, 2, 4], 1, 2
    yield [7, 7, 7], 2, 3  # the shortest list that has a match
    yield [1, 23, 4, 12, 3], 2, 1  # the same digits, but other ids
    yield [5], 2, 3
    yield [1, 6, 7, 8, 5, 6], 2, 2  # only the last id has appeared before
    yield [15, 6, 7, 5, 6], 2, 1  # 15 ends in the digit 5
    yield [7, 3, 7, 7], 2, 2  # a negative index would join the list's end to its start
    yield [5, 6, 7, 5, 6], 2, 0
    yield [5, 6, 7, *[0] * 130, 5, 6], 2, 1  # the match is far back
    yield [7, 8, 7], 1, 5  # `most` is more than the list's length
    yield [5000 + token for token in (1, 2, 3, 1, 2)], 2, 1  # large ids, which `is` cannot compare


def _lookup_slipped(slip: str, ids: list[int], n: int, most: int) -> list[int]:
    n = 1 if slip == "one token" else n
    last = {"itself": len(ids), "no overlap": len(ids) - n}.get(slip, len(ids) - 1)
    ends = [end for end in range(n + (slip == "start"), last + 1) if ids[end - n : end] == ids[-n:]]
    ends = [end for end in ends if slip != "too few" or end + most <= len(ids)]
    if slip == "is":
        ends = [end for end in ends if ids[end - 1] is ids[-1]]
    if not ends or (slip == "short list" and len(ids) < most):
        return _lookup_slipped(slip, ids, n - 1, most) if slip == "shorter" and n > 1 else []
    start = ends[0 if slip == "earliest" else -1] - n * (slip == "match")
    if slip == "before the ending":
        return ids[:-n][start : start + most]
    return ids[start:] if slip == "no limit" else ids[start : start + most]


LOOKUP = Exercise(
    solution=lookup,
    starter='''
def lookup(ids, n, most):
    """-> up to `most` ids: those that followed the last n ids on an earlier occasion."""
    raise NotImplementedError
''',
    hints=[
        "The ending is `ids[-n:]`. Compare it with `ids[end - n : end]` for earlier values of `end`.",
        "Count `end` down from `len(ids) - 1` to `n`, so that the first match is the latest.",
        "At a match, return `ids[end : end + most]`. After the loop, return `[]`.",
    ],
    cases=_lookup_cases,
    mistakes={
        **{
            partial(_lookup_slipped, slip): hint
            for slip, hint in {
                "no overlap": "You miss a match that overlaps the ending. One id after it is enough.",
                "itself": "You never guess: the ending matches itself, and nothing follows it. Look earlier.",
                "earliest": "You took the earliest match. Take the latest.",
                "is": "You miss a match of large ids. Compare them with `==`, and not with `is`.",
                "short list": "A list with fewer than `most` ids can still have a match.",
                "match": "Your guesses begin with the match itself. Return what follows it.",
                "no limit": "You return all that follows the match. Stop after `most` ids.",
                "one token": "You compare too few ids. All of the last `n` must match.",
                "shorter": "When the last `n` ids have no match, return `[]`. Do not try fewer ids.",
                "start": "You miss a match at the very start of the list.",
                "before the ending": "The ids that follow a match may include the last `n` themselves.",
                "too few": "You skip a match that has fewer than `most` ids after it. Return those it has.",
            }.items()
        },
        lambda ids, n, most: lookup(ids, n, most) or None: "With no match, return an empty list.",
        lambda ids, n, most: lookup(ids[-100:], n, most): "You miss a match far back. Search the whole list.",
    },
)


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


class ToyDraft:
    """Guesses the toy model's next tokens, and gets the one at the index `wrong` wrong."""

    def __init__(self, guesses: int, wrong: int | None = None) -> None:
        self.guesses, self.wrong = guesses, wrong

    def __call__(self, text: list[int]) -> list[int]:
        longer = list(text)
        for index in range(self.guesses):
            longer.append((sum(longer) + len(longer) + (index == self.wrong)) % 10)
        return longer[len(text) :]

    def __repr__(self) -> str:
        quality = "all right" if self.wrong is None else f"wrong at index {self.wrong}"
        return f"<a draft of {self.guesses} guesses, {quality}>"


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
    function: Function, step: ToyStep, prompt: list[int], draft: ToyDraft, stop_ids: set, max_tokens: int
) -> Any:
    """The toy model prefers 9 - t to its real next token t, so only `verify` can tell what that is."""
    passes: list[int] = []  # how many tokens each pass was fed
    texts: list[list[int]] = []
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
        return draft(text)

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
    gain = 1 + (draft.guesses if draft.wrong is None else draft.wrong)  # the tokens of one round
    chosen = min(len(reply) + 1, max_tokens)  # a shorter reply has chosen a stop token too
    rounds = max(1, math.ceil(chosen / gain))
    prefills = int(bool(passes) and passes[0] <= len(prompt))  # the prompt may have a pass of its own
    return {
        "reply": reply,
        "needless passes": len(passes) > rounds + prefills,
        "fed tokens again": step.fed > len(prompt) + len(passes) * (draft.guesses + 1),
    }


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
        logits = step(unread + guesses, start)
        rows = logits if slip == "all rows" else logits[len(unread) - 1 :]
        new = verify(rows[:, ::-1] if slip == "no verify" else rows, guesses)
        if slip == "later stop" and (stops := [token for token in stop_ids if token in new]):
            return (reply + new[: new.index(stops[0])])[:max_tokens]
        for index, token in enumerate(new):
            if token in stop_ids and (slip != "last only" or index == len(new) - 1):
                if slip == "long at a stop":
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
    cases=[
        (ToyStep(), [1, 2], ToyDraft(0), {0}, 3),
        (ToyStep(), [3, 1, 4], ToyDraft(2), {0}, 14),
        (ToyStep(), [3, 1, 4], ToyDraft(3, wrong=1), {0}, 13),
        (ToyStep(), [1, 2], ToyDraft(2, wrong=0), {0}, 5),
        (ToyStep(), [1, 2], ToyDraft(4), {3, 8}, 9),  # stops in the middle of a round
        (ToyStep(), [1, 2], ToyDraft(4), {7}, 2),  # a stop token comes after the limit
        (ToyStep(), [9], ToyDraft(1), {3, 4}, 6),  # the reply begins with token 0
        (ToyStep(), [1, 2], ToyDraft(2), {0, 5}, 3),  # stops at once
        (ToyStep(), [1, 2], ToyDraft(2), {1, 5}, 3),  # two stop tokens in one round, the larger first
        (ToyStep(), [1], ToyDraft(2), {0}, 0),
        (ToyStep(), [3, 1, 4], ToyDraft(2), {4}, 4),  # a chat's prompt has stop tokens in it
        (ToyStep(), [3, 1, 4], ToyDraft(9), {0}, 20),  # many guesses
    ],
    observe=_speculated,
    mistakes={
        partial(_slipped_speculation, slip): hint
        for slip, hint in {
            "all rows": "Give `verify` only the last `len(guesses) + 1` rows of the logits.",
            "no verify": "Let `verify` choose the new tokens. It may sample, so do not use `argmax`.",
            "no draft": "The reply is right, but each pass gives one token. Feed the guesses too, and keep "
            "every token that `verify` returns.",
            "four guesses": "The reply is right, but it takes too many passes. Feed all the draft's guesses.",
            "prompt only": "Give the draft the whole text: the prompt, and the reply so far.",
            "no rewind": "Rejected guesses stay in the cache. Move `start` on only past the tokens you keep.",
            "jump": "`start` is one too far. The reply's last token is not in the cache yet.",
            "drift": "`start` moves too far. The last of the new tokens is not in the cache yet.",
            "no cache": "The reply is right, but you feed tokens that are in the cache already. "
            "After a round, only the reply's last token is unread.",
            "last only": "You miss a stop token. Look for each token of a round in `stop_ids`.",
            "guessed stop": "You stop at a guess. Only a token that `verify` returns can end the reply.",
            "keeps stop": "The stop token is no part of the reply.",
            "later stop": "A round can give two stop tokens. End the reply before the earlier one.",
            "long": "The last round can take the reply past `max_tokens`. Cut it there.",
            "long at a stop": "A stop token may come after the limit. Cut that reply at `max_tokens` too.",
        }.items()
    },
)


def accept_or_resample(target: np.ndarray, draft: np.ndarray, guess: int) -> tuple[float, np.ndarray]:
    chance = min(1.0, target[guess] / draft[guess])
    missing = np.maximum(target - draft, 0)
    if not missing.any():
        return chance, target
    return chance, missing / missing.sum()


def _rule_cases() -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    target, draft = np.array([0.5, 0.2, 0.3]), np.array([0.2, 0.6, 0.2])
    yield target, draft, 1
    yield target, draft, 0  # the target likes it better than the draft did
    yield target, np.array([0.0, 0.0, 1.0]), 2  # a draft that does not sample, such as lookup
    yield np.array([0.0, 1.0, 0.0]), np.array([1.0, 0.0, 0.0]), 0  # greedy, and wrong
    yield np.array([0.0, 1.0, 0.0]), np.array([0.0, 1.0, 0.0]), 1  # greedy, and right
    yield target, np.array([0.1, 0.6, 0.3]), 1  # they agree on one token only
    yield target, np.array([0.1, 0.6, 0.3]), 2  # and that token is the guess
    yield target, target.copy(), 1  # nothing is missing
    yield target, np.array([0.4999, 0.2001, 0.3]), 1  # very little is missing
    target, draft = np.random.default_rng(0).dirichlet(np.ones(20), 2)
    yield target, draft, int(np.argsort(target / draft)[5])


def _rule_slipped(slip: str, target: np.ndarray, draft: np.ndarray, guess: int) -> tuple[float, np.ndarray]:
    chance, fallback = accept_or_resample(target, draft, guess)
    missing, others = np.maximum(target - draft, 0), target * (np.arange(len(target)) != guess)
    chances = {
        "no cap": target[guess] / draft[guess],
        "upside down": min(1.0, draft[guess] / target[guess]),
        "no ratio": target[guess],
        "greedy": float(guess == target.argmax()),
    }
    weights = {"others": others, "abs": np.abs(target - draft), "excess": np.maximum(draft - target, 0)}
    weights["whole"] = np.where(target > draft, target, 0)
    fallbacks = {"target": target, "not rescaled": missing, "0 / 0": missing / missing.sum()}
    fallbacks["np.max"] = np.float64(1) if missing.any() else target
    fallbacks["sure"] = target if chance == 1 else fallback
    fallbacks["uniform"] = fallback if missing.any() else np.full(len(target), 1 / len(target))
    fallbacks |= {name: each / each.sum() for name, each in weights.items() if each.any()}
    return chances.get(slip, chance), fallbacks.get(slip, fallback)


ACCEPT_OR_RESAMPLE = Exercise(
    solution=accept_or_resample,
    starter='''
def accept_or_resample(target, draft, guess):
    """target, draft: (vocabulary,) -> (the chance of accepting guess, the fallback)."""
    raise NotImplementedError
''',
    hints=[
        "The chance is the green fraction of the draft's bar for `guess`: a ratio, and at most 1.",
        "What is missing is `np.maximum(target - draft, 0)`. Scale it to sum to 1.",
        "If `missing.sum()` is 0, the two agree and nothing is rejected. Give `target` as the fallback.",
    ],
    cases=_rule_cases,
    mistakes={
        partial(_rule_slipped, slip): hint
        for slip, hint in {
            "target": "You fall back on the target itself, which adds to tokens that have enough already.",
            "sure": "The fallback does not depend on the guess. Work it out even when the chance is 1.",
            "uniform": "When nothing is missing, return `target` as the fallback.",
            "others": "You leave out only the guess. Take away all that the draft has: `target - draft`.",
            "whole": "You keep a token's whole probability. Keep only what is missing: `target - draft`.",
            "np.max": "The fallback is one number. Use `np.maximum`, which gives an array, and not `np.max`.",
            "abs": "Where the draft has more than the target, nothing is missing. Clip at 0, with no `abs`.",
            "excess": "Your fallback is the draft's excess. It should be what the target has more of.",
            "not rescaled": "The fallback does not sum to 1. Divide it by its sum.",
            "0 / 0": "When nothing is missing, you divide 0 by 0. Fall back on `target` then.",
            "no cap": "A chance cannot be above 1.",
            "upside down": "The ratio is upside down. The target's probability goes on top.",
            "no ratio": "You accept with the target's probability. Divide it by the draft's.",
            "greedy": "You accept only the target's favourite, which is right for greedy decoding alone.",
        }.items()
    },
)


def expected_gain(acceptance: float, guesses: int, cost: float) -> float:
    tokens = sum(acceptance**kept for kept in range(guesses + 1))  # the first term is the target's own token
    return tokens / (1 + guesses * cost)


def _tokens(acceptance: float, guesses: int) -> float:
    return expected_gain(acceptance, guesses, 0)


EXPECTED_GAIN = Exercise(
    solution=expected_gain,
    starter='''
def expected_gain(acceptance, guesses, cost):
    """Three numbers -> how many times as fast as plain decoding."""
    raise NotImplementedError
''',
    hints=[
        "Divide the tokens that a round gives, on average, by what it costs in plain passes.",
        "One token is sure. Guess 1 adds one with the chance `acceptance`, and guess 2 needs both to hold.",
        "The tokens are `1 + a + a**2 + ... + a**guesses`, and the cost is `1 + guesses * cost`.",
    ],
    cases=[(0.5, 2, 0.2), (0.8, 4, 0.1), (0.9, 3, 0.0), (0.0, 4, 0.25), (1.0, 4, 0.5), (0.7, 0, 0.3)],
    mistakes={
        lambda a, k, c: (1 + a * k) / (1 + k * c): (
            "You count each guess by itself. One is of use only if all those before it were accepted."
        ),
        lambda a, k, c: (_tokens(a, k) - 1) / (1 + k * c): (
            "You left out the target's own token. Every round gives one, even if no guess is accepted."
        ),
        lambda a, k, c: _tokens(a, k - 1) / (1 + k * c): (
            "The sum is one term short. If all the guesses are accepted, there are `guesses + 1` tokens."
        ),
        lambda a, k, c: max(
            1, expected_gain(a, k, c)
        ): "The gain can be below 1, when speculation is slower.",
        lambda a, k, c: _tokens(a, k): "That is the tokens of a round. Divide by what the round costs.",
        lambda a, k, c: _tokens(a, k) / (1 + c): "You pay for one guess. Each of them costs `cost`.",
        lambda a, k, c: (1 - a ** (k + 1)) / (1 - a) / (1 + k * c): (
            "The geometric series' formula divides by 0 when `acceptance` is 1. Add up the terms instead."
        ),
    },
)

EXERCISES = [LOOKUP, SPECULATE, ACCEPT_OR_RESAMPLE, EXPECTED_GAIN]
