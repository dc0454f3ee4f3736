"""Shares out, while the model runs, the memory that the trunk leaves."""

import weakref

from colibri_py.engine.placement import Placement
from colibri_py.engine.recordings import Recordings
from colibri_py.errors import ComputeError
from colibri_py.memory.budget import size_text, unclaimed_memory
from colibri_py.runtime.backend import Backend
from colibri_py.state.sequence import Sequence
from colibri_py.state.snapshots import Snapshots
from colibri_py.state.store import Lengths, StateStore

# Each growth drops the recordings, so it adds at least this many pages, or this share of all.
_LEAST_NEW_PAGES = 8
_LEAST_GROWTH = 0.25


class Room:
    """State, scratch and snapshots take what they need, and the expert cache has the rest.

    When memory is short, what is cheapest to get back goes first: the state of sequences that are
    not running, then cached experts, then snapshots. Last, resident experts start to stream.
    """

    def __init__(
        self,
        backend: Backend,
        placement: Placement,
        store: StateStore,
        recordings: Recordings,
        snapshots: Snapshots,
    ) -> None:
        self.store = store
        self._backend = backend
        self._placement = placement
        self._recordings = recordings
        self._snapshots = snapshots
        self._sequences: weakref.WeakSet[Sequence] = weakref.WeakSet()  # all that may have state
        plan = placement.plan
        self._first_pages = store.pages_for(plan.first_tokens)
        self._claimed = plan.first_bytes + plan.held_expert_bytes  # no other model counts on these
        self._grow(self._first_pages, 1 if store.layout.slot_bytes else 0)

    def track(self, sequence: Sequence) -> None:
        self._sequences.add(sequence)

    def provide(self, lengths: Lengths, scratch: int) -> int:
        """Give the sequences their state. Returns the bytes, `scratch` at least, for recordings."""
        self._sequences.update(lengths)
        plan = self._placement.plan
        limit, spare = self._make_room(lengths, scratch, 0, may_stream=True)
        if spare < 0:
            raise ComputeError(
                f"out of memory: {sum(lengths.values())} tokens need {size_text(-spare)} more "
                "than are free, even with the least expert cache"
            )
        pages, slots = self.store.shortfall(lengths)
        if pages:
            held = self.store.pages.places
            usual = max(_LEAST_NEW_PAGES, int(held * _LEAST_GROWTH))
            usual = min(usual, self.store.pages_for(plan.context) - held)
            pages = max(pages, min(usual, pages + spare // self.store.layout.page_bytes))
        growth = pages * self.store.layout.page_bytes + slots * self.store.layout.slot_bytes
        left = self._leave_to_experts(limit, self._taken(scratch) + growth)
        self._grow(pages, slots)
        self.store.provide(lengths)
        most = plan.scratch_bytes + plan.first_scratch_bytes
        return max(scratch, min(most, max(scratch, self._recordings.scratch_bytes) + left))

    def give_state(self, sequence: Sequence, tokens: int) -> None:
        """For a caller that fills it itself."""
        self.provide({sequence: tokens}, self._placement.plan.first_scratch_bytes)

    def find_for_snapshot(self, running: Sequence, size: int) -> bool:
        """Whether the host has `size` bytes. A card's plan sets those aside."""
        if not self._backend.uses_host_memory:
            return True
        scratch = self._placement.plan.first_scratch_bytes
        limit, spare = self._make_room({running: 0}, scratch, size, may_stream=False)
        if spare >= 0:
            self._leave_to_experts(limit, self._taken(scratch) + size)
        return spare >= 0

    def replace_store(self, store: StateStore) -> None:
        """Every sequence loses its state."""
        self.close()
        self._snapshots.clear()
        self.store = store

    def close(self) -> None:
        for sequence in list(self._sequences):
            sequence.drop_state()
        self._recordings.clear()
        self.store.close()
        self._snapshots.drop_lost()

    def _make_room(
        self, lengths: Lengths, scratch: int, extra: int, *, may_stream: bool
    ) -> tuple[int, int]:
        """The limit, and what would be left of it with the least that the experts must keep."""
        plan, layout, held = self._placement.plan, self.store.layout, self._placement.expert_bytes

        def spare(limit: int, experts: int) -> int:
            pages, slots = self.store.shortfall(lengths)
            growth = pages * layout.page_bytes + slots * layout.slot_bytes
            in_all = limit - self._taken(scratch) - growth - extra - experts
            return min(in_all, plan.most_state_bytes - self.store.held_bytes - growth)

        limit = self._claimed
        if spare(limit, held) < 0:
            limit = min(plan.shared_bytes, limit + unclaimed_memory(self._backend))
        at_experts_cost = plan.cache_slots is not None and plan.least_expert_bytes < held
        if spare(limit, held) < 0 or (at_experts_cost and any(self.store.shortfall(lengths))):
            self._set_aside_all_but(lengths)
        if spare(limit, held) < 0 or held + plan.slot_bytes <= plan.most_expert_bytes:
            self._free_unused(scratch)
        least = held if plan.cache_slots is None else plan.least_expert_bytes
        while spare(limit, least) < 0 and len(self._snapshots):
            self._snapshots.drop_oldest()
            self._free_unused(scratch)
        if spare(limit, least) < 0 and may_stream:
            least = plan.least_expert_bytes
        return limit, spare(limit, least)

    def _taken(self, scratch: int) -> int:
        """By all but the experts."""
        snapshots = self._snapshots.host_bytes() if self._backend.uses_host_memory else 0
        return self.store.held_bytes + max(scratch, self._recordings.scratch_bytes) + snapshots

    def _set_aside_all_but(self, running: Lengths) -> None:
        for sequence in set(self._sequences).difference(running):
            sequence.drop_state()
        if not self._backend.uses_host_memory:
            in_use = {page for sequence in running for page in sequence.pages}
            for block in self._snapshots.blocks() - in_use:
                if block.place:
                    self.store.park(block)

    def _free_unused(self, scratch: int) -> None:
        if self._recordings.scratch_bytes > scratch:
            self._recordings.free_scratch()
        for pool, first in (self.store.pages, self._first_pages), (self.store.slots, 1):
            if empty := pool.empty_slabs(keeping=first):
                self._recordings.clear()
                pool.release(empty)

    def _leave_to_experts(self, limit: int, taken: int) -> int:
        """Returns what they leave in turn."""
        self._placement.limit_experts(limit - taken, before_moving=self._recordings.clear)
        taken += self._placement.expert_bytes
        self._claimed = max(self._claimed, taken)
        return max(0, limit - taken)

    def _grow(self, pages: int, slots: int) -> None:
        for pool, count in (self.store.pages, pages), (self.store.slots, slots):
            if count:
                self._recordings.clear()
                pool.grow(count)
