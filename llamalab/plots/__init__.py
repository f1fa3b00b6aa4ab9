"""Data in, matplotlib Figure out. docs/course-api.md describes each name."""

from llamalab.course.map import course_map
from llamalab.drawing.style import COLORS, subplots
from llamalab.plots.architecture import model_diagram
from llamalab.plots.diagrams import diagram
from llamalab.plots.divergence import trace_distance
from llamalab.plots.inside import attention_map, best_guesses
from llamalab.plots.losses import loss_by_position
from llamalab.plots.memory import file_map, memory_bars
from llamalab.plots.rope import rope_models, rope_schemes
from llamalab.plots.speed import roofline, time_by_operation
from llamalab.plots.tokens import next_tokens
from llamalab.plots.warps import warp_reads

__all__ = [
    "COLORS",
    "attention_map",
    "best_guesses",
    "course_map",
    "diagram",
    "file_map",
    "loss_by_position",
    "memory_bars",
    "model_diagram",
    "next_tokens",
    "roofline",
    "rope_models",
    "rope_schemes",
    "subplots",
    "time_by_operation",
    "trace_distance",
    "warp_reads",
]
