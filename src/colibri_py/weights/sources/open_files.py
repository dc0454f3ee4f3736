"""Files of weights, which stay open for as long as something may read from them."""

import hashlib
import resource
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import File
from colibri_py.errors import CheckpointError
from colibri_py.files import unreadable

Bytes = NDArray[np.uint8]
FileStamp = tuple[str, int, int, int]  # name, size, mtime and ctime

FLOAT_STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}

_DESCRIPTORS_PER_FILE = 2  # the second, for unbuffered reads, is done without if none is left
_SPARE_DESCRIPTORS = 16  # the least with which the rest of a start gets by


def read_bytes(file: File, offset: int, size: int) -> Bytes:
    content = np.empty(size, np.uint8)
    file.read(offset, content)
    return content


def read_floats(file: File, offset: int, size: int, dtype: str) -> NDArray[np.float32]:
    """The values of `size` bytes of BF16, F16 or F32, in a new array."""
    stored = read_bytes(file, offset, size).view(FLOAT_STORAGE[dtype])
    if dtype != "BF16":
        return stored.astype(np.float32, copy=False)
    bits = stored.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def opened_stamp(file: File) -> FileStamp:
    """As it was when the file was opened, whatever has its name now."""
    return file.path.name, file.size, file.mtime_ns, file.ctime_ns


def file_stamp(path: Path) -> FileStamp:
    """Tools that copy a file may keep its mtime, but none can keep its ctime."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest(value: object) -> str:
    """A short name for nested strings and numbers."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def make_room_for(files: int, model: str) -> None:
    """Raise the process's limit on descriptors, if so many files would take much of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = files * _DESCRIPTORS_PER_FILE
    if soft == resource.RLIM_INFINITY or taken <= soft // 4:
        return
    # macOS has a ceiling below the hard limit, so less is asked for if need be.
    for wanted in (soft + taken, soft + files):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            soft = allowed
            break
    if files + _SPARE_DESCRIPTORS > soft:
        raise CheckpointError(
            f"{model} has {files:,} shards and copies, which must stay open, but this process may "
            f"open only {soft:,} files: raise `ulimit -n`"
        )
