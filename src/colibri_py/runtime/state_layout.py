"""Where each layer's state lies: its caches in a page, and its recurrent state in a slot."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from colibri_py._native import Buffer, Pages, Slots
from colibri_py.runtime.backend import round_up
from colibri_py.runtime.handles import Cache, Recurrent
from colibri_py.runtime.shape import Stretch
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor

PAGE_POSITIONS = 128  # one block of the canonical softmax, so that paging changes no bit
SLOT_ALIGNMENT = 256


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_POSITIONS)


class StateLayout:
    """A page holds 128 positions of every cache, each as `[heads, 128, width]`, with no gaps.

    Attributes:
        half: Pages hold half floats. A slot always holds float32.
        caches: The offset in bytes of each in a page, as `recurrents` has those in a slot.
    """

    def __init__(
        self, caches: Iterable[Cache], recurrents: Iterable[Recurrent], *, half: bool
    ) -> None:
        self.half = half
        self.number_bytes = 2 if half else ELEMENT_BYTES
        self.caches: dict[Cache, int] = {}
        self.recurrents: dict[Recurrent, int] = {}
        self.page_bytes = self.slot_bytes = 0
        for cache in dict.fromkeys(caches):
            self.caches[cache] = self.page_bytes
            self.page_bytes += cache.heads * PAGE_POSITIONS * cache.width * self.number_bytes
        for recurrent in dict.fromkeys(recurrents):
            self.recurrents[recurrent] = self.slot_bytes
            size = recurrent.rows * recurrent.cols * ELEMENT_BYTES
            self.slot_bytes += round_up(size, SLOT_ALIGNMENT)

    def widened(self) -> Self:
        return type(self)(self.caches, self.recurrents, half=False)

    def bytes_for(self, tokens: int) -> int:
        """What a sequence of this length takes."""
        return self.slot_bytes + pages_for(tokens) * self.page_bytes


class StateMemory(NamedTuple):
    """What the pages and slots of all sequences lie in."""

    layout: StateLayout
    page_slabs: list[Buffer]
    slot_slabs: list[Buffer]
    overflow: Tensor  # [1, 1]: becomes NaN when a number is too large for a half page


class StateTables(NamedTuple):
    """One recording's way to the state of its spans."""

    memory: StateMemory
    page_addresses: Tensor  # [spans, 2 * pages]: uint64
    slot_addresses: Tensor  # [spans, 2]: uint64

    def pages(self, cache: Cache, stretch: Stretch) -> Pages:
        layout, slabs, _, _ = self.memory
        table = self.page_addresses.row_range(stretch.first_span, stretch.spans)
        return Pages(table, slabs, layout.caches[cache], cache.heads, cache.width, layout.half)

    def slots(self, first_span: int, spans: int) -> Slots:
        return Slots(self.slot_addresses.row_range(first_span, spans), self.memory.slot_slabs)
