"""Runs one sequence through a loaded network, and keeps it going if the GPU fails."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from colibri_py._native import all_finite
from colibri_py.engine.history import History
from colibri_py.engine.not_finite import NotFiniteError, StopAtNotFinite
from colibri_py.engine.runner import Runner
from colibri_py.errors import ComputeError, ContextError, DeviceError, InputError
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Floats
from colibri_py.weights.loading import Progress, progress_within

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Engine:
    """Not for two threads at once. After any exception, `reset` or `restore` before going on.

    Args:
        name: What messages call the model.
        load_on_cpu: What to carry on with after a DeviceError. Without it, the error is raised.

    Attributes:
        summary: One line on what runs where.
        held_bytes: The weights and the expert cache.
        snapshot_bytes: What the plan has left for snapshots.
        can_rewind: The model has no recurrent state, so a shorter sequence needs no snapshot.
        intact: The state is that of `ids`. If not, the caches' rows for them are still right.
        repeatable: No result depends on timing or on what the caches hold.
        steady: Nor on how the ids are cut into calls and chunks.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        name: str,
        model_type: str,
        stop_ids: frozenset[int],
        threads: int,
        exact: bool,
        load_on_cpu: Callable[[], Runner] | None = None,
    ) -> None:
        self.model_type = model_type
        self.vocab_size = runner.vocab_size
        self.hidden_size = runner.hidden_size
        self.stop_ids = stop_ids
        self.context = runner.plan.context
        self.context_reason = runner.plan.context_reason
        self.bits = runner.plan.bits
        self.threads = threads
        self.snapshot_bytes = runner.plan.snapshot_bytes
        self.can_rewind = not runner.state.recurrent_tensors()
        self.intact = True
        self.exact = exact
        self.repeatable = self.steady = False
        self._hook: Hook | None = None
        self._name = name
        self._arithmetic = "exact" if exact else "fast"
        self._load_on_cpu = load_on_cpu
        self._failure = ""
        self._earlier_counters: dict[str, int] = {}
        self._history = History()
        self._runner: Runner | None = None
        self._adopt(runner)

    @property
    def position(self) -> int:
        return len(self._history)

    @property
    def ids(self) -> list[int]:
        return list(self._history)

    @property
    def sequence(self) -> object:
        """Stands for the sequence, and is replaced when another one is started or restored."""
        return self._history

    @property
    def backend(self) -> Backend:
        return self._surviving(lambda runner: runner.backend)

    def reset(self) -> None:
        """Start a new sequence."""
        self.restore([], lambda backend, state: state.reset())

    def inspect(self, read: Callable[[Backend, State], _T]) -> _T:
        """`read` may be called again, if the GPU fails under it."""
        return self._surviving(lambda runner: read(runner.backend, runner.state))

    def restore(self, ids: Iterable[int], fill: Callable[[Backend, State], _T]) -> _T:
        """Go on after `ids`, whose state `fill` writes as far as the present one differs."""
        restored = History(map(int, ids))

        def work(runner: Runner) -> _T:
            result = fill(runner.backend, runner.state)
            runner.state.position = len(restored)
            return result

        try:
            self._history, self.intact = restored, False  # what the CPU replays if the GPU fails
            result = self._surviving(work)
        except BaseException:
            self._history = History()
            raise
        self.intact = True
        return result

    def forward(
        self,
        ids: Sequence[int],
        *,
        all_logits: bool = False,
        progress: Progress | None = None,
    ) -> Floats:
        """Append `ids` to the sequence, and return the logits after the last one, or after each.

        A long prompt goes through in chunks, each a layer at a time, so that an expert is read
        once for a whole chunk.
        """
        self._check(ids)
        start, total = self.position, len(ids)

        def next_chunk(runner: Runner) -> Floats:
            done = self.position - start
            chunk = ids[done : done + runner.plan.chunk]
            report = progress and progress_within(progress, done / total, len(chunk) / total)
            runner.set_repeatable(self.repeatable)
            outputs = len(chunk) if all_logits else 1
            logits = runner.run(chunk, outputs, report, self.steady and not self.exact)
            self._history.extend(chunk)
            return logits

        results = []
        self.intact = False
        while self.position < start + total:
            results.append(self._surviving(next_chunk))
        logits = np.concatenate(results) if all_logits else results[-1]
        if not all_finite(logits):
            spoiled, self._history = self._history, History()  # so that nothing resumes from it
            raise ComputeError(
                f"the logits after {len(spoiled)} tokens are not finite, "
                f"starting in {self._first_not_finite(spoiled)}: "
                f"the weights in {self._name} may be damaged"
            )
        self.intact = True
        return logits

    def record_with(self, hook: Hook | None) -> None:
        """Have `hook` see every pass from now on. The sequence is kept."""
        self._hook = hook
        self._surviving(lambda runner: runner.record_with(hook))

    def counters(self) -> dict[str, int]:
        """Running totals of the present backend, and of experts where they are streamed."""
        totals = Counter(self._earlier_counters)
        totals.update(self._surviving(Runner.backend_counters))
        totals.update(self._surviving(Runner.streaming_counters))
        return dict(totals)

    def close(self) -> None:
        """Free the memory and stop the threads, even if something still refers to the engine."""
        if self._runner is not None:
            self._runner.close()
        self._runner = self._load_on_cpu = None

    def _first_not_finite(self, history: History) -> str:
        """Takes the sequence in again, so that a healthy pass need not look at its layers."""

        def replay(runner: Runner) -> None:
            runner.state.reset()
            runner.record_with(StopAtNotFinite())
            for chunk in history.chunks(runner.plan.chunk):
                runner.run(chunk)

        try:
            self._surviving(replay)
        except NotFiniteError as place:
            return str(place)
        finally:
            self.record_with(self._hook)
            self._surviving(Runner.forget_streamed)
        return "the output head, or in a layer that a second try found sound"

    def _adopt(self, runner: Runner) -> None:
        self._runner = runner
        self.chunk = runner.plan.chunk
        self.backend_name = runner.backend.name
        self.processor = runner.backend.description
        self.held_bytes = runner.plan.held_bytes + runner.plan.host.held_bytes
        place = f"{self.model_type} on {runner.backend.description}"
        remark = f"; {runner.remark}" if runner.remark else ""
        self.summary = f"{place}, {self._arithmetic}, {runner.plan.describe()}{remark}"

    def _surviving(self, work: Callable[[Runner], _T]) -> _T:
        """`work(runner)`, done again on the CPU if the GPU fails under it."""
        if self._runner is not None:
            try:
                return work(self._runner)
            except DeviceError as error:
                if self._load_on_cpu is None:
                    raise
                self._failure = f"{self.backend_name} failed: {error}"
            # Outside the handler, whose traceback holds on to the GPU's memory.
            self._earlier_counters = self._runner.streaming_counters()
            self._runner.close()
            self._runner = None
            _log.warning("%s; carrying on with the CPU", self._failure)
        return work(self._move_to_cpu())

    def _move_to_cpu(self) -> Runner:
        """If this fails or is interrupted while loading, the next request tries again."""
        if self._load_on_cpu is None:
            raise InputError("this engine is closed")
        runner = self._load_on_cpu()
        runner.remark = self._failure
        runner.record_with(self._hook)
        # Until the state has caught up, it must not pass for that of the history.
        history, self._history = self._history, History()
        intact, self.intact = self.intact, False
        self._adopt(runner)
        self._load_on_cpu = None
        for chunk in history.chunks(runner.plan.chunk):
            runner.run(chunk)
        self._history, self.intact = history, intact
        return runner

    def _check(self, ids: Sequence[int]) -> None:
        if not len(ids):
            raise InputError("the prompt is empty")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"token id {token} is out of range: ids run from 0 to {self.vocab_size - 1}"
                )
        if self.position + len(ids) > self.context:
            raise ContextError(self.position + len(ids), self.context, reason=self.context_reason)
