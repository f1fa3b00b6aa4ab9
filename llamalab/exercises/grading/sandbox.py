"""The bubblewrap sandbox in which a notebook runs.

It starts from an empty file system, and is given the system's programs and libraries, Python's, this package
without its solutions, its compiled kernels, and the model files. No folder is given whole that might also
hold a teacher's work, such as a checkout, a virtual environment or the model folder.
"""

import glob
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from llamalab._errors import LlamalabError
from llamalab.backends.kernel_cache import READ_ONLY_CACHE
from llamalab.course import lessons
from llamalab.sources.storage import SHELVES, home

PACKAGE = Path(__file__).resolve().parents[2]
PACKAGE_INSIDE = Path("/package/llamalab")
KERNELS_INSIDE = Path("/kernels")
SCRATCH = Path("/tmp")  # with /dev/shm, the only place that can be written. It is kept in memory
SHARED_MEMORY_BYTES = 64_000_000
ISOLATION = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
    *("--uid", "1000", "--gid", "1000", "--hostname", "sandbox", "--new-session", "--die-with-parent"),
)
PARTS_OF_A_PREFIX = ("bin", "sbin", "lib", "lib64", "libexec", "pyvenv.cfg")
SYSTEM_FILES = (
    "/usr/share",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/fonts",
    "/sys/devices/system/cpu",
)
PASSED_ON = ("LD_LIBRARY_PATH", *(f"{name}_NUM_THREADS" for name in ("NUMBA", "OPENBLAS", "OMP", "MKL")))


def require(private: Iterable[str | Path]) -> None:
    """Raise unless the sandbox works here, and hides each of the `private` paths."""
    if problem := _problem():
        raise LlamalabError(
            f"There is no sandbox here: {problem}. Without one, a notebook can read and change all that you "
            "can, solutions and marks included. On an account or a machine with nothing to lose, add "
            "--no-sandbox to grade anyway."
        )
    readable = _readable()
    for path in private:
        for folder in readable:
            if Path(os.path.realpath(path)).is_relative_to(folder):
                raise LlamalabError(
                    f"{path} is inside {folder}, which every notebook can read. Grade in another folder."
                )


def _problem() -> str | None:
    if sys.platform != "linux":
        return "it needs bubblewrap, which runs only on Linux"
    if not shutil.which("bwrap"):
        return "install bubblewrap 0.8 or later, as with `sudo apt install bubblewrap`"
    trial = subprocess.run(
        command([sys.executable, "-c", ""], SHARED_MEMORY_BYTES), env=environment(), capture_output=True
    )
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"bubblewrap fails ({cause}). It must be 0.8 or later, and be allowed to make user namespaces"
    return None


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in PASSED_ON if name in os.environ} | {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": ":".join([str(PACKAGE_INSIDE.parent), *_other_site_packages()]),
        "HOME": str(SCRATCH / "home"),
        "USER": "learner",
        "LANG": "C.UTF-8",
        "LLAMALAB_HOME": str(SCRATCH / "models"),
        "HF_HUB_OFFLINE": "1",
        READ_ONLY_CACHE: str(KERNELS_INSIDE),
    }


def command(program: list[str], scratch_bytes: int) -> list[str]:
    """The command that runs `program` in a new sandbox, where it may write `scratch_bytes` of files."""
    mounts = [
        ("--proc", "/proc"),
        ("--dev", "/dev"),
        ("--size", SHARED_MEMORY_BYTES, "--tmpfs", "/dev/shm"),
        ("--size", scratch_bytes, "--tmpfs", SCRATCH),
        ("--dir", SCRATCH / "home"),
        ("--dir", SCRATCH / "work"),
        *_software(),
        *_compiled_kernels(),
        *(("--ro-bind", home() / name, SCRATCH / "models" / name) for name in _model_files()),
        *(("--remount-ro", path) for path in ("/proc", "/dev", "/")),
    ]
    options = [str(word) for mount in mounts for word in mount]
    bubblewrap = str(shutil.which("bwrap"))
    return [bubblewrap, *ISOLATION, *options, "--chdir", str(SCRATCH / "work"), "--", *program]


def _software() -> Iterator[tuple[str | Path, ...]]:
    """Each folder is mounted at its real path, and its other names are links to that."""
    readable, names = _readable(), _software_paths()
    for path in readable:
        yield "--ro-bind", path, path
    for name in names:
        is_inside_another = any(parent in names or parent in readable for parent in name.parents)
        if name != name.resolve() and not is_inside_another:
            yield "--symlink", name.resolve(), name
    yield "--ro-bind", PACKAGE, PACKAGE_INSIDE
    for path in _with_solutions(readable):
        yield "--tmpfs", path, "--remount-ro", path


def _software_paths() -> list[Path]:
    prefixes = ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix)
    paths = [Path(prefix, part) for prefix in prefixes for part in PARTS_OF_A_PREFIX]
    paths += map(Path, [*SYSTEM_FILES, *_other_site_packages()])
    paths.append(python := Path(sys.executable))
    while python.is_symlink():
        python = Path(os.path.normpath(python.parent.resolve() / python.readlink()))
        paths.append(python)
    return sorted({path for path in paths if os.path.exists(path)})


def _other_site_packages() -> list[str]:
    """Those beside this Python's own, such as the user's. Other folders on the path may hold anything."""
    folders = [Path(entry).absolute() for entry in sys.path if entry not in site.getsitepackages()]
    return [str(folder) for folder in folders if folder.name == "site-packages"]


def _readable() -> list[Path]:
    """The real paths of the software, without those that lie inside another."""
    paths = {path.resolve() for path in _software_paths()}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _with_solutions(readable: list[Path]) -> list[Path]:
    """The folders to hide: the lessons in our copy of the package, and the whole of any other copy."""
    ours = [Path(lessons.__path__[0]).resolve(), PACKAGE / "lessons"]
    copies = {PACKAGE}
    for folder in readable:
        for pattern in ("llamalab", "python*/*-packages/llamalab"):
            copies |= {path.resolve() for path in folder.glob(pattern) if path.is_dir()}
    return [
        *(PACKAGE_INSIDE / path.relative_to(PACKAGE) for path in ours if path.is_dir()),
        *(path for path in sorted(copies) if any(map(path.is_relative_to, readable))),
    ]


def _compiled_kernels() -> Iterator[tuple[str | Path, ...]]:
    """Without them, each notebook would compile every kernel that it uses."""
    from llamalab.backends.cpu.compiling import cache_folder  # imports Numba

    with suppress(RuntimeError):
        yield "--ro-bind", cache_folder(), KERNELS_INSIDE


def _model_files() -> list[str]:
    patterns = [f"{shelf}/**/*.[gG][gG][uU][fF]" for shelf in SHELVES]
    # Unlike Path.glob, this follows a link to a folder on another disk.
    names = [name for pattern in patterns for name in glob.glob(pattern, root_dir=home(), recursive=True)]  # noqa: PTH207
    return [name for name in names if os.path.isfile(home() / name)]
