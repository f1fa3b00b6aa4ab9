"""Refuse work that cannot fit in memory, before the operating system ends the process for it."""

from pathlib import Path

import psutil

from llamalab._display import size_text
from llamalab._errors import LlamalabError

TOO_SMALL_TO_CHECK = 16_000_000
CONTROL_GROUPS = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")


def require_memory(nbytes: int, what: str, advice: str, mapped: int = 0) -> None:
    """Check that `nbytes` can be allocated, and that `mapped` bytes of a file fit beside them.

    Mapped pages may be shared with other processes, so they count against all memory, not free memory.
    """
    if nbytes + mapped < TOO_SMALL_TO_CHECK:
        return
    free, total = free_and_total()
    for needed, limit, words in ((nbytes, free, "is free"), (nbytes + mapped, total, "is all there is")):
        if needed > limit:
            raise LlamalabError(
                f"{what} needs {size_text(needed)} of memory, and {size_text(limit)} {words}. {advice}"
            )


def free_and_total() -> tuple[int, int]:
    machine = psutil.virtual_memory()
    limits = [(machine.available, machine.total), *_container_limits(), *_address_space_limit()]
    return max(0, min(free for free, _ in limits)), min(total for _, total in limits)


def _address_space_limit() -> list[tuple[int, int]]:
    """What `ulimit -v` allows."""
    process = psutil.Process()
    if not hasattr(process, "rlimit"):
        return []
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return [(limit - process.memory_info().vms, limit)] if limit > 0 else []


def _container_limits() -> list[tuple[int, int]]:
    """What Linux control groups allow. Containers and JupyterHub use them, and psutil sees past them."""
    try:
        own = Path(OWN_GROUPS.read_text(encoding="utf-8").partition("0::/")[2].strip())
    except OSError:
        return []
    places = [(CONTROL_GROUPS / group, "memory.max", "anon") for group in (own, *own.parents)]
    places.append((CONTROL_GROUPS / "memory", "memory.limit_in_bytes", "total_rss"))  # version 1
    limits = []
    for folder, limit_file, used_key in places:
        try:
            limit = int((folder / limit_file).read_text(encoding="utf-8"))
            words = (folder / "memory.stat").read_text(encoding="utf-8").split()
            limits.append((limit - int(words[words.index(used_key) + 1]), limit))
        except (OSError, ValueError):  # no such group, or its limit is "max"
            continue
    return limits
