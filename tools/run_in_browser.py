"""Run lessons from top to bottom in Chromium, on a site that `python book/build.py` has built.

python -m tools.run_in_browser build/book 01 07      # these two
python -m tools.run_in_browser build/book            # all of them

Each lesson is left, with its outputs, in build/browser/.
"""

import re
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import nbformat
from playwright.sync_api import TimeoutError, sync_playwright

from llamalab.course.syllabus import LESSONS
from tools.run_lessons import find_browser, outputs

RESULTS = Path(__file__).parents[1] / "build/browser"
MOST_HEAP_BYTES = 2e9
LONGEST_WAIT_MS = 1_800_000
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
HEAP_BYTES = "import pyodide_js; print(pyodide_js._module.HEAPU8.length)"  # the heap never shrinks
RUN_ALL = """() => {
    window.isRunning = true;
    jupyterapp.commands.execute("notebook:run-all-cells").finally(() => { window.isRunning = false });
}"""
RUNNING_CELL = """[...jupyterapp.shell.currentWidget.model.cells]
    .find(cell => cell.executionState === "running")?.sharedModel.source"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder, handler=QuietHandler):
    """The address of a plain web server for `folder`, on the loopback address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def failure(traceback):
    return RuntimeError(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(traceback)))  # without its colours


class Notebook:
    """A notebook that is open, or opening, in JupyterLite."""

    def __init__(self, page):
        self.page = page
        page.set_default_timeout(LONGEST_WAIT_MS)
        page.wait_for_function(f"{KERNEL}?.connectionStatus === 'connected'", polling=100)

    def command(self, name):
        self.page.evaluate("async name => { await jupyterapp.commands.execute(name) }", name)

    def contents(self):
        return nbformat.reads(self.page.evaluate("jupyterapp.shell.currentWidget.model.toString()"), 4)

    def python(self, code):
        """Run code in the notebook's kernel, and return what it prints. Raises if it fails."""
        text, reply = self.page.evaluate(
            f"""async code => {{
                let text = "";
                const request = {KERNEL}.requestExecute({{ code }});
                request.onIOPub = ({{ content }}) => {{ text += content.text ?? "" }};
                const reply = await request.done;
                return [text, reply.content];
            }}""",
            code,
        )
        if reply["status"] != "ok":
            raise failure(reply["traceback"])
        return text

    def run_all(self):
        """Run every cell, and wait for the widgets. Raises if a cell or a widget fails, or never ends."""
        self.page.evaluate(RUN_ALL)
        try:
            self.page.wait_for_function("!window.isRunning", polling=100)
        except TimeoutError:
            raise RuntimeError(f"This cell did not end:\n{self.page.evaluate(RUNNING_CELL)}") from None
        for output in outputs(self.contents()):
            if output.output_type == "error":
                raise failure(output.traceback)
        self.python("from llamalab.widgets.base import wait_for_all; wait_for_all()")

    def skipped_cells(self):
        return sum(output.get("text", "").count("Skipped: this cell") for output in outputs(self.contents()))


def run(page, address, lesson):
    """Returns whether the lesson did all that the book says of it."""
    began = time.perf_counter()
    page.goto(f"{address}lite/lab/index.html?path={lesson.file_name}")
    notebook = Notebook(page)
    try:
        notebook.run_all()
    except RuntimeError as error:
        print(f"{lesson.file_name} failed:\n{error}", flush=True)
        return False
    finally:
        nbformat.write(notebook.contents(), RESULTS / lesson.file_name)
    seconds, heap = time.perf_counter() - began, int(notebook.python(HEAP_BYTES))
    skipped = notebook.skipped_cells()
    print(f"{lesson.file_name}: {seconds:.0f} s, {heap / 1e6:.0f} MB of heap, {skipped} cells skipped")
    if bool(skipped) != bool(lesson.browser_lacks):
        print(f"  Its entry in the syllabus has browser_lacks={lesson.browser_lacks!r}. Correct that.")
        return False
    if heap > MOST_HEAP_BYTES and not lesson.browser_lacks:
        print("  That is too much memory.")
        return False
    return True


def main(folder, *prefixes):
    lessons = [lesson for lesson in LESSONS if lesson.number.startswith(prefixes or "")]
    if not lessons or not Path(folder, "lite").is_dir():
        sys.exit(__doc__)
    RESULTS.mkdir(parents=True, exist_ok=True)
    executable = find_browser() or sys.exit("This needs Chromium or Chrome on PATH.")
    results = []
    with served(folder) as address, sync_playwright() as playwright, tempfile.TemporaryDirectory() as profile:
        browser = playwright.chromium.launch_persistent_context(profile, executable_path=executable)
        for lesson in lessons:
            with browser.new_page() as page:
                results.append(run(page, address, lesson))
        browser.close()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
