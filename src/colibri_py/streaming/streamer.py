"""Experts that stay on disk: the cache's decisions, carried out by the reader threads."""

from collections import defaultdict, deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from colibri_py._native import Reader
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.moe_block import EarlyRouter, Experts, LateExperts
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.slots import CacheMemory, Slot
from colibri_py.runtime.tensor import Tensor
from colibri_py.streaming.cache import ExpertCache, Use
from colibri_py.streaming.lots import Places, Routed
from colibri_py.streaming.prefetch import PrefetchPolicy
from colibri_py.streaming.workplace import Workplace
from colibri_py.weights.experts import StreamableGroup

COUNTERS = ("expert_hits", "expert_misses", "prefetches", "prefetch_hits")


@dataclass(frozen=True)
class _Supply:
    """One layer's `ExpertSupply`."""

    streamer: "ExpertStreamer"
    layer: int

    def request(self, ids: Tensor, phase: Phase, early_router: EarlyRouter | None) -> None:
        self.streamer.request(self.layer, ids, phase, early_router)

    def deliver(self, late: LateExperts) -> None:
        self.streamer.deliver(late)


@dataclass
class _Turn:
    """Where one layer's experts stand. All that have a slot are pinned."""

    layer: int = 0
    use: Use = Use.DECODE
    order: dict[int, int] = field(default_factory=dict)  # each one's place by last use
    waiting: deque[int] = field(default_factory=deque)  # for a slot
    awaited: set[int] = field(default_factory=set)  # the slots being read into
    landed: deque[tuple[int, int]] = field(default_factory=deque)  # each expert with its slot
    computed: list[int] = field(default_factory=list)  # or being computed, on a GPU
    # Guesses at the next layer's missing experts:
    prefetch: PrefetchPolicy = field(default_factory=PrefetchPolicy)
    guesses: dict[int, int] | None = None  # all of them, by rank
    guesses_waiting: deque[int] = field(default_factory=deque)  # worth reading, but without a slot
    guess_slots: dict[int, int] = field(default_factory=dict)  # by expert, read or being read


class ExpertStreamer:
    """Serves one layer at a time from a cache whose slots all layers share.

    Layers must be added in the order in which they run. A read's ticket is its slot.
    """

    def __init__(
        self, backend: Backend, reader: Reader, memory: CacheMemory, workplace: Workplace
    ) -> None:
        self._backend = backend
        self._workplace = workplace
        self._reader = reader
        self.memory = memory
        self.cache = ExpertCache(len(memory.slots))
        self._offsets: dict[int, int] = {}  # by slot: where in its slab the expert starts
        # The ranks of all rows are merged, so what a rank is worth depends on how many there are.
        self._prefetch: defaultdict[int, PrefetchPolicy] = defaultdict(PrefetchPolicy)
        self._sources: list[StreamableGroup] = []
        self._counts = dict.fromkeys(COUNTERS, 0)
        self._reading: dict[int, tuple[int, int]] = {}  # by slot: the layer and the expert
        self._turn = _Turn()

    def add_layer(self, source: StreamableGroup) -> Experts:
        supply = _Supply(self, len(self._sources))
        self._sources.append(source)
        return self._workplace.add_layer(source, self.memory.slabs, supply)

    def counters(self) -> dict[str, int]:
        """A right guess was read from disk all the same, so it is among the misses too."""
        return {**self._counts, **self._reader.counters()}

    def request(
        self, layer: int, ids: Tensor, phase: Phase, early_router: EarlyRouter | None
    ) -> None:
        prefetch = self._prefetch[ids.rows.bit_length()]
        if early_router and prefetch.should_guess():
            early_router.run()  # before the wait, so that a GPU needs no second one
        else:
            early_router = None
        routed = Routed(self._backend.read(ids, np.int32))  # waits for the earlier kernels too
        order = {expert: place for place, expert in enumerate(routed.experts)}
        self._release_computed()
        # A cluster's worker is called only for the layers in which its experts were chosen.
        prefetched = self._settle_guesses(order if layer == self._turn.layer + 1 else ())

        turn = self._turn = _Turn(layer, Use.in_phase(phase), order, prefetch=prefetch)
        self.cache.begin(layer, turn.use, routed)
        found = self.cache.claim(layer, order, turn.use)
        ready = {expert: slot for expert, slot in found.items() if slot not in self._reading}
        for expert in found.keys() - ready.keys():
            self._reader.promote(found[expert])
            turn.awaited.add(found[expert])
        turn.waiting.extend(expert for expert in order if expert not in found)
        hits = len(ready.keys() - prefetched)
        self._counts["expert_hits"] += hits
        self._counts["expert_misses"] += len(order) - hits

        if early_router:
            self._plan_guesses(early_router.guesses(self._backend))
        self._start_reads()
        self._workplace.begin(layer, turn.use, routed, self._hand_over(ready))

    def deliver(self, late: LateExperts) -> None:
        turn = self._turn
        self._workplace.compute({}, late)
        self._recycle()
        while turn.waiting or turn.awaited or turn.landed:
            self._collect(wait=not turn.landed)
            self._start_reads()
            if turn.landed:
                self._workplace.compute(self._hand_over(self._next_batch()), late)
            self._recycle()

    def keep_rows(self, rows: range) -> None:
        """After a VERIFY pass, whose results the backend has given."""
        self._release_computed()
        self.cache.keep_rows(rows)

    def abandon(self) -> None:
        """Give up a layer that an error or Ctrl-C left half done."""
        self._reader.cancel()
        self.cache.drop_pinned()
        self._reading.clear()
        self._turn = _Turn()

    def _plan_guesses(self, ranked: list[int]) -> None:
        turn = self._turn
        turn.guesses = {
            rank: expert
            for rank, expert in enumerate(ranked)
            if not self.cache.holds(turn.layer + 1, expert)
        }
        turn.guesses_waiting.extend(turn.prefetch.choose(turn.guesses))

    def _settle_guesses(self, routed: Container[int]) -> set[int]:
        """Let go of the last turn's wrong guesses, and return the right ones that got a slot."""
        turn, layer = self._turn, self._turn.layer + 1
        if turn.guesses is not None:
            turn.prefetch.score(turn.guesses, routed)
        if self._reading:
            self._collect(wait=False)
        right = set()
        for expert, slot in turn.guess_slots.items():
            if expert in routed:
                right.add(expert)
            elif slot not in self._reading:
                self.cache.release(layer, [expert])
            elif self._reader.withdraw(slot):  # or else it is released when it lands
                del self._reading[slot]
                self.cache.discard(layer, expert)
        self._counts["prefetch_hits"] += len(right)
        return right

    def _start_reads(self) -> None:
        """As many as there are slots for, and guesses only once all the misses have theirs."""
        turn = self._turn
        while turn.waiting:
            slot = self._read(turn.layer, turn.waiting[0], turn.use)
            if slot is None:
                return
            turn.waiting.popleft()
            turn.awaited.add(slot)
        while turn.guesses_waiting:
            slot = self._read(turn.layer + 1, turn.guesses_waiting[0], Use.GUESS)
            if slot is None:
                return
            turn.guess_slots[turn.guesses_waiting.popleft()] = slot
            self._counts["prefetches"] += 1

    def _read(self, layer: int, expert: int, use: Use) -> int | None:
        """Start a read if the cache has a slot for it, and return that slot."""
        slot = self.cache.reserve(layer, expert, use)
        if slot is not None:
            buffer, slot_offset = self.memory.slots[slot]
            offset, transfers = self._sources[layer].slot_transfers(expert, buffer, slot_offset)
            self._offsets[slot] = offset
            self._reading[slot] = layer, expert
            self._reader.submit(slot, transfers, background=use is Use.GUESS)
        return slot

    def _collect(self, *, wait: bool) -> None:
        turn = self._turn
        for slot in self._reader.collect(wait=wait):
            layer, expert = self._reading.pop(slot)
            if slot in turn.awaited:
                turn.awaited.remove(slot)
                turn.landed.append((expert, slot))
            elif slot not in turn.guess_slots.values():  # a wrong guess, too late to withdraw
                self.cache.release(layer, [expert])

    def _next_batch(self) -> dict[int, int]:
        turn = self._turn
        count = len(turn.landed)
        if turn.waiting and self._workplace.computes_at_once:
            # The drive is short of slots: free some before it has run out of reads.
            count = min(count, max(1, len(turn.awaited)))
        return dict(turn.landed.popleft() for _ in range(count))

    def _hand_over(self, slots: Mapping[int, int]) -> Places:
        self._turn.computed.extend(slots)
        homes, offsets = self.memory.slots, self._offsets
        return {expert: Slot(homes[slot].buffer, offsets[slot]) for expert, slot in slots.items()}

    def _recycle(self) -> None:
        """Give the slots of computed experts to the next reads."""
        turn = self._turn
        if not self._workplace.computes_at_once:
            # A GPU is waited for only if nothing else, such as a wrong guess, will free a slot.
            if not turn.waiting or len(self._reading) > len(turn.awaited):
                return
            self._backend.wait()
        self._release_computed()
        self._start_reads()

    def _release_computed(self) -> None:
        turn = self._turn
        self.cache.release(turn.layer, sorted(turn.computed, key=turn.order.__getitem__))
        turn.computed.clear()
