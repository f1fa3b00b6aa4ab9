"""What `llamalab diff` concludes about one subject, such as the stop tokens."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    subject: str
    verdict: Literal["ok", "note", "FAULT"]  # a fault makes B behave otherwise than A, beyond rounding
    text: str
