"""`llamalab lab` keeps a learner's folder up to date, and never touches their work."""

import hashlib
import json
import os
import shutil

import nbformat
import pytest

import llamalab
from llamalab.cli import lab, main
from tests.support import ROOT
from tools import record_release


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.ipynb")}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """install(a="one") makes the installed lessons a.ipynb alone, with that text. Returns their folder."""
    monkeypatch.setattr(lab, "RELEASES", tmp_path / "releases.json")
    monkeypatch.setattr(record_release, "LAST_RELEASE", tmp_path / "last-release.json")
    lab.RELEASES.write_text("{}")
    shipped = tmp_path / "shipped"
    monkeypatch.setattr(lab, "shipped_lessons", lambda: sorted(shipped.iterdir()))

    def install(**lessons):
        shutil.rmtree(shipped, ignore_errors=True)
        shipped.mkdir()
        for name, text in lessons.items():
            cell = nbformat.v4.new_code_cell(text, id="only")
            nbformat.write(nbformat.v4.new_notebook(cells=[cell]), shipped / f"{name}.ipynb")
        return shipped

    return install


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "my course"


@pytest.fixture
def run(mine, capsys):
    """Runs the command, and returns the lines that it says besides where the lessons are."""

    def run():
        assert main(["lab", str(mine), "--copy-only"]) == 0
        return capsys.readouterr().err.splitlines()[:-1]

    return run


def test_a_new_folder_gets_every_lesson_with_no_fuss(mine, run):
    assert run() == run() == []
    assert contents(mine) == contents(ROOT / "notebooks") and (mine / lab.FIRST_LESSON.file_name).exists()


@pytest.mark.parametrize("known_by", ["the release's hashes", "the receipt"])
def test_an_upgrade_refreshes_adds_and_names(install, mine, run, known_by):
    old = install(a="1", b="1", c="1", d="1")
    if known_by == "the receipt":  # so a release that nobody recorded is no exception
        run()
    else:
        record_release.main("1.0", old)
        shutil.copytree(old, mine)
    for name in ("b.ipynb", "c.ipynb"):
        (mine / name).write_bytes((mine / name).read_bytes() + b" ")
    (mine / "notes.ipynb").write_text("my own")
    work = {name: (mine / name).read_bytes() for name in ("b.ipynb", "c.ipynb", "notes.ipynb")}

    new = install(a="2", b="2", c="1", d="1", e="2")
    added, refreshed, kept, how = run()
    assert contents(mine) == contents(new) | work
    assert added == "Added: e.ipynb." and refreshed.endswith("them: a.ipynb.")
    assert kept.endswith("as they are: b.ipynb.") and "rename your copy" in how
    assert run() == [kept, how]

    (mine / "b.ipynb").rename(mine / "b-mine.ipynb")
    assert run() == ["Added: b.ipynb."] and contents(mine)["b.ipynb"] == contents(new)["b.ipynb"]
    (mine / "a.ipynb").write_text("work on the newest version")
    assert run() == []


@pytest.mark.parametrize("receipt", [b"", b"[1]", b"\xff", b'{"a.ipynb": []}'])
def test_a_damaged_receipt_costs_no_work(install, mine, run, receipt):
    install(a="1", b="1")
    run()
    (mine / "a.ipynb").write_text("mine")
    (mine / lab.RECEIPT).write_bytes(receipt)
    run()
    assert (mine / "a.ipynb").read_text() == "mine"
    assert list(json.loads((mine / lab.RECEIPT).read_bytes())) == ["b.ipynb"]


@pytest.mark.skipif(os.name != "posix", reason="making a link needs rights elsewhere")
def test_links_folders_and_pipes_are_left_alone(install, mine, run, tmp_path):
    record_release.main("1.0", old := install(a="1", b="1", c="1", d="1"))
    teachers = shutil.copytree(old, tmp_path / "teacher")
    mine.mkdir()
    (mine / "a.ipynb").symlink_to(teachers / "a.ipynb")
    (mine / "b.ipynb").symlink_to("nowhere")
    (mine / "c.ipynb").mkdir()
    os.mkfifo(mine / "d.ipynb")
    before = {path: path.lstat().st_ino for path in mine.iterdir()}, contents(teachers)
    install(a="2", b="2", c="2", d="2")
    run()
    assert ({path: path.lstat().st_ino for path in mine.iterdir()}, contents(teachers)) == before


def test_a_full_disk_leaves_the_old_copy_and_lets_the_learner_in(install, mine, run, monkeypatch):
    old = contents(install(a="1"))
    run()
    install(a="2")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert run()[0].endswith("as they are: a.ipynb.") and contents(mine) == old


def test_an_unchanged_copy_from_any_release_is_refreshed(install, mine, run):
    mine.mkdir()
    for version, name in (("1.0", "a.ipynb"), ("2.0", "b.ipynb"), ("3.0", "c.ipynb")):
        record_release.main(version, old := install(a=version, b=version, c=version))
        shutil.copy(old / name, mine)
    new = install(a="4", b="4", c="4")
    run()
    assert contents(mine) == contents(new)


def test_this_version_is_recorded():
    releases = json.loads(lab.RELEASES.read_bytes())
    assert list(releases)[-1] == llamalab.__version__, "run python -m tools.record_release VERSION notebooks"
    lessons = json.loads(record_release.LAST_RELEASE.read_bytes())
    assert [f"{name}.ipynb" for name in lessons] == list(releases[llamalab.__version__])


@pytest.mark.parametrize(
    ("version", "digest"), [("0.1.0", "bf03f119e67167fe"), ("0.2.0", "037b5ebfb26cafe0")]
)
def test_the_hashes_of_a_releases_lessons_never_change(version, digest):
    """Learners still have those copies. Each digest is that of the hashes of the release's own notebooks."""
    hashes = json.loads(lab.RELEASES.read_bytes())[version]
    assert hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest().startswith(digest)
