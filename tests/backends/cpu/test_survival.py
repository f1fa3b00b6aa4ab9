"""Faults here would end the process, so each case has a process of its own."""

import os
import platform
import shutil

import pytest

from tests.support import ROOT, survives

pytestmark = pytest.mark.slow
X86 = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 processor"
)
START = """
from tests.support import *
model, (ids, logits) = tiny(backend="numba"), expected()
def check():
    assert distance(model.logits(ids), logits) < 1e-4 > distance(token_by_token(model, ids), logits)
"""


@X86
@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c")])
def test_older_processors(name, features):
    from llamalab.backends.cpu.hardware import TARGET

    if features and "+avx2" not in TARGET[2]:
        pytest.skip("this processor cannot run AVX2")
    script = """
check()
from tests.backends.cpu import test_kernels, test_matmul
test_kernels.test_every_half_widens_exactly()
test_matmul.test_quantised_activations("Q5_0", "int16")
test_matmul.test_quantised_activations("IQ4_NL", "int8")
test_kernels.test_an_f16_cache_rounds_as_numpy_does()
import pathlib, tempfile
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    test_kernels.test_decoding_from_a_cache_that_is_split(5, 128, "f16", 1e-3, pathlib.Path(folder))
"""
    survives(START + script, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


def test_the_widths_for_floats_that_this_processor_does_not_use():
    """Those of AVX-512, or else of AVX2. LLVM spreads a wide vector over narrow registers."""
    script = """
from llamalab.backends.cpu import hardware
hardware.DOT_ROWS, hardware.PANEL, hardware.LANES = (2, 16, 8) if hardware.LANES == 16 else (4, 64, 16)
hardware.TARGET = (*hardware.TARGET, "other widths")
"""
    checks = """
check()
from tests.backends.cpu import test_matmul
test_matmul.test_floats("F16")
"""
    survives(script + START + checks)


def pretending(rows, vectors, instruction):
    """The start of a script that builds another processor's kernels from the portable twins."""
    return f"""
from llamalab.backends.cpu import hardware
hardware.ROWS, hardware.GEMM_VECTORS = {rows}, {vectors}
hardware.HAS_VNNI, hardware.HAS_SDOT = {instruction == "vnni"}, {instruction == "sdot"}
hardware.TARGET = (*hardware.TARGET, "{instruction} on {vectors} x {rows} rows")
from llamalab.backends.cpu import codegen, instructions
instructions.NATIVE.clear()
codegen.Register.in_order = lambda register: register  # it needs a real register of this width
"""


@pytest.mark.parametrize("processor", [(16, 2, "vnni"), (4, 4, "sdot")], ids=str)
def test_the_kernels_of_processors_with_a_byte_dot_product(processor):
    checks = """
from tests.backends.cpu import test_matmul
test_matmul.test_quantised_activations("Q8_0", "int16")  # its codes do not fit a signed byte
test_matmul.test_quantised_activations("Q6_K", "int8")  # its groups are short
"""
    survives(pretending(*processor) + checks)


def test_the_gemm_that_this_processor_does_not_choose():
    """It has either plain products of words or Winograd's. Q8_0's codes are the largest to add to."""
    checks = """
hardware.HAS_ONE_MULTIPLIER = not hardware.HAS_ONE_MULTIPLIER
from tests.backends.cpu import test_matmul
test_matmul.test_the_largest_codes_and_activations_do_not_overflow("Q8_0", "int16")
test_matmul.test_quantised_activations("Q6_K", "int16")
"""
    survives(pretending(8, 2, "other words") + checks)


def test_two_python_threads_beside_numbas_workqueue():
    script = """
import numba
from concurrent.futures import ThreadPoolExecutor
assert numba.njit(parallel=True)(lambda x: x.sum())(np.ones(9)) == 9
assert numba.threading_layer() == "workqueue"
list(ThreadPoolExecutor(2).map(lambda _: check(), range(8)))
"""
    survives(START + script, NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child():
    survives(START + "check()\nif not os.fork():\n    check()\n    os._exit(0)\nassert os.wait()[1] == 0")


@pytest.mark.default_model
def test_an_interrupt_lands_inside_a_chunk_and_leaves_the_model_usable():
    survives("""
import _thread, signal, threading, llamalab, numpy as np
from llamalab.backends.cpu import pool
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
model = llamalab.load(backend="numba")
cache = model.new_cache()
before = model.logits([5] * 20)
compiled, rounds = pool._compiled, []
def interrupting(*args):
    if threading.current_thread() is threading.main_thread():
        rounds.append(compiled(pool.work)(*args))
        if len(rounds) == 2:
            _thread.interrupt_main()
        return rounds[-1]
    return compiled(pool.work)(*args)
pool._compiled = lambda function: interrupting if function is pool.work else compiled(function)
try:
    model.logits([7] * 2000, cache=cache)
except KeyboardInterrupt:
    assert rounds == [1, 1] and len(cache) == 0  # both rounds ended with work of the first chunk left
else:
    raise SystemExit("the interrupt was lost")
pool._compiled = compiled
assert np.array_equal(model.logits([5] * 20, cache=cache), before)
""")


def test_compiling_is_announced_once_and_follows_edits_in_other_files(tmp_path):
    shutil.copytree(ROOT / "llamalab", tmp_path / "llamalab", ignore=shutil.ignore_patterns("__pycache__"))
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import numpy as np
from llamalab.backends.cpu.backend import Stepper
assert Stepper(1).scale(np.ones((1, 4), np.float32), 2.0).sum() == 8
"""
    notices = [survives(script).stderr.count("Compiling") for _ in range(2)]
    with (tmp_path / "llamalab/backends/cpu/simd.py").open("a") as source:
        source.write("# edited\n")
    assert [*notices, survives(script).stderr.count("Compiling")] == [1, 0, 1]


@X86
@pytest.mark.parametrize(
    ("name", "features", "register"),
    [
        ("cascadelake", "+avx512f,+avx512bw,+avx512vl,+avx512vnni", "zmm"),
        ("alderlake", "+avxvnni", "ymm"),
    ],
)
def test_vnni_kernels_assemble(name, features, register, tmp_path):
    """They are compiled, and not run."""
    script = f"""
import re
from llamalab.backends.cpu.gemv import gemv_for
kernel = gemv_for("IQ4_NL", "int16", 1)
assert kernel.address
assert len(re.findall("vpdpbusd.*{register}", kernel.compiled._library.get_asm_str())) >= 16
"""
    features += ",+avx,+avx2,+fma,+f16c"
    survives(script, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=str(tmp_path))


@X86
def test_the_float_kernels_compile_for_arm(tmp_path):
    script = """
import re
import llvmlite.binding as llvm
from llamalab.backends.cpu import float_gemv, panel_attention, pool
llvm.initialize_all_targets(); llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
kernels = [float_gemv.float_gemv_for("F16"), panel_attention.panel_attention]
assert all(kernel.address for kernel in kernels)
for code in [kernel.compiled for kernel in kernels] + [pool._compiled(pool.work).code]:
    ir = code.inspect_llvm()
    assert "llvm.x86" not in ir and not re.search(r' asm (sideeffect )?"[^"]', ir)
    module = llvm.parse_assembly(re.sub(r"(?m)^target .*", "", ir))
    assembly = arm.emit_assembly(module)
    assert re.search("fmla|ldaxr|ldadd", assembly) and "__extendhfsf2" not in assembly
"""
    survives(script, NUMBA_CACHE_DIR=str(tmp_path))
