"""The pages and recurrent states of all sequences, in one backend's memory."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from colibri_py import _native
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.slots import Slot
from colibri_py.runtime.state_layout import (
    PAGE_POSITIONS,
    SLOT_ALIGNMENT,
    PageKey,
    StateLayout,
    StateMemory,
    pages_for,
)
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor
from colibri_py.state.pool import Block, Bytes, Pool
from colibri_py.state.sequence import Sequence

_PAGE_SLAB_BYTES = 256 << 20  # one page that is still in use keeps its whole slab

Lengths = Mapping[Sequence, int]  # the tokens that each sequence needs state for


class StateStore:
    """It takes no memory by itself: its pools are grown by whoever keeps the budget.

    Attributes:
        pages: A pool for each window, since their pages differ in size.
    """

    def __init__(self, backend: Backend, layout: StateLayout) -> None:
        self.layout = layout
        sizes = layout.page_sizes.items()
        self.pages = {window: Pool(backend, size, _PAGE_SLAB_BYTES) for window, size in sizes}
        self.slots = Pool(backend, layout.slot_bytes, layout.slot_bytes)
        self.pools = [*self.pages.values(), self.slots]
        slabs = {window: pool.slabs for window, pool in self.pages.items()}
        self.memory = StateMemory(layout, slabs, self.slots.slabs, backend.tensor(1, 1))
        self._backend = backend

    @property
    def held_bytes(self) -> int:
        return sum(pool.held_bytes for pool in self.pools)

    def has_overflowed(self) -> bool:
        """Whether a number has been beyond the half range, in pages that are not float32."""
        return bool(np.isnan(self._backend.read(self.memory.overflow)).any())

    def forget_overflow(self) -> None:
        """After a pass whose rows will all be written again."""
        self._backend.write(self.memory.overflow, np.zeros((1, 1), np.float32))

    def wanted(self, lengths: Lengths, rows: int | None = None) -> Counter[Pool]:
        """The places that `provide` would take of each pool."""
        waiting = {
            page: self.pages[window]
            for sequence in lengths
            for (window, _), page in sequence.pages.items()
            if not page.place
        }
        wanted = Counter(waiting.values())
        for sequence, tokens in lengths.items():
            wanted.update(self.pages[window] for window, _ in self._new(sequence, tokens, rows))
            if self.layout.slot_bytes and not (sequence.slot and sequence.slot.place):
                wanted[self.slots] += 1
        return wanted

    def shortfall(self, lengths: Lengths, rows: int | None = None) -> Counter[Pool]:
        """Those of them that it would lack."""
        wanted = self.wanted(lengths, rows)
        return wanted - Counter({pool: len(pool.free_places()) for pool in wanted})

    def provide(self, lengths: Lengths, rows: int | None = None) -> None:
        """Give each sequence its pages and its slot, all in the backend's memory.

        With `rows`, a window gets pages for no more than so many tokens beyond those computed.
        """
        free = {pool: iter(pool.free_places()) for pool in self.pools}
        for sequence, tokens in lengths.items():
            new = self._new(sequence, tokens, rows)
            sequence.pages |= {key: Block(self.layout.page_sizes[key[0]]) for key in new}
            for (window, _), page in sequence.pages.items():
                if not page.place:
                    pool = self.pages[window]
                    self._place(page, pool, next(free[pool]))
            if self.layout.slot_bytes and not (sequence.slot and sequence.slot.place):
                slot, place = sequence.slot or Block(self.layout.slot_bytes), next(free[self.slots])
                if slot.parked is None:
                    self._clear(*place)
                self._place(slot, self.slots, place)
                sequence.slot = slot

    def read(self, block: Block, offset: int = 0, size: int | None = None) -> Bytes:
        size = block.size if size is None else size
        if block.place is None:
            assert block.parked is not None
            return block.parked[offset : offset + size]
        return self._backend.read_bytes(block.place.buffer, block.place.offset + offset, size)

    def write(self, block: Block, offset: int, content: Bytes) -> None:
        assert block.place
        self._backend.write_bytes(block.place.buffer, block.place.offset + offset, content)

    def parked_copy(self, block: Block) -> Block:
        return Block(block.size, parked=self.read(block))

    def park(self, block: Block) -> None:
        """Move it to the host's memory, and free its place."""
        block.parked = self.read(block)
        block.place = None

    def move_forward(self, blocks: list[Block], pool: Pool) -> None:
        """Into the pool's first free places."""
        for block, place in zip(blocks, pool.free_places(), strict=False):
            self._backend.write_bytes(*place, self.read(block))
            pool.give(place, block)

    def close(self) -> None:
        for pool in self.pools:
            pool.close()

    def _new(self, sequence: Sequence, tokens: int, rows: int | None) -> list[PageKey]:
        computed, new = sequence.computed, []
        for window in self.pages:
            end = min(tokens, computed + rows) if window and rows else tokens
            numbers = range(computed // PAGE_POSITIONS, pages_for(end))
            new += [(window, n) for n in numbers if (window, n) not in sequence.pages]
        return new

    def _place(self, block: Block, pool: Pool, place: Slot) -> None:
        assert block.size == pool.block_bytes
        if block.parked is not None:
            self._backend.write_bytes(*place, block.parked)
        pool.give(place, block)
        block.parked = None

    def _clear(self, buffer: _native.Buffer, offset: int) -> None:
        rows, cols = self.layout.slot_bytes // SLOT_ALIGNMENT, SLOT_ALIGNMENT // ELEMENT_BYTES
        recording = _native.Recording()
        recording.kv_clear(Tensor(buffer, offset, rows, cols, cols), 1, 0, rows)
        self._backend.compile(recording)()
