"""The memory that Linux's control groups leave this process. Containers are limited this way."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Files(NamedTuple):
    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # in memory.stat: counted as usage, but given back on demand


_VERSION_2 = _Files(
    "sys/fs/cgroup",
    ("memory.max", "memory.high"),
    "memory.current",
    ("active_file", "inactive_file"),
)
_VERSION_1 = _Files(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def cgroup_room(root: Path = Path("/")) -> int | None:
    """The least that is left under the limits of our group and of those above it, if any."""
    return min(_rooms(root), default=None)


def _rooms(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        # In a container the group's own path may not be mounted, but then its top is the limit.
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            yield from _rooms_in(root / files.mount / level, files)


def _rooms_in(folder: Path, files: _Files) -> Iterator[int]:
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    page_cache = sum(int(stats.get(name, 0)) for name in files.page_cache)
    used = max(0, int(_read(folder / files.usage) or 0) - page_cache)
    for name in files.limits:
        if (limit := _read(folder / name)).isdigit():  # else "max", or no such file
            yield max(0, int(limit) - used)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
