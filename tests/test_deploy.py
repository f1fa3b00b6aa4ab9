"""The JupyterHub configuration, read as JupyterHub reads it, but with no hub."""

import os
import runpy
import shutil
import subprocess

import pytest
from traitlets.config import Config

from llamalab.cli import main
from llamalab.cli.lab import shipped_lessons
from tests.support import ROOT, tiny_path


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("MEASURE_CLASS_TOKEN", raising=False)
    folder = tmp_path.resolve() / "class server"
    (folder / "models").mkdir(parents=True)
    shutil.copy(tiny_path(), folder / "models")
    shutil.copy(ROOT / "deploy/jupyterhub_config.py", folder)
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
