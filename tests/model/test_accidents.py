"""Files that change, interrupts and damaged caches. Where a fault would end the process, it has its own."""

import copy
import os
import shutil
import sys

import pytest

import llamalab
from tests.support import DATA, distance, expected, python, refused, survives, tiny_path

IDS, LOGITS = expected()
UNIX = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody change a mapped file")


@pytest.fixture
def path(tmp_path):
    os.utime(path := shutil.copyfile(tiny_path(), tmp_path / "model.gguf"), (0, 0))
    return path


@UNIX
@pytest.mark.parametrize("other", ["llama2", "granite", "qwen3"], ids=["as long", "shorter", "longer"])
def test_a_file_that_is_copied_over_is_named(path, backend, other):
    model, expanded = (llamalab.load(path, backend=backend, weights=w) for w in ("native", "f32"))
    stream, table = model.stream([5, 6, 7], temperature=0), copy.deepcopy(model.weights.token_embd)
    next(stream)
    shutil.copyfile(tiny_path(other), path)
    for attempt in (
        lambda: model.logits(IDS), lambda: model.trace(IDS), lambda: list(stream),
        lambda: model.with_ops(add=lambda x, y: x).generate_many(["Hi"]), model.weights.token_embd.to_float32,
    ):  # fmt: skip
        with refused(r"model\.gguf was changed on disk.*Load it again"):
            attempt()
    assert distance(expanded.logits(IDS), LOGITS) < 1e-4 and table.to_float32().any()
    ids, logits = expected(other)
    assert distance(llamalab.load(path, backend=backend).logits(ids), logits) < 1e-4


@UNIX
def test_moving_or_deleting_a_file_does_no_harm(path, backend):
    model = llamalab.load(path, backend=backend)
    shutil.copyfile(tiny_path("qwen3"), path.with_name("new")).replace(path)
    assert distance(model.logits(IDS), LOGITS) < 1e-4
    path.unlink()
    assert distance(model.logits(IDS), LOGITS) < 1e-4


@UNIX
@pytest.mark.slow
def test_a_file_that_is_emptied_in_the_middle_of_a_pass(path, backend):
    script = """
from tests.support import *
from llamalab.model.engine import Engine
model, cache = (model := llamalab.load(sys.argv[1], backend=sys.argv[2])), model.new_cache()
file = llamalab.open_gguf(sys.argv[1])
model.logits([1] * 99)
run = Engine._compute
def emptied_first(*args):
    os.truncate(sys.argv[1], 0)
    return run(*args)
Engine._compute = emptied_first
with refused("changed on disk"):
    model.logits([1] * 99, cache=cache)
assert len(cache) == 0 and file.tensors["output.weight"].data.sum() == 0
"""
    survives(script, path, backend)


@UNIX
def test_a_bus_error_of_another_cause_still_ends_the_process(tmp_path):
    script = """
import llamalab, mmap, sys
file = llamalab.open_gguf(sys.argv[1])
with open(sys.argv[2], "w+b") as other:
    other.truncate(4096)
    pages = mmap.mmap(other.fileno(), 0)
    other.truncate(0)
pages[0]
"""
    assert python("-c", script, tiny_path(), tmp_path / "other", timeout=120).returncode < 0


@pytest.mark.slow
def test_a_damaged_kernel_is_compiled_again_and_mended(tmp_path):
    script = """
import numpy as np
from llamalab.backends.cpu.backend import Stepper
assert Stepper(1).scale(np.ones((1, 4), np.float32), 2.0).sum() == 8
"""

    def compiles():
        return "Compiling" in survives(script, NUMBA_CACHE_DIR=str(tmp_path)).stderr

    assert compiles()
    damages = {
        "*scale*.nbc": lambda data: data[:600] + bytes(512) + data[1112:],
        "*work*.nbi": lambda data: data[:9],
    }
    for pattern, damage in damages.items():
        (kernel,) = tmp_path.rglob(pattern)
        kernel.write_bytes(damage(kernel.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@UNIX
@pytest.mark.slow
def test_interrupts_during_a_first_load_and_compile_are_heard_and_do_no_harm():
    """tools/interrupt_first_load.py tries as many as you like."""
    run = python("tools/interrupt_first_load.py", tiny_path(), "--interrupts", 8, "--processes", 1)
    assert (run.returncode, run.stdout.split(",")[0]) == (0, "8 of 8 heard"), run.stderr


@pytest.mark.slow
def test_no_library_is_first_imported_while_an_interrupt_could_break_it(home):
    """A half-imported Jinja, for one, failed every later chat."""
    script = """
import signal, sys, llamalab
signal.signal(signal.SIGINT, signal.default_int_handler)
exposed = []
def watch(event, details):
    if event == "import" and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        exposed.append(details[0])
sys.addaudithook(watch)
model = llamalab.load(sys.argv[1], backend="numpy")
model.generate_many([[{"role": "user", "content": "Hi"}]], max_tokens=2)
model.log_probs("Hello there")
assert not exposed, exposed
"""
    survives(script, DATA / "safetensors/qwen2")
