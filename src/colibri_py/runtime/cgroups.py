"""The memory and CPU time that Linux's control groups, and so containers, leave this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # in memory.stat: counted as usage, but given back on demand


_MOUNTS = "sys/fs/cgroup"
_VERSION_2 = _Files(
    ("memory.max", "memory.high"),
    "memory.current",
    ("active_file", "inactive_file"),
)
_VERSION_1 = _Files(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def cgroup_room(root: Path = Path("/")) -> int | None:
    """The least that is left under the limits of our group and of those above it, if any."""
    rooms = (room for level in _levels(root, "memory") for room in _rooms_in(*level))
    return min(rooms, default=None)


def cgroup_limit(root: Path = Path("/")) -> int | None:
    """The least of the limits on the memory of our group and of those above it, if any."""
    limits = (limit for level in _levels(root, "memory") for limit in _limits_in(*level))
    return min(limits, default=None)


def cgroup_cores(root: Path = Path("/")) -> float | None:
    """The least quota of CPU time, in cores, of our group and of those above it, if any."""
    quotas = (_quota_in(*level) for level in _levels(root, "cpu"))
    return min((quota for quota in quotas if quota is not None), default=None)


def _levels(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folder of our group and of each above it, with the version of their interface."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, version = root / _MOUNTS, 2
        elif controller in controllers.split(","):
            # Controllers that share a mount usually have a link each, but not everywhere.
            shared = root / _MOUNTS / controllers
            mount, version = shared if shared.is_dir() else root / _MOUNTS / controller, 1
        else:
            continue
        # In a container the group's own path may not be mounted, but then its top is the limit.
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            yield mount / level, version


def _quota_in(folder: Path, version: int) -> float | None:
    if version == 2:
        quota, _, period = read_setting(folder / "cpu.max").partition(" ")
    else:
        quota = read_setting(folder / "cpu.cfs_quota_us")
        period = read_setting(folder / "cpu.cfs_period_us")
    if quota.isdigit() and period.isdigit() and int(period) > 0:  # else "max", -1, or no such file
        return int(quota) / int(period)
    return None


def _rooms_in(folder: Path, version: int) -> Iterator[int]:
    files = _VERSION_2 if version == 2 else _VERSION_1
    stats = dict(line.split() for line in read_setting(folder / "memory.stat").splitlines())
    page_cache = sum(int(stats.get(name, 0)) for name in files.page_cache)
    used = max(0, int(read_setting(folder / files.usage) or 0) - page_cache)
    return (max(0, limit - used) for limit in _limits_in(folder, version))


def _limits_in(folder: Path, version: int) -> Iterator[int]:
    for name in (_VERSION_2 if version == 2 else _VERSION_1).limits:
        if (limit := read_setting(folder / name)).isdigit():  # else "max", or no such file
            yield int(limit)


def read_setting(path: Path) -> str:
    """A file of /sys or /proc, or "" where this kernel has none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
