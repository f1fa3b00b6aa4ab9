"""JupyterHub for a class on one server. docs/classroom.md has the steps.

Beside this file are
    learners.txt    the accounts that may log in, one on each line
    models/         made by `llamalab fetch`; every learner maps the same files
    kernels/        optional: compiled kernels, of which each learner gets a copy

Learners can read this folder, so keep solutions and marks in a teacher's own home.
"""

import os
import sys
from pathlib import Path

from jupyter_client import KernelManager

THREADS = 1  # for each notebook that is running

HERE = Path(__file__).resolve().parent
PROGRAMS = Path(sys.executable).parent
c = get_config()  # noqa: F821 (JupyterHub supplies it)

# Passwords cross this address as plain text, so put HTTPS or an SSH tunnel in front of it.
c.JupyterHub.bind_url = "http://127.0.0.1:8000"

# Learners log in with the passwords of their accounts on this machine, and their code runs as them.
roll = HERE / "learners.txt"
learners = set(roll.read_text(encoding="utf-8-sig").split()) if roll.is_file() else set()
if not learners:
    sys.exit(f"Nobody could log in. List the learners' accounts in {roll}, one on each line.")
if not any((HERE / "models").rglob("*.gguf")):
    sys.exit(f"There is no model. Run `llamalab fetch` with LLAMALAB_HOME set to {HERE / 'models'}.")
c.JupyterHub.authenticator_class = "pam"
c.JupyterHub.spawner_class = "localprocess"
c.Authenticator.allowed_users = learners
c.Authenticator.allow_existing_users = False  # or a name taken off the list would still get in

state = HERE / "state"
state.mkdir(mode=0o700, exist_ok=True)
c.JupyterHub.db_url = f"sqlite:///{state / 'jupyterhub.sqlite'}"
c.JupyterHub.cookie_secret_file = str(state / "cookie-secret")
c.ConfigurableHTTPProxy.pid_file = str(state / "proxy.pid")

c.Spawner.environment = {
    "PATH": f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
    "LLAMALAB_HOME": str(HERE / "models"),
    "COMPILED_KERNELS": str(HERE / "kernels"),
    **{f"{library}_NUM_THREADS": str(THREADS) for library in ("NUMBA", "OPENBLAS", "OMP", "MKL")},
}

# This runs as the learner, so root never writes in a folder that a learner controls. Numba runs whatever is
# in its cache and needs to write there, so the cache is copied and not shared. If a copy fails, as on a
# full disk, the server still starts, and the learner can make room. Some systems let everyone read a new
# home folder, so it is closed first, and the files that a notebook writes elsewhere are private too.
START = """
umask 077
chmod go-rwx "$HOME"
export NUMBA_CACHE_DIR="$HOME/.cache/llamalab-kernels"
if [ -d "$COMPILED_KERNELS" ] && [ ! -e "$NUMBA_CACHE_DIR" ]; then
    mkdir -p "$HOME/.cache" && cp -R "$COMPILED_KERNELS" "$NUMBA_CACHE_DIR"
fi
llamalab lab "$HOME/llamalab-lessons" --copy-only
exec jupyterhub-singleuser "$@"
"""
c.Spawner.cmd = ["/bin/sh", "-c", START, "start"]
c.Spawner.default_url = "/lab/tree/llamalab-lessons/01-first-words.ipynb"
c.Spawner.http_timeout = 300  # a whole class logs in at once

# A notebook keeps its memory after the browser is closed. This ends it after an idle hour.
c.Spawner.args = ["--MappingKernelManager.cull_idle_timeout=3600"]

# A kernel publishes its code and output on a port that any account on this machine can connect to, so its
# messages must be encrypted. An older Jupyter would ignore the setting.
if not hasattr(KernelManager, "transport_encryption"):
    sys.exit(
        "This Jupyter cannot encrypt a kernel's messages, so learners could read each other's work. Run "
        f"`{sys.executable} -m pip install --upgrade jupyter_client jupyter_server ipykernel`."
    )
c.Spawner.args += ["--KernelManager.transport_encryption=required"]

# measure_class.py runs code as the learners. It can do so only while the hub runs with this variable set.
if token := os.environ.get("MEASURE_CLASS_TOKEN"):
    c.JupyterHub.services = [{"name": "measure-class", "api_token": token}]
    c.JupyterHub.load_roles = [
        {"name": "measure-class", "services": ["measure-class"], "scopes": ["servers", "access:servers"]}
    ]
