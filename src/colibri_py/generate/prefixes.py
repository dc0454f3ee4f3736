"""Starts a sequence from the most that is known of its ids, and keeps it for others."""

from bisect import bisect_right
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from colibri_py.engine import Engine
from colibri_py.engine.room import Room
from colibri_py.generate.reply import Reply
from colibri_py.runtime.backend import round_up
from colibri_py.runtime.tensor import Floats
from colibri_py.state.file import UnusableError
from colibri_py.state.folder import SnapshotFolder
from colibri_py.state.matching import Origin, Prompt
from colibri_py.state.sequence import Sequence
from colibri_py.state.snapshots import branch

# The fewest tokens between the snapshots of a long prompt. They are taken between chunks, since
# one more cut would read the experts once more.
INTERVAL = 1024


class _Latest(NamedTuple):
    """The reply that ran last. It serves the next even if there is no room for snapshots."""

    reply: Reply
    origin: Origin
    cuts: list[int]  # the lengths at which its prompt gets a snapshot


class Prefixes:
    def __init__(self, engine: Engine, folder: SnapshotFolder | None) -> None:
        self._engine = engine
        self._folder = folder
        self._latest: _Latest | None = None

    def resume(self, reply: Reply) -> Floats | None:
        """Give a reply that has no state the longest known. Returns its logits, if it has them."""
        engine, sequence, request = self._engine, reply.sequence, reply.request
        owner = request.sampling.owner
        steady = Origin(owner, engine.processor)
        is_steady = request.sampling.seed is not None and not engine.exact
        origin = steady if is_steady else Origin(owner)
        ids = np.array(request.prompt_ids if is_steady else sequence.ids, np.int32)
        prompt = Prompt(ids, frozenset({origin, steady}), engine.can_rewind)
        logits = engine.with_state(partial(self._restore, sequence, prompt))
        self._latest = _Latest(reply, origin, self._cuts(reply))
        return logits

    def next_cut(self, start: int) -> int:
        """Where a chunk of the latest prompt that starts here must end, at the latest."""
        assert self._latest
        return self._latest.cuts[bisect_right(self._latest.cuts, start)]

    def after_chunk(self, reply: Reply, logits: Floats) -> None:
        if self._latest and reply.sequence.computed in self._latest.cuts:
            self._engine.with_state(partial(self._keep, self._latest, logits))

    def keep_reply(self, reply: Reply) -> None:
        """As far as it has come. Its tokens went in one by one, so they are never steady."""
        latest = self._latest
        if latest and latest.reply is reply and reply.pieces and not latest.origin.steady_on:
            self._engine.with_state(partial(self._keep, latest, None))

    def _cuts(self, reply: Reply) -> list[int]:
        cached, length = reply.sequence.computed, len(reply.request.prompt_ids)
        preamble, step = reply.request.preamble, round_up(INTERVAL, self._engine.chunk)
        if self._engine.can_rewind or not cached < preamble < length:
            preamble = cached
        cuts = {*range(cached, preamble, step), *range(preamble, length, step)}
        return sorted(cuts - {cached} | {length})

    def _keep(self, latest: _Latest, logits: Floats | None, room: Room) -> None:
        sequence = latest.reply.sequence
        if not sequence.computed:
            return
        with suppress(MemoryError):  # a snapshot only saves time
            find_room = partial(room.find_for_snapshot, sequence)
            self._engine.snapshots.add(room.store, sequence, latest.origin, logits, find_room)
        if self._folder:
            with suppress(MemoryError):
                self._folder.add(room.store, sequence, latest.origin, logits)

    def _restore(self, sequence: Sequence, prompt: Prompt, room: Room) -> Floats | None:
        latest, self._latest = self._latest, None
        room.track(sequence)
        logits = None if sequence.computed else self._from_best(sequence, prompt, latest, room)
        if latest and latest.reply.is_over:
            latest.reply.sequence.drop_state()
        return logits

    def _from_best(
        self, sequence: Sequence, prompt: Prompt, latest: _Latest | None, room: Room
    ) -> Floats | None:
        in_latest = _spared_by(latest, prompt) if latest else 0
        in_memory, snapshot = self._engine.snapshots.best(prompt)
        on_disk, path = self._folder.best(prompt) if self._folder else (0, None)

        if self._folder and path and on_disk > max(in_latest, in_memory):
            with suppress(UnusableError):
                return self._folder.restore(path, on_disk, room.store, sequence, room.give_state)
            return self._from_best(sequence, prompt, latest, room)
        if snapshot and in_memory > in_latest:
            slot = snapshot.slot and room.store.parked_copy(snapshot.slot)
            branch(room.store, sequence, in_memory, snapshot.pages, slot)
            return snapshot.logits
        if latest and in_latest:
            earlier = latest.reply.sequence
            pages, slot = earlier.pages, earlier.slot
            if slot:  # It is taken over, which spares a copy.
                earlier.drop_state()
            branch(room.store, sequence, in_latest, pages, slot)
        return None


def _spared_by(latest: _Latest, prompt: Prompt) -> int:
    sequence = latest.reply.sequence
    usable = sequence.computed
    if Origin(latest.origin.owner) not in prompt.origins:
        is_steady = latest.origin in prompt.origins
        usable = min(usable, len(latest.reply.request.prompt_ids)) if is_steady else 0
    if usable < sequence.computed and not prompt.can_rewind:
        return 0
    return prompt.spared_by(np.array(sequence.ids[:usable], np.int32), has_logits=False)
