"""Measurements from real GPUs, for machines that have none. Running this package makes them."""

import json
from pathlib import Path
from typing import Any

from llamalab._errors import one_of

__all__ = ["CARDS", "figures"]

CARDS = tuple(sorted(path.stem for path in Path(__file__).parent.glob("*.json")))


def figures(card: str = "h200") -> dict[str, Any]:
    """All that was measured on one of `CARDS`. docs/gpu.md lists the keys."""
    path = Path(__file__).with_name(f"{one_of('card', card, CARDS)}.json")
    return json.loads(path.read_text(encoding="utf-8"))
