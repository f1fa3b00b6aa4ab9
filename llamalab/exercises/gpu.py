"""Launch your own CUDA kernels, on a GPU or in a simulator. docs/course-api.md describes each name."""

from llamalab.exercises.checker.notes import Source
from llamalab.kernel_runner.launching import launch, name, source_text

__all__ = ["launch", "name", "source"]


def source(function: str) -> Source:
    """Show a function of the GPU backend, such as "ladder.warp_per_row"."""
    return Source(source_text(function))
