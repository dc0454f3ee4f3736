"""How many threads a model gets, and that they rest when it does."""

import os
import subprocess
import sys

import pytest

from colibri_py.runtime.cores import apple_fast_cores
from colibri_py.runtime.machine import default_threads, linux_threads
from tests.memory.test_budget import lay_out

CPUS = "sys/devices/system/cpu"
GROUPS = "sys/fs/cgroup"
SIXTEEN = set(range(16))


def hyperthreads(*pairs):
    name = "topology/thread_siblings_list"
    return {f"{CPUS}/cpu{cpu}/{name}": f"{a},{b}" for a, b in pairs for cpu in (a, b)}


@pytest.mark.parametrize(
    ("allowed", "threads"), [({0, 1, 2, 3, 4, 5}, 3), ({0, 3}, 1), ({0, 1}, 2), ({4}, 1)]
)
def test_the_hyperthreads_of_a_core_count_once(tmp_path, allowed, threads):
    root = lay_out(tmp_path, hyperthreads((0, 3), (1, 4), (2, 5)))
    assert linux_threads(allowed, root) == threads


@pytest.mark.parametrize(("allowed", "threads"), [(set(range(9)), 2), ({0, 8}, 1), ({4, 5, 8}, 3)])
def test_intels_efficiency_cores_count_only_when_alone(tmp_path, allowed, threads):
    files = {**hyperthreads((0, 1), (2, 3)), "sys/devices/cpu_atom/cpus": "4-7,8"}
    assert linux_threads(allowed, lay_out(tmp_path, files)) == threads


@pytest.mark.parametrize(("allowed", "threads"), [(set(range(8)), 5), ({0, 1, 2}, 3)])
def test_arms_little_cores_count_only_when_alone(tmp_path, allowed, threads):
    capacities = [280] * 3 + [855] * 4 + [1024]
    files = {f"{CPUS}/cpu{cpu}/cpu_capacity": value for cpu, value in enumerate(capacities)}
    assert linux_threads(allowed, lay_out(tmp_path, files)) == threads


@pytest.mark.parametrize(
    ("own", "parents", "threads"),
    [
        ("max 100000", "max 100000", 16),
        ("400000 100000", "max 100000", 4),
        ("800000 100000", "150000 50000", 3),
        ("250000 100000", "max 100000", 2),
        ("10000 100000", "max 100000", 1),
        ("6400000 100000", "max 100000", 16),
    ],
)
def test_a_version_2_quota(tmp_path, own, parents, threads):
    files = {
        "proc/self/cgroup": "0::/users/job",
        f"{GROUPS}/users/job/cpu.max": own,
        f"{GROUPS}/users/cpu.max": parents,
    }
    assert linux_threads(SIXTEEN, lay_out(tmp_path, files)) == threads


@pytest.mark.parametrize("mount", ["cpu", "cpu,cpuacct"])
@pytest.mark.parametrize(("quota", "threads"), [(-1, 16), (300000, 3)])
def test_a_version_1_quota_in_a_container(tmp_path, mount, quota, threads):
    files = {
        "proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc",
        f"{GROUPS}/{mount}/cpu.cfs_quota_us": quota,
        f"{GROUPS}/{mount}/cpu.cfs_period_us": 100000,
        f"{GROUPS}/{mount}/other/cpu.cfs_quota_us": 100000,
        f"{GROUPS}/{mount}/other/cpu.cfs_period_us": 100000,
    }
    assert linux_threads(SIXTEEN, lay_out(tmp_path, files)) == threads


@pytest.mark.parametrize(
    ("levels", "cores"),
    [
        ({"Performance": 8, "Efficiency": 4}, 8),
        ({"Fastest": 6, "Performance": 12}, 18),
        ({"Standard": 3}, 3),
        ({}, None),
    ],
)
def test_apples_efficiency_cores_are_left_out(levels, cores):
    values = {"hw.nperflevels": len(levels).to_bytes(4, "little")}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = count.to_bytes(4, "little")
    assert apple_fast_cores(lambda name: values.get(name, b"")) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity")
def test_the_default_follows_our_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert default_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


IDLE_PROGRAM = """
import sys, time
import colibri_py
with colibri_py.load(sys.argv[1], backend="cpu", threads=4, expert_cache=0) as model:
    model.generate([1, 2, 3], max_tokens=4, temperature=0)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - before)
"""


def test_an_idle_model_burns_no_cpu(tiny_k3):
    """In a process of its own, whose threads are then the model's: workers and readers."""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # NumPy's threads spin at first
    command = [sys.executable, "-c", IDLE_PROGRAM, tiny_k3]
    cpu_seconds = float(subprocess.check_output(command, env=environment, timeout=120))
    assert cpu_seconds < 0.01  # one spinning thread would take up to 0.5
