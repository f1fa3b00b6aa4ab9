"""The memory that an engine's cache takes for one sequence. Engines differ in what they do about windows."""

from llamalab._errors import LlamalabError, one_of
from llamalab.files.tensor import BLOCKS, stored_bytes
from llamalab.model.cache import cache_layout
from llamalab.model.config import CACHE_TYPES, Config
from llamalab.model.families import family_of

ENGINES = {"llama.cpp": (*CACHE_TYPES, "q8_0"), "llamalab": tuple(CACHE_TYPES)}  # and the types of each
BATCH = 512  # the tokens of one pass in llama.cpp, which need room beside a window


def cache_types(config: Config, engine: str) -> tuple[str, ...]:
    """Those that the engine has, and whose blocks divide this model's heads."""
    offered = ENGINES[one_of("engine", engine, tuple(ENGINES))]
    return tuple(name for name in offered if config.head_size % BLOCKS[name.upper()][0] == 0)


def cache_size(config: Config, context: int, cache_type: str, engine: str) -> int:
    """The bytes of keys and values for so many tokens, and of any recurrent states, which stay F32."""
    cache_type = cache_type.lower() if isinstance(cache_type, str) else cache_type
    if cache_type not in (usable := cache_types(config, engine)) and cache_type in ENGINES[engine]:
        raise LlamalabError(
            f"A {cache_type} cache cannot hold heads of {config.head_size}. Choose {' or '.join(usable)}."
        )
    kind = one_of(f"cache_type in {engine}", cache_type, usable).upper()
    layout = cache_layout(config)
    total = layout.state_bytes
    for block, stores in zip(config.by_block, layout.blocks, strict=True):
        slots = min(context, block.window + BATCH) if block.window and rolls(config, engine) else context
        total += sum(slots * stored_bytes(store.shape, kind) for store in stores if store.per_slot)
    return total


def rolls(config: Config, engine: str) -> bool:
    """Whether a block with a window reuses its slots. llamalab's does not, so that it can be cut back."""
    return engine == "llama.cpp" and family_of(config).rolling_cache
