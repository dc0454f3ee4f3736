"""One recorded pass through a network, for a fixed number of rows."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Matrix, all_finite
from colibri_py.errors import ComputeError
from colibri_py.models.families import Network
from colibri_py.runtime.backend import Backend, Memory, Step
from colibri_py.runtime.graph import Graph, KdaWeights
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.loading import Progress

Floats = NDArray[np.float32]
Trace = dict[str, NDArray[Any]]
GraphMaker = Callable[..., Graph]  # takes what `Graph` takes

_WATCHED_TAPS = {"att": "the attention", "mlp": "the experts or MLP"}


class Taps(Enum):
    """Which intermediate results a pass keeps."""

    NONE = auto()
    LAYERS = auto()
    LAYERS_AND_KDA = auto()  # also all that the first KDA step reads, as "layer.N.kda.NAME"
    UNTIL_NOT_FINITE = auto()  # none, but the first that is not finite raises NotFiniteError


class NotFiniteError(ComputeError):
    """Its message is the place, such as "the attention of layer 3"."""


class PassKind(NamedTuple):
    """A pass takes in `rows` tokens, and gives the logits of the last `outputs`."""

    rows: int
    outputs: int
    taps: Taps = Taps.NONE
    given_embeddings: bool = False
    steady: bool = False


class ForwardPass:
    """`make_graph` records the pass, unless it has taps or given embeddings."""

    def __init__(
        self,
        network: Network,
        memory: Memory,
        state: State,
        kind: PassKind,
        make_graph: GraphMaker = Graph,
        layer_steps: dict[int, Step] | None = None,
    ) -> None:
        self.kind = kind
        self._state = state
        self._inputs = memory.tensor(1 + kind.rows, 1)  # the position, then the ids
        start, ids = self._inputs.row_range(0, 1), self._inputs.row_range(1, kind.rows)
        if kind.taps is Taps.NONE and not kind.given_embeddings:
            g = make_graph(memory, start, pause_between_layers=kind.rows > 1, steady=kind.steady)
        elif kind.taps is Taps.UNTIL_NOT_FINITE:
            assert isinstance(memory, Backend)
            g = _WatchedGraph(memory, start, kind)
        else:
            g = _TappedGraph(memory, start, kind)
        g.layer_steps = layer_steps or {}
        self._logits = network.forward(g, state, ids, kind.outputs)
        self._program = g.finish()
        self._taps = g.taps
        self._constants = g.constants if isinstance(g, _TappedGraph) else {}
        self._embeddings = g.embeddings if isinstance(g, _TappedGraph) else None

    def run(
        self,
        backend: Backend,
        ids: Sequence[int],
        embeddings: Floats | None,
        progress: Progress | None,
    ) -> Trace:
        """The taps, and "logits"."""
        backend.write(self._inputs, np.array([self._state.position, *ids], np.int32))
        if self._embeddings is not None:
            assert embeddings is not None
            backend.write(self._embeddings, embeddings)
        self._program.run(_once_done(progress, backend) if progress and len(ids) > 1 else progress)
        self._state.position += len(ids)
        trace = dict(self._constants)
        for name, tensor in self._taps.items():
            trace[name] = backend.read(tensor, np.int32 if name.endswith("_ids") else np.float32)
        trace["logits"] = backend.read(self._logits)
        return trace


def _once_done(progress: Progress, backend: Backend) -> Progress:
    """A GPU only queues its work, so a report and a chance to cancel would come far too early."""

    def report(fraction: float) -> None:
        backend.wait()
        progress(fraction)

    return report


class _TappedGraph(Graph):
    """Replaces a pass's input and looks inside it, without the model knowing."""

    def __init__(self, memory: Memory, start: Tensor, kind: PassKind) -> None:
        tracing = kind.taps is not Taps.NONE
        super().__init__(memory, start, pause_between_layers=kind.rows > 1, tracing=tracing)
        self.embeddings: Tensor | None = None
        self.constants: Trace = {}
        self._given_embeddings = kind.given_embeddings
        self._tap_next_kda = kind.taps is Taps.LAYERS_AND_KDA

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        if not self._given_embeddings:
            return super().embed(table, ids)
        self.embeddings = self._memory.tensor(ids.rows, table.layout.cols)
        return self.embeddings

    def kda_step(self, qkv: Tensor, *, weights: KdaWeights, **tensors: Tensor) -> Tensor:
        if self._tap_next_kda:
            self._tap_next_kda = False
            for name, value in {"qkv": qkv, **tensors, **weights._asdict()}.items():
                self._tap_copy(f"kda.{name}", value)
        return super().kda_step(qkv, weights=weights, **tensors)

    def _tap_copy(self, name: str, value: Tensor | float) -> None:
        if isinstance(value, Tensor):
            self.copy(value, self.tap(name, self.like(value)))
        else:
            self.constants[self._tap_prefix + name] = np.array(value, np.float32)


class _WatchedGraph(_TappedGraph):
    """Looks at each sublayer's result as soon as it is there, so a whole chunk still fits."""

    def __init__(self, backend: Backend, start: Tensor, kind: PassKind) -> None:
        super().__init__(backend, start, kind)
        self._backend = backend

    def tap(self, name: str, tensor: Tensor) -> Tensor:
        if name in _WATCHED_TAPS:
            layer = self._tap_prefix.replace(".", " ").strip()
            place = f"{_WATCHED_TAPS[name]} of {layer}"
            self._call_python(partial(_require_finite, self._backend, tensor.unowned(), place))
        return tensor


def _require_finite(backend: Backend, tensor: Tensor, place: str) -> None:
    if not all_finite(backend.read(tensor)):
        raise NotFiniteError(place)
