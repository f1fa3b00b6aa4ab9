"""A teacher's own exercises: written, handed out, done and marked."""

import base64
import json
import operator
import pickle
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest

from llamalab import exercises
from llamalab.exercises.checker import catalog
from llamalab.exercises.checker.judging import judge
from llamalab.exercises.homework import handout, reading
from tests.cli.test_grade import checked, main, notebook, rows
from tests.support import DATA, ROOT, python, refused
from tools.run_lessons import outputs, run

WEEK1 = ROOT / "examples/week1.py"
WEEK2 = re.findall(r"```python\n(.*?)```", (ROOT / "docs/teaching.md").read_text("utf-8"), re.DOTALL)[-1]
ENTROPY = "def entropy(p): return -sum(x * np.log2(x) for x in p if x)"
DOUBLE = """
import numpy as np
from llamalab.exercises import Exercise
def double(x):
    return x * 2
{before}
fields = dict(solution=double, starter="def double(x): raise NotImplementedError", cases=[(1,), (3,)])
DOUBLE = Exercise(**fields | dict({fields}))
{after}
"""
# A learner's answers to the worked homework, unlike its solutions.
ANSWERS = {
    "softmax": "def softmax(x): return np.exp(x - np.logaddexp.reduce(x.astype(float), -1, keepdims=True))",
    "repetition_penalty": """
def repetition_penalty(logits, ids, penalty):
    logits = logits.copy()
    for token in set(ids):
        logits[token] *= penalty if logits[token] < 0 else 1 / penalty
    return logits
""",
    "banned_tokens": """
def banned_tokens(ids, n):
    grams = [ids[i : i + n] for i in range(len(ids) - n + 1)]
    return [token for token in set(ids) if [*ids, token][-n:] in grams]
""",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder_with_nothing_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalog, "loaded", {})


def double(fields="", before="", after=""):
    return DOUBLE.format(fields=fields, before=before, after=after)


def hand_out(source, *options):
    Path("hw.py").write_bytes(source if isinstance(source, bytes) else source.encode())
    return main(["handout", "hw.py", *options])


def answer(source):
    namespace = {"np": np}
    exec(source, namespace)
    return namespace[re.search(r"def (\w+)", source)[1]]


def test_a_learner_gets_checks_and_hints_and_no_solution():
    assert hand_out(WEEK2) == 0
    Path("hw.py").unlink()
    assert "entropy" in exercises.load("handout/hw.checks").message
    assert exercises.check("entropy", answer(ENTROPY))
    nats = answer(ENTROPY.replace("log2", "log"))
    assert exercises.check("entropy", nats).message == (
        "Those are nats. Use `np.log2`.\nGiven `[0.5, 0.5]`, your function gave `0.6931471805599453`. "
        "It should be `1.0`."
    )
    hints = [exercises.hint("entropy").message for _ in range(2)][-1]
    assert "leaves out the zeros" in hints and "solution" not in hints
    assert exercises.working("entropy", nats) is nats
    with refused("comes with no solution"):
        exercises.solution("entropy")


def test_nothing_secret_is_in_the_files():
    source = '''"""SECRET notes."""
from llamalab.exercises import Exercise
ENDING, OTHER = "!", None
def shout(text):
    return (text + "SECRET"[:0]).upper()
def slip(text):
    return text + "SECRET"[:0]
def watch(function, text):  # a SECRET comment
    shout = function(text)  # a local name, and not the solution
    return shout + ENDING
SHOUT = Exercise(
    solution=shout, starter="def shout(text): pass", cases=[("visible",)], hidden_cases=[("SECRET",)],
    observe=watch, mistakes={slip: "Louder."},
)'''
    assert hand_out(source) == 0
    checks, sheet = (path.read_bytes() for path in sorted(Path("handout").iterdir()))
    recording = base64.b64decode(json.loads(checks)["exercises"][0]["recording"])
    assert b"VISIBLE!" in recording and b"def watch" in checks
    assert b"SECRET" not in checks + sheet + recording and b"upper" not in checks + sheet + recording


TOY = """
from __future__ import annotations
import functools
from dataclasses import dataclass
from fractions import Fraction
from llamalab.exercises import Exercise

@dataclass
class Toy:
    step: Fraction
    def next(self, x): return x + self.step

@functools.cache
def square(x): return x * x

def walk(toy, change, x):
    for _ in range(2):
        yield change(x := toy.next(x))

WALK = Exercise(
    solution=walk, starter="def walk(toy, change, x): raise NotImplementedError",
    cases=[(Toy(Fraction(1, 2)), square, 0), (Toy(Fraction(2)), abs, -9)],
    observe=lambda function, *arguments: list(function(*arguments)),
    mistakes={lambda toy, change, x: toy(x): "A toy has a method."},
)
"""


@pytest.mark.slow
def test_the_teachers_classes_and_functions_work_on_a_machine_without_the_file():
    assert hand_out(TOY) == 0
    Path("hw.py").unlink()
    code = """
from llamalab import exercises
exercises.load("hw.checks")
print(exercises.check("walk", lambda toy, f, x: [f(toy.next(x)), f(toy.next(toy.next(x)))]).status)
print(exercises.check("walk", lambda toy, f, x: [toy(1)]).message)
"""
    result = python("-c", code, cwd="handout", env={"PYTHONPATH": str(ROOT)})
    assert result.stdout.startswith("passed\nA toy has a method.\nGiven `toy=Toy(step=Fraction(1, 2))"), (
        result
    )


def test_an_answer_cannot_spoil_the_cases_for_the_next():
    assert hand_out(double("cases=[(np.ones(2),)]")) == 0
    for file in ("hw.py", "handout/hw.checks"):
        exercises.load(file)
        assert "changed its argument" in exercises.check("double", lambda x: np.add(x, x, out=x)).message
        assert exercises.check("double", lambda x: x + x)


@pytest.mark.parametrize(("changed", "status"), [(True, "passed"), (False, "failed")])
def test_format_1_says_only_whether_some_list_or_array_changed(changed, status):
    recording = pickle.dumps((operator.call, [([1], {"a": 1})], [(1, None, changed)], []))
    entry = dict(name="old", starter="", hints=[], observed="gave", rtol=0, atol=0)
    entry["recording"] = base64.b64encode(recording).decode()
    Path("hw.checks").write_text(json.dumps({"format": 1, "helpers": "", "exercises": [entry]}))
    exercises.load("hw.checks")
    assert exercises.check("old", lambda numbers, table: numbers.pop()).status == status
    assert bool(exercises.check("old", lambda numbers, table: table.pop("a"))) is not changed


def test_a_teachers_exercise_comes_before_the_courses_of_that_name():
    assert hand_out(double().replace("double", "softmax")) == 0
    exercises.load("handout/hw.checks")
    assert exercises.check("softmax", lambda x: x + x)


FAULTY = {
    r"hw.py: SyntaxError.*line 1": "def",
    r"hw.py, line 6: ZeroDivisionError": double(before="1 / 0"),
    r"line 6: SystemExit": double(before="raise SystemExit"),
    "has no exercises": "x = 1",
    "line 8: solution must be a function made with `def`": double("solution=lambda x: x"),
    "line 8: hints must be a list": double("hints='One hint.'"),
    "line 8: cases must be a list, or a function": double("cases=((x,) for x in (1, 2))"),
    "line 8: mistakes must be a dict": double("mistakes={'A hint.': abs}"),
    "line 8: TypeError.*'hidden'": double("hidden=[]"),
    "'double': It has no cases": double("cases=[]"),
    "'double': A case is a tuple": double("hidden_cases=[np.ones(2)]"),
    "On hidden case 2, the solution raises TypeError": double("hidden_cases=[(1,), (None,)]"),
    "Seed anything random": double("cases=lambda: [(np.random.rand(),)]"),
    "as a generator cannot": double(before="def double(x): yield x"),
    "returns nothing": double(before="def double(x): pass"),
    "starter must run": double("starter='def double(x: Array): pass'"),
    "must define a function called double": double("starter='def twice(x): pass'"),
    "already passes": double("starter='def double(x): return x + x'"),
    "no exercise 'sofmax'": double(after="EXERCISES = ['sofmax']"),
    "EXERCISES holds <function": double(after="EXERCISES = [double]"),
    "2 exercises are called 'double'": double(after="AGAIN = Exercise(**fields)"),
    "use double, which learners must not get": double("observe=lambda f, x: f(x) - double(x)"),
    "use H, which": double("hidden_cases=H, observe=see", "H = [(7,)]\ndef see(f, x): return f(x), len(H)"),
    "cannot be handed out": double("observe=adding(1)", "def adding(n): return lambda f, x: f(x) + n"),
    "fails its own recorded checks": double("observe=lambda f, x: f(x) + K[0]", "K = [0]\nK[0] = 1"),
    "cannot be saved": double("mistakes={lambda x: (y for y in [x]): 'Not lazily.'}"),
    "INTRODUCTION must be text": double(after="INTRODUCTION = 3"),
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_faulty_file_is_refused_with_the_cause_and_nothing_is_written(message, capsys):
    assert hand_out(FAULTY[message]) == 1
    assert re.search(message, capsys.readouterr().err) and not Path("handout").exists()


def test_a_mistake_that_no_visible_case_shows_gets_a_warning():
    with pytest.warns(match="nobody gets its hint: Mind the sign"):
        Path("hw.py").write_text(double("mistakes={lambda x: abs(2 * x): 'Mind the sign.'}"))
        handout.record(reading.read("hw.py"))


def test_files_as_windows_saves_them_give_the_same_checks():
    source = double("hints=['Zähle × 2.'], observe=lambda f, x: [f(x)]")
    assert hand_out(source) == hand_out(source.replace("\n", "\r\n").encode("utf-8-sig"), "-o", "other") == 0
    text = Path("other/hw.checks").read_text("utf-8")
    assert text == Path("handout/hw.checks").read_text("utf-8")
    Path("hw (1).checks").write_text(text, "utf-8-sig", newline="\r\n")
    exercises.load("hw (1).checks")
    assert "Zähle × 2." in exercises.hint("double").message


def test_an_edited_notebook_is_replaced_only_by_force(capsys):
    hand_out(double())
    Path("handout/hw.ipynb").write_text("my edits")
    assert hand_out(double("hints=['A new hint.']")) == 0 and "--force" in capsys.readouterr().out
    assert Path("handout/hw.ipynb").read_text() == "my edits"
    assert "A new hint." in Path("handout/hw.checks").read_text()
    hand_out(double(), "--force")
    nbformat.validate(nbformat.read("handout/hw.ipynb", 4))


def test_a_learners_accidents_with_the_checks_file():
    with refused("`exercises.load`, so run that cell"):
        exercises.check("double", abs)
    with refused("same folder as this notebook"):
        exercises.load("hw.checks")
    hand_out(double())
    whole = Path("handout/hw.checks").read_text()
    for text in ("", "<html>Please log in", whole[:-40], "[]", Path("handout/hw.ipynb").read_text()):
        Path("hw.checks").write_text(text)
        with refused("Download it again"):
            exercises.load("hw.checks")
    Path("hw.checks").write_text(whole.replace('"format": 2', '"format": 3'))
    with refused("later version"):
        exercises.load("hw.checks")


@pytest.mark.slow
def test_grading_tries_the_hidden_cases_and_lends_no_solution(monkeypatch, capsys):
    monkeypatch.setattr("llamalab.exercises.grading.examiner.LEAST_SECONDS", 1)
    Path("hw.py").write_text(f"{WEEK2}\nprint('chatter')\nEXERCISES.reverse()")
    load, check = "exercises.load('C:/Users/ada/hw (1).checks')", checked("entropy")
    endless = ENTROPY.replace(": return", ":\n  while 0 in p: pass\n  return")
    borrowed = "entropy = exercises.working('entropy', abs)", "exec(repr(exercises.solution('entropy')))"
    notebook(
        "all/a.ipynb",
        load,
        ENTROPY,
        check,
        checked("rmsnorm").replace(" rmsnorm", " abs"),
        "import os; os._exit(1)",
    )
    notebook("all/b.ipynb", ENTROPY.replace(" if x", ""), f"assert {check}", ANSWERS["softmax"])
    notebook("all/c.ipynb", load, endless, check, check, ANSWERS["softmax"])
    notebook("all/d.ipynb", load, *borrowed)
    assert main(["grade", "all", "--exercises", "hw.py", "--csv", "--timeout=30"]) == 0
    a, b, c, d = marks = rows(capsys.readouterr().out)
    assert [(row["passed"], row["total"], row["entropy"], row["softmax"]) for row in marks] == [
        ("1", "2", "passed", "unchecked"),
        ("1", "2", "failed", "passed"),
        ("1", "2", "failed", "passed"),
        ("0", "2", "failed", "unchecked"),
    ]
    assert "not counted: rmsnorm. The kernel died" in a["note"] and "no solution" in d["note"]
    assert b["note"] == "entropy fails on a hidden case."
    assert c["note"] == "entropy runs out of time on a hidden case."


def test_a_teachers_accidents_in_grading(capsys):
    hand_out(WEEK2)
    assert main(["grade", "handout"]) == 1 and "with --exercises" in capsys.readouterr().out
    assert main(["grade", "handout", "--exercises", "handout/hw.checks"]) == 1
    assert "is not a .py file" in capsys.readouterr().err


def test_the_worked_homework_accepts_other_right_answers_and_names_each_mistake():
    exercises.load(DATA / "handout-1.checks")  # as learners may have kept it
    for exercise in reading.read(WEEK1).own:
        mine = answer(ANSWERS[exercise.name])
        assert exercises.check(exercise.name, mine)
        assert judge(exercise.hidden(), mine)[0] == "passed"
        for mistake, hint in exercise.mistakes.items():
            assert exercises.check(exercise.name, mistake).message.startswith(hint)


@pytest.mark.slow
def test_the_worked_homework_once_solved_stops_the_model_repeating(default_model, tmp_path):
    shutil.copy(WEEK1, "hw.py")
    assert main(["handout", "hw.py"]) == 0
    sheet = nbformat.read("handout/hw.ipynb", 4)
    for cell in sheet.cells:
        cell.source = cell.source.replace("hw.checks", (tmp_path / "handout/hw.checks").as_posix())
        if name := re.match(r"def (\w+)", cell.source):
            cell.source = f"{ANSWERS[name[1]]}\nassert {checked(name[1])}"
    printed = "".join(output.get("text", "") for output in outputs(run(sheet)))
    greedy, *cured = (text.count("sat on the mat") for text in re.split("\nWith .*:\n", printed))
    assert greedy > 2 and cured == [1, 1], printed
