"""Experts that all fit in memory, and are loaded once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from colibri_py.runtime.backend import Backend, Memory, round_up
from colibri_py.runtime.bus import PinnedMemory
from colibri_py.runtime.moe_block import EarlyRouter, Experts, LateExperts
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.slots import Slot, allocate_slots, slabs_of
from colibri_py.runtime.tensor import Tensor
from colibri_py.streaming.cache import Use
from colibri_py.streaming.card import Card
from colibri_py.streaming.lots import Routed
from colibri_py.streaming.workplace import write_table
from colibri_py.weights.experts import ExpertGroup
from colibri_py.weights.loading import Loading

_CACHE_LINE = 64


def resident_size(source: ExpertGroup) -> int:
    return source.count * round_up(source.size, _CACHE_LINE)


def hold_experts(source: ExpertGroup, memory: Memory, loading: Loading) -> Experts:
    """In the backend's own memory, so that a step never returns to Python."""
    slots = _filled_slots(source, memory, loading)
    table = memory.lasting_tensor(1, 2 * source.count)
    loading.write(lambda backend: write_table(backend, table, dict(enumerate(slots))))
    return Experts(source.layout, table, slabs_of(slots), supply=None)


class HostExperts:
    """In the host's memory, behind a card that is too small for them."""

    def __init__(self, backend: Backend, card: Card) -> None:
        self._backend = backend
        self._card = card
        self._layers: list[list[Slot]] = []

    def add_layer(self, source: ExpertGroup, loading: Loading) -> Experts:
        slots = _filled_slots(source, PinnedMemory(self._backend), loading)
        supply = _HostSupply(self._backend, self._card, len(self._layers), self._layers)
        self._layers.append(slots)
        return self._card.add_layer(source, slabs_of(slots), supply)


@dataclass(frozen=True)
class _HostSupply:
    """One layer's `ExpertSupply`."""

    backend: Backend
    card: Card
    layer: int
    layers: Sequence[Sequence[Slot]]  # where the experts of each are

    def request(self, ids: Tensor, phase: Phase, early_router: EarlyRouter | None) -> None:
        routed, slots = Routed(self.backend.read(ids, np.int32)), self.layers[self.layer]
        places = {expert: slots[expert] for expert in routed.experts}
        self.card.begin(self.layer, Use.in_phase(phase), routed, places)

    def deliver(self, late: LateExperts) -> None:
        self.card.compute({}, late)
        if self.layer + 1 < len(self.layers):
            self.card.look_ahead(self.layer + 1, self.layers[self.layer + 1])


def _filled_slots(source: ExpertGroup, memory: Memory, loading: Loading) -> list[Slot]:
    slots = allocate_slots(memory, source.count, round_up(source.size, _CACHE_LINE))
    source.fill(slots, loading)
    return slots
