"""The work of filling a model's memory, gathered first and then done on all cores."""

from collections.abc import Callable, Iterable

from colibri_py._native import Reader, Transfer
from colibri_py.runtime.backend import Backend

Progress = Callable[[float], None]


class Loading:
    """Gathering is cheap and reads no weight, so every shape is checked before the long wait."""

    def __init__(self) -> None:
        self._reads: list[Iterable[Transfer]] = []
        self._writes: list[tuple[Callable[[Backend], None], int]] = []

    def read(self, transfers: Iterable[Transfer]) -> None:
        """`transfers` is not iterated before `run`."""
        self._reads.append(transfers)

    def write(self, step: Callable[[Backend], None], size: int = 0) -> None:
        """For what is small or computed. `size` is the bytes that it counts for in the progress."""
        self._writes.append((step, size))

    def run(self, backend: Backend, threads: int, progress: Progress | None) -> None:
        # Buffered, so that a model that fits in memory starts from the page cache next time.
        reader = Reader(threads, unbuffered=False)
        sizes: list[int] = []
        try:
            for transfers in self._reads:
                for transfer in transfers:
                    reader.submit(len(sizes), [transfer])
                    sizes.append(transfer.size)
            total = left = sum(sizes) + sum(size for _, size in self._writes)
            for step, size in self._writes:
                step(backend)
                left -= size
                if size and progress is not None:
                    progress(1 - left / total)
            while left:
                left -= sum(sizes[ticket] for ticket in reader.collect())
                if progress is not None:
                    progress(1 - left / total)
        finally:
            reader.cancel()
        backend.wait()

    def close(self) -> None:
        """The steps refer back to whatever gathered them, a cycle that would hold the memory."""
        self._reads.clear()
        self._writes.clear()


def progress_within(progress: Progress, start: float, share: float) -> Progress:
    """Reports the progress of a part as progress of the whole."""
    return lambda fraction: progress(min(1.0, start + share * fraction))


def split_progress(progress: Progress | None, share: float) -> tuple[Progress, Progress | None]:
    """For a first part that counts for `share` of the whole, and for the rest."""
    if progress is None:
        return lambda fraction: None, None
    return progress_within(progress, 0, share), progress_within(progress, share, 1 - share)
