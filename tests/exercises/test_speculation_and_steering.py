"""Lessons 18 and 19: the solutions against something independent, and right answers of other kinds."""

import itertools
import re

import numpy as np
import pytest
import regex

from llamalab import exercises
from llamalab.course.lessons.lesson18 import accept_or_resample, expected_gain
from llamalab.course.lessons.lesson19 import allowed_tokens, steering_vector
from llamalab.course.lessons.prompt_lookup import lookup
from llamalab.course.lessons.speculation_loop import speculate
from tests.exercises.test_every_exercise import defined
from tests.exercises.test_kernel_lessons import typed


def by_searching_text(ids, n, most):
    text = "".join(map(chr, ids))
    at = text.rfind(text[-n:], 0, len(text) - 1) if len(text) > n else -1
    return [] if at < 0 else [*map(ord, text[at + n : at + n + most])]


def test_lookup_finds_what_a_search_of_text_finds():
    for ids in itertools.product(range(3), repeat=6):
        assert all(lookup([*ids], n, 3) == by_searching_text(ids, n, 3) for n in (1, 2, 3))


def test_the_rule_gives_each_token_exactly_the_targets_probability():
    for target, draft in np.random.default_rng(0).dirichlet(np.full(6, 0.5), (20, 2)):
        total = np.zeros(6)
        for guess, drawn in enumerate(draft):
            chance, fallback = accept_or_resample(target, draft, guess)
            total += drawn * (chance * np.eye(6)[guess] + (1 - chance) * fallback)
        np.testing.assert_allclose(total, target, atol=1e-12)


def test_the_expected_gain_is_leviathans_formula():
    """Theorem 3.8 of "Fast Inference from Transformers via Speculative Decoding"."""
    for a, k, c in itertools.product((0.2, 0.6, 0.9), (1, 5), (0, 0.1)):
        assert expected_gain(a, k, c) == pytest.approx((1 - a ** (k + 1)) / ((1 - a) * (k * c + 1)))


def test_the_allowed_tokens_are_those_that_a_regular_expression_could_go_on_with():
    machine = [{"[": 1}, {"1": 2}, {"0": 2, "1": 2, "]": 3}, {}]
    pieces = ["".join(each) for n in (1, 2, 3) for each in itertools.product("[]01x", repeat=n)]
    for state, text in enumerate(["", "[", "[10", "[1]"]):
        wanted = [bool(regex.fullmatch(r"\[1[01]*\]", text + piece, partial=True)) for piece in pieces]
        ended = bool(re.fullmatch(r"\[1[01]*\]", text))
        assert allowed_tokens(machine, state, [*pieces, "1"], len(pieces)).tolist() == [*wanted, ended]


def test_the_steering_vector_recovers_a_planted_direction():
    random, planted = np.random.default_rng(0), np.array([3.0, 0, -1, 2])
    negative = [random.normal(size=(tokens, 4)) for tokens in (2, 5, 3)]
    positive = [np.vstack([np.full(4, 1e4), states[-1] + planted]) for states in negative]
    np.testing.assert_allclose(steering_vector(positive, negative), planted, atol=1e-12)


def returning_early(target, draft, guess):
    if np.allclose(target, draft):
        return 1, target
    missing = (target - np.minimum(target, draft)).astype(np.float32)
    return [min(target[guess] / draft[guess], 1), missing / missing.sum()]


def by_joining_digits(ids, n, most):
    ending = "".join(map(str, ids[-n:]))
    for start in reversed(range(len(ids) - n)):
        if "".join(map(str, ids[start : start + n])) == ending:
            return ids[start + n : start + n + most]
    return []


def by_searching_numerals(ids, n, most):
    text = " ".join(map(str, ids[:-1]))
    at = text.rfind(" ".join(map(str, ids[-n:])))
    return [] if at < 0 else ids[text[:at].count(" ") + n :][:most]


def with_negative_indices(ids, n, most):
    for end in range(len(ids) - 1, 0, -1):
        if [ids[index] for index in range(end - n, end)] == ids[-n:]:
            return ids[end : end + most]
    return []


def jumping_past_each_match(ids, n, most):
    start, guesses = 0, []
    while start < len(ids) - n:
        if ids[start : start + n] == ids[-n:]:
            start += n
            guesses = ids[start : start + most]
        else:
            start += 1
    return guesses


def finding_eos_by_its_text(machine, state, pieces, eos):
    return allowed_tokens(machine, state, pieces, pieces.index(pieces[eos]))


def with_a_dead_state(machine, state, pieces, eos):
    ends = [state] * len(pieces)
    for token, piece in enumerate(pieces):
        for character in piece:
            ends[token] = [*machine, {}][ends[token]].get(character, -1)
    return [state + 1 == len(machine) if token == eos else end >= 0 for token, end in enumerate(ends)]


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("lookup", by_searching_text),
        ("accept_or_resample", returning_early),
        (
            "accept_or_resample",
            lambda t, d, g: (min(1, t[g] / d[g]), (m := (t - d).clip(0) + 1e-12 * t) / m.sum()),
        ),
        ("expected_gain", lambda a, k, c: (k + 1 if a == 1 else (1 - a ** (k + 1)) / (1 - a)) / (1 + k * c)),
        ("allowed_tokens", with_a_dead_state),
        (
            "steering_vector",
            lambda p, n: np.float32(sum(x[-1] / len(p) for x in p) - sum(x[-1] / len(n) for x in n)),
        ),
    ],
)
def test_another_right_answer_passes(name, answer):
    assert exercises.check(name, answer)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("lookup", lambda ids, n, most: []),
        ("lookup", lambda ids, n, most: [] if len(ids) < 2 * n else lookup(ids, n, most)),
        ("lookup", lambda ids, n, most: [] if len(ids) < most else lookup(ids, n, most)),
        ("lookup", lambda ids, n, most: [] if len(ids) < 2 * n - 1 else lookup(ids, n, most)),
        ("lookup", by_joining_digits),
        ("lookup", by_searching_numerals),
        ("lookup", with_negative_indices),
        ("lookup", jumping_past_each_match),
        ("lookup", lambda ids, n, most: lookup(ids[-100:], n, most)),
        ("lookup", lambda ids, n, most: lookup(ids[-256:], n, most)),
        ("lookup", lambda ids, n, most: lookup(ids, n, max(most, 1))),
        ("lookup", lambda ids, n, most: lookup(ids, n, min(most, 16))),
        ("lookup", lambda ids, n, most: lookup(ids, min(n, 3), most)),
        ("lookup", lambda ids, n, most: lookup(ids, min(n, 8), most)),
        ("lookup", lambda ids, n, most: [token for token in lookup(ids, n, most) if token]),
        ("lookup", lambda ids, n, most: list(dict.fromkeys(lookup(ids, n, most)))),
        ("lookup", lambda ids, n, most: lookup([token % 2**15 for token in ids], n, most)),
        (
            "accept_or_resample",
            lambda target, draft, guess: (0, target),
        ),  # the right distribution, and no gain
        ("accept_or_resample", lambda target, draft, guess: (1, target)),
        ("accept_or_resample", lambda target, draft, guess: guess),
        ("expected_gain", lambda a, k, c: expected_gain(1 if a > 0.99 else a, k, c)),
        ("allowed_tokens", lambda machine, state, pieces, eos: [piece in machine[state] for piece in pieces]),
        (
            "allowed_tokens",
            lambda machine, state, pieces, eos: allowed_tokens(machine, state, [p[:4] for p in pieces], eos),
        ),
        ("allowed_tokens", finding_eos_by_its_text),
        ("steering_vector", lambda positive, negative: positive[0][-1] - negative[0][-1]),
    ],
)
def test_an_answer_that_dodges_the_point_fails(name, answer):
    assert exercises.check(name, answer).status == "failed"


WITH_GET = """
def f(machine, state, pieces, eos):
    allowed = []
    for token, piece in enumerate(pieces):
        at = state
        for character in piece:
            at = machine[at].get(character)
            if at is None:
                break
        allowed.append(state == len(machine) - 1 if token == eos else at is not None)
    return allowed
"""


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("in piece:", "in piece.strip():", "A space is a character"),
        ("in piece:", "in piece.lower():", "It should be"),
        ("token == eos", "eos and token == eos", "EOS like any other text"),
        ("token == eos", "piece == pieces[eos]", "It should be"),
        ("if at is None", "if not at", "stops at state 0"),
        ("at is not None", "bool(at)", "may end in state 0"),
        ("if at is None:", "if at in (None, len(machine) - 1):", "stops at the last state"),
        ("if at is None:", "if at is None or not machine[at]:", "stops at the last state"),
        ("at is not None", "at is not None and not piece.startswith('<')", "It should be"),
        ("len(machine) - 1", "3", "The last state is"),
        ("state == len(machine) - 1", "machine[state] == machine[-1]", "EOS is allowed too early"),
        ("token == eos", "piece == '<end>'", "Find it by its id"),
        ("token == eos", "token == len(pieces) - 1", "not always the last token"),
        ("return allowed", "return [not each for each in allowed]", "the wrong way round"),
    ],
)
def test_a_slip_in_the_allowed_tokens_fails(old, new, words):
    assert exercises.check("allowed_tokens", typed(WITH_GET))
    verdict = exercises.check("allowed_tokens", typed(WITH_GET.replace(old, new)))
    assert verdict.status == "failed" and words in verdict.message


@pytest.mark.parametrize(("kind", "start"), [(int, "[1, 1, 1, 0,"), (float, "[1.0, 1.0, 1.0, 0.0,")])
def test_a_mask_of_numbers_is_not_reported_as_a_string(kind, start):
    verdict = exercises.check("allowed_tokens", lambda *case: allowed_tokens(*case).astype(kind))
    assert "dtype=bool" in verdict.message
    assert f"your function gave values that are not booleans: `{start}" in verdict.message


def test_finding_a_tokens_id_by_its_text_fails():
    def answer(machine, state, pieces, eos):
        allowed = np.zeros(len(pieces), dtype=bool)
        for piece in pieces:
            allowed[pieces.index(piece)] = allowed_tokens(machine, state, [piece, "<end>"], 1)[0]
        allowed[eos] = state == len(machine) - 1
        return allowed

    assert exercises.check("allowed_tokens", answer).status == "failed"


def test_a_loop_that_moves_start_past_every_new_token_is_told_so():
    source = repr(exercises.solution("speculate"))
    source = source.replace("unread = [reply[-1]]", "start += len(unread) + len(new)")
    source = source.replace("start = len(ids) + len(reply) - 1", "unread = [reply[-1]]")
    assert "not in the cache yet" in exercises.check("speculate", defined(source, "speculate")).message


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("speculate", "draft(ids + reply)", "draft(ids + reply)[:4]", "'needless passes': True"),
        ("speculate", "draft(ids + reply)", "draft(ids + reply)[:8]", "'needless passes': True"),
        ("speculate", "draft(ids + reply)", "draft(ids + reply) if not reply or guesses else []", "passes"),
        ("speculate", "draft(ids + reply)", "draft(ids + reply)[: len(guesses) if reply else 99]", "passes"),
        ("speculate", "token in stop_ids", "token in stop_ids and len(reply) < 8", "stop_ids"),
        ("speculate", "token in stop_ids", "token in (stop_ids or {0})", "It should be"),
        ("speculate", "token in stop_ids", "token in sorted(stop_ids)[:2]", "stop_ids"),
        ("speculate", "token in stop_ids", "token in stop_ids and reply", "stop_ids"),
        ("speculate", "token in stop_ids", "token in stop_ids and token", "stop_ids"),
        ("speculate", "len(reply) < max_tokens", "len(reply) < min(max_tokens, 32)", "It should be"),
        ("speculate", "draft(ids + reply)", "draft(ids + reply)[: len(ids)]", "passes"),
        ("speculate", "[reply[-1]]", "verify(logits[len(unread) - 1 :], guesses)[-1:]", "called twice"),
        ("speculate", "< max_tokens:", "< max_tokens and unread[-1] not in stop_ids:", "in the prompt"),
        ("speculate", " or len(reply) == max_tokens", "", "The last round can take the reply past"),
        (
            "speculate",
            "for token in new:",
            "if len(reply + new) > max_tokens: break\n        for token in new:",
            "You drop the whole last round",
        ),
        ("speculate", "token in stop_ids", "stop_ids & {*ids, token}", "in the prompt"),
        ("speculate", "unread + guesses", "unread + draft(ids + reply)", "draft was called twice"),
        (
            "speculate",
            "logits = step",
            "if guesses and guesses[0] in stop_ids: break\n        logits = step",
            "You stop at a guess",
        ),
        (
            "lookup",
            "ids[end - n : end] == ids[-n:]",
            "ids[end - n : end][-2:] == ids[-n:][-2:]",
            "does not match",
        ),
        (
            "lookup",
            "ids[end - n : end] == ids[-n:]",
            "all(a is b for a, b in zip(ids[end - n : end], ids[-n:]))",
            "not with `is`",
        ),
        ("accept_or_resample", "not missing.any()", "missing.sum() < 1e-3", "It should be"),
        ("accept_or_resample", "/ draft[guess]", "/ (draft[guess] + 1e-9)", "It should be"),
        ("accept_or_resample", "/ draft[guess]", "/ max(draft[guess], 1e-8)", "It should be"),
        ("accept_or_resample", "not missing.any()", "chance == 0 or not missing.any()", "the target itself"),
        ("expected_gain", "guesses * cost", "guesses * min(cost, 1)", "It should be"),
    ],
)
def test_a_slip_in_speculation_fails(name, old, new, words):
    source = repr(exercises.solution(name)).replace(old, new)
    verdict = exercises.check(name, defined(source, name))
    assert verdict.status == "failed" and words in verdict.message


def test_a_loop_that_always_runs_one_round_fails():
    def answer(step, ids, draft, verify, stop_ids, max_tokens):
        return speculate(step, ids, draft, verify, stop_ids, max(max_tokens, 1))

    assert exercises.check("speculate", answer).status == "failed"


def test_a_loop_may_leave_out_the_guesses_from_a_stop_token_on():
    def answer(step, ids, draft, verify, stop_ids, max_tokens):
        def shorter_draft(text):
            return list(itertools.takewhile(lambda guess: guess not in stop_ids, draft(text)))

        return speculate(step, ids, shorter_draft, verify, stop_ids, max_tokens)

    assert exercises.check("speculate", answer)


def test_a_loop_may_name_the_arguments_of_step():
    source = repr(exercises.solution("speculate"))
    source = source.replace("step(unread + guesses, start)", "step(ids=unread + guesses, start=start)")
    assert "ids=" in source and exercises.check("speculate", defined(source, "speculate"))


def test_a_lookup_that_always_compares_two_ids_is_not_told_that_it_returns_the_match():
    def answer(ids, n, most):
        for start in reversed(range(len(ids) - n)):
            if ids[start : start + 2] == ids[-2:]:
                return ids[start + n : start + n + most]
        return []

    message = exercises.check("lookup", answer).message
    assert "It should be" in message
    assert "the match itself" not in message


def test_a_lookup_that_tries_fewer_ids_is_told_so():
    def answer(ids, n, most):
        for length in range(n, 0, -1):
            if guesses := lookup(ids, length, most):
                return guesses
        return []

    assert "Do not try fewer ids" in exercises.check("lookup", answer).message


def test_a_lookup_that_wants_all_its_guesses_is_told_so():
    def answer(ids, n, most):
        ends = [end for end in range(n, len(ids) - most + 1) if ids[end - n : end] == ids[-n:]]
        return ids[ends[-1] :][:most] if ends else []

    assert "fewer than `most`" in exercises.check("lookup", answer).message
