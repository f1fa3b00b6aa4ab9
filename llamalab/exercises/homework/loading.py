"""Make a teacher's exercises known to `check` and `hint`."""

import os
from pathlib import Path

from llamalab._errors import LlamalabError, as_path, brief
from llamalab.course.exercise import Exercise
from llamalab.exercises.checker import catalog
from llamalab.exercises.checker.notes import Note
from llamalab.exercises.homework import handout, reading


def load(path: str | os.PathLike[str]) -> Note:
    """Add the exercises of a `.checks` file from `llamalab handout`, or of the teacher's own `.py` file."""
    exercises = _read(as_path(path))
    catalog.loaded.update({exercise.name: exercise for exercise in exercises})
    return Note("Ready to check", ", ".join(f"`{exercise.name}`" for exercise in exercises))


def _read(path: Path) -> list[Exercise]:
    if not os.path.isfile(path):
        raise LlamalabError(f"There is no file {path}. Put it in the same folder as this notebook.")
    if path.suffix.lower() == ".py":
        return reading.read(path).own
    try:
        return handout.restore(path.read_bytes())
    except (LlamalabError, OSError) as error:
        raise LlamalabError(f"{path} cannot be loaded. {error}") from None
    except ImportError as error:
        raise LlamalabError(
            f"{path} needs the module {error.name}. Install it, or tell your teacher."
        ) from None
    except Exception as error:
        raise LlamalabError(
            f"{path} is damaged, or is not a .checks file: {brief(error)}. Download it again."
        ) from None
