"""Shards in other folders than the model's own."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from colibri_py._native import File
from colibri_py.errors import CheckpointError
from colibri_py.files import unreadable
from colibri_py.weights.checksums import PIECE_BYTES, Scan, run_scans
from colibri_py.weights.share import MARKER_FILE
from colibri_py.weights.sources.open_files import read_bytes
from colibri_py.weights.sources.safetensors import header_bytes

_COMPARING_THREADS = 8  # each waits for one drive at a time

Pair = tuple[File, File]  # a shard, and a copy of it


def find_copies(shards: Sequence[Path], dirs: Sequence[Path]) -> list[tuple[Path, ...]]:
    """The distinct files with each shard's name, the one in the model's folder first.

    A shard that is nowhere keeps its path in the model's folder, to be reported as missing.
    """
    for folder in dirs:
        try:
            present = {path.name for path in folder.iterdir()}
        except OSError as error:
            raise unreadable(folder, error) from None
        if MARKER_FILE in present:
            raise CheckpointError(f"{folder} holds only a share, whose shards are no copies")
        if present.isdisjoint(shard.name for shard in shards):
            raise CheckpointError(f"{folder} holds no shard of this model")
    return [
        _distinct([shard, *(folder / shard.name for folder in dirs)]) or (shard,)
        for shard in shards
    ]


def check_copy(original: File, copy: File, header_size: int | None = None) -> None:
    """Refuse a copy of another size or header. With no size, that is a sound safetensors one."""
    if copy.size != original.size:
        raise _not_a_copy(original, copy, f"it has {copy.size:,} bytes, not {original.size:,}")
    header = (
        read_bytes(original, 0, header_size).tobytes() if header_size else header_bytes(original)
    )
    if read_bytes(copy, 0, len(header)).tobytes() != header:
        raise _not_a_copy(original, copy, "their headers differ")
    if original.checksum_seed is not None:
        copy.expect_checksums(original.checked_bytes, original.checksum_seed)


def compare_copies(
    pairs: Sequence[Pair],
    progress: Callable[[float], None],
    found_equal: Callable[[Pair], None] = lambda pair: None,
) -> list[str]:
    """Read both files of each pair, and return a line for each pair that differs."""

    def compare(original: File, copy: File) -> Iterator[int]:
        end = original.checked_bytes or original.size
        for start in range(0, end, PIECE_BYTES):
            size = min(PIECE_BYTES, end - start)
            try:
                unequal = read_bytes(original, start, size) != read_bytes(copy, start, size)
            except CheckpointError as error:
                raise _not_a_copy(original, copy, str(error)) from None
            if unequal.any():
                raise _not_a_copy(
                    original, copy, f"byte {start + int(np.argmax(unequal)):,} differs"
                )
            yield size
        found_equal((original, copy))

    scans = [Scan(pair[0].size, partial(compare, *pair)) for pair in pairs]
    return run_scans(scans, _COMPARING_THREADS, progress)


def _not_a_copy(original: File, copy: File, cause: str) -> CheckpointError:
    return CheckpointError(f"{copy.path} is not a copy of {original.path}: {cause}")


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
