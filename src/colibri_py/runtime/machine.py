"""What this machine has to offer."""

import os
import sys

import psutil

from colibri_py.runtime.cgroups import cgroup_room


def default_threads() -> int:
    """One thread for each physical core that this process may run on."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        return min(cores, len(os.sched_getaffinity(0)))
    return cores


def available_memory() -> int:
    """The bytes that can be taken without swapping or being killed."""
    free, room = int(psutil.virtual_memory().available), cgroup_room()
    return free if room is None else min(free, room)


def resident_memory() -> int:
    """The bytes that this process holds now."""
    return int(psutil.Process().memory_info().rss)
