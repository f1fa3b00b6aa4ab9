"""What an installation gets: the same requirements by every route, and every file that the package reads."""

import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.support import ROOT


def test_the_conda_environment_has_the_requirements_of_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    environment = yaml.safe_load((ROOT / "environment.yml").read_text(encoding="utf-8"))
    python, *packages, pip, from_pip = environment["dependencies"]
    assert [package.replace("matplotlib-base", "matplotlib") for package in packages] == project[
        "dependencies"
    ]
    assert (pip, from_pip) == ("pip", {"pip": ["."]})
    chosen, oldest = python.removeprefix("python="), project["requires-python"].removeprefix(">=")
    assert [*map(int, chosen.split("."))] >= [*map(int, oldest.split("."))]


@pytest.mark.slow
def test_a_wheel_carries_the_package_its_data_and_the_lessons_and_no_more(tmp_path):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        carried = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}
    lessons = {f"llamalab/lessons/{file.name}": file for file in (ROOT / "notebooks").glob("*.ipynb")}
    package = {
        file.relative_to(ROOT).as_posix(): file
        for file in (ROOT / "llamalab").rglob("[!.]*.*")
        if "__pycache__" not in file.parts
    }
    assert len(lessons) >= 14 and {".py", ".txt", ".json"} <= {file.suffix for file in package.values()}
    assert [
        name for name, file in (lessons | package).items() if carried.get(name) != file.read_bytes()
    ] == []
    assert [name for name in carried if not name.startswith("llamalab/") or name.endswith(".gguf")] == []


def test_the_source_archive_has_all_that_a_wheel_is_built_from():
    archive, wheel = (
        {Path(file.path) for file in builder(str(ROOT)).recurse_included_files()}
        for builder in (SdistBuilder, WheelBuilder)
    )
    assert ROOT / "notebooks" / "01-first-words.ipynb" in wheel
    assert {file for file in wheel - archive if ".ipynb_checkpoints" not in file.parts} == set()


def test_the_repository_holds_the_lessons_once():
    assert not list((ROOT / "llamalab").rglob("*.ipynb"))
