"""Lesson 25, Thinking longer: a majority vote, and pass@k."""

import math
from functools import partial

import numpy as np

from llamalab.course.exercise import Exercise
from llamalab.course.simulations import majority_vote


def _vote_slipped(slip: str, answers: list[int | None]) -> int | None:
    if slip == "None votes":
        return max(answers, key=answers.count, default=None)
    votes = [answer for answer in answers if answer is not None]
    if slip == "zero":
        votes = [vote for vote in votes if vote]
    if slip == "only zeros" and not any(votes):
        return None
    if not votes and slip != "no votes":
        return None

    if slip == "identity":
        return max(votes, key=lambda vote: sum(other is vote for other in votes))

    most = max(map(votes.count, votes))
    tied = [vote for vote in votes if votes.count(vote) == most]
    reached = [vote for at, vote in enumerate(votes) if votes[: at + 1].count(vote) == most]
    wrong_winners = {
        "smallest": min(tied),
        "largest": max(tied),
        "last": list(dict.fromkeys(tied))[-1],
        "latest vote": tied[-1],
        "first to reach": reached[0],
        "zero wins": tied[0] or None,
        "count": most,
        "over half": tied[0] if 2 * most > len(votes) else None,
    }
    return wrong_winners.get(slip, tied[0])


MAJORITY_VOTE = Exercise(
    solution=majority_vote,
    starter='''
def majority_vote(answers):
    """A list of whole numbers and Nones -> the commonest number, or None."""
    raise NotImplementedError
''',
    hints=[
        "First make a list of the answers that are not `None`. Test with `is not None`, since 0 is false.",
        "`votes.count(vote)` says how many times a vote occurs.",
        "`max(votes, key=votes.count)` gives the commonest, and the first of them in a tie.",
    ],
    cases=[
        ([61, 59, None, 59, 70],),
        ([80, 12, 12, 95, 12, 80],),
        ([None, None, None, 41, 8, 8],),
        ([4, 9, 9, 4, 2, 4],),  # the winner's votes are never neighbours
        ([1, 1, 1, 2, 3, 5, 6, 7, 9, 9, 9, 9],),  # the winner comes late
        ([7, 3, 3, 7],),  # ties, which no order but that of the list settles
        ([3, 7, 7, 3],),
        ([6, 2, 6, 2],),
        ([9, None, 50, 20, 80, 80, 20, 50],),
        ([40, 17, 63],),  # no two votes agree
        ([5, 0, 0],),
        ([0, 0, 5],),
        ([None, None, 5],),  # removing the Nones while looping over the list leaves one
        ([0, None, 0],),  # there are votes, although all of them are false
        ([12, int("300"), int("300")],),  # equal numbers that are not the same object
        ([15, 5, 15],),  # one answer's digits are part of another's
        ([42],),
        ([None, None],),
        ([],),
    ],
    mistakes={
        partial(_vote_slipped, slip): hint
        for slip, hint in {
            "None votes": "`None` won the vote. It means that a sample gave no answer, so leave it out.",
            "zero": "You drop the answer 0 along with `None`. Test with `is not None`.",
            "only zeros": "When every vote is 0, you find no votes. Test whether the list of votes is empty.",
            "no votes": "With no votes at all, there is nothing to take the maximum of. Return `None`.",
            "smallest": "In a tie you take the smallest number. Take the one that appears first. "
            "(A `set` or `np.unique` forgets the order of the list.)",
            "largest": "In a tie you take the largest number. Take the one that appears first.",
            "last": "In a tie you take the number that appears last. Take the one that appears first.",
            "latest vote": "In a tie you take the one with the latest vote. Take the one that appears first.",
            "zero wins": "When 0 wins, you return `None`. But 0 is an answer like any other.",
            "first to reach": "In a tie you take the first to collect its votes. Take the one whose first "
            "vote is earliest.",
            "identity": "Equal answers are counted apart. Compare numbers with `==`, not with `is`.",
            "count": "You return the number of votes. Return the answer that got them.",
            "over half": "The winner need not have over half the votes. The commonest answer wins.",
        }.items()
    },
)


def pass_at_k(samples: int, right: int, k: int) -> float:
    wrong = samples - right
    all_wrong = 1.0
    for drawn in range(k):  # each draw leaves one wrong sample fewer to draw from
        all_wrong *= max(wrong - drawn, 0) / (samples - drawn)
    return 1 - all_wrong


def _by_factorials(samples: int, right: int, k: int) -> float:
    """Right, except that it raises when there are fewer than k wrong samples."""
    wrong = samples - right
    return 1 - math.factorial(wrong) / math.factorial(wrong - k) / math.perm(samples, k)


def _by_integer_products(samples: int, right: int, k: int) -> float:
    """Right, until a product is too large for NumPy's integers."""
    drawn = np.arange(k)
    return float(1 - np.prod(samples - right - drawn) / np.prod(samples - drawn))


PASS_AT_K = Exercise(
    solution=pass_at_k,
    starter='''
def pass_at_k(samples, right, k):
    """Three counts -> the chance that k different samples include a right one."""
    raise NotImplementedError
''',
    hints=[
        "Work out the chance that all k are wrong, and subtract it from 1.",
        "The first is wrong with the chance `wrong / samples`, and the next `(wrong - 1) / (samples - 1)`.",
        "Multiply k such fractions. Or use `math.comb(wrong, k) / math.comb(samples, k)`.",
    ],
    cases=[
        (4, 1, 2),
        (8, 2, 3),
        (8, 3, 1),
        (8, 0, 4),
        (8, 8, 2),
        (8, 6, 4),
        (8, 5, 3),
        (8, 1, 8),
        (5, 0, 5),
        (20, 3, 7),
        (30, 3, 20),  # 30 * 29 * ... * 11 does not fit in 64 bits
        (200, 1, 180),  # 200 * 199 * ... * 21 does not fit in a float
    ],
    rtol=1e-9,
    mistakes={
        lambda n, c, k: 1 - (1 - c / n) ** k: (
            "You put each sample back after drawing it. The k samples are different ones, so each draw "
            "leaves one fewer."
        ),
        lambda n, c, k: (
            1 - pass_at_k(n, c, k)
        ): "That is the chance that all k are wrong. Subtract it from 1.",
        lambda n, c, k: 1 - (n - c) ** k / math.perm(n, k): (
            "Each wrong sample that is drawn leaves one wrong sample fewer, so the numerator falls too."
        ),
        lambda n, c, k: 1 - math.perm(n - c, k) / n**k: (
            "Each draw leaves one sample fewer to draw from, so the denominator falls too."
        ),
        lambda n, c, k: pass_at_k(n, c, k - 1): "You make one draw too few. Multiply k fractions.",
        lambda n, c, k: 1.0 if c >= k else pass_at_k(n, c, k): (
            "Even with k right samples, the draws can miss them all. Compare k with the number of wrong ones."
        ),
        _by_factorials: "With fewer than k wrong samples, one draw must be right. Return 1 in that case.",
        _by_integer_products: "A product has grown too large to store. Divide first, and then multiply.",
        lambda n, c, k: c / n: "That is pass@1. With k draws, there are more chances to get a right one.",
        lambda n, c, k: k * c / n: (
            "You add up the chances of the k draws. But two right samples together are only one success."
        ),
        lambda n, c, k: min(k * c / n, 1): (
            "You add up the draws' chances, up to 1. But two right samples together are only one success."
        ),
        lambda n, c, k: math.comb(c, k) / math.comb(n, k): (
            "That is the chance that all k are right. One right sample is enough."
        ),
        lambda n, c, k: pass_at_k(n, n - c, k): "You swapped the right samples and the wrong ones.",
        lambda n, c, k: float(c > 0): (
            "Your chance is always 0 or 1. Draw only k, not all the samples, and divide with `/`, not `//`."
        ),
        lambda n, c, k: 1.0 if k == n else pass_at_k(n, c, k): (
            "Drawing all the samples does not help if none of them is right."
        ),
        lambda n, c, k: 1.0 if n - c <= k else pass_at_k(n, c, k): (
            "With exactly k wrong samples, all k draws can still be wrong. Success is sure only with fewer."
        ),
    },
)

EXERCISES = [MAJORITY_VOTE, PASS_AT_K]
