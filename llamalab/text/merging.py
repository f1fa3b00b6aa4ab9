"""The loop at the heart of both tokenizers: keep joining the best pair of neighbours."""

import heapq
from collections.abc import Callable


def ranks_of(merges: list[str]) -> dict[str, int]:
    """Each merge is spelt "left right", and its rank is its first place in the list."""
    return dict(zip(reversed(merges), range(len(merges) - 1, -1, -1), strict=True))


def merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Start from characters. Join the neighbours of lowest rank, leftmost first, until none has a rank.

    Searching the whole word after each join would take quadratic time. So candidates wait in a heap,
    and a join offers only the two pairs that it creates.
    """
    end = len(word)
    symbols = list(word)  # each is kept at the place where it starts; "" once it has been joined leftwards
    previous = list(range(-1, end))
    candidates: list[tuple[float, int, int, int]] = []

    def offer(left: int) -> None:
        right = left + len(symbols[left])
        if right < end and (priority := rank(symbols[left], symbols[right])) is not None:
            heapq.heappush(candidates, (priority, left, right, right + len(symbols[right])))

    for place in range(end - 1):
        offer(place)
    while candidates:
        _, left, right, after = heapq.heappop(candidates)
        if len(symbols[left]) != right - left or len(symbols[right]) != after - right:
            continue  # one of the two has been joined to something else since the offer
        symbols[left], symbols[right] = word[left:after], ""
        previous[after] = left
        offer(left)
        if left > 0:
            offer(previous[left])
    return [symbol for symbol in symbols if symbol]
