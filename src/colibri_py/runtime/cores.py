"""How many physical cores there are, leaving out efficiency cores."""

import ctypes
from collections.abc import Callable
from pathlib import Path

from colibri_py.runtime.cgroups import read_setting

# Of the best core's capacity. Arm's middle cores are above it, and its little ones below.
_LEAST_CAPACITY = 0.6


def linux_fast_cores(allowed_cpus: set[int], root: Path = Path("/")) -> int:
    """Among the logical CPUs given. Efficiency cores count only if there are no others."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed_cpus}
    if intel_efficient := _cpu_list(read_setting(root / "sys/devices/cpu_atom/cpus")):
        fast = allowed_cpus - intel_efficient or allowed_cpus
    else:
        capacities = {cpu: _capacity(folder) for cpu, folder in folders.items()}
        least = _LEAST_CAPACITY * max(capacities.values())
        fast = {cpu for cpu in allowed_cpus if capacities[cpu] >= least}
    siblings = {cpu: read_setting(folders[cpu] / "topology/thread_siblings_list") for cpu in fast}
    return len({siblings[cpu] or str(cpu) for cpu in fast})


def _capacity(folder: Path) -> int:
    text = read_setting(folder / "cpu_capacity")
    return int(text) if text.isdigit() else 0


def _cpu_list(text: str) -> set[int]:
    """From the kernel's notation, such as "0-3,8"."""
    cpus: set[int] = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _sysctl(name: str) -> bytes:
    """Empty if there is no such name."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    query = ctypes.CDLL(None).sysctlbyname
    failed = query(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def apple_fast_cores(sysctl: Callable[[str], bytes] = _sysctl) -> int | None:
    """None where macOS tells of no kinds of core. It lists the fastest kind first."""

    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    cores = number("hw.perflevel0.physicalcpu")
    for level in range(1, number("hw.nperflevels")):
        if sysctl(f"hw.perflevel{level}.name").rstrip(b"\0") not in (b"Efficiency", b""):
            cores += number(f"hw.perflevel{level}.physicalcpu")
    return cores or None
