"""What `llamalab diff` concludes about one subject, such as the stop tokens."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    subject: str
    verdict: Literal["ok", "note", "skipped", "FAULT"]  # a fault is a difference beyond rounding
    text: str
