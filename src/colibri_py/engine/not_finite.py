"""Finds where a NaN or an infinity first appears in a pass."""

from functools import partial

from colibri_py._native import all_finite
from colibri_py.errors import ComputeError
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.tensor import Tensor

_SUBLAYERS = {"att": "the attention", "mlp": "the experts or MLP"}


class NotFiniteError(ComputeError):
    """Its message is the place, such as "the attention of layer 3"."""


class StopAtNotFinite(Hook):
    def tensor(self, g: Graph, name: str, tensor: Tensor) -> Tensor:
        layer, _, sublayer = name.rpartition(".")
        if sublayer in _SUBLAYERS:
            place = f"{_SUBLAYERS[sublayer]} of {layer.replace('.', ' ')}"
            g.pause(partial(_require_finite, g.backend, place), tensor)
        return tensor


def _require_finite(backend: Backend, place: str, tensor: Tensor) -> None:
    if not all_finite(backend.read(tensor)):
        raise NotFiniteError(place)
