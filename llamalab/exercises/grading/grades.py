"""Grade one notebook: find the exercises that it owes, run its code, and collect the verdicts."""

import json
import os
import re
import tempfile
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from llamalab._errors import LlamalabError
from llamalab.course.syllabus import LESSONS
from llamalab.exercises.checker.catalog import declared
from llamalab.exercises.grading import marker, unattended
from llamalab.exercises.homework import handout, reading

UNCHECKED = "unchecked"
TITLE = re.compile(r"^# (\d\d · .*)", re.MULTILINE)
MENTION = re.compile(r"""\b(?:check|working)\(\s*["'](\w+)["']""")
LEAST_SECONDS = 10  # for one answer's hidden cases, which otherwise get a tenth of the notebook's time
MARKER = "__import__('importlib').import_module('llamalab.exercises.grading.marker')"  # binds no name


@dataclass(frozen=True)
class Grade:
    statuses: dict[str, str] = field(default_factory=dict)  # by exercise, in the order in which they were set
    note: str = ""

    @property
    def passed(self) -> int:
        return sum(status == "passed" for status in self.statuses.values())


@dataclass(frozen=True)
class Assignment:
    """A teacher's exercises, as the kernels get them: with recordings, and never the solutions."""

    names: list[str]
    handouts: list[str]  # of the visible cases, and of the hidden ones

    @classmethod
    def read(cls, path: str) -> "Assignment":
        homework = reading.read(path)
        return cls(homework.names, [handout.record(homework), handout.record(homework, hidden=True)])


def lessons() -> dict[str, str]:
    """Each exercise's lesson, in the course's order."""
    return {exercise.name: lesson for lesson, exercise in declared()}


def grade(path: str, seconds: float, stop: unattended.Stop, assignment: Assignment | None = None) -> Grade:
    """Only the code counts: saved outputs and metadata are never read. Raises if it cannot be run at all."""
    code, prose = read(path)
    titles, mentions = TITLE.findall("\n".join(prose)), MENTION.findall("\n".join(code))
    if not assignment and re.search(r"^\s*exercises\.load\(", "\n".join(code), re.MULTILINE):
        raise LlamalabError("It loads a teacher's exercises. Give their .py file, with --exercises.")
    names = assignment.names if assignment else owed(titles, mentions)
    with tempfile.TemporaryDirectory(prefix="llamalab-", ignore_cleanup_errors=True) as scratch:
        log, root = str(Path(scratch, "verdicts.txt")), str(Path(__file__).parents[3])
        settings = log, max(seconds / 10, LEAST_SECONDS), assignment.handouts if assignment else []
        # In a checkout that is not installed, the kernel would not find the package from its own folder.
        preparation = f"__import__('sys').path.append({root!a}); {MARKER}.begin{settings!a}"
        run = unattended.run(preparation, [*code, f"{MARKER}.end({names!a})"], Path(scratch), seconds, stop)
        verdicts = marker.read(log)
    names = assignment.names if assignment else owed(titles, [*mentions, *verdicts])
    marks = {name: verdicts.get(name, marker.Mark(UNCHECKED)) for name in names}
    notes = [mark.remark for mark in marks.values() if mark.remark]
    if not marks:
        notes.append("It has no exercise of the course.")
    if others := [name for name in verdicts if name not in marks]:
        notes.append(f"Not in the teacher's file, and so not counted: {', '.join(others)}.")
    notes += _mishaps(run, len(code), seconds)
    return Grade({name: mark.status for name, mark in marks.items()}, " ".join(notes))


def owed(titles: list[str], names: list[str]) -> list[str]:
    """The course's exercises that are named, and all those of a lesson whose title the notebook bears."""
    whole = {lesson.number for lesson in LESSONS for title in titles if title.startswith(lesson.heading)}
    return [name for name, lesson in lessons().items() if lesson in whole or name in names]


def read(path: str) -> tuple[list[str], list[str]]:
    """The text of the code cells, and of the others. nbformat would balk at flaws that do not matter here."""
    if os.path.isdir(path):
        raise LlamalabError("No notebook could be found in this folder.")
    if not os.path.isfile(path):
        raise LlamalabError("It is not a file." if os.path.exists(path) else "There is no such file.")
    try:
        notebook = json.loads(Path(path).read_bytes())  # given bytes, json allows for a byte order mark
    except OSError as error:
        raise LlamalabError(f"It cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise LlamalabError(f"It is not a notebook, or is damaged: its JSON fails ({error}).") from None
    code: list[str] = []
    prose: list[str] = []
    try:
        for cell in notebook["cells"]:
            text = (
                "".join(cell["source"]).encode(errors="replace").decode()
            )  # half a surrogate cannot be sent
            (code if cell["cell_type"] == "code" else prose).append(text)
    except (KeyError, TypeError):
        raise LlamalabError(
            "It is JSON, but not a notebook: it lacks a list of cells with sources."
        ) from None
    return code, prose


def _mishaps(run: unattended.Run, cells: int, seconds: float) -> Iterable[str]:
    def place(index: int) -> str:
        return f"code cell {index + 1}" if index < cells else "the last check"

    if run.finished <= cells:
        what = f"Out of time after {seconds:g} s" if run.out_of_time else "The kernel died"
        yield f"{what}, in {place(run.finished)}."
    if run.errors:
        index, error = next(iter(run.errors.items()))
        count = f"{len(run.errors)} errors, the first" if len(run.errors) > 1 else "An error"
        yield f"{count} in {place(index)}: {textwrap.shorten(error[:1000], 100, placeholder='...')}"
