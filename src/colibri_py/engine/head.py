"""A prediction head on a backend. It follows a few sequences, and guesses at their next tokens."""

from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from colibri_py._native import all_finite
from colibri_py.engine.placement import Placement
from colibri_py.engine.recordings import Recordings
from colibri_py.errors import ComputeError
from colibri_py.memory.plan import DRAFTING_REPLIES, FIRST_TOKENS, HEAD_ROWS
from colibri_py.nn.head import Head
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.draws import DrawRequest, request_for_best
from colibri_py.runtime.forward import ForwardPass, PlacedNetwork
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.shape import Shape
from colibri_py.runtime.state_layout import StateLayout, pages_for
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.state.sequence import Sequence
from colibri_py.state.store import StateStore
from colibri_py.weights.loading import Loading
from colibri_py.weights.source import Source

_MOST_WAITING = 32  # rows, so that a head that is not asked runs only once in so many tokens


@dataclass
class _Track:
    """What the head knows of one sequence of the model."""

    end: int  # the model's position after the rows that it was given
    waiting: list[Floats] = field(default_factory=list)  # the last of those, not yet in its cache
    # Its positions count from the first row that it was given, which RoPE allows.
    own: Sequence = field(default_factory=Sequence)


class LoadedHead:
    """All its memory is its own and fixed, but for the model's embedding and output head.

    Args:
        main: The model's placement, whose plan has the head's.
    """

    def __init__(
        self, head: Head, source: Source, backend: Backend, main: Placement, threads: int
    ) -> None:
        assert main.plan.head
        self.plan = plan = main.plan.head
        self.placement = Placement(head.manifest, source, backend, main.plan.placing(plan), threads)
        self.recordings = Recordings(backend)
        self._backend = backend
        self._store = StateStore(
            backend, StateLayout(head.manifest.caches, (), bits=main.plan.cache_bits)
        )
        (self._window,) = self._store.layout.windows
        self._store.pages[self._window].grow(plan.pages)
        self._tracks: WeakKeyDictionary[Sequence, _Track] = WeakKeyDictionary()
        self._pointed: WeakKeyDictionary[ForwardPass, object] = WeakKeyDictionary()
        with closing(Loading()) as loading:
            self.placement.place(loading)
            loading.run(backend, threads, None)
        self.placement.check_resident()
        shared = head.vocabulary.embedding, head.vocabulary.head
        weights = self.placement.weights | {entry: main.weights[entry] for entry in shared}
        self._network = PlacedNetwork(head.forward, weights, self._store.memory, {}, 0)

    def follow(
        self, sequence: Sequence, start: int, hidden: Tensor, running: Container[Sequence]
    ) -> None:
        """Take the model's hidden rows from position `start` on. The `running` keep their place."""
        unseen = max(0, len(sequence.ids) - 1 - self._window - start)
        if unseen >= hidden.rows or not self._find_track(sequence, start + unseen, running):
            return
        with self._working_on(sequence) as track:
            for first in range(unseen, hidden.rows, HEAD_ROWS):
                rows = hidden.row_range(first, min(HEAD_ROWS, hidden.rows - first))
                track.waiting.extend(self._backend.read(rows))
                track.end += rows.rows
                if len(track.waiting) > _MOST_WAITING:
                    self._catch_up(track, sequence.ids)

    def can_guess(self, sequence: Sequence) -> bool:
        track = self._tracks.get(sequence)
        return track is not None and bool(track.waiting) and track.end + 1 == len(sequence.ids)

    def guess(self, sequence: Sequence, count: int, known: int, *, draws: bool) -> list[int]:
        """The likeliest `count` tokens in a row, of the first `known` ids.

        With `draws`, the backend finds each, and the logits stay where they are.
        """
        if not self.can_guess(sequence):
            return []
        requests = [request_for_best(known)] * draws
        with self._working_on(sequence) as track:
            self._catch_up(track, sequence.ids)
            tokens, hidden, own = sequence.ids[-1:], track.waiting.pop()[None], track.own
            for position in range(own.computed, own.computed + count):
                recorded = self._run(Phase.DECODE, own, position, tokens[-1:], hidden, requests)
                tokens.append(self._best(recorded, known))
                if len(tokens) <= count:
                    assert recorded.hidden_out
                    hidden = self._backend.read(recorded.hidden_out)
            self._advance(own, 1)  # Only the first pair was the model's.
        return tokens[1:]

    def recover_from_kill(self) -> None:
        """Its queued writes, to tables and to pages, may have been lost."""
        self._pointed.clear()
        for sequence in list(self._tracks):
            self._drop(sequence)

    def close(self) -> None:
        self._store.close()
        for part in self.placement, self.recordings, self:
            vars(part).clear()

    def _find_track(self, sequence: Sequence, start: int, running: Container[Sequence]) -> bool:
        tracks = self._tracks
        if sequence not in tracks and len(tracks) == DRAFTING_REPLIES:
            idle = next((each for each in tracks if each not in running), None)
            if idle is None:
                return False
            self._drop(idle)
        if sequence not in tracks or tracks[sequence].end != start:
            self._drop(sequence)
            tracks[sequence] = _Track(start)
        return True

    def _drop(self, sequence: Sequence) -> None:
        if track := self._tracks.pop(sequence, None):
            track.own.drop_state()  # A traceback may still refer to it.

    @contextmanager
    def _working_on(self, sequence: Sequence) -> Iterator[_Track]:
        try:
            yield self._tracks[sequence]
        except BaseException:
            self._drop(sequence)
            self.placement.abandon()
            raise

    def _catch_up(self, track: _Track, ids: list[int]) -> None:
        """Put all waiting rows but the last into the cache. Its token may not be known yet."""
        while count := min(HEAD_ROWS, len(track.waiting) - 1):
            first = track.end - len(track.waiting) + 1
            # Padding lets a few recordings serve. What it writes is replaced before it is read.
            padding = (1 << (count - 1).bit_length()) - count
            tokens = ids[first : first + count] + [0] * padding
            hidden = np.stack(track.waiting[:count] + track.waiting[:1] * padding)
            self._run(Phase.PREFILL, track.own, track.own.computed, tokens, hidden, [])
            self._advance(track.own, count)
            del track.waiting[:count]

    def _advance(self, own: Sequence, rows: int) -> None:
        own.computed += rows
        own.free_old_pages([self._window])

    def _run(
        self,
        phase: Phase,
        own: Sequence,
        start: int,
        ids: list[int],
        hidden: Floats,
        requests: list[DrawRequest],
    ) -> ForwardPass:
        backend, end = self._backend, start + len(ids)
        longest = max(FIRST_TOKENS, 1 << (end - 1).bit_length())
        shape = Shape(phase, (len(ids),), 1, longest, draws=bool(requests))
        recorded = self.recordings.record(self._network, shape, self.plan.scratch_bytes)
        if self._pointed.get(recorded) != (needs := (own.stamp, pages_for(end))):
            self._store.provide({own: end})
            addresses = {key: page.address for key, page in own.pages_up_to(end).items()}
            recorded.point_at(backend, [addresses], [0])
            self._pointed[recorded] = needs
        assert recorded.hidden_in
        backend.write(recorded.hidden_in, hidden)
        recorded.run(backend, [start], ids, requests, None)
        return recorded

    def _best(self, recorded: ForwardPass, known: int) -> int:
        if recorded.shape.draws:
            ((drawn,),) = recorded.drawn(self._backend)
            if drawn.is_finite:
                return drawn.best
        elif all_finite(logits := recorded.logits(self._backend)[0]):
            return int(logits[0, :known].argmax())
        raise ComputeError("its logits are not finite")
