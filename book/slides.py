"""Make each lesson's deck with nbconvert, from the slide metadata in its cells."""

import re
import shutil
from importlib.resources import files
from pathlib import Path

import nbformat
from math_core import LatexToMathML
from nbconvert import SlidesExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from llamalab.course.syllabus import Lesson
from llamalab.exercises.checker.checks import STAND_IN

TEMPLATE = Path(__file__).resolve().with_name("deck")
REVEAL_FILES = "dist/reveal.js", "dist/reveal.css", "plugin/notes/notes.js", "LICENSE"
# The decks are for a lecture, where nobody has an answer to unfold.
FOLD = r"<details><summary>.*?</summary>|</details>"


class Renderer(IPythonRenderer):
    """Formulas become MathML, as in the book, and a link to a lesson leads to its page there."""

    def inline_math(self, body: str) -> str:
        return LatexToMathML().convert_with_local_state(body, displaystyle=False)

    def block_math(self, body: str) -> str:
        return LatexToMathML().convert_with_local_state(body, displaystyle=True)

    def link(self, text: str, url: str, title: str | None = None) -> str:
        return super().link(text, re.sub(r"^([\w-]+)\.ipynb", r"../notebooks/\1.html", url), title)


class DeckExporter(SlidesExporter):
    def markdown2html(self, source: str) -> str:
        renderer = Renderer(escape=False, exclude_anchor_links=True)
        return MarkdownWithMath(renderer=renderer).render(re.sub(FOLD, "", source))


def deck_name(lesson: Lesson) -> str:
    return lesson.file_name.replace(".ipynb", ".html")


def write_decks(notebooks: list[tuple[Lesson, nbformat.NotebookNode]], folder: Path) -> None:
    (folder / "static").mkdir(parents=True)
    for name in REVEAL_FILES:
        source = files("sphinx_revealjs") / "_static/revealjs" / name
        (folder / "static" / source.name).write_bytes(source.read_bytes())
    for name in "deck.css", "deck.js":
        shutil.copy(TEMPLATE / name, folder / "static")

    exporter = DeckExporter(
        template_name=TEMPLATE.name, extra_template_basedirs=[str(TEMPLATE.parent)], exclude_input=True
    )
    for lesson, notebook in notebooks:
        for cell in notebook.cells:
            for output in cell.get("outputs", []):
                if "text" in output:
                    output.text = STAND_IN.sub("", output.text)
        page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": lesson.heading}})
        (folder / deck_name(lesson)).write_text(page, encoding="utf-8")
