"""The user's cache of prepared weights: where it is, what is in use, and what goes to make room.

Each model has a folder, with a file of weights for each number of bits. Beside each file lies a
note that vouches for it, and whose mtime is that of the last use.
"""

import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from colibri_py._native import File
from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import PARTIAL_SUFFIX, Folder, expand_folder, read_json
from colibri_py.weights.sources.open_files import digest, opened_stamp

CACHE_VARIABLE = "COLIBRI_CACHE_DIR"
SIZE_VARIABLE = "COLIBRI_CACHE_GB"
_DEFAULT_BYTES = 100 * 10**9
_WEIGHTS_PATTERN = "*-*bit-*.safetensors"
_LOCK = "lock"


class _Entry(NamedTuple):
    used: float
    size: int
    path: Path


def cache_folder(chosen: Folder | None) -> Path:
    folder = chosen or os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("colibri")
    return expand_folder(folder).absolute()


def prepared_folder(model: Path, cache_dir: Folder | None) -> Path:
    """For the model whose resolved folder is `model`."""
    return cache_folder(cache_dir) / "prepared" / f"{model.name[:64]}-{digest(str(model))}"


class Prepared(NamedTuple):
    """One file of weights, whole or not."""

    path: Path
    bits: int
    size: int
    model: Path | None  # None if the file has no note, so that no run would use it


def prepared_files(cache_dir: Folder | None) -> Iterator[Prepared]:
    """Links are not ours, so they are passed over."""
    for entry in _entries(cache_folder(cache_dir) / "prepared"):
        path, model = entry.path, None
        bits = re.search(r"-[a-z]*(\d+)bit-", path.name)
        if bits and not path.is_symlink() and not path.parent.is_symlink():
            with suppress(CheckpointError, KeyError, TypeError):
                model = Path(read_json(_note_of(path))["model"])
            yield Prepared(path, int(bits[1]), entry.size, model)


@contextmanager
def removing(files: Sequence[Prepared]) -> Iterator[None]:
    """Remove the files after the block. Raises BlockingIOError before it, if any is in use."""
    folders = {file.path.parent for file in files}
    with ExitStack() as held:
        for path in (*(folder / _LOCK for folder in folders), *(file.path for file in files)):
            held.enter_context(flocked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
        yield
        for file in files:
            _remove(file.path)
        for folder in folders:
            with suppress(OSError):  # it holds something else too
                _remove_leftovers(folder)


@contextmanager
def flocked(path: Path, operation: int) -> Iterator[None]:
    """Hold a lock on a file or folder, if it is there and its file system has locks."""
    with ExitStack() as held:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Only the holder writes or removes a model's weights. Without `wait`, raises TimeoutError."""
    from filelock import FileLock  # slow to import, and a second start takes no lock

    with FileLock(folder / _LOCK, timeout=-1 if wait else 0):
        yield


def hold(file: File) -> None:
    """Mark the file as in use, until it is closed or the process dies."""
    with suppress(OSError):  # a file system without locks: the open file outlives its name anyway
        fcntl.flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_as_noted(file: File) -> bool:
    """Whether nothing has touched the file since it was last known to be sound."""
    try:
        return read_json(_note_of(file.path)).get("stamp") == list(opened_stamp(file))
    except CheckpointError:
        return False


def note_sound(file: File, model: Path) -> None:
    with suppress(OSError):  # a cache that can only be read
        note = {"model": str(model), "stamp": opened_stamp(file)}
        _note_of(file.path).write_text(json.dumps(note))


def is_vouched_for(path: Path) -> bool:
    """A file without its note is made again."""
    return os.path.exists(_note_of(path))  # noqa: PTH110 (never raises)


def note_damage(path: Path) -> None:
    with suppress(OSError):
        _note_of(path).unlink()


def note_use(path: Path) -> None:
    with suppress(OSError):
        os.utime(_note_of(path))


def _remove(path: Path) -> None:
    """Whoever has the file open goes on reading it."""
    path.unlink(missing_ok=True)
    _note_of(path).unlink(missing_ok=True)


def make_room(path: Path, size: int) -> None:
    """Tidy the cache for a new file. Hold the lock of its folder."""
    own, root = path.parent, path.parent.parent
    _remove_stale(path)
    for folder in root.iterdir():
        if folder != own and (folder / _LOCK).exists():
            with suppress(OSError), locked(folder, wait=False):
                _remove_leftovers(folder)

    entries = sorted(_entries(root))
    held = sum(entry.size for entry in entries)
    room = held + shutil.disk_usage(root).free
    excess = held + size - _bound(room) if size <= room else 0  # or else nothing would help
    for entry in entries:
        if excess > 0 and entry.path.suffix != PARTIAL_SUFFIX and _evict(entry.path):
            excess -= entry.size


def _bound(room: int) -> float:
    """In bytes. `room` is what the drive would have free with an empty cache."""
    text = os.environ.get(SIZE_VARIABLE)
    if not text:
        return min(_DEFAULT_BYTES, room // 2)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return min(float(text) * 1e9, room)
    raise InputError(f"{SIZE_VARIABLE} must be a number of gigabytes, got {text!r}")


def _entries(root: Path) -> Iterator[_Entry]:
    """With the files that other processes are writing."""
    for path in root.glob(f"*/{_WEIGHTS_PATTERN}*"):
        with suppress(OSError):  # it has just been removed
            note = _note_of(path)
            used = (note if note.exists() else path).stat().st_mtime
            yield _Entry(used, path.stat().st_size, path)


def _evict(path: Path) -> bool:
    """Remove a file of weights unless it is in use."""
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:  # a file system without locks
                pass
            _remove(path)
    except OSError:
        return False
    return True


def _remove_stale(path: Path) -> None:
    """Of the files beside the one about to be made, keep those of its source at other bits."""
    source, bits, _ = path.name.split("-")
    for other in path.parent.glob(f"{_WEIGHTS_PATTERN}*"):
        other_source, other_bits, _ = other.name.split("-", 2)
        if other_source != source or other_bits == bits or other.suffix == PARTIAL_SUFFIX:
            _remove(other)


def _remove_leftovers(folder: Path) -> None:
    """Of killed starts, and of a model that is gone. Hold the folder's lock."""
    for partial in folder.glob(_WEIGHTS_PATTERN + PARTIAL_SUFFIX):
        partial.unlink()
    for path in folder.glob(_WEIGHTS_PATTERN):
        with suppress(CheckpointError):
            model = read_json(_note_of(path)).get("model")
            if isinstance(model, str) and not os.path.exists(model):  # noqa: PTH110 (never raises)
                _evict(path)
    if not any(folder.glob(_WEIGHTS_PATTERN)):
        for small in (*folder.glob("*-*bit-*.json"), folder / _LOCK):
            small.unlink(missing_ok=True)
        folder.rmdir()


def _note_of(path: Path) -> Path:
    return path.with_suffix(".json")
