"""The KV cache: what attention needs to remember of the tokens so far."""

import math
from collections.abc import Callable

from llamalab._display import size_text
from llamalab._errors import LlamalabError, whole_number
from llamalab._memory import require_memory
from llamalab.backends.contract import Backend, Value
from llamalab.model.config import Config


def storage_shape(config: Config) -> tuple[int, ...]:
    return config.blocks, 2, config.kv_heads, config.context, config.head_size


def require_room(shape: tuple[int, ...], require: Callable[[int, str, str], None] = require_memory) -> None:
    require(4 * math.prod(shape), f"A cache for context={shape[3]:,}", "Load with a smaller context.")


class Cache:
    """The keys and values of every block, in float32. Make one with `model.new_cache()`.

    Slot `i` holds the `i`-th token that was fed. Its position, which RoPE has already turned into its
    key, may be any number.
    """

    def __init__(self, backend: Backend, storage: Value) -> None:
        self._backend, self._storage = backend, storage
        self._entries: list[tuple[int, int]] = []  # (token id, position) for each slot in use

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        """The size of the cache with all its slots, used or not."""
        return 4 * math.prod(self._storage.shape)

    def copy(self) -> "Cache":
        """A cache that goes its own way from here."""
        require_room(self._storage.shape, self._backend.require_memory)
        twin = Cache(self._backend, self._backend.copy_storage(self._storage, len(self)))
        twin._entries = self._entries.copy()
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict) -> "Cache":
        return self.copy()

    def truncate(self, n: int) -> None:
        """Forget all but the first `n` tokens."""
        if whole_number("The length to truncate to", n) > len(self):
            raise LlamalabError(f"The cache holds {len(self)} tokens, so it cannot be cut to {n}.")
        del self._entries[n:]

    def _begins_with(self, entries: list[tuple[int, int]]) -> bool:
        """Slots are only cut off or added. So if the very same last entry is there, so are the others."""
        last = len(entries) - 1
        if 0 <= last < len(self) and self._entries[last] is entries[last]:
            return True
        return self._entries[: last + 1] == entries

    def _shared_prefix(self, ids: list[int]) -> int:
        """How many of `ids` the cache already holds, at positions 0, 1, 2, ..."""
        for slot, (entry, token) in enumerate(zip(self._entries, ids, strict=False)):
            if entry != (token, slot):
                return slot
        return min(len(self), len(ids))

    def __repr__(self) -> str:
        return (
            f"<Cache {len(self):,} of {self._storage.shape[3]:,} tokens, {size_text(self.nbytes)} when full>"
        )
