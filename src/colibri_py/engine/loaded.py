"""A model on one backend. If that backend fails, all of this goes, and is made again on the CPU."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from colibri_py.engine.head import LoadedHead
from colibri_py.engine.placement import Placement
from colibri_py.engine.recordings import Recordings
from colibri_py.engine.room import CrowdedError, Room
from colibri_py.errors import ComputeError, ContextError, DeviceError
from colibri_py.memory.claims import Claim
from colibri_py.memory.plan import Plan
from colibri_py.models.families import Architecture
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.forward import ForwardPass, PlacedNetwork
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.shape import Shape
from colibri_py.runtime.state_layout import PAGE_POSITIONS, StateLayout
from colibri_py.runtime.tensor import ELEMENT_BYTES
from colibri_py.state.sequence import Batch
from colibri_py.state.snapshots import Snapshots
from colibri_py.state.store import Lengths, StateStore
from colibri_py.weights.loading import Loading, Progress
from colibri_py.weights.source import Source

if TYPE_CHECKING:
    from colibri_py.engine.engine import Engine

# With more, a token takes so long on a CPU that a cancel should not have to wait for its end.
_SLOW_TRUNK_BYTES = 10**9
_DECODE_ROW_COST = 3  # in a prompt's rows, since a short pass reuses less of its scratch


class Loaded:
    """Loads the weights when it is made, after every shape and operation has been checked.

    Attributes:
        remark: Why this backend was chosen, or empty.
        after_failed_read: Is called before a pass raises CheckpointError.
        claim: Keeps other starts from planning with the same memory.
        head: The model's prediction head. It shares the backend, as does the model in `draft`.
    """

    def __init__(
        self,
        model: Architecture,
        source: Source,
        backend: Backend,
        plan: Plan,
        snapshots: Snapshots,
        threads: int,
        progress: Progress | None,
    ) -> None:
        self.backend = backend
        backend.tile_rows = plan.tile_rows
        if not backend.is_gpu and plan.trunk_bytes > _SLOW_TRUNK_BYTES:
            backend.submits_each_layer = True
        self.remark = ""
        self.after_failed_read: Callable[[], object] = lambda: None
        self.claim: Claim | None = None
        self.head: LoadedHead | None = None
        self.draft: Engine | None = None
        self.recordings = Recordings(backend)
        self.placement = Placement(model.manifest, source, backend, plan, threads)
        self._forward = model.network.forward
        self._logits_bytes = ELEMENT_BYTES * model.vocab_size  # of a row
        self._provided: object = None  # what the latest batch was given memory for
        self._verified_rows = 0  # that memory is kept for, until the next prompt
        manifest = model.manifest
        layout = StateLayout(manifest.caches, manifest.recurrents, bits=plan.cache_bits)
        with closing(Loading()) as loading:
            self.placement.place(loading)
            store = StateStore(backend, layout)
            self.room = Room(backend, self.placement, store, self.recordings, snapshots)
            # The backend may refuse an operation, and should do so before the weights are read.
            decode = Shape(Phase.DECODE, (1,), 1, plan.first_tokens)
            if backend.is_gpu:  # Only a long or a steady pass has an indexer's operations.
                self._record(decode._replace(steady=True), 0)
            self._record(decode, 0)
            loading.run(backend, threads, progress)
        self.placement.check_resident()
        self._counted_in_loading = backend.counters()

    def prepare(self, batch: Batch) -> ForwardPass:
        """A pass that points at the state of the batch's sequences, for which it makes room."""
        # While this stays the same, as it does for 127 tokens in 128, there is nothing to do.
        spans = [
            (sequence.stamp, len(ids), (start + len(ids) - 1) // PAGE_POSITIONS)
            for sequence, start, ids in batch.spans
        ]
        needs = batch.phase, batch.outputs, batch.repeatable, bool(batch.draws), spans
        if self.recordings.latest is None or needs != self._provided:
            self._provided = None
            self._provide(batch, self._shape_of(batch))
            self._provided = needs
        assert self.recordings.latest
        return self.recordings.latest

    def prepare_if_it_fits(self, batch: Batch) -> ForwardPass | None:
        """For VERIFY. Its new pages were not counted by `make_room_to_verify`."""
        try:
            return self.prepare(batch)
        except DeviceError:
            raise
        except (ComputeError, ContextError, CrowdedError, MemoryError):
            self.recordings.free(Phase.VERIFY)
            self._verified_rows = 0
            return None

    def make_room_to_verify(self, rows: int) -> bool:
        if rows <= self._verified_rows:
            return True
        plan, recordings = self.placement.plan, self.recordings
        size = rows * plan.verified_row_bytes
        if size > self.backend.largest_buffer:
            return False
        if not self.room.affords({}, plan.first_scratch_bytes + size):
            return False
        if not self.room.affords({}, recordings.scratch_bytes + size):
            recordings.free(Phase.PREFILL)
        self._verified_rows = rows
        return True

    def recover_from_kill(self) -> None:
        """Pages hold all that was committed, but a recurrent state may be half updated."""
        self._provided = None
        self.placement.abandon()
        self.room.drop_recurrent_states()
        if self.head:
            self.head.recover_from_kill()

    def widen_pages(self) -> None:
        """Hold float32 from now on."""
        self.room.replace_store(StateStore(self.backend, self.room.store.layout.widened()))

    def backend_counters(self) -> dict[str, int]:
        """Since loading, whose checks run kernels too."""
        before = self._counted_in_loading
        return {name: n - before.get(name, 0) for name, n in self.backend.counters().items()}

    def streaming_counters(self) -> dict[str, int]:
        counters = self.placement.counters()
        if self.head and self.head.plan.cache_slots is not None:
            for name, count in self.head.placement.counters().items():
                counters[name] = counters.get(name, 0) + count
        return counters

    def close(self) -> None:
        """Free the memory and stop the threads, even if a traceback still refers to this."""
        for drafter in self.head, self.draft:
            if drafter:
                drafter.close()
        self.room.close()
        for part in self.room, self.placement, self.recordings, self:
            vars(part).clear()

    def _shape_of(self, batch: Batch) -> Shape:
        plan, end = self.placement.plan, max(span.end for span in batch.spans)
        if end > plan.context:
            raise ContextError(end, plan.context, reason="no more fit since the CPU took over")
        lengths = tuple(len(span.ids) for span in batch.spans)
        steady = batch.repeatable and batch.phase is Phase.PREFILL and not self.backend.exact
        longest = plan.rounded_context(end)
        return Shape(batch.phase, lengths, batch.outputs, longest, steady, bool(batch.draws))

    def _scratch_for(self, batch: Batch, shape: Shape, ends: Lengths) -> int:
        plan = self.placement.plan
        rows, outputs = shape.rows, sum(shape.output_counts)
        if shape.phase is Phase.VERIFY:  # It takes turns with plain passes of its sequences.
            self._verified_rows = max(self._verified_rows, rows)
            rows = outputs = len(ends)
        scratch = plan.scratch_for(rows)
        if batch.counts_logits:  # The plan has one row, and the host gets a copy of each.
            scratch += 2 * self._logits_bytes * (outputs - 1)
            if shape.phase is not Phase.PREFILL:  # It lies beside a prompt's.
                row_bytes = plan.first_scratch_bytes // plan.first_rows
                scratch += _DECODE_ROW_COST * row_bytes * (rows - 1)
        if not self._verified_rows:
            return scratch
        # Counting all that is held lets passes of several lengths stay recorded.
        beside = max(scratch, self.recordings.scratch_bytes_beside(Phase.VERIFY))
        with_drafts = beside + self._verified_rows * plan.verified_row_bytes
        if shape.phase is not Phase.PREFILL and self.room.affords(ends, with_drafts):
            return with_drafts
        if shape.phase is Phase.VERIFY:  # Snapshots, others' state or experts would have to go.
            raise MemoryError
        if not self.room.affords(ends, scratch + self.recordings.scratch_bytes):
            self.recordings.free(Phase.VERIFY)
        self._verified_rows = 0
        return scratch

    def _provide(self, batch: Batch, shape: Shape) -> None:
        self.placement.share_with_cpu(self.backend.exact or not batch.repeatable)
        ends = {span.sequence: span.end for span in batch.spans}
        scratch = self._scratch_for(batch, shape, ends)
        self.room.provide(ends, scratch)
        recorded = self._record(shape, scratch)
        if self.recordings.scratch_bytes > scratch:
            self.room.cover_scratch()
            recorded = self._record(shape, scratch)
        pages = [
            {key: page.address for key, page in s.pages_up_to(n).items()} for s, n in ends.items()
        ]
        recorded.point_at(self.backend, pages, [s.slot.address if s.slot else 0 for s in ends])

    def _record(self, shape: Shape, scratch_limit: int) -> ForwardPass:
        placement = self.placement
        network = PlacedNetwork(
            self._forward,
            placement.weights,
            self.room.store.memory,
            placement.layer_steps,
            placement.widest_block_row,
            feeds_head=placement.plan.head is not None,
        )
        return self.recordings.record(network, shape, scratch_limit)
