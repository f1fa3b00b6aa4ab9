"""All that can be checked of the GPU backend on any machine."""

import ctypes
import importlib.util
import sys
from types import SimpleNamespace

import pytest

import llamalab
from llamalab.backends.cuda import availability
from llamalab.cli import main
from llamalab.measure import gpu_figures
from tests.support import python, refused, tiny, tiny_path

needs_numba_cuda = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")


@needs_numba_cuda
@pytest.mark.slow
def test_the_kernels_in_the_simulator():
    run = python(
        "-m", "pytest", "-q", "tests/backends/cuda/test_kernels.py", env={"NUMBA_ENABLE_CUDASIM": "1"}
    )
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout


@needs_numba_cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "matmul", "matvec"),
    [((7, 5), "m16n8k8", ""), ((9, 0), "wgmma.mma_async", " griddepcontrol.wait")],
)
def test_every_kernel_assembles_with_no_float64(tmp_path, capability, matmul, matvec):
    run = python(
        "-m", "tests.backends.cuda.assemble", *capability, tmp_path, env={"NUMBA_ENABLE_CUDASIM": "0"}
    )
    assert run.returncode == 0, run.stderr
    assert {f"matmul{matvec} {matmul}", f"flash {matmul}", f"matvec{matvec}"} <= set(run.stdout.splitlines())


@needs_numba_cuda
@pytest.mark.slow
def test_compiled_kernels_are_kept_and_a_damaged_one_is_made_again(tmp_path):
    program = (
        "from llamalab.backends.cuda import compiler; from llamalab.backends.cuda.kernels import plain;"
        "variant = compiler.Variant(plain.scale, ('f', float, 'f', int), (128, 1));"
        "print(compiler.binary(variant, (7, 5)).cubin[:4])"
    )

    def compiles():
        run = python("-c", program, env={"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_ENABLE_CUDASIM": "0"})
        assert "ELF" in run.stdout, run.stderr
        return "Compiling" in run.stderr

    assert compiles() and not compiles()
    (kept,) = (tmp_path / "cuda").glob("*.kernel")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert compiles()


@needs_numba_cuda
@pytest.mark.slow
def test_other_processes_compile_for_this_one(tmp_path):
    program = (
        "from llamalab.backends.cuda import compiler; from llamalab.backends.cuda.kernels import plain;"
        "variants = [compiler.Variant(plain.activate(f), ('f', 'f', int), (32, 1))"
        " for f in plain.ACTIVATIONS];"
        "variants += [compiler.Variant(plain.scale, ('f', float, 'f', int), (32, 1))];"
        "compiler.to_ptx = None; compiler.compile_side_by_side(variants, (7, 5));"
        "print(len({compiler.binary(variant, (7, 5)).cubin for variant in variants}))"
    )
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_ENABLE_CUDASIM": "0", "NUMBA_NUM_THREADS": "4"}
    run = python("-c", program, env=settings)
    assert run.stdout.split() == ["4"], run.stderr


@pytest.fixture
def machine(monkeypatch):
    """A pretended NVIDIA driver, with one card, on which the trial kernel fails."""
    facts = SimpleNamespace(driver=True, package=True, status=0, version=12040)
    real_library, real_find = ctypes.CDLL, importlib.util.find_spec

    def answer(value, status=0):
        return lambda place: setattr(place._obj, "value", value) or status

    def library(name, *args, **options):
        if name != availability.DRIVER:
            return real_library(name, *args, **options)
        if not facts.driver:
            raise OSError(name)
        return SimpleNamespace(
            cuInit=lambda flags: facts.status,
            cuDeviceGetCount=answer(1),
            cuDriverGetVersion=answer(facts.version),
        )

    monkeypatch.setattr(ctypes, "CDLL", library)
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: facts.package if name == "numba_cuda" else real_find(name, *a),
    )
    monkeypatch.setitem(sys.modules, "llamalab.backends.cuda.stepper", None)
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    availability.problem.cache_clear()
    yield facts
    availability.problem.cache_clear()


@pytest.mark.parametrize(
    ("fault", "reason", "status"),
    [
        (dict(driver=False), "no NVIDIA driver", 0),
        (dict(package=False), "numba-cuda is not installed", 0),
        (dict(status=100), "offers no GPU", 0),
        (dict(version=11080), "is for CUDA 11", 0),
        ({}, "A trial kernel failed", 1),
    ],
)
def test_each_fault_is_explained(machine, home, capsys, fault, reason, status):
    vars(machine).update(fault)
    with refused(f'backend="cuda" cannot work here.*{reason}'):
        tiny(backend="cuda")
    model = tiny(backend="auto")
    assert model.backend == "numba" and reason in model.placement().why_not_gpu
    assert main(["doctor"]) == status
    assert reason in capsys.readouterr().out


def test_the_doctor_finds_an_unusable_model_folder(machine, home, capsys):
    machine.driver = False
    home.write_text("a file, where a folder should be")
    assert main(["doctor"]) == 1
    assert "Set LLAMALAB_HOME" in capsys.readouterr().out


def test_auto_loads_nothing_of_cuda_without_a_driver():
    program = (
        "import sys, llamalab; llamalab.backends.availability.DRIVER = 'no-such-driver';"
        f"model = llamalab.load({str(tiny_path())!r});"
        "print(model.backend, 'numba.cuda' in sys.modules, 'cuda.bindings' in sys.modules)"
    )
    assert python("-c", program).stdout.split() == ["numba", "False", "False"]


def test_the_placement_of_a_model_on_the_cpu():
    model = tiny()
    placement, tensors = model.placement(), llamalab.open_gguf(tiny_path()).tensors
    assert (placement.memory, placement.bytes_to_gpu, placement.bytes_from_gpu) == ("host", 0, 0)
    assert placement.tensors["cache"].nbytes == model.new_cache().nbytes
    for name, tensor in tensors.items():
        assert placement.tensors[name] == ("host", tensor.shape, tensor.type, tensor.nbytes)
    assert "blk.1.ffn_up.weight" in placement._repr_html_() and "no GPU is used" in repr(placement)


def test_recorded_figures_name_their_card_and_command():
    cards = gpu_figures()
    assert any("H100" in card["card"] for card in cards)
    for card in cards:
        for report in card["benchmarks"].values():
            assert report["command"].startswith("llamalab bench")
            assert {(row["backend"], row["device"]) for row in report["rows"]} == {("cuda", card["card"])}
