"""The two ways into a running forward pass: watch or edit its values, and replace its operations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from llamalab._display import html_table, size_text
from llamalab._errors import LlamalabError, brief
from llamalab._memory import require_memory
from llamalab.backends.contract import Backend, Value
from llamalab.backends.recording import RESULT_SHAPES
from llamalab.files.blocks import Array

Edits = Mapping[str, Callable[[Array], Array]]


class Trace(Mapping[str, Array]):
    """NumPy arrays by name, in the order in which they were computed."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays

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


class Tracer:
    """The `see` of a traced forward pass."""

    def __init__(self, backend: Backend, keep: str | Iterable[str] | None, edits: Edits | None) -> None:
        patterns: Any = ["*"] if keep is None else [keep] if isinstance(keep, str) else keep
        self.keep = list(patterns) if isinstance(patterns, Iterable) else [patterns]
        if not all(isinstance(pattern, str) for pattern in self.keep):
            raise LlamalabError(f'keep must be patterns of names, like ["blk.*.out"], not {brief(keep)}.')
        self.edits = {} if edits is None else edits
        if not isinstance(self.edits, Mapping) or not all(
            isinstance(pattern, str) and callable(edit) for pattern, edit in self.edits.items()
        ):
            raise LlamalabError(f"edits must be a dict from patterns to functions, not {brief(edits)}.")
        self.backend = backend
        self.arrays: dict[str, Array] = {}

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Given every name and its shape, refuse a mistyped pattern or a trace too large to hold."""
        for pattern in [*self.keep, *self.edits]:
            if not any(fnmatchcase(name, pattern) for name in shapes):
                names = ", ".join(n for n in shapes if n.startswith("blk.0.") or not n.startswith("blk."))
                raise LlamalabError(
                    f"Nothing in the trace is named {brief(pattern)}. The names are like: {names}."
                )
        sizes = {name: 4 * int(np.prod(shape)) for name, shape in shapes.items()}
        nbytes = sum(size for name, size in sizes.items() if self.keeps(name)) + 4 * max(sizes.values())
        require_memory(nbytes, "This trace", "Trace fewer tokens, or name fewer arrays with keep=.")

    def keeps(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.keep)

    def __call__(self, name: str, value: Value) -> Value:
        for pattern, edit in self.edits.items():
            if fnmatchcase(name, pattern):
                edited = edit(self.backend.to_numpy(value).copy())
                value = self.backend.from_numpy(_checked(edited, value.shape, f"The edit of {name}"))
        if self.keeps(name):
            self.arrays[name] = self.backend.to_numpy(value).copy()
        return value


class ReplacedOps:
    """A backend's operations, some of them swapped for functions on NumPy arrays."""

    def __init__(self, backend: Backend, replacements: dict[str, Callable[..., Array]]) -> None:
        self.backend, self.replacements = backend, replacements

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if op not in self.replacements:
            return getattr(self.backend.ops, op)

        def call(*args: Value) -> Value:
            result = self.replacements[op](*map(self.own_copy, args))
            return self.backend.from_numpy(_checked(result, RESULT_SHAPES[op](*args), f"Your {op}"))

        return call

    def own_copy(self, arg: Value) -> Any:
        """A function that works in place must not reach the weights, the cache or the residual stream."""
        if isinstance(arg, str | float | int):
            return arg
        array = self.backend.to_numpy(arg)
        return array.copy() if array is arg else array


def _checked(result: Any, shape: tuple[int, ...], who: str) -> Array:
    if not isinstance(result, np.ndarray) or result.dtype.kind not in "fiub":
        raise LlamalabError(f"{who} must return a NumPy array of real numbers, but returned {brief(result)}.")
    if result.shape != shape:
        raise LlamalabError(f"{who} must return the shape {shape}, but returned {result.shape}.")
    return np.array(result, np.float32, order="C")
