"""Compile and assemble every kernel for a compute capability, with no GPU: python -m ...assemble 7 5 FOLDER

A process compiles for one capability, so each has a process of its own.
"""

import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from numba import cuda

import llamalab
from llamalab.backends.cuda import availability, compiler, ladder, memory, ptx
from llamalab.backends.cuda.simulator import Simulator
from llamalab.backends.sampling import Sampler
from tests.backends.cuda.micro import MODELS, micro_model


class Assembler(Simulator):
    """Compiles whatever is launched, and runs nothing."""

    def __init__(self):
        super().__init__()
        self.done, self.names = set(), set()

    def launch(self, launch):
        key = launch.variant()
        if key not in self.done:
            self.done.add(key)
            self.check(launch.kernel, compiler.to_ptx(key))

    def check(self, kernel, text):
        self.names.add(name := kernel.py_func.__name__)
        assert ".f64" not in text, f"{name} computes in float64"
        assert compiler.assemble(text, ptx.target).startswith(b"\x7fELF")
        print(name, *sorted(set(re.findall(r"m16n8k\d+|griddepcontrol.wait", text))), flush=True)


def pretend(capability, device):
    ptx.target = capability
    card = SimpleNamespace(compute_capability=capability)
    patch("numba.cuda.dispatcher.get_current_device", lambda: card).start()
    patch.object(memory, "_open", lambda: device).start()
    patch.object(availability, "require_gpu").start()


def main(major, minor, folder):
    from llamalab.backends.cuda.picker import Picker

    pretend((int(major), int(minor)), device := Assembler())
    # Equal sizes make several matrices share one kernel, and so save time.
    sizes = dict(dim=32, ffn_dim=32, head_size=16, heads=2, kv_heads=2, vocabulary=32)
    for name, changes in {"head-norms": sizes | dict(biases=True), "multipliers": sizes}.items():
        model = llamalab.load(micro_model(Path(folder, name), **MODELS[name] | changes), backend="cuda")
        model.trace([1, 2])
        if name == "head-norms":
            model.logits([1])
            *_, logits = model._feed(np.arange(2), model.new_cache(), np.arange(2), last_only=True)
    for name in ("ragged", "q8_0", "q4_0"):
        model = llamalab.load(micro_model(Path(folder, name), **MODELS[name]), backend="cuda")
        table = model._placed.token_embd
        model._backend.ops.matmul(model._backend.ops.embed(table, memory.DeviceArray.of(np.arange(2))), table)
    for launch in Picker(32).launches(logits, Sampler(top_k=2), 0.5):
        device.launch(launch)
    arrays = cuda.types.uint16[:, ::1], cuda.types.float32[::1], cuda.types.float32[::1]
    for kernel in ladder.STEPS.values():
        device.check(kernel, cuda.compile_ptx(kernel.py_func, arrays, cc=ptx.target)[0])
    sources = "".join(path.read_text("utf-8") for path in Path(ladder.__file__).parent.rglob("*.py"))
    assert device.names == set(re.findall(r"@cuda.jit\s+def (\w+)", sources)), "a kernel was left out"


if __name__ == "__main__":
    main(*sys.argv[1:])
