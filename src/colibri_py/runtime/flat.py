"""One sequence's state in plain tensors, in the form that the operations take."""

import numpy as np
from numpy.typing import ArrayLike

from colibri_py._native import Pages, PageType, Slots
from colibri_py.runtime.backend import Backend, Memory
from colibri_py.runtime.state_layout import PAGE_POSITIONS
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor


def address_table(memory: Memory, addresses: ArrayLike) -> Tensor:
    """`[rows, n]` addresses, as `[rows, 2 * n]`."""
    values = np.asarray(addresses, np.uint64)
    table = memory.tensor(len(values), 2 * values.shape[1])
    if isinstance(memory, Backend):
        memory.write(table, values)
    return table


def flat_pages(memory: Memory, cache: Tensor, heads: int) -> Pages:
    """The pages of a float32 cache `[heads * capacity, entry]`. The last may be cut short."""
    capacity = cache.rows // heads
    firsts = np.arange(0, capacity, PAGE_POSITIONS)
    table = address_table(memory, [cache.buffer.address + firsts * cache.cols * ELEMENT_BYTES])
    return Pages(table, [cache.buffer], cache.offset, heads, cache.cols, PageType.FLOAT32, capacity)


def flat_slot(memory: Memory, *states: Tensor) -> tuple[Slots, list[int]]:
    """A slot that reaches all the tensors, and the offset of each from it."""
    first = min(state.buffer.address for state in states)
    slots = Slots(address_table(memory, [[first]]), [state.buffer for state in states])
    return slots, [state.buffer.address + state.offset - first for state in states]
