"""The drives that a model's shards lie on, and a reader that uses them all."""

from collections.abc import Iterable, Sequence

from colibri_py._native import Copy, File, Reader

_THREADS_PER_DRIVE = 4


def drive_of(file: File) -> int:
    """A number that the files of one drive share."""
    return file.device


def open_reader(shards: Iterable[Sequence[File]] = ()) -> Reader:
    """An unbuffered reader. Its counters number the drives in the order that they come up here.

    Args:
        shards: Each shard's copies, starting with the one that transfers name.
    """
    numbers: dict[int, int] = {}

    def placed(file: File) -> Copy:
        return Copy(file, numbers.setdefault(drive_of(file), len(numbers)))

    copies = [[placed(file) for file in files] for files in shards]
    return Reader(_THREADS_PER_DRIVE, unbuffered=True, shards=copies)
