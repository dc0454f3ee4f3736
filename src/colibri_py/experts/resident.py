"""Experts that all fit in memory. They are loaded once, and a step never returns to Python."""

from collections.abc import Iterator

import numpy as np

from colibri_py._native import Transfer
from colibri_py.checkpoint.loading import Loading
from colibri_py.experts.slots import allocate_slots
from colibri_py.experts.source import ExpertSource
from colibri_py.runtime.backend import Memory, round_up
from colibri_py.runtime.graph import Experts

_CACHE_LINE = 64


def resident_size(source: ExpertSource) -> int:
    return source.count * round_up(source.size, _CACHE_LINE)


def hold_experts(source: ExpertSource, memory: Memory, loading: Loading) -> Experts:
    slots = allocate_slots(memory, source.count, round_up(source.size, _CACHE_LINE))
    table = memory.lasting_tensor(1, 2 * source.count)
    table.owner = slots  # the table holds only their addresses

    def transfers() -> Iterator[Transfer]:
        for expert in range(source.count):
            yield from source.transfers(expert, *slots[expert])

    addresses = np.array([buffer.address + offset for buffer, offset in slots], np.uint64)
    loading.read(transfers())
    loading.write(lambda backend: backend.write(table, addresses))
    return Experts(source.layout, table, supply=None)
