"""Compile and assemble every kernel for a compute capability, with no GPU: python -m ...assemble 7 5 FOLDER

A process compiles for one capability, so each has a process of its own.
"""

import re
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numba import cuda

import llamalab
from llamalab.backends import create
from llamalab.backends.contract import Step
from llamalab.backends.cuda import availability, compiler, ladder, memory, ptx
from llamalab.backends.cuda.simulator import Simulator
from llamalab.backends.layout import Layout, Span
from llamalab.backends.sampling import Sampler
from llamalab.files.blocks import DECODERS
from llamalab.measure.random_models import with_random_adapter
from tests.backends.cuda.micro import MODELS, micro_model
from tests.backends.examples import EXAMPLES, halves, normal, outcome
from tests.support import random_matrix


class Assembler(Simulator):
    """Compiles whatever is launched, and runs nothing."""

    def __init__(self):
        super().__init__()
        self.done, self.names = set(), set()

    def launch(self, launch):
        key = launch.variant()
        if key not in self.done:
            self.done.add(key)
            self.check(launch.kernel, compiler.with_dependent_launch(compiler.to_ptx(key)))

    def check(self, kernel, text):
        self.names.add(name := kernel.py_func.__name__)
        assert ".f64" not in text, f"{name} computes in float64"
        if "wgmma" in text:
            assert not re.search(r"(div|rem)\.(\w+\.f32|[su]64)", text), (
                f"{name} calls a subroutine to divide"
            )
            assert "st.local" not in text, f"{name} keeps an array in local memory"
        assert compiler.assemble(text, ptx.target).startswith(b"\x7fELF")
        print(
            name, *sorted(set(re.findall(r"m16n8k\d+|wgmma.mma_async|griddepcontrol.wait", text))), flush=True
        )


def pretend(capability, device):
    ptx.target = capability
    patch.object(memory, "_open", lambda: device).start()
    patch.object(availability, "require_gpu").start()


def main(major, minor, folder):
    from llamalab.backends.cuda.picker import Picker

    pretend((int(major), int(minor)), device := Assembler())
    backend = create("cuda")
    for op, examples in EXAMPLES.items():
        outcome(backend, op, examples[-1])
    # Equal sizes make several matrices share one kernel, and so save time.
    sizes = dict(dim=32, ffn_dim=1024, head_size=16, heads=2, kv_heads=2, vocabulary=32, biases=True)
    path = micro_model(
        Path(folder, "micro"), **MODELS["head-norms"] | sizes, metadata={"attention.sliding_window": 4}
    )
    model = llamalab.load(path, backend="cuda", cache_type="f16")
    model.logits([1])
    model.logits([1, 2])
    with_random_adapter(model, 4).logits([1])
    model.logits([1] * 40)
    llamalab.load(path, backend="cuda", cache_type="f32").logits([1] * 40)
    experts, x = backend.place(halves(3, 8, 8)), normal(2, 1, 8)
    run = backend.runner(
        lambda ops, given, *_: ops.expert_matmul(given["x"], experts, given["chosen"]), Layout([], 2)
    )
    run(Step({"x": x, "chosen": np.zeros((2, 2), int)}, (Span(backend.new_storage(16), 2, 0, 2),)))
    for kind in DECODERS:
        backend.ops.embed(backend.place(random_matrix(kind, 1, 256)[0]), backend.from_numpy(np.arange(1)))
    for launch in Picker(1, 32).launches(memory.DeviceArray((1, 32)), 1, Sampler(top_k=2), 1.5, True):
        device.launch(launch)
    logits = backend.from_numpy(normal(1, 32))
    with (
        patch.object(np, "isfinite"),
        np.errstate(invalid="ignore"),
    ):  # nothing runs here, so the results are NaN
        backend.score(logits, np.arange(1))
    backend.kl_divergences(logits, logits)
    arrays = cuda.types.uint16[:, ::1], cuda.types.float32[::1], cuda.types.float32[::1]
    for kernel in ladder.STEPS.values():
        device.check(kernel, cuda.compile_ptx(kernel.py_func, arrays, cc=ptx.target)[0])
    sources = "".join(path.read_text("utf-8") for path in Path(ladder.__file__).parent.rglob("*.py"))
    assert device.names == set(re.findall(r"@cuda.jit\s+def (\w+)", sources)), "a kernel was left out"


if __name__ == "__main__":
    main(*sys.argv[1:])
