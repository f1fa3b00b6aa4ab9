"""Lesson 25: the solutions against something independent, and answers of other kinds."""

import itertools
import math
import statistics
from collections import Counter

import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons.lesson25 import majority_vote, pass_at_k


def votes(answers):
    return [answer for answer in answers if answer is not None]


def by_counter(answers):
    return Counter(votes(answers)).most_common(1)[0][0] if votes(answers) else None


def test_the_vote_is_the_standard_librarys_mode():
    for answers in itertools.product([None, 0, 5, 2], repeat=5):
        assert majority_vote([*answers]) == (statistics.mode(votes(answers)) if votes(answers) else None)


def test_pass_at_k_is_the_share_of_all_the_subsets_that_hold_a_right_sample():
    for right, k in itertools.product(range(8), range(1, 8)):
        subsets = itertools.combinations([True] * right + [False] * (7 - right), k)
        assert pass_at_k(7, right, k) == pytest.approx(np.mean([any(subset) for subset in subsets]))


def longest_run(answers):
    runs = [list(run) for _, run in itertools.groupby(votes(answers))]
    return max(runs, key=len, default=[None])[0]


def first_repeat(answers):
    given = votes(answers)
    return next((vote for vote in given if given.count(vote) > 1), given[0] if given else None)


def none_unless_two_agree(answers):
    given = votes(answers)
    return None if len(set(given)) == len(given) > 1 else by_counter(answers)


def by_bincount(answers):
    given = votes(answers)
    return max(given, key=lambda vote: np.bincount(given)[vote], default=None)


def by_identity(answers):
    given = votes(answers)
    return max(given, key=lambda vote: len([other for other in given if other is vote]), default=None)


def by_counting_text(answers):
    return max(votes(answers), key=lambda vote: str(answers).count(str(vote)), default=None)


def by_simulation(samples, right, k):
    return np.mean(np.random.default_rng(0).hypergeometric(right, samples - right, k, 10_000) > 0)


@pytest.mark.parametrize(
    ("name", "answer", "passes"),
    [
        ("majority_vote", by_counter, True),
        ("majority_vote", by_bincount, True),
        ("majority_vote", lambda answers: np.int64(by_counter(answers)) if votes(answers) else None, True),
        ("pass_at_k", lambda n, c, k: 1 - math.comb(n - c, k) / math.comb(n, k), True),
        ("pass_at_k", lambda n, c, k: 1 - np.prod(1 - k / np.arange(n - c + 1, n + 1)), True),
        ("majority_vote", lambda answers: max(set(votes(answers)), key=answers.count, default=None), False),
        ("majority_vote", lambda answers: by_counter(answers[::-1]), False),
        ("majority_vote", lambda answers: by_counter(answers[:8]), False),
        ("majority_vote", lambda answers: by_counter(answers) if any(answers) else None, False),
        ("majority_vote", by_identity, False),
        ("majority_vote", by_counting_text, False),
        ("majority_vote", longest_run, False),
        ("majority_vote", first_repeat, False),
        ("majority_vote", none_unless_two_agree, False),
        ("pass_at_k", by_simulation, False),
        ("pass_at_k", lambda n, c, k: round(pass_at_k(n, c, k), 6), False),
        ("pass_at_k", lambda n, c, k: 1 - float(math.perm(n - c, k)) / float(math.perm(n, k)), False),
        ("pass_at_k", lambda n, c, k: pass_at_k(8, c, k), False),
        ("pass_at_k", lambda n, c, k: 1 if k == n else pass_at_k(n, c, k), False),
    ],
)
def test_other_right_answers_pass_and_near_misses_do_not(name, answer, passes):
    assert bool(exercises.check(name, answer)) == passes


def test_a_wrong_none_is_not_blamed_on_a_missing_return():
    message = str(exercises.check("majority_vote", lambda answers: by_counter(answers) or None))
    assert "gave `None`. It should be `0`" in message


@pytest.mark.parametrize("answer", [longest_run, lambda answers: statistics.median_low(votes(answers))])
def test_an_answer_that_does_not_count_votes_is_not_told_about_ties(answer):
    assert "In a tie" not in str(exercises.check("majority_vote", answer))


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (lambda n, c, k: 1 - math.prod((n - c - i) / (n - i) for i in range(k - 1)), "one draw too few"),
        (lambda n, c, k: 1 - math.prod((n - c) / (n - i) for i in range(k)), "numerator falls"),
        (lambda n, c, k: 1 if c >= k else 1 - math.comb(n - c, k) / math.comb(n, k), "miss them all"),
        (lambda n, c, k: float(c > 0), "all the samples"),
        (lambda n, c, k: 1 - math.comb(n - c, k) // math.comb(n, k), "divide with"),
        (lambda n, c, k: 1 - np.prod(range(n - c, n - c - k, -1)) / np.prod(range(n, n - k, -1)), "large"),
    ],
)
def test_mistakes_that_agree_on_one_case_each_get_their_own_advice(answer, advice):
    assert advice in str(exercises.check("pass_at_k", answer))


def test_a_vote_that_forgets_a_leading_zero_is_refused():
    def answer(answers):
        best = None
        for vote in answers:
            if vote is not None and (not best or answers.count(vote) > answers.count(best)):
                best = vote
        return best

    assert not exercises.check("majority_vote", answer)


def test_a_vote_that_removes_from_the_list_that_it_loops_over_is_refused():
    def answer(answers):
        votes = list(answers)
        for vote in votes:
            if vote is None:
                votes.remove(vote)
        return max(votes, key=votes.count, default=None)

    assert not exercises.check("majority_vote", answer)
