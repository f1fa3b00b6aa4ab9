"""What a learner calls: check an answer, ask for a hint, see the solution."""

import dis
import inspect
import re
from collections import Counter

from llamalab._errors import LlamalabError, brief
from llamalab.course.exercise import Function, Status
from llamalab.exercises.checker.catalog import find
from llamalab.exercises.checker.judging import RecordedFunction, judge
from llamalab.exercises.checker.notes import LOOKS, Note, Source, Verdict

# The line that `working` prints when it lends a solution. The slides leave it out.
STAND_IN = re.compile(r"Using the course's \w+ until yours passes\.\n")

_results: dict[str, Status] = {}
_wrong_answers: dict[str, Function] = {}  # the exercises whose last check failed
_hints_given: Counter[str] = Counter()


def check(name: str, answer: Function) -> Verdict:
    """Try your function, and say what is wrong with it. A wrong answer raises nothing."""
    exercise = find(name)
    require_function(name, answer)
    status, message = judge(exercise, answer)
    _wrong_answers.pop(name, None)
    if status == "failed":
        if helper := _wrong_helper(answer):
            message = f"It calls your `{helper}`, which is not right yet. Mend that one first.\n{message}"
        _wrong_answers[name] = answer
    return give_verdict(name, status, message)


def _wrong_helper(answer: Function) -> str | None:
    """The name of an exercise whose wrong answer this one calls."""
    if not inspect.isfunction(answer):
        return None
    names = [step.argval for step in dis.get_instructions(answer) if step.opname == "LOAD_GLOBAL"]
    used = [answer.__globals__.get(name) for name in names]
    return next((name for name, wrong in _wrong_answers.items() if any(wrong is f for f in used)), None)


def require_function(name: str, answer: Function) -> None:
    if not callable(answer):
        raise LlamalabError(f"Give the function itself, as in check({name!r}, {name}), not {brief(answer)}.")


def give_verdict(name: str, status: Status, message: str) -> Verdict:
    _results[name] = status
    mark, words, color = LOOKS[status]
    return Verdict(f"{mark} {name} {words}", message, color, status=status)


def hint(name: str) -> Note:
    """One more hint each time that you ask."""
    exercise = find(name)
    _hints_given[name] += 1
    lines = list(exercise.hints[: _hints_given[name]])
    title = f"Hint {len(lines)} of {len(exercise.hints)}" if lines else f"{name} has no hints"
    if len(lines) < len(exercise.hints):
        lines.append("Run this again for another.")
    elif not isinstance(exercise.solution, RecordedFunction):
        lines.append(f"To see an answer: `exercises.solution({name!r})`")
    return Note(title, "\n".join(lines))


def solution(name: str) -> Source:
    """The source of one good answer."""
    if isinstance(function := find(name).solution, RecordedFunction):
        raise LlamalabError(f"{name} is homework, and comes with no solution. Try exercises.hint({name!r}).")
    return Source(inspect.getsource(function))


def working(name: str, answer: Function) -> Function:
    """Your function if it passes, and otherwise the solution, so that the lesson can go on. Says which."""
    passed, spare = check(name, answer), find(name).solution
    if passed or isinstance(spare, RecordedFunction):
        print(f"Using your {name}." if passed else f"Using your {name}, which does not pass yet.")
        return answer
    print(f"Using the course's {name} until yours passes.")
    return spare


def results() -> dict[str, Status]:
    """The last verdict on each exercise checked in this kernel: "passed", "failed" or "unsolved"."""
    return dict(_results)
