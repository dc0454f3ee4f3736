"""Blocks of one size, such as pages. A block's place is free once nothing refers to the block."""

import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Buffer
from colibri_py.runtime.backend import Memory
from colibri_py.runtime.slots import Slot, allocate_slots

Bytes = NDArray[np.uint8]


@dataclass(eq=False)
class Block:
    """A page, or a sequence's recurrent state. With neither a place nor parked bytes, it is lost.

    Attributes:
        place: In the backend's memory.
        parked: Its content, while it waits in the host's memory. These bytes never change.
    """

    size: int
    place: Slot | None = None
    parked: Bytes | None = None

    @property
    def address(self) -> int:
        assert self.place
        return self.place.buffer.address + self.place.offset

    @property
    def is_lost(self) -> bool:
        return self.place is None and self.parked is None


class Pool:
    """It holds blocks only weakly, so no error or Ctrl-C can leave a place taken for good.

    Attributes:
        slabs: One list for good, so that whoever holds it sees every change.
    """

    def __init__(self, memory: Memory, block_bytes: int, slab_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.slabs: list[Buffer] = []
        self._memory = memory
        self._slab_bytes = slab_bytes
        self._users: dict[Slot, weakref.ref[Block] | None] = {}

    @property
    def places(self) -> int:
        return len(self._users)

    @property
    def held_bytes(self) -> int:
        return self.places * self.block_bytes

    def blocks(self) -> dict[Slot, Block]:
        """Those that have a place here."""
        users = ((place, user and user()) for place, user in self._users.items())
        return {place: block for place, block in users if block and block.place == place}

    def free_places(self) -> list[Slot]:
        """The oldest first, so that the later slabs are the ones to fall empty."""
        taken = self.blocks()
        return [place for place in self._users if place not in taken]

    def grow(self, count: int) -> None:
        places = allocate_slots(self._memory, count, self.block_bytes, self._slab_bytes)
        self.slabs += dict.fromkeys(place.buffer for place in places)
        self._users |= dict.fromkeys(places)

    def give(self, place: Slot, block: Block) -> None:
        self._users[place] = weakref.ref(block)
        block.place = place

    def empty_slabs(self, *, keeping: int) -> set[Buffer]:
        """Those that could be released, apart from the slabs of the first `keeping` places."""
        used = [*self.blocks(), *list(self._users)[:keeping]]
        return set(self.slabs).difference(place.buffer for place in used)

    def strays(self, *, keeping: int) -> list[Block]:
        """The blocks outside the slabs of the first `keeping` places."""
        kept = {place.buffer for place in list(self._users)[:keeping]}
        return [block for place, block in self.blocks().items() if place.buffer not in kept]

    def release(self, slabs: set[Buffer]) -> None:
        self._users = {p: user for p, user in self._users.items() if p.buffer not in slabs}
        self.slabs[:] = [slab for slab in self.slabs if slab not in slabs]

    def close(self) -> None:
        """The blocks that are not parked are lost, and keep no memory alive."""
        for block in self.blocks().values():
            block.place = None
        self.release(set(self.slabs))
