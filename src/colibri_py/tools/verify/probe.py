"""A hook that stops at each named tensor, so that it can be read and replaced."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Scoring
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.tensor import Tensor

Array = NDArray[Any]


class Choice(NamedTuple):
    """What a router decided."""

    ids: Array  # [rows, top_k]
    weights: Array  # [rows, top_k]


class Probe(Protocol):
    """Sees a run's tensors in order. The run goes on with what each method returns."""

    def tensor(self, name: str, values: Array) -> Array: ...

    def choice(self, prefix: str, choice: Choice, scores: Array) -> Choice:
        """`scores` [rows, experts] are what the router ranks by, in float64."""


class Probing(Hook):
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._layer = ""  # the start of the latest router's name

    def tensor(self, g: Graph, name: str, tensor: Tensor) -> Tensor:
        layer, _, own_name = name.rpartition(".")
        self._layer = f"{layer}."
        # A choice is shown whole, and the embedding is only a copy.
        if own_name not in ("expert_ids", "expert_weights", "embedding"):
            probe, backend = self._probe, g.backend
            g.pause(lambda x: backend.write(x, probe.tensor(name, backend.read(x))), tensor)
        return tensor

    def operation(self, g: Graph, name: str, arguments: Sequence[Any]) -> None:
        super().operation(g, name, arguments)
        if name != "route":
            return
        logits, bias, scoring, _, _, ids, weights, shared_weights, _ = arguments
        routed = logits.cols - (shared_weights.cols if shared_weights else 0)
        probe, backend, prefix = self._probe, g.backend, self._layer

        def show(logits: Tensor, ids: Tensor, weights: Tensor) -> None:
            scores = backend.read(logits)[:, :routed].astype(np.float64)
            if scoring == Scoring.SIGMOID:
                scores = sigmoid(scores)
            if bias is not None:
                scores += backend.read(bias)
            made = Choice(backend.read(ids, np.int32), backend.read(weights))
            kept = probe.choice(prefix, made, scores)
            backend.write(ids, kept.ids)
            backend.write(weights, kept.weights)

        g.pause(show, logits, ids, weights)


def sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)  # this form cannot overflow
