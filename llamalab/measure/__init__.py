"""Measurements: speed, memory, bandwidth, and the sizes of well-known models."""

from llamalab.measure.accounting import memory_table
from llamalab.measure.benchmark import bandwidth, benchmark
from llamalab.measure.layouts import compare_layouts
from llamalab.measure.shapes import SHAPES, Shape, random_model

__all__ = ["SHAPES", "Shape", "bandwidth", "benchmark", "compare_layouts", "memory_table", "random_model"]
