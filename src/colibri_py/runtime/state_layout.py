"""Where each layer's state lies: its caches in a page, and its recurrent state in a slot."""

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

_TYPE_OF_BITS = {32: PageType.FLOAT32, 16: PageType.HALF, 8: PageType.INT8}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_POSITIONS)


class PagePart(NamedTuple):
    """`[128, width]` numbers of one type, for one head."""

    width: int
    dtype: np.dtype[np.number]

    @property
    def size(self) -> int:
        return PAGE_POSITIONS * self.width * self.dtype.itemsize


class StateLayout:
    """A page holds 128 positions of every cache, head after head, with no gaps.

    Attributes:
        bits: Of a number in a page: 32, 16 or 8. A slot always holds float32.
        caches: The offset in bytes of each in a page, as `recurrents` has those in a slot.
    """

    def __init__(
        self, caches: Iterable[Cache], recurrents: Iterable[Recurrent], *, bits: int
    ) -> None:
        self.bits = bits
        self.caches: dict[Cache, int] = {}
        self.recurrents: dict[Recurrent, int] = {}
        self.page_bytes = self.slot_bytes = 0
        for cache in dict.fromkeys(caches):
            self.caches[cache] = self.page_bytes
            self.page_bytes += cache.heads * sum(part.size for part in self.parts_of(cache))
        for recurrent in dict.fromkeys(recurrents):
            self.recurrents[recurrent] = self.slot_bytes
            size = recurrent.rows * recurrent.cols * ELEMENT_BYTES
            self.slot_bytes += round_up(size, SLOT_ALIGNMENT)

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

    def bytes_for(self, tokens: int) -> int:
        """What a sequence of this length takes."""
        return self.slot_bytes + pages_for(tokens) * self.page_bytes


class StateMemory(NamedTuple):
    """What the pages and slots of all sequences lie in."""

    layout: StateLayout
    page_slabs: list[Buffer]
    slot_slabs: list[Buffer]
    overflow: Tensor  # [1, 1]: becomes NaN when a number is beyond the half range


class StateTables(NamedTuple):
    """One recording's way to the state of its spans."""

    memory: StateMemory
    page_addresses: Tensor  # [spans, 2 * pages]: uint64
    slot_addresses: Tensor  # [spans, 2]: uint64

    def pages(self, cache: Cache, stretch: Stretch) -> Pages:
        layout, slabs, _, _ = self.memory
        table = self.page_addresses.row_range(stretch.first_span, stretch.spans)
        offset = layout.caches[cache]
        return Pages(table, slabs, offset, cache.heads, cache.width, layout.type_of(cache))

    def slots(self, first_span: int, spans: int) -> Slots:
        return Slots(self.slot_addresses.row_range(first_span, spans), self.memory.slot_slabs)
