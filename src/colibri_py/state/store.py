"""The pages and recurrent states of all sequences, in one backend's memory."""

from collections.abc import Mapping

import numpy as np

from colibri_py import _native
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.slots import Slot
from colibri_py.runtime.state_layout import SLOT_ALIGNMENT, StateLayout, StateMemory, pages_for
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor
from colibri_py.state.pool import Block, Bytes, Pool
from colibri_py.state.sequence import Sequence

_PAGE_SLAB_BYTES = 256 << 20  # one page that is still in use keeps its whole slab

Lengths = Mapping[Sequence, int]  # the tokens that each sequence needs state for


class StateStore:
    """It takes no memory by itself: its pools are grown by whoever keeps the budget."""

    def __init__(self, backend: Backend, layout: StateLayout) -> None:
        self.layout = layout
        self.pages = Pool(backend, layout.page_bytes, _PAGE_SLAB_BYTES)
        self.slots = Pool(backend, layout.slot_bytes, layout.slot_bytes)
        self.memory = StateMemory(layout, self.pages.slabs, self.slots.slabs, backend.tensor(1, 1))
        self._backend = backend

    @property
    def held_bytes(self) -> int:
        return self.pages.held_bytes + self.slots.held_bytes

    def has_overflowed(self) -> bool:
        """Whether a number has been beyond the half range, in pages that are not float32."""
        return bool(np.isnan(self._backend.read(self.memory.overflow)).any())

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens) if self.layout.page_bytes else 0

    def shortfall(self, lengths: Lengths) -> tuple[int, int]:
        """The places that `provide` would lack, for pages and for slots."""
        waiting = {page for sequence in lengths for page in sequence.pages if not page.place}
        new = sum(max(0, self.pages_for(n) - len(each.pages)) for each, n in lengths.items())
        slots = sum(not (each.slot and each.slot.place) for each in lengths)
        return (
            max(0, len(waiting) + new - len(self.pages.free_places())),
            max(0, slots - len(self.slots.free_places())) if self.layout.slot_bytes else 0,
        )

    def provide(self, lengths: Lengths) -> None:
        """Give each sequence its pages and its slot, all in the backend's memory."""
        free_pages, free_slots = iter(self.pages.free_places()), iter(self.slots.free_places())
        for sequence, tokens in lengths.items():
            missing = self.pages_for(tokens) - len(sequence.pages)
            sequence.pages += [Block(self.layout.page_bytes) for _ in range(missing)]
            for page in sequence.pages:
                if not page.place:
                    self._place(page, self.pages, next(free_pages))
            if self.layout.slot_bytes and not (sequence.slot and sequence.slot.place):
                slot, place = sequence.slot or Block(self.layout.slot_bytes), next(free_slots)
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

    def close(self) -> None:
        self.pages.close()
        self.slots.close()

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
