"""Every lesson runs, and the saved copy is fit to be read."""

import os
import re

import nbformat
import pytest

from tools.run_lessons import NOTEBOOKS, WIDGET_VIEW, outputs, run, tidy

each_lesson = pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
LOCAL_PATH = r"(?<![\w.:/])/(home|Users|tmp|work|root|var|opt|usr|mnt)/|[A-Z]:\\+Users|site-packages"


@each_lesson
@pytest.mark.slow
def test_runs_from_top_to_bottom_with_no_download(path, default_model, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are running tests too
        monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    notebook = run(nbformat.read(path, 4))
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert not [output.text for output in outputs(notebook) if "Warning" in output.get("text", "")]


@each_lesson
def test_saved_copy_has_clean_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 1_500_000
    assert notebook == tidy(nbformat.read(path, 4)), "save it with tools/run_lessons.py"
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    for output in outputs(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        assert WIDGET_VIEW not in output.get("data", {})
    text = re.sub(r"[A-Za-z0-9+/=]{200,}", "", path.read_text(encoding="utf-8"))  # without the pictures
    assert not re.search(LOCAL_PATH, text)


@each_lesson
def test_links_lead_to_lessons(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    for target in re.findall(r"\]\((?!https?:|#|attachment:)([^)#]+)", prose):
        assert (NOTEBOOKS / target).parent == NOTEBOOKS, "a learner's folder holds only the lessons"
        assert (NOTEBOOKS / target).exists()


@pytest.mark.slow
def test_a_widget_that_fails_in_the_background_fails_the_run():
    source = (
        "import time\nfrom llamalab.widgets.base import Panel\n"
        "panel = Panel()\npanel._in_background(lambda: time.sleep(0.3) or 1 / 0)"
    )
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]))


@pytest.mark.slow
def test_a_figure_shows_once_with_or_without_pyplot():
    ours = "from llamalab import plots\nplots.subplots()[0]"
    sources = [ours, "import matplotlib.pyplot as plt\nplt.plot([1, 2]);", ours]
    notebook = run(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in sources]))
    for cell in notebook.cells:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
