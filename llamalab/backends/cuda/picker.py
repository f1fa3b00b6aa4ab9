"""Choosing a token on the card: which kernels of kernels/sampling.py a `Sampler` needs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.backends.cuda.compiler import Launch
from llamalab.backends.cuda.kernels import sampling
from llamalab.backends.cuda.kernels.sampling import SLICE, THREADS, TOP_K, TOP_P
from llamalab.backends.cuda.memory import DeviceArray, gpu
from llamalab.backends.sampling import NOT_FINITE, Sampler

ANSWER_BYTES = 8  # the token and its probability


class Picker:
    def __init__(self, vocabulary: int) -> None:
        self.size, self.slices = vocabulary, -(-vocabulary // SLICE)
        self.bests, self.tokens, self.totals = (DeviceArray((self.slices,)) for _ in range(3))
        self.kept = DeviceArray((self.slices, THREADS))
        self.state, self.ranks = DeviceArray((5,)), DeviceArray((2,), np.int64)
        self.answer = self.state.view(0, (2,))
        self.graphs: dict[tuple[int, Sampler], Callable[[], None]] = {}

    def launches(self, logits: DeviceArray, sampler: Sampler, draw: float) -> list[Launch]:
        size, slices, launches = self.size, self.slices, []

        def add(kernel: Any, blocks: int, *args: Any) -> None:
            launches.append(Launch(kernel, (blocks,), (THREADS,), args))

        add(sampling.survey, slices, logits, size, self.bests, self.tokens, self.totals)
        add(sampling.argmax, 1, self.bests, self.tokens, self.totals, slices, self.state, self.ranks)
        if sampler.temperature == 0:
            return launches
        temperature, top_k = min(max(sampler.temperature, 1e-30), 1e30), min(sampler.top_k, size)
        settings = tuple(map(float, (temperature, top_k, sampler.top_p, sampler.min_p)))
        known = settings, self.state, self.ranks
        for rule in [TOP_K] * (0 < top_k < size) + [TOP_P] * bool(sampler.top_p < 1):
            for shift in (24, 16, 8, 0):
                add(sampling.try_cuts, slices, logits, size, rule, shift, *known, self.kept)
                add(sampling.choose_cut, 1, self.kept, slices, rule, shift, *known)
        add(sampling.add_odds, slices, logits, size, *known, self.totals)
        add(sampling.draw, 1, logits, size, self.totals, slices, *known, float(draw))
        return launches

    def pick(self, logits: DeviceArray, sampler: Sampler, draw: float) -> tuple[int, float]:
        """Only the last launch depends on the draw, so the others are a graph."""
        *fixed, last = self.launches(logits, sampler, draw)
        if (key := (logits.address, sampler)) not in self.graphs:
            if len(self.graphs) > 16:
                self.graphs.clear()
            self.graphs[key] = gpu().graph(fixed)
        self.graphs[key]()
        gpu().launch(last)
        token, probability = self.answer.to_numpy().tolist()
        if not math.isfinite(probability):
            raise LlamalabError(NOT_FINITE)
        return int(token), probability
