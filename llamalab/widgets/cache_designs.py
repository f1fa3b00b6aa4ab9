"""The size of a cache against the length of the text, if one model were built to each design."""

from typing import Any

import numpy as np

from llamalab._display import printable
from llamalab.model.config import Config
from llamalab.sizing.outlines import MemorySource, outline_of
from llamalab.widgets.moving import MovingFigure, Slider

LENGTHS = 2 ** np.arange(4, 21)
WINDOWS, PERIODS = [128, 512, 1024, 4096], [2, 4, 6]
LATENT_HEADS = 4.5  # the vector that latent attention keeps, in head sizes, as its paper chose
F16, F32 = 2, 4  # bytes: of a key's or a value's numbers, and of a state's


def cache_sizes(config: Config, kv_heads: int, window: int, period: int) -> dict[str, np.ndarray]:
    """Bytes at each of LENGTHS. Where designs are mixed, one block in `period` has full attention."""
    head = config.head_size * F16
    grouped = 2 * kv_heads * head  # for one token in one block
    state = np.full(len(LENGTHS), config.heads * config.head_size**2 * F32)
    full = config.blocks // period
    others = config.blocks - full
    return {
        "multi-head": config.blocks * 2 * config.heads * head * LENGTHS,
        "grouped-query": config.blocks * grouped * LENGTHS,
        "latent": config.blocks * LATENT_HEADS * head * LENGTHS,
        "windows": grouped * (full * LENGTHS + others * np.minimum(LENGTHS, window)),
        "hybrid": full * grouped * LENGTHS + others * state,
        "recurrent": config.blocks * state,
    }


class CacheDesigns(MovingFigure):
    """source: whose sizes to use. Anything that `measure.memory_table` takes. No weights are read."""

    script = "cache_designs.js"

    def __init__(self, source: MemorySource = "llama-3.1-8b") -> None:
        outline = outline_of(source)
        self._name, self._config = printable(outline.name), outline.known_config("its heads are not known")
        heads = self._config.heads
        groupings = [count for count in range(1, heads + 1) if heads % count == 0]
        lengths = LENGTHS.tolist()
        self._choices = (
            Slider("kv_heads", groupings, self._config.kv_heads, label="KV heads", runs="ahead"),
            Slider("window", WINDOWS, 1024, runs="ahead"),
            Slider(
                "period",
                PERIODS,
                4,
                label="full attention",
                labels=[f"1 in {n}" for n in PERIODS],
                runs="ahead",
            ),
        )
        super().__init__(Slider("tokens", lengths, 32_768, runs="browser"), *self._choices)

    def _data(self) -> dict[str, Any]:
        config = self._config
        sizes = cache_sizes(config, *(choice.value for choice in self._choices))
        caption = (
            f"Each design with the sizes of {self._name}: {config.blocks} blocks of {config.heads} heads of "
            f"{config.head_size}. Keys and values are F16, and states F32. “Windows” and “hybrid” keep "
            "grouped-query attention over the whole text in some blocks."
        )
        curves = [curve.astype(int).tolist() for curve in sizes.values()]
        return {"lengths": LENGTHS.tolist(), "names": list(sizes), "sizes": curves, "caption": caption}
