"""Measure this machine's GPU: python -m llamalab.measure.recorded FILE.json

It takes some minutes, and 17 GB on the card and on disk. The file is saved after each benchmark.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import llamalab
from llamalab.backends.cuda.availability import require_gpu
from llamalab.measure.cards import replay_speeds
from llamalab.measure.random_models import random_model

SMALL = "llama-3.2-1b --backends cuda --formats f16,q8_0,q4_0_pure,q4_k_m"
BATCHED = "llama-3.2-1b --backends cuda --formats f16,q4_k_m --depth 128 --prefill 0"
FAMILIES = "gemma-3-270m", "qwen3.5-0.8b", "granite-3-1b-a400m"
BENCHMARKS = {
    "8B": "llama-3.1-8b --backends cuda --formats f16,q8_0,q4_k_m --depth 128",
    "1B": f"{SMALL} --depth 128",
    "1B top-p": f"{SMALL} --depth 128 --prefill 0 --temperature 0.8 --top-p 0.9",
    "1B at 4000": f"{SMALL} --depth 4000 --prefill 0",
    **{f"1B batch {batch}": f"{BATCHED} --batch {batch}" for batch in (8, 32)},
    **{shape: f"{shape} --backends cuda --formats q8_0 --depth 128" for shape in FAMILIES},
}


def bench(arguments: str) -> dict[str, Any]:
    command = f"llamalab bench {arguments} --json"
    run = subprocess.run([sys.executable, "-m", *command.split()], stdout=subprocess.PIPE, check=True)
    return {"command": command, **json.loads(run.stdout)}


def measure_kernels() -> dict[str, Any]:
    require_gpu()
    from llamalab.backends.cuda import timing

    with tempfile.TemporaryDirectory() as folder:
        model = llamalab.load(random_model("llama-3.2-1b", Path(folder, "model.gguf")), backend="cuda")
        placement, replay = model.placement(), replay_speeds(model)
        del model
    return {
        "card": placement.memory,
        "command": "python -m llamalab.measure.recorded FILE.json",
        "numba-cuda": metadata.version("numba-cuda"),
        "bandwidth": timing.copy_bandwidth(),
        "ladder": timing.ladder_speeds(),
        "replay": replay,
        "bus": {"to_gpu": placement.bytes_to_gpu, "from_gpu": placement.bytes_from_gpu},
        "benchmarks": {},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    target, figures = parser.parse_args().file, measure_kernels()
    for name, arguments in BENCHMARKS.items():
        figures["benchmarks"][name] = bench(arguments)
        target.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
