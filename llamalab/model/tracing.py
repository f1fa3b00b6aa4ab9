"""The values inside a forward pass, by name: choosing some by pattern, and holding them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from llamalab._display import html_table, size_text
from llamalab._errors import LlamalabError, brief
from llamalab.backends.operations import Pairing
from llamalab.files.blocks import Array


class Trace(Mapping[str, Array]):
    """NumPy arrays by name, in the order in which they were computed."""

    def __init__(self, arrays: dict[str, Array], pairing: Pairing | None = None) -> None:
        """`pairing` says how RoPE pairs the values of q and k, for comparing them with another engine's."""
        self._arrays, self._pairing = arrays, pairing

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"<Trace {len(self)} arrays, {size_text(sum(array.nbytes for array in self.values()))}>"

    def _repr_html_(self) -> str:
        return html_table(repr(self)[1:-1], [(name, a.shape) for name, a in self.items()], ("name", "shape"))


def kept_names(keep: Any, names: Collection[str]) -> list[str]:
    patterns: Any = ["*"] if keep is None else [keep] if isinstance(keep, str) else keep
    patterns = list(patterns) if isinstance(patterns, Iterable) else [patterns]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise LlamalabError(f'keep must be patterns of names, like ["blk.*.out"], not {brief(keep)}.')
    wanted = {name for pattern in patterns for name in matching_names(pattern, names)}
    return [name for name in names if name in wanted]


def matching_names(pattern: str, names: Collection[str]) -> list[str]:
    if found := [name for name in names if fnmatchcase(name, pattern)]:
        return found
    examples = {
        name.split(".", 2)[2] if name.startswith("blk.") else name: name for name in reversed([*names])
    }
    like = ", ".join(name for name in names if name in examples.values())
    raise LlamalabError(f"Nothing in the trace is named {brief(pattern)}. The names are like: {like}.")
