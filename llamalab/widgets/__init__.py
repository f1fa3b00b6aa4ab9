"""Things to play with in a notebook, each made in one call. docs/course-api.md describes each name."""

from llamalab.widgets.bits import BitInspector
from llamalab.widgets.chat import Chat
from llamalab.widgets.explorer import GGUFExplorer
from llamalab.widgets.memory import MemoryComparison
from llamalab.widgets.rope_dials import RopeDials
from llamalab.widgets.rope_scaling import ScalingExplorer
from llamalab.widgets.sampling import SamplingDials
from llamalab.widgets.token_text import TokenChips, live
from llamalab.widgets.workbench import Workbench

__all__ = [
    "BitInspector",
    "Chat",
    "GGUFExplorer",
    "MemoryComparison",
    "RopeDials",
    "SamplingDials",
    "ScalingExplorer",
    "TokenChips",
    "Workbench",
    "live",
]
