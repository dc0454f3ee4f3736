"""A network and one sequence's state, on one backend."""

from collections.abc import Callable, Sequence
from contextlib import closing

from colibri_py.engine.forward import ForwardPass, PassKind
from colibri_py.engine.placement import Placement
from colibri_py.errors import CheckpointError
from colibri_py.memory.claims import Claim
from colibri_py.memory.plan import Plan
from colibri_py.models.families import Architecture
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Floats
from colibri_py.weights.loading import Loading, Progress
from colibri_py.weights.source import Source

# With more, a token takes so long on a CPU that a cancel should not have to wait for its end.
_SLOW_TRUNK_BYTES = 10**9
_DECODE = PassKind(rows=1, outputs=1)


class Runner:
    """Loads the weights when it is made, after every shape and operation has been checked.

    Attributes:
        remark: Why this backend was chosen, or empty.
        after_failed_read: Is called before a pass raises CheckpointError.
        claim: Keeps other starts from planning with the same memory.
    """

    def __init__(
        self,
        model: Architecture,
        source: Source,
        backend: Backend,
        plan: Plan,
        threads: int,
        progress: Progress | None,
    ) -> None:
        self.backend = backend
        self.plan = plan
        backend.tile_rows = plan.tile_rows
        if backend.name == "cpu" and plan.trunk_bytes > _SLOW_TRUNK_BYTES:
            backend.submits_each_layer = True
        self.remark = ""
        self.after_failed_read: Callable[[], object] = lambda: None
        self.claim: Claim | None = None
        self.state = State(backend, plan.context)
        self._hook: Hook | None = None
        self._prefill: ForwardPass | None = None  # the latest, as each holds a chunk's scratch
        self._half_done = False
        self._network = model.network
        self.vocab_size = model.vocab_size
        self.hidden_size = model.network.vocabulary.embedding.cols
        for cache in model.manifest.caches:
            self.state.cache(cache, cache.heads, cache.width)
        for recurrent in model.manifest.recurrents:
            self.state.recurrent(recurrent, recurrent.rows, recurrent.cols)
        self._placement = placement = Placement(model.manifest, source, backend, plan.bits, threads)
        with closing(Loading()) as loading:
            placement.place_trunk(plan, loading)
            placement.place_experts(plan, loading)
            self._single_row = {_DECODE: self._record(_DECODE)}
            loading.run(backend, threads, progress)
        placement.check_resident()
        self._counted_in_loading = backend.counters()

    def record_with(self, hook: Hook | None) -> None:
        self._hook = hook
        self._single_row.clear()
        self._prefill = None

    def run(
        self,
        ids: Sequence[int],
        outputs: int = 1,
        progress: Progress | None = None,
        steady: bool = False,
    ) -> Floats:
        """Take in one chunk."""
        kind = PassKind(len(ids), outputs, steady)
        if self._half_done:  # a second Ctrl-C cut the clearing up short
            self._placement.abandon()
        self._half_done = True
        try:
            logits = self._pass_for(kind).run(self.backend, ids, progress)
        except BaseException as error:
            self._placement.abandon()
            self._half_done = False
            if isinstance(error, CheckpointError):
                self.after_failed_read()
            raise
        self._half_done = False
        return logits

    def set_repeatable(self, repeatable: bool) -> None:
        """While it is, no result depends on timing or on what the caches hold."""
        self._placement.set_repeatable(repeatable)

    def forget_streamed(self) -> None:
        """A read may have brought bad bytes, or the file may get mended."""
        self.backend.wait()
        self._placement.forget()

    def backend_counters(self) -> dict[str, int]:
        """Since loading, whose checks run kernels too."""
        before = self._counted_in_loading
        return {name: n - before.get(name, 0) for name, n in self.backend.counters().items()}

    def streaming_counters(self) -> dict[str, int]:
        return self._placement.counters()

    def close(self) -> None:
        """Free the memory and stop the threads, even if a traceback still refers to the runner."""
        vars(self).clear()

    def _pass_for(self, kind: PassKind) -> ForwardPass:
        if kind.rows == 1:
            if kind not in self._single_row:
                self._single_row[kind] = self._record(kind)
            return self._single_row[kind]
        if self._prefill is None or self._prefill.kind != kind:
            self._prefill = None  # free its scratch before taking more
            self._prefill = self._record(kind)
        return self._prefill

    def _record(self, kind: PassKind) -> ForwardPass:
        weights, steps = self._placement.weights, self._placement.layer_steps
        return ForwardPass(
            self._network, weights, self.backend, self.state, kind, self._hook, steps
        )
