"""Runs one sequence through a loaded network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_py.checkpoint.loading import Progress
from colibri_py.engine.forward import ForwardPass
from colibri_py.engine.plan import Plan
from colibri_py.errors import ComputeError, InputError
from colibri_py.experts.streaming import ExpertStreamer
from colibri_py.models.families import Network
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.state import State


class Engine:
    """Not for two threads at once. After any exception, `reset` before going on.

    Attributes:
        summary: One line on what runs where.
        held_bytes: The weights and the expert cache.
    """

    def __init__(
        self,
        network: Network,
        backend: Backend,
        streamer: ExpertStreamer | None,
        plan: Plan,
        *,
        folder: Path,
        model_type: str,
        stop_ids: frozenset[int],
        threads: int,
        exact: bool,
    ) -> None:
        self.model_type = model_type
        self.vocab_size = network.vocabulary.size
        self.stop_ids = stop_ids
        self.context = plan.context
        self.bits = plan.bits
        self.threads = threads
        self.backend_name = backend.name
        self.held_bytes = plan.trunk_bytes + plan.held_expert_bytes
        arithmetic = "exact" if exact else "fast"
        self.summary = f"{model_type} on {backend.description}, {arithmetic}, {plan.describe()}"
        self._folder = folder
        self._chunk = plan.chunk
        self._network = network
        self._backend = backend
        self._streamer = streamer
        self._state = State(backend, plan.context)
        self._decode = ForwardPass(network, backend, self._state, 1, 1)
        self._prefill: ForwardPass | None = None  # the latest, as each holds a chunk's scratch

    @property
    def position(self) -> int:
        return self._state.position

    def reset(self) -> None:
        """Start a new sequence."""
        self._state.reset()

    def forward(
        self, ids: Sequence[int], *, all_logits: bool = False, progress: Progress | None = None
    ) -> NDArray[np.float32]:
        """Append `ids` to the sequence, and return the logits after the last one, or after each.

        A long prompt goes through in chunks, each a layer at a time, so that an expert is read
        once for a whole chunk.
        """
        self._check(ids)
        results = []
        for first in range(0, len(ids), self._chunk):
            chunk = ids[first : first + self._chunk]
            rows, outputs = len(chunk), len(chunk) if all_logits else 1
            report = progress and _within(progress, first / len(ids), rows / len(ids))
            with self._abandoning_reads_on_error():
                results.append(self._pass_for(rows, outputs).run(self._backend, chunk, report))
        logits = np.concatenate(results) if all_logits else results[-1]
        if not np.isfinite(logits).all():
            raise ComputeError(
                f"the logits after {self.position} tokens are not finite: "
                f"the weights in {self._folder} may be damaged"
            )
        return logits

    def trace(self, ids: Sequence[int]) -> dict[str, NDArray[Any]]:
        """As `forward` in one chunk, returning "logits" and each layer's tensors by name."""
        self._check(ids)
        rows = len(ids)
        traced = ForwardPass(self._network, self._backend, self._state, rows, rows, tracing=True)
        with self._abandoning_reads_on_error():
            logits = traced.run(self._backend, ids)
        return {**traced.read_taps(self._backend), "logits": logits}

    def counters(self) -> dict[str, int]:
        """Running totals. Experts count only where they are streamed."""
        idle = {"expert_hits": 0, "expert_misses": 0, "disk_bytes": 0}
        return self._backend.counters() | (self._streamer.counters() if self._streamer else idle)

    def close(self) -> None:
        """Free the memory and stop the threads, even if something still refers to the engine."""
        for name in ("_network", "_backend", "_streamer", "_state", "_decode", "_prefill"):
            vars(self).pop(name, None)

    def _check(self, ids: Sequence[int]) -> None:
        if not len(ids):
            raise InputError("the prompt is empty")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"token id {token} is out of range: ids run from 0 to {self.vocab_size - 1}"
                )
        if self.position + len(ids) > self.context:
            raise InputError(
                f"{self.position + len(ids)} tokens are more than the context of {self.context}"
            )

    def _pass_for(self, rows: int, outputs: int) -> ForwardPass:
        if rows == 1:
            return self._decode
        if self._prefill is None or self._prefill.shape != (rows, outputs):
            self._prefill = None  # free its scratch before taking more
            self._prefill = ForwardPass(self._network, self._backend, self._state, rows, outputs)
        return self._prefill

    @contextmanager
    def _abandoning_reads_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._streamer:
                self._streamer.abandon()
            raise


def _within(progress: Progress, start: float, share: float) -> Progress:
    """Reports the progress of a part as progress of the whole."""
    return lambda fraction: progress(min(1.0, start + share * fraction))
