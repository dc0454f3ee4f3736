"""Memory for many experts."""

from collections.abc import Sequence
from typing import NamedTuple

from colibri_py._native import Buffer
from colibri_py.runtime.backend import Memory

_SLAB_BYTES = 1 << 30


class Slot(NamedTuple):
    buffer: Buffer
    offset: int


def allocate_slots(memory: Memory, count: int, size: int) -> list[Slot]:
    """Slots of equal size, in slabs: a GPU limits both the size and the number of buffers."""
    per_slab = max(1, min(_SLAB_BYTES, memory.largest_buffer) // size)
    slots: list[Slot] = []
    while len(slots) < count:
        in_slab = min(per_slab, count - len(slots))
        slab = memory.buffer(in_slab * size)
        slots += [Slot(slab, index * size) for index in range(in_slab)]
    return slots


def slabs_of(slots: Sequence[Slot]) -> list[Buffer]:
    return [slot.buffer for slot in slots if slot.offset == 0]
