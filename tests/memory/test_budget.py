"""Where the budget comes from, and that a process keeps to it."""

import json
import re
import subprocess
import sys

import pytest

from colibri_py.memory.budget import plannable_memory
from colibri_py.options import Settings
from colibri_py.runtime.cgroups import cgroup_limit, cgroup_room
from tests.engine.pretend_gpu import PretendGpu
from tests.support.tiny_models import write_k3


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_a_parents_limit_counts_and_the_page_cache_does_not(tmp_path):
    files = {
        "proc/self/cgroup": "0::/users/job",
        "sys/fs/cgroup/users/job/memory.max": "max",
        "sys/fs/cgroup/users/job/memory.high": 9000,
        "sys/fs/cgroup/users/job/memory.current": 100,
        "sys/fs/cgroup/users/memory.max": 5000,
        "sys/fs/cgroup/users/memory.current": 3000,
        "sys/fs/cgroup/users/memory.stat": "anon 1000\nactive_file 500\ninactive_file 1500",
    }
    assert cgroup_room(lay_out(tmp_path, files)) == 4000
    assert cgroup_limit(tmp_path) == 5000


def test_version_1_in_a_container_that_sees_only_its_own_group(tmp_path):
    files = {
        "proc/self/cgroup": "4:cpu,cpuacct:/elsewhere\n3:memory:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 8000,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 3000,
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1000",
    }
    assert cgroup_room(lay_out(tmp_path, files)) == 6000


def test_no_control_groups(tmp_path):
    assert cgroup_room(tmp_path) is None


@pytest.mark.parametrize(("free", "own"), [(80 * 10**9, 71 * 10**9), (400, 270)])
def test_a_gpu_keeps_room_for_its_own_scratch(monkeypatch, free, own):
    monkeypatch.setattr("colibri_py.memory.budget.available_memory", lambda: free)
    assert plannable_memory(PretendGpu(), Settings()).own == own


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """At 32 bits its weights are well above the slack in any budget."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 256, "routed_expert_hidden_size": 256}
    return write_k3(folder, layers=12, num_shared_experts=8, **sizes)


def bench(folder, ram):
    options = f"--backend cpu --bits 32 --threads 2 -p 2 -n 1 -r 1 --json --ram {ram}"
    command = [sys.executable, "-m", "colibri_py", "bench", folder, *options.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def test_a_refusal_names_the_least_budget_and_that_one_is_kept(wide):
    refused = bench(wide, 0.05)
    assert refused.returncode == 1
    least = float(re.search(r"the least is --ram ([\d.]+)", refused.stderr)[1])

    accepted = bench(wide, least)
    assert "layers (" in accepted.stderr
    assert json.loads(accepted.stdout)["peak_rss_bytes"] <= least * 1e9
    assert bench(wide, least - 0.04).returncode == 1
