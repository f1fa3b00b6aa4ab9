"""Measure this machine's GPU, and print the JSON. It needs 17 GB on the card and on disk."""

import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import llamalab
from llamalab.backends.cuda.availability import require_gpu
from llamalab.measure.shapes import random_model

SMALL = "llama-3.2-1b --backends cuda --formats f16,q8_0,q4_0"
BENCHMARKS = {
    "1B": SMALL,
    "1B at 128": f"{SMALL} --prefill 0 --depth 128",
    "1B at 4000": f"{SMALL} --prefill 0 --depth 4000",
    "1B top-p": f"{SMALL} --prefill 0 --temperature 0.8 --top-p 0.9",
    "8B": "llama-3.1-8b --backends cuda --formats f16,q8_0",
}


def bench(arguments: str) -> dict[str, Any]:
    command = f"llamalab bench {arguments} --json"
    run = subprocess.run([sys.executable, "-m", *command.split()], stdout=subprocess.PIPE, check=True)
    return {"command": command, **json.loads(run.stdout)}


def measure() -> dict[str, Any]:
    require_gpu()
    from llamalab.backends.cuda import timing

    benchmarks = {name: bench(arguments) for name, arguments in BENCHMARKS.items()}
    with tempfile.TemporaryDirectory() as folder:
        model = llamalab.load(random_model("llama-3.2-1b", Path(folder, "model.gguf")), backend="cuda")
        placement, replay = model.placement(), timing.replay_speeds(model)
        del model
    return {
        "card": placement.memory,
        "command": "python -m llamalab.measure.recorded",
        "numba-cuda": metadata.version("numba-cuda"),
        "bandwidth": timing.copy_bandwidth(),
        "ladder": timing.ladder_speeds(),
        "replay": replay,
        "bus": {"to_gpu": placement.bytes_to_gpu, "from_gpu": placement.bytes_from_gpu},
        "benchmarks": benchmarks,
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
