"""Lesson 17's changes to the engine: attention for a batch, and the serving loop."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.refusals import refuse_float64, unchanged
from llamalab.course.lessons.toy_engine import toy_parts
from llamalab.generation.scheduler import schedule


def attend_each(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, batch: list, layer: int, my: "Any"
) -> np.ndarray:
    results = []
    first_row = 0
    for ids, start, cache in batch:
        rows = slice(first_row, first_row + len(ids))
        keys = my.remember(cache[layer][0], my.turn(k[rows], start), start)
        values = my.remember(cache[layer][1], v[rows], start)
        results.append(my.attend(my.turn(q[rows], start), keys, values))
        first_row += len(ids)
    return np.concatenate(results)


@dataclass(repr=False)
class Batch:
    requests: list[tuple[int, int]]  # each one's number of new tokens, and its start
    layer: int

    def __repr__(self) -> str:
        requests = "; ".join(f"{tokens} from position {start}" for tokens, start in self.requests)
        return f"<layer {self.layer} of a toy model, and requests with these new tokens: {requests}>"


class BrokenRule(LlamalabError):
    pass


class OpaqueStore:
    """A store that only `my.remember` can use, as the paged ones later in the lesson are."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def __getitem__(self, _: Any) -> None:
        raise TypeError("use a store only through my.remember, so that the lesson can change what it is")

    def __setitem__(self, index: Any, _: Any) -> None:
        self[index]

    @property
    def shape(self) -> None:
        raise TypeError("give my.attend the keys and values that my.remember returns, and not a whole store")


class Layers(list):
    """A cache that is a list and not an array, as the paged ones later in the lesson are."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise TypeError("write cache[layer][0], not cache[layer, 0], because the cache may be a list")
        return super().__getitem__(index)


def _through_batch(function: Function, case: Batch) -> Any:
    random, toy = np.random.default_rng(17), toy_parts()
    rows = sum(tokens for tokens, _ in case.requests)
    q, k, v = (random.standard_normal((rows, heads, 4), np.float32) for heads in (4, 2, 2))
    stored = random.standard_normal((len(case.requests), 2, 2, 8, 2, 4), np.float32)
    batch = []
    for (tokens, start), layers in zip(case.requests, stored, strict=True):
        batch.append(([7] * tokens, start, Layers(tuple(map(OpaqueStore, stores)) for stores in layers)))
    my = SimpleNamespace(**vars(toy))
    my.remember = lambda store, new, start: toy.remember(store.rows, new, start)
    with unchanged({"q": q, "k": k, "v": v}), unchanged({"batch": batch}, "The next layer needs it too"):
        result = function(q, k, v, batch, case.layer, my)
    if not isinstance(result, np.ndarray):
        return result and f"a {type(result).__name__}, and not one array"
    refuse_float64(result)
    return result, stored


def _slipped_batch(slip: str, q: Any, k: Any, v: Any, batch: list, layer: int, my: Any) -> Any:
    results, first_row = [], 0
    for ids, start, cache in batch:
        rows = slice(first_row, first_row + len(ids))
        key_store, value_store = cache[0 if slip == "layer" else layer]
        if slip == "swapped":
            key_store, value_store = value_store, key_store
        position = 0 if slip == "no start" else start
        new_keys = k[rows] if slip in ("no rope", "raw keys") else my.turn(k[rows], position)
        queries = q[rows] if slip in ("no rope", "raw queries") else my.turn(q[rows], position)
        new_values = my.turn(v[rows], position) if slip == "turned values" else v[rows]
        keys, values = my.remember(key_store, new_keys, start), my.remember(value_store, new_values, start)
        results.append(my.attend(queries, *((new_keys, v[rows]) if slip == "no cache" else (keys, values))))
        first_row += {"same rows": 0, "one row": 1, "no sum": len(ids) - first_row}.get(slip, len(ids))
    return results if slip == "list" else np.concatenate(results)


ATTEND_EACH = Exercise(
    solution=attend_each,
    starter='''
def attend_each(q, k, v, batch, layer, my):
    """q: (rows, heads, head_size); k, v: (rows, kv_heads, head_size) -> like q."""
    raise NotImplementedError
''',
    hints=[
        "Loop with `for ids, start, cache in batch`, and keep count of the rows that you have used.",
        "Slice this request's `len(ids)` rows out of `q`, `k` and `v`. Then do what `run_block` does.",
        "Turn the queries and keys, remember the keys and values, attend, and `np.concatenate` the results.",
    ],
    cases=[
        (Batch([(1, 0)], 0),),
        (Batch([(2, 0), (2, 0)], 0),),
        (Batch([(1, 5), (1, 2)], 0),),
        (Batch([(3, 2), (1, 6), (2, 0)], 1),),
    ],
    observe=_through_batch,
    observed="gave this result, and left these caches:",
    atol=1e-5,
    mistakes={
        partial(_slipped_batch, slip): hint
        for slip, hint in {
            "list": "Join the requests' results into one array, with `np.concatenate`.",
            "same rows": "A request got the wrong rows. They should follow those of the one before it.",
            "one row": "A request may have several rows. Move on by `len(ids)`.",
            "no sum": "The third request gets the wrong rows. Add up the rows of all the requests before it.",
            "turned values": "Only the queries and the keys go through `my.turn`. The values do not.",
            "layer": "You used layer 0's stores. This layer's are in `cache[layer]`.",
            "swapped": "The keys go in `cache[layer][0]`, and the values in `cache[layer][1]`.",
            "no start": "Each request is at its own position. Give `my.turn` that request's `start`.",
            "no rope": "The queries and the keys must both go through `my.turn`.",
            "raw keys": "Turn the keys before you remember them.",
            "raw queries": "The keys are right. Give the queries to `my.turn` too, with the same `start`.",
            "no cache": "The requests cannot see their earlier tokens. Attend to what `my.remember` returns.",
        }.items()
    },
)


def serve(prompts: list, engine: "Any", scheduler: "Function", stop_ids: set, longest: int) -> list:
    waiting = dict(enumerate(prompts))  # request -> its unread ids
    running: dict = {}
    replies: list = [[] for _ in prompts]
    while running or waiting:
        running_counts = {request: len(ids) for request, ids in running.items()}
        waiting_counts = {request: len(ids) for request, ids in waiting.items()}
        plan = scheduler(running_counts, waiting_counts)

        feeds = {}
        for request, count in plan.items():
            if request in waiting:
                running[request] = waiting.pop(request)
            feeds[request] = running[request][:count]
            running[request] = running[request][count:]

        for request, logits in engine.step(feeds).items():
            if running[request]:  # part of its prompt is still unread
                continue
            token = int(logits.argmax())
            running[request] = [token]
            if token not in stop_ids:
                replies[request].append(token)
            if token in stop_ids or len(replies[request]) == longest:
                del running[request]
                engine.release(request)
    return replies


class ToyServer:
    """An engine and its scheduler. The next token is (the sum of a request's ids + their count) % 10."""

    def __init__(self, max_seqs: int, max_tokens: int, *, backwards: bool = False) -> None:
        self.limits = max_seqs, max_tokens
        self.backwards = backwards
        self.texts: dict[int, list[int]] = {}
        self.plan: dict[int, int] | None = None
        self.passes: list[dict[int, list[int]]] = []
        self.plans = self.most_caches = 0

    def scheduler(self, running: dict, waiting: dict) -> dict:
        self.plans += 1
        if self.plans > 200:
            raise RuntimeError("the loop has asked for 200 plans, and seems never to end")
        if not all(isinstance(count, int | np.integer) for count in [*running.values(), *waiting.values()]):
            raise TypeError("the scheduler takes the number of each request's unread ids, and not the ids")
        if not running.keys() <= self.texts.keys() or waiting.keys() & self.texts.keys():
            raise BrokenRule("a request is waiting until a plan includes it, and running after that")
        if self.backwards:
            running, waiting = dict(reversed((running | waiting).items())), {}
        self.plan = schedule(running, waiting, *self.limits)
        return dict(self.plan)

    def step(self, feeds: dict) -> dict:
        if {request: len(ids) for request, ids in feeds.items()} != self.plan:
            raise BrokenRule(
                "each pass must follow one new plan, and give each request its planned number of ids"
            )
        self.plan = None
        self.passes.append({request: list(map(int, ids)) for request, ids in feeds.items()})
        for request, ids in feeds.items():
            self.texts.setdefault(request, []).extend(ids)
        self.most_caches = max(self.most_caches, len(self.texts))
        totals = {request: sum(self.texts[request]) + len(self.texts[request]) for request in feeds}
        return {request: np.eye(10, dtype=np.float32)[total % 10] for request, total in totals.items()}

    def release(self, request: int) -> None:
        del self.texts[request]

    def __repr__(self) -> str:
        order = ", whose scheduler takes the last request first" if self.backwards else ""
        return f"<a toy engine, with max_seqs={self.limits[0]} and max_tokens={self.limits[1]}{order}>"


def _served(function: Function, prompts: list, toy: ToyServer, stop_ids: set, longest: int) -> Any:
    engine = SimpleNamespace(step=toy.step, release=toy.release)
    if (replies := function(prompts, engine, toy.scheduler, stop_ids, longest)) is None:
        return None
    return replies, {"not released": len(toy.texts), "most caches at once": toy.most_caches}, toy.passes


def _slipped_server(
    slip: str, prompts: list, engine: Any, scheduler: Any, stop_ids: set, longest: int
) -> Any:
    waiting = dict(enumerate(prompts))
    running: dict = {}
    replies: list = [[] for _ in prompts]
    while waiting or (running and slip != "early"):
        plan = scheduler(
            *({request: len(ids) for request, ids in each.items()} for each in (running, waiting))
        )
        running |= {request: waiting.pop(request) for request in plan if request in waiting}
        if slip == "newest first":
            running = dict(sorted(running.items(), reverse=True))
        feeds = {
            request: running[request][: None if slip == "no plan" else plan[request]] for request in plan
        }
        for request, logits in engine.step(feeds).items():
            unread = running[request][plan[request] :]
            token = int((logits[-1] if slip == "last row" else logits).argmax())
            running[request] = unread or [token]
            if unread and slip != "chunk":
                continue
            running[request] = [token]
            stops = token in stop_ids and slip != "no stop"
            replies[request] += [token] if not stops or slip == "keeps stop" else []
            if stops or len(replies[request]) == longest + (slip == "long"):
                del running[request]
                if slip not in ("never released", "late"):
                    engine.release(request)
    for request in range(len(prompts)) if slip == "late" else ():
        engine.release(request)
    return replies


SERVE = Exercise(
    solution=serve,
    starter='''
def serve(prompts, engine, scheduler, stop_ids, longest):
    """prompts: a list of lists of ids -> a list of their greedy replies, in order."""
    raise NotImplementedError
''',
    hints=[
        "Keep two dicts of unread ids: `waiting = dict(enumerate(prompts))`, and `running = {}`.",
        "For each request in the plan: move it to `running` if it is waiting, and split its unread ids into "
        "the first `plan[request]`, which are fed, and the rest.",
        "After the pass, skip a request that still has unread ids. For any other, take the `argmax`. Then "
        "either make that token its only unread id, or delete the request from `running` and release it.",
    ],
    cases=[
        ([[1, 2]], ToyServer(1, 9), {0}, 2),
        ([[1, 2], [3]], ToyServer(2, 9), {3}, 4),
        ([[1, 2], [3], [9], [4, 4]], ToyServer(2, 9), {3, 7}, 4),  # one reply begins with token 0
        ([[3, 1, 4, 1, 5, 9, 2], [2, 7], [8, 1, 8]], ToyServer(2, 3), {1}, 3),  # chunks
        ([[6], [1, 2], [6]], ToyServer(4, 9), {7, 8}, 1),  # two stop at once
        ([[6], [7]], ToyServer(2, 9), {7, 8}, 2),  # each has another stop token
        ([[1, 2], [3]], ToyServer(1, 9), {0}, 2),  # none is running, but one still waits
        ([[4, 0]], ToyServer(1, 1), {1}, 2),  # only token 0 is left of the prompt
        ([[1, 2], [3, 1, 4, 1, 5, 9, 2]], ToyServer(2, 3), {0}, 3),  # a long prompt must not stall a reply
        ([[1, 2], [3, 1, 4, 1, 5], [2, 7]], ToyServer(2, 3, backwards=True), {0}, 3),
        ([], ToyServer(2, 9), {0}, 3),
    ],
    observe=_served,
    observed="gave these replies, counts and passes:",
    mistakes={
        partial(_slipped_server, slip): hint
        for slip, hint in {
            "no plan": "Your passes do not match the plans. Keep each request in the right dict, ask for a "
            "plan before every pass, and feed each request exactly `plan[request]` ids.",
            "last row": "Every token is 0. A request's logits are one row already, so leave out `[-1]`.",
            "chunk": "A request chose a token in the middle of its prompt. Wait until it has nothing unread.",
            "newest first": "A long prompt holds up an earlier reply. Keep the running requests in the "
            "order in which they started.",
            "early": "Your loop ends while requests are running. Go on until none is waiting or running.",
            "no stop": "A reply goes on past a token that is in `stop_ids`.",
            "keeps stop": "The stop token is no part of the reply.",
            "long": "A reply has one token too many. End it as soon as it has `longest`.",
            "never released": "A cache is never freed. Call `engine.release(request)` whenever a reply ends.",
            "late": "Release each request as soon as its reply ends, so that another can have its memory.",
        }.items()
    },
)
