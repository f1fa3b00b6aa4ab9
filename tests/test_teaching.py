"""The list of lessons, the README and the teacher's guide say what the notebooks say."""

import re

import pytest

from llamalab.course.syllabus import LESSONS
from llamalab.exercises.checker.catalog import exercises_of
from tests.support import ROOT, tiny
from tools.record_release import sources
from tools.write_lesson_tables import TABLES, updated

PAGE = (ROOT / "docs/teaching.md").read_text(encoding="utf-8")
HOURS = {"an": 60, "two": 120, "two and a half": 150, "three": 180}  # in minutes


def test_the_list_of_lessons_names_every_notebook_and_every_module_of_exercises():
    assert [lesson.file_name for lesson in LESSONS] == sorted(p.name for p in ROOT.glob("notebooks/*.ipynb"))
    modules = sorted(path.stem for path in ROOT.glob("llamalab/course/lessons/lesson*.py"))
    assert [f"lesson{lesson.number}" for lesson in LESSONS] == modules


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.number)
def test_the_list_has_each_notebooks_title_time_and_exercises(lesson):
    path = ROOT / "notebooks" / lesson.file_name
    code, prose = ("\n".join(sources(path, kind)) for kind in ("code", "markdown"))
    assert prose.startswith(f"# {lesson.heading}\n")
    digits, words = re.search(r"(?:takes about|Allow) (?:(\d+) minutes|([a-z ]+?) hour)", prose).groups()
    assert lesson.minutes == (int(digits) if digits else HOURS[words])
    checked = re.findall(r'exercises\.check\("(\w+)"', code)
    assert checked == [exercise.name for exercise in exercises_of(lesson)]
    assert set(lesson.builds_on) <= {earlier.number for earlier in LESSONS[: LESSONS.index(lesson)]}


@pytest.mark.parametrize("page", TABLES, ids=lambda page: page.name)
def test_the_tables_of_lessons_are_up_to_date(page):
    assert page.read_text(encoding="utf-8") == updated(page), "run python -m tools.write_lesson_tables"


def test_the_answer_key_prints_a_fault_for_each_learner(monkeypatch, capsys):
    model = tiny()
    monkeypatch.setattr("llamalab.load", lambda backend: model)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert len(re.findall(r"^\d+ The fault: \w", capsys.readouterr().out, re.MULTILINE)) == 30


def test_each_term_in_the_glossary_is_in_the_lesson_that_it_links_to():
    glossary = (ROOT / "docs/glossary.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.+?) \|.*\]\(\.\./(.+?)\) \|$", glossary, re.MULTILINE)
    terms = [term.lower() for term, _ in rows]
    assert terms == sorted(set(terms))
    prose = {file: " ".join(" ".join(sources(ROOT / file, "markdown")).lower().split()) for _, file in rows}
    assert len(rows) == glossary.count("notebooks/") > 0
    assert [term for term, file in rows if re.split(r",| \(", term.lower())[0] not in prose[file]] == []
