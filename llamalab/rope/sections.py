"""M-RoPE: in a model that also reads images, each pair is rotated by one of three positions.

A patch of an image has a time, a height and a width. A token of text has the same number for all three, so
for text M-RoPE is plain RoPE. A model states how many pairs each position gets, and its type decides which.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from llamalab._errors import brief, warn
from llamalab.files.metadata import Metadata
from llamalab.rope import architectures

AXES = TIME, HEIGHT, WIDTH = "time", "height", "width"
RUNS, INTERLEAVED, TIME_LAST = "runs", "interleaved", "time last"
Sections = tuple[str, ...]  # each pair's axis

# By layout and default counts, the model types in transformers that have M-RoPE.
_MODEL_TYPES = {
    (
        RUNS,
        (16, 24, 24),
    ): "paddleocr_vl_text qwen2_5_omni_talker qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text",
    (RUNS, (8, 12, 12)): "glm4v_moe_text glm4v_text glm_image_text glm_ocr_text",
    (INTERLEAVED, (24, 20, 20)): """
        cosmos3_edge_text qwen3_omni_moe_talker_text qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text
    """,
    (INTERLEAVED, (11, 11, 10)): "qwen3_5_moe_text qwen3_5_text qwen4_exp_text qwen4_moe_text qwen4_text",
    (INTERLEAVED, (12, 10, 10)): "hy_v4_vl_text",
    (TIME_LAST, (22, 22, 20)): "ernie4_5_vl_moe_text",
}
MODEL_TYPES = {name: usual for usual, names in _MODEL_TYPES.items() for name in names.split()}


def assign_axes(counts: Sequence[int], pairs: int, layout: str) -> Sections | None:
    """Each pair's axis, from fast to slow, or None if these counts cannot be laid out that way."""
    if len(counts) < 3 or any(counts[3:]) or min(counts) < 0:  # GGUF pads them with a zero
        return None
    if layout == INTERLEAVED:  # the axes take turns, and time gets whatever is left at the end
        return tuple(AXES[pair % 3] if pair < 3 * counts[pair % 3] else TIME for pair in range(pairs))
    if sum(counts) != pairs:
        return None
    if layout == TIME_LAST:  # ERNIE counts height, width and time, and alternates the first two
        return (HEIGHT, WIDTH) * counts[0] + (TIME,) * counts[2] if counts[0] == counts[1] else None
    return (TIME,) * counts[0] + (HEIGHT,) * counts[1] + (WIDTH,) * counts[2]


def sections_from_config(model_type: str, keys: Metadata, pairs: int) -> Sections | None:
    flagged = INTERLEAVED if keys.get("mrope_interleaved") else RUNS
    layout, usual = MODEL_TYPES.get(model_type, (flagged, ()))
    key = "xdrope_section" if "xdrope_section" in keys else "mrope_section"
    if key not in keys:
        return assign_axes(usual, pairs, layout)
    return _stated(keys, key, pairs, None if model_type == "hunyuan_vl_text" else layout)


def sections_from_gguf(architecture: str, keys: Metadata, pairs: int) -> Sections | None:
    key = "rope.dimension_sections"
    if not any(keys.items(key, int, default=[])):
        return None
    is_interleaved = architecture in architectures.INTERLEAVED or keys.get("rope.mrope_interleaved")
    layout = INTERLEAVED if is_interleaved else RUNS
    return _stated(keys, key, pairs, None if architecture == "hunyuan_vl" else layout)


def _stated(keys: Metadata, key: str, pairs: int, layout: str | None) -> Sections | None:
    """Hunyuan has no `layout`: it shares out single values, so that a pair may have two axes."""
    counts = keys.items(key, int, float)
    sections = assign_axes([int(count) for count in counts], pairs, layout) if layout else None
    if sections is None:
        warn(
            f"{keys.label(key)} is {brief(counts)}, which does not give each of the {pairs} pairs one of "
            "time, height and width. The sections are left out. They do not affect text."
        )
    return sections


def sections_text(sections: Sections) -> str:
    """Such as "16 time, 24 height, 24 width, in runs"."""
    counts = Counter(sections)
    is_in_runs = len(list(groupby(sections))) == len(counts)
    shares = ", ".join(f"{count} {axis}" for axis, count in counts.items())
    return f"{shares}, {'in runs' if is_in_runs else 'interleaved'}"
