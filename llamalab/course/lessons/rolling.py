"""Lesson 15's replacements for the engine's `remember`: into a rolling store, and into a quantised one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Description, Exercise, Function
from llamalab.course.lessons.engine_parts import remember
from llamalab.course.lessons.refusals import FREE_SLOTS, must_call, unchanged


def remember_rolling(store: "Any", new: np.ndarray, start: int, my: "Any") -> np.ndarray:
    my.evict(store, len(new), store.slots, store.sinks)
    end = store.held + len(new)
    store.rows[store.held : end] = new  # the first free slot is `held`, whatever `start` is
    store.held = end
    return store.rows[:end]


def remember_quantised(store: "Any", new: np.ndarray, start: int, my: "Any") -> np.ndarray:
    codes, scales = my.quantise_cache(new, store.bits)
    all_codes = my.remember_rolling(store.codes, codes, start, my)
    all_scales = my.remember_rolling(store.scales, scales, start, my)
    return all_codes * all_scales


class ToyStore:
    """What the lesson calls a Store, for rows of any shape."""

    def __init__(self, slots: int, sinks: int, shape: tuple[int, ...], number_type: Any = np.float32) -> None:
        self.rows = np.full((slots, *shape), -1, number_type)  # not 0, so that clearing a slot shows
        self.slots, self.sinks, self.held = slots, sinks, 0

    def __len__(self) -> int:
        return self.held

    def remove(self, start: int, stop: int) -> None:
        self.rows[start : self.held - (stop - start)] = self.rows[stop : self.held].copy()
        self.held -= stop - start


@dataclass(repr=False)
class Arrivals:
    """Tokens that come to one store, so many in each call."""

    slots: int
    sinks: int
    counts: list[int]
    bits: int = 0
    first_position: int = 0

    def calls(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        start = 0
        for count in self.counts:
            yield rows[start : start + count].copy(), self.first_position + start
            start += count

    def __repr__(self) -> str:
        calls = ", then ".join(map(str, self.counts))
        calls += " token" if self.counts == [1] else " tokens"
        if self.first_position:
            calls += f", from position {self.first_position}"
        store = f"store of {self.bits}-bit codes" if self.bits else "store"
        return f"<a {store} with slots={self.slots} and sinks={self.sinks}, and calls with {calls}>"


class Replaced(LlamalabError):
    pass


def _slipped_rolling(slip: str, store: Any, new: np.ndarray, start: int, my: Any) -> np.ndarray:
    my.evict(store, len(new), store.slots, 0 if slip == "no sinks" else store.sinks)
    first = start if slip == "start" else store.held
    store.rows[first : first + len(new)] = new
    end = store.held + len(new)
    if slip != "not counted":
        store.held = end
    return {"all": store.rows, "new": new}.get(slip, store.rows[:end])


def rolling_exercise(evict: Function) -> Exercise:
    def observe(function: Function, arrivals: Arrivals) -> Any:
        """Each row holds its token's position, plus 1."""
        store = ToyStore(arrivals.slots, arrivals.sinks, (1, 1))
        rows = store.rows
        my = SimpleNamespace(evict=evict, remember=remember)
        returned: Any = None
        numbers = arrivals.first_position + np.arange(1, 30, dtype=np.float32)
        for new, start in arrivals.calls(numbers.reshape(-1, 1, 1)):
            end = store.held + len(new)
            with (
                unchanged({"new": new}),
                unchanged({f"store.rows[{end}:]": store.rows[end:]}, FREE_SLOTS),
                must_call(my, "evict", "to make room", times=int(end > store.slots)),
            ):
                returned = function(store, new, start, my)
            if returned is None:
                return None
        if store.rows is not rows:
            raise Replaced("`store.rows` must keep all its slots and its dtype. Write into a slice of it")
        if np.shape(returned)[1:] != (1, 1):
            return Description(f"an array of the shape {np.shape(returned)}")
        stored = store.rows[: store.held]
        return {"returned": np.ravel(returned).tolist(), "rows[:held]": stored.ravel().tolist()}

    return Exercise(
        solution=remember_rolling,
        starter='''
def remember_rolling(store, new, start, my):
    """Make room, and add new, (tokens, kv_heads, width) -> every row that is held."""
    raise NotImplementedError
''',
        hints=[
            "Begin with `my.evict(store, len(new), store.slots, store.sinks)`.",
            "After that, the first free slot is `store.held`. You do not need `start`.",
            "Write `new` into `store.rows` from there, add to `store.held`, and return the rows up to it.",
        ],
        cases=[
            (Arrivals(4, 1, [2]),),
            (Arrivals(4, 1, [2, 1]),),
            (Arrivals(4, 1, [4, 1]),),
            (Arrivals(6, 2, [5, 3, 1, 2]),),
            (Arrivals(5, 0, [3, 3, 3]),),
            (Arrivals(6, 1, [2, 1], first_position=2048),),  # F16 would round the row 2049
        ],
        observe=observe,
        mistakes={
            partial(_slipped_rolling, slip): hint
            for slip, hint in {
                "start": "The new rows must fit in the store. Evict first, and only then read "
                "`store.held`, which is the first free slot. You do not need `start`.",
                "no sinks": "The sinks were evicted. Give `my.evict` the number in `store.sinks`.",
                "not counted": "The store does not know of the new rows. Add their number to `store.held`.",
                "all": "You returned the empty slots too. Cut them off.",
                "new": "You returned only the new rows. Attention needs all that the store holds.",
            }.items()
        },
    )


def _slipped_quantised(slip: str, store: Any, new: np.ndarray, start: int, my: Any) -> np.ndarray:
    codes, scales = my.quantise_cache(new, 8 if slip == "8 bits" else store.bits)
    all_codes = my.remember_rolling(store.codes, new if slip == "raw" else codes, start, my)
    all_scales = my.remember_rolling(store.scales, scales, start, my)
    wrong = {"codes": all_codes, "new": codes * scales, "last scale": all_codes * scales[-1]}
    wrong["all"] = store.codes.rows * store.scales.rows
    wrong["by position"] = wrong["all"][: start + len(new)]
    return wrong.get(slip, all_codes * all_scales)


def quantised_exercise(evict: Function, quantise_cache: Function) -> Exercise:
    def observe(function: Function, arrivals: Arrivals) -> Any:
        starts: list[int] = []

        @wraps(remember_rolling)  # so that a TypeError gives the name that the learner knows
        def watched_rolling(store: Any, new: np.ndarray, start: int, my: Any) -> np.ndarray:
            if start != starts[-1]:
                raise LlamalabError("Pass `start` on to `my.remember_rolling`")
            return remember_rolling(store, new, start, my)

        my = SimpleNamespace(evict=evict, quantise_cache=quantise_cache, remember_rolling=watched_rolling)
        codes = ToyStore(arrivals.slots, arrivals.sinks, (2, 3), np.int8)
        scales = ToyStore(arrivals.slots, arrivals.sinks, (2, 1))
        store, returned = SimpleNamespace(codes=codes, scales=scales, bits=arrivals.bits), None
        for new, start in arrivals.calls(np.random.default_rng(15).standard_normal((20, 2, 3), np.float32)):
            starts.append(start)
            with (
                unchanged({"new": new}),
                must_call(my, "remember_rolling", "twice: for the codes, and for the scales", times=2),
                must_call(my, "quantise_cache", "to get the codes and scales"),
            ):
                returned = function(store, new, start, my)
            if returned is None:
                return None
        if isinstance(returned, tuple):
            raise LlamalabError("Return one array, of codes times scales, and not a tuple")
        return np.array(returned), codes.rows[: codes.held], scales.rows[: scales.held]

    return Exercise(
        solution=remember_quantised,
        starter='''
def remember_quantised(store, new, start, my):
    """Store new as codes and scales -> every row that is held, rebuilt from those."""
    raise NotImplementedError
''',
        hints=[
            "`my.quantise_cache(new, store.bits)` gives the new tokens' codes and scales.",
            "Call `my.remember_rolling` twice: with `store.codes`, and with `store.scales`.",
            "Each call returns all that its store holds. Multiply the two.",
        ],
        cases=[
            (Arrivals(4, 1, [1], 8),),
            (Arrivals(4, 1, [2, 1], 4),),
            (Arrivals(5, 2, [4, 2, 1], 6),),
            (Arrivals(6, 1, [2, 1], 8, first_position=2048),),
        ],
        observe=observe,
        observed="gave this result, and left these codes and scales:",
        mistakes={
            partial(_slipped_quantised, slip): hint
            for slip, hint in {
                "codes": "You returned the codes. Attention needs the codes times their scales.",
                "raw": "`store.codes` got the numbers themselves. Give it their codes.",
                "8 bits": "Take the number of bits from `store.bits`.",
                "new": "You returned only the new rows. Rebuild all that the two stores hold.",
                "all": "You returned the empty slots too. Use what `my.remember_rolling` returns.",
                "by position": "`start` is a position, and not a slot. You need not slice the rows.",
                "last scale": "Each token has its own scales. Use all that `store.scales` holds.",
            }.items()
        },
    )
