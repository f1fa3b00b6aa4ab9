"""Have learners on a running JupyterHub generate at once, and report their speed and memory.

Run it before a class, not during one. It needs the MEASURE_CLASS_TOKEN that the hub was started with.
It writes no notebook, and stops the kernels and the servers that it started.
"""

import argparse
import json
import os
import statistics
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any
from urllib.parse import quote

import requests
import websocket

TOKENS, ROUNDS, PATIENCE_SECONDS = 128, 3, 600

SET_THREADS = """
import os
for library in ("NUMBA", "OPENBLAS", "OMP", "MKL"):
    os.environ[library + "_NUM_THREADS"] = "{}"
"""
LOAD = f"""
import json, os, psutil, llamalab
model = llamalab.load(backend="numba")

def generate(tokens={TOKENS}):
    result = model.generate("1, 2, 3, 4, 5, 6,", temperature=0, max_tokens=tokens)
    return dict(tokens=len(result.ids), speed=result.tokens_per_second)

def memory():
    kernel = psutil.Process()
    weights = [region for region in kernel.memory_maps() if region.path == os.path.realpath(model.file.path)]
    parts = dict(kernels=[kernel.memory_full_info()], weights=weights)
    parts["servers"] = [kernel.parent().memory_full_info()]
    return dict((name, [sum(x.rss for x in part), sum(x.pss for x in part)]) for name, part in parts.items())

generate(4)
"""
PARTS = {"kernels": "Python kernels", "weights": "  of which the weights", "servers": "Jupyter servers"}


class Learner:
    """One learner's server, and a kernel in it, driven as a browser would drive them."""

    def __init__(self, hub: str, token: str, name: str) -> None:
        self.name, self.cleanup = name, ExitStack()
        self.messages: SimpleQueue[str] = SimpleQueue()
        self.headers = {"Authorization": f"token {token}"}
        self.account = f"{hub}/hub/api/users/{quote(name, safe='')}"
        self.kernels = f"{hub}/user/{quote(name, safe='')}/api/kernels"

    def ask(self, method: str, url: str) -> Any:
        response = requests.request(method, url, headers=self.headers, timeout=PATIENCE_SECONDS)
        response.raise_for_status()
        return response.json() if response.content else None

    def start(self) -> None:
        if "" not in self.ask("GET", self.account)["servers"]:
            self.ask("POST", f"{self.account}/server")
            self.cleanup.callback(self.ask, "DELETE", f"{self.account}/server")
        while (server := self.ask("GET", self.account)["servers"].get("")) and server["pending"]:
            time.sleep(0.5)  # the hub has a time limit of its own
        if not server or not server["ready"]:
            raise RuntimeError(f"The server of {self.name} did not start. The hub's log says why.")
        kernel = f"{self.kernels}/{self.ask('POST', self.kernels)['id']}"
        self.cleanup.callback(self.ask, "DELETE", kernel)
        self.channel = websocket.create_connection(
            f"ws{kernel.removeprefix('http')}/channels", PATIENCE_SECONDS, header=self.headers
        )
        self.cleanup.callback(self.channel.abort)
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        """The server drops a client that does not answer its pings, even while it waits for the others."""
        with suppress(OSError, websocket.WebSocketException):
            while text := self.channel.recv():
                self.messages.put(text)
        self.messages.put("")

    def stop(self) -> None:
        with suppress(OSError):  # the hub has gone, and the error that matters is already on its way
            self.cleanup.close()

    def run(self, code: str) -> str:
        """What the code prints."""
        header = dict(msg_id=uuid.uuid4().hex, msg_type="execute_request", session=self.name, version="5.3")
        content = dict(code=code, silent=False, store_history=False)
        request = dict(header=header, parent_header={}, metadata={}, channel="shell", content=content)
        self.channel.send(json.dumps(request))
        printed = ""
        while text := self.messages.get():
            message = json.loads(text)
            content = message["content"]
            if content.get("execution_state") in ("restarting", "dead"):
                raise RuntimeError(f"The kernel of {self.name} died. The server may be out of memory.")
            if message["parent_header"].get("msg_id") != header["msg_id"]:
                continue
            if "evalue" in content:
                raise RuntimeError(f"In the kernel of {self.name}: {content['evalue']!r}")
            if content.get("name") == "stdout":
                printed += content["text"]
            if content.get("execution_state") == "idle":
                return printed
        raise RuntimeError(f"The server of {self.name} closed the connection.")

    def value(self, expression: str) -> Any:
        return json.loads(self.run(f"print(json.dumps({expression}))"))


def measure(learners: list[Learner], pool: ThreadPoolExecutor) -> None:
    rounds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        replies = list(pool.map(lambda learner: learner.value("generate()"), learners))
        total = sum(reply["tokens"] for reply in replies) / (time.perf_counter() - began)
        rounds.append((total, [reply["speed"] for reply in replies]))
    total, speeds = sorted(rounds)[ROUNDS // 2]
    print(
        f"{len(learners)} at once: {statistics.median(speeds):.1f} tokens/s each "
        f"({min(speeds):.1f} to {max(speeds):.1f}), {total:.1f} in all"
    )


def report_memory(learners: list[Learner]) -> None:
    """RSS counts a shared page for every process that uses it. PSS divides it among them."""
    usages = [learner.value("memory()") for learner in learners]
    print(f"\n{f'MB, summed over {len(learners)}':24}{'RSS':>8}{'PSS':>8}")
    for part, label in PARTS.items():
        resident, proportional = (sum(usage[part][column] for usage in usages) / 1e6 for column in (0, 1))
        print(f"{label:24}{resident:8.0f}{proportional:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="+", metavar="LEARNER", help="an account that the hub allows")
    parser.add_argument("--hub", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--threads", type=int, help="try this many threads each, in place of the hub's limit")
    arguments = parser.parse_args()
    if arguments.threads is not None and arguments.threads < 1:
        parser.error("--threads must be at least 1")
    if not (token := os.environ.get("MEASURE_CLASS_TOKEN")):
        parser.error("set MEASURE_CLASS_TOKEN, here and for the hub")
    learners = [Learner(arguments.hub.rstrip("/"), token, name) for name in dict.fromkeys(arguments.learners)]
    setup = (SET_THREADS.format(arguments.threads) if arguments.threads else "") + LOAD
    try:
        with ThreadPoolExecutor(len(learners)) as pool:
            list(pool.map(Learner.start, learners))
            list(pool.map(lambda learner: learner.run(setup), learners))
            for count in sorted({1, len(learners)}):
                measure(learners[:count], pool)
        report_memory(learners)
    except (OSError, RuntimeError, websocket.WebSocketException) as error:
        sys.exit(f"Cannot measure: {error}")
    finally:
        with ThreadPoolExecutor(len(learners)) as pool:
            pool.map(Learner.stop, learners)


if __name__ == "__main__":
    main()
