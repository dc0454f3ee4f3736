"""One recorded pass through a network, for a fixed number of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colibri_py.models.family import Network
from colibri_py.runtime.backend import Backend, Memory, Step
from colibri_py.runtime.graph import Graph, Placed
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Floats
from colibri_py.weights.loading import Progress


class PassKind(NamedTuple):
    """A pass takes in `rows` tokens, and gives the logits of the last `outputs`."""

    rows: int
    outputs: int
    steady: bool = False


class ForwardPass:
    def __init__(
        self,
        network: Network,
        weights: Placed,
        memory: Memory,
        state: State,
        kind: PassKind,
        hook: Hook | None = None,
        layer_steps: dict[int, Step] | None = None,
    ) -> None:
        self.kind = kind
        self._state = state
        self._inputs = memory.tensor(1 + kind.rows, 1)  # the position, then the ids
        start, ids = self._inputs.row_range(0, 1), self._inputs.row_range(1, kind.rows)
        phase = Phase.DECODE if kind.rows == 1 else Phase.PREFILL
        g = Graph(
            memory,
            start,
            weights=weights,
            state=state,
            phase=phase,
            outputs=kind.outputs,
            hook=hook,
            steady=kind.steady,
        )
        g.layer_steps = layer_steps or {}
        self._logits = network.forward(g, ids)
        self._program = g.finish()

    def run(self, backend: Backend, ids: Sequence[int], progress: Progress | None) -> Floats:
        backend.write(self._inputs, np.array([self._state.position, *ids], np.int32))
        self._program.run(_once_done(progress, backend) if progress and len(ids) > 1 else progress)
        self._state.position += len(ids)
        return backend.read(self._logits)


def _once_done(progress: Progress, backend: Backend) -> Progress:
    """A GPU only queues its work, so a report and a chance to cancel would come far too early."""

    def report(fraction: float) -> None:
        backend.wait()
        progress(fraction)

    return report
