"""Which thread of a GPU's warp reads which address."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from llamalab._display import printable
from llamalab._errors import LlamalabError, brief, whole_number
from llamalab.drawing.style import COLORS, FAINT, INK, PAPER, scaled, subplots
from llamalab.model.model import Model

WARP, SECTOR = 32, 32  # threads; the bytes that memory delivers together
Reads = Mapping[str, tuple[Any, int]]


def ladder_reads(row_length: int) -> Reads:
    """The first load of the first warp, in each step of backends/cuda/ladder.py."""
    lane = np.arange(WARP)
    return {
        "thread per row": (lane * 2 * row_length, 2),
        "warp per row": (lane * 2, 2),
        "16-byte loads": (lane * 16, 16),
    }


def warp_reads(reads: Model | Reads) -> Figure:
    """The sectors that one load fetches, with each thread's number on the bytes that it asked for.

    reads: `{title: (each thread's address, the bytes that each reads)}`; or a model, for the three steps
    of the ladder on rows of its width in F16.
    """
    if isinstance(reads, Model):
        reads = ladder_reads(reads.config.dim)
    if not isinstance(reads, Mapping) or not reads:
        raise LlamalabError(f"Expected a model, or {{title: (addresses, bytes)}}, not {brief(reads)}.")
    loads = [_checked(title, load) for title, load in reads.items()]
    sectors = [np.unique((addresses[:, None] + np.arange(size)) // SECTOR) for addresses, size in loads]
    lines = max(map(len, sectors))
    inches = scaled(0.3 + 2.9 * len(loads)), scaled(1.25 + 0.135 * lines)
    figure, axes = subplots(1, len(loads), size=inches, squeeze=False)
    for ax, title, (addresses, size), fetched in zip(axes[0], reads, loads, sectors, strict=True):
        _draw(ax, addresses, size, fetched.tolist())
        wanted = len(np.unique(addresses[:, None] + np.arange(size)))
        count = f"{len(fetched)} sector{'s' * (len(fetched) > 1)}"
        words = f"{printable(str(title))}\n{count}, for {wanted} bytes"
        ax.set_title(words, size=scaled(10.5), loc="left", parse_math=False)
        ax.set(xlim=(0, SECTOR), ylim=(lines - 0.4, -0.6), xticks=range(0, SECTOR + 1, 8))
        ax.set_xlabel("byte in the sector")
    axes[0, 0].set_ylabel("address of the sector (bytes)")
    return figure


def _draw(ax: Axes, addresses: np.ndarray, size: int, sectors: list[int]) -> None:
    lines = range(len(sectors))
    ax.barh(lines, SECTOR, 0.88, color=FAINT)
    for thread, address in enumerate(addresses.tolist()):
        color, ink = (COLORS["sky"], INK) if thread % 2 else (COLORS["blue"], PAPER)
        for sector in range(address // SECTOR, (address + size - 1) // SECTOR + 1):
            start, end = max(address - sector * SECTOR, 0), min(address + size - sector * SECTOR, SECTOR)
            line = sectors.index(sector)
            ax.add_patch(Rectangle((start, line - 0.44), end - start, 0.88, color=color, linewidth=0))
            ax.text(
                (start + end) / 2,
                line + 0.06,
                str(thread),
                ha="center",
                va="center",
                size=scaled(6.5),
                color=ink,
            )
    ax.set_yticks(lines, [f"{SECTOR * sector:,}" for sector in sectors], size=scaled(7))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def _checked(title: str, load: Any) -> tuple[np.ndarray, int]:
    try:
        addresses, size = np.asarray(load[0]), load[1]
    except (TypeError, LookupError, ValueError):
        raise LlamalabError(f"{brief(title)} must be (addresses, bytes), not {brief(load)}.") from None
    if addresses.dtype.kind not in "iu" or addresses.ndim != 1 or not 0 < len(addresses) <= WARP:
        raise LlamalabError(f"{brief(title)} needs one whole address for each of up to {WARP} threads.")
    if whole_number("The bytes of a load", size, 1) > SECTOR:
        raise LlamalabError(f"One load reads at most {SECTOR} bytes, not {size}.")
    return addresses.astype(np.int64), int(size)
