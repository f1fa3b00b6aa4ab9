"""Data in, matplotlib Figure out. docs/course-api.md describes each name."""

from llamalab.plots.course import course_map
from llamalab.plots.memory import file_map, memory_bars
from llamalab.plots.rope import rope_models, rope_schemes
from llamalab.plots.style import COLORS, subplots
from llamalab.plots.tokens import next_tokens

__all__ = [
    "COLORS",
    "course_map",
    "file_map",
    "memory_bars",
    "next_tokens",
    "rope_models",
    "rope_schemes",
    "subplots",
]
