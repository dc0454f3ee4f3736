"""What this machine has to offer."""

import os
import sys
from pathlib import Path

import psutil

from colibri_py import _native
from colibri_py.runtime.cgroups import cgroup_cores, cgroup_limit, cgroup_room
from colibri_py.runtime.cores import apple_fast_cores, linux_fast_cores

# Of the kernel's own drivers, and of those of NVIDIA, Windows, Arm and Qualcomm
_GPU_NODES = "dri/renderD*", "nvidia*", "nvgpu", "dxg", "mali*", "kgsl*"


def default_threads() -> int:
    """One thread for each fast physical core that this process may keep busy.

    Every operation ends when its last task does, so a thread on an efficiency core, or one that
    a quota has stopped, holds up all the others.
    """
    if sys.platform == "linux":
        return linux_threads(os.sched_getaffinity(0))
    cores = apple_fast_cores() if sys.platform == "darwin" else None
    return cores or psutil.cpu_count(logical=False) or os.cpu_count() or 1


def linux_threads(allowed_cpus: set[int], root: Path = Path("/")) -> int:
    cores, quota = linux_fast_cores(allowed_cpus, root), cgroup_cores(root)
    return max(1, cores if quota is None else min(cores, int(quota)))


def total_memory() -> int:
    """The bytes of the machine, or of the container if it has fewer."""
    if mac := _native.mac_memory():
        return mac.total
    total = int(psutil.virtual_memory().total)
    return min(total, cgroup_limit() or total)


def available_memory() -> int:
    """The bytes that can be taken without swapping or being killed."""
    # There psutil counts files that were read lately as taken, although macOS would drop them.
    if mac := _native.mac_memory():
        return max(0, mac.total - (mac.anonymous - mac.purgeable + mac.wired + mac.compressor))
    free, room = int(psutil.virtual_memory().available), cgroup_room()
    return free if room is None else min(free, room)


def resident_memory() -> int:
    """The bytes that this process holds now."""
    return int(psutil.Process().memory_info().rss)


def has_gpu_driver() -> bool:
    """False only where Linux shows no device through which any GPU could be reached."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(node)) for node in _GPU_NODES)


def has_nvidia_driver() -> bool:
    """The second is where Windows lends its driver to Linux."""
    return any(
        map(os.path.exists, ("/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so.1"))
    )
