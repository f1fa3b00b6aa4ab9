"""Copy the lessons into a working folder, and open JupyterLab there."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from llamalab import course
from llamalab._errors import LlamalabError, as_path
from llamalab.course.syllabus import FIRST_LESSON
from llamalab.files.disk import DiskError, atomic, writing_in
from llamalab.sources.storage import say

DEFAULT_FOLDER = "llamalab-lessons"
RELEASES = Path(course.__file__).with_name("released_lessons.json")  # {version: {lesson: its SHA-256}}
RECEIPT = ".llamalab-lessons.json"  # in the learner's folder: {lesson: its SHA-256 when it was copied}
SWITCHES = ("--no-browser", "--allow-root", "--debug")  # JupyterLab's commonest options that take no value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default=DEFAULT_FOLDER, metavar="FOLDER", help="default: %(default)s"
    )
    parser.add_argument("--copy-only", action="store_true", help="copy the lessons, and start no JupyterLab")
    parser.epilog = (
        "A copy in FOLDER that you have not changed is brought up to date. One that you have changed is "
        "never touched; rename it to get a fresh copy. "
        "Arguments after FOLDER go to JupyterLab, as in `llamalab lab course --no-browser --port 8899`."
    )


def split_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """Ours and JupyterLab's. argparse would take the 8899 of `--port 8899` for the folder."""
    command, *rest = words
    if {"-h", "--help"} & set(rest):
        return [command, "--help"], []
    if "--copy-only" in rest:
        return words, []
    for index, word in enumerate(rest):
        before = rest[index - 1] if index else "="
        if not word.startswith("-") and (not before.startswith("-") or "=" in before or before in SWITCHES):
            return [command, rest.pop(index)], rest
    return [command], rest


def shipped_lessons() -> list[Path]:
    package = Path(__file__).parents[1]
    for folder in (package / "lessons", package.parent / "notebooks"):  # installed, or in a checkout
        if lessons := sorted(folder.glob("*.ipynb")):
            return lessons
    raise LlamalabError("This installation has no lessons. Install llamalab again.")


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_receipt(folder: Path) -> dict[str, str]:
    """Each copy's hash when it was handed out. Without it we only know less, so damage is no error."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        entries = json.loads((folder / RECEIPT).read_bytes()).items()
        return {name: digest for name, digest in entries if isinstance(digest, str)}
    return {}


def copy_lesson(lesson: Path, copy: Path) -> None:
    with atomic(copy) as partial:
        shutil.copyfile(lesson, partial)


def refresh(lesson: Path, copy: Path, untouched: set[str]) -> bool:
    """Replace the copy, if its hash shows that nobody has worked in it. A link is somebody's choice."""
    with suppress(OSError, DiskError):  # the old lesson still runs
        if copy.is_file() and not copy.is_symlink() and sha256(copy) in untouched:
            copy_lesson(lesson, copy)
            return True
    return False


def hand_out(folder: Path) -> dict[str, list[str]]:
    """Bring `folder` up to date. Returns the lessons "added" and "refreshed", and those "kept" though old."""
    releases = json.loads(RELEASES.read_bytes()).values()
    before = read_receipt(folder)
    receipt, news = dict(before), defaultdict(list)
    with writing_in(folder):
        for lesson in shipped_lessons():
            name, copy, newest = lesson.name, folder / lesson.name, sha256(lesson)
            released = {hashes[name] for hashes in releases if name in hashes}
            origins = {before[name]} if name in before else released  # what the copy may have begun as
            if not os.path.lexists(copy):
                copy_lesson(lesson, copy)
                news["added"].append(name)
            elif refresh(lesson, copy, (released | origins) - {newest}):
                news["refreshed"].append(name)
            elif not (os.path.isfile(copy) and os.access(copy, os.R_OK) and sha256(copy) == newest):
                if origins - {newest}:
                    news["kept"].append(name)
                continue
            receipt[name] = newest
    if receipt != before:
        with suppress(DiskError), atomic(folder / RECEIPT) as partial:
            partial.write_text(json.dumps(receipt, indent=1), encoding="utf-8")
    return news


def report(news: dict[str, list[str]]) -> None:
    if 0 < len(news["added"]) < len(shipped_lessons()):
        say(f"Added: {', '.join(news['added'])}.")
    if news["refreshed"]:
        say(f"Brought up to date, since you had not changed them: {', '.join(news['refreshed'])}.")
    if news["kept"]:
        say(
            f"These have a newer version, and your copies were left as they are: {', '.join(news['kept'])}.\n"
            "To get the newer one beside yours, rename your copy and run this command again."
        )


def execute(arguments: argparse.Namespace) -> int:
    folder = as_path(arguments.folder).resolve()
    report(hand_out(folder))
    if arguments.copy_only:
        say(f"Your lessons are in {folder}.")
        return 0
    say(f"Your lessons are in {folder}. Press Ctrl+C here to stop JupyterLab.")
    command = [sys.executable, "-m", "jupyterlab", *arguments.passed_on]
    for name, value in {
        "ServerApp.root_dir": folder,
        "LabApp.default_url": f"/lab/tree/{FIRST_LESSON.file_name}",
    }.items():
        if not any(word.startswith((f"--{name}", "--notebook-dir")) for word in arguments.passed_on):
            command.append(f"--{name}={value}")
    if home := os.environ.get("LLAMALAB_HOME"):  # the kernels start in another folder
        os.environ["LLAMALAB_HOME"] = str(as_path(home).resolve())
    if os.name == "posix":  # become JupyterLab, so that signals reach it
        os.execv(sys.executable, command)
    server = subprocess.Popen(command)
    while server.poll() is None:
        with suppress(KeyboardInterrupt):  # it hears Ctrl+C too, and needs time to shut down
            server.wait()
    return server.returncode
