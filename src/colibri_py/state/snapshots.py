"""Points that a sequence can resume from. They share their pages with it, and with each other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from colibri_py.runtime.state_layout import PAGE_POSITIONS, earliest_start, kept_pages
from colibri_py.runtime.tensor import Floats
from colibri_py.state.matching import Ids, Origin, Prompt, common_length
from colibri_py.state.pool import Block
from colibri_py.state.sequence import Pages, Sequence
from colibri_py.state.store import StateStore

_MOST_SNAPSHOTS = 64


@dataclass(eq=False)
class Snapshot:
    """The sequence that it was taken of may go on in its last page, but only past these ids."""

    origin: Origin
    ids: Ids
    logits: Floats | None
    pages: Pages
    slot: Block | None  # parked

    @property
    def blocks(self) -> list[Block]:
        return [*self.pages.values(), *filter(None, [self.slot])]

    @cached_property
    def earliest(self) -> int:
        return earliest_start(self.pages)

    @property
    def own_bytes(self) -> int:
        return self.ids.nbytes + (0 if self.logits is None else self.logits.nbytes)


def branch(
    store: StateStore, sequence: Sequence, tokens: int, pages: Pages, slot: Block | None
) -> None:
    """Start `sequence` from the first `tokens` of these pages. It gets a last page of its own."""
    full = tokens // PAGE_POSITIONS
    own = {
        (window, number): page if number < full else store.parked_copy(page)
        for (window, number), page in pages.items()
        if number in kept_pages(window, tokens, tokens)
    }
    sequence.drop_state()
    sequence.pages, sequence.slot, sequence.computed = own, slot, tokens


class Snapshots:
    """Holds at most `room` bytes, and drops what was used longest ago."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._snapshots: list[Snapshot] = []  # the latest used is last

    def __len__(self) -> int:
        return len(self._snapshots)

    def best(self, prompt: Prompt) -> tuple[int, Snapshot | None]:
        """The tokens spared, and by which."""
        spared, best = 0, None
        for snapshot in self._snapshots:
            has_logits = snapshot.logits is not None
            length = prompt.spared_by(
                snapshot.ids, has_logits=has_logits, earliest=snapshot.earliest
            )
            if snapshot.origin in prompt.origins and length >= max(spared, 1):
                spared, best = length, snapshot
        if best is not None:
            self._refresh(best.origin, best.ids)
        return spared, best

    def most_shared(self, prompt: Prompt) -> int:
        """The most tokens that it has in common with any, whether or not it can resume there."""
        own = (snapshot for snapshot in self._snapshots if snapshot.origin in prompt.origins)
        return max((common_length(snapshot.ids, prompt.ids) for snapshot in own), default=0)

    def add(
        self,
        store: StateStore,
        sequence: Sequence,
        origin: Origin,
        logits: Floats | None,
        find_room: Callable[[int], bool],
    ) -> None:
        """Keep the sequence as it is, if that fits. `find_room` is asked for the bytes to copy."""
        ids = np.array(sequence.ids[: sequence.computed], np.int32)
        for known in self._of(origin):
            if len(known.ids) == len(ids) == common_length(known.ids, ids):
                known.logits = known.logits if logits is None else logits
                self._make_room([])
                return
        snapshot = Snapshot(origin, ids, logits, sequence.pages_up_to(len(ids)), sequence.slot)
        if _held_bytes([snapshot]) > self.room:
            return
        self._refresh(origin, ids)
        del self._snapshots[: 1 - _MOST_SNAPSHOTS]
        self._make_room([snapshot])
        if find_room(snapshot.own_bytes + store.layout.slot_bytes):
            snapshot.slot = sequence.slot and store.parked_copy(sequence.slot)
            self._snapshots.append(snapshot)

    def blocks(self) -> set[Block]:
        return {block for snapshot in self._snapshots for block in snapshot.blocks}

    def held_bytes(self) -> int:
        return _held_bytes(self._snapshots)

    def host_bytes(self) -> int:
        """What they hold outside the backend's pools."""
        own = sum(snapshot.own_bytes for snapshot in self._snapshots)
        return own + sum(block.size for block in self.blocks() if not block.place)

    def drop_oldest(self) -> None:
        del self._snapshots[0]

    def drop_lost(self) -> None:
        whole = (s for s in self._snapshots if not any(block.is_lost for block in s.blocks))
        self._snapshots = list(whole)

    def clear(self) -> None:
        self._snapshots.clear()

    def _make_room(self, added: list[Snapshot]) -> None:
        while self._snapshots and _held_bytes(self._snapshots + added) > self.room:
            self.drop_oldest()

    def _of(self, origin: Origin) -> list[Snapshot]:
        return [snapshot for snapshot in self._snapshots if snapshot.origin == origin]

    def _refresh(self, origin: Origin, ids: Ids) -> None:
        """The first snapshot on the way to `ids` counts as used too: it ends the system prompt."""
        on_the_way = [s for s in self._of(origin) if common_length(s.ids, ids) == len(s.ids)]
        on_the_way.sort(key=lambda snapshot: len(snapshot.ids))
        for snapshot in dict.fromkeys(on_the_way[:1] + on_the_way[-1:]):
            self._snapshots.remove(snapshot)
            self._snapshots.append(snapshot)


def _held_bytes(snapshots: list[Snapshot]) -> int:
    blocks = {block for snapshot in snapshots for block in snapshot.blocks}
    return sum(block.size for block in blocks) + sum(snapshot.own_bytes for snapshot in snapshots)
