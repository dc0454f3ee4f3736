"""Experts that all fit in memory. They are loaded once, and a step never returns to Python."""

import numpy as np

from colibri_py.checkpoint.loading import Loading
from colibri_py.experts.slots import allocate_slots, slabs_of
from colibri_py.experts.source import ExpertGroup
from colibri_py.runtime.backend import Memory, round_up
from colibri_py.runtime.graph import Experts

_CACHE_LINE = 64


def resident_size(source: ExpertGroup) -> int:
    return source.count * round_up(source.size, _CACHE_LINE)


def hold_experts(source: ExpertGroup, memory: Memory, loading: Loading) -> Experts:
    slots = allocate_slots(memory, source.count, round_up(source.size, _CACHE_LINE))
    table = memory.lasting_tensor(1, 2 * source.count)

    addresses = np.array([buffer.address + offset for buffer, offset in slots], np.uint64)
    source.fill(slots, loading)
    loading.write(lambda backend: backend.write(table, addresses))
    return Experts(source.layout, table, slabs_of(slots), supply=None)
