"""Lesson 17, Many at once: a scheduler, and a paged cache whose blocks can be shared."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.refusals import as_an_array
from llamalab.course.lessons.serving import ATTEND_EACH, SERVE
from llamalab.course.simulations import allocate
from llamalab.generation.scheduler import schedule

Unread = dict[Any, int]  # by request: the tokens that have yet to go through the model


def _slipped_schedule(slip: str, running: Unread, waiting: Unread, max_seqs: int, max_tokens: int) -> Unread:
    queue = {
        "static": running or waiting,
        "waiting first": waiting | running,
        "sorted": running | dict(sorted(waiting.items(), key=lambda item: item[1])),
        "running sorted": dict(sorted(running.items())) | waiting,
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
    """running, waiting: {request: number unread} -> {request: number to read now}."""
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
        ({"b": 6, "a": 3}, {}, 4, 7),
        ({"a": 9, "b": 1}, {}, 4, 8),  # no room is left for a running request
        ({}, {"a": 100}, 4, 16),
        ({"a": 1, "b": 3}, {}, 4, 16),
        ({0: 1}, {1: 4}, 4, 16),  # `serve` numbers the requests from 0
        ({}, {}, 4, 16),
        ({"a": 1, "b": 1, "c": 1}, {}, 2, 16),  # `max_seqs` limits the running requests too
    ],
    mistakes={
        partial(_slipped_schedule, slip): hint
        for slip, hint in {
            "static": "That is static batching. Admit a waiting request as soon as there is room for it.",
            "waiting first": "The running requests come first, or a new prompt would stall their replies.",
            "sorted": "Admit requests in the order of their arrival, or a long one may wait for ever.",
            "running sorted": "Take the running requests in the order of their dict. Do not sort them.",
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
    block_size = 4 if slip == "four" else block_size
    blocks = {"down": tokens // block_size, "spare": tokens // block_size + 1}.get(
        slip, -(-tokens // block_size)
    )
    missing = blocks - (0 if slip == "again" else len(table))
    missing = missing if slip == "negative" else max(missing, 0)
    if slip == "none free" and not free:
        return False
    if slip == "none needed" and missing == 0:
        return False
    if missing > len(free) - (slip == "last") and slip != "partly":
        return False
    taken = free[: min(missing, 1) if slip == "one" else missing]
    if slip == "minus zero" and missing == 0:
        taken = free.copy()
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
    """Move blocks from `free` to `table` until it can hold `tokens` -> did it work?"""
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
        ([4, 2, 8], [1], 2, 2),
    ],
    observe=_allocated,
    observed="ended with",
    mistakes={
        partial(_slipped_allocation, slip): hint
        for slip, hint in {
            "four": "A block does not always have 4 slots. Use `block_size`.",
            "down": "`//` rounds down, and a block that is partly full is still a block.",
            "spare": "When the tokens fill their last block exactly, they need no other.",
            "negative": "The table has more than enough, so take none. A negative count slices from the end.",
            "last": "Exactly enough free blocks are enough. Refuse only when more are missing than are free.",
            "none free": "A table that has enough blocks already needs none, even if none is free.",
            "none needed": "Return `True` when the table has enough blocks already.",
            "minus zero": "When no block is missing, you take them all. `free[-0:]` is the whole list.",
            "again": "`tokens` counts those that are stored already, and the table has blocks for them.",
            "one": "A prompt may need several blocks at once.",
            "partly": "When there are too few blocks, take none. Count before you move any.",
            "still free": "A block that is in a table must leave `free`, or two requests will write to it.",
            "copies": "Change the caller's lists, with `append` and `pop`. `table = ...` makes a new one.",
        }.items()
    },
)


def paged_gather(pool: np.ndarray, table: list[int], tokens: int) -> np.ndarray:
    rows = np.concatenate([pool[block] for block in table])
    return rows[:tokens]


def _gather_cases() -> Iterator[tuple[np.ndarray, list[int], int]]:
    yield np.arange(8.0).reshape(4, 2, 1, 1), [3, 0], 3
    pool = np.random.default_rng(17).standard_normal((7, 4, 2, 3), np.float32)
    yield from [(pool, [5, 1, 4], 10), (pool, [6, 2], 8), (pool, [2], 1), (pool, [4, 0, 3], 5)]


PAGED_GATHER = Exercise(
    solution=paged_gather,
    starter='''
def paged_gather(pool, table, tokens):
    """pool: (pool_blocks, block_size, kv_heads, head_size) -> first `tokens` rows."""
    raise NotImplementedError
''',
    hints=[
        "Token `t` is in the block `table[t // block_size]`, in the slot `t % block_size`.",
        "Or take all the blocks at once: `pool[table]` has them in the table's order.",
        "Join those blocks with `np.concatenate`, and keep the first `tokens` rows.",
    ],
    cases=_gather_cases,
    observe=as_an_array,
    mistakes={
        lambda pool, table, tokens: list(paged_gather(pool, table, tokens)): (
            "Attention needs one array. Give your list of rows to `np.array`."
        ),
        lambda pool, table, tokens: paged_gather(pool, table, tokens - len(table) * pool.shape[1]): (
            "When the blocks are full, `[:-0]` keeps nothing. Keep the first `tokens` rows instead."
        ),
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
        lambda pool, table, tokens: paged_gather(pool, table, tokens - 1): (
            "You leave out the last token. Keep `tokens` rows."
        ),
        lambda pool, table, tokens: paged_gather(
            pool, table, (len(table) - 1) * pool.shape[1] + tokens % pool.shape[1]
        ): "The last block of the table may be full, or empty. Join all the blocks, and keep `tokens` rows.",
        lambda pool, table, tokens: pool[table][:tokens]: (
            "You still have an axis of blocks and an axis of slots. Join them into one of tokens."
        ),
    },
)


def remember_paged(store: tuple, new: np.ndarray, start: int, my: "Any") -> np.ndarray:
    pool, table = store
    block_size = pool.shape[1]
    for position, row in enumerate(new, start):
        block = table[position // block_size]
        pool[block, position % block_size] = row
    return my.paged_gather(pool, table, start + len(new))


def _paged_cases() -> Iterator[tuple[Any, ...]]:
    yield (np.zeros((4, 2, 1, 1)), [3, 0]), np.array([7.0, 8]).reshape(2, 1, 1), 1
    random = np.random.default_rng(17)
    for table, tokens, start in [([5, 1], 3, 0), ([6, 2], 1, 4), ([4, 0, 3], 7, 3), ([2, 5, 1], 1, 6)]:
        yield (random.normal(size=(7, 4, 2, 3)), table), random.normal(size=(tokens, 2, 3)), start


def _with_pool(function: Function, store: tuple, new: np.ndarray, start: int) -> Any:
    pool, table = store[0].copy(), store[1].copy()
    returned = function((pool, table), new, start, SimpleNamespace(paged_gather=paged_gather))
    return None if returned is None else (returned, pool, table)


def _slipped_paging(slip: str, store: tuple, new: np.ndarray, start: int, my: Any) -> np.ndarray:
    pool, table = store[0].copy() if slip in ("copy", "lost") else store[0], store[1]
    block_size = 2 if slip == "two" else pool.shape[1]
    for position, row in enumerate(new, 0 if slip == "no start" else start):
        entry = (start if slip == "one block" else position) // block_size
        pool[entry if slip == "no table" else table[entry], position % block_size] = row
    pool = store[0] if slip == "lost" else pool
    if slip == "new":
        return new
    counts = {"old": start, "count": len(new), "every slot": len(table) * block_size}
    return my.paged_gather(pool, table, counts.get(slip, start + len(new)))


REMEMBER_PAGED = Exercise(
    solution=remember_paged,
    starter='''
def remember_paged(store, new, start, my):
    """store: (pool, table). Write new from position start -> every row so far."""
    raise NotImplementedError
''',
    hints=[
        "Unpack `pool, table = store`. The size of a block is `pool.shape[1]`.",
        "Write a row at a time. Position `p` goes to `pool[table[p // block_size], p % block_size]`.",
        "Return `my.paged_gather(pool, table, start + len(new))`.",
    ],
    cases=_paged_cases,
    observe=_with_pool,
    observed="gave this result, and left this pool and table:",
    mistakes={
        partial(_slipped_paging, slip): hint
        for slip, hint in {
            "copy": "The result is right, but the pool has not changed. Write to `pool[block, slot]`.",
            "lost": "The new rows never reach the pool. `pool[table]` is a copy: use `pool[block, slot]`.",
            "no start": "You wrote over the earlier tokens. The first new row is at position `start`.",
            "no table": "`position // block_size` is an entry of the table. Look up its block there.",
            "one block": "The new rows may go on into the next block. Find the block for each row.",
            "two": "A block does not always have 2 slots. Its size is `pool.shape[1]`.",
            "old": "The new rows are missing from the result. Gather `start + len(new)` rows.",
            "count": "Attention needs the earlier rows as well. Gather `start + len(new)` of them.",
            "new": "Attention needs the earlier rows as well. Return them all with `my.paged_gather`.",
            "every slot": "The last block may not be full. Gather only `start + len(new)` rows.",
        }.items()
    },
)


def shared_blocks(ids: list[int], text: list[int], table: list[int], block_size: int) -> list[int]:
    shared = []
    for index, block in enumerate(table):
        end = (index + 1) * block_size
        if end >= len(ids) or ids[:end] != text[:end]:  # the last id must be left to run
            break
        shared.append(block)
    return shared


def _slipped_sharing(slip: str, ids: list[int], text: list[int], table: list[int], size: int) -> list[int]:
    limit = len(ids) if slip == "all" else len(ids) - 1
    common = next((i for i, pair in enumerate(zip(ids, text, strict=False)) if pair[0] != pair[1]), len(text))
    count = min(common, limit) // size
    if slip == "partial":
        count += min(common, limit) % size > 0
    if slip == "anywhere":
        starts = range(0, limit - size + 1, size)
        return [table[i // size] for i in starts if ids[i : i + size] == text[i : i + size]]
    return list(range(count)) if slip == "entries" else table[:count]


SHARED_BLOCKS = Exercise(
    solution=shared_blocks,
    starter='''
def shared_blocks(ids, text, table, block_size):
    """A new prompt, and another request's text and table -> a list of its blocks."""
    raise NotImplementedError
''',
    hints=[
        "Go through the table in order. Entry `i` ends at the position `end = (i + 1) * block_size`.",
        "Its block can be shared if `ids[:end] == text[:end]` and `end < len(ids)`.",
    ],
    cases=[
        ([1, 2, 3, 4, 5, 9], [1, 2, 3, 4, 5, 6], [7, 3, 5], 2),
        ([1, 2, 3, 4], [1, 2, 3, 4, 5], [7, 3, 5], 2),
        ([1, 9, 3, 4, 5], [1, 2, 3, 4, 5], [7, 3, 5], 2),
        ([1, 2, 9, 4, 5, 6, 7], [1, 2, 3, 4, 5, 6], [7, 3, 5], 2),
        ([1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4], [0, 6], 3),  # the other request's last block is not full
        ([1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 6], [4, 0], 3),
        ([1, 2], [1, 2], [4], 3),
        ([1, 2, 3, 4], [1, 2, 3, 4], [7, 3], 2),  # the same prompt twice
        ([1, 2, 3], [1, 2, 3, 4], [7, 3], 2),  # all of ids matches, and its last block is not full
        ([2, 1, 3], [1, 2, 3], [7, 3], 2),  # the same tokens in another order
        ([1, 2, 3, 4, 2], [1, 2, 3, 4, 5], [7, 3, 5], 2),  # the last token occurs earlier too
    ],
    mistakes={
        partial(_slipped_sharing, slip): hint
        for slip, hint in {
            "all": "You share the whole prompt. Leave its last token to run, since a cache holds no logits.",
            "partial": "Share a block only if it is full, and the two texts are equal up to its end.",
            "anywhere": "A block's keys depend on every token before it. Stop at the first difference.",
            "entries": "Return the blocks' numbers, which are in `table`, and not their places in it.",
        }.items()
    },
)

EXERCISES = [ATTEND_EACH, SCHEDULE, SERVE, ALLOCATE, PAGED_GATHER, REMEMBER_PAGED, SHARED_BLOCKS]
