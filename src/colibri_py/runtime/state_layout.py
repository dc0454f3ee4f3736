"""Where each layer's state lies: its caches in pages, and its recurrent state in a slot."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from colibri_py._native import Buffer, Pages, PageType, Slots
from colibri_py.runtime.backend import round_up
from colibri_py.runtime.handles import Cache, Recurrent
from colibri_py.runtime.shape import Stretch
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor

PAGE_POSITIONS = 128  # one block of the canonical softmax, so that paging changes no bit
PAGE_GROUP = 32  # numbers of an 8-bit entry that share a scale
SLOT_ALIGNMENT = 256
# A window can go back this many tokens. A chat's next turn often lacks the last few of a prompt.
WINDOW_SLACK = 32

Window = int | None  # as a cache has it
PageKey = tuple[Window, int]  # the window of a page's caches, and its position over 128

_TYPE_OF_BITS = {32: PageType.FLOAT32, 16: PageType.HALF, 8: PageType.INT8}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_POSITIONS)


def kept_pages(window: Window, computed: int, end: int) -> range:
    """The pages that a sequence keeps, on its way from `computed` tokens to `end`."""
    first = max(0, computed - WINDOW_SLACK - (window - 1)) // PAGE_POSITIONS if window else 0
    return range(first, pages_for(end))


def most_pages(window: Window, tokens: int, rows: int = 1) -> int:
    """That a sequence of up to `tokens` ever has, in passes of up to `rows`."""
    if window is None:
        return pages_for(tokens)
    positions = WINDOW_SLACK + (window - 1) + rows
    return min(pages_for(tokens), 1 + pages_for(positions - 1))  # wherever the first one lies


def earliest_start(pages: Iterable[PageKey]) -> int:
    """The fewest tokens that a sequence with these pages can go back to."""
    firsts: dict[int, int] = {}
    for window, number in pages:
        if window:
            firsts[window] = min(number, firsts.get(window, number))
    return max((n * PAGE_POSITIONS + window - 1 for window, n in firsts.items() if n), default=0)


class PagePart(NamedTuple):
    """`[128, width]` numbers of one type, for one head."""

    width: int
    dtype: np.dtype[np.number]

    @property
    def size(self) -> int:
        return PAGE_POSITIONS * self.width * self.dtype.itemsize


class StateLayout:
    """A page holds 128 positions of every cache with one window, head after head, with no gaps.

    Attributes:
        bits: Of a number in a page: 32, 16 or 8. A slot always holds float32.
        caches: The offset in bytes of each in its page, as `recurrents` has those in a slot.
        page_sizes: The bytes of a page, for each window that a cache has.
    """

    def __init__(
        self, caches: Iterable[Cache], recurrents: Iterable[Recurrent], *, bits: int
    ) -> None:
        self.bits = bits
        self.caches: dict[Cache, int] = {}
        self.recurrents: dict[Recurrent, int] = {}
        self.page_sizes: dict[Window, int] = {}
        self.slot_bytes = 0
        for cache in dict.fromkeys(caches):
            self.caches[cache] = offset = self.page_sizes.get(cache.window, 0)
            size = cache.heads * sum(part.size for part in self.parts_of(cache))
            self.page_sizes[cache.window] = offset + size
        for recurrent in dict.fromkeys(recurrents):
            self.recurrents[recurrent] = self.slot_bytes
            size = recurrent.rows * recurrent.cols * ELEMENT_BYTES
            self.slot_bytes += round_up(size, SLOT_ALIGNMENT)

    @property
    def page_bytes(self) -> int:
        """Of 128 positions of every cache."""
        return sum(self.page_sizes.values())

    @property
    def windows(self) -> list[int]:
        return [window for window in self.page_sizes if window]

    def type_of(self, cache: Cache) -> PageType:
        return _TYPE_OF_BITS[max(self.bits, cache.least_bits)]

    def parts_of(self, cache: Cache) -> list[PagePart]:
        """What one head has in a page: its numbers, or its codes and then their scales."""
        page_type = self.type_of(cache)
        if page_type is PageType.INT8:
            groups = -(-cache.width // PAGE_GROUP)
            return [PagePart(cache.width, np.dtype("i1")), PagePart(groups, np.dtype("<f2"))]
        return [PagePart(cache.width, np.dtype("<f2" if page_type is PageType.HALF else "<f4"))]

    def widened(self) -> Self:
        return type(self)(self.caches, self.recurrents, bits=32)

    def bytes_for(self, tokens: int, rows: int = 1) -> int:
        """The most that a sequence of up to this length takes, in passes of up to `rows`."""
        sizes = self.page_sizes.items()
        return self.slot_bytes + sum(size * most_pages(w, tokens, rows) for w, size in sizes)


class StateMemory(NamedTuple):
    """What the pages and slots of all sequences lie in."""

    layout: StateLayout
    page_slabs: dict[Window, list[Buffer]]
    slot_slabs: list[Buffer]
    overflow: Tensor  # [1, 1]: becomes NaN when a number is beyond the half range


class StateTables(NamedTuple):
    """One recording's way to the state of its spans."""

    memory: StateMemory
    page_addresses: dict[Window, Tensor]  # [spans, 2 * pages]: uint64, and 0 for a freed page
    slot_addresses: Tensor  # [spans, 2]: uint64

    def pages(self, cache: Cache, stretch: Stretch) -> Pages:
        layout, slabs = self.memory.layout, self.memory.page_slabs[cache.window]
        table = self.page_addresses[cache.window].row_range(stretch.first_span, stretch.spans)
        offset = layout.caches[cache]
        return Pages(table, slabs, offset, cache.heads, cache.width, layout.type_of(cache))

    def slots(self, first_span: int, spans: int) -> Slots:
        return Slots(self.slot_addresses.row_range(first_span, spans), self.memory.slot_slabs)
