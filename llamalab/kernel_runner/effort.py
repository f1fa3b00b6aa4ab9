"""What the simulator counts, so that an exercise can require that a kernel's threads share the work."""

from typing import NamedTuple


class Effort(NamedTuple):
    """The most that any one thread or warp did in a launch. 0 is for not counted: a GPU counts nothing."""

    numbers: int = 0  # that it touched in one of the kernel's arguments
    shared: int = 0  # that it touched in shared memory
    turns: int = 0  # the barriers that it passed, or the threads that queued to write one number
    sectors: int = 0  # of 32 bytes, that one load of a warp fetched from one of the kernel's arguments
