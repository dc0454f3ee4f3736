"""Experts that stay on disk: the cache's decisions, carried out by the reader threads."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Reader
from colibri_py.experts.cache import ExpertCache
from colibri_py.experts.slots import allocate_slots, slabs_of
from colibri_py.experts.source import ExpertSource
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.graph import Experts
from colibri_py.runtime.tensor import Tensor

_READER_THREADS = 4


@dataclass(frozen=True)
class _Layer:
    """One layer's `ExpertSupply`."""

    streamer: "ExpertStreamer"
    index: int
    source: ExpertSource
    table: Tensor

    def request(self, ids: Tensor) -> None:
        self.streamer.request(self, ids)

    def deliver(self, compute: Step) -> None:
        self.streamer.deliver(self, compute)


class ExpertStreamer:
    """Serves one layer at a time from a cache of `slots` slots that all layers share."""

    def __init__(self, backend: Backend, slots: int, slot_bytes: int) -> None:
        self._backend = backend
        self._slots = allocate_slots(backend, slots, slot_bytes)
        self._addresses = [0] * slots  # of the expert within each slot
        self._cache = ExpertCache(slots)
        self._reader = Reader(_READER_THREADS, unbuffered=True)
        self._layers = 0
        self._hits = 0
        self._misses = 0
        # Where the current layer's experts stand. Those read or computed are pinned.
        self._layer = 0
        self._waiting: deque[int] = deque()  # for a slot
        self._reading: dict[int, int] = {}  # each one's slot
        self._computed: set[int] = set()  # or being computed, on a GPU
        self._by_use: list[int] = []  # all of them, the one used last at the end

    def add_layer(self, source: ExpertSource) -> Experts:
        table = self._backend.lasting_tensor(1, 2 * source.count)
        self._layers += 1
        supply = _Layer(self, self._layers, source, table)
        return Experts(source.layout, table, slabs_of(self._slots), supply)

    def counters(self) -> dict[str, int]:
        return {"expert_hits": self._hits, "expert_misses": self._misses, **self._reader.counters()}

    def request(self, layer: _Layer, ids: Tensor) -> None:
        routed = self._backend.read(ids, np.int32)  # waits for the earlier layer's kernels too
        self._release_computed()
        self._layer = layer.index
        self._by_use = _by_last_use(routed)
        hits = self._cache.claim(layer.index, self._by_use)
        self._waiting.extend(expert for expert in self._by_use if expert not in hits)
        self._hits += len(hits)
        self._misses += len(self._waiting)
        self._start_reads(layer)
        self._offer(layer, hits.items())

    def deliver(self, layer: _Layer, compute: Step) -> None:
        while self._waiting or self._reading:
            if self._waiting:  # the cache is too small for them all, so slots take turns
                self._backend.wait()
                self._release_computed()
                self._start_reads(layer)
            if landed := self._reader.collect():
                self._offer(layer, [(expert, self._reading.pop(expert)) for expert in landed])
                compute()

    def abandon(self) -> None:
        """Give up a layer that an error or Ctrl-C left half done."""
        self._reader.cancel()
        self._cache.drop_pinned()
        self._waiting.clear()
        self._reading.clear()
        self._computed.clear()

    def _start_reads(self, layer: _Layer) -> None:
        while self._waiting:
            slot = self._cache.reserve(layer.index, self._waiting[0])
            if slot is None:
                return
            expert = self._waiting.popleft()
            buffer, slot_offset = self._slots[slot]
            offset, transfers = layer.source.slot_transfers(expert, buffer, slot_offset)
            self._addresses[slot] = buffer.address + offset
            self._reading[expert] = slot
            self._reader.submit(expert, transfers)

    def _offer(self, layer: _Layer, ready: Iterable[tuple[int, int]]) -> None:
        """Make these experts, with their slots, the ones that the next MoE operation computes."""
        table = np.zeros(layer.source.count, np.uint64)
        for expert, slot in ready:
            table[expert] = self._addresses[slot]
            self._computed.add(expert)
        self._backend.write(layer.table, table)

    def _release_computed(self) -> None:
        self._cache.release(self._layer, filter(self._computed.__contains__, self._by_use))
        self._computed.clear()


def _by_last_use(routed: NDArray[np.int32]) -> list[int]:
    """The distinct experts of `[rows, top_k]`, ending with the last row's best.

    They are read and released in this order, so the cache keeps what the next token may want.
    """
    latest_first = routed[::-1].ravel().tolist()
    return list(reversed(dict.fromkeys(latest_first)))
