"""The JupyterHub configuration, read as JupyterHub reads it, and then on a real hub."""

import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client import KernelManager
from traitlets.config import Config

from llamalab.cli import main
from llamalab.cli.lab import shipped_lessons
from tests.support import ROOT, needs, tiny_path

ACCOUNTS = {"learner1": 61001, "learner2": 61002, "teacher": 61003}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("MEASURE_CLASS_TOKEN", raising=False)
    folder = tmp_path.resolve() / "class server"
    (folder / "models").mkdir(parents=True)
    shutil.copy(tiny_path(), folder / "models")
    for script in ROOT.glob("deploy/*.py"):
        shutil.copy(script, folder)
    (folder / "learners.txt").write_bytes(b"\xef\xbb\xbflearner1\r\n\r\nlearner2\r\n")
    return folder


def configuration(server):
    return runpy.run_path(str(server / "jupyterhub_config.py"), {"get_config": Config})["c"]


def test_the_hub_is_closed_to_all_but_the_class(server):
    c = configuration(server)
    assert c.JupyterHub.bind_url.startswith("http://127.0.0.1:")
    assert (c.JupyterHub.authenticator_class, c.JupyterHub.spawner_class) == ("pam", "localprocess")
    assert c.Authenticator == {"allowed_users": {"learner1", "learner2"}, "allow_existing_users": False}
    assert "services" not in c.JupyterHub


def test_the_hub_does_not_start_without_a_model_or_learners(server):
    shutil.rmtree(server / "models")
    with pytest.raises(SystemExit, match="llamalab fetch"):
        configuration(server)
    (server / "learners.txt").write_text("\n", encoding="utf-8")
    with pytest.raises(SystemExit, match=r"learners\.txt"):
        configuration(server)


def test_the_hub_does_not_start_with_a_jupyter_that_would_ignore_encryption(server, monkeypatch):
    monkeypatch.delattr(KernelManager, "transport_encryption", raising=False)
    with pytest.raises(SystemExit, match="--upgrade"):
        configuration(server)


def test_copying_the_lessons_keeps_a_learners_work(tmp_path):
    first, second, *_ = (tmp_path / lesson.name for lesson in shipped_lessons())
    first.write_text("my answers", encoding="utf-8")
    assert main(["lab", "--copy-only", str(tmp_path)]) == 0
    assert first.read_text(encoding="utf-8") == "my answers"
    assert second.read_bytes() == shipped_lessons()[1].read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="JupyterHub does not run on Windows")
def test_what_a_learner_starts_with(server, tmp_path):
    home, programs = tmp_path / "a learner", tmp_path / "programs"
    for folder in (home, programs, server / "kernels"):
        folder.mkdir()
    (server / "kernels/compiled").touch()
    (programs / "jupyterhub-singleuser").write_text('#!/bin/sh\nenv; echo "$@"', encoding="utf-8")
    (programs / "jupyterhub-singleuser").chmod(0o755)
    spawner = configuration(server).Spawner
    environment = spawner.environment | {"HOME": str(home)}
    environment["PATH"] = f"{programs}:{environment['PATH']}"
    seen = subprocess.check_output(spawner.cmd + spawner.args, env=environment, encoding="utf-8").splitlines()
    assert {f"LLAMALAB_HOME={server / 'models'}", "NUMBA_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"} < set(seen)
    assert f"NUMBA_CACHE_DIR={home / '.cache/llamalab-kernels'}" in seen
    assert seen[-1] == " ".join(spawner.args)
    assert (home / ".cache/llamalab-kernels/compiled").exists()
    assert (home / spawner.default_url.removeprefix("/lab/tree/")).is_file()


def make_accounts(folder):
    """Their homes, and the lists of users and groups. The learners' homes begin open to everyone."""
    users, groups = "root:x:0:0::/root:/bin/sh\n", "root:x:0:\n"
    for name, number in ACCOUNTS.items():
        users += f"{name}:x:{number}:{number}::/home/{name}:/bin/sh\n"
        groups += f"{name}:x:{number}:\n"
        (folder / "home" / name).mkdir(0o700 if name == "teacher" else 0o755, parents=True)
        os.chown(folder / "home" / name, number, number)
    (folder / "passwd").write_text(users, encoding="utf-8")
    (folder / "group").write_text(groups, encoding="utf-8")


def on_a_server_of_its_own(server, accounts):
    """The start of a command whose loopback address, accounts and processes all end with it."""
    programs = [Path(shutil.which(name)).parents[1] for name in ("node", "configurable-http-proxy")]
    software = sorted({Path(sys.base_prefix), Path(sys.prefix), ROOT, *programs} - {Path("/")})
    closed = {above for path in software for above in path.parents if not above.stat().st_mode & 0o001}
    options = [
        "--dev-bind",
        "/",
        "/",
        "--unshare-net",
        "--unshare-pid",
        "--die-with-parent",
        "--proc",
        "/proc",
    ]
    for folder in sorted({*closed, Path("/home"), Path("/srv")}):
        options += ["--tmpfs", folder]
    for path in software:  # learners must be able to run this Python, even if it lies in root's home
        for above in reversed(path.parents):
            options += ["--dir", above]
        options += ["--ro-bind", path, path]
    for name in ACCOUNTS:
        options += ["--bind", accounts / "home" / name, f"/home/{name}"]
    for name in ("passwd", "group"):
        options += ["--ro-bind", accounts / name, f"/etc/{name}"]
    return ["bwrap", *options, "--bind", server, "/srv/llamalab", "--chdir", "/srv/llamalab"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="a hub needs root, on Linux")
def test_on_a_real_hub_a_learners_work_reaches_only_the_teacher(server, tmp_path):
    needs(importlib.util.find_spec("jupyterhub"), "jupyterhub")
    needs(shutil.which("configurable-http-proxy"), "configurable-http-proxy, from npm")
    needs(shutil.which("bwrap"), "bubblewrap")
    make_accounts(tmp_path)
    command = [*on_a_server_of_its_own(server, tmp_path), sys.executable, ROOT / "tests/hub_scenario.py"]
    environment = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == {
        "accounts": [ACCOUNTS["learner1"], ACCOUNTS["learner2"]],
        "subscribed": False,
        "overheard": False,
        "readable": [],
        "collecting": ["learner1: collected", "learner2: not collected. Permission denied."],
        "collected again": False,
    }
    collected = tmp_path / "home/teacher/week1"
    assert (collected / "learner1/week1.ipynb").read_text() == "my answer"
    assert list((collected / "learner2").iterdir()) == []
    for path in (collected, *collected.rglob("*")):
        assert path.stat().st_uid == ACCOUNTS["teacher"] and not path.stat().st_mode & 0o077
