"""A forward pass that stops at each named tensor, so that it can be read and replaced."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Scoring
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.moe_block import Routing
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


class ProbedGraph(Graph):
    def __init__(self, probe: Probe, backend: Backend, start: Tensor, **options: Any) -> None:
        super().__init__(backend, start, **options)
        self._probe = probe
        self._backend = backend

    def tap(self, name: str, tensor: Tensor) -> Tensor:
        if not name.startswith("expert_"):  # `route` shows those together
            probe, backend, full_name = self._probe, self._backend, self._tap_prefix + name
            self._pause(
                lambda x: backend.write(x, probe.tensor(full_name, backend.read(x))), tensor
            )
        return tensor

    def route(
        self,
        logits: Tensor,
        top_k: int,
        scoring: Scoring,
        *,
        bias: Tensor | None = None,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> Routing:
        self.tap("router", logits)
        routing = super().route(logits, top_k, scoring, bias=bias, normalize=normalize, scale=scale)
        probe, backend, prefix = self._probe, self._backend, self._tap_prefix

        def show(logits: Tensor, ids: Tensor, weights: Tensor) -> None:
            scores = backend.read(logits).astype(np.float64)
            if scoring == Scoring.SIGMOID:
                scores = sigmoid(scores)
            if bias is not None:
                scores += backend.read(bias)
            made = Choice(backend.read(ids, np.int32), backend.read(weights))
            kept = probe.choice(prefix, made, scores)
            backend.write(ids, kept.ids)
            backend.write(weights, kept.weights)

        self._pause(show, logits, *routing)
        return routing

    def _pause(self, step: Callable[..., None], *tensors: Tensor) -> None:
        views = [x.unowned() for x in tensors]
        self._call_python(lambda: step(*views))


def sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)  # this form cannot overflow
