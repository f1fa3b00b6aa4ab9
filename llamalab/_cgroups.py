"""The limits that Linux control groups put on this process's processor time and memory.

Containers, JupyterHub and batch schedulers set them, and psutil reports the whole machine regardless. A limit
on any group that contains the process applies to it. Versions 1 and 2 keep the same facts in different files.
"""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
MEMORY_FILES = [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")]  # version 2, then version 1


def cpu_quotas() -> list[float]:
    """How many cores' worth of time each group with a quota may use."""
    quotas = []
    for group in _groups("cpu"):
        with suppress(OSError, ValueError):  # in version 2, no quota is written "max"
            quota, period = _read(group / "cpu.max").split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):
            quotas.append(int(_read(group / "cpu.cfs_quota_us")) / int(_read(group / "cpu.cfs_period_us")))
    return [quota for quota in quotas if quota > 0]  # in version 1, no quota is written -1


def memory_limits() -> list[tuple[int, int]]:
    """The free and the total bytes of each group with a limit. Cached files count as free."""
    limits = []
    for group in _groups("memory"):
        for limit_file, used_key in MEMORY_FILES:
            with suppress(OSError, ValueError, KeyError):  # the other version's file, or a limit of "max"
                limit = int(_read(group / limit_file))
                statistics = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                limits.append((limit - int(statistics[used_key]), limit))
    return limits


def _groups(controller: str) -> list[Path]:
    """The folders of this process's own group for a controller, and of its ancestors."""
    folders: list[Path] = []
    with suppress(OSError, ValueError):  # not Linux
        for line in _read(PROCESS / "cgroup").splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers and controller not in controllers.split(","):  # version 2 lists none
                continue
            for root, mount_point in _mounts(controller if controllers else None):
                # A container may have mounted only its own part of the tree, from `root` down.
                if PurePosixPath(own).is_relative_to(root):
                    group = PurePosixPath(own).relative_to(root)
                    folders += [mount_point / each for each in (group, *group.parents)]
    return folders


def _mounts(controller: str | None) -> list[tuple[str, Path]]:
    """Where a controller of version 1 is mounted, or version 2 for None: (the top group, its folder)."""
    mounts = []
    for line in _read(PROCESS / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split(" ")
        root, mount_point = map(_unescaped, fields[3:5])
        filesystem, _, options = fields[-3:]
        is_version_1 = filesystem == "cgroup" and controller in options.split(",")
        is_version_2 = filesystem == "cgroup2" and controller is None
        if is_version_1 or is_version_2:
            mounts.append((root, Path(mount_point)))
    return mounts


def _unescaped(path: str) -> str:
    r"""mountinfo writes a space as \040."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="surrogateescape")
