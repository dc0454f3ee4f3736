"""Memory that running models have planned for, and may not have touched yet.

Caches fill slowly, so what the system calls free can be promised already. Each model therefore
keeps a small file in a folder that all of a user's processes share. It holds a lock on that file,
which the system lifts however the process ends.
"""

import fcntl
import os
import stat
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from colibri_py.runtime.machine import resident_memory

_SUFFIX = ".claim"


class Claim:
    """Announces that this process will grow by `size` bytes, for as long as the object lives."""

    def __init__(self, size: int) -> None:
        with suppress(OSError):  # a read-only system must still run models
            descriptor, name = tempfile.mkstemp(_SUFFIX, dir=_folder())
            weakref.finalize(self, _withdraw, descriptor, Path(name), os.getpid())
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, f"{os.getpid()} {resident_memory()} {size}".encode())


@contextmanager
def planning_alone() -> Iterator[None]:
    """Keeps other starts waiting from the reading of the claims to the making of one's own."""
    try:
        descriptor = os.open(_folder(), os.O_RDONLY)
    except OSError:
        yield
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may have copied the descriptor
        os.close(descriptor)


def pending_claims() -> dict[int, int]:
    """By process id, the bytes that are claimed and not resident yet."""
    claims = defaultdict(list)
    with suppress(OSError):
        for path in _folder().glob(f"*{_SUFFIX}"):
            with suppress(OSError, ValueError):
                process, before, size = map(int, _read_if_held(path).split())
                claims[process].append((before, size))
    return {process: _pending(process, own) for process, own in claims.items()}


def _pending(process: int, claims: list[tuple[int, int]]) -> int:
    claimed = sum(size for _, size in claims)
    try:
        grown = int(psutil.Process(process).memory_info().rss) - min(claims)[0]
    except psutil.Error:  # it is in another container
        grown = 0
    return min(claimed, max(0, claimed - grown))


def _read_if_held(path: Path) -> str:
    with path.open() as file:
        content = file.read()
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return content
    if content:  # else its maker is about to lock it
        path.unlink()
    return ""


def _withdraw(descriptor: int, path: Path, maker: int) -> None:
    if os.getpid() == maker:
        with suppress(OSError):
            path.unlink()
    os.close(descriptor)


def _folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"colibri-memory-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{folder} is another user's")
    return folder
