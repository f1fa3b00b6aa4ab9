"""Data in, matplotlib Figure out. docs/course-api.md describes each name."""

from llamalab.plots.style import COLORS, subplots

__all__ = [
    "COLORS",
    "subplots",
]
