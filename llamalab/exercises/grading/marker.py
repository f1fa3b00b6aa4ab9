"""The part of grading that runs inside a learner's kernel: it writes down each verdict as it is given."""

import _thread
import io
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython
from jupyter_client.jsonutil import json_default

from llamalab.course.exercise import Exercise, Function, Status
from llamalab.exercises.checker import catalog, checks
from llamalab.exercises.checker.judging import judge
from llamalab.exercises.homework import handout, loading


class Mark(NamedTuple):
    status: str
    remark: str = ""


class Marker:
    """`hidden` has a teacher's exercises on their hidden cases. Each answer gets `seconds` for those."""

    def __init__(self, log: str, hidden: list[Exercise], seconds: float) -> None:
        self.log, self.seconds = log, seconds
        self.hidden = {exercise.name: exercise for exercise in hidden}
        self.too_slow: list[Function] = []

    def mark(self, name: str, answer: Function, status: Status) -> None:
        """Hidden cases are tried at once, since the notebook may never reach its end."""
        remark = ""
        if status == "passed" and name in self.hidden:
            result = self.judge_in_time(self.hidden[name], answer)
            if result != "passed":
                status = "failed"
                remark = f"{name} {'fails' if result else 'runs out of time'} on a hidden case."
        with Path(self.log).open("a", encoding="utf-8") as file:  # closed each time: a crash loses nothing
            file.write(json.dumps([name, status, remark]) + "\n")

    def look_again(self, namespace: dict[str, Any], names: list[str]) -> None:
        """Try each exercise that has not passed, by its name. It may have been mended below its check."""
        verdicts = read(self.log)
        for name in names:
            exercise, answer = catalog.find(name), namespace.get(name)
            passed = name in verdicts and verdicts[name].status == "passed"
            if passed or not callable(answer) or answer is exercise.solution:
                continue
            status = self.judge_in_time(exercise, answer)
            if name not in verdicts or status in ("passed", "failed"):  # an attempt may have had another name
                self.mark(name, answer, status or "failed")

    def judge_in_time(self, exercise: Exercise, answer: Function) -> Status | None:
        """None if time ran out. An endless loop in one answer must not cost the marks for the others."""
        if answer in self.too_slow:
            return None
        timer = threading.Timer(self.seconds, _thread.interrupt_main)
        try:
            timer.start()
            return judge(exercise, answer)[0]
        except KeyboardInterrupt:
            self.too_slow.append(answer)
            return None
        except Exception:  # its result could not even be compared or shown
            return "failed"
        finally:
            timer.cancel()


_marker: Marker


def begin(log: str, seconds: float, handouts: list[str]) -> None:
    """Prepare this kernel to run with nobody watching. `handouts`: a teacher's visible and hidden cases."""
    global _marker
    hidden: list[Exercise] = []
    if handouts:
        loading.graders_copy, hidden = map(handout.restore, handouts)
        loading.load("any")  # the notebook's own call may have been deleted
    _marker = Marker(log, hidden, seconds)
    checks.listeners.append(_marker.mark)
    shell: Any = get_ipython()
    # Nobody reads the output, and a loop that prints can make gigabytes of it.
    sys.stdout, sys.stderr = _Sink(), _Sink()
    shell.display_pub.publish = shell.showtraceback = _ignore
    shell.events.register("post_execute", _mend_streams)
    # In ASCII, since the kernel never answers if an error's text is not fit for UTF-8.
    shell.kernel.session.pack = lambda message: json.dumps(message, default=json_default).encode()
    shell.ask_exit = _ignore  # after exit(), it would be a matter of luck how many more cells ran


def end(names: list[str]) -> None:
    shell: Any = get_ipython()
    _marker.look_again(shell.user_ns, names)


def read(log: str) -> dict[str, Mark]:
    """The last verdict on each exercise. The kernel may have been killed in the middle of a line."""
    try:
        *lines, _ = Path(log).read_text(encoding="utf-8").split("\n")
    except FileNotFoundError:
        return {}
    return {name: Mark(status, remark) for name, status, remark in map(json.loads, lines)}


class _Sink(io.TextIOWrapper):
    def __init__(self) -> None:
        super().__init__(Path(os.devnull).open("wb"), "utf-8", "replace")  # noqa: SIM115

    def close(self) -> None:
        """It stays open, so that the rest of the cell can print."""


def _mend_streams() -> None:
    """The kernel flushes both after each cell, and never answers if that fails."""
    for name in ("stdout", "stderr"):
        try:
            getattr(sys, name).flush()
        except Exception:
            setattr(sys, name, _Sink())


def _ignore(*_: Any, **__: Any) -> None:
    pass
