"""The grader's side of the conversation with a notebook. Verdicts are reached here, outside the sandbox."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llamalab.course.exercise import Exercise, Status
from llamalab.exercises.checker.catalog import declared
from llamalab.exercises.checker.judging import Outcome, first_error, outcomes, status_of
from llamalab.exercises.grading import messages
from llamalab.exercises.grading.trials import Trial
from llamalab.exercises.grading.unattended import Ended, NotebookProcess, Unreadable
from llamalab.exercises.homework import handout
from llamalab.exercises.homework.reading import Homework, teachers_code

LEAST_SECONDS = 10  # for one answer's hidden cases, which otherwise get a tenth of the notebook's time
SHORT_MESSAGE = 1_000_000  # bytes


class Mark(NamedTuple):
    status: str
    remark: str = ""


class AnswerKey:
    """One set of an exercise's cases: the trial that goes into the sandbox, and the results that stay out."""

    def __init__(self, exercise: Exercise, homework: Homework | None = None) -> None:
        self.exercise, self.trial = exercise, Trial.of(exercise, homework)
        self.right = outcomes(exercise, exercise.solution)
        # A right answer may be longer than the solution's, as a list is longer than an array of bytes.
        self.most_bytes = SHORT_MESSAGE + 20 * len(messages.encode([each.value for each in self.right]))

    def judge(self, report: Any) -> Status:
        """`report` is what the notebook says that its answer gave."""
        if not isinstance(report, tuple):
            return "unsolved" if isinstance(report, str) and report == "unsolved" else "failed"
        try:
            theirs = [
                Outcome(right.arguments, value, changed=frozenset(changed))
                for right, (value, changed) in zip(self.right, report, strict=True)
            ]
        except (TypeError, ValueError):
            raise Unreadable from None
        return status_of(self.exercise, theirs, self.right)


class AnswerKeys:
    """The course's exercises and a teacher's own. Each solution is run once for the whole class."""

    def __init__(self, homework: Homework | None = None) -> None:
        self.homework = homework
        self._course = {exercise.name: exercise for _, exercise in declared()}
        self._visible: dict[str, AnswerKey] = {}
        self.hidden: dict[str, AnswerKey] = {}
        if homework:
            handout.record(homework)  # these refuse checks that would carry a solution into the sandbox
            handout.record(homework, hidden=True)
            with teachers_code(homework.path):
                self._visible = {each.name: AnswerKey(each, homework) for each in homework.own}
                self.hidden = {each.name: AnswerKey(each.hidden(), homework) for each in homework.own}

    def visible(self, name: str) -> AnswerKey | None:
        if name not in self._visible and name in self._course:
            self._visible[name] = AnswerKey(self._course[name])
        return self._visible.get(name)


@dataclass
class Examiner:
    """Takes one notebook through its cells, and marks each answer that it checks."""

    keys: AnswerKeys
    process: NotebookProcess
    settled: dict[str, Mark] = field(default_factory=dict)  # by an earlier run, and not tried again
    marks: dict[str, Mark] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # by the cell's index
    cells_run: int = 0
    ending: str = ""  # why the notebook did not reach its end
    lent: set[str] = field(default_factory=set)  # exercises whose solutions a trial has taken in
    doubtful: set[str] = field(default_factory=set)  # those that passed only afterwards

    def examine(self, cells: Sequence[str], names: Sequence[str]) -> None:
        """Run the cells. Then try each of `names` that has not passed: it may be mended below its check."""
        try:
            for index, source in enumerate(cells):
                if isinstance(error := self._command("run", source), str):
                    self.errors[index] = error
                self.cells_run += 1
            for name in names:
                if not self._has_passed(name):
                    self._command("look again", name)
        except Ended as ended:
            self.ending = str(ended)
        except RecursionError:  # an answer checks itself
            self.ending = str(Unreadable())

    def _command(self, command: str, argument: Any, most_bytes: int = SHORT_MESSAGE) -> Any:
        """Return the reply. Until it comes, the notebook may ask for checks, even from within an answer."""
        reply = "tried" if command == "try" else "done"
        self.process.send(command, argument)
        while True:
            match self.process.receive(most_bytes):
                case ("check", str(name)):
                    self.process.send("status", self._check(name, is_last_look=command == "look again"))
                case (str(kind), content) if kind == reply:
                    return content
                case _:
                    raise Unreadable

    def _check(self, name: str, is_last_look: bool) -> str | None:
        """Mark an answer. The notebook hears only how it did on the visible cases."""
        if name in self.settled:
            return "passed" if self.settled[name].status == "passed" else "failed"
        if not (key := self.keys.visible(name)):
            return None
        patience = max(self.process.limits.seconds / 10, LEAST_SECONDS)
        status, mishap = self._try(key, patience if is_last_look else None)
        mark = Mark(status)
        if (error := first_error(key.right)) is not None:
            mark = Mark(status, f"{name} cannot be checked here, since the solution itself fails: {error}")
        elif mishap == "not lent":
            mark = Mark(status, f"{name} calls a solution of the course, and none is lent in grading.")
        elif status == "passed" and name in self.keys.hidden:
            hidden_status, mishap = self._try(self.keys.hidden[name], patience)
            if hidden_status != "passed":
                verb = "runs out of time" if mishap == "too slow" else "fails"
                mark = Mark("failed", f"{name} {verb} on a hidden case.")
        if mark.status == "passed" and name in self.lent and not self._has_passed(name):
            self.doubtful.add(name)
        # A starter may be left under the exercise's name, after an attempt that had another.
        if not (is_last_look and status == "unsolved" and name in self.marks):
            self.marks[name] = mark
        return status

    def _try(self, key: AnswerKey, seconds: float | None) -> tuple[Status, str]:
        """The status, and the notebook's word for what went wrong, if it gave one in place of results."""
        self.lent |= key.trial.lends
        report = self._command("try", (key.trial, seconds, key.most_bytes), key.most_bytes)
        return key.judge(report), report if isinstance(report, str) else ""

    def _has_passed(self, name: str) -> bool:
        return name in self.marks and self.marks[name].status == "passed"
