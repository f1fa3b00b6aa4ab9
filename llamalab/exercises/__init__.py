"""Checks, hints and solutions for the lessons' exercises. docs/course-api.md describes each name."""

from llamalab.exercises.desk import check, hint, results, solution, working
from llamalab.exercises.texts import passage

__all__ = ["check", "hint", "passage", "results", "solution", "working"]
