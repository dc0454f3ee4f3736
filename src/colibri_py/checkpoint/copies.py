"""Shards in other folders than the model's own."""

from collections.abc import Sequence
from pathlib import Path

from colibri_py.checkpoint.files import unreadable
from colibri_py.errors import CheckpointError

_LENGTH_BYTES = 8  # a safetensors file opens with its header's length


def find_copies(shards: Sequence[Path], dirs: Sequence[Path]) -> list[tuple[Path, ...]]:
    """The distinct files with each shard's name, the one in the model's folder first.

    A shard that is nowhere keeps its path in the model's folder, to be reported as missing.
    """
    for folder in dirs:
        try:
            present = {path.name for path in folder.iterdir()}
        except OSError as error:
            raise unreadable(folder, error) from None
        if present.isdisjoint(shard.name for shard in shards):
            raise CheckpointError(f"{folder} holds no shard of this model")
    return [
        _distinct([shard, *(folder / shard.name for folder in dirs)]) or (shard,)
        for shard in shards
    ]


def check_copy(original: Path, copy: Path) -> None:
    """Refuse a copy of another size or header. The original's header must be sound."""
    size, copy_size = _size(original), _size(copy)
    if copy_size != size:
        raise CheckpointError(
            f"{copy} is not a copy of {original}: it has {copy_size:,} bytes, not {size:,}"
        )
    header_end = _LENGTH_BYTES + int.from_bytes(_opening(original, _LENGTH_BYTES), "little")
    if _opening(copy, header_end) != _opening(original, header_end):
        raise CheckpointError(f"{copy} is not a copy of {original}: their headers differ")


def _distinct(candidates: Sequence[Path]) -> tuple[Path, ...]:
    """Those that exist, without second names for one file."""
    files: dict[tuple[int, int], Path] = {}
    for path in candidates:
        try:
            status = path.stat()
        except OSError:
            continue
        files.setdefault((status.st_dev, status.st_ino), path)
    return tuple(files.values())


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from None


def _opening(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise unreadable(path, error) from None
