"""Start a process that may do anything, hold it to its limits, and leave nothing of it behind."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from llamalab._display import size_text
from llamalab._errors import LlamalabError
from llamalab.exercises.grading import messages, sandbox
from llamalab.sources.storage import home

STARTING = 300  # seconds for the process to start, which are not the notebook's to pay for
GLANCE = 0.1  # seconds between looks at the clock, the memory and the number of processes
MOST_PROCESSES = 256
MOST_THREADS = 4096  # the GPU simulator starts one for each thread of a block
RUNNER = "from llamalab.exercises.grading.runner import main; main()"


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int  # bytes, for all of a notebook's processes. Its files may take half as much, on top
    sandboxed: bool = True


class Ended(Exception):
    """The notebook cannot go on. The text says why."""


class Unreadable(Ended):
    def __str__(self) -> str:
        return "It sent the grader something unreadable"


class Stopped(Exception):
    pass


class Stop:
    """Notes Ctrl+C, `kill` or a closed terminal, so that a run can end tidily and not in mid-step."""

    signal = 0  # the last that came

    def __enter__(self) -> Self:
        names = (
            ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
        )
        self._before = {
            number: signal.signal(number, lambda number, _: setattr(self, "signal", number))
            for number in signal.Signals
            if number.name in names and signal.getsignal(number) != signal.SIG_IGN  # as under nohup
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)


class NotebookProcess:
    """`runner.py` in a process of its own, for the length of a `with` block. A signal raises Stopped.

    A thread watches it, and kills it if it passes a limit. That ends any wait to send or to receive.
    """

    def __init__(self, arguments: list[str], limits: Limits, stop: Stop) -> None:
        self.limits, self._stop = limits, stop
        self._program = [sys.executable, "-c", RUNNER, *arguments]
        self._deadline = time.monotonic() + STARTING
        self._excess = ""  # the limit that it passed
        self._family: set[psutil.Process] = set()  # it, and the living processes that it was seen to start
        self._finished = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._process = self._start(cleanup)
            watcher = threading.Thread(target=self._watch)
            watcher.start()
            cleanup.callback(self._close, watcher)
            self._wait_until_ready()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def send(self, command: str, argument: Any) -> None:
        with suppress(OSError):  # if it has ended, the next `receive` says why
            self._process.stdin.write(pickle.dumps((command, argument)))
            self._process.stdin.flush()

    def receive(self, most_bytes: int) -> Any:
        line = self._process.stdout.readline(most_bytes)
        if self._stop.signal:
            raise Stopped
        if self._excess or (len(line) < most_bytes and not line.endswith(b"\n")):
            raise Ended(self._excess or "The kernel died")
        try:
            return messages.decode(line)
        except ValueError:
            raise Unreadable from None

    def _start(self, cleanup: ExitStack) -> Any:
        folder = None
        if self.limits.sandboxed:
            command, environment = (
                sandbox.command(self._program, self.limits.memory // 2),
                sandbox.environment(),
            )
        else:
            scratch = tempfile.TemporaryDirectory(prefix="llamalab-", ignore_cleanup_errors=True)
            folder = cleanup.enter_context(scratch)
            command, environment = self._program, _environment_without_sandbox(folder)
        return psutil.Popen(
            command,
            env=environment | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"},  # as in Jupyter
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl+C is for the grader to act on
        )

    def _wait_until_ready(self) -> None:
        try:
            self.receive(100)
        except Ended as ended:
            self._finished.set()
            last_words = self._process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise LlamalabError(f"Python did not start. {ended}. {last_words}".strip()) from None
        if sys.platform == "linux":
            for process in self._look_for_family():
                _restrain(process, self.limits.sandboxed)
        self._deadline = time.monotonic() + self.limits.seconds

    def _watch(self) -> None:
        try:
            while not (self._finished.wait(GLANCE) or self._stop.signal or self._process.poll() is not None):
                self._excess = self._passed_limit()
                if self._excess:
                    break
        finally:
            self._kill()

    def _passed_limit(self) -> str:
        if time.monotonic() > self._deadline:
            return f"Out of time after {self.limits.seconds:g} s"
        family = self._look_for_family()
        if len(family) > MOST_PROCESSES:
            return f"More than {MOST_PROCESSES} processes"
        # The first measure is quick to take, and is never less than the second.
        if all(sum(map(measure, family)) > self.limits.memory for measure in (_resident, _own_memory)):
            return f"Out of memory, past {size_text(self.limits.memory)}"
        return ""

    def _look_for_family(self) -> set[psutil.Process]:
        """They are remembered, since nothing says whose they were once their parent has died."""
        family = {process for process in self._family if process.is_running()}
        with suppress(psutil.Error):
            family |= {self._process, *self._process.children(recursive=True)}
        self._family = family
        return family

    def _kill(self) -> None:
        # A sandbox takes all its processes with it, however fast they multiply, so there is no need to look.
        family = self._family if self.limits.sandboxed else self._look_for_family()
        if sys.platform != "win32":
            with suppress(OSError):  # its group has the children that we never saw
                os.killpg(self._process.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()

    def _close(self, watcher: threading.Thread) -> None:
        self._finished.set()
        watcher.join()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout, self._process.stderr):
            with suppress(OSError):
                pipe.close()


def _environment_without_sandbox(folder: str) -> dict[str, str]:
    # In a checkout that is not installed, Python would not find the package from another folder.
    python_path = filter(None, [os.environ.get("PYTHONPATH"), str(sandbox.PACKAGE.parent)])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(python_path),
        "LLAMALAB_HOME": str(home().resolve()),
        "TMPDIR": folder,  # a lesson that is stopped leaves whole models there
        "IPYTHONDIR": str(Path(folder, ".ipython")),
    }


def _restrain(process: psutil.Process, sandboxed: bool) -> None:
    """For what can happen between two looks. Linux hands these on to the processes that it starts."""
    with suppress(OSError, psutil.Error):
        Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")  # if memory runs out, it goes first
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        if sandboxed:  # outside one, all of the user's threads would count
            process.rlimit(psutil.RLIMIT_NPROC, (MOST_THREADS, MOST_THREADS))


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def _own_memory(process: psutil.Process) -> int:
    """On Linux, mapped files such as a model do not count, and a page that processes share counts once."""
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text("ascii").splitlines()
    except OSError:
        return _resident(process)
    kilobytes = [int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:"))]
    return 1024 * sum(kilobytes) if kilobytes else _resident(process)
