"""What a learner sees, and that the solutions of lessons 01 and 04 are right."""

from dataclasses import replace

import numpy as np
import pytest

from llamalab import exercises
from llamalab.backends.sampling import Sampler
from llamalab.course.lessons import lesson01, lesson04, lesson16, lesson22, lesson24
from llamalab.exercises.checker.judging import judge
from tests.support import distance, expected, refused, tiny


def in_place(logits):
    logits -= logits.max(axis=-1, keepdims=True)
    return lesson01.softmax(logits)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda x: None, "Is a `return` missing"),
        (lambda x: x.nope, "raised `AttributeError"),
        (lambda x: x[:1], "the shape `(1,)`, and it should be `(3,)`"),
        (lambda x: "<b>", "gave `'<b>'`"),
        (in_place, "changed its argument"),
    ],
)
def test_an_unusual_mistake_gets_the_evidence(answer, message):
    verdict = exercises.check("softmax", answer)
    assert not verdict and message in verdict.message and "<b>&#x27;" not in verdict._repr_html_()
    assert exercises.results()["softmax"] == "failed"


def test_a_checks_own_objection_is_not_blamed_on_the_answer():
    message = exercises.check("ring_all_reduce", lambda *_: []).message
    assert "was refused: It must be a generator." in message and "raised" not in message


def test_no_answer_passes_where_the_solution_cannot_run():
    def observe(function, *arguments):
        raise OSError("a library is missing")

    exercise = replace(lesson01.GREEDY, observe=observe)
    status, message = judge(exercise, lambda *_: None)
    assert status == "failed" and "a library is missing" in message


def test_working_prefers_the_learners_function(capsys):
    def mine(x):
        return np.exp(x - np.logaddexp.reduce(x.astype(float), axis=-1, keepdims=True))

    assert exercises.working("softmax", mine) is mine and exercises.results()["softmax"] == "passed"
    assert exercises.working("softmax", np.exp) is lesson01.softmax
    assert "your softmax" in capsys.readouterr().out


def test_hints_come_one_at_a_time():
    notes = [exercises.hint("greedy").message for _ in range(4)]
    assert [sum(hint in note for hint in lesson01.GREEDY.hints) for note in notes] == [1, 2, 3, 3]


def test_bad_calls():
    with refused("no exercise 'sofmax'.*softmax"):
        exercises.hint("sofmax")
    with refused("function itself"):
        exercises.check("softmax", np.ones(3))


def test_an_endless_loop_is_reported():
    def endless(model, ids, max_tokens):
        while True:
            model.logits(ids)

    assert "never to end" in exercises.check("greedy", endless).message


def test_lesson_01_solutions_run_a_model():
    model, (ids, logits) = tiny(), expected()
    assert distance(model.with_ops(softmax=lesson01.softmax).logits(ids), logits) < 1e-3
    prompt = ids[:5].tolist()
    assert lesson01.greedy(model, prompt, 8) == model.generate(prompt, temperature=0, max_tokens=8).ids


@pytest.mark.parametrize("p", [0.05, 0.5, 0.95])
def test_lesson_04_filters_agree_with_the_sampler(p):
    logits = 3 * np.random.default_rng(1).standard_normal(500).astype(np.float32)
    for ours, sampler in [(lesson04.top_p, Sampler(top_p=p)), (lesson04.min_p, Sampler(min_p=p))]:
        odds = sampler.odds(logits)
        np.testing.assert_allclose(ours(lesson01.softmax(logits), p), odds / odds.sum(), rtol=1e-5)


def test_stop_at_agrees_with_split():
    random = np.random.default_rng(0)
    for _ in range(200):
        pieces = ["".join(random.choice(list("ab"), random.integers(4))) for _ in range(5)]
        assert "".join(lesson04.stop_at(pieces, "aab")) == "".join(pieces).split("aab")[0]


def test_a_difference_inside_a_long_dict_is_located():
    def answer(w, devices):
        shards = lesson24.split_mlp(w, devices)
        shards[1]["ffn_down"] = -shards[1]["ffn_down"]
        return shards

    assert "first differ at `['matrices'][1][2][0][0]`" in exercises.check("split_mlp", answer).message


def test_a_difference_that_printing_would_round_away_is_located():
    def answer(*arguments):
        return lesson22.gptq_step(*arguments).astype(np.float16)

    assert "first differ at `[0][2]`: `1.2001953125`" in exercises.check("gptq_step", answer).message


def test_a_refusal_gives_the_shapes_of_large_arguments():
    verdict = exercises.check("tiled_attention", lambda q, k, v, tile: lesson16.tiled_attention(q, k, v, 512))
    assert "It was given `q=<an array of the shape (2048, 2)>, " in verdict.message


def test_a_failure_names_the_arguments():
    verdict = exercises.check("aligned", lambda offset, alignment: 1)
    assert verdict.message == "Given `offset=100, alignment=32`, your function gave `1`. It should be `128`."
    assert "Given `running_max=1.0, " in exercises.check("online_softmax", lambda *_: (0, 0)).message


def test_a_block_is_shown_in_hexadecimal():
    assert "7e b5 00" in exercises.check("decode_mxfp4", lambda block: np.zeros(32)).message


def test_a_wrong_helper_is_named_until_it_is_mended():
    cell = {"softmax": lambda x: x}
    exec("def route(scores, k): return softmax(scores)", cell)
    assert not exercises.check("softmax", cell["softmax"])
    assert exercises.check("route", cell["route"]).message.startswith("It calls your `softmax`")
    cell["softmax"] = lesson01.softmax
    assert exercises.check("route", cell["route"]).message.startswith("Every expert has a share")
