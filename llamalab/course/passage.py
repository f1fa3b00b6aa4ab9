"""Text for the lessons' experiments, which must need no file beside them."""

from importlib.resources import files


def passage() -> str:
    """Five paragraphs of plain English about a lighthouse, written for this course."""
    return files("llamalab.course").joinpath("passage.txt").read_text(encoding="utf-8")
