"""The one way to call a function in a fresh process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import nbformat
import numpy as np
import pytest

from llamalab._errors import whole_number
from llamalab._process import FreshProcess
from tests.support import ROOT, has_ended, python, refused
from tools.run_lessons import outputs, run

pytestmark = pytest.mark.slow
OPENING = """
import os
from llamalab._process import FreshProcess
process = FreshProcess("The child", {"COLOUR": "teal"})
"""


@pytest.fixture
def process():
    with closing(FreshProcess("The child", {"COLOUR": "teal"})) as process:
        yield process


def test_it_has_its_own_environment_and_passes_errors_on_and_prints_nothing(process, capfd):
    child = process.call(os.getpid)
    assert process.call(os.getenv, "COLOUR") == "teal" and "COLOUR" not in os.environ
    with refused("count must be a whole number"):
        process.call(whole_number, "count", "x")
    process.call(os.write, 1, b"noise")
    assert process.call(os.getpid) == child != os.getpid()
    process.close()
    assert has_ended(child) and capfd.readouterr() == ("", "")


def test_it_is_kept_however_much_it_grows(process):
    def grow():
        sys.weights = np.ones(350_000_000, np.uint8)
        time.sleep(1.1)  # a pool of loky's would measure its worker once a second

    child = process.call(os.getpid)
    process.call(grow)
    assert process.call(os.getpid) == child


def test_a_timeout_and_a_crash_each_end_it_and_the_next_call_starts_another(process):
    first = process.call(os.getpid)
    with pytest.raises(TimeoutError):
        process.call(time.sleep, 300, timeout=0.1)
    assert has_ended(first)
    process.call(os.write, 2, b"loading\nout of memory\n")
    with refused(r"The child has ended with exit code 3\. out of memory$"):
        process.call(os._exit, 3)
    assert process.call(abs, -2) == 2


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_an_interrupt_is_left_to_the_parent(process):
    child = process.call(os.getpid)
    os.kill(child, signal.SIGINT)
    assert process.call(os.getpid) == child


def test_from_a_script_with_no_guard_beside_a_file_named_like_a_standard_module(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/tokenize.py").write_text("raise SystemExit('my own tokenizer')")
    script = f"{OPENING}os.chdir('elsewhere')\nprint(process.call(lambda: os.environ['COLOUR']))"
    (tmp_path / "script.py").write_text(script)
    result = python("script.py", cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert (result.returncode, result.stdout) == (0, "teal\n"), result.stderr


def test_the_child_has_the_parents_copy_of_the_package(tmp_path):
    code = f"import os, llamalab\nos.chdir({str(tmp_path)!r})\n{OPENING}"
    code += "print(process.call(lambda: llamalab.__file__))"
    assert python("-c", code, env={"PYTHONPATH": ""}).stdout.strip() == str(ROOT / "llamalab/__init__.py")


def test_a_program_that_never_closes_it_still_exits():
    result = python("-c", f"{OPENING}print(process.call(os.getpid))")
    assert (result.returncode, result.stderr) == (0, "") and has_ended(int(result.stdout))


def test_from_a_notebook():
    source = f"{OPENING}def colour(): return os.environ['COLOUR']\nprint(process.call(colour))"
    notebook = run(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]))
    assert [output.text for output in outputs(notebook)] == ["teal\n"]


def test_a_busy_child_ends_when_its_parent_is_killed(tmp_path):
    code = f"{OPENING}print(process.call(os.getpid), flush=True)\nprocess.call(exec, 'while True: pass')"
    options = dict(cwd=ROOT, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(tmp_path)})
    with subprocess.Popen([sys.executable, "-c", code], **options) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    assert has_ended(child)
