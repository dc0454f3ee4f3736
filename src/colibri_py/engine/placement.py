"""Puts each weight where the plan says, and keeps what moves weights while the model runs."""

import logging
from collections.abc import Callable
from contextlib import closing

from colibri_py._native import Matrix
from colibri_py.memory.plan import Plan
from colibri_py.runtime.backend import Backend, Memory, Step, cpu_backend
from colibri_py.runtime.bus import PinnedMemory
from colibri_py.runtime.handles import Weight
from colibri_py.runtime.moe_block import Elsewhere, Experts
from colibri_py.runtime.slots import CacheMemory
from colibri_py.runtime.stack import Stack, runs_of
from colibri_py.runtime.tensor import Tensor
from colibri_py.streaming.cache import ExpertCache
from colibri_py.streaming.card import Card
from colibri_py.streaming.resident import HostExperts, hold_experts
from colibri_py.streaming.streamer import COUNTERS, ExpertStreamer
from colibri_py.streaming.trunk import TrunkStreamer
from colibri_py.streaming.workplace import InPlace, Workplace
from colibri_py.weights.experts import StreamableGroup
from colibri_py.weights.finite import checking_on_arrival, require_finite
from colibri_py.weights.layouts import Held, lay_out
from colibri_py.weights.loading import Loading
from colibri_py.weights.manifest import Manifest, MatrixEntry
from colibri_py.weights.source import Source
from colibri_py.weights.trunk import Seat, load_trunk

_log = logging.getLogger(__name__)


class Placement:
    """Placing allocates at once, and leaves the reading to the `Loading` that it is given.

    Attributes:
        plan: That by which the weights are placed now.
        weights: Where each entry of the manifest is.
        layer_steps: What must run before each layer.
    """

    def __init__(
        self, manifest: Manifest, source: Source, backend: Backend, plan: Plan, threads: int
    ) -> None:
        self.plan = plan
        self.weights: dict[Weight, Matrix | Stack | Tensor | Experts | Elsewhere] = {}
        self.weights.update(manifest.elsewhere.items())
        self._owners = next((each.owners for each in manifest.elsewhere.values()), None)
        self.layer_steps: dict[int, Step] = {}
        self._manifest = manifest
        self._source = source
        self._layouts = lay_out(manifest, source, plan.bits)
        self.widest_block_row = self._layouts.widest_block_row
        self._backend = backend
        self._threads = threads
        self._workplace: Workplace = InPlace(backend)
        self._streamer: ExpertStreamer | None = None
        self._trunk: TrunkStreamer | None = None
        self._resizable: Card | ExpertStreamer | None = None  # has the backend's cache of experts

    @property
    def expert_bytes(self) -> int:
        """What the experts take of the backend's own memory."""
        if self._resizable:
            return len(self._resizable.memory.slots) * self.plan.slot_bytes
        return self.plan.expert_bytes if self.plan.cache_slots is None else 0

    def place(self, loading: Loading) -> None:
        self._place_trunk(loading)
        self._resizable = self._place_experts(loading)

    def limit_experts(self, size: int, before_moving: Callable[[], None]) -> None:
        """Have the experts take up to `size` bytes. Resident ones that exceed it start to stream.

        `before_moving` must drop the recordings, which hold on to the experts' memory.
        """
        plan, holder = self.plan, self._resizable
        if plan.cache_slots is None and size >= plan.expert_bytes:
            return
        count = max(1, min(size, plan.most_expert_bytes) // plan.slot_bytes)
        if holder is None:
            before_moving()
            _log.warning("the context needs the experts' memory, so they are streamed from now on")
            self.plan = plan.streaming_through(count)
            with closing(Loading()) as loading:
                holder = self._place_experts(loading)
                loading.run(self._backend, self._threads, None)
            self._resizable = holder
            return
        if (count + 1) * plan.slot_bytes <= plan.most_expert_bytes:
            count = holder.memory.in_whole_slabs(count)
        if not count == holder.cache.slots == len(holder.memory.slots):
            before_moving()
            self.abandon()
            self._backend.wait()
            holder.cache.resize(holder.memory.kept_by(count))
            holder.memory.resize(count)
            holder.cache.resize(count)

    def check_resident(self) -> None:
        """Once the trunk is loaded. A streamed layer is checked when it first arrives."""
        require_finite(self._backend, self._matrices(streamed=False), self._source.name)

    def share_with_cpu(self, allowed: bool) -> None:
        if isinstance(self._workplace, Card):
            self._workplace.shares_with_cpu = allowed
        if self._owners:
            self._owners.shares_with_cpu = allowed

    def keep_rows(self, rows: range) -> None:
        """These rows of the latest pass, a VERIFY, count as uses of their experts."""
        try:
            if self._streamer:
                self._streamer.keep_rows(rows)
            if isinstance(self._workplace, Card):
                self._workplace.keep_rows(rows)
        except BaseException:  # Ctrl-C. The engine takes a pass with logits to be whole.
            self.abandon()
            raise

    def abandon(self) -> None:
        """Give up a pass that an error or Ctrl-C left half done."""
        for mover in self._streamer, self._workplace, self._trunk, self._owners:
            if mover:
                mover.abandon()

    def forget(self) -> None:
        """Have everything that is streamed read again."""
        self.abandon()
        for holder in self._streamer, self._resizable:
            if holder:
                holder.cache = ExpertCache(len(holder.memory.slots))

    def counters(self) -> dict[str, int]:
        counters = dict.fromkeys((*COUNTERS, "disk_bytes"), 0) | self._workplace.counters()
        if supplier := self._streamer or self._owners:
            counters |= supplier.counters()
        if self._trunk:
            counters["disk_bytes"] += self._trunk.disk_bytes()
        return counters

    def _place_trunk(self, loading: Loading) -> None:
        backend, source, plan = self._backend, self._source, self.plan
        if plan.streamed_layers:
            layers = plan.streamed_layer_bytes
            self._trunk = TrunkStreamer(
                backend, source.open_reader(), layers, plan.trunk_buffers, plan.host.layers
            )

        def place(held: Held) -> Seat:
            if self._trunk and held.streams_with in plan.streamed_layer_bytes:
                return self._trunk.place(held.streams_with, held.size, loading)
            return Seat(*backend.lasting(held.size), loading)

        matrices = self._layouts.matrices
        self.weights |= load_trunk(self._manifest, matrices, source, backend, loading, place)
        if self._trunk:
            steps, streamed = self._trunk.layer_steps(), self._matrices(streamed=True)
            self.layer_steps = checking_on_arrival(steps, backend, streamed, source.name)

    def _place_experts(self, loading: Loading) -> Card | ExpertStreamer | None:
        backend, groups, plan = self._backend, self._layouts.experts, self.plan
        for entry in groups:
            self.weights.pop(entry, None)
        self._workplace, self._streamer = InPlace(backend), None

        card = host_experts = None
        cache_memory: Memory = backend
        cache_slots = plan.cache_slots
        if plan.cache_slots is not None and plan.host.holds_experts:
            cpu = cpu_backend(exact=backend.exact, threads=self._threads)
            on_card = CacheMemory(backend, plan.cache_slots, plan.slot_bytes)
            self._workplace = card = Card(backend, cpu, on_card)
            cache_memory, cache_slots = PinnedMemory(backend), plan.host.cache_slots
            if cache_slots is None:
                host_experts = HostExperts(backend, card)
        if cache_slots is not None:
            memory = CacheMemory(cache_memory, cache_slots, plan.slot_bytes)
            reader = self._source.open_reader()
            self._streamer = ExpertStreamer(backend, reader, memory, self._workplace)

        for entry, group in groups.items():
            if host_experts:
                self.weights[entry] = host_experts.add_layer(group, loading)
            elif self._streamer and isinstance(group, StreamableGroup):
                group.check()  # those that are held are looked up in loading
                self.weights[entry] = self._streamer.add_layer(group)
            else:
                self.weights[entry] = hold_experts(group, backend, loading)
        return card or self._streamer

    def _matrices(self, *, streamed: bool) -> dict[MatrixEntry, Matrix | Stack]:
        """Those that were read, and not computed from floats that are checked themselves."""
        trunk = self._trunk
        return {
            entry: matrix
            for entry, held in self._layouts.matrices.items()
            if held.stored and isinstance(matrix := self.weights[entry], Matrix | Stack)
            if streamed == (trunk is not None and trunk.owns(runs_of(matrix)[0].buffer))
        }
