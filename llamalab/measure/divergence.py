"""How far one run's activations are from another's, and where they first part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from llamalab._display import printable
from llamalab._errors import LlamalabError, brief, number

Activations = Mapping[str, Any] | Sequence[Mapping[str, Any]]
TOLERANCE = 1e-4
# These are (heads, tokens, seen), and each has its value for a key that the token cannot see.
BY_HEAD = {"attn_scores": -np.inf, "attn_weights": 0.0}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Made by `compare_traces`."""

    distances: dict[str, np.ndarray]  # one for each token, by name, in the healthy trace's order
    tolerance: float
    _rows: dict[str, tuple[np.ndarray, np.ndarray]]  # healthy and suspect, each (tokens, values)
    _misshapen: dict[str, str]
    _unmatched: list[str]

    @property
    def first(self) -> tuple[str, int] | None:
        """The earliest name that is out of tolerance, and its earliest such token."""
        for name, distances in self.distances.items():
            if (wrong := distances > self.tolerance).any():
                return name, int(wrong.argmax())
        return None

    def __repr__(self) -> str:
        names = list(self.distances)
        if self.first is None:
            worst = max(distances.max() for distances in self.distances.values())
            count = "The one value agrees" if len(names) == 1 else f"All {len(names)} values agree"
            text = f"{count}. The largest distance is {worst:.1e}, and the tolerance {self.tolerance:.0e}."
        else:
            name, token = self.first
            text = f"The first divergence is in {name}, at token {token}: {self._finding(name, token)}."
            if index := names.index(name):
                text += f" Everything up to {names[index - 1]} agrees."
        if self._unmatched:
            text += f" Not compared, as the healthy trace has no such names: {brief(self._unmatched)}."
        return printable(text)

    def _finding(self, name: str, token: int) -> str:
        healthy, suspect = self._rows[name]
        notes = []
        if token < min(len(healthy), len(suspect)) and healthy.shape[1] == suspect.shape[1]:
            due, found = (np.sum(~np.isfinite(rows[token])) for rows in (healthy, suspect))
            if healthy.dtype.kind != "f" and healthy.shape[1] == 1:
                notes.append(f"it is {suspect[token, 0]} and should be {healthy[token, 0]}")
            elif due == found:
                notes.append(f"the distance is {self.distances[name][token]:.1e}")
            else:
                notes.append(f"the row has {found} infinite or NaN values and should have {due}")
        return "; ".join(notes + ([self._misshapen[name]] if name in self._misshapen else []))

    def _repr_html_(self) -> str:
        style = f"border-left:4px solid {'#D55E00' if self.first else '#009E73'};padding:4px 10px"
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{escape(repr(self))}</div>'


def compare_traces(healthy: Activations, suspect: Activations, *, tolerance: float = TOLERANCE) -> Comparison:
    """For each name in both, and each token: the length of the difference over the healthy row's length.

    Either side is arrays by name, as `model.trace` gives them, or a list of those for successive steps.
    """
    tolerance = number("tolerance", tolerance, above=0)
    ours, theirs = _by_name(healthy, "healthy"), _by_name(suspect, "suspect")
    distances, rows, misshapen = {}, {}, {}
    for name in (name for name in ours if name in theirs):
        right = _joined(name, ours[name], "healthy")
        found = _joined(name, [_unbatched(step, right) for step in theirs[name]], "suspect")
        rows[name] = a, b = _token_rows(name, right), _token_rows(name, found)
        distances[name] = np.full(max(len(a), len(b)), np.inf)
        if a.shape != b.shape:
            misshapen[name] = f"the shape is {found.shape} and should be {right.shape}"
        if a.shape[1] == b.shape[1]:
            both = min(len(a), len(b))
            distances[name][:both] = _distances(a[:both], b[:both])
    if not distances:
        raise LlamalabError(
            f"The traces have no name in common. The healthy one has {brief(list(ours))}, "
            f"and the suspect has {brief(list(theirs))}."
        )
    return Comparison(distances, tolerance, rows, misshapen, [name for name in theirs if name not in ours])


def _distances(healthy: np.ndarray, suspect: np.ndarray) -> np.ndarray:
    if healthy.dtype.kind != "f":  # ids are right or wrong: no token is near another
        return (healthy != suspect).any(axis=1).astype(float)
    masked = np.isinf(healthy) & (healthy == suspect)
    a, b = (np.where(masked, 0, x).astype(np.float64) for x in (healthy, suspect))
    with np.errstate(all="ignore"):
        gap = np.linalg.norm(a - b, axis=1)
        distances = np.where(gap == 0, 0, gap / np.linalg.norm(a, axis=1))
    return np.where(np.isnan(distances), np.inf, distances)  # NaN would pass every test with `>`


def _by_name(trace: Any, side: str) -> dict[str, list[np.ndarray]]:
    steps = trace if isinstance(trace, list | tuple) else [trace]
    if not all(isinstance(step, Mapping) for step in steps):
        raise LlamalabError(
            f"{side} must be a dict of arrays by name, or a list of those, not {brief(trace)}."
        )
    arrays: dict[str, list[np.ndarray]] = {}
    for step in steps:
        for name, value in step.items():
            try:
                array = np.asarray(value)
            except (TypeError, ValueError, RuntimeError):
                array = np.empty(0)
            if array.dtype.name == "bfloat16":
                array = array.astype(np.float32)
            if array.dtype.kind not in "fiu" or not array.ndim or not array.size:
                raise LlamalabError(f"{side}[{brief(name)}] must be an array of numbers, not {brief(value)}.")
            arrays.setdefault(str(name), []).append(array)
    return arrays


def _hidden_value(name: str, array: np.ndarray) -> float | None:
    return BY_HEAD.get(name.rpartition(".")[2]) if array.ndim == 3 else None


def _unbatched(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Many engines have a first axis for a batch of texts."""
    return array[0] if array.ndim == like.ndim + 1 and len(array) == 1 else array


def _joined(name: str, steps: list[np.ndarray], side: str) -> np.ndarray:
    """Successive steps as one array, as if their tokens had been run together."""
    if len(steps) == 1:
        return steps[0]
    try:
        if (hidden := _hidden_value(name, steps[0])) is None:
            return np.concatenate(steps)
        seen = max(step.shape[-1] for step in steps)
        padded = [np.pad(s, [(0, 0), (0, 0), (0, seen - s.shape[-1])], constant_values=hidden) for s in steps]
        return np.concatenate(padded, axis=1)
    except (ValueError, OverflowError):
        shapes = brief([step.shape for step in steps])
        raise LlamalabError(f"The steps of {side}[{brief(name)}] do not fit together: {shapes}.") from None


def _token_rows(name: str, array: np.ndarray) -> np.ndarray:
    array = array if _hidden_value(name, array) is None else array.swapaxes(0, 1)
    return array.reshape(len(array), -1)
