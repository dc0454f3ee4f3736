"""Finds where a NaN or an infinity first appears in a pass."""

from functools import partial

from colibri_py._native import all_finite
from colibri_py.engine.loaded import Loaded
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Tensor
from colibri_py.state.sequence import Batch, Sequence

_SUBLAYERS = {"att": "the attention", "mlp": "the experts or MLP"}


def first_not_finite(loaded: Loaded, ids: list[int]) -> str:
    """Takes the ids in again, so that a healthy pass need not look at its layers."""
    loaded.recordings.record_with(_StopAtNotFinite())
    sequence, chunk = Sequence(ids), loaded.placement.plan.chunk
    try:
        while sequence.computed < len(ids):
            span = sequence.span(sequence.computed + chunk)
            recorded = loaded.prepare(Batch(Phase.PREFILL, [span]))
            recorded.run(loaded.backend, [span.start], span.ids, (), None)
            sequence.computed = span.end
            sequence.free_old_pages(loaded.room.store.layout.windows)
    except _NotFiniteError as place:
        return str(place)
    return "the output head, or in a layer that a second try found sound"


class _NotFiniteError(Exception):
    """Its message is the place, such as "the attention of layer 3"."""


class _StopAtNotFinite(Hook):
    def tensor(self, g: Graph, name: str, tensor: Tensor) -> Tensor:
        layer, _, sublayer = name.rpartition(".")
        if sublayer in _SUBLAYERS:
            place = f"{_SUBLAYERS[sublayer]} of {layer.replace('.', ' ')}"
            g.pause(partial(_require_finite, g.backend, place), tensor)
        return tensor


def _require_finite(backend: Backend, place: str, tensor: Tensor) -> None:
    if not all_finite(backend.read(tensor)):
        raise _NotFiniteError(place)
