"""Shares out, while the model runs, the memory that the trunk leaves."""

import weakref
from collections import Counter
from typing import NamedTuple

from colibri_py.engine.placement import Placement
from colibri_py.engine.recordings import Recordings
from colibri_py.errors import ComputeError
from colibri_py.memory.budget import unclaimed_memory
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.state_layout import Window, most_pages, pages_for
from colibri_py.state.pool import Pool
from colibri_py.state.sequence import Sequence
from colibri_py.state.snapshots import Snapshots
from colibri_py.state.store import Lengths, StateStore

# Each growth drops the recordings, so it adds at least this many pages, or this share of all.
_LEAST_NEW_PAGES = 8
_LEAST_GROWTH = 0.25
_SCRATCH_SLACK = 2  # times the estimate may stay, so that a near miss does not make it all again
_IDLE_SHARE = 0.25  # of the expert cache, that sequences may take while they are not running
_DRAFT_SHARE = 0.1  # of the expert cache, that the scratch for drafts may take
_CROWD_SHARE = 0.5  # of what the trunk leaves, for the state of several sequences if experts stream


class CrowdedError(Exception):
    """The running sequences do not fit together. One alone never raises this."""


class _Need(NamedTuple):
    lengths: Lengths
    scratch: int  # bytes, as is `copied`
    copied: int = 0  # for a snapshot
    rows: int | None = None  # as `StateStore.provide` takes them


class Room:
    """State, scratch and snapshots take what they need, and the expert cache has the rest.

    When memory is short, what is cheapest to get back goes first: what nothing uses, cached
    experts, the state of sequences that are not running, and snapshots. Last of all, resident
    experts start to stream, but only for a sequence that runs alone.

    Attributes:
        running: As in `Engine`.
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
        self.running: set[Sequence] = set()
        self._backend = backend
        self._placement = placement
        self._recordings = recordings
        self._snapshots = snapshots
        self._sequences: weakref.WeakSet[Sequence] = weakref.WeakSet()  # all that may have state
        plan = placement.plan
        self._first_pages = {
            w: most_pages(w, plan.first_tokens, plan.first_rows) for w in store.pages
        }
        self._latest_scratch = 0
        # The most that was ever held or claimed. Beyond it, other programs may have the memory.
        self._limit = self._peak = plan.first_bytes + plan.held_expert_bytes
        first = Counter({pool: self._first_pages[window] for window, pool in store.pages.items()})
        first[store.slots] = 1 if store.layout.slot_bytes else 0
        self._grow(first)

    def track(self, sequence: Sequence) -> None:
        self._sequences.add(sequence)

    def provide(self, lengths: Lengths, scratch: int, rows: int | None = None) -> None:
        """Give the sequences their state, and leave room for so many bytes of scratch."""
        self._sequences.update(lengths)
        is_usual = scratch == self._latest_scratch and not self._is_cache_shrunk()
        if not is_usual or self.store.shortfall(lengths, rows):
            self._find_memory(_Need(lengths, scratch, rows=rows))
            self._latest_scratch = scratch
        self.store.provide(lengths, rows)

    def affords(self, lengths: Lengths, scratch: int) -> bool:
        """Whether so much scratch fits with nothing dropped, but for a few cached experts."""
        if scratch == self._latest_scratch and not self.store.shortfall(lengths):
            return True  # without counting the snapshots' pages, at each change of a draft's length
        plan, need = self._placement.plan, _Need(lengths, scratch)
        experts = self._placement.expert_bytes
        if plan.cache_slots is not None:
            most = min(plan.most_expert_bytes, plan.shared_bytes - self._state_bytes(need))
            kept = int((1 - _DRAFT_SHARE) * (most - plan.first_scratch_bytes))
            experts = max(plan.least_expert_bytes, min(experts, kept))
        self._set_limit(need)
        freeable = max(0, self._recordings.scratch_bytes - scratch)
        return self._spare(need, experts - freeable) >= 0

    def give_state(self, sequence: Sequence, tokens: int) -> None:
        """For a caller that fills it itself."""
        self.provide({sequence: tokens}, self._placement.plan.first_scratch_bytes)

    def reserve(self) -> None:
        """For all the ids of the running sequences, so that no work on a prompt is thrown away."""
        plan, layout = self._placement.plan, self.store.layout
        lengths = {each: len(each.ids) for each in self.running}
        state = sum(size * self._pages_of_all(w, lengths) for w, size in layout.page_sizes.items())
        state += len(self.running) * layout.slot_bytes
        most = _CROWD_SHARE * plan.shared_bytes
        if plan.cache_slots is None:
            most = plan.shared_bytes - plan.expert_bytes - plan.first_scratch_bytes
        if state > min(most, plan.most_state_bytes):  # before any snapshot is dropped in vain
            raise CrowdedError
        self.provide(lengths, plan.first_scratch_bytes, rows=1)

    def find_for_snapshot(self, running: Sequence, size: int) -> bool:
        """Whether the host has `size` bytes. A card's plan sets those aside."""
        if not self._backend.uses_host_memory:
            return True
        need = _Need({running: 0}, self._recordings.scratch_bytes, size)
        fits = self._make_room(need) >= 0
        if fits:
            self._shrink_cache_for(need)
        return fits

    def cover_scratch(self) -> None:
        """Have the expert cache pay for what a recording took beyond the plan's estimate."""
        need = _Need({}, self._recordings.scratch_bytes)
        self._set_limit(need)
        self._shrink_cache_for(need)
        if len(self.running) > 1 and self._spare(need, self._placement.expert_bytes) < 0:
            self._recordings.shrink_to(0)
            raise CrowdedError

    def drop_recurrent_states(self) -> None:
        for sequence in list(self._sequences):
            if sequence.slot:
                sequence.drop_state()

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

    # Counting, which changes nothing

    def _is_cache_shrunk(self) -> bool:
        plan = self._placement.plan
        return 0 < self._placement.expert_bytes + plan.slot_bytes <= plan.most_expert_bytes

    def _pages_of_all(self, window: Window, lengths: Lengths) -> int:
        """The most that the sequences have together, on their way to these lengths."""
        if window:
            rows = min(self._placement.plan.chunk, sum(n - s.computed for s, n in lengths.items()))
            in_pass = sum(most_pages(window, n, rows) for n in lengths.values())
            at_rest = sum(most_pages(window, n) for n in lengths.values())
            return min(in_pass, at_rest + pages_for(rows))
        held = [page for each in lengths for (w, _), page in each.pages.items() if w is None]
        return sum(map(pages_for, lengths.values())) - len(held) + len(set(held))

    def _shortfall(self, need: _Need) -> Counter[Pool]:
        return self.store.shortfall(need.lengths, need.rows)

    def _state_bytes(self, need: _Need) -> int:
        return self.store.held_bytes + _bytes_of(self._shortfall(need))

    def _taken(self, need: _Need) -> int:
        """By all but the experts, once the need is met."""
        snapshots = self._snapshots.host_bytes() if self._backend.uses_host_memory else 0
        scratch = max(need.scratch, self._recordings.scratch_bytes)
        return self._state_bytes(need) + scratch + snapshots + need.copied

    def _spare(self, need: _Need, experts: int) -> int:
        """What is left if the need is met and the experts get so many bytes. It may be negative."""
        for_state = self._placement.plan.most_state_bytes - self._state_bytes(need)
        return min(for_state, self._limit - self._taken(need) - experts)

    def _pages_of_one(self, window: Window) -> int:
        """What the plan promises a sequence."""
        plan = self._placement.plan
        return most_pages(window, plan.context, plan.chunk)

    def _pages_ahead(self, missing: Counter[Pool], spare: int) -> Counter[Pool]:
        ahead: Counter[Pool] = Counter()
        for window, pool in self.store.pages.items():
            if missing[pool]:
                usual = max(_LEAST_NEW_PAGES, int(pool.places * _LEAST_GROWTH))
                most = max(1, len(self.running)) * self._pages_of_one(window) - pool.places
                affordable = (spare - _bytes_of(ahead)) // pool.block_bytes
                ahead[pool] = max(0, min(min(usual, most) - missing[pool], affordable))
        return ahead

    # Making room

    def _find_memory(self, need: _Need) -> None:
        lengths, scratch, plan = need.lengths, need.scratch, self._placement.plan
        # Not right after a long prompt: if the reply is short, the next prompt would undo it.
        if scratch >= self._latest_scratch and self._is_cache_shrunk():
            self._free_unused(need, _SCRATCH_SLACK)
        spare = self._make_room(need)
        if spare < 0 and len(self.running) > 1:
            raise CrowdedError
        if spare < 0:
            spare = self._spare(need, plan.least_expert_bytes)
        if spare < 0:
            raise ComputeError(
                f"out of memory: {sum(lengths.values())} tokens need {-spare:,} bytes more "
                "than are free, even with the least expert cache"
            )
        missing = self._shortfall(need)
        ahead = self._pages_ahead(missing, spare)
        self._leave_to_experts(self._taken(need) + _bytes_of(ahead))
        self._grow(missing + ahead)

    def _make_room(self, need: _Need) -> int:
        """Returns what is spare, if a cache of experts gives all it can and resident ones stay."""
        plan, experts = self._placement.plan, self._placement.expert_bytes
        kept = experts if plan.cache_slots is None else plan.least_expert_bytes
        self._set_limit(need)
        costs_experts = kept < experts and self._shortfall(need)
        if costs_experts or self._spare(need, experts) < 0:
            self._drop_idle(need, unless_within=int(_IDLE_SHARE * (experts - kept)))
            self._free_unused(need, _SCRATCH_SLACK)
        if self._spare(need, kept) < 0:
            self._drop_idle(need, unless_within=0)
            self._free_unused(need)
        while (spare := self._spare(need, kept)) < 0 and len(self._snapshots):
            self._snapshots.drop_oldest()
            self._free_unused(need)
        return spare

    def _set_limit(self, need: _Need) -> None:
        """The machine is asked what it has free only if the need goes beyond the peak."""
        self._limit = self._peak
        if self._spare(need, self._placement.expert_bytes) < 0:
            most = self._peak + unclaimed_memory(self._backend)
            self._limit = min(self._placement.plan.shared_bytes, most)

    def _drop_idle(self, need: _Need, unless_within: int) -> None:
        """And behind a card, park the pages that only snapshots use."""
        idle = set(self._sequences) - need.lengths.keys() - self.running
        layout = self.store.layout
        if sum(layout.bytes_for(s.computed) for s in idle if s.pages or s.slot) > unless_within:
            for sequence in idle:
                sequence.drop_state()
        if not self._backend.uses_host_memory:
            in_use = {page for sequence in self._sequences for page in sequence.pages.values()}
            for block in self._snapshots.blocks() - in_use:
                if block.place:
                    self.store.park(block)

    def _free_unused(self, need: _Need, scratch_slack: int = 1) -> None:
        """But not the pages that the need is about to take."""
        self._recordings.shrink_to(scratch_slack * need.scratch)
        store = self.store
        places = {store.slots: 0 if store.slots.blocks() else 1}
        for window, pool in store.pages.items():
            usual = sum(most_pages(window, n) for n in need.lengths.values())
            places[pool] = max(self._first_pages[window], usual)
        if store.layout.windows:
            # One pool's free places are of no use to another, so a few pages must not keep a slab.
            wanted = store.wanted(need.lengths, need.rows)
            for pool in store.pages.values():
                places[pool] = max(places[pool], len(pool.blocks()) + wanted[pool])
                if strays := pool.strays(keeping=places[pool]):
                    self._recordings.clear()
                    store.move_forward(strays, pool)
        for pool, kept in places.items():
            if empty := pool.empty_slabs(keeping=kept):
                self._recordings.clear()
                pool.release(empty)

    def _shrink_cache_for(self, need: _Need) -> None:
        plan, taken = self._placement.plan, self._taken(need)
        if plan.cache_slots is not None and taken + self._placement.expert_bytes > self._limit:
            self._leave_to_experts(min(taken, self._limit - plan.least_expert_bytes))

    def _leave_to_experts(self, taken: int) -> None:
        self._placement.limit_experts(self._limit - taken, before_moving=self._recordings.clear)
        self._peak = max(self._peak, taken + self._placement.expert_bytes)

    def _grow(self, counts: Counter[Pool]) -> None:
        """What goes beyond the plan's promise gets slabs of its own, so it can be given back."""
        promised = {pool: self._pages_of_one(window) for window, pool in self.store.pages.items()}
        for pool, count in (+counts).items():
            self._recordings.clear()
            within = max(0, min(count, promised.get(pool, 0) - pool.places))
            pool.grow(within)
            pool.grow(count - within)


def _bytes_of(places: Counter[Pool]) -> int:
    return sum(count * pool.block_bytes for pool, count in places.items())
