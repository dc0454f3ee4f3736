"""Runs batches through a loaded network, and keeps going if the GPU fails."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from colibri_py._native import all_finite
from colibri_py.engine.head import LoadedHead
from colibri_py.engine.loaded import Loaded
from colibri_py.engine.not_finite import first_not_finite
from colibri_py.engine.room import Room
from colibri_py.errors import CheckpointError, ComputeError, DeviceError, InputError, WatchdogError
from colibri_py.memory.plan import Plan
from colibri_py.models.families import Architecture
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.draws import MOST_TOKENS
from colibri_py.runtime.forward import ForwardPass
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Floats
from colibri_py.state.sequence import Batch, Sequence, Span
from colibri_py.state.snapshots import Snapshots
from colibri_py.weights.loading import Progress

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


@dataclass
class _Flight:
    """A batch that has begun to run, and is not committed whole."""

    recorded: ForwardPass
    open_spans: dict[Sequence, int]  # each one's place in the batch
    advanced: set[Sequence]  # their recurrent state may be ahead of `computed`
    has_logits: bool = False


class Engine:
    """Not for two threads at once.

    A sequence's `computed` moves on only in `commit`. If a batch is never committed, for whatever
    reason, its sequences go back to the last point at which their state is still right.

    Args:
        name: What messages call the model.
        load_on_cpu: What to carry on with after a DeviceError. Without it, the error is raised.
        on_close: Ends what outlasts a move to the CPU.

    Attributes:
        is_recurrent: The model has a state that every token changes.
        windows: The sizes of those that its caches have.
        can_rewind: It has neither, so its pages serve any shorter sequence too.
        can_draw: It is worth giving a batch `draws`.
        rounds_drafts_alike: A row of VERIFY has the bits that it would have in DECODE.
        running: Sequences that keep their state, although a batch leaves them out.
    """

    def __init__(
        self,
        model: Architecture,
        loaded: Loaded,
        snapshots: Snapshots,
        *,
        name: str,
        model_type: str,
        stop_ids: frozenset[int],
        threads: int,
        load_on_cpu: Callable[[], Loaded] | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        plan = loaded.placement.plan
        self.model_type = model_type
        self.vocab_size = model.vocab_size
        self.hidden_size = model.network.vocabulary.embedding.cols
        self.stop_ids = stop_ids
        self.context = plan.context
        self.context_reason = plan.context_reason
        self.bits = plan.bits
        self.threads = threads
        self.exact = loaded.backend.exact
        self.is_recurrent = bool(model.manifest.recurrents)
        self.windows = loaded.room.store.layout.windows
        self.can_rewind = not (self.is_recurrent or self.windows)
        self.snapshots = snapshots
        self.running: set[Sequence] = set()
        self._hook: Hook | None = None
        self._name = name
        self._load_on_cpu = load_on_cpu
        self._on_close = on_close
        self._failure = ""
        self._earlier_counters: dict[str, int] = {}
        self._in_flight: _Flight | None = None
        self._loaded: Loaded | None = None
        self._head_has_failed = False
        self._adopt(loaded)

    def run(self, batch: Batch, progress: Progress | None = None) -> list[Any]:
        """Each span's logits or, with `draws`, a `Drawn` for each row of them.

        If the sequences have lost their state, the list is empty, and the caller forms its next
        batch from what `computed` says then. It is also empty if a VERIFY pass does not fit, or has
        logits that are not finite, since rows that might be rejected must harm nothing.
        """
        try:
            loaded = self._settled()
            places, starts, ids = {}, [], []
            for place, (sequence, start, own_ids) in enumerate(batch.spans):
                if start != sequence.computed:
                    return []
                places[sequence] = place
                starts.append(start)
                ids += own_ids
            verifies = batch.phase is Phase.VERIFY
            recorded = loaded.prepare_if_it_fits(batch) if verifies else loaded.prepare(batch)
            if recorded is None:
                return []
            advances = self.is_recurrent and not verifies
            self._in_flight = flight = _Flight(recorded, places, set(places) if advances else set())
            recorded.run(loaded.backend, starts, ids, batch.draws, progress)
            drawn = recorded.drawn(loaded.backend) if batch.draws else []
            flight.has_logits = bool(drawn)
            if drawn and all(each.is_finite for rows in drawn for each in rows):
                return drawn
            logits = recorded.logits(loaded.backend)
            flight.has_logits = True
            if all(map(all_finite, logits)):
                return logits
            if verifies:
                loaded.room.store.forget_overflow()
            else:
                self._recover_from_not_finite(loaded, batch, logits)
        except BaseException as error:
            self.recover(error)
        return []

    def commit(self, span: Span, kept: int) -> None:
        """Count the span's first `kept` ids as computed. Only VERIFY may keep fewer than all."""
        flight, sequence = self._in_flight, span.sequence
        if flight is None or self._loaded is None:  # The GPU failed under an earlier commit.
            return
        if flight.recorded.shape.phase is not Phase.VERIFY:
            assert kept == len(span.ids)
        elif kept and self.is_recurrent:
            flight.advanced.add(sequence)
            try:
                flight.recorded.advance(self._loaded.backend, flight.open_spans[sequence], kept)
            except BaseException as error:
                return self.recover(error)
        if flight.recorded.shape.phase is Phase.VERIFY:
            first = sum(flight.recorded.shape.lengths[: flight.open_spans[sequence]])
            self._loaded.placement.keep_rows(range(first, first + kept))
        sequence.computed = span.start + kept
        flight.advanced.discard(sequence)
        if self.windows:
            sequence.free_old_pages(self.windows)
        del flight.open_spans[sequence]
        if not flight.open_spans:
            self._in_flight = None

    def with_state(self, work: Callable[[Room], _T]) -> _T | None:
        """Between batches: `work(room)`, or None if the GPU fails and state is lost."""
        try:
            return work(self._settled().room)
        except DeviceError as error:
            self.recover(error)
        return None

    @property
    def head(self) -> LoadedHead | None:
        return self._loaded.head if self._loaded and not self._head_has_failed else None

    @property
    def draft(self) -> "Engine | None":
        """That of the draft model. Both it and the head are loaded anew if the GPU fails."""
        return self._loaded.draft if self._loaded else None

    def with_head(self, work: Callable[[LoadedHead], _T]) -> _T | None:
        """Between batches: `work(head)`, or None if there is no head or it fails."""
        try:
            return work(head) if (head := self.head) else None
        except DeviceError as error:
            self.recover(error)
        except Exception as error:
            _log.warning("the prediction head failed, so replies go on without it: %s", error)
            self._head_has_failed = True
        return None

    def feed_head(self, batch: Batch, kept: Mapping[Sequence, int]) -> None:
        """Right after a batch is committed: give the head so many rows of these sequences."""
        recorded = self._loaded.recordings.latest if self._loaded else None
        hidden = recorded.hidden_out if recorded else None

        def feed(head: LoadedHead) -> None:
            first = 0
            for sequence, start, ids in batch.spans:
                if hidden and (rows := kept.get(sequence)) and sequence.computed == start + rows:
                    head.follow(sequence, start, hidden.row_range(first, rows), self.running)
                first += len(ids)

        self.with_head(feed)

    @property
    def plan(self) -> Plan:
        """It changes if resident experts start to stream, and if the GPU fails."""
        return self._loaded.placement.plan if self._loaded else self._last_plan

    @property
    def held_bytes(self) -> int:
        """The weights and the expert cache, before a context has taken from it."""
        return self.plan.held_bytes + self.plan.host.held_bytes

    @property
    def summary(self) -> str:
        """One line on what runs where."""
        arithmetic = "exact" if self.exact else "fast"
        return f"{self._place}, {arithmetic}, {self.plan.describe()}{self._remark}"

    @property
    def backend(self) -> Backend:
        """That on which the next batch will run."""
        return (self._loaded or self._move_to_cpu()).backend

    @property
    def chunk(self) -> int:
        """The most rows for the next batch."""
        return (self._loaded or self._move_to_cpu()).placement.plan.chunk

    @property
    def is_hooked(self) -> bool:
        return self._hook is not None

    @property
    def recordings_made(self) -> int:
        return self._loaded.recordings.made if self._loaded else 0

    @property
    def recording_s(self) -> float:
        """What the latest recording took to make."""
        return self._loaded.recordings.latest_s if self._loaded else 0

    def verified_lengths(self) -> set[tuple[int, ...]]:
        """The spans of the VERIFY passes that are recorded."""
        return self._loaded.recordings.lengths_in(Phase.VERIFY) if self._loaded else set()

    def has_room_to_verify(self, rows: int) -> bool:
        """Whether a VERIFY pass of so many rows fits, at little cost to anything else."""
        return self._settled().make_room_to_verify(rows)

    def record_with(self, hook: Hook | None) -> None:
        """Have `hook` see every pass from now on."""
        self._hook = hook
        self._settled().recordings.record_with(hook)

    def streaming_counters(self) -> dict[str, int]:
        """Running totals of the weights that were fetched, on whatever backend."""
        counters = self._loaded.streaming_counters() if self._loaded else {}
        for name, earlier in self._earlier_counters.items():
            counters[name] = counters.get(name, 0) + earlier
        return counters

    def counters(self) -> dict[str, int]:
        """Those, and the present backend's."""
        return self._settled().backend_counters() | self.streaming_counters()

    def close(self) -> None:
        """Free the memory and stop the threads, even if something still refers to the engine."""
        self._load_on_cpu = None
        self._unload()
        self.snapshots.clear()
        if self._on_close:
            self._on_close()

    def _settled(self) -> Loaded:
        """With nothing left of a batch that was not committed, and on the CPU if the GPU failed."""
        if self._loaded is None:
            return self._move_to_cpu()
        if flight := self._in_flight:
            for sequence in flight.advanced:
                sequence.drop_state()
            if not flight.has_logits:
                self._loaded.placement.abandon()
            self._in_flight = None
        return self._loaded

    def recover(self, error: BaseException) -> None:
        """Returns only if the work can go on: in smaller portions, or on the CPU."""
        if self._loaded and isinstance(error, WatchdogError):
            _log.warning("%s; trying again in smaller portions", error)
            self._in_flight = None
            try:
                return self._loaded.recover_from_kill()
            except DeviceError as later:
                return self.recover(later)
        if self._loaded and isinstance(error, DeviceError) and self._load_on_cpu:
            self._failure = f"{self.backend_name} failed: {error}"
            self._earlier_counters = self.streaming_counters()
            self._unload()
            _log.warning("%s; carrying on with the CPU", self._failure)
            return
        if self._loaded:
            self._settled()  # now, so that no read goes on behind the caller's back
            if isinstance(error, CheckpointError):
                self._loaded.after_failed_read()
        raise error

    def _recover_from_not_finite(self, loaded: Loaded, batch: Batch, logits: list[Floats]) -> None:
        """Returns if narrow pages were the cause, having changed to float32."""
        self._in_flight = None
        for span in batch.spans:
            span.sequence.drop_state()
        if loaded.room.store.has_overflowed():
            _log.warning(
                "a number is beyond the half range, so the caches hold float32 from now on"
            )
            loaded.widen_pages()
            return
        spoiled = next(
            s for s, rows in zip(batch.spans, logits, strict=True) if not all_finite(rows)
        )
        try:
            place = first_not_finite(loaded, spoiled.sequence.ids[: spoiled.start] + spoiled.ids)
        finally:
            loaded.recordings.record_with(self._hook)
            loaded.backend.wait()
            loaded.placement.forget()  # A read may have brought bad bytes, or the file get mended.
        raise ComputeError(
            f"the logits after {spoiled.end} tokens are not finite, starting in {place}: "
            f"the weights in {self._name} may be damaged"
        )

    def _adopt(self, loaded: Loaded) -> None:
        plan, backend = loaded.placement.plan, loaded.backend
        self.backend_name = backend.name
        self._place = f"{self.model_type} on {backend.description}"
        loaded.room.running = self.running
        self.snapshots.room = plan.snapshot_bytes
        self._remark = f"; {loaded.remark}" if loaded.remark else ""
        # In exact arithmetic a seed gives the same tokens on every backend, so all draw alike.
        self.can_draw = backend.is_gpu and not self.exact and self.vocab_size <= MOST_TOKENS
        self.rounds_drafts_alike = self.exact or not backend.is_gpu
        self._last_plan = plan
        self._loaded = loaded

    def _unload(self) -> None:
        self._last_plan = self.plan
        loaded, self._loaded, self._in_flight = self._loaded, None, None
        if loaded is not None:
            if loaded.room.store.layout.bits != self._last_plan.cache_bits:
                # Widened pages fit no other store.
                self.snapshots.clear()
            loaded.close()

    def _move_to_cpu(self) -> Loaded:
        """If this fails or is interrupted while loading, the next request tries again."""
        if self._load_on_cpu is None:
            raise InputError("this engine is closed")
        loaded = self._load_on_cpu()
        loaded.remark = self._failure
        loaded.recordings.record_with(self._hook)
        self._adopt(loaded)
        self._load_on_cpu = None
        return loaded
