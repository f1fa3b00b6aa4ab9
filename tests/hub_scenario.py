"""A short class on a real hub. test_deploy.py runs this as root in /srv/llamalab, and reads its output."""

import json
import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import requests

HUB, TOKEN = "http://127.0.0.1:8000", "a-token-for-this-test-alone"
# It waits for the kernel to accept the connection or to drop it.
SUBSCRIBE = """
import zmq
from zmq.utils.monitor import recv_monitor_message
listener = zmq.Context.instance().socket(zmq.SUB)
listener.subscribe(b"")
events = listener.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
listener.connect("tcp://127.0.0.1:{port}")
accepted = recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
"""
LISTEN = """
heard = b""
while accepted and b"my answer" not in heard and listener.poll(60_000):
    heard += b"".join(listener.recv_multipart())
"""
WORK = """
print("my answer")
os.chdir(os.path.expanduser("~"))
open("week1.ipynb", "w").write("my answer")
"""


def is_running(hub):
    assert hub.poll() is None, "The hub has ended."
    try:
        return requests.get(f"{HUB}/hub/health", timeout=60).ok
    except requests.ConnectionError:
        return False


def begin(learner):
    learner.start()
    learner.run("import ipykernel, json, os")


def main():
    environment = os.environ | {"MEASURE_CLASS_TOKEN": TOKEN}
    command = [sys.executable, "-m", "jupyterhub", "-f", "jupyterhub_config.py"]
    hub = subprocess.Popen(command, env=environment, stdout=sys.stderr)
    while not is_running(hub):
        time.sleep(0.2)
    learner = runpy.run_path("measure_class.py")["Learner"]
    one, two = (learner(HUB, TOKEN, name) for name in ("learner1", "learner2"))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(begin, (one, two)))

    two.run(SUBSCRIBE.format(port=one.value("ipykernel.get_connection_info(unpack=True)['iopub_port']")))
    one.run(WORK)
    two.run(LISTEN)
    private = ["/home/learner1/week1.ipynb", "/home/learner1", "/srv/llamalab/state"]
    seen = {
        "accounts": [each.value("os.getuid()") for each in (one, two)],
        "subscribed": two.value("accepted"),
        "overheard": two.value("b'my answer' in heard"),
        "readable": two.value(f"[path for path in {private} if os.access(path, os.R_OK)]"),
    }

    two.run("os.symlink('/home/learner1/week1.ipynb', os.path.expanduser('~/week1.ipynb'))")
    collect = [sys.executable, "collect.py", "week1.ipynb", "/home/teacher/week1"]
    seen["collecting"] = subprocess.run(collect, capture_output=True, text=True).stdout.splitlines()
    seen["collected again"] = subprocess.run(collect, capture_output=True).returncode == 0
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
