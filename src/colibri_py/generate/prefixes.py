"""Starts a sequence from the most that is known of its ids, and keeps it for others."""

from bisect import insort
from contextlib import suppress
from functools import partial

import numpy as np

from colibri_py.engine import Engine
from colibri_py.engine.room import Room
from colibri_py.generate.reply import Reply, Request
from colibri_py.runtime.backend import round_up
from colibri_py.runtime.state_layout import earliest_start
from colibri_py.runtime.tensor import Floats
from colibri_py.state.file import UnusableError
from colibri_py.state.folder import SnapshotFolder
from colibri_py.state.matching import Origin, Prompt, common_length
from colibri_py.state.sequence import Sequence
from colibri_py.state.snapshots import branch

# The fewest tokens between the snapshots of a long prompt. They are taken between chunks, since
# one more cut would read the experts once more.
INTERVAL = 1024
_LEAST_SHARED = 64  # tokens, for which one prompt waits for another, or is cut once more


class Prefixes:
    def __init__(self, engine: Engine, folder: SnapshotFolder | None) -> None:
        self._engine = engine
        self._folder = folder

    def resume(self, reply: Reply, donors: list[Reply]) -> Floats | None:
        """Give a reply that has no state the longest known. Returns its logits, if it has them.

        The `donors` have run lately. They serve even if there was no room for their snapshots.
        """
        engine, sequence, request = self._engine, reply.sequence, reply.request
        owner = request.sampling.owner
        steady = Origin(owner, engine.backend.description)
        is_steady = request.is_steady(exact=engine.exact)
        reply.origin = steady if is_steady else Origin(owner)
        ids = request.prompt if is_steady else np.array(sequence.ids, np.int32)
        prompt = Prompt(ids, frozenset({reply.origin, steady}), not engine.is_recurrent)
        donor = max(donors, key=partial(_spared_by, prompt=prompt), default=None)
        logits = None
        if not reply.is_scoring_prompt:
            logits = engine.with_state(partial(self._restore, sequence, prompt, donor))
        reply.cuts = self._cuts(request, sequence.computed)
        if engine.windows:  # A start that came twice, and has left the windows, may come again.
            shared = engine.snapshots.most_shared(prompt)
            if sequence.computed + _LEAST_SHARED <= shared < len(request.prompt_ids):
                reply.cuts = sorted({*reply.cuts, shared})
        return logits

    def keep(self, reply: Reply, logits: Floats | None) -> None:
        """Take a snapshot of the reply as far as it has come."""
        self._engine.with_state(partial(self._keep, reply.sequence, reply.origin, logits))

    def is_worth_waiting(self, reply: Reply, leader: Reply) -> bool:
        """Whether the leader is about to compute a start of the reply's prompt, and to share it."""
        own, theirs = reply.request.sampling, leader.request.sampling
        if leader.pieces or reply.is_scoring_prompt or own.owner != theirs.owner:
            return False
        if reply.request.is_steady(exact=self._engine.exact) and theirs.seed is None:
            return False
        shared = common_length(reply.request.prompt, leader.request.prompt)
        if shared <= leader.sequence.computed or shared - leader.cached_tokens < _LEAST_SHARED:
            return False
        if not self._engine.can_rewind and shared not in leader.cuts:
            insort(leader.cuts, shared)
        return True

    def _cuts(self, request: Request, cached: int) -> list[int]:
        length, preamble = len(request.prompt_ids), request.preamble
        step = round_up(INTERVAL, self._engine.chunk)
        if self._engine.can_rewind or not cached < preamble < length:
            preamble = cached
        cuts = {*range(cached, preamble, step), *range(preamble, length, step)}
        return sorted(cuts - {cached} | {length})

    def _keep(self, sequence: Sequence, origin: Origin, logits: Floats | None, room: Room) -> None:
        if not sequence.computed:
            return
        with suppress(MemoryError):  # a snapshot only saves time
            find_room = partial(room.find_for_snapshot, sequence)
            self._engine.snapshots.add(room.store, sequence, origin, logits, find_room)
        if self._folder:
            with suppress(MemoryError):
                self._folder.add(room.store, sequence, origin, logits)

    def _restore(
        self, sequence: Sequence, prompt: Prompt, earlier: Reply | None, room: Room
    ) -> Floats | None:
        room.track(sequence)
        in_earlier = _spared_by(earlier, prompt) if earlier else 0
        in_memory, snapshot = self._engine.snapshots.best(prompt)
        on_disk, path = self._folder.best(prompt) if self._folder else (0, None)

        if self._folder and path and on_disk > max(in_earlier, in_memory):
            if earlier and earlier.is_over:  # Its memory is about to be needed.
                earlier.sequence.drop_state()
            with suppress(UnusableError):
                return self._folder.restore(path, on_disk, room.store, sequence, room.give_state)
            return self._restore(sequence, prompt, earlier, room)
        if snapshot and in_memory > in_earlier:
            slot = snapshot.slot and room.store.parked_copy(snapshot.slot)
            branch(room.store, sequence, in_memory, snapshot.pages, slot)
            return snapshot.logits
        if earlier and in_earlier:
            pages, slot = earlier.sequence.pages, earlier.sequence.slot
            if slot:  # It is taken over, which spares a copy.
                earlier.sequence.drop_state()
            branch(room.store, sequence, in_earlier, pages, slot)
        return None


def _spared_by(earlier: Reply, prompt: Prompt) -> int:
    sequence = earlier.sequence
    usable = sequence.computed
    if Origin(earlier.origin.owner) not in prompt.origins:  # Only a steady prompt will do.
        is_steady = earlier.origin in prompt.origins
        usable = min(usable, len(earlier.request.prompt_ids)) if is_steady else 0
    if usable < sequence.computed and not prompt.can_rewind:
        return 0
    ids = np.array(sequence.ids[:usable], np.int32)
    return prompt.spared_by(ids, has_logits=False, earliest=earliest_start(sequence.pages))
