"""The way from the host's memory to a discrete card."""

from time import perf_counter

from colibri_py._native import Buffer
from colibri_py.runtime.backend import Backend, Memory

_TRIALS = 3


class PinnedMemory(Memory):
    """The host's memory, in a form that a card can copy from while it computes."""

    def __init__(self, card: Backend) -> None:
        super().__init__()
        self.largest_buffer = card.largest_buffer
        self._card = card

    def _allocate(self, size: int) -> Buffer:
        return self._card.pinned_buffer(size)


def upload_seconds(card: Backend, target: Buffer, size: int) -> float:
    """The least that a copy of `size` bytes took. It zeroes the start of `target`."""
    source, uploader = card.pinned_buffer(size), card.uploader()
    durations = []
    for _ in range(_TRIALS):
        started = perf_counter()
        uploader.start(source, 0, target, 0, size)
        uploader.join()
        card.wait()
        durations.append(perf_counter() - started)
    return min(durations)
