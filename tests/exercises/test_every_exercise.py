"""What must hold for each exercise that any lesson declares."""

import copy
import inspect

import nbformat
import numpy as np
import pytest

from llamalab import exercises
from llamalab.exercises.checker.catalog import declared
from llamalab.exercises.checker.judging import outcomes, status_of
from tools.run_lessons import NOTEBOOKS

ALL = list(declared())
each_exercise = pytest.mark.parametrize(("lesson", "exercise"), ALL, ids=[f"{n}-{e.name}" for n, e in ALL])


def defined(source, name):
    """The function that a learner gets by running `source` in a notebook that has imported NumPy."""
    namespace = {"np": np}
    exec(source, namespace)
    return namespace[name]


def test_names_are_unique():
    assert len({exercise.name for _, exercise in ALL}) == len(ALL)


@each_exercise
def test_the_solution_passes_as_shown(lesson, exercise):
    for arguments in exercise.arguments():
        exercise.observe(exercise.solution, *arguments)  # no case makes it raise
    assert exercises.check(exercise.name, defined(repr(exercises.solution(exercise.name)), exercise.name))


@each_exercise
def test_the_starter_is_unsolved(lesson, exercise):
    verdict = exercises.check(exercise.name, defined(exercise.starter, exercise.name))
    assert verdict.status == "unsolved" and verdict.message.startswith("Replace the `raise`")
    assert exercise.hints


@each_exercise
def test_each_usual_mistake_gets_its_own_hint(lesson, exercise):
    assert len(set(exercise.mistakes.values())) == len(exercise.mistakes) > 0
    for mistake, hint in exercise.mistakes.items():
        verdict = exercises.check(exercise.name, mistake)
        assert verdict.status == "failed" and verdict.message.startswith(hint), hint


def spoiling(solution, index, spoiled):
    """An answer that gives the right result, and then changes one argument if that is a container."""

    def answer(*arguments):
        result, argument = copy.deepcopy(solution(*arguments)), arguments[index]
        if isinstance(argument, np.ndarray):
            argument[...] = argument == 0
        elif isinstance(argument, list | dict | set):
            argument.clear()
        else:
            return result
        spoiled.append(index)
        return result

    return answer


@pytest.mark.parametrize(
    "exercise",
    [each for lesson, each in ALL if int(lesson) >= 14 and not inspect.isgeneratorfunction(each.solution)],
    ids=lambda exercise: exercise.name,
)
def test_an_answer_that_spoils_an_argument_fails(exercise):
    right = outcomes(exercise, exercise.solution)
    for index, name in enumerate(inspect.signature(exercise.solution).parameters):
        spoiled = []
        theirs = outcomes(exercise, spoiling(exercise.solution, index, spoiled))
        assert status_of(exercise, theirs, right) == ("failed" if spoiled else "passed"), name


@each_exercise
def test_the_notebook_holds_this_starter_and_checks_it(lesson, exercise):
    (path,) = NOTEBOOKS.glob(f"{lesson}-*.ipynb")
    code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    assert exercise.starter.strip() in code
    assert f'exercises.check("{exercise.name}", {exercise.name})' in code
