"""A server, simulated: when its passes serve each request, and where a paged cache keeps their tokens."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError, brief, number, whole_number
from llamalab.course.simulations import allocate
from llamalab.generation.scheduler import Scheduler
from llamalab.model.checks import checked_list, naming
from llamalab.model.model import Model, Prompt
from llamalab.plots.tokens import as_tokenizer
from llamalab.text.prompts import prompt_ids
from llamalab.text.tokenizer import Tokenizer, checked_ids
from llamalab.widgets.moving import Checkbox, Menu, MovingFigure, Slider

POLICIES, SEATS = ("continuous", "static"), (1, 2, 4, 8, 16, 32)
FREE, SHARED = -1, -2  # in the place of a block's owner


def _count(name: str, count: Any, most: int) -> int:
    if whole_number(f"The number of {name}", count, 1) > most:
        raise LlamalabError(f"This figure has room for {most:,} {name}, and there are {count:,}.")
    return int(count)


class PassTimes:
    """How long a pass of any size takes, from the times of a few sizes."""

    def __init__(self, pass_seconds: Mapping[int, float]) -> None:
        if not isinstance(pass_seconds, Mapping) or not pass_seconds:
            raise LlamalabError(
                "pass_seconds must map a pass's tokens to its seconds, like {1: 0.01, 64: 0.08}, "
                f"not {brief(pass_seconds)}."
            )
        self._sizes, self._times = np.array(sorted(
            (whole_number("A pass's tokens", size, 1), number("A pass's seconds", seconds, above=0))
            for size, seconds in pass_seconds.items()
        )).T  # fmt: skip

    def seconds(self, tokens: int) -> float:
        """Between two measurements a straight line, and past the last in proportion."""
        return float(np.interp(tokens, self._sizes, self._times) * max(1, tokens / self._sizes[-1]))


class BatchTimeline(MovingFigure):
    """When each request would be served, if a pass of so many tokens took so many seconds."""

    script = "batch_timeline.js"

    def __init__(self, requests: Iterable[tuple[int, int]], pass_seconds: Mapping[int, float]) -> None:
        self._requests = []
        for pair in checked_list("requests", requests, "pairs (prompt tokens, reply tokens)"):
            if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
                raise LlamalabError(f"A request is a pair (prompt tokens, reply tokens), not {brief(pair)}.")
            self._requests.append(
                (_count("prompt tokens", pair[0], 8192), _count("reply tokens", pair[1], 512))
            )
        count = _count("requests", len(self._requests), SEATS[-1])
        self._pass_times = PassTimes(pass_seconds)
        seats = [size for size in SEATS if size < 2 * count]
        self._policy = Menu("batching", POLICIES, runs="ahead")
        self._seats = Slider("max_seqs", seats, min(4, seats[-1]), runs="ahead")
        self._budget = Slider("max_tokens", [32, 128, 512], 512, runs="ahead")
        super().__init__(self._policy, self._seats, self._budget)

    def _simulate(self, policy: str, seats: int) -> dict[str, Any]:
        """Serve every request, with the measured time of a pass in place of the model. All arrive at once."""
        prompts, replies = zip(*self._requests, strict=True)
        scheduler = Scheduler(prompts, seats, self._budget.value, static=policy == "static")
        tokens_at: list[list[float]] = [[] for _ in prompts]
        began: dict[int, float] = {}
        now, passes = 0.0, 0
        while scheduler.has_work:
            plan = scheduler.plan()
            for request in plan:
                began.setdefault(request, now)
            now += self._pass_times.seconds(sum(plan.values()))
            passes += 1
            for request in scheduler.advance(plan):
                tokens_at[request].append(now)
                if len(tokens_at[request]) == replies[request]:
                    scheduler.finish(request)
        gaps = np.concatenate([np.diff(times) for times in tokens_at])
        return {
            "policy": policy,
            "seats": seats,
            "began": [*began.values()],
            "tokens_at": tokens_at,
            "passes": passes,
            "seconds": now,
            "throughput": sum(map(len, tokens_at)) / now,
            "latency": gaps.mean() if len(gaps) else 0.0,
            "longest": gaps.max(initial=0),
        }

    def _data(self) -> dict[str, Any]:
        runs = {(p, seats): self._simulate(p, seats) for p in POLICIES for seats in self._seats.options}
        run = runs[self._policy.value, self._seats.value]
        first = np.mean([times[0] for times in run["tokens_at"]])
        return {
            "requests": self._requests,
            "began": run["began"],
            "tokens_at": [np.array(times, np.float32) for times in run["tokens_at"]],
            "span": max(runs[policy, run["seats"]]["seconds"] for policy in POLICIES),
            "chosen": [run["policy"], run["seats"]],
            "points": [
                {k: each[k] for k in ("policy", "seats", "throughput", "latency")} for each in runs.values()
            ],
            "caption": f"Simulated: {run['passes']:,} passes in {run['seconds']:.2f} s, or "
            f"{run['throughput']:,.0f} tokens/s. The mean time to first token is {first:.2f} s. "
            f"The longest gap between two tokens is {1000 * run['longest']:,.0f} ms.",
        }


class BlockTable(MovingFigure):
    """Requests grow side by side in a paged cache, and each gives back its blocks when it ends."""

    script = "block_table.js"

    def __init__(
        self,
        tokenizer: Tokenizer | Model,
        prompts: Iterable[Prompt],
        reply_tokens: Iterable[int] | None = None,
    ) -> None:
        self._tokenizer, self._prompts = as_tokenizer(tokenizer), []
        for index, prompt in enumerate(checked_list("prompts", prompts, "prompts")):
            with naming(f"Prompt {index}"):
                ids = checked_ids(prompt_ids(self._tokenizer, prompt)[0], len(self._tokenizer)).tolist()
                _count("prompt tokens", len(ids), 256)
            self._prompts.append(ids)
        count = _count("prompts", len(self._prompts), 5)
        lengths = (
            [24] * count if reply_tokens is None else checked_list("reply_tokens", reply_tokens, "lengths")
        )
        if len(lengths) != count:
            raise LlamalabError(f"There are {len(lengths)} reply_tokens for {count} prompts.")
        self._lengths = [_count("reply tokens", length, 256) for length in lengths]
        self._size = Slider("block size", [4, 8, 16, 32, 64], 16, runs="ahead")
        self._share = Checkbox("share", value=False, label="share a prefix", runs="ahead")
        last = max(self._lengths)
        passes = Slider("pass", range(last + 1), last // 2, runs="browser", play=6, wide=True)
        super().__init__(self._size, self._share, passes)

    def _prefill(self, free: list[int]) -> list[list[int]]:
        """Each prompt's table. A full block can be shared if all the tokens up to its end are the same."""
        size, tables = self._size.value, []
        known: dict[tuple[int, ...], int] = {}
        for ids in self._prompts:
            prefixes = [tuple(ids[:end]) for end in range(size, len(ids) + 1, size) if self._share.value]
            # The last token always runs, since a cache keeps no logits.
            table = [known[prefix] for prefix in prefixes if prefix in known and len(prefix) < len(ids)]
            allocate(table, free, len(ids), size)
            for prefix, block in zip(prefixes, table, strict=False):
                known.setdefault(prefix, block)
            tables.append(table)
        return tables

    def _data(self) -> dict[str, Any]:
        size, prompts = self._size.value, self._prompts
        room = sum((len(ids) + reply) // size + 1 for ids, reply in zip(prompts, self._lengths, strict=True))
        free = list(range(room))[::-1]
        # After pass n, a cache holds the prompt and n tokens of the reply, or nothing if that has ended.
        passes = np.arange(max(self._lengths) + 1)[:, None]
        lengths = np.where(passes < self._lengths, passes + [len(ids) for ids in prompts], 0)
        tables, in_table = self._prefill(free), (lengths + size - 1) // size
        filled, owners = np.zeros((len(passes), room), np.uint8), np.full((len(passes), room), FREE, np.int8)
        for step, held in enumerate(lengths):
            users = Counter(block for request in np.flatnonzero(held) for block in tables[request])
            if step:
                free += [block for block in np.flatnonzero(filled[step - 1]).tolist() if not users[block]]
            for request in np.flatnonzero(held):
                allocate(tables[request], free, held[request], size)
                for index, block in enumerate(tables[request]):
                    filled[step, block] = min(size, held[request] - index * size)
                    owners[step, block] = SHARED if users[block] > 1 else request
        used = max(map(max, tables)) + 1
        return {
            "size": size,
            "tables": tables,
            "lengths": lengths,
            "in_table": in_table,
            "filled": filled[:, :used],
            "owners": owners[:, :used],
            "shared": SHARED,
            "in_use": size * np.count_nonzero(filled, axis=1),
            "stored": filled.sum(axis=1),
            "texts": [
                [self._tokenizer.decode(ids[at : at + size]) for at in range(0, len(ids), size)]
                for ids in prompts
            ],
        }
