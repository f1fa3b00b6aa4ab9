"""What this machine is, for the heading of a measurement."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def processor_name() -> str:
    """The name on the box, where the system tells. Python's own answer can be as little as "arm"."""
    with suppress(OSError):
        if name := _ask_the_system().strip():
            return name
    return platform.processor() or platform.machine()


def _ask_the_system() -> str:
    if sys.platform == "win32":
        import winreg

        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0]
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True).stdout.decode(errors="replace")
    about = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
    if name := re.search(r"model name\s*: (.*)", about):
        return name[1] + next((f" ({x.upper()})" for x in ("avx512f", "avx2") if f" {x} " in about), "")
    return ""
