"""GPUs that this machine lacks, played by lavapipe behind vulkan_shim.cpp. Linux only.

`python -m tests.gpu.vulkan_shim card=1 -- pytest ...` runs a command with those settings.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LOADER = "libvulkan.so.1"
ROOT = Path(__file__).parents[2]


def build_shim(folder):
    """Takes a few seconds. Returns the folder, for `shim_environment`."""
    ctypes.CDLL(LOADER)
    mapped = Path("/proc/self/maps").read_text().split()
    loader = next(word for word in mapped if "/libvulkan.so" in word)
    header = folder / "vulkan_core.h"
    subprocess.run([sys.executable, ROOT / "cmake/make_vulkan_header.py", header], check=True)
    flags = "-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror", f'-DREAL_LOADER="{loader}"'
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", *flags, "-I", folder, source, "-o", folder / LOADER, "-ldl"], check=True)
    return folder


def shim_environment(folder, **settings):
    """The variables under which a new process finds one Vulkan device, as the settings have it.

    Settings:
        card: It has memory that the host cannot see, a budget, and queues for copies.
        integrated: It has a cached heap, and an uncached local one of half the size.
        heap_mib: The size of the main heap of those two.
        refuses_pinning: The card takes no memory of the host's.
        lost_at: This submission of the process fails, counting from 1. Starting takes up to four.
        most_groups: Its limit on the threadgroups of a dispatch.
        most_pushed: Its limit on the bytes of push constants.
        refused_threads: It cannot compile a pipeline whose groups have so many.
        slowness: Its clock shows so many times the real time.
        denormals: It can flush floats and keep halves, with this VkShaderFloatControlsIndependence.
        unfit: It lacks two features.
    """
    libraries = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    variables = {f"VULKAN_SHIM_{name.upper()}": str(int(value)) for name, value in settings.items()}
    return variables | {"LD_LIBRARY_PATH": ":".join(libraries)}


def count(name):
    """Under the shim: "submissions", "copy_submissions", "pushes", live "allocations", the
    "cache_bytes" that the driver was given, or the modules with a mode, such as "mode 4460 32"."""
    return ctypes.CDLL(LOADER).shim_count(name.encode())


if __name__ == "__main__":
    end = sys.argv.index("--")
    with tempfile.TemporaryDirectory() as scratch:
        wanted = dict(setting.split("=") for setting in sys.argv[1:end])
        environment = os.environ | shim_environment(build_shim(Path(scratch)), **wanted)
        sys.exit(subprocess.run(sys.argv[end + 1 :], env=environment).returncode)
