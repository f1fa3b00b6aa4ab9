"""Measurements: speed, memory bandwidth, and the sizes of well-known models."""

from llamalab.measure.benchmark import bandwidth, benchmark
from llamalab.measure.shapes import SHAPES, Shape, random_model

__all__ = ["SHAPES", "Shape", "bandwidth", "benchmark", "random_model"]
