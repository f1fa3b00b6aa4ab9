"""Write the tables of lessons in the README and the teacher's guide, from llamalab/course/syllabus.py.

python -m tools.write_lesson_tables
"""

from pathlib import Path

from llamalab.course.syllabus import PARTS
from llamalab.exercises.checker.catalog import exercises_of

ROOT = Path(__file__).parents[1]


def for_learners(lesson):
    return {
        "Lesson": f"[{lesson.label}](notebooks/{lesson.file_name})",
        "Its question": lesson.question,
        "Minutes": str(lesson.minutes),
    }


def for_teachers(lesson):
    return {
        "Lesson": f"[{lesson.label}](../notebooks/{lesson.file_name})",
        "Minutes": str(lesson.minutes),
        "Builds on": ", ".join(lesson.builds_on),
        "Afterwards a learner can": lesson.outcome,
        "Exercises": ", ".join(f"`{exercise.name}`" for exercise in exercises_of(lesson)),
    }


TABLES = {ROOT / "README.md": for_learners, ROOT / "docs" / "teaching.md": for_teachers}


def table(rows):
    def line(cells):
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)

    return "\n".join([line(rows[0]), "|" + "---|" * len(rows[0]), *(line(row.values()) for row in rows)])


def updated(page):
    """The page's text, with a fresh table in place of the first one under each part's heading."""
    text = page.read_text(encoding="utf-8")
    for heading, lessons in PARTS.items():
        start = text.index("\n| Lesson |", text.index(f"\n### {heading}\n")) + 1
        end = text.index("\n\n", start)
        text = text[:start] + table([TABLES[page](lesson) for lesson in lessons]) + text[end:]
    return text


if __name__ == "__main__":
    for page in TABLES:
        page.write_text(updated(page), encoding="utf-8", newline="\n")
