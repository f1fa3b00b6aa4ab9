"""The method of lesson 13 finds every fault, and the solutions of lesson 14 make a real engine."""

from types import SimpleNamespace

import nbformat
import numpy as np
import pytest

import llamalab
from llamalab import exercises, measure
from llamalab.course.lessons.lesson13 import first_divergence, logits_agree, name_fault
from llamalab.course.lessons.lesson14 import EXERCISES, RUN_BLOCK
from tests.exercises.test_every_exercise import defined
from tests.support import DEFAULT, FAMILIES, distance, expected, refused, tiny, tiny_path
from tools.run_lessons import NOTEBOOKS

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


def examine(engine):
    """As the lesson does: a prefill, and then fixed tokens one at a time."""
    prompt, cache = engine.tokenizer.encode_chat(CHAT), engine.new_cache()
    return [{"ids": ids, **engine.trace(ids, cache=cache)} for ids in [prompt, [504]]]


@pytest.fixture(scope="module")
def healthy(default_model):
    ids = [*default_model.tokenizer.encode_chat(CHAT), 504]
    return {"ids": ids, **default_model.trace(ids)}


@pytest.fixture(scope="module")
def fast(default_model):
    return llamalab.load(backend="numba")


@pytest.mark.slow
def test_a_healthy_engine_shows_no_divergence(healthy, fast):
    assert measure.compare_traces(healthy, examine(fast)).first is None
    assert logits_agree(fast, fast, healthy["ids"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(exercises.FAULTS)))
def test_the_method_finds_the_fault(healthy, fast, seed):
    patient = exercises.patient(fast, seed)
    steps = examine(patient)
    comparison = measure.compare_traces(healthy, steps)
    assert patient.diagnose(name_fault(*comparison.first, len(healthy["ids"]) - 1))
    assert comparison.distances["logits"][: len(healthy["ids"])].max() > 1e-4  # the result really changed


def test_a_search_that_divides_by_the_suspect_is_refused():
    def swapped(healthy, suspect, tolerance):
        return first_divergence(suspect, healthy, tolerance)

    assert "the suspect's row" in str(exercises.check("first_divergence", swapped))


@pytest.mark.parametrize(
    ("verdict", "hint"),
    [
        (lambda a, b: np.mean(np.linalg.norm(b - a, axis=1) / np.linalg.norm(a, axis=1)) <= 1e-4, "average"),
        (lambda a, b: np.linalg.norm(b - a) / np.linalg.norm(a) <= 1e-4, "average"),
        (lambda a, b: np.allclose(a, b, rtol=1e-4), "each logit alone"),
    ],
)
def test_a_test_that_does_not_judge_row_by_row_is_refused(verdict, hint):
    def answer(reference, engine, ids):
        cache, feeds = engine.new_cache(), [ids[:-3], *([token] for token in ids[-3:])]
        return verdict(reference.logits(ids), np.concatenate([engine.logits(f, cache=cache) for f in feeds]))

    assert hint in str(exercises.check("logits_agree", answer))


def test_each_round_of_seeds_holds_every_kind_and_one_diagnosis_is_right():
    model, count = tiny("qwen3"), len(exercises.FAULTS)
    rounds = [
        [
            fault
            for seed in range(at, at + count)
            for fault in exercises.FAULTS
            if exercises.patient(model, seed).diagnose(fault)
        ]
        for at in (0, count)
    ]
    assert sorted(rounds[0]) == sorted(rounds[1]) == sorted(exercises.FAULTS) and rounds[0] != rounds[1]
    assert exercises.patient(model, "Zoë").reveal() == exercises.patient(model, "Zoë").reveal()
    assert len({repr(exercises.patient(model, seed)) for seed in range(count)}) == 1


@pytest.mark.parametrize("family", ["qwen3", "phi3-longrope-partial", "granite", *FAMILIES])
def test_faults_change_other_families_and_leave_the_model_alone(family):
    model, ids = tiny(family), list(range(3, 43))
    before = model.logits(ids)
    for seed in range(len(exercises.FAULTS)):
        patient = exercises.patient(model, seed)
        cache = patient.new_cache()
        logits = np.concatenate([patient.logits(step, cache=cache) for step in (ids[:-1], ids[-1:])])
        assert patient.diagnose("double BOS") or distance(logits, before) > 1e-5, patient.reveal()
    np.testing.assert_array_equal(model.logits(ids), before)


def test_the_theta_fault_is_a_model_loaded_with_that_theta():
    patient = exercises.patient(tiny(), fault="theta")
    theta = float(patient.reveal().message.split()[3].replace(",", ""))
    np.testing.assert_array_equal(patient.logits([5, 9, 2]), tiny(rope_theta=theta).logits([5, 9, 2]))


def test_refusals():
    model = tiny()
    for action, message in [
        (lambda: exercises.patient(3), "Expected a model"),
        (lambda: exercises.patient(model, -1), "seed must be a whole number"),
        (lambda: exercises.patient(model, fault="gremlins"), "fault must be one of double BOS, theta"),
        (lambda: exercises.patient(model, fault="theta").logits([]), "no token ids"),
    ]:
        with refused(message):
            action()


def test_a_diagnosis_is_a_verdict_however_it_is_spelt():
    patient = exercises.patient(tiny(), fault="position jump")
    assert all(map(patient.diagnose, ["Position jump", " position_jump ", "POSITION-JUMP"]))
    assert patient.diagnose("Double BOS").title == "✗ Not double BOS"
    for unknown in ("rope", "", None, 3):
        verdict = patient.diagnose(unknown)
        assert not verdict and "knows no fault" in verdict.title and "`head grouping`" in verdict.message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("~(errors <= tolerance)", "errors > tolerance", "gave `None`. It should be `('q', 1)`"),
        ("    return None", "        return None", "the first name only"),
        ("return None", "return False", "gave `False`. It should be `None`"),
    ],
)
def test_none_is_an_answer_and_not_a_missing_return(old, new, words):
    source = repr(exercises.solution("first_divergence"))
    verdict = exercises.check("first_divergence", defined(source.replace(old, new), "first_divergence"))
    assert not verdict and words in verdict.message and "missing" not in verdict.message


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("first_divergence", "wrong.any()", "np.flatnonzero(wrong).any()", "should be `('q', 0)`"),
        (
            "first_divergence",
            "np.linalg.norm(found - expected, axis=1)",
            "abs(found - expected).max(axis=1) * 2",
            "It should be",
        ),
        ("logits_agree", "np.all(errors <= 1e-4)", "max(errors) <= 1e-4", "Python's `max`"),
        ("logits_agree", "errors <=", "errors[1:] <=", "at the first token"),
        ("logits_agree", "errors <=", "errors[:-1] <=", "at the last token"),
        ("logits_agree", "ids[:-3], ids[-3:-2],", "ids[:-2],", "third token from the end"),
        ("logits_agree", "ids[:-3],", "*([token] for token in ids[:-3]),", "only decodes"),
        ("logits_agree", "axis=1", "np.inf, axis=1", "its largest number"),
        ("logits_agree", "axis=1", "1, axis=1", "the sum or mean"),
        ("logits_agree", "engine.new_cache", "reference.new_cache", "its own new_cache()"),
        ("name_fault", "token == 0", "token < 16", "the early tokens are right"),
        ("name_fault", "token < prompt_tokens", "token < 5", "begins at token `prompt_tokens`"),
        ("name_fault", '"damaged tensor")', '"damaged tensor" if "ffn" in step else None)', "any matrix"),
        ("remember", "    return", "    stored[end:] = 0\n    return", "Those slots are free"),
        (
            "speak",
            "ids, 0 ",
            "ids[-1:], len([step([t], i) for i, t in enumerate(ids[:-1])]) ",
            "a token at a time",
        ),
        ("speak", "ids, 0 ", "ids[-1:], len(step(ids[:-1], 0)) ", "Right on all"),
        ("remember", "len(new)", "new.size", "The cache is full"),
        ("run_block", "cache[1]", "cache[0]", "overwrote the keys"),
        ("run_block", "cache[0]", "cache[1]", "overwrote the keys"),
        (
            "run_block",
            "k, start), my.remember(cache[1], v, start",
            "k, 0), my.remember(cache[1], v, 0",
            "Give `my.remember` the `start`",
        ),
        ("run_block", 'see("k_rope", ', 'see("k", ', "not the lesson's `k`"),
        ("run_block", 'see("k", ', 'see("my own name", ', "Right on all"),
        ("run_model", '"output_norm", my.norm(x,', '"h", my.norm(see("output_norm", x),', "not the lesson's"),
        ("run_model", "x = my.run_block", "x += my.run_block", "not `x += `"),
        ("run_model", "blk.{i}.{name}", "{name}", "before each name"),
        ("run_model", "blk.{i}.", "blk.{i + 1}.", "blk.0.out was shown as 'blk.1.out'"),
        ("run_model", 'see(f"blk.{i}.{name}", value)', "value", "never reached `see`"),
        ("speak", "best in stop_ids", "best == min(stop_ids)", "goes on past"),
        ("speak", "best in stop_ids", "best == max(stop_ids)", "goes on past"),
        ("speak", "best in stop_ids", "reply and best in stop_ids", "It should be"),
    ],
)
def test_one_change_to_a_solution_is_judged(name, old, new, words):
    source = repr(exercises.solution(name))
    assert old in source
    assert words in exercises.check(name, defined(source.replace(old, new), name)).message


def test_a_search_that_only_calls_the_packages_is_refused():
    def answer(healthy, suspect, tolerance):
        return measure.compare_traces(healthy, suspect, tolerance=tolerance).first

    assert "Write the steps yourself" in str(exercises.check("first_divergence", answer))


def test_a_test_whose_reference_decodes_too_is_refused():
    def answer(reference, engine, ids):
        feeds = [ids[:-3], *([token] for token in ids[-3:])]
        a, b = (
            np.concatenate([each.logits(feed, cache=cache) for feed in feeds])
            for each, cache in [(reference, reference.new_cache()), (engine, engine.new_cache())]
        )
        return np.all(np.linalg.norm(b - a, axis=1) / np.linalg.norm(a, axis=1) <= 1e-4)

    assert "reference decodes too" in str(exercises.check("logits_agree", answer))


def test_the_lines_given_for_a_block_keep_what_they_compute():
    starter = RUN_BLOCK.starter.replace("    raise NotImplementedError\n", "")
    solution = repr(exercises.solution("run_block"))
    rest = solution[solution.index("    k = ") :]
    assert exercises.check("run_block", defined(starter + rest, "run_block"))


def test_first_divergence_finds_a_planted_edit():
    model, keep = tiny(), ["*.q", "*.mid", "*.out"]
    edits = {"blk.1.attn_out": lambda out: out * np.array([[1], [1], [1.1], [3]])}
    healthy, suspect = (model.trace([5, 9, 2, 7], keep=keep, edits=each) for each in (None, edits))
    assert first_divergence(healthy, suspect, 1e-4) == ("blk.1.mid", 2)


def lessons_engine(path):
    """What lesson 14's cells tagged `engine` define for this file, with the solutions as the answers."""
    names = {"np": np, "llamalab": llamalab, "path": path, "SimpleNamespace": SimpleNamespace}
    for cell in nbformat.read(NOTEBOOKS / "14-your-own-engine.ipynb", 4).cells:
        if "engine" in cell.metadata.get("tags", []):
            exec(cell.source, names)
    vars(names["my"]).update({exercise.name: exercise.solution for exercise in EXERCISES})
    return names


def test_the_lessons_engine_gives_transformers_reply(default_model):
    engine = lessons_engine(default_model.file.path)
    case = DEFAULT["greedy"][0]
    step = engine["new_engine"](engine["my"], engine["new_cache"]())
    assert engine["my"].speak(step, case["prompt_ids"], {0, 2}, 12) == case["reply_ids"][:12]


def test_the_lessons_engine_gives_transformers_logits_for_another_llama():
    ids, logits = expected("mistral")
    engine = lessons_engine(tiny_path("mistral"))
    step, ids = engine["new_engine"](engine["my"], engine["new_cache"]()), ids.tolist()
    assert distance(np.concatenate([step(ids[:-1], 0), step(ids[-1:], len(ids) - 1)]), logits) < 1e-4
