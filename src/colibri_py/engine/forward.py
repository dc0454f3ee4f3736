"""One recorded pass through a network, for a fixed number of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_py.checkpoint.loading import Progress
from colibri_py.models.families import Network
from colibri_py.runtime.backend import Backend, Memory
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.state import State


class ForwardPass:
    """Takes in `rows` tokens, and gives the logits of the last `outputs`."""

    def __init__(
        self,
        network: Network,
        memory: Memory,
        state: State,
        rows: int,
        outputs: int,
        *,
        tracing: bool = False,
    ) -> None:
        self.shape = rows, outputs
        self._state = state
        self._inputs = memory.tensor(1 + rows, 1)  # the position, then the ids
        start, ids = self._inputs.row_range(0, 1), self._inputs.row_range(1, rows)
        g = Graph(memory, start, pause_between_layers=rows > 1, tracing=tracing)
        self._logits = network.forward(g, state, ids, outputs)
        self._program = g.finish()
        self._taps = g.taps

    def run(
        self, backend: Backend, ids: Sequence[int], progress: Progress | None = None
    ) -> NDArray[np.float32]:
        backend.write(self._inputs, np.array([self._state.position, *ids], np.int32))
        self._program.run(progress)
        self._state.position += len(ids)
        return backend.read(self._logits)

    def read_taps(self, backend: Backend) -> dict[str, NDArray[Any]]:
        return {
            name: backend.read(tensor, np.int32 if name.endswith("_ids") else np.float32)
            for name, tensor in self._taps.items()
        }
