"""Snapshots in memory. Those of one conversation share the cache rows that they have in common."""

from dataclasses import dataclass

from colibri_py.runtime.backend import Backend
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Floats
from colibri_py.state.matching import Ids, Origin, Prompt, common_length

_MOST_SNAPSHOTS = 64


@dataclass(eq=False)
class _Segment:
    """Positions [begin, end) of every cache, in the order of `State.cache_rows`."""

    begin: int
    end: int
    rows: list[Floats]


@dataclass(eq=False)
class Snapshot:
    origin: Origin
    ids: Ids
    logits: Floats | None
    recurrent: list[Floats]
    segments: list[_Segment]

    def write(self, backend: Backend, state: State, begin: int, end: int) -> None:
        """The recurrent state, and positions [begin, end) of the caches."""
        for tensor, values in zip(state.recurrent_tensors(), self.recurrent, strict=True):
            backend.write(tensor, values)
        for segment in self.segments:
            first, last = max(begin, segment.begin), min(end, segment.end)
            if first < last:
                for tensor, rows in zip(state.cache_rows(first, last), segment.rows, strict=True):
                    backend.write(tensor, rows[first - segment.begin : last - segment.begin])


class MemorySnapshots:
    """Holds at most `room` bytes, and drops what was used longest ago."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._snapshots: list[Snapshot] = []  # the latest used is last

    def best(self, prompt: Prompt) -> tuple[int, Snapshot | None]:
        """The tokens spared, and by which."""
        spared, best = 0, None
        for snapshot in self._snapshots:
            length = prompt.spared_by(snapshot.ids, has_logits=snapshot.logits is not None)
            if snapshot.origin in prompt.origins and length >= max(spared, 1):
                spared, best = length, snapshot
        if best is not None:
            self._refresh(best.origin, best.ids)
        return spared, best

    def add(
        self, backend: Backend, state: State, origin: Origin, ids: Ids, logits: Floats | None
    ) -> None:
        """Copy the state after `ids`, if it can be made to fit."""
        same = [known for known in self._of(origin) if _is_same(known.ids, ids)]
        if same:
            same[0].logits = same[0].logits if logits is None else logits
            self._make_room(0, [])
            return
        if _own_bytes(ids, logits) + state.bytes_between(0, len(ids)) > self._room:
            return
        shared = self._shared_segments(origin, ids)
        begin = shared[-1].end if shared else 0
        self._refresh(origin, ids)
        del self._snapshots[: 1 - _MOST_SNAPSHOTS]
        self._make_room(_own_bytes(ids, logits) + state.bytes_between(begin, len(ids)), shared)
        if begin < len(ids):
            rows = [backend.read(tensor) for tensor in state.cache_rows(begin, len(ids))]
            shared.append(_Segment(begin, len(ids), rows))
        recurrent = [backend.read(tensor) for tensor in state.recurrent_tensors()]
        self._snapshots.append(Snapshot(origin, ids, logits, recurrent, shared))

    def held_bytes(self, also: list[_Segment] | None = None) -> int:
        segments = {segment for known in self._snapshots for segment in known.segments}
        arrays = [rows for segment in segments.union(also or ()) for rows in segment.rows]
        arrays += [values for known in self._snapshots for values in known.recurrent]
        own = sum(_own_bytes(known.ids, known.logits) for known in self._snapshots)
        return own + sum(array.nbytes for array in arrays)

    def clear(self) -> None:
        self._snapshots.clear()

    def _make_room(self, size: int, kept: list[_Segment]) -> None:
        while self._snapshots and self.held_bytes(kept) + size > self._room:
            del self._snapshots[0]

    def _of(self, origin: Origin) -> list[Snapshot]:
        return [snapshot for snapshot in self._snapshots if snapshot.origin == origin]

    def _shared_segments(self, origin: Origin, ids: Ids) -> list[_Segment]:
        def usable(known: Snapshot) -> list[_Segment]:
            common = common_length(known.ids, ids)
            return [segment for segment in known.segments if segment.end <= common]

        choices = filter(None, map(usable, self._of(origin)))
        return max(choices, key=lambda segments: segments[-1].end, default=[])

    def _refresh(self, origin: Origin, ids: Ids) -> None:
        """The first snapshot on the way to `ids` counts as used too: it ends the system prompt."""
        on_the_way = [s for s in self._of(origin) if common_length(s.ids, ids) == len(s.ids)]
        on_the_way.sort(key=lambda snapshot: len(snapshot.ids))
        for snapshot in dict.fromkeys(on_the_way[:1] + on_the_way[-1:]):
            self._snapshots.remove(snapshot)
            self._snapshots.append(snapshot)


def _is_same(first: Ids, second: Ids) -> bool:
    return len(first) == len(second) == common_length(first, second)


def _own_bytes(ids: Ids, logits: Floats | None) -> int:
    return ids.nbytes + (0 if logits is None else logits.nbytes)
