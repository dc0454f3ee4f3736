"""Bounded reads of a checkpoint's files, which may come from anyone, and atomic writes."""

import codecs
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from colibri_py.errors import CheckpointError, InputError

MOST_SETTINGS_BYTES = 16_000_000
MOST_TABLE_BYTES = 200_000_000  # of an index or a tokenizer.json
_MOST_JSON_VALUES = 8_000_000  # parsed, each takes up to 30 times its bytes in the file
_MOST_LEVELS = 64
_LFS_OPENING = b"version https://git-lfs"

PARTIAL_SUFFIX = ".partial"
_MOST_KEPT_CHARACTERS = 56  # of a name in its partial file's, which must fit 255 bytes

Folder = str | os.PathLike[str]


def expand_folder(folder: Folder) -> Path:
    """The path with `~` resolved."""
    if not _is_path(folder):
        raise InputError(f"a folder must be a string or a path, got {folder!r}")
    try:
        return Path(folder).expanduser()
    except RuntimeError:
        raise InputError(f"{folder} is in a home folder that does not exist") from None


def unreadable(path: Path, error: OSError) -> CheckpointError:
    """The error to raise when the system refuses a checkpoint's file."""
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} is missing")
    return CheckpointError(f"{path} cannot be read: {error.strerror or error}")


def lfs_pointer(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is a Git LFS pointer: run `git lfs pull` there")


def is_present(path: Path) -> bool:
    """For an optional file. A broken link counts, as going on without it would change answers."""
    return path.is_symlink() or path.exists()


def open_regular(path: Path) -> BinaryIO:
    """Opening a FIFO would wait for ever, and a device may never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise CheckpointError(f"{path} is not a regular file")
    return path.open("rb")


def read_file(path: Path, most_bytes: int = MOST_SETTINGS_BYTES) -> bytes:
    """The whole of a text file, without its byte order mark."""
    try:
        with open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            if size > most_bytes:
                raise CheckpointError(f"{path} has {size:,} bytes, but the limit is {most_bytes:,}")
            content = file.read(size)
    except OSError as error:
        raise unreadable(path, error) from None
    if content.startswith(_LFS_OPENING):
        raise lfs_pointer(path)
    return content.removeprefix(codecs.BOM_UTF8)


def parse_json(path: Path, text: bytes | str) -> Any:
    """As `json.loads`, in bounded memory. `path` is where the text came from."""
    content = text if isinstance(text, bytes) else str.encode(text)
    if sum(map(content.count, b",:[")) > _MOST_JSON_VALUES:
        raise CheckpointError(f"{path} holds more than {_MOST_JSON_VALUES:,} JSON values")
    return json.loads(content)


def read_json_table(path: Path, most_bytes: int = MOST_TABLE_BYTES) -> dict[str, Any]:
    """The JSON object in a file that may be large."""
    try:
        content = parse_json(path, read_file(path, most_bytes))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file of settings, shallow enough to be printed or written again."""
    content = read_json_table(path, MOST_SETTINGS_BYTES)
    level: list[Any] = [content]
    for _ in range(_MOST_LEVELS):
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise CheckpointError(f"{path} is nested more than {_MOST_LEVELS} levels deep")
    return content


@contextmanager
def replacing(path: Path, *, owner_only: bool = False, sync: bool = True) -> Iterator[BinaryIO]:
    """A file to write, which becomes `path` only once it is whole.

    Until then it is `RANDOM.NAME.partial` beside `path`, and only a kill leaves that behind.
    With `sync` it is on the drive before it gets its name, so that a power cut cannot damage it.
    """
    name = f"{os.urandom(8).hex()}.{path.name[-_MOST_KEPT_CHARACTERS:]}{PARTIAL_SUFFIX}"
    partial, mode = path.parent / name, 0o600 if owner_only else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_path(value: object) -> bool:
    try:
        return isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        return False
