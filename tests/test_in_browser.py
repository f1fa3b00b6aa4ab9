"""The lessons in a browser: the site's JupyterLite, in Chromium, from a sub-path of a plain web server.

Starting a kernel is slow, so one test follows a learner through two visits.
"""

import base64
import csv
import json
import shutil
import threading

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

from book.lite import building, packages
from llamalab import exercises
from llamalab.exercises.optional import recorded_name
from tests.browser import drag
from tests.lite import pyodide_for_tests
from tests.support import ROOT, python, tiny_path
from tools.run_in_browser import Notebook, QuietHandler, served

LESSON = "01-first-words.ipynb"
KERNEL_CASES = ROOT / "tests/data/wasm_cases.py"


class Server(QuietHandler):
    """It lists the requests for the model's parts, and cuts the third one short.

    Like a slow connection, it sends the service worker only after the lesson has opened.
    """

    parts = []  # noqa: RUF012
    lesson_is_open = threading.Event()

    def copyfile(self, source, target):
        if "/lite/service-worker.js" in self.path:
            self.lesson_is_open.wait(300)
        if self.path.endswith(".bin"):
            self.parts.append(self.path)
            if len(self.parts) == 3:
                return target.write(source.read(1000))
        return super().copyfile(source, target)


def add_cell(notebook, source):
    notebook.page.evaluate(
        """source => {
            const { content, model } = jupyterapp.shell.currentWidget;
            model.sharedModel.addCell({ cell_type: "code", source });
            content.activeCellIndex = model.cells.length - 1;
        }""",
        source,
    )


def run_new_cell(notebook, source):
    """The text of each of its outputs."""
    add_cell(notebook, source)
    notebook.command("notebook:run-cell")
    outputs = notebook.contents().cells[-1].outputs
    return [output.get("text") or output.get("evalue") or output.data["text/plain"] for output in outputs]


def a_download_that_is_cut_short_says_so_and_goes_on_later(notebook, parts):
    with pytest.raises(RuntimeError, match=r"stopped after 8 MB of 271 MB.*run this cell again"):
        notebook.python("import llamalab; llamalab.load()")
    notebook.python("llamalab.load()")
    assert len(Server.parts) == len(parts) + 1


def the_logits_are_those_of_numpy_on_a_computer(notebook, model):
    ids = model.tokenizer.encode(exercises.passage())[:40]
    printed = notebook.python(
        f"import base64; cache = model.new_cache(); ids = {ids}\n"
        "rows = [model.logits(ids[:-1], cache=cache)[-1], model.logits(ids[-1:], cache=cache)[0]]\n"
        "print(base64.b64encode(np.array(rows)).decode())"
    )
    logits = np.frombuffer(base64.b64decode(printed), np.float32).reshape(2, -1)
    np.testing.assert_allclose(logits, model.logits(ids)[-2:], rtol=0, atol=1e-4)


def stop_ends_a_reply_that_is_streaming(notebook):
    notebook.python("model.tokenizer.stop_ids = frozenset()")
    add_cell(notebook, "widgets.Chat(model, 'Count to a million.', max_tokens=4000)")
    notebook.command("notebook:run-cell")
    chat = notebook.page.locator(".jp-Cell.jp-mod-active .llamalab-live")
    expect(chat).to_contain_text("tokens/s · writing…")
    chat.get_by_role("button", name="Stop").click()
    expect(chat).to_contain_text("stopped")


def interrupt_ends_a_cell(notebook):
    add_cell(notebook, "print('spinning'.upper())\nwhile True: pass")
    notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    cell = notebook.page.locator(".jp-Cell.jp-mod-active")
    expect(cell).to_contain_text("SPINNING")
    notebook.command("notebook:interrupt-kernel")
    expect(cell).to_contain_text("KeyboardInterrupt")


def cells_that_cannot_run_are_skipped_and_mistakes_are_not(notebook, lite):
    source = "fast = llamalab.load(backend='numba')\nfast"
    recorded = [{"data": {"text/plain": "<the saved result>"}, "metadata": {}}]
    (lite / "llamalab" / recorded_name(source)).write_text(json.dumps(recorded), encoding="utf-8")
    skipped = "Skipped: this cell needs Numba, which a browser does not have."
    note, result = run_new_cell(notebook, source)
    assert note.startswith(skipped) and result == "<the saved result>"
    exercise = "exercises.check('times_ten', abs)"
    unfinished = "sums = np.zeros(4)\nimport numba"
    for source in ("fast.config", unfinished, "sums", "# needs numba\n1 / 0", exercise):
        assert run_new_cell(notebook, source) == [skipped + "\n"]
    for source, need in [
        ("import subprocess; subprocess.run(['python'])", "a second process"),
        ("import threading; threading.Thread().start()", "a second thread"),
    ]:
        assert run_new_cell(notebook, source) == [skipped.replace("Numba", need) + "\n"]
    assert run_new_cell(notebook, "fats.config") == ["name 'fats' is not defined"]
    assert run_new_cell(notebook, "import nmuba") == ["No module named 'nmuba'"]


def a_model_is_saved_and_loaded_in_the_learners_folder(notebook):
    data = base64.b64encode(tiny_path().read_bytes())
    notebook.python(
        f"with open('tiny.gguf', 'wb') as file: file.write(base64.b64decode({data}))\n"
        "tiny = llamalab.load('tiny.gguf')\n"
        "copy = llamalab.load(tiny.save('copy.gguf', dtype='f32'))\n"
        "assert np.array_equal(copy.logits([1, 2, 3]), tiny.logits([1, 2, 3]))"
    )


def no_request_for_a_file_leaves_a_cell_waiting(notebook):
    """JupyterLite by itself answers none of these."""
    write = "with open('notes.json', 'w') as file: file.write('[1]')\n"
    read = "print(open('notes.json').read())\n"
    delete = "jupyterapp.serviceManager.contents.delete('notes.json')"
    assert notebook.python(write + write + read) == "[1]\n"
    notebook.page.evaluate(delete)
    with pytest.raises(RuntimeError, match="FileNotFoundError"):
        notebook.python(read)
    assert notebook.python(write + read) == "[1]\n"

    notebook.page.evaluate(
        """() => {
            const { contents } = jupyterapp.serviceManager;
            contents.save = async (path, ...rest) => {
                if (path.endsWith("full.txt")) throw new Error("The browser's storage is full.");
                return Object.getPrototypeOf(contents).save.call(contents, path, ...rest);
            };
        }"""
    )
    with pytest.raises(RuntimeError, match="OSError"):
        notebook.python("with open('full.txt', 'w') as file: file.write('text')")


def figures_follow_a_drag(notebook):
    """The figure's script answers the bandwidth by itself, and Python answers the latency."""
    add_cell(notebook, "widgets.LinkSpeed({1: 0.008}, blocks=32, dim=4096)")
    notebook.command("notebook:run-cell")
    figure = notebook.page.locator(".jp-Cell.jp-mod-active .llamalab-live")
    on_two_devices = figure.locator(".speed-up").nth(1)
    # Each device computes for 4 ms, and sends 128 messages of 4,096 bytes.
    expect(on_two_devices).to_have_text("1.8×")
    drag(figure.get_by_label("latency"), 1)
    expect(on_two_devices).to_have_text("1×")  # 30 µs for each message adds 3.8 ms
    drag(figure.get_by_label("bandwidth"), 0)
    expect(on_two_devices).to_have_text("0.66×")  # at 0.125 GB/s, their bytes add 4.2 ms


def parts_of_the_engine_are_kept_beside_the_lesson(notebook):
    for name in ("evict", "quantise_cache"):  # the second replaces the file
        source = f"{exercises.solution(name)!r}\nexercises.keep({name})"
        assert run_new_cell(notebook, source) == [f"{name}: kept\n"]
    kept = notebook.python("import json; print(list(json.load(open('engine-parts.json'))))")
    assert kept == "['evict', 'quantise_cache']\n"


def solve_softmax(notebook, lesson_cells):
    """Delete the test's cells, answer the exercise, and wait until it is stored with no click on Save."""
    answer = f"{exercises.solution('softmax')!r}\nexercises.check('softmax', softmax)"
    notebook.page.evaluate(
        """([answer, count]) => {
            const { content, model } = jupyterapp.shell.currentWidget;
            model.sharedModel.deleteCellRange(count, model.cells.length);
            const cells = model.sharedModel.cells;
            content.activeCellIndex = cells.findIndex(cell => cell.source.startsWith("def softmax"));
            cells[content.activeCellIndex].setSource(answer);
        }""",
        [answer, lesson_cells],
    )
    notebook.command("notebook:run-cell")
    expect(notebook.page.locator(".jp-Cell.jp-mod-active")).to_contain_text("✓ softmax passes")
    notebook.page.wait_for_function("!jupyterapp.shell.currentWidget.model.dirty")
    return answer


def marks_of_download(notebook, path):
    with notebook.page.expect_download() as download:
        notebook.command("docmanager:download")
    download.value.save_as(path)
    options = ["--csv"] if shutil.which("bwrap") else ["--csv", "--no-sandbox"]
    (row,) = csv.DictReader(python("-m", "llamalab", "grade", path, *options).stdout.splitlines())
    return row


def test_lesson_01_runs_from_top_to_bottom_and_the_work_is_kept(
    chromium, default_model, tmp_path, monkeypatch, request
):
    monkeypatch.setenv("LLAMALAB_PYODIDE", str(pyodide_for_tests(tmp_path / "pyodide")))
    lite = tmp_path / "www/any course/lite"
    building.build(lite)
    parts = json.loads((lite / "llamalab/site.json").read_bytes())["modelParts"]
    context, requests = chromium.new_context(), []
    request.addfinalizer(context.close)
    context.on("request", lambda each: requests.append(each.url))
    page = context.new_page()

    with served(tmp_path / "www", Server) as address:
        page.goto(f"{address}any course/lite/lab/index.html?path={LESSON}")
        expect(page.locator(".jp-Cell h1")).to_contain_text("First words", timeout=300_000)
        Server.lesson_is_open.set()
        notebook = Notebook(page)
        assert LESSON in notebook.python("import os; print(os.listdir())")
        a_download_that_is_cut_short_says_so_and_goes_on_later(notebook, parts)
        notebook.run_all()
        assert notebook.skipped_cells() == 0
        lesson_cells = len(notebook.contents().cells)
        assert "Paris" in notebook.python("print(tokenizer.decode(ids + reply))")
        the_logits_are_those_of_numpy_on_a_computer(notebook, default_model)
        assert notebook.python(KERNEL_CASES.read_text(encoding="utf-8")) == "All agree.\n"
        stop_ends_a_reply_that_is_streaming(notebook)
        interrupt_ends_a_cell(notebook)
        cells_that_cannot_run_are_skipped_and_mistakes_are_not(notebook, lite)
        a_model_is_saved_and_loaded_in_the_learners_folder(notebook)
        no_request_for_a_file_leaves_a_cell_waiting(notebook)
        parts_of_the_engine_are_kept_beside_the_lesson(notebook)
        figures_follow_a_drag(notebook)
        answer = solve_softmax(notebook, lesson_cells)

        # The site gets a new version of the lesson, and the learner comes back.
        newer = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell("# Newer")])
        nbformat.write(newer, lite / "files" / LESSON)
        page.reload()
        notebook = Notebook(page)
        assert answer in [cell.source for cell in notebook.contents().cells]
        notebook.python("import llamalab; llamalab.load()")
        assert len(Server.parts) == len(parts) + 1
        marks = marks_of_download(notebook, tmp_path / "handed-in.ipynb")
        assert (marks["softmax"], marks["greedy"]) == ("passed", "unsolved")

        (lite / "llamalab/packages.zip").unlink()
        page.reload()
        expect(page.get_by_text("Python could not start")).to_be_visible()

    assert any(url.endswith("pyodide.asm.wasm") for url in requests)
    assert [url for url in requests if not url.startswith((address, "blob:", "data:"))] == []


def test_a_pyodide_folder_that_is_wrong_is_refused_by_name(tmp_path):
    with pytest.raises(SystemExit, match=r"has no pyodide-lock\.json\. Set LLAMALAB_PYODIDE"):
        packages.pyodide_files(tmp_path)
    (tmp_path / packages.LOCK).write_text('{"info": {"version": "0.26.0"}}', encoding="utf-8")
    with pytest.raises(SystemExit, match=r"has Pyodide 0\.26\.0"):
        packages.pyodide_files(tmp_path)
