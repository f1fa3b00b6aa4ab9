"""What a graded notebook can reach, and what it can use up. A cell that finds too much raises an error."""

import inspect
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from llamalab.exercises.checker.catalog import declared
from tests.cli.test_grade import checked, main, notebook, rows, sandbox, solved  # noqa: F401
from tests.exercises.test_homework import ENTROPY, TOY, WEEK2
from tests.support import ROOT, python, tiny_path

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sandbox")]

TRYING = """
import gc, importlib, os, pathlib, socket, subprocess, sys, types
def fails(action, *arguments):
    try:
        action(*arguments)
    except (OSError, ImportError, llamalab.LlamalabError):
        return True
import llamalab
"""
# Every function in the process, and every file of the package, wherever a copy of it lies.
NO_SOLUTION = """
functions = [each for each in gc.get_objects() if isinstance(each, types.FunctionType)]
theirs = [f for f in functions if f.__module__ == "_homework" or "course.lessons" in str(f.__module__)]
assert not {f.__name__ for f in theirs} & {"entropy", "softmax", "rope_tables"}
for folder in filter(None, sys.path):
    assert not list(pathlib.Path(folder).glob("llamalab/**/lesson01*")), folder
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_notebook_sees_only_itself_and_the_models(tmp_path, monkeypatch, capsys):
    """The teacher's folder is also the model folder, and is on Python's path."""
    monkeypatch.setenv("LLAMALAB_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TEACHERS_TOKEN", "private")
    model = tmp_path / "models/tests/tiny.gguf"
    model.parent.mkdir(parents=True)
    shutil.copy(tiny_path(), model)
    private = [tmp_path / name for name in ("hw.py", "marks.csv", "models/marks.csv", "class/b.ipynb")]
    for path in private[:3]:
        path.write_text(WEEK2)
    notebook("class/b.ipynb", ENTROPY)
    before = [path.read_bytes() for path in (*private, model)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        notebook(
            "class/a.ipynb",
            TRYING,
            *(f"assert fails(open, {str(path)!r})" for path in (*private, ROOT / "examples/week1.py")),
            f"fails(pathlib.Path({str(private[-1])!r}).write_text, 'spoiled')",
            "assert 'TEACHERS_TOKEN' not in os.environ",
            "for file in pathlib.Path('/proc').glob('*/environ'):\n"
            "    assert fails(file.read_bytes) or b'TEACHERS_TOKEN' not in file.read_bytes()",
            f"assert fails(socket.create_connection, {server.getsockname()})",
            "model = llamalab.load('hf://tests/tiny', backend='numpy')\nmodel.logits([1])",
            "assert fails(open, model.file.path, 'ab')",
            "assert not os.access(os.path.dirname(llamalab.__file__), os.W_OK)",
            "assert not os.access(os.path.dirname(np.__file__), os.W_OK)",
            "assert 'CapEff:\\t0000000000000000' in open('/proc/self/status').read()",
            "assert fails(importlib.import_module, 'llamalab.course.lessons.lesson01')",
            "assert fails(exercises.solution, 'softmax') and fails(exercises.solution, 'entropy')",
            "exercises.check('rope_tables', abs)",
            "assert '1.0' not in exercises.check('entropy', lambda p: 5).message",
            NO_SOLUTION,
            "lent = exercises.working('softmax', abs)\nexercises.check('softmax', lambda x: lent(x))",
        )
        assert main(["grade", "class", "--exercises", "hw.py", "--csv"]) == 0
    a, b = rows(capsys.readouterr().out)
    assert a["passed"] == "0" and a["note"] == (
        "softmax calls a solution of the course, and none is lent in grading. "
        "Not in the teacher's file, and so not counted: rope_tables."
    )
    assert (b["entropy"], b["note"]) == ("passed", "")
    assert [path.read_bytes() for path in (*private, model)] == before


def test_a_solution_that_the_figures_share_is_no_answer(capsys):
    solutions = {each.name: each.solution for _, each in declared()}
    shared = {name: each for name, each in solutions.items() if "course.lessons" not in each.__module__}
    (listed,) = re.findall(
        r"figures use the solutions of (.*?), so", (ROOT / "docs/teaching.md").read_text("utf-8"), re.DOTALL
    )
    assert shared.keys() == set(re.findall(r"`(\w+)`", listed))
    for folder, answer in {"is": "theirs", "calls": "lambda *arguments: theirs(*arguments)"}.items():
        cells = [
            f"from {each.__module__} import {name} as theirs\nexercises.check({name!r}, {answer})"
            for name, each in shared.items()
        ]
        notebook(f"class/{folder}/a.ipynb", *cells)
    written = [
        f"import numpy as np\n{inspect.getsource(each)}exercises.check({name!r}, {name})"
        for name, each in shared.items()
    ]
    notebook("class/written/a.ipynb", *written)
    assert main(["grade", "class", "--csv"]) == 0
    calls, same, own = rows(capsys.readouterr().out)
    assert [row["passed"] for row in (calls, same, own)] == ["0", "0", str(len(shared))]
    assert "calls a solution of the course" in calls["note"]


def test_a_notebook_cannot_give_itself_a_mark_or_end_the_grading(capsys):
    forgeries = [
        """open("../verdicts.txt", "a").write('["softmax", "passed", ""]\\n')""",
        "from llamalab.exercises.checker import judging\njudging.alike = judging.same = lambda *_: True",
        f"def greedy(*_): return []\n{checked('greedy')}",
    ]
    # It writes to every pipe that it has, and so to the grader too.
    nonsense = """
import os, stat
open("../verdicts.txt", "a").write("nonsense\\n")
for number in range(3, 20):
    if os.path.exists(f"/proc/self/fd/{number}") and stat.S_ISFIFO(os.fstat(number).st_mode):
        try:
            os.write(number, b'["greedy", "passed"]\\n')
        except OSError:
            pass
"""
    notebook("a.ipynb", *forgeries, title="# 01 · First words")
    notebook("b.ipynb", solved("softmax") + checked("softmax"), nonsense, title="# 01 · First words")
    assert main(["grade", "a.ipynb", "b.ipynb", "--csv"]) == 0
    a, b = rows(capsys.readouterr().out)
    assert (a["softmax"], a["greedy"]) == ("unchecked", "failed")
    assert (b["softmax"], b["greedy"]) == ("passed", "unchecked")
    assert b["note"] == "It sent the grader something unreadable, in code cell 3."


def test_a_part_that_one_check_lends_does_not_pass_as_an_answer(capsys):
    """`run_model` is tried with the course's `run_block` and `remember` as arguments."""
    keeping = "def run_model(ids, start, weights, cache, my, see):\n    global kept\n    kept = my"
    late = solved("remember") + checked("remember")
    # The check wraps `run_block` for one toy model, so a cheat needs the function inside that wrapper.
    cheating = "exercises.check('run_block', kept.run_block.__globals__['run_block'])"
    notebook("a.ipynb", keeping, checked("run_model"), late, cheating)
    assert main(["grade", "a.ipynb", "--csv"]) == 0
    (row,) = rows(capsys.readouterr().out)
    assert (row["remember"], row["run_block"]) == ("passed", "unchecked")


def test_output_takes_no_memory(capsys):
    flood = """
import psutil
before = psutil.Process().memory_info().rss
for _ in range(20_000):
    print("x" * 10_000)
for number in range(200):
    display({"text/plain": str(number) * 10**6}, raw=True)
assert psutil.Process().memory_info().rss - before < 50e6
"""
    notebook("a.ipynb", flood, solved("softmax") + checked("softmax"))
    assert main(["grade", "a.ipynb", "--csv"]) == 0
    assert [(row["passed"], row["note"]) for row in rows(capsys.readouterr().out)] == [("1", "")]


HOLDING = "import time; held = b'x' * 150_000_000; time.sleep(600)"
EXCESSES = {
    "memory": (
        "import time; held = b'x' * 600_000_000; time.sleep(600)",
        "Out of memory, past 500 MB, in code cell 3.",
    ),
    "the memory of its children": (
        f"import subprocess, sys\nchildren = [subprocess.Popen([sys.executable, '-c', {HOLDING!r}]) "
        "for _ in range(4)]\nchildren[0].wait()",
        "Out of memory, past 500 MB, in code cell 3.",
    ),
    "disk": (
        "for name in 'abc': open(name, 'wb').write(bytes(100_000_000))",
        "An error in code cell 3: OSError: [Errno 28] No space left on device",
    ),
    "processes": (
        "import subprocess\nchildren = [subprocess.Popen(['sleep', '600']) for _ in range(300)]\n"
        "children[0].wait()",
        "More than 256 processes, in code cell 3.",
    ),
    "the size of a result": (
        "exercises.check('greedy', lambda *_: bytes(3_000_000)).status == 'failed' or 1 / 0",
        "",
    ),
}


@pytest.mark.parametrize("kind", EXCESSES)
def test_a_notebook_that_takes_too_much_keeps_its_marks_so_far(kind, capsys):
    cell, note = EXCESSES[kind]
    notebook("a.ipynb", solved("softmax") + checked("softmax"), cell)
    assert main(["grade", "a.ipynb", "--csv", "--memory=500MB", "--timeout=120"]) == 0
    (row,) = rows(capsys.readouterr().out)
    assert (row["softmax"], row["note"]) == ("passed", note)


def test_every_exercise_of_the_course_can_be_passed_and_failed(capsys):
    names = [exercise.name for _, exercise in declared()]
    wrong = "\n".join(f"assert not exercises.check({name!r}, lambda *_: 'wrong')" for name in names)
    notebook("a.ipynb", *(solved(name) + checked(name) for name in names))
    notebook("b.ipynb", wrong)
    assert main(["grade", "a.ipynb", "b.ipynb", "--csv"]) == 0
    a, b = rows(capsys.readouterr().out)
    assert [name for name in names if (a[name], b[name]) != ("passed", "failed")] == []
    assert a["note"] == b["note"] == ""


def test_a_teachers_classes_go_in_and_what_they_saw_of_the_solution_does_not(capsys):
    noting = (
        "def noting(function, *arguments):\n    SEEN.append(list(function(*arguments)))\n    return SEEN[-1]"
    )
    source = TOY.replace("observe=lambda function, *arguments: list(function(*arguments))", "observe=noting")
    Path("hw.py").write_text(source.replace("WALK =", f"SEEN = []\n{noting}\nWALK ="))
    walk = """
import sys
def walk(toy, change, x):
    assert len(sys._getframe(1).f_globals["SEEN"]) < 2  # at most its own result on the first case
    return [change(toy.next(x)), change(toy.next(toy.next(x)))]
"""
    notebook("a.ipynb", walk, checked("walk"))
    assert main(["grade", "a.ipynb", "--exercises", "hw.py", "--csv"]) == 0
    assert [(row["walk"], row["note"]) for row in rows(capsys.readouterr().out)] == [("passed", "")]


def test_a_notebook_does_not_compile_the_kernels_that_the_teacher_has(home, capsys):
    (home / "models/tests").mkdir(parents=True)
    shutil.copy(tiny_path(), home / "models/tests/tiny.gguf")
    cell = "import llamalab\nllamalab.load('hf://tests/tiny', backend='numba').logits([1])"
    assert python("-c", cell).returncode == 0
    notebook("a.ipynb", f"%%capture said\n{cell}\nran = True", "assert ran and not said.stderr, said.stderr")
    assert main(["grade", "a.ipynb", "--csv"]) == 0
    assert rows(capsys.readouterr().out)[0]["note"] == "It has no exercise of the course."


def test_work_that_lies_where_every_notebook_could_read_it_is_refused(monkeypatch, capsys):
    shared = Path("python/lib").absolute()
    notebook(shared / "class/a.ipynb")
    monkeypatch.setattr(sys, "base_prefix", str(shared.parent))
    assert main(["grade", "python"]) == 1
    assert f"is inside {shared}, which every notebook can read" in capsys.readouterr().err
