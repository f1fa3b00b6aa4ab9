"""Prefix sharing: a beginning that several prompts have is read once, and each gets a copy of its cache.

The shared beginnings form a tree. A system prompt may be followed by one of several documents, say, and each
document by several questions. The whole tree is found before any work starts, because a recurrent state can
be copied only at the end of a pass, and never cut back afterwards.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from llamalab.generation.loop import Cache, Engine, common_length, temporary_cache

SHORTEST_SHARED = 8  # fewer tokens are not worth a pass and a copy, unless they are all but a prompt's last


@dataclass(eq=False)
class Prefix:
    """A node of the tree. It is freed, with its cache, when the last prompt that needs it has started."""

    prompt: list[int]  # one of those that begin with it
    length: int
    parent: "Prefix | None"  # the shorter prefix that it goes on from, until it has been read
    context: int  # of its cache and so of the copies, which must have room for any of the replies
    path: tuple[int, ...]  # the index of the first prompt under each node, from the root down to this one
    new_copy: Callable[[], Cache] | None = None  # set once it has been read


def find_prefixes(prompts: Mapping[int, list[int]], slots: Mapping[int, int]) -> dict[int, Prefix]:
    """The longest shared prefix of each prompt that has one, by the prompt's index.

    In sorted order, the prompts with any one beginning are neighbours. A prompt's last token is never shared,
    since a cache holds no logits.
    """
    order = sorted(prompts, key=prompts.__getitem__)
    with_next = [common_length(prompts[one][:-1], prompts[other][:-1]) for one, other in pairwise(order)]
    found: dict[int, Prefix] = {}
    groups: list[tuple[int, int, Prefix | None]] = [(0, len(order), None)]  # ranges of `order` to look at
    while groups:
        start, stop, prefix = groups.pop()
        members = order[start:stop]
        if len(members) < 2:
            if prefix:
                found[members[0]] = prefix
            continue
        length = min(with_next[start : stop - 1])
        gain = length - (prefix.length if prefix else 0)
        is_whole = all(len(prompts[index]) == length + 1 for index in members)
        if gain >= SHORTEST_SHARED or (gain > 0 and is_whole):
            context = prefix.context if prefix else max(slots[index] for index in members)
            path = (*prefix.path, min(members)) if prefix else (min(members),)
            prefix = Prefix(prompts[members[0]], length, prefix, context, path)
        cuts = [at + 1 for at in range(start, stop - 1) if with_next[at] == length]
        groups += [(first, end, prefix) for first, end in pairwise([start, *cuts, stop])]
    return found


def serving_order(indices: Sequence[int], prefixes: Mapping[int, Prefix]) -> list[int]:
    """The given order, but with each prefix's prompts together, so that few prefixes are held at once."""
    return sorted(indices, key=lambda index: prefixes[index].path if index in prefixes else (index,))


def tokens_read(prefix: Prefix | None, claimed: set[Prefix]) -> int:
    """How much of a prefix is read for an earlier prompt. The rest is added to `claimed`, for this prompt."""
    while prefix and not prefix.new_copy and prefix not in claimed:
        claimed.add(prefix)
        prefix = prefix.parent
    return prefix.length if prefix else 0


def read_prefixes(engine: Engine, unread: set[Prefix]) -> None:
    """Each is read after its parent. Those that do not wait for one another share their passes."""
    waiting = sorted(unread, key=lambda prefix: prefix.path)
    while waiting:
        ready, caches = [], []
        for prefix in waiting:
            if prefix.parent is None:
                caches.append(temporary_cache(engine, prefix.context))
            elif prefix.parent.new_copy:
                caches.append(prefix.parent.new_copy())
            else:
                continue
            ready.append(prefix)
        ids_lists = [one.prompt[len(cache) : one.length] for one, cache in zip(ready, caches, strict=True)]
        for _ in engine.last_logits(ids_lists, caches):
            pass
        for prefix, cache in zip(ready, caches, strict=True):
            prefix.new_copy, prefix.parent = cache._copier(), None
        waiting = [prefix for prefix in waiting if not prefix.new_copy]
