"""Run learners' notebooks, and print which exercises pass."""

import argparse
import csv
import glob
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llamalab._display import csv_text, printable, size_text, text_table, typed_bytes
from llamalab._errors import LlamalabError, number
from llamalab.sources.storage import say

if TYPE_CHECKING:
    from llamalab.exercises.grading.grades import Grade

LEAST_MEMORY = 200_000_000  # bytes: Python needs half of this to start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "notebooks", nargs="+", metavar="NOTEBOOK", help="a notebook, a wildcard, or a folder to search"
    )
    parser.add_argument("--csv", action="store_true", help="print CSV, with a row for each notebook")
    parser.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="the time limit for each notebook (default: %(default)s)",
    )
    parser.add_argument(
        "--memory",
        default="4GB",
        metavar="SIZE",
        help="the memory limit for each notebook, whose files may take half as much (default: %(default)s)",
    )
    parser.add_argument(
        "--exercises",
        metavar="FILE",
        help="mark the exercises of your own Python file, hidden cases included",
    )
    parser.add_argument(
        "--no-sandbox",
        action="store_true",
        help="run their code with your rights, so that it can read and change all that you can",
    )
    parser.epilog = (
        "This runs their code in a sandbox, which needs Linux and bubblewrap. The course's solutions ship "
        "with the package, so a pass does not show who wrote the answer. The exit status is 1 if a file "
        "could not be run at all, and otherwise 0, whatever the marks."
    )


def execute(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands start without the exercises.
    from llamalab.exercises.grading import sandbox
    from llamalab.exercises.grading.examiner import AnswerKeys
    from llamalab.exercises.grading.grades import Grade, grade, lessons
    from llamalab.exercises.grading.unattended import Limits, Stop, Stopped
    from llamalab.exercises.homework import reading

    limits = Limits(
        seconds=number("--timeout", arguments.timeout, above=0),
        memory=round(typed_bytes("--memory", arguments.memory, "--memory 4GB")),
        sandboxed=not arguments.no_sandbox,
    )
    if limits.memory < LEAST_MEMORY:
        raise LlamalabError(f"--memory must be at least {size_text(LEAST_MEMORY)}, as in --memory 4GB.")
    homework = None if arguments.exercises is None else reading.read(arguments.exercises)
    paths, status = _notebooks(arguments.notebooks), 0
    if limits.sandboxed:
        sandbox.require(private=[Path.cwd(), *([homework.path] if homework else []), *paths])
    keys, names = AnswerKeys(homework), homework.names if homework else list(lessons())
    grades = dict.fromkeys(paths, Grade(note="Not graded: the run was stopped."))
    with Stop() as stop:
        try:
            for count, path in enumerate(paths, 1):
                with suppress(OSError):  # the terminal may be gone, and the grades still wanted
                    say(printable(f"[{count}/{len(paths)}] {path}"))
                try:
                    grades[path] = grade(path, keys, limits, stop)
                except (LlamalabError, OSError) as error:
                    grades[path], status = Grade(note=str(error)), 1
        except Stopped:
            status = 128 + stop.signal
        finally:  # whatever happened: the grades so far may have taken an hour
            _note_links(grades)
            print(_as_csv(grades, names) if arguments.csv else _as_tables(grades), end="", flush=True)
    return status


def _notebooks(words: Iterable[str]) -> list[str]:
    """Each file once. A word that leads to none stands for itself, so that it gets a row that says so."""
    found: dict[str, str] = {}
    for word in map(os.path.expanduser, words):
        # Windows leaves wildcards to the program.
        matches = [] if os.path.lexists(word) else sorted(glob.glob(word, recursive=True))  # noqa: PTH207
        for match in matches or [word]:
            for path in sorted(_inside(match)) or [match]:
                found.setdefault(os.path.abspath(path), path)  # noqa: PTH100 (a link is a hand-in too)
    return list(found.values())


def _inside(folder: str, follow_links: bool = True) -> Iterator[str]:
    """The notebooks, and any folder or link that could not be searched, so that it gets a row.

    Hidden names are passed over: Jupyter's checkpoints, and the `._` files of a zip made on a Mac. A link
    to a folder is followed, unless it leads back to a folder above it or was itself reached through a link.
    """
    closed: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=closed.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            if path.suffix.lower() == ".ipynb" or not os.path.exists(path):
                yield str(path)
        for link in filter(os.path.islink, (Path(parent, name) for name in folders)):
            may_follow = follow_links and not link.parent.resolve().is_relative_to(link.resolve())
            found = list(_inside(str(link), follow_links=False)) if may_follow else []
            yield from found or [str(link)]
    yield from (error.filename for error in closed)


def _note_links(grades: dict[str, "Grade"]) -> None:
    """Say where one hand-in is a link to another."""
    by_file: dict[str, list[str]] = {}
    for path in filter(os.path.isfile, grades):
        by_file.setdefault(os.path.realpath(path), []).append(path)
    for paths in by_file.values():
        for path in paths if len(paths) > 1 else ():
            others = ", ".join(other for other in paths if other != path)
            grades[path] = replace(
                grades[path], note=f"The same file as {others}. {grades[path].note}".strip()
            )


def _as_tables(grades: dict[str, "Grade"]) -> str:
    """One table for each set of exercises, which is usually one for each lesson."""
    tables: dict[tuple[str, ...], list[Sequence[str]]] = {}
    for path, grade in grades.items():
        names = tuple(grade.statuses)
        rows = tables.setdefault(names, [("notebook", "passed", *names, "note")])
        rows.append(
            (path, f"{grade.passed}/{len(names)}" if names else "-", *grade.statuses.values(), grade.note)
        )
    return (
        "\n\n".join(text_table(tables[names]) for names in sorted(tables, key=lambda names: not names)) + "\n"
    )


def _as_csv(grades: dict[str, "Grade"], exercises: Iterable[str]) -> str:
    names = [name for name in exercises if any(name in grade.statuses for grade in grades.values())]
    stream = io.StringIO()
    print("notebook", "passed", "total", "note", *names, sep=",", file=stream)
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for path, grade in grades.items():
        statuses = (grade.statuses.get(name, "") for name in names)
        writer.writerow((csv_text(path), grade.passed, len(grade.statuses), csv_text(grade.note), *statuses))
    return stream.getvalue()
