"""Memory for many things of one size, such as experts or pages."""

from collections.abc import Iterable
from typing import NamedTuple

from colibri_py._native import Buffer
from colibri_py.runtime.backend import Memory

_SLAB_BYTES = 1 << 30
_FEWEST_SLABS = 32  # of a cache, which so shrinks in steps of 3% at most


class Slot(NamedTuple):
    buffer: Buffer
    offset: int


def allocate_slots(
    memory: Memory, count: int, size: int, slab_bytes: int = _SLAB_BYTES
) -> list[Slot]:
    """Slots of equal size, in slabs: a GPU limits both the size and the number of buffers."""
    per_slab = _slots_per_slab(memory, size, slab_bytes)
    slots: list[Slot] = []
    while len(slots) < count:
        in_slab = min(per_slab, count - len(slots))
        slab = memory.buffer(in_slab * size)
        slots += [Slot(slab, index * size) for index in range(in_slab)]
    return slots


def slabs_of(slots: Iterable[Slot]) -> list[Buffer]:
    return [slot.buffer for slot in slots if slot.offset == 0]


class CacheMemory:
    """The slots of a cache that can give memory up and take it back, a slab at a time.

    Attributes:
        slabs: Like `slots`, one list for good, so that whoever holds it sees every change.
    """

    def __init__(self, memory: Memory, count: int, size: int) -> None:
        self.slots: list[Slot] = []
        self.slabs: list[Buffer] = []
        self.slot_bytes = size
        self._memory = memory
        self._slab_bytes = min(_SLAB_BYTES, count * size // _FEWEST_SLABS)
        self._per_slab = _slots_per_slab(memory, size, self._slab_bytes)
        self.resize(count)

    def in_whole_slabs(self, count: int) -> int:
        """Rounded down, since a slab that changes its size loses what it held."""
        return count - count % self._per_slab or count

    def kept_by(self, count: int) -> int:
        """How many of the first slots `resize(count)` leaves as they are."""
        return min(count, len(self.slots)) // self._per_slab * self._per_slab

    def resize(self, count: int) -> None:
        del self.slots[self.kept_by(count) :]
        self.slabs[:] = slabs_of(self.slots)
        missing = count - len(self.slots)
        self.slots += allocate_slots(self._memory, missing, self.slot_bytes, self._slab_bytes)
        self.slabs[:] = slabs_of(self.slots)


def _slots_per_slab(memory: Memory, size: int, slab_bytes: int) -> int:
    return max(1, min(slab_bytes, memory.largest_buffer) // size)
