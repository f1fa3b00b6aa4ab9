"""Report what works on this machine, and how to mend what does not."""

import argparse
import os
import platform
import uuid
from importlib import metadata
from pathlib import Path

import numpy as np

from llamalab import __version__, backends
from llamalab._display import printable, size_text, text_table
from llamalab._errors import LlamalabError
from llamalab._memory import free_and_total
from llamalab.backends.cuda import availability
from llamalab.backends.threads import cpu_threads
from llamalab.measure.machine import processor_name
from llamalab.sources.checking import open_whole
from llamalab.sources.locating import DEFAULT_MODEL, converted_path
from llamalab.sources.storage import home, stored_models

OK, NOTE, BROKEN = "ok", "note", "BROKEN"
Finding = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if anything is broken. To have no GPU is not to be broken."


def execute(arguments: argparse.Namespace) -> int:
    print(f"llamalab {__version__}, Python {platform.python_version()}, {printable(platform.platform())}\n")
    checks = {"packages": _packages, "memory": _memory, "models": _models, "CPU": _cpu, "GPU": _gpu}
    findings = {name: check() for name, check in checks.items()}
    print(text_table((name, *finding) for name, finding in findings.items()))
    return int(any(state == BROKEN for state, _ in findings.values()))


def _packages() -> Finding:
    try:
        names = "numpy", "numba", "gguf", "jupyterlab", "ipywidgets", "matplotlib"
        return OK, ", ".join(f"{name} {metadata.version(name)}" for name in names)
    except metadata.PackageNotFoundError as error:
        return BROKEN, f"{error.name} is not installed. Run: python -m pip install {error.name}"


def _memory() -> Finding:
    free, total = free_and_total()
    amount = f"{size_text(free)} free of {size_text(total)}"
    return (
        (OK, amount) if free > 2e9 else (NOTE, f"{amount}. Shut down the notebooks that you are not using.")
    )


def _models() -> Finding:
    try:
        for path in stored_models():
            open_whole(path)
    except LlamalabError as error:
        return BROKEN, str(error)
    if os.path.isfile(converted_path(DEFAULT_MODEL)):
        return OK, f"The default model is in {home()}"
    nearest = next(
        folder for folder in (home().absolute(), *home().absolute().parents) if os.path.exists(folder)
    )
    if not _can_write_in(nearest):
        return BROKEN, f"Cannot write in {home()}. Set LLAMALAB_HOME to a folder of your own."
    return NOTE, f"The default model will be downloaded to {home()} when it is first needed."


def _can_write_in(folder: Path) -> bool:
    """Only trying tells: on Windows, `os.access` calls every folder writable."""
    trial = folder / f".llamalab-{uuid.uuid4().hex}"
    try:
        trial.mkdir()
        trial.rmdir()
    except OSError:
        return False
    return True


def _cpu() -> Finding:
    try:
        doubled = backends.create("numba").ops.scale(np.array([[1, 2, 3]], np.float32), 2).tolist()
    except LlamalabError as error:
        return BROKEN, str(error)
    except Exception as error:  # Numba and LLVM have errors of their own
        cause = str(error).strip().partition("\n")[0]
        advice = 'Run `python -m pip install --upgrade numba`, or use backend="numpy".'
        return BROKEN, f"A trial kernel failed: {cause} {advice}"
    if doubled != [[2, 4, 6]]:
        return BROKEN, f'A trial kernel doubled 1, 2, 3 to {doubled}. Use backend="numpy".'
    return OK, f"{processor_name()}, {cpu_threads()} threads"


def _gpu() -> Finding:
    if reason := availability.reason_to_avoid():
        is_absent = availability.is_simulated() or availability.missing_part()
        return NOTE if is_absent else BROKEN, f"{reason} Models run on the CPU."
    from llamalab.backends.cuda.memory import gpu

    (free, total), (major, minor) = gpu().free_and_total(), gpu().capability
    return OK, (
        f"{gpu().name}, compute capability {major}.{minor}, {size_text(free)} free of {size_text(total)}, "
        f'numba-cuda {metadata.version("numba-cuda")}. backend="auto" uses it.'
    )
