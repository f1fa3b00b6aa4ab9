"""The number of threads and the memory check follow what the process is allowed, not what the machine has."""

import psutil
import pytest

import llamalab
from llamalab import _cgroups, _memory
from llamalab.backends.threads import cpu_threads
from tests.support import python, refused, tiny_path

V2 = "30 24 0:26 {root} {top} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 24 0:27 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 24 0:29 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
    "34 24 0:30 / {top}/unified rw - cgroup2 cgroup2 rw"
)
IN_V2 = "0::/class/learner\n"
IN_V1 = "0::/\n5:cpuset:/\n4:memory:/class/learner\n3:cpu,cpuacct:/class/learner\n"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Make up the control groups of a process on a machine with 64 cores."""
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: range(64), raising=False)
    monkeypatch.setattr(_cgroups, "PROCESS", tmp_path)

    def make(membership, mounts, files, root="/"):
        top = tmp_path / "c groups"
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(mounts.format(root=root, top=str(top).replace(" ", r"\040")))
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")

    return make


def v1_quota(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "mounts", "root", "files", "threads"),
    [
        (IN_V2, V2, "/", {"class/learner/cpu.max": "250000 100000"}, 3),
        (IN_V2, V2, "/", {"class/learner/cpu.max": "max 100000", "class/cpu.max": "400000 100000"}, 4),
        (IN_V2, V2, "/", {"class/learner/cpu.max": "800000 100000", "cpu.max": "10000 100000"}, 1),
        (IN_V2, V2, "/", {"class/other/cpu.max": "100000 100000"}, 64),
        (IN_V1, V1, "/", v1_quota("class/learner", 200_000), 2),
        (IN_V1, V1, "/", v1_quota("class/learner", -1) | v1_quota("class", 500_000), 5),
        (IN_V1, V1, "/", v1_quota("class/learner", -1), 64),
        (IN_V1, V1, "/class", v1_quota("learner", 200_000), 2),  # a container sees only its own part
        ("", "", "/", {}, 64),
    ],
)
def test_the_threads_follow_the_cpu_quota_of_the_own_group_and_its_ancestors(
    groups, membership, mounts, root, files, threads
):
    groups(membership, mounts, files, root)
    assert cpu_threads() == threads


@pytest.mark.parametrize("group", ["class/learner", "class", "."])
@pytest.mark.parametrize("version", [1, 2])
def test_the_memory_limit_of_the_own_group_and_its_ancestors_counts(groups, version, group):
    if version == 1:
        files = {"memory.limit_in_bytes": 60_000_000, "memory.stat": "rss 7\ntotal_rss 20000000"}
        groups(IN_V1, V1, {f"memory/{group}/{name}": text for name, text in files.items()})
    else:
        files = {"memory.max": 60_000_000, "memory.stat": "anon 20000000\nfile 5"}
        groups(IN_V2, V2, {f"{group}/{name}": text for name, text in files.items()})
    assert _memory.free_and_total() == (40_000_000, 60_000_000)


def test_work_that_passes_a_memory_limit_is_refused(groups, default_model):
    groups(IN_V2, V2, {"class/memory.max": 600_000_000, "class/memory.stat": "anon 200000000"})
    with refused("needs 538 MB of memory, and 400 MB is free.*native"):
        llamalab.load(weights="f32", backend="numpy")
    with refused("This trace needs"):
        default_model.trace([1] * 1000)


@pytest.mark.parametrize("setting", ["0", "-2", "two", "1.5"])
def test_an_impossible_number_of_threads_is_refused(setting, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", setting)
    with refused(f"NUMBA_NUM_THREADS is '{setting}'.*1 or more"):
        cpu_threads()


@pytest.mark.slow
def test_zero_threads_are_refused_before_numba_fails_on_them(home):
    script = f"""
import llamalab
from llamalab import cli, exercises
path = {str(tiny_path())!r}
for attempt in (lambda: llamalab.load(path), lambda: exercises.gpu.launch(print, 1, 1)):
    try:
        attempt()
    except llamalab.LlamalabError as error:
        print(error)
llamalab.load(path, backend="numpy").logits([1])
cli.main(["doctor"])
"""
    run = python("-c", script, env={"NUMBA_NUM_THREADS": "0"})
    assert run.returncode == 0, run.stderr
    assert " ".join(run.stdout.split()).count("NUMBA_NUM_THREADS is '0'") == 3
    assert "upgrade numba" not in run.stdout
