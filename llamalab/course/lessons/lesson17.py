"""Lesson 17, Many at once: a scheduler, a block allocator, and reading a paged cache."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise, Function
from llamalab.course.simulations import allocate
from llamalab.generation.scheduler import schedule

Unread = dict[Any, int]  # by request: the tokens that have yet to go through the model


def _slipped_schedule(slip: str, running: Unread, waiting: Unread, max_seqs: int, max_tokens: int) -> Unread:
    queue = {
        "static": running or waiting,
        "waiting first": waiting | running,
        "sorted": running | dict(sorted(waiting.items(), key=lambda item: item[1])),
        "one each": dict.fromkeys(running, 1) | waiting,
    }.get(slip, running | waiting)
    seats = {"no seats": len(queue), "extra seats": max_seqs + len(running)}.get(slip, max_seqs)
    plan: Unread = {}
    for name, unread in list(queue.items())[:seats]:
        left = max_tokens - (0 if slip == "each" else sum(plan.values()))
        if slip == "whole" and unread > left:
            break
        plan[name] = unread if slip == "no budget" else min(unread, left)
    return {name: count for name, count in plan.items() if count or slip == "zeros"}


SCHEDULE = Exercise(
    solution=schedule,
    starter='''
def schedule(running, waiting, max_seqs, max_tokens):
    """Two of {request: unread tokens}, oldest first -> {request: the tokens that it gets in this pass}."""
    raise NotImplementedError
''',
    hints=[
        "Go through the running requests and then the waiting ones, and keep count of the tokens left.",
        "Each gets the smaller of what it has unread and what is left.",
        "Stop when the plan has `max_seqs` requests, or when no tokens are left.",
    ],
    cases=[
        ({"a": 1}, {"b": 5, "c": 9, "d": 2}, 4, 10),
        ({}, {"a": 3, "b": 2, "c": 4}, 2, 50),
        ({"c": 1, "a": 1}, {"d": 6, "b": 1}, 3, 50),
        ({"a": 1, "b": 30}, {"c": 2}, 4, 8),
        ({"a": 1, "b": 1}, {"c": 2}, 2, 8),
        ({}, {"a": 100}, 4, 16),
        ({"a": 1, "b": 3}, {}, 4, 16),
        ({}, {}, 4, 16),
    ],
    observe=lambda function, running, waiting, *limits: function(dict(running), dict(waiting), *limits),
    mistakes={
        partial(_slipped_schedule, slip): hint
        for slip, hint in {
            "static": "That is static batching. Admit a waiting request as soon as there is room for it.",
            "waiting first": "The running requests come first, or a new prompt would stall their replies.",
            "sorted": "Admit requests in the order of their arrival, or a long one may wait for ever.",
            "one each": "A running request may be part of the way through its prompt, and need more than 1.",
            "no seats": "No more than `max_seqs` requests may be in the plan.",
            "extra seats": "The running requests count towards `max_seqs` too.",
            "no budget": "The whole pass may have no more than `max_tokens` tokens.",
            "each": "`max_tokens` is for the whole pass. Subtract what each request takes.",
            "whole": "A prompt that does not fit gets a chunk: all the tokens that are left.",
            "zeros": "Leave out a request that would get 0 tokens.",
        }.items()
    },
)


def _slipped_allocation(slip: str, table: list[int], free: list[int], tokens: int, block_size: int) -> bool:
    blocks = {"down": tokens // block_size, "spare": tokens // block_size + 1}.get(
        slip, -(-tokens // block_size)
    )
    missing = blocks - (0 if slip == "again" else len(table))
    missing = missing if slip == "negative" else max(missing, 0)
    if missing > len(free) - (slip == "last") and slip != "partly":
        return False
    taken = free[: min(missing, 1) if slip == "one" else missing]
    enough = missing <= len(free)
    if slip != "copies":
        table += taken
        del free[: 0 if slip == "still free" else len(taken)]
    return enough


def _allocated(function: Function, table: list[int], free: list[int], *numbers: int) -> dict[str, Any]:
    """Any of the free blocks will do, so each that was taken is shown as "new"."""
    new_table, new_free = table.copy(), free.copy()
    answer = function(new_table, new_free, *numbers)
    seen = {"answer": answer, "table": ["new" if b in free else b for b in new_table], "free": len(new_free)}
    return seen | ({} if sorted(new_table + new_free) == sorted(table + free) else {"lost or doubled": True})


ALLOCATE = Exercise(
    solution=allocate,
    starter='''
def allocate(table, free, tokens, block_size):
    """Move blocks from `free` to the end of `table` until it has room for `tokens` in all -> did it work?"""
    raise NotImplementedError
''',
    hints=[
        "`tokens` need `math.ceil(tokens / block_size)` blocks, and the table has some of them already.",
        "Find how many are missing, and compare that with `len(free)`, before you change anything.",
        "`table.append(free.pop())` moves one block, and changes both of the caller's lists.",
    ],
    cases=[
        ([7], [2, 5, 3], 9, 4),
        ([], [4, 1, 6], 8, 4),
        ([], [4, 1], 7, 4),
        ([3, 0], [5], 6, 4),
        ([3], [0, 9], 33, 16),
        ([3, 0], [], 8, 4),
        ([3], [5], 40, 16),
        ([4, 2, 8], [1, 6, 0], 3, 2),
    ],
    observe=_allocated,
    observed="ended with",
    mistakes={
        partial(_slipped_allocation, slip): hint
        for slip, hint in {
            "down": "`//` rounds down, and a block that is partly full is still a block.",
            "spare": "When the tokens fill their last block exactly, they need no other.",
            "again": "`tokens` counts those that are stored already, and the table has blocks for them.",
            "negative": "The table has more than enough, so take none. A negative count slices from the end.",
            "last": "Exactly enough free blocks are enough. Refuse only when more are missing than are free.",
            "one": "A prompt may need several blocks at once.",
            "partly": "When there are too few blocks, take none. Count before you move any.",
            "still free": "A block that is in a table must leave `free`, or two requests will write to it.",
            "copies": "Change the caller's lists, with `append` and `pop`. `table = ...` makes a new one.",
        }.items()
    },
)


def paged_gather(pool: np.ndarray, table: list[int], tokens: int) -> np.ndarray:
    return pool[table].reshape(-1, *pool.shape[2:])[:tokens]


def _gather_cases() -> Iterator[tuple[np.ndarray, list[int], int]]:
    yield np.arange(8.0).reshape(4, 2, 1, 1), [3, 0], 3
    pool = np.random.default_rng(17).standard_normal((7, 4, 2, 3), np.float32)
    yield from [(pool, [5, 1, 4], 10), (pool, [6, 2], 8), (pool, [2], 1), (pool, [4, 0, 3], 5)]


PAGED_GATHER = Exercise(
    solution=paged_gather,
    starter='''
def paged_gather(pool, table, tokens):
    """pool: (blocks, block_size, kv_heads, head_size); table: a list -> (tokens, kv_heads, head_size)."""
    raise NotImplementedError
''',
    hints=[
        "Token `t` is in the block `table[t // block_size]`, in the slot `t % block_size`.",
        "Or take all the blocks at once: `pool[table]` has them in the table's order.",
        "Join its first two axes with `reshape`, and keep the first `tokens` rows.",
    ],
    cases=_gather_cases,
    mistakes={
        lambda pool, table, tokens: np.concatenate(pool[table]): (
            "The slots after the last token hold what an earlier request left. Keep only `tokens` rows."
        ),
        lambda pool, table, tokens: np.concatenate(pool)[:tokens]: (
            "That is the start of the pool. The table says which blocks are this request's."
        ),
        lambda pool, table, tokens: paged_gather(pool, sorted(table), tokens): (
            "Keep the table's order. It is the order of the text, wherever the blocks lie."
        ),
        lambda pool, table, tokens: np.concatenate(pool[table[0] :])[:tokens]: (
            "A request's blocks need not be neighbours. Look up each one in the table."
        ),
        lambda pool, table, tokens: pool[table][:tokens]: (
            "You still have an axis of blocks and an axis of slots. Join them into one of tokens."
        ),
    },
)

EXERCISES = [SCHEDULE, ALLOCATE, PAGED_GATHER]
