"""Puts each weight where the plan says, and keeps what moves weights while the model runs."""

from colibri_py._native import Buffer
from colibri_py.memory.plan import Plan
from colibri_py.runtime.backend import Backend, Memory, Step, cpu_backend
from colibri_py.runtime.bus import PinnedMemory
from colibri_py.runtime.moe_block import Experts
from colibri_py.runtime.slots import allocate_slots
from colibri_py.streaming.card import Card
from colibri_py.streaming.resident import HostExperts, hold_experts
from colibri_py.streaming.streamer import COUNTERS, ExpertStreamer
from colibri_py.streaming.trunk import TrunkStreamer
from colibri_py.streaming.workplace import InPlace, Workplace
from colibri_py.weights.builder import Room
from colibri_py.weights.experts import ExpertGroup, ExpertSource, StreamableGroup
from colibri_py.weights.loading import Loading
from colibri_py.weights.store import WeightStore


class Placement:
    def __init__(
        self, store: WeightStore, backend: Backend, plan: Plan, threads: int, loading: Loading
    ) -> None:
        self._backend = backend
        self._loading = loading
        self._workplace: Workplace = InPlace(backend)
        self._streamer: ExpertStreamer | None = None
        self._host_experts: HostExperts | None = None
        self._trunk: TrunkStreamer | None = None

        cache_memory: Memory = backend
        cache_slots = plan.cache_slots
        if plan.cache_slots is not None and plan.host.holds_experts:
            cpu = cpu_backend(exact=backend.exact, threads=threads)
            self._workplace = Card(backend, cpu, plan.cache_slots, plan.slot_bytes)
            cache_memory, cache_slots = PinnedMemory(backend), plan.host.cache_slots
            if cache_slots is None:
                self._host_experts = HostExperts(backend, self._workplace)
        if cache_slots is not None:
            slots = allocate_slots(cache_memory, cache_slots, plan.slot_bytes)
            self._streamer = ExpertStreamer(backend, store.open_reader(), slots, self._workplace)
        if plan.streamed_layers:
            layers = plan.streamed_layer_bytes
            self._trunk = TrunkStreamer(
                backend, store.open_reader(), layers, plan.trunk_buffers, plan.host.layers
            )

    def place_experts(self, group: ExpertGroup) -> Experts:
        if self._host_experts:
            return self._host_experts.add_layer(group, self._loading)
        if self._streamer and isinstance(group, StreamableGroup):
            if isinstance(group, ExpertSource):  # those that are held are looked up in loading
                group.check()
            return self._streamer.add_layer(group)
        return hold_experts(group, self._backend, self._loading)

    def place_in_layer(self, layer: int, size: int) -> Room:
        if self._trunk and layer in self._trunk:
            return self._trunk.place(layer, size, self._loading)
        return Room(*self._backend.lasting(size), self._loading)

    def is_streamed(self, buffer: Buffer) -> bool:
        return self._trunk is not None and self._trunk.owns(buffer)

    def layer_steps(self) -> dict[int, Step]:
        return self._trunk.layer_steps() if self._trunk else {}

    def set_repeatable(self, repeatable: bool) -> None:
        if isinstance(self._workplace, Card):
            self._workplace.shares_with_cpu = self._backend.exact or not repeatable

    def abandon(self) -> None:
        """Give up a pass that an error or Ctrl-C left half done."""
        for mover in self._streamer, self._workplace, self._trunk:
            if mover:
                mover.abandon()

    def forget(self) -> None:
        """Have everything that is streamed read again."""
        self.abandon()
        for mover in self._streamer, self._workplace:
            if mover:
                mover.forget()

    def counters(self) -> dict[str, int]:
        counters = dict.fromkeys((*COUNTERS, "disk_bytes"), 0) | self._workplace.counters()
        if self._streamer:
            counters |= self._streamer.counters()
        if self._trunk:
            counters["disk_bytes"] += self._trunk.disk_bytes()
        return counters
