"""What this machine has to offer."""

import os
import sys

import psutil


def default_threads() -> int:
    """One thread for each physical core that this process may run on."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        return min(cores, len(os.sched_getaffinity(0)))
    return cores


def available_memory() -> int:
    """The bytes that can be taken without swapping."""
    return int(psutil.virtual_memory().available)
