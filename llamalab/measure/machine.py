"""What this machine is, for the heading of a measurement."""

import platform
import re
from contextlib import suppress
from pathlib import Path


def processor_name() -> str:
    with suppress(OSError):
        about = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
        if name := re.search(r"model name\s*: (.*)", about):
            return name[1] + next((f" ({x.upper()})" for x in ("avx512f", "avx2") if f" {x} " in about), "")
    return platform.processor() or platform.machine()
