"""`llamalab grade`, on notebooks that need no model."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from llamalab import cli, exercises
from llamalab.exercises.grading import grades
from tests.support import ROOT, needs, soon

OPENING = "import numpy as np\nfrom llamalab import exercises"
# It starts a process that would outlive it, and which the test can find by the folder in its command line.
PARENT = """
import os, subprocess, sys
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)", {0!r}])
"""
WITHOUT_BUBBLEWRAP = [] if shutil.which("bwrap") else ["--no-sandbox"]


def main(words):
    return cli.main([*words, *WITHOUT_BUBBLEWRAP] if words[0] == "grade" else words)


def solved(name):
    return repr(exercises.solution(name))


def checked(name):
    return f"exercises.check({name!r}, {name})"


def notebook(path, *sources, title="", encoding="utf-8"):
    """Its kernel is installed nowhere, and its saved outputs claim that everything passes."""
    claim = {"output_type": "stream", "name": "stdout", "text": "✓ softmax passes\n✓ greedy passes"}
    cells = [{"cell_type": "markdown", "source": title}] + [
        {"cell_type": "code", "source": source.splitlines(keepends=True), "outputs": [claim]}
        for source in (OPENING, *sources)
    ]
    content = {"nbformat": 4, "metadata": {"kernelspec": {"name": "my-laptop"}}, "cells": cells}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def children(folder):
    return [each for each in psutil.process_iter(["cmdline"]) if str(folder) in (each.info["cmdline"] or ())]


@pytest.fixture
def sandbox():
    needs(shutil.which("bwrap"), "bubblewrap")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_an_untidy_notebook_gets_the_marks_that_its_code_earns(capfd):
    path = Path("class/renamed.ipynb")
    notebook(
        path,
        r"raise ValueError('\x1b[2J' + 'long ' * 1000)",
        "input()",
        "exit()",
        "import os, sys; os.write(1, b'noise'); print('x' * 10**7); open('litter', 'w').close(); sys.exit()",
        f"def embed_tokens(table, ids): return 0\n{checked('embed_tokens')}",
        solved("embed_tokens"),  # mended further down, and not checked again
        "def remember(*_): raise NotImplementedError\nremember = exercises.working('remember', remember)",
        f"def run_block(*_): return 0\n{checked('run_block')}",
        f"{solved('speak')}\nmine = speak\ndel speak\nexercises.check('speak', mine)",
        title="# 14 · Your own engine",
        encoding="utf-8-sig",
    )
    before = path.read_bytes()
    assert main(["grade", "class"]) == 0
    out, err = capfd.readouterr()
    header, row = out.splitlines()
    assert header.split() == "notebook passed embed_tokens remember run_block run_model speak note".split()  # noqa: SIM905
    assert row.split()[:7] == [str(path), "2/5", "passed", "unsolved", "failed", "unchecked", "passed"]
    assert r"3 errors, the first in code cell 2: ValueError: \x1b[2Jlong" in row and len(row) < 300
    assert err == f"[1/1] {path}\n"
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path] and not Path("litter").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "seconds", "note"),
    [
        ("import time; time.sleep(1); os._exit(1)", 600, "The kernel died, in code cell 2."),
        ("while True: print('more'); display('more')", 5, "Out of time after 5 s, in code cell 2."),
    ],
    ids=["death", "endless loop"],
)
@pytest.mark.parametrize("options", [[], ["--no-sandbox"]], ids=["sandbox", "no sandbox"])
def test_verdicts_outlive_the_kernel_and_its_children_do_not(
    ending, seconds, note, options, tmp_path, capsys
):
    cell = "\n".join([solved("softmax"), checked("softmax"), PARENT.format(str(tmp_path)), ending])
    notebook("a.ipynb", cell, solved("greedy") + checked("greedy"))
    assert main(["grade", "missing.ipynb", "a.ipynb", "--csv", f"--timeout={seconds}", *options]) == 1
    assert [list(row.values()) for row in rows(capsys.readouterr().out)] == [
        ["missing.ipynb", "0", "0", "There is no such file.", "", ""],
        ["a.ipynb", "1", "2", note, "passed", "unchecked"],
    ]
    assert soon(lambda: not children(tmp_path))


ACCIDENTS = [
    "import os, sys",
    "sys.stdout.close(); print('more')",
    "sys.stderr.close(); 1 / 0",
    "with open('log', 'w') as sys.stdout: print('more')",
    "with open('log', 'w') as sys.stderr: 1 / 0",
    "sys.stdout = None",
    "class Tee:\n    def write(self, text): pass\nsys.stdout = Tee()",
    "sys.stdout.buffer.close()",
    "sys.stdout = sys.__stdout__; sys.stdout.close()",
    "sys.stdin.close(); os.close(2)",
    r"raise ValueError('half a pair: \ud83d')",
    "raise KeyboardInterrupt",
    "import pdb; pdb.set_trace()",
]


@pytest.mark.slow
def test_nothing_that_a_notebook_does_to_its_streams_stops_it(capsys):
    captured = ["import io; sys.stdout = mine = io.StringIO()", "print('kept')"]
    last = f"assert mine.getvalue() == 'kept\\n'\n{solved('softmax')}\n{checked('softmax')}"
    quits = f"def greedy(*_): sys.exit()\n{checked('greedy')}\ndel greedy"
    notebook("a.ipynb", *ACCIDENTS, *captured, last, quits)
    assert main(["grade", "a.ipynb", "--csv", "--timeout=60"]) == 0
    (row,) = rows(capsys.readouterr().out)
    assert (row["softmax"], row["greedy"]) == ("passed", "failed")
    assert row["note"] == "5 errors, the first in code cell 4: ZeroDivisionError: division by zero"


def test_the_grades_are_printed_when_the_progress_cannot_be(monkeypatch, capsys):
    monkeypatch.setattr("llamalab.cli.grade.say", Mock(side_effect=BrokenPipeError))
    assert main(["grade", "a.ipynb", "--csv"]) == 1
    assert rows(capsys.readouterr().out)[0]["note"] == "There is no such file."


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize(
    ("name", "options"),
    [("SIGINT", WITHOUT_BUBBLEWRAP), ("SIGTERM", WITHOUT_BUBBLEWRAP), ("SIGHUP", ["--no-sandbox"])],
)
def test_a_signal_prints_the_grades_so_far(name, options, tmp_path):
    number = signal.Signals[name]
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    notebook("a.ipynb", solved("softmax"), title="# 01 · First words")
    notebook(
        "b.ipynb", "import tempfile; tempfile.mkdtemp()", PARENT.format(str(tmp_path)) + "while True: pass"
    )
    notebook("c.ipynb")
    with subprocess.Popen(
        [sys.executable, "-m", "llamalab", "grade", "*.ipynb", "--csv", "--timeout=120", *options],
        env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job may ignore it
    ) as process:
        assert soon(lambda: children(tmp_path))
        process.send_signal(number)
        out, err = process.communicate()
    assert process.returncode == 128 + number and err == "[1/3] a.ipynb\n[2/3] b.ipynb\n"
    stopped = ("0", "Not graded: the run was stopped.")
    assert [(row["passed"], row["note"]) for row in rows(out)] == [("1", ""), stopped, stopped]
    assert soon(lambda: not children(tmp_path)) and not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "JSON fails"),
        (b'{"cells": [{"cell_ty', "JSON fails"),
        (b"PK\x03\x04\xff\xfe", "JSON fails"),
        (b"[" * 100_000, "JSON fails"),
        (b"[]", "not a notebook"),
        (b'{"cells": 3}', "not a notebook"),
        (b'{"cells": [{"cell_type": "code", "source": [1]}]}', "not a notebook"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_notebook_gets_a_row_with_the_cause(content, cause, capsys):
    Path("a.ipynb").write_bytes(content)
    assert main(["grade", "a.ipynb", "--csv"]) == 1
    (row,) = rows(capsys.readouterr().out)
    assert cause in row["note"]


def test_folders_and_wildcards_give_each_notebook_once(capsys):
    wanted = ["all/a/01.ipynb", "all/b/01.ipynb", "all/b/deep/COPY.IPYNB", "one [1].ipynb"]
    for name in [*wanted, "all/a/.ipynb_checkpoints/01.ipynb", "all/._01.ipynb", "all/a.pdf", "none/a.pdf"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    main(["grade", "all/*/01.ipynb", "all", "./all/a/01.ipynb", "one [1].ipynb", "none", "*.nb", "--csv"])
    found = rows(capsys.readouterr().out)
    names = [Path(row["notebook"]).as_posix() for row in found]
    assert names == [*wanted, "none", "*.nb"]
    assert "No notebook" in found[-2]["note"] and "no such file" in found[-1]["note"]


@pytest.mark.skipif(os.name != "posix", reason="makes symbolic links")
def test_a_folder_that_is_a_link_gets_a_row(capsys):
    for name in ("homes/a/week1/01.ipynb", "homes/b/notes.txt", "all/e/01.ipynb"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    links = {"a": "homes/a", "b": "homes/b", "c": "homes/gone", "d": "all", "f": "all/e", "a/loop": "homes"}
    for name, target in links.items():
        Path("all", name).symlink_to(Path(target).absolute())
    assert main(["grade", "all", "--csv"]) == 1
    notes = {row["notebook"]: row["note"] for row in rows(capsys.readouterr().out)}
    assert list(notes) == [
        f"all/{name}" for name in ("a/loop", "a/week1/01.ipynb", "b", "c", "d", "e/01.ipynb", "f/01.ipynb")
    ]
    assert notes["all/f/01.ipynb"].startswith("The same file as all/e/01.ipynb.")


def test_a_notebook_past_the_size_limit_is_refused_unread(capsys):
    with Path("a.ipynb").open("wb") as file:
        file.truncate(300_000_000)
    assert main(["grade", "a.ipynb", "--csv"]) == 1
    assert "the limit is 250 MB" in rows(capsys.readouterr().out)[0]["note"]


@pytest.mark.slow
def test_without_a_sandbox_nothing_runs_unless_the_teacher_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    notebook(
        "a.ipynb", f"open({str(tmp_path / 'ran')!r}, 'w').close()", solved("softmax"), checked("softmax")
    )
    assert cli.main(["grade", "a.ipynb", "--csv"]) == 1
    out, err = capsys.readouterr()
    assert not out and "bubblewrap" in err and "--no-sandbox" in err and not Path("ran").exists()
    assert main(["grade", "a.ipynb", "--csv", "--no-sandbox"]) == 0
    assert rows(capsys.readouterr().out)[0]["softmax"] == "passed" and Path("ran").exists()


def test_names_stay_text(capsys):
    main(["grade", "=1+1", "a\x1b[2J\n,b", "--csv"])
    main(["grade", "a\x1b[2J"])
    out, err = capsys.readouterr()
    assert [row["notebook"] for row in rows(out)[:2]] == ["'=1+1", r"a\x1b[2J\n,b"]
    assert "\x1b" not in out + err


def test_every_lesson_owes_its_own_exercises_by_title_and_by_checks():
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        code, prose = map("\n".join, grades.read(path))
        own = [name for name, lesson in grades.lessons().items() if lesson == path.name[:2]]
        assert own and grades.owed(grades.TITLE.findall(prose), []) == own
        assert grades.owed([], grades.MENTION.findall(code)) == own


def test_a_check_from_another_lesson_does_not_bring_that_whole_lesson():
    owed = grades.owed(["05 · The forward pass (Ada's copy)"], ["softmax", "unknown"])
    assert owed == ["softmax", "rmsnorm", "swiglu"]


@pytest.mark.slow
def test_a_sheet_with_two_of_the_courses_exercises_is_marked_out_of_two(capsys):
    notebook("a.ipynb", solved("softmax"), checked("softmax"), checked("rmsnorm"), title="# 01 · Homework")
    assert main(["grade", "a.ipynb", "--csv"]) == 0
    (row,) = rows(capsys.readouterr().out)
    assert (row["passed"], row["total"], list(row)[4:]) == ("1", "2", ["softmax", "rmsnorm"])


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_a_senseless_time_limit_is_refused(seconds, capsys):
    assert main(["grade", "a.ipynb", f"--timeout={seconds}"]) == 1
    assert "--timeout must be" in capsys.readouterr().err


@pytest.mark.parametrize("size", ["0", "4", "1MB", "lots"])
def test_a_senseless_memory_limit_is_refused(size, capsys):
    assert main(["grade", "a.ipynb", f"--memory={size}"]) == 1
    assert "--memory" in capsys.readouterr().err


def test_the_help_gives_both_warnings(capsys):
    with pytest.raises(SystemExit):
        main(["grade", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "runs their code" in text and "solutions ship with the package" in text
