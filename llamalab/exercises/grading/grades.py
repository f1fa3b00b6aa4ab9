"""Grade one notebook: find the exercises that it owes, run its code, and collect the marks."""

import json
import os
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from llamalab._display import size_text
from llamalab._errors import LlamalabError
from llamalab.course.syllabus import LESSONS
from llamalab.exercises.checker.catalog import declared
from llamalab.exercises.grading.examiner import AnswerKeys, Examiner, Mark
from llamalab.exercises.grading.unattended import Limits, NotebookProcess, Stop

UNCHECKED = Mark("unchecked")
LARGEST_NOTEBOOK = 250_000_000  # bytes
TITLE = re.compile(r"^# (\d\d · .*)", re.MULTILINE)
MENTION = re.compile(r"""\b(?:check|working)\(\s*["'](\w+)["']""")


@dataclass(frozen=True)
class Grade:
    statuses: dict[str, str] = field(default_factory=dict)  # by exercise, in the order in which they were set
    note: str = ""

    @property
    def passed(self) -> int:
        return sum(status == "passed" for status in self.statuses.values())


def lessons() -> dict[str, str]:
    """Each exercise's lesson, in the course's order."""
    return {exercise.name: lesson for lesson, exercise in declared()}


def grade(path: str, keys: AnswerKeys, limits: Limits, stop: Stop) -> Grade:
    """Only the code counts: saved outputs and metadata are never read. Raises if it cannot be run at all."""
    code, prose = read(path)
    titles, mentions = TITLE.findall("\n".join(prose)), MENTION.findall("\n".join(code))
    homework = keys.homework
    if not homework and re.search(r"^\s*exercises\.load\(", "\n".join(code), re.MULTILINE):
        raise LlamalabError("It loads a teacher's exercises. Give their .py file, with --exercises.")
    names = homework.names if homework else owed(titles, mentions)
    for name in names:
        keys.visible(name)  # run the solution now, and not in the notebook's time
    teachers_own = [exercise.name for exercise in homework.own] if homework else []

    def examine(settled: dict[str, Mark]) -> Examiner:
        with NotebookProcess(teachers_own, limits, stop) as process:
            examiner = Examiner(keys, process, settled)
            examiner.examine(code, names)
        return examiner

    run = examine({})
    verdicts = run.marks
    # An answer that passed only after another exercise's trial had brought its solution in may be that very
    # solution. It is judged again, in a run that tries no other exercise.
    for name in run.doubtful:
        settled = {other: verdicts.get(other, UNCHECKED) for other in [*lessons(), *names] if other != name}
        verdicts[name] = examine(settled).marks.get(name, UNCHECKED)
    counted = homework.names if homework else owed(titles, [*mentions, *verdicts])
    marks = {name: verdicts.get(name, UNCHECKED) for name in counted}
    notes = [mark.remark for mark in marks.values() if mark.remark]
    if not marks:
        notes.append("It has no exercise of the course.")
    if others := [name for name in verdicts if name not in marks]:
        notes.append(f"Not in the teacher's file, and so not counted: {', '.join(others)}.")
    notes += _mishaps(run, len(code))
    return Grade({name: mark.status for name, mark in marks.items()}, " ".join(notes))


def owed(titles: list[str], names: list[str]) -> list[str]:
    """The course's exercises that are named, and all those of a lesson whose title the notebook bears."""
    whole = {lesson.number for lesson in LESSONS for title in titles if title.startswith(lesson.heading)}
    return [name for name, lesson in lessons().items() if lesson in whole or name in names]


def read(path: str) -> tuple[list[str], list[str]]:
    """The text of the code cells, and of the others. nbformat would balk at flaws that do not matter here."""
    if os.path.isdir(path) and Path(path).is_symlink():
        raise LlamalabError(f"No notebook was found through this link to {os.path.realpath(path)}.")
    if os.path.isdir(path):
        raise LlamalabError("No notebook could be found in this folder.")
    if not os.path.isfile(path):
        raise LlamalabError("It is not a file." if os.path.exists(path) else "There is no such file.")
    if (size := Path(path).stat().st_size) > LARGEST_NOTEBOOK:
        raise LlamalabError(
            f"It has {size_text(size)}, and the limit is {size_text(LARGEST_NOTEBOOK)}. Clear its outputs."
        )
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
            text = "".join(cell["source"]).encode(errors="replace").decode()  # without lone surrogates
            (code if cell["cell_type"] == "code" else prose).append(text)
    except (KeyError, TypeError):
        raise LlamalabError(
            "It is JSON, but not a notebook: it lacks a list of cells with sources."
        ) from None
    return code, prose


def _mishaps(run: Examiner, cells: int) -> Iterable[str]:
    if run.ending:
        place = f"code cell {run.cells_run + 1}" if run.cells_run < cells else "the last check"
        yield f"{run.ending}, in {place}."
    if run.errors:
        index, error = next(iter(run.errors.items()))
        count = f"{len(run.errors)} errors, the first" if len(run.errors) > 1 else "An error"
        yield f"{count} in code cell {index + 1}: {textwrap.shorten(error[:1000], 100, placeholder='...')}"
