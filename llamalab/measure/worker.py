"""One engine in a process of its own, so that its load time and its memory are its own.

`Worker` is the parent's end. The child runs this module, and answers each line of JSON with another.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from llamalab import backends
from llamalab._errors import LlamalabError
from llamalab.files.reader import open_gguf
from llamalab.model.weights import distinct
from llamalab.sources.loading import load

LLAMA_CPP = "llama.cpp"
SECONDS_TO_END = 5
THREAD_SETTINGS = ("NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


class Worker:
    def __init__(self, threads: int) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        root = str(Path(__file__).parents[2])
        program = f"import sys; sys.path.append({root!r}); from llamalab.measure.worker import serve; serve()"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | dict.fromkeys(THREAD_SETTINGS, str(threads)),
        )

    def ask(self, action: str, **arguments: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps([action, arguments]).encode() + b"\n")
        self.process.stdin.flush()
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            last_words = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise LlamalabError(
                f"The measuring process ended with status {self.process.wait()}. {last_words}"
            )
        error, answer = json.loads(line)
        if error:
            raise LlamalabError(error)
        return answer

    def close(self) -> None:
        # In a virtual environment on Windows, `process` only launches the real Python. Until that one has
        # ended, the files that it has mapped cannot be deleted.
        if sys.platform == "win32" and self.process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(self.process.pid).children():
                    child.kill()
                    child.wait(SECONDS_TO_END)
        self.process.kill()
        self.process.communicate()
        self.log.close()


def peak_memory() -> int:
    """The most of this process that has been resident at once, in bytes. Mapped weights count."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # here getrusage would count the parent's peak as well
        status = Path("/proc/self/status").read_text(encoding="utf-8", errors="replace")
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _bytes_per_token(weights: dict[str, Any]) -> int:
    """Of an embedding table that is not the output matrix too, a token reads only one row."""
    unread = weights["token_embd.weight"].nbytes if "output.weight" in weights else 0
    return sum(weight.nbytes for weight in weights.values()) - unread


class _Llamalab:
    def __init__(self, path: str, backend: str, weights: str, context: int, sampling: dict[str, Any]) -> None:
        self.model = load(path, backend=backend, weights=weights, context=context)
        self.ready = time.perf_counter()
        self.model.tokenizer.stop_ids = frozenset()  # every run is to be equally long
        self.cache, self.sampling, self.vocabulary = (
            self.model.new_cache(),
            sampling,
            self.model.config.vocabulary,
        )

    def facts(self) -> dict[str, Any]:
        read = _bytes_per_token(distinct(self.model.weights))
        return {"backend": self.model.backend, "bytes_per_token": read, "cache_bytes": self.cache.nbytes}

    def prefill(self, prompt: list[int]) -> float:
        self.cache.truncate(0)
        began = time.perf_counter()
        self.model.generate(prompt, max_tokens=1, cache=self.cache, **self.sampling)
        return time.perf_counter() - began

    def decode(self, prompt: list[int], steps: int) -> float:
        began = time.perf_counter()
        result = self.model.generate(prompt, max_tokens=steps + 1, cache=self.cache, **self.sampling)
        return time.perf_counter() - began - result.prefill_seconds


class _LlamaCpp:
    """On the CPU with flash attention, driven through llama_decode, which skips the wrapper's own work."""

    def __init__(self, path: str, context: int) -> None:
        import llama_cpp

        self.library, threads = llama_cpp, int(os.environ[THREAD_SETTINGS[0]])
        self.model = llama_cpp.Llama(
            path, n_ctx=context, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
        )
        self.vocabulary = self.model.n_vocab()

    def facts(self) -> dict[str, Any]:
        built = self.library.llama_print_system_info().decode(errors="replace").strip()
        version = f"llama-cpp-python {self.library.__version__}; {built}"
        read = _bytes_per_token(open_gguf(self.model.model_path).tensors)
        return {"backend": LLAMA_CPP, "bytes_per_token": read, "version": version}

    def next_token(self, ids: list[int]) -> int:
        library, context = self.library, self.model.ctx
        for at in range(0, len(ids), self.model.n_batch):
            chunk = ids[at : at + self.model.n_batch]
            tokens = (library.llama_token * len(chunk))(*chunk)
            if status := library.llama_decode(context, library.llama_batch_get_one(tokens, len(chunk))):
                raise LlamalabError(f"llama.cpp's llama_decode failed with status {status}.")
        return int(
            np.ctypeslib.as_array(library.llama_get_logits_ith(context, -1), (self.vocabulary,)).argmax()
        )

    def start(self, prompt: list[int]) -> int:
        self.library.llama_memory_clear(self.library.llama_get_memory(self.model.ctx), False)
        return self.next_token(prompt)

    def prefill(self, prompt: list[int]) -> float:
        began = time.perf_counter()
        self.start(prompt)
        return time.perf_counter() - began

    def decode(self, prompt: list[int], steps: int) -> float:
        token = self.start(prompt)
        began = time.perf_counter()
        for _ in range(steps):
            token = self.next_token([token])
        return time.perf_counter() - began


class _Child:
    """Each method is an action that the parent can ask for."""

    def load(self, path: str, backend: str, weights: str, context: int, sampling: dict[str, Any]) -> Any:
        began = time.perf_counter()
        self.engine: _Llamalab | _LlamaCpp = (
            _LlamaCpp(path, context)
            if backend == LLAMA_CPP
            else _Llamalab(path, backend, weights, context, sampling)
        )
        loaded = time.perf_counter()
        self.prefill(1)
        times = {"load_seconds": loaded - began, "first_token_seconds": time.perf_counter() - began}
        return times | self.engine.facts()

    def footprint(self, path: str, backend: str, weights: str, prompt: str, tokens: int) -> Any:
        """Load a model and write a greedy reply. What did that add to the process?"""
        context = len(prompt.encode(errors="replace")) + tokens + 4  # no token is shorter than a byte
        before, began = psutil.Process().memory_info(), time.perf_counter()
        self.engine = engine = _Llamalab(path, backend, weights, context, {"temperature": 0})
        reply = engine.model.generate(prompt, max_tokens=tokens, cache=engine.cache, temperature=0)
        after = psutil.Process().memory_info()
        return {
            "backend": engine.model.backend,
            "type": engine.model.weights.type,
            "weights_bytes": engine.model.weights.nbytes,
            "load_seconds": engine.ready - began,
            "resident_bytes": max(after.rss - before.rss, 0),
            "mapped_bytes": max(after.shared - before.shared, 0) if sys.platform == "linux" else None,
            "ids": reply.ids,
        }

    def prompt(self, tokens: int) -> list[int]:
        return np.random.default_rng(0).integers(self.engine.vocabulary, size=tokens).tolist()

    def prefill(self, tokens: int) -> float:
        return tokens / self.engine.prefill(self.prompt(tokens))

    def decode(self, tokens: int, depth: int) -> float:
        return tokens / self.engine.decode(self.prompt(depth + 1), tokens)

    def peak(self) -> int:
        return peak_memory()

    def bandwidth(self, backend: str) -> Any:
        return backends.create(backend).bandwidth()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    child = _Child()
    for line in sys.stdin:
        action, arguments = json.loads(line)
        try:
            reply = [None, getattr(child, action)(**arguments)]
        except LlamalabError as error:
            reply = [str(error), None]
        print(json.dumps(reply), file=answers, flush=True)
