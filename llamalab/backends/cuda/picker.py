"""Choosing each row's token on the card: which kernels of kernels/sampling.py a `Sampler` needs."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab._integers import ceil_div
from llamalab.backends.adjustments import Adjustment, set_bytes
from llamalab.backends.cuda.compiler import Launch
from llamalab.backends.cuda.kernels import sampling
from llamalab.backends.cuda.kernels.sampling import SLICE, THREADS, TOP_K, TOP_P
from llamalab.backends.cuda.memory import DeviceArray, gpu
from llamalab.backends.sampling import NOT_FINITE, Sampler

ANSWER_BYTES = 8  # the token and its probability
GRAPHS_KEPT = 64
NO_ADJUSTMENT = Adjustment()


class Picker:
    """For up to `rows` rows of logits."""

    def __init__(self, rows: int, vocabulary: int) -> None:
        self.rows, self.size, self.slices = rows, vocabulary, ceil_div(vocabulary, SLICE)
        self.bests, self.tokens, self.totals = (DeviceArray((rows, self.slices)) for _ in range(3))
        self.histograms = DeviceArray((rows, self.slices, THREADS))
        self.state, self.own_state = DeviceArray((rows, 3)), DeviceArray((rows, 3))
        self.ranks = DeviceArray((rows, 2), np.int64)
        self.answers, self.draws = DeviceArray((rows, 2)), DeviceArray((rows,))
        self.seen, self.allowed = (DeviceArray((rows, set_bytes(vocabulary)), np.uint8) for _ in range(2))
        self.graphs: dict[tuple, Callable[[], None]] = {}

    @cached_property
    def changed(self) -> DeviceArray:
        """Room for logits that have been adjusted here, or processed on the host."""
        return DeviceArray((self.rows, self.size))

    def launches(
        self, logits: DeviceArray, rows: int, sampler: Sampler, penalty: float = 1.0, is_masked: bool = False
    ) -> list[Launch]:
        size, slices, launches = self.size, self.slices, []

        def add(kernel: Any, blocks: int, *args: Any, threads: int = THREADS) -> None:
            launches.append(Launch(kernel, (blocks, rows), (threads,), args))

        def find_best(logits: DeviceArray, state: DeviceArray) -> None:
            by_slice = self.bests, self.tokens, self.totals
            add(sampling.reduce_slices, slices, logits, size, *by_slice)
            add(sampling.argmax, 1, *by_slice, slices, state, self.ranks, self.answers)

        def choose(logits: DeviceArray) -> None:
            find_best(logits, self.state)
            if sampler.is_greedy:
                return
            temperature, top_k = min(max(sampler.temperature, 1e-30), 1e30), min(sampler.top_k, size)
            settings = tuple(map(float, (temperature, top_k, sampler.top_p, sampler.min_p)))
            known = settings, self.state, self.ranks
            for rule in [TOP_K] * (0 < top_k < size) + [TOP_P] * bool(sampler.top_p < 1):
                for shift in (24, 16, 8, 0):
                    add(sampling.histogram, slices, logits, size, rule, shift, *known, self.histograms)
                    add(sampling.choose_cut, 1, self.histograms, slices, rule, shift, *known)
            add(sampling.add_odds, slices, logits, size, *known, self.totals)
            add(sampling.draw, 1, logits, size, self.totals, slices, *known, self.draws, self.answers)

        if penalty == 1 and not is_masked:
            choose(logits)
        else:
            find_best(logits, self.own_state)
            sets = self.seen, self.allowed
            add(sampling.adjust, slices, logits, size, float(penalty), int(is_masked), *sets, self.changed)
            choose(self.changed)
            add(sampling.own_probability, 1, logits, size, self.own_state, self.answers, threads=1)
        return launches

    def pick(
        self,
        logits: DeviceArray | np.ndarray,
        sampler: Sampler,
        draws: Sequence[float],
        adjustments: Sequence[Adjustment],
    ) -> list[tuple[int, float]]:
        rows = len(draws)
        if isinstance(logits, np.ndarray):
            gpu().upload(self.changed.address, np.ascontiguousarray(logits[:rows], np.float32))
            logits = self.changed
        penalty, seen, allowed = adjustments[0] if adjustments else NO_ADJUSTMENT
        plan = rows, sampler, penalty, allowed is not None
        if (key := (logits.address, *plan)) not in self.graphs:
            if len(self.graphs) == GRAPHS_KEPT:
                self.graphs.clear()
            self.graphs[key] = gpu().graph(self.launches(logits.view(0, logits.shape), *plan))
        if not sampler.is_greedy:
            self.draws[:rows].assign(np.array(draws, np.float32))
        if seen is not None:
            self.seen[:rows].assign(np.array([adjustment.seen for adjustment in adjustments]))
        if allowed is not None:
            self.allowed[:rows].assign(np.array([adjustment.allowed for adjustment in adjustments]))
        self.graphs[key]()
        answers = self.answers.view(0, (rows, 2)).to_numpy().tolist()
        if not all(math.isfinite(probability) for _, probability in answers):
            raise LlamalabError(NOT_FINITE)
        return [(int(token), probability) for token, probability in answers]
