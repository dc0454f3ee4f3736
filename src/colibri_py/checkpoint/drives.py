"""The drives that a model's shards lie on, and a reader that uses them all."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from colibri_py._native import Copy, Reader
from colibri_py.checkpoint.files import unreadable

_THREADS_PER_DRIVE = 4


def drive_of(path: Path) -> int:
    """A number that the files of one drive share."""
    try:
        return path.stat().st_dev
    except OSError as error:
        raise unreadable(path, error) from None


def open_reader(shards: Iterable[Sequence[Path]] = ()) -> Reader:
    """An unbuffered reader. Its counters number the drives in the order that they come up here.

    Args:
        shards: Each shard's paths, starting with the one that transfers name.
    """
    numbers: dict[int, int] = {}

    def placed(path: Path) -> Copy:
        return Copy(path, numbers.setdefault(drive_of(path), len(numbers)))

    copies = [[placed(path) for path in paths] for paths in shards]
    return Reader(_THREADS_PER_DRIVE, unbuffered=True, shards=copies)
